"""Memory beyond the inputs, and the time to start."""

import subprocess
import sys

import pytest

import xpfit
from bench import problems

SOLVERS = ["normal", "batch", "sgd", "minibatch"]


@pytest.mark.full
@pytest.mark.places(dtypes="float64", devices="cpu")
@pytest.mark.parametrize("case", ["plain", "with terms"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_memory(timed, benchmark, scaled, place, solver, case):
    problem = problems.ordinary(scaled(2_000_000), 50)
    X, y = place.put(problem.X, problem.y)
    terms = [xpfit.Polynomial(2, range(5)), xpfit.Sinusoid(1, [0, 1])] * (case != "plain")

    def fit():
        return xpfit.fit(X, y, solver=solver, features=terms, progress=False)

    def check(result):
        assert problem.gap(float(result.cost(X, y))) < 2e-3

    timed(fit, check, kind="memory", solver=solver, case=case, bytes=problem.X.nbytes)
    benchmark.extra_info["memory"] = place.peak_memory(fit)


@pytest.mark.places(dtypes="float64", devices="cpu")
def test_import(benchmark, place):
    """In a new process that has the backend loaded: importing xpfit, and a first small fit."""
    module = {"jax": "jax.numpy"}.get(place.backend, place.backend)
    code = (
        f"import time, {module} as xp; x = xp.asarray([1.0, 2.0, 4.0]); a = time.perf_counter();"
        "import xpfit; b = time.perf_counter(); assert abs(float(xpfit.fit(x, x).coef[0]) - 1) < 1e-5;"
        "print(b - a, time.perf_counter() - b)"
    )
    output = benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", code],), rounds=1)
    importing, first = map(float, output.split())
    benchmark.extra_info.update(vars(place), kind="import", importing=importing, first=first)
