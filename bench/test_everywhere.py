"""Unusual tables, through every interface, beside scikit-learn and statsmodels."""

import functools

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host

pytestmark = [pytest.mark.full, pytest.mark.places(backends="numpy", dtypes="float64")]

SHAPES = {
    "tiny": (100, 3),
    "one feature": (1_000_000, 1),
    "3,000 features": (8_000, 3_000),
    "wide": (300, 10_000),
    "500 targets": (20_000, 100),
    "weights": (200_000, 30),
    "column-major": (200_000, 30),
    "integers": (200_000, 30),
    "correlated": (200_000, 30),
    "large offsets": (200_000, 30),
    "terms": (100_000, 10),
}


@functools.lru_cache(maxsize=1)
def table(case, rows, columns):
    problem = problems.ordinary(rows, columns, targets=500 if case == "500 targets" else None)
    change = {
        "column-major": np.asfortranarray,
        "integers": lambda X: (100 * X).astype(np.int32),
        "correlated": lambda X: X[:, :1] + X / 100,
        "large offsets": lambda X: X + 1e6,
    }
    weights = np.random.default_rng(0).random(rows) if case == "weights" else None
    return change.get(case, np.asarray)(problem.X), problem.y, weights


def scikit_learn(case, X, y, weights):
    model = peer("sklearn.linear_model").LinearRegression()
    if case != "terms":
        return model.fit(X, y, weights)
    terms = peer("sklearn.preprocessing").PolynomialFeatures(2, include_bias=False)
    return peer("sklearn.pipeline").make_pipeline(terms, model).fit(X, y)


@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn"])
@pytest.mark.parametrize("call", ["fit", "predict", "score"])
@pytest.mark.parametrize("interface", ["arrays", "estimator", "frame"])
@pytest.mark.parametrize("case", SHAPES)
def test_fit_predict_score(race, scaled, place, case, interface, call, contender):
    if interface != "arrays" and case not in (
        "tiny",
        "one feature",
        "wide",
        "500 targets",
        "weights",
    ):
        pytest.skip("estimators and frames are timed on five of the unusual tables")
    rows, columns = SHAPES[case]
    X, y, weights = table(case, scaled(rows), min(columns, scaled(columns, least=100)))
    X = peer("pandas").DataFrame(X).add_prefix("c") if interface == "frame" else X

    def fit():
        if contender != "xpfit":
            return scikit_learn(case, X, y, weights)
        if interface == "estimator":
            return xpfit.sklearn.LinearRegression().fit(X, y, weights)
        return xpfit.fit(
            X, y, sample_weight=weights, features=[xpfit.Polynomial(2)] * (case == "terms")
        )

    model = None if call == "fit" else fit()
    run = {"fit": fit, "predict": lambda: model.predict(X), "score": lambda: model.score(X, y)}[
        call
    ]

    def check(result):  # the noise has unit variance
        if call == "score":
            assert result > 1 - 1.3 / y.var(axis=0).min()
        else:
            assert (y - (result.predict(X) if call == "fit" else result)).var() < 1.3

    race(
        f"unusual tables, {call} on {interface}",
        "{}, {:,}×{:,}".format(case, *X.shape),
        contender,
        run,
        check,
    )


@pytest.mark.parametrize("contender", ["xpfit", "statsmodels"])
@pytest.mark.parametrize("kind", ["nonrobust", "HC1", "cluster", "HAC"])
@pytest.mark.parametrize("case", [(100, 3), (300_000, 10)], ids=str)
def test_errors(race, scaled, place, case, kind, contender):
    problem = problems.ordinary(scaled(case[0], least=100), case[1])
    X, y = problem.X, problem.y
    options = {"cluster": {"groups": np.arange(len(y)) % 50}, "HAC": {"maxlags": 5}}.get(kind, {})
    api = peer("statsmodels.api")

    def run():
        if contender == "xpfit":
            return xpfit.infer(X, y, cov_type=kind, **options).stderr
        result = api.OLS(y, api.add_constant(X)).fit(cov_type=kind, cov_kwds=options, use_t=True)
        return [result.bse, result.pvalues, result.f_pvalue, result.aic, result.rsquared_adj][0]

    def check(stderr):
        np.testing.assert_allclose(stderr[1:] * X.std(axis=0) * len(y) ** 0.5, 1, atol=0.5)

    race("infer, other tables", "{}, {:,}×{:,}".format(kind, *X.shape), contender, run, check)


@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn"])
@pytest.mark.parametrize("name", ["Ridge", "Lasso", "RidgeCV", "LassoCV"])
@pytest.mark.parametrize("case", [(100, 3), (2_000, 50), (100, 2_000)], ids=str)
@pytest.mark.filterwarnings("ignore:Objective did not converge")
def test_penalised_estimators(race, scaled, place, case, name, contender):
    problem = problems.ordinary(case[0], min(case[1], scaled(case[1], least=150)))
    X, y = problem.X, problem.y
    kind = getattr(xpfit.sklearn if contender == "xpfit" else peer("sklearn.linear_model"), name)

    def check(model):
        assert np.mean((host(model.predict(X)) - y) ** 2) <= y.var() * (1 + 1e-9)

    race(
        f"{name}, small tables",
        "{:,}×{:,}".format(*X.shape),
        contender,
        lambda: kind().fit(X, y),
        check,
    )
