"""The three textbook descents, each at the best rate that a small search finds."""

import contextlib

import numpy as np

import xpfit

#: Rows in a step, or None for all.
BATCH_SIZES = {"textbook batch": None, "textbook SGD": 1, "textbook mini-batch": 32}
#: Gaps below this are rounding, and count as equal.
FLOOR = 1e-9
#: In values.
LARGE_TABLE = 2 * 10**7
SEARCH = (
    "A textbook descent steps on z-scored columns at a constant rate. Its search starts at "
    "3 / (1 + columns / batch size), and divides the rate by 3 until the final gap stops falling. "
    "The search is not timed."
)


def solver(batch_size, rate, epochs):
    if batch_size is None:
        return xpfit.BatchGD(rate, epochs)
    return (
        xpfit.SGD(rate, epochs) if batch_size == 1 else xpfit.MiniBatchGD(batch_size, rate, epochs)
    )


def epochs_for(problem, batch_size):
    """Few on a large table, so that the suite stays short."""
    if problem.X.size > LARGE_TABLE:
        return 50 if batch_size is None else 5
    return 500 if batch_size is None else 15


def best_rate(problem, batch_size, epochs):
    """On NumPy, since every backend takes the same steps."""
    if (batch_size, epochs) not in problem.rates:
        problem.rates[batch_size, epochs] = _search(problem, batch_size, epochs)
    return problem.rates[batch_size, epochs]


def _search(problem, batch_size, epochs):
    n_rows, n_columns = problem.X.shape
    rate, best = 3 / (1 + n_columns / (batch_size or n_rows)), np.inf
    while True:
        gap = np.inf
        with contextlib.suppress(xpfit.DivergenceError):
            settings = solver(batch_size, rate, epochs)
            fit = xpfit.fit(problem.X, problem.y, l2=problem.l2, solver=settings, progress=False)
            gap = max(FLOOR, problem.gap(float(fit.cost_history[-1])))
        if best <= gap and best < np.inf:
            return 3 * rate
        rate, best = rate / 3, gap
