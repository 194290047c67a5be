"""The benchmark suite runs, at toy size."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import oracles
from tests.libraries import shared


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if "PYTEST" not in name},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_suite_opens_with_its_answer(tmp_path):
    # JAX compiles anew for every table, so it gets one.
    chosen = "(numpy or real) and not (jax and textbook)"
    run("bench", "--output", tmp_path, "--scale=0.004", "-k", chosen)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.split("\n\n")[1] == "## Which solver to use"
    words = (
        "textbook SGD, rate",
        "SVRG",
        "conjugate gradients",
        "not reached: ",
        "torch",
        "jax",
        "BLAS",
    )
    assert [word for word in words if word not in report] == []
    pictures = {"overview.png", "convergence-many-columns.png", "batch-size.png"}
    assert pictures <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_the_races_write_their_report(tmp_path):
    chosen = "not jax or (test_normal_native and 2000000) or import"
    run("bench", "--races", "--output", tmp_path, "--scale=0.004", "-k", chosen)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert all(word in report for word in ("scikit-learn", "Adam", "torch", "jax", "BLAS"))


@pytest.mark.slow
def test_a_users_own_table_with_targets_and_a_ridge(tmp_path):
    X, y = oracles.table(targets=3)
    np.savez(tmp_path / "mine.npz", X=X, y=y)
    options = f"--data={tmp_path / 'mine.npz'}", "--l2=0.1", "--backends=numpy"
    run("bench", "--output", tmp_path, *options)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [(one["shape"], one["l2"]) for one in runs] == [([60, 4], 0.1)] * 7
    assert all(one["reached"]["1e-06"] for one in runs if "rate" not in one)
    assert all(np.all(np.diff(one["times"]) > 0) for one in runs)


@pytest.mark.slow
def test_the_first_step_on_a_gpu_can_be_rehearsed(tmp_path):
    settings = {"PYTHON": sys.executable, "OUT": str(tmp_path), "REHEARSE": "1"}
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    script = Path(__file__).parents[1] / ".ci" / "gpu"
    subprocess.run(
        [script, "smoke", "-k", "torch and 5000000"], env=environment | settings, check=True
    )
    report = (tmp_path / "smoke" / "report.md").read_text(encoding="utf-8")
    assert re.search(r"\| lstsq \| [\d.]+× \| 5.0× \| (met|missed) \|", report)
    assert "passed" in (tmp_path / "log.txt").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_sweep_draws_its_heat_map(tmp_path):
    run(
        "bench.sweep",
        "--output",
        tmp_path,
        "--rows=60",
        "--columns=3,70",
        "--backends=numpy",
        "--dtypes=float64",
    )
    cells = json.loads((tmp_path / "sweep.json").read_text())
    assert len(cells) == 20
    assert (tmp_path / "sweep.png").stat().st_size


def test_the_nist_table():
    rows = [line.split("|") for line in run("bench.nist", shared("nist")).splitlines()[2:]]
    assert len(rows) == 11
    assert all(float(row[2]) >= (7 if "Filip" in row[1] else 12) for row in rows)
