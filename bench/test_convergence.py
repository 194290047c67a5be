"""The gap to the minimum against time, for every solver, backend and table."""

import itertools
import time

import numpy as np
import pytest

import xpfit
from bench import problems, textbook
from bench.places import host
from xpfit._solvers.descent import driver

pytestmark = pytest.mark.filterwarnings("ignore::xpfit.ConvergenceWarning")

GAPS = (1e-3, 1e-6)
#: The self-tuned descents, under their names in `xpfit.fit`, with a limit on their epochs.
TUNED = {
    "batch": xpfit.BatchGD(epochs=500, tol=min(GAPS)),
    "sgd": xpfit.SGD(epochs=60, tol=min(GAPS)),
    "minibatch": xpfit.MiniBatchGD(epochs=60, tol=min(GAPS)),
}
SOLVERS = ["normal", *TUNED, *textbook.BATCH_SIZES]
one_type = pytest.mark.places(dtypes="one")


def pytest_generate_tests(metafunc):
    if metafunc.function is test_convergence:
        own = metafunc.config.getoption("data")
        metafunc.parametrize("case", [str(own)] if own else list(problems.SHAPES))


def checker(problem, place):
    def check(fit):
        """The cost that it reports is the one that it has, and an exact fit has the least."""
        gap = problem.gap(problem.cost(fit.coef, fit.intercept))
        claimed = problem.gap(host(fit.cost_history)[-1]) if int(fit.n_iter) else 0.0
        assert gap == pytest.approx(
            claimed, rel=1e-3, abs=1e-6 if place.dtype == "float64" else 1e-3
        )

    return check


@pytest.fixture
def traced(place, timed, benchmark, monkeypatch):
    """Time a fit, and record the gap and the wall time at the end of each of its epochs."""

    def run(problem, solver, /, **notes):
        X, y = place.put(problem.X, problem.y)
        calls = []

        def fit():
            calls.append([(0, time.perf_counter())])
            return xpfit.fit(X, y, solver=solver, l2=problem.l2, progress=False)

        def advance(*arguments, advance=driver.advance):
            """Batch steps on the moments come many at once, and share their time evenly."""
            done, began = calls[-1][-1][0], time.perf_counter()
            result = advance(*arguments)
            count = place.wait(result[-1]).shape[-1]
            calls[-1] += [(done, began), (done + count, time.perf_counter())]
            return result

        with monkeypatch.context() as patch:
            patch.setattr(driver, "advance", advance)
            check, is_slow = checker(problem, place), problem.X.size > textbook.LARGE_TABLE
            result = timed(fit, check, once=is_slow, shape=problem.X.shape, **notes)
        gaps, rounds = problem.gap(host(result.cost_history)), benchmark.stats["rounds"]
        benchmark.extra_info.update(
            method=result.method,
            time=benchmark.stats["median"],
            gaps=gaps.tolist(),
            times=np.median([_epoch_ends(stamps) for stamps in calls[-rounds:]], axis=0).tolist(),
            final_gap=problem.gap(problem.cost(result.coef, result.intercept)),
        )
        return benchmark.extra_info

    return run


def _epoch_ends(stamps):
    (_, start), *pairs = stamps
    spans = zip(pairs[::2], pairs[1::2], strict=True)
    ends = [np.linspace(began, end, last - first + 1)[1:] for (first, began), (last, end) in spans]
    return np.concatenate([[], *ends]) - start


def measure(traced, problem, solver, case):
    """`reached` has the seconds and the epochs to each gap."""
    notes = {"kind": "convergence", "solver": solver, "problem": case, "l2": problem.l2}
    settings = TUNED.get(solver, solver)
    if solver in textbook.BATCH_SIZES:
        size = textbook.BATCH_SIZES[solver]
        epochs = textbook.epochs_for(problem, size)
        notes["rate"] = textbook.best_rate(problem, size, epochs)
        settings = textbook.solver(size, notes["rate"], epochs)
    run = traced(problem, settings, **notes)
    points = zip(run["times"], itertools.count(1), run["gaps"])
    points = [*points, (run["time"], len(run["gaps"]), run["final_gap"])]
    run["reached"] = {
        str(gap): next((point[:2] for point in points if point[2] <= gap), None) for gap in GAPS
    }


@one_type
@pytest.mark.parametrize("solver", SOLVERS)
def test_convergence(traced, scaled, request, place, solver, case):
    rows, columns = problems.SHAPES.get(case, (0, 0))
    if request.config.getoption("full") and rows >= 10_000:
        rows *= 5
    problem = problems.named(
        case, scaled(rows), columns, place.dtype, request.config.getoption("l2")
    )
    measure(traced, problem, solver, case)


@pytest.mark.places(dtypes="float32")
@pytest.mark.parametrize("solver", SOLVERS)
def test_many_columns(traced, scaled, place, solver):
    rows, columns = problems.MANY_COLUMNS
    problem = problems.named("many columns", scaled(rows), scaled(columns), place.dtype)
    measure(traced, problem, solver, "many columns")


@one_type
@pytest.mark.parametrize("batch_size", [1, 32, 1024])
def test_batch_size(traced, scaled, place, batch_size):
    problem = problems.named("tall", scaled(20_000), 20, place.dtype)
    epochs = textbook.epochs_for(problem, batch_size)
    rate = textbook.best_rate(problem, batch_size, epochs)
    solver = textbook.solver(batch_size, rate, epochs)
    traced(problem, solver, kind="batch size", batch_size=batch_size, rate=rate)


@one_type
@pytest.mark.parametrize("rate", [1e-5, 1e-4, 1e-3, 1e-2])
def test_learning_rate(traced, scaled, place, rate):
    problem = problems.named("tall", scaled(20_000), 20, place.dtype)
    traced(problem, xpfit.SGD(rate, 10), kind="learning rate", rate=rate)
