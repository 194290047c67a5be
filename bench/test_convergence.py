"""Time and epochs to come near the minimum, for every solver, place and problem."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import seconds
from bench.places import host
from xpfit._backend import HOST
from xpfit._model.observations import RowOptions, read_rows
from xpfit._objective.penalty import Penalty
from xpfit._solvers.select import select

pytestmark = pytest.mark.filterwarnings("ignore::xpfit.ConvergenceWarning")

GAPS = (1e-2, 1e-3, 1e-6)
SOLVERS = {
    "normal": None,
    "batch": xpfit.BatchGD(epochs=300, tol=1e-6),
    "sgd": xpfit.SGD(epochs=40, tol=1e-6),
    "minibatch": xpfit.MiniBatchGD(epochs=40, tol=1e-6),
}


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


@pytest.mark.parametrize("solver", SOLVERS)
def test_convergence(benchmark, timed, scaled, request, place, solver, case):
    rows, columns = problems.SHAPES.get(case, (0, 0))
    if request.config.getoption("full") and rows >= 10_000:
        rows *= 5
    problem = problems.named(case, scaled(rows), columns, place.dtype)
    X, y = place.put(problem.X, problem.y)
    settings = SOLVERS[solver]

    def fit(settings=settings):
        return xpfit.fit(X, y, solver=settings or "normal", l2=problem.l2, progress=False)

    def stopped_after(epochs):
        """Seconds and true gap of a fit that does nothing but this many epochs."""
        short = settings and replace(settings, epochs=epochs, tol=0)
        first, result = seconds(place, lambda: fit(short))
        time = (
            seconds(place, lambda: fit(short), 1 if first > 0.05 else 3)[0]
            if first < 0.2 or place.backend == "jax"
            else first
        )
        return time, problem.gap(problem.cost(result.coef, result.intercept))

    place.forget_compiled()
    result = timed(fit, checker(problem, place), kind="convergence", solver=solver, problem=case)
    total = int(result.n_iter)
    history = problem.gap(host(result.cost_history))
    # A float32 history is too coarse to show the last gap, so the end is measured too.
    counts = {int(np.argmax(history <= gap)) + 1 for gap in GAPS if (history <= gap).any()}
    points = [
        (epochs, *stopped_after(epochs)) for epochs in sorted(counts | {min(1, total), total})
    ]
    benchmark.extra_info.update(
        shape=X.shape,
        epochs=total,
        history=history.tolist(),
        points=points,
        reached={
            str(gap): next((point[:2] for point in points if point[2] <= gap), None) for gap in GAPS
        },
        memory=place.peak_memory(fit),
        on_moments=solver == "batch"
        and select(
            read_rows(HOST, problem.X, problem.y, None, RowOptions()).sample, Penalty(), settings
        ).gram,
    )


@pytest.mark.places(dtypes="one")
@pytest.mark.parametrize("batch_size", [1, 8, 32, 256, 2048])
def test_minibatch_size(timed, benchmark, scaled, place, batch_size):
    sweep(
        timed,
        benchmark,
        scaled,
        place,
        "batch size",
        batch_size,
        xpfit.MiniBatchGD(batch_size, 0.003, 5),
    )


@pytest.mark.places(dtypes="one")
@pytest.mark.parametrize("rate", [1e-5, 1e-4, 1e-3, 1e-2])
def test_sgd_rate(timed, benchmark, scaled, place, rate):
    sweep(timed, benchmark, scaled, place, "learning rate", rate, xpfit.SGD(rate, 5))


def sweep(timed, benchmark, scaled, place, setting, value, solver):
    problem = problems.ordinary(scaled(100_000), 20)
    X, y = place.put(problem.X, problem.y)
    notes = {"kind": "sweep", "setting": setting, "value": value, "shape": X.shape}
    fit = timed(
        lambda: xpfit.fit(X, y, solver=solver, progress=False), checker(problem, place), **notes
    )
    benchmark.extra_info["history"] = problem.gap(host(fit.cost_history)).tolist()


@pytest.mark.places(dtypes="one")
@pytest.mark.parametrize("case", [10_000, 100_000, 1_000_000])
@pytest.mark.parametrize("solver", SOLVERS)
def test_rows(timed, scaled, place, solver, case):
    problem = problems.ordinary(scaled(case), 20, place.dtype)
    X, y = place.put(problem.X, problem.y)
    notes = {"kind": "rows", "solver": solver, "shape": X.shape}
    timed(lambda: xpfit.fit(X, y, solver=solver, progress=False), checker(problem, place), **notes)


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
