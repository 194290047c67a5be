"""Inference, frames and estimators."""

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host
from bench.test_exact_peers import near_minimum


@pytest.mark.places(dtypes="float64")
@pytest.mark.parametrize("case", ["nonrobust", "HC3"])
@pytest.mark.parametrize("contender", ["xpfit", "statsmodels"])
def test_infer(race, scaled, place, case, contender):
    problem = problems.ordinary(scaled(200_000, large=True, least=2000), 100)
    X, y = place.put(problem.X, problem.y)
    design = np.column_stack([np.ones(len(y)), problem.X])

    def run():
        if contender == "xpfit":
            return xpfit.infer(X, y, cov_type=case).stderr
        return peer("statsmodels.api").OLS(problem.y, design).fit(cov_type=case).bse

    def check(stderr):  # the columns are independent, and the noise has unit variance
        np.testing.assert_allclose(
            host(stderr)[1:] * problem.X.std(axis=0) * len(y) ** 0.5, 1, atol=0.25
        )

    race(f"infer, {case}", "{:,}×{:,}".format(*X.shape), contender, run, check)


@pytest.mark.places(backends="numpy", dtypes="float64")
@pytest.mark.parametrize("contender", ["xpfit", "as an estimator", "from pandas", "from polars"])
def test_interfaces(race, scaled, place, contender):
    """Here the "peers" are other ways to call xpfit, so the ratio is their cost."""
    problem = problems.ordinary(scaled(200_000, least=300), 100)
    X, y = problem.X, problem.y
    if contender.startswith("from"):
        X = peer(contender.split()[1]).DataFrame(
            {f"c{at}": column.copy() for at, column in enumerate(X.T)}
        )

    def run():
        return (
            xpfit.sklearn.LinearRegression().fit(X, y).fit_
            if "estimator" in contender
            else xpfit.fit(X, y)
        )

    race(
        "cost of an interface",
        "{:,}×{:,}".format(*X.shape),
        contender,
        run,
        near_minimum(problem, 1e-9),
    )
