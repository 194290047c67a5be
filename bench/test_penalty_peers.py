"""Lasso, ridge and their cross-validation beside the peers."""

import functools

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host

pytestmark = [
    pytest.mark.places(dtypes="float64"),
    pytest.mark.filterwarnings("ignore:The best penalty lies at the edge"),
]
extra = functools.partial(pytest.param, marks=pytest.mark.full)


@functools.lru_cache(maxsize=1)
def sparse(rows, columns):
    """Neighbouring columns are correlated, and twenty of them matter."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    X[:, 1:] += 0.5 * X[:, :-1]
    y = X[:, rng.choice(columns, 20, replace=False)] @ rng.normal(size=20)
    return X + 1, y + rng.normal(size=rows)


def duality_gap(X, y, coef, l1):
    """Relative to the cost at zero."""
    y, coef = y - y.mean(), host(coef)
    residual = y - X @ coef + X.mean(axis=0) @ coef
    dual = residual * min(1, l1 * len(y) / np.abs(residual @ X).max())
    primal = residual @ residual / 2 + l1 * len(y) * np.abs(coef).sum()
    return (primal - (y @ y - (y - dual) @ (y - dual)) / 2) / (y @ y / 2)


def label(X):
    return "{:,}×{:,}".format(*X.shape)


def native(place, contender, *arrays):
    """Estimators get NumPy arrays wherever xpfit runs."""
    return place.put(*arrays) if contender in ("xpfit", "himalaya") else arrays


@pytest.mark.parametrize("case", ["tall", "wide"])
@pytest.mark.parametrize(
    "contender",
    ["xpfit", "scikit-learn", "the same, precompute=True", extra("skglm"), extra("celer")],
)
def test_lasso(race, scaled, place, case, contender):
    shape = (
        (scaled(100_000, large=True, least=400), 200)
        if case == "tall"
        else (scaled(500), scaled(20_000, large=True))
    )
    X, y = sparse(*shape)
    l1 = np.abs((y - y.mean()) @ X).max() / len(y) * (0.01 if case == "tall" else 0.05)
    if (case, contender) == ("wide", "the same, precompute=True"):
        pytest.skip("a wide lasso is not run with precompute=True")
    data = native(place, contender, X, y)

    def run():
        if contender == "xpfit":
            return xpfit.fit(*data, l1=l1).coef
        if contender in ("skglm", "celer"):
            return peer(contender).Lasso(l1).fit(X, y).coef_
        return (
            peer("sklearn.linear_model")
            .Lasso(l1, precompute=contender != "scikit-learn")
            .fit(X, y)
            .coef_
        )

    def check(coef):
        assert duality_gap(X, y, coef, l1) < (1e-11 if contender == "xpfit" else 1e-2)

    race(f"lasso, {case}", label(X), contender, run, check)


@pytest.mark.parametrize("contender", ["xpfit", "LassoCV"])
def test_lasso_folds(race, scaled, place, contender):
    X, y = sparse(scaled(100_000, large=True, least=1000), 200)
    data = native(place, contender, X, y)

    def run():
        if contender == "xpfit":
            return xpfit.cross_validate(*data, l1_grid="auto", progress=False).errors
        return peer("sklearn.linear_model").LassoCV(cv=5).fit(X, y).mse_path_.mean(axis=1)

    def check(errors):
        assert 0.8 < host(errors).min() < 1.4  # the noise has unit variance

    race("5 folds × 100 lasso penalties", label(X), contender, run, check)


@pytest.mark.parametrize("case", ["one target", "per target"])
@pytest.mark.parametrize("contender", ["xpfit", "RidgeCV", extra("himalaya")])
def test_ridge_leave_one_out(race, scaled, place, case, contender):
    rows, columns, targets = (100_000, 200, None) if case == "one target" else (20_000, 512, 100)
    problem = problems.ordinary(
        scaled(rows, large=True, least=3 * columns), columns, targets=targets
    )
    (X, y), grid = native(place, contender, problem.X, problem.y), np.geomspace(1e-6, 10, 20)
    if contender == "himalaya" and place.backend != "torch":
        pytest.skip("himalaya is run on PyTorch only")
    if contender == "himalaya" and len(y) > 5000:
        pytest.skip("on tall tables himalaya builds matrices of n × n order, up to 256 GB here")

    def run():
        if contender == "xpfit":
            return xpfit.cross_validate(
                X, y, l2_grid=grid, folds="loo", per_target=bool(targets)
            ).best.coef
        if contender == "RidgeCV":
            model = peer("sklearn.linear_model").RidgeCV(
                grid * len(y), alpha_per_target=bool(targets)
            )
            return model.fit(X, y).coef_.T
        # It has no closed form for leave-one-out, so it gets five folds.
        peer("himalaya.backend").set_backend("torch_cuda" if place.device == "gpu" else "torch")
        return (
            peer("himalaya.ridge").RidgeCV(grid * len(y), fit_intercept=True, cv=5).fit(X, y).coef_
        )

    def check(coef):
        assert (problem.X @ host(coef) - problem.y).std(axis=0).max() < 1.05

    race(f"leave-one-out × 20 ridge penalties, {case}", label(X), contender, run, check)
