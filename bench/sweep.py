"""xpfit beside scikit-learn over four decades of rows and of columns, as one heat map.

python -m bench.sweep [--jobs lasso,ridge] [--backends numpy] [--output FOLDER]
"""

import argparse
import itertools
import json
import signal
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn import linear_model

import xpfit
from bench import heat_map, problems
from bench.conftest import seconds
from bench.places import BACKENDS, Place, host

ROWS, COLUMNS = [10**power for power in range(2, 7)], [2 * 10**power for power in range(5)]
MOST_VALUES = 2 * 10**7
CORRELATIONS = {"independent": 0.0, "correlated": 0.99}
DTYPES = ["float64", "float32"]
JOBS = ["least squares", "ridge", "lasso", "ridge CV", "lasso CV"]
#: A peer is stopped once it has taken this many times as long as xpfit, and at least this long.
PATIENCE, LEAST_WAIT = 2, 0.5
#: PyTorch and JAX are timed on the float64 jobs that take NumPy this many seconds.
LONG_JOB = 0.05
#: A first call that takes this many seconds is timed as it is, unless it compiles.
WARM_ANYWAY = 1


def penalties(job, X, y):
    """l1 is a fiftieth of that which leaves no coefficient."""
    l1_max = float(np.abs((y - y.mean()) @ X).max() / len(y))
    return l1_max / 50 * (job == "lasso"), 0.01 * (job == "ridge")


def cost(job, coef, X, y):
    l1, l2 = penalties(job, X, y)
    return np.var(X @ coef - y, dtype=float) / 2 + l1 * np.abs(coef).sum() + l2 * (coef @ coef) / 2


def contenders(job, X, y):
    """xpfit as a function of the arrays, and scikit-learn's estimator for the same job."""
    (l1, _), (_, l2) = penalties("lasso", X, y), penalties("ridge", X, y)
    grid = np.geomspace(1e-4, 100, 20)
    return {
        "least squares": (xpfit.fit, linear_model.LinearRegression()),
        "ridge": (lambda X, y: xpfit.fit(X, y, l2=l2), linear_model.Ridge(l2 * len(y))),
        "lasso": (lambda X, y: xpfit.fit(X, y, l1=l1), linear_model.Lasso(l1)),
        "ridge CV": (
            lambda X, y: xpfit.cross_validate(X, y, l2_grid=grid, folds="loo").best,
            linear_model.RidgeCV(grid * len(y)),
        ),
        "lasso CV": (
            lambda X, y: xpfit.cross_validate(X, y, l1_grid="auto", progress=False).best,
            linear_model.LassoCV(),
        ),
    }[job]


def warm_seconds(place, function, limit=0):
    """The median of the calls after the first, and the result; or None after `limit` seconds."""

    def give_up(*_):
        raise TimeoutError

    time.sleep(0.05)  # the idle threads of another library spin for a while
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        first, result = seconds(place, function)
    except TimeoutError:
        return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    if first > WARM_ANYWAY and place.backend != "jax":
        return first, result
    return seconds(place, function, rounds=int(np.clip(0.1 / first, 1, 25)))


def measure(job, X, y, backends):
    """Seconds by contender. Those of a peer that was stopped are a lower bound."""
    (ours, theirs), numpy = contenders(job, X, y), Place("numpy", dtype=X.dtype.name)
    own, fit = warm_seconds(numpy, lambda: ours(X, y))
    limit = max(PATIENCE * own, LEAST_WAIT)
    try:
        peer = warm_seconds(numpy, lambda: theirs.fit(X, y), limit)
    except ValueError:  # in float32, LassoCV may reject its own Gram matrix
        peer, limit = None, np.nan
    if peer and "CV" not in job:  # each minimises the same cost, and xpfit exactly
        assert cost(job, fit.coef, X, y) <= cost(job, theirs.coef_, X, y) + 1e-6
    found = {
        "numpy": own,
        "scikit-learn": peer[0] if peer else limit,
        "stopped": not peer and limit > 0,
    }
    for backend in backends if own >= LONG_JOB and X.dtype == float else ():
        place = Place(backend, dtype=X.dtype.name)
        with place.scope():
            data = place.put(X, y)
            found[backend], other = warm_seconds(place, lambda data=data: ours(*data))
        assert np.allclose(host(other.coef), fit.coef, atol=0.02 * np.abs(fit.coef).max())
    return found


def sweep(jobs, backends, rows, columns, dtypes):
    shapes = [(n, d) for n, d in itertools.product(rows, columns) if n * d <= MOST_VALUES]
    for (n, d), (data, correlation) in itertools.product(shapes, CORRELATIONS.items()):
        problem = problems.autoregressive(n, d, correlation)
        for dtype, job in itertools.product(dtypes, jobs):
            found = measure(job, problem.X.astype(dtype), problem.y.astype(dtype), backends)
            cell = {"job": job, "rows": n, "columns": d, "data": data, "dtype": dtype} | found
            print(json.dumps(cell), flush=True)
            yield cell


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {"jobs": JOBS, "backends": BACKENDS, "rows": ROWS, "columns": COLUMNS}
    for name, default in (choices | {"dtypes": DTYPES}).items():
        kind = type(default[0])
        parser.add_argument(
            f"--{name}",
            type=lambda text, kind=kind: [kind(one) for one in text.split(",")],
            default=default,
            help="a list with commas; by default %(default)s",
        )
    parser.add_argument("--output", type=Path, default=Path("output/bench"))
    options = parser.parse_args(arguments)
    others = [backend for backend in options.backends if backend != "numpy"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a peer that stops unconverged is timed all the same
        cells = list(sweep(options.jobs, others, options.rows, options.columns, options.dtypes))
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "sweep.json").write_text(json.dumps(cells))
    heat_map.draw(cells, options.output / "sweep.png")


if __name__ == "__main__":
    main()
