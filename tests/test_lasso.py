"""l1 and `positive`: scikit-learn run to convergence, and the optimality conditions."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet

import xpfit
from tests import oracles, reference
from tests.arbiter import Arbiter
from tests.libraries import host


def scikit_learn(X, y, l1, l2=0.0, weights=None, **options):
    model = ElasticNet(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**6, **options)
    model.fit(X, y, sample_weight=weights)
    return model.coef_.T, model.intercept_


@pytest.mark.parametrize("shape", [(60, 12), (25, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize("elastic", [False, True], ids=["lasso", "all options"])
def test_equals_scikit_learn(lib, shape, elastic):
    X, y = lib.stored(*oracles.table(*shape, targets=2 if elastic else None))
    weights = np.arange(len(X)) % 4.0 if elastic else None
    l1, l2 = y.std() / 8, 0.05 * elastic
    coef, intercept = scikit_learn(X, y, l1, l2, weights, positive=elastic)
    fit = xpfit.fit(lib(X), lib(y), l1=l1, l2=l2, positive=elastic, sample_weight=weights)
    lib.assert_close(fit.coef, coef, 1e-9, 1e-4)
    lib.assert_close(fit.intercept, intercept, 1e-9, 2e-4)
    np.testing.assert_array_equal(host(fit.coef) == 0, coef == 0)
    lib.assert_close(
        fit.cost(lib(X), lib(y), weights), oracles.cost(X, y, coef, intercept, weights, l2, l1)
    )
    assert bool(fit.converged)


@pytest.mark.parametrize("condition", [10, 3000])
def test_a_large_table(lib, condition):
    if (lib.name, lib.double, condition) == ("strict", False, 3000):
        pytest.skip("beyond float32: see test_float32_with_nearly_equal_columns")
    X, y = lib.stored(*oracles.conditioned(20_000, 8, condition, 0.01))
    coef, _ = Arbiter(X, y).minimum(l1=1e-7)
    assert np.count_nonzero(coef) >= 7
    lib.assert_close(xpfit.fit(lib(X), lib(y), l1=1e-7).coef, coef, 1e-12, 1e-5)


def test_penalties_per_feature_per_target_and_standardised():
    X, y = oracles.table(targets=2)
    strengths = np.array([[0.5, 0.1], [0.1, 3.0], [2.0, 0.2], [0.3, 0.3]])
    fit = xpfit.fit(X, y, l1=strengths, standardize=True)
    for target in range(2):
        scale = X.std(axis=0) * strengths[:, target]
        np.testing.assert_allclose(
            fit.coef[:, target], scikit_learn(X / scale, y[:, target], 1.0)[0] / scale, atol=1e-9
        )


def test_positive_alone_is_non_negative_least_squares(lib):
    X, y = lib.stored(*oracles.table(40, 10))
    fit = xpfit.fit(lib(X), lib(y), positive=True, fit_intercept=False)
    lib.assert_close(fit.coef, scipy.optimize.nnls(X, y)[0])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(1, 60),
    columns=st.integers(1, 150),
    kind=st.sampled_from(["plain", "correlated", "duplicated", "low rank", "units", "dummies"]),
    share=st.sampled_from([1.5, 0.5, 1e-2, 1e-4, 1e-7, 0]),
    l2=st.sampled_from([0, 0, 1e-3]),
    positive=st.booleans(),
    free=st.booleans(),
)
def test_optimality_conditions(seed, rows, columns, kind, share, l2, positive, free):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    X = {
        "plain": X,
        "correlated": X[:, :1] + 0.01 * X,
        "duplicated": X[:, rng.integers(0, columns // 3 + 1, columns)],
        "low rank": X[:, :3] @ rng.normal(size=(min(3, columns), columns)),
        "units": X * 10.0 ** rng.uniform(-4, 4, columns) + 100,
        "dummies": 1.0 * (X > 1),
    }[kind]
    y = rng.normal(size=rows) + X[:, 0] / (1 + X[:, 0].std())
    centred = X - X.mean(axis=0)
    l1 = np.full(columns, share * np.abs(centred.T @ y).max() / rows)
    l1[:2] *= not free
    fit = xpfit.fit(X, y, l1=l1, l2=l2, positive=positive)
    gradient = centred.T @ (centred @ fit.coef - y + y.mean()) / rows + l2 * fit.coef
    at_zero = np.maximum((-gradient if positive else np.abs(gradient)) - l1, 0)
    broken = np.where(fit.coef == 0, at_zero, np.abs(gradient + l1 * np.sign(fit.coef)))
    assert fit.converged
    assert (broken <= 1e-9 * (X.std(axis=0) + 1e-3) * (1 + np.abs(fit.coef) @ X.std(axis=0))).all()
    assert not positive or (fit.coef >= 0).all()


def test_batch_descent_takes_proximal_steps(lib):
    X, y = lib.stored(*oracles.table())
    coef, intercept = np.zeros(4), 0.0
    for _ in range(20):
        residual = X @ coef + intercept - y
        coef, intercept = (
            coef - 0.05 * (X.T @ residual / 60 + 0.1 * coef),
            intercept - 0.05 * residual.mean(),
        )
        coef = np.sign(coef) * np.maximum(np.abs(coef) - 0.05 * 0.6, 0)
    fit = xpfit.fit(
        lib(X), lib(y), l1=0.6, l2=0.1, solver=xpfit.BatchGD(0.05, 20, precondition=False)
    )
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.cost_history[-1], oracles.cost(X, y, coef, intercept, l2=0.1, l1=0.6))


@pytest.mark.parametrize(
    "options", [{"l1": 0.3}, {"positive": True}, {"l1": 0.1, "l2": 0.1, "positive": True}], ids=str
)
@pytest.mark.parametrize("shape", [(200, 10), (30, 80)], ids=["tall", "wide"])
def test_batch_descent_finds_the_minimum(options, shape):
    X, y = oracles.table(*shape)
    fit, exact = xpfit.fit(X, y, solver="batch", **options), reference.fit(X, y, **options)
    assert fit.converged
    assert fit.cost(X, y) == pytest.approx(exact.cost(X, y), rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("solver", ["sgd", "minibatch"])
@pytest.mark.parametrize("options", [{"l1": 0.1}, {"positive": True}], ids=str)
def test_stochastic_solvers_name_those_that_can(solver, options):
    with pytest.raises(ValueError, match=r'"normal".*"batch"'):
        xpfit.fit(*oracles.table(), solver=solver, **options)


def test_float32_with_nearly_equal_columns(lib32):
    rng = np.random.default_rng(0)
    detail = rng.normal(size=(300, 5))
    X, y = lib32.stored(rng.normal(size=(300, 1)) + 1e-3 * detail, detail @ [1, -1, 2, -2, 0])
    if lib32.name == "strict":  # which has nothing wider to turn to
        with pytest.warns(xpfit.ConvergenceWarning, match="use float64"):
            assert not xpfit.fit(lib32(X), lib32(y), l1=1e-6).converged
    else:
        lib32.assert_close(
            xpfit.fit(lib32(X), lib32(y), l1=1e-6).coef, reference.fit(X, y, l1=1e-6).coef
        )
