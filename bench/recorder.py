"""The results and the report, written anew after each benchmark, so that a cut run loses little."""

import functools
import importlib.metadata
import json
import os
import platform
import time

import pytest
import threadpoolctl

from bench.places import BACKENDS, Place
from bench.report import write_report

PACKAGES = ["xpfit", "numpy", "scipy", "torch", "jax", "scikit-learn", "scikit-learn-intelex"]
PACKAGES += ["optax", "statsmodels", "skglm", "celer", "himalaya", "lineax", "glmstar"]
PACKAGES += ["pandas", "polars", "polars-ds", "dask", "dask-ml", "glum", "tabmat", "pyfixest"]


class Recorder:
    def __init__(self, config):
        self.config, self.folder = config, config.getoption("output")
        self.deadline = time.monotonic() + 60 * config.getoption("minutes")
        self.runs, self.skipped = [], set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if time.monotonic() > self.deadline:
            pytest.skip("the time ran out before some benchmarks began")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        benchmark = getattr(item, "funcargs", {}).get("benchmark")
        if report.skipped:
            self.skipped.add(report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            self.skipped.add(f"{report.nodeid} failed, and its time does not count")
        elif report.when == "call" and benchmark is not None and benchmark.stats:
            self.runs.append(benchmark.extra_info | {"time": benchmark.stats["median"]})
            self.write(plots=False)
        return report

    def pytest_terminal_summary(self, terminalreporter):
        if self.runs or self.skipped:
            terminalreporter.write_line(
                f"Wrote {self.write(not self.config.getoption('no_plots'))}"
            )

    def write(self, plots):
        results = {"runs": self.runs, "machine": self.machine, "skipped": sorted(self.skipped)}
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / "results.draft"
        draft.write_text(text := json.dumps(results, default=float), encoding="utf-8")
        draft.replace(self.folder / "results.json")
        return write_report(json.loads(text), self.folder, plots)

    @functools.cached_property
    def machine(self):
        installed = {
            one.name.lower().replace("_", "-"): one.version
            for one in importlib.metadata.distributions()
        }
        gpus = [Place(backend, "gpu", "float32") for backend in BACKENDS]
        has_affinity = hasattr(os, "sched_getaffinity")
        cpu = self.config.hook.pytest_benchmark_generate_machine_info(config=self.config)["cpu"]
        return {
            "cpu": cpu.get("brand_raw", platform.machine()),
            "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
            "gpus": sorted({place.gpu_name() for place in gpus if not place.absence()}),
            "python": platform.python_version(),
            "versions": {name: installed[name] for name in PACKAGES if name in installed},
            "blas": [
                pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"
            ],
        }
