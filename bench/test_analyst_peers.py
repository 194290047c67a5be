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
@pytest.mark.parametrize(
    "case", [(3, 4, "iid"), (20, 100, "iid"), (20, 100, "hetero"), (20, 100, "cluster")], ids=str
)
@pytest.mark.parametrize("contender", ["xpfit", "statsmodels", "pyfixest"])
def test_formula(race, scaled, place, case, contender):
    *levels, kind = case
    rng, n_rows = np.random.default_rng(0), scaled(500_000, large=True, least=5000)
    rows = peer("pandas").DataFrame({name: rng.normal(size=n_rows) for name in "abc"})
    for name, count in zip("AB", levels, strict=True):
        rows[name] = np.char.add(name, rng.integers(count, size=n_rows).astype(str))
    rows["y"], rows["firm"] = rows.a * rows.b + rng.normal(size=n_rows), np.arange(n_rows) % 1000
    formula, cov_type = (
        "y ~ a * b + c + A + B",
        {"iid": "nonrobust", "hetero": "HC1"}.get(kind, kind),
    )
    groups = {"groups": rows["firm"]} if kind == "cluster" else {}

    def run():
        if contender == "xpfit":
            return xpfit.infer(formula, rows, cov_type=cov_type, **groups).to_frame()["stderr"]
        if contender == "pyfixest":
            return (
                peer("pyfixest")
                .feols(formula, rows, vcov={"CRV1": "firm"} if groups else kind)
                .se()
            )
        model = peer("statsmodels.formula.api").ols(formula, rows)
        return model.fit(cov_type=cov_type, cov_kwds=groups).bse

    def check(stderr):
        assert stderr["a:b"] * n_rows**0.5 == pytest.approx(1, abs=0.2)

    case = "{:,} rows, {} and {} levels".format(n_rows, *levels)
    race(f"infer with a formula, {cov_type}", case, contender, run, check)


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


@pytest.mark.places(backends="numpy", dtypes="float64")
@pytest.mark.parametrize("case", [2520, 25_200])
@pytest.mark.parametrize("contender", ["xpfit", "statsmodels loop", "lstsq loop"])
def test_gaps_per_target(race, scaled, place, case, contender):
    """Assets that are listed on different days."""
    rng, n_rows = np.random.default_rng(0), scaled(case, least=1000)
    X = rng.normal(size=(n_rows, 5))
    y = X[:, :1] + rng.normal(size=(n_rows, 500))
    y[np.arange(n_rows)[:, None] < rng.integers(n_rows * 4 // 5, size=500)] = np.nan
    design = np.column_stack([X, np.ones(n_rows)])

    def run():
        if contender == "xpfit":
            return xpfit.fit(X, y, missing="drop_per_target").coef[0]
        if contender == "statsmodels loop":
            return [peer("statsmodels.api").OLS(one, design, "drop").fit().params[0] for one in y.T]
        return [np.linalg.lstsq(design[~np.isnan(one)], one[~np.isnan(one)])[0][0] for one in y.T]

    def check(slopes):
        np.testing.assert_allclose(slopes, 1, atol=0.4)

    race("500 targets with gaps of their own", f"{n_rows:,}×5", contender, run, check)


@pytest.mark.places(backends="numpy", dtypes="float64")
@pytest.mark.parametrize("contender", ["xpfit", "pandas ewm"])
def test_halflife(race, scaled, place, contender):
    problem = problems.ordinary(scaled(500_000, large=True, least=1000), 5)
    rows = peer("pandas").DataFrame(np.column_stack([problem.X, problem.y]))

    def run():
        if contender == "xpfit":
            return xpfit.rolling(problem.X, problem.y, halflife=60).coef[-1]
        covariances = rows.ewm(halflife=60).cov().to_numpy().reshape(-1, 6, 6)[10:]
        return np.linalg.solve(covariances[:, :5, :5], covariances[:, :5, 5:])[-1, :, 0]

    def check(coef):
        weights = 0.5 ** (np.arange(1000)[::-1] / 60)
        expected = xpfit.fit(problem.X[-1000:], problem.y[-1000:], sample_weight=weights).coef
        np.testing.assert_allclose(coef, expected, atol=1e-3)

    race("rolling, halflife 60", f"{len(rows):,}×5", contender, run, check)
