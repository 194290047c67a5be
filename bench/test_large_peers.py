"""Streams, Dask, moving windows and groups."""

import itertools

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host
from bench.test_exact_peers import near_minimum

pytestmark = pytest.mark.places(backends="numpy", dtypes="float64")


@pytest.mark.parametrize("gigabytes", [0, 5, 50])
def test_stream(timed, benchmark, scaled, place, gigabytes):
    """Zero stands for the table in memory, which the streams repeat in chunks of 40 MB."""
    problem = problems.ordinary(scaled(2_000_000, large=True, least=2000), 50)
    size = scaled(100_000, least=100)
    chunks = [
        (problem.X[at : at + size], problem.y[at : at + size])
        for at in range(0, len(problem.y), size)
    ]
    repeats = max(1, round(gigabytes * 1.25))  # of 0.8 GB with --full

    def run():
        if not gigabytes:
            return xpfit.fit(problem.X, problem.y)
        return xpfit.fit(
            itertools.chain.from_iterable(itertools.repeat(chunks, repeats)), progress=False
        )

    notes = {
        "rows": repeats * len(problem.y),
        "bytes": repeats * problem.X.nbytes,
        "streamed": gigabytes > 0,
    }
    timed(run, near_minimum(problem, 1e-9), kind="stream", **notes)
    benchmark.extra_info["memory"] = place.peak_memory(run)


@pytest.mark.parametrize(
    "contender", ["xpfit", "dask.array lstsq", pytest.param("dask-ml", marks=pytest.mark.full)]
)
def test_dask(race, scaled, place, contender):
    da, problem = (
        peer("dask.array"),
        problems.ordinary(scaled(2_000_000, large=True, least=2000), 50),
    )
    size = len(problem.y) // 20
    X, y = (
        da.from_array(problem.X, (size, 50), name=False),
        da.from_array(problem.y, size, name=False),
    )

    def run():
        if contender == "xpfit":
            return xpfit.fit(X, y)
        if contender == "dask-ml":
            model = peer("dask_ml.linear_model").LinearRegression(solver="newton").fit(X, y)
            return model.coef_, model.intercept_
        design = da.concatenate([X, da.ones((len(y), 1), chunks=size)], axis=1).rechunk({1: -1})
        solution = da.linalg.lstsq(design, y)[0].compute()
        return solution[:-1], solution[-1]

    race("fit on Dask", "{:,}×{:,}".format(*X.shape), contender, run, near_minimum(problem))


def assert_fits(coef, X, y):
    np.testing.assert_allclose(host(coef), np.linalg.lstsq(X - X.mean(axis=0), y)[0], atol=1e-7)


@pytest.mark.parametrize("case", [(500_000, 5), (10_000, 100)], ids=str)
@pytest.mark.parametrize(
    "contender", ["xpfit", "RollingOLS", pytest.param("polars-ds", marks=pytest.mark.full)]
)
def test_rolling(race, scaled, place, case, contender):
    (rows, columns), window = case, 252
    problem = problems.ordinary(scaled(rows, large=True, least=300), columns)
    X, y = problem.X, problem.y
    design, frame = np.column_stack([X, np.ones(len(y))]), peer("polars").DataFrame(X)
    with_target = frame.with_columns(y=y)

    def run():
        if contender == "xpfit":
            return xpfit.rolling(X, y, window).coef[-1]
        if contender == "polars-ds":
            fits = peer("polars_ds").rolling_lin_reg(
                *frame.columns, target="y", window_size=window, add_bias=True
            )
            return with_target.select(fits).item(-1, 0)["coeffs"][:columns]
        model = peer("statsmodels.regression.rolling").RollingOLS(y, design, window)
        return model.fit(params_only=True).params[-1, :columns]

    def check(coef):
        assert_fits(coef, X[-window:], y[-window:])

    race(f"rolling, {columns} features", "{:,}×{:,}".format(*X.shape), contender, run, check)


@pytest.mark.parametrize(
    "contender", ["xpfit", "groupby with lstsq", "the same, on one block of values"]
)
def test_grouped(race, scaled, place, contender):
    count = scaled(10_000, large=True, least=10)
    problem, groups = (
        problems.ordinary(50 * count, 5),
        np.random.default_rng(0).integers(0, count, 50 * count),
    )
    X, y = problem.X, problem.y
    frame = peer("pandas").DataFrame(X).assign(one=1.0, y=y)

    def solve(rows):
        if contender == "groupby with lstsq":
            return np.linalg.lstsq(rows[[*range(5), "one"]].to_numpy(), rows["y"].to_numpy())[0]
        values = rows.to_numpy()  # which saves picking the columns of each group
        return np.linalg.lstsq(values[:, :-1], values[:, -1])[0]

    def run():
        if contender == "xpfit":
            return xpfit.grouped(X, y, groups)[1].coef[0]
        return frame.groupby(groups).apply(solve).iloc[0][:5]

    race(
        "grouped",
        f"{count:,} groups of about 50×5",
        contender,
        run,
        lambda coef: assert_fits(coef, X[groups == 0], y[groups == 0]),
    )
