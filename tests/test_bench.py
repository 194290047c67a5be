"""The benchmark suite runs, at toy size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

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


def test_the_suite_writes_its_report(tmp_path):
    # JAX compiles anew for every table, so it gets one of each kind.
    chosen = "not jax or real or (test_normal_native and 2000000) or import"
    run("bench", "--output", tmp_path, "--scale=0.004", "--dtypes=float64", "-k", chosen)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert all(
        word in report for word in ("scikit-learn", "minibatch", "torch", "jax", "BLAS", "†")
    )
    assert {"convergence-tall.png", "batch-size.png", "rows.png"} <= {
        path.name for path in tmp_path.iterdir()
    }


def test_a_users_own_table(tmp_path):
    X, y = oracles.table()
    np.savez(tmp_path / "mine.npz", X=X, y=y)
    run("bench", "--output", tmp_path, f"--data={tmp_path / 'mine.npz'}", "--backends=numpy")
    runs = [
        entry["extra_info"]
        for entry in json.loads((tmp_path / "results.json").read_text())["benchmarks"]
    ]
    assert [one["shape"] for one in runs] == [[60, 4]] * 8
    assert all(one["reached"]["0.001"] for one in runs)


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
