"""`bounds`, against SciPy's BVLS and exact arithmetic."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch

import xpfit
from tests import oracles
from tests.arbiter import Arbiter
from tests.libraries import host

X, y = oracles.table(80, 8)
LOW = np.array([-np.inf, -0.5, 0.25, -1, 0, -np.inf, -2, -0.25])
HIGH = np.array([np.inf, 0.5, 0.5, -0.5, np.inf, 0, 2, 0.25])

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")


def bvls(X, y, bounds=(LOW, HIGH), l2=0.0):
    ridge = np.sqrt(l2 * len(y)) * np.eye(X.shape[1])
    rows, targets = np.vstack([X - X.mean(axis=0), ridge]), np.append(y - y.mean(), 0 * X[0])
    return scipy.optimize.lsq_linear(rows, targets, bounds, method="bvls", tol=1e-15).x


def test_equals_bvls(lib):
    x, targets = lib.stored(X, y)
    fit, coef = xpfit.fit(lib(x), lib(targets), bounds=(LOW, HIGH)), bvls(x, targets)
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.intercept, targets.mean() - x.mean(axis=0) @ coef)
    at_bounds = np.isclose(coef, LOW) | np.isclose(coef, HIGH)
    assert 2 < at_bounds.sum() == 8 - int(fit.rank)
    np.testing.assert_array_equal(host(fit.coef)[at_bounds], coef[at_bounds].round(9))


@pytest.mark.parametrize("shape", [(3000, 300), (60, 1500)], ids=["tall", "wide"])
@pytest.mark.parametrize("bounds", [(-0.5, 0.5), (0.1, 0.2)], ids=["about zero", "beside zero"])
def test_large_tables_meet_the_conditions(shape, bounds):
    X, y = oracles.table(*shape)
    fit = xpfit.fit(X, y, l2=0.01, bounds=bounds)
    gradient = (fit.predict(X) - y) @ X / len(y) + 0.01 * fit.coef
    np.testing.assert_allclose(np.clip(fit.coef - gradient, *bounds), fit.coef, rtol=0, atol=1e-10)


@pytest.mark.parametrize("standardize", [False, True])
def test_with_l1_and_l2_in_the_users_units(standardize):
    scale = X.std(axis=0) if standardize else 1
    fit = xpfit.fit(X, y, l1=0.2, l2=0.1, bounds=(LOW, HIGH), standardize=standardize)
    expected, _ = Arbiter(X, y).minimum(0.1 * scale**2, 0.2 * scale, bounds=(LOW, HIGH))
    np.testing.assert_allclose(fit.coef, expected, atol=1e-13)


def test_positive_is_a_low_bound_of_zero():
    positive = xpfit.fit(X, y, positive=True)
    np.testing.assert_array_equal(xpfit.fit(X, y, bounds=(0, None)).coef, positive.coef)
    both = xpfit.fit(X, y, positive=True, bounds=(-1, 0.5))
    np.testing.assert_allclose(both.coef, bvls(X, y, (0, 0.5)), atol=1e-13)


def test_open_bounds_are_none_and_equal_bounds_fix_a_coefficient():
    assert xpfit.fit(X, y, bounds=(-np.inf, np.inf)).method == "cholesky"
    low, high = np.full(8, -np.inf), np.full(8, np.inf)
    low[0] = high[0] = 3
    rest = xpfit.fit(X[:, 1:], y - 3 * X[:, 0]).coef
    np.testing.assert_allclose(xpfit.fit(X, y, bounds=(low, high)).coef, [3, *rest], atol=1e-12)


def test_a_constant_column_takes_the_value_nearest_to_zero():
    assert xpfit.fit(np.column_stack([X, np.full(80, 7)]), y, bounds=(1, 2)).coef[-1] == 1


def test_columns_whose_squares_are_out_of_range():
    fit = xpfit.fit(X * 1e200, y, bounds=(LOW / 1e200, HIGH / 1e200))
    np.testing.assert_allclose(fit.coef * 1e200, bvls(X, y), atol=1e-12)


ENTRY_POINTS = {
    "path": lambda **box: xpfit.path(X, y, l2_grid=[1, 0.1], **box).coef[1],
    "lasso path": lambda **box: xpfit.path(X, y, l1_grid=[1, 0], l2=0.1, **box).coef[1],
    "folds": lambda **box: xpfit.cross_validate(X, y, l2_grid=[1e3, 0.1], **box).best.coef,
    "groups": lambda **box: xpfit.grouped(X, y, np.zeros(80), l2=0.1, **box)[1].coef[0],
    "chunks": lambda **box: xpfit.fit(iter([(X[:9], y[:9]), (X[9:], y[9:])]), l2=0.1, **box).coef,
    "targets": lambda **box: xpfit.fit(X, np.column_stack([-y, y]), l2=0.1, **box).coef[:, 1],
    "stack": lambda **box: xpfit.fit(np.stack([-X, X]), y[None], l2=0.1, **box).coef[1],
    "estimator": lambda **box: xpfit.sklearn.Ridge(0.1 * 80, **box).fit(X, y).coef_,
    "search": lambda **box: (
        xpfit.sklearn.ElasticNetCV(l1_ratio=0, alphas=[0.1], **box).fit(X, y).coef_
    ),
    "descent": lambda **box: xpfit.fit(X, y, l2=0.1, solver=xpfit.BatchGD(tol=1e-14), **box).coef,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_every_entry_point(name):
    coef = ENTRY_POINTS[name](bounds=(LOW, HIGH))
    np.testing.assert_allclose(coef, bvls(X, y, l2=0.1), atol=1e-6 if name == "descent" else 1e-12)


def test_an_automatic_grid_starts_where_no_coefficient_has_moved():
    first, second = xpfit.path(X, y, l1_grid="auto", bounds=(LOW, HIGH)).coef[:2]
    np.testing.assert_allclose(first, np.clip(0, LOW, HIGH), atol=1e-13)
    assert np.abs(second - first).max() > 1e-3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bounds": (HIGH - 1, 0)}, ValueError, "coefficient 0: .* at least inf and at most 0"),
        ({"bounds": (LOW, 0.125)}, ValueError, "coefficient 2: .* at least 0.25 and at most 0.125"),
        ({"bounds": (-2, -1), "positive": True}, ValueError, "bounds and positive=True leave no"),
        ({"bounds": (np.nan, 1)}, ValueError, "low bound has a NaN"),
        ({"bounds": (0, [1] * 7 + [None])}, ValueError, "open side as inf"),
        ({"bounds": (1e160, None)}, ValueError, "beyond the type's range"),
        ({"bounds": (LOW[:3], 1)}, ValueError, r"low bound has shape \(3,\).*\(8,\)"),
        ({"bounds": [(0, 1)] * 8}, TypeError, r"a pair \(low, high\)"),
        ({"bounds": (pd.Series(LOW, list("abcdefgh")), 9)}, TypeError, "by position"),
        ({"bounds": (0, 1), "solver": "sgd"}, ValueError, "neither l1 nor bounds"),
    ],
)
def test_bad_bounds_are_named(options, error, message):
    with pytest.raises(error, match=message):
        xpfit.fit(X, y, **options)


def test_under_jit_bounds_that_cross_give_nan():
    with jax.enable_x64(True):
        run = jax.jit(lambda X, low: xpfit.fit(X, y, bounds=(low, HIGH)).coef)
        np.testing.assert_allclose(run(X, LOW), bvls(X, y), atol=1e-12)
        assert np.isnan(run(X, LOW + 1)).all()


@pytest.mark.parametrize("shape", [(12, 5), (4, 6)], ids=["tall", "wide"])
def test_derivatives_in_the_rows_and_in_the_bounds(shape):
    def run(X, y, low, high):
        fit = xpfit.fit(X, y, l1=0.01, l2=0.1, bounds=(low, high))
        return fit.coef, fit.intercept

    X, y = oracles.table(*shape)
    arrays = [torch.tensor(np.array(one), requires_grad=True) for one in (X, -y, -0.2, 0.005)]
    assert {-0.2, 0.005} <= set(run(*arrays)[0].tolist())
    assert torch.autograd.gradcheck(run, arrays)
