"""Sparse X: the dense answer in every call, in memory that follows the entries."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import torch
from sklearn import linear_model

import xpfit
from tests import reference
from tests.libraries import host
from xpfit._solvers.exact import sparse as solvers

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
on_each = pytest.mark.parametrize(
    "lib", ["numpy-float64", "numpy-float32", "torch-float64", "jax-float32"], indirect=True
)
#: Shapes for the Gram matrix, and for iteration. None is small enough to be read as a dense one.
NARROW, TALL, WIDE = (3000, 40), (3000, 1100), (300, 1100)


def table(shape, per_row=6, seed=0):
    """With an empty row, an empty column, and a full column far from zero."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0.5, 2, shape) * (rng.random(shape) < per_row / shape[1])
    X[:, 3], X[5], X[:, 7] = 0, 0, 0
    y = X @ rng.normal(size=shape[1]) + rng.normal(size=shape[0])
    X[:, 7] = 1e3 + y / 4 + rng.normal(size=shape[0])
    return X.astype("f").astype(float), y.astype("f").astype(float)


def lstsq(X, y, l2=0.0):
    centred = X - X.mean(axis=0)
    stacked = np.vstack([centred, (l2 * len(X)) ** 0.5 * np.eye(X.shape[1])]) if l2 else centred
    coef = np.linalg.lstsq(stacked, np.r_[y - y.mean(), np.zeros(len(stacked) - len(X))], 1e-11)[0]
    return coef, y.mean() - X.mean(axis=0) @ coef


def assert_optimal(fit, X, y, l1, slack=1e-11, low=-np.inf):
    coef = host(fit.coef).astype(float)
    centred = X - X.mean(axis=0)
    pull = centred.T @ (y - y.mean() - centred @ coef) / len(y)
    np.testing.assert_allclose(pull[coef != 0], l1 * np.sign(coef[coef != 0]), atol=slack)
    assert ((pull if low == 0 else np.abs(pull))[coef == 0] <= l1 + slack).all()


@on_each
@pytest.mark.parametrize(
    ("shape", "method"),
    [(NARROW, "cholesky"), (TALL, "conjugate gradients"), (WIDE, "conjugate gradients")],
)
def test_ridge(lib, shape, method):
    X, y = table(shape)
    fit = xpfit.fit(lib.sparse(X), lib(y), l2=0.01)
    coef, intercept = lstsq(X, y, 0.01)
    assert fit.method.startswith(method)
    assert fit.converged
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.intercept, intercept)
    values = X @ coef + intercept
    lib.assert_close(fit.predict(lib.sparse(X)), values)
    lib.assert_close(fit.score(lib.sparse(X), lib(y)), 1 - (y - values).var() / y.var())


@on_each
@pytest.mark.slow
def test_lasso(lib):
    X, y = table(WIDE)
    fit = xpfit.fit(lib.sparse(X), lib(y), l1=0.01)
    assert (fit.method, fit.rank) == ("projected newton", np.count_nonzero(host(fit.coef)))
    assert_optimal(fit, X, y, 0.01, lib.pick(1e-11, 1e-5))


@pytest.mark.parametrize("shape", [NARROW, TALL, WIDE])
def test_dependent_columns_get_the_shortest_solution(shape):
    X, y = table(shape)
    X[:, 9], X[:, 10] = 100 * X[:, 8], X[:, 0] - X[:, 1] / 8
    fit = xpfit.fit(sp.csr_array(X), y)
    np.testing.assert_allclose(fit.coef, lstsq(X, y)[0], atol=1e-9)
    assert fit.rank == (37 if shape == NARROW else None)
    assert ("rank" if shape == NARROW else "steps") in repr(fit)


@pytest.mark.parametrize("options", [{"l1": 1e-3}, {"positive": True}], ids=str)
def test_a_lasso_with_proportional_columns(options):
    X, y = table(TALL)
    X[:, 20:40] = X[:, 40:60] * np.linspace(0.5, 1.45, 20)
    fit = xpfit.fit(sp.csr_array(X), y, **options)
    assert_optimal(fit, X, y, options.get("l1", 0), low=0 if "positive" in options else -np.inf)


@pytest.mark.parametrize("shape", [NARROW, TALL])
def test_a_column_that_is_full_and_far_only_among_the_rows_that_weigh(shape):
    X, y = table(shape)
    weights = np.where(np.arange(len(X)) % 4, 1e-30, 1.0)
    X[:, 7] = (weights == 1) * (1e8 + y)
    fit = xpfit.fit(sp.csr_array(X), y, l2=0.1, sample_weight=weights)
    X[::4, 7] -= 1e8
    np.testing.assert_allclose(fit.coef, lstsq(X[::4], y[::4], 0.1)[0], atol=1e-11)


def test_a_stalled_iteration_is_factored_or_says_so(monkeypatch):
    X, y = table(TALL)
    monkeypatch.setattr(solvers, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(solvers, "_MOST_STEPS", 3)
    fit = xpfit.fit(sp.csr_array(X), y, l2=1e-3)
    np.testing.assert_allclose(fit.coef, lstsq(X, y, 1e-3)[0], atol=1e-11)
    assert_optimal(xpfit.fit(sp.csr_array(X), y, l1=0.01), X, y, 0.01)
    monkeypatch.setattr(solvers, "_MOST_FACTORED", 0)
    for penalty in ({"l2": 1e-3}, {"l1": 1e-3}):
        with pytest.warns(xpfit.ConvergenceWarning, match="has not reached the promised accuracy"):
            assert not xpfit.fit(sp.csr_array(X), y, **penalty).converged


def test_a_column_that_differs_from_another_only_by_its_rounding(monkeypatch):
    X, y = table(TALL)
    X[:, 7] = X[:, 7].round(1) - 1000
    alone = lstsq(X.astype("f").astype(float), y)[0]
    X = sp.csr_array(np.c_[X, X[:, 7] + 273.15].astype("f"))  # Celsius, and Kelvin
    fit = xpfit.fit(X, y.astype("f"))
    np.testing.assert_allclose(fit.coef[[7, -1]], alone[7] / 2, rtol=1e-4)
    monkeypatch.setattr(solvers, "_MOST_FACTORED", 0)
    with pytest.warns(xpfit.ConvergenceWarning, match="too alike"):
        assert not xpfit.fit(X, y.astype("f")).converged


@pytest.mark.parametrize("steps_per_penalty", [0, 10**6], ids=["one by one", "all at once"])
def test_a_wide_ridge_path_down_to_a_faint_penalty(steps_per_penalty, monkeypatch):
    monkeypatch.setattr(solvers, "_STEPS_PER_PENALTY", steps_per_penalty)
    (X, y), grid = table(WIDE), [1, 1e-12]
    for fit, l2 in zip(xpfit.path(sp.csr_array(X), y, l2_grid=grid), grid, strict=True):
        np.testing.assert_allclose(fit.coef, xpfit.fit(X, y, l2=l2).coef, atol=1e-9)


def test_a_lasso_on_long_columns_of_few_values():
    """Their sums round alike in every term, and so by far more than usual."""
    rng = np.random.default_rng(0)
    long = 0.1 * (rng.random((200_000, 3)) < 0.4)
    X = sp.hstack([sp.csr_array(long), sp.random_array((200_000, 2000), density=1e-5, rng=rng)])
    y = long @ [1, 2, 3] + 0.3 * (rng.random(200_000) < 0.5)
    fit = xpfit.fit(X, y, l1=2e-3)
    assert fit.method == "projected newton"
    np.testing.assert_allclose(fit.coef[:3], xpfit.fit(long, y, l1=2e-3).coef, rtol=1e-12)


def test_repeated_flags_count_once():
    flags = sp.csr_array((np.ones(3, bool), [0, 0, 1], [0, 2, 3, 3]), (3, 2))
    np.testing.assert_allclose(xpfit.fit(flags, [3.0, 5.0, 1.0]).coef, [2, 4])


def untidy(X):
    """Each entry in two halves, in no order, beside explicit zeros: values, rows and columns."""
    rows, columns = np.nonzero(X)
    values = np.r_[np.tile(X[rows, columns] / 2, 2), 0, 0]
    order = np.random.default_rng(0).permutation(len(values))
    return values[order], np.r_[rows, rows, 5, 6][order], np.r_[columns, columns, 3, 3][order]


def compressed(X):
    values, rows, columns = untidy(X)
    order = np.argsort(rows, kind="stable")
    return values[order], columns[order], np.searchsorted(rows[order], np.arange(len(X) + 1))


def as_bcoo(X):
    from jax.experimental.sparse import BCOO

    values, *indices = untidy(X)
    padded = np.r_[values, 7.0], np.r_[np.column_stack(indices), [X.shape]]
    return BCOO(padded, shape=X.shape)


def as_torch_csr(X):
    values, columns, starts = map(torch.asarray, compressed(X))
    return torch.sparse_csr_tensor(starts, columns, values, X.shape, check_invariants=False)


CONTAINERS = {
    **{
        name: lambda X, name=name: sp.coo_array(X).asformat(name)
        for name in ("csc", "lil", "dok", "bsr")
    },
    "matrix": sp.csr_matrix,
    "untidy coo": lambda X: sp.coo_array((untidy(X)[0], untidy(X)[1:]), X.shape),
    "untidy csr, 64 bits": lambda X: sp.csr_array(compressed(X), X.shape),
    "torch csc": lambda X: torch.asarray(X).to_sparse_csc(),
    "untidy torch csr": as_torch_csr,
    "untidy bcoo": as_bcoo,
    "frame": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
}


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize("name", CONTAINERS)
def test_containers(name):
    X, y = table(NARROW)
    given = CONTAINERS[name](X)
    fit = xpfit.fit(given, y, l2=0.1, standardize=True)
    expected = reference.fit(X, y, l2=0.1, standardize=True)
    np.testing.assert_allclose(
        host(fit.coef), expected.coef, atol=1e-5 if "bcoo" in name else 1e-11
    )
    if name == "untidy csr, 64 bits":
        assert (given.indices == compressed(X)[1]).all()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16])
def test_counts(dtype):
    X, y = table(NARROW)
    X = (50 * X[:, 8:]).astype(dtype)
    np.testing.assert_allclose(xpfit.fit(sp.csr_array(X), y).coef, lstsq(1.0 * X, y)[0], atol=1e-12)


@pytest.mark.parametrize("lib", ["numpy-float64", "torch-float32"], indirect=True)
@pytest.mark.parametrize("column", [2, 7])
def test_a_missing_value(lib, column):
    X, y = table(NARROW)
    X[2500, column] = np.nan
    with pytest.raises(ValueError, match=f"missing value .* row 2500, column {column}"):
        xpfit.fit(lib.sparse(X), lib(y))
    fit = xpfit.fit(lib.sparse(X), lib(y), missing="drop")
    lib.assert_close(fit.coef, lstsq(np.delete(X, 2500, 0), np.delete(y, 2500))[0])
    with pytest.raises(ValueError, match=f"row 2500, column {column}"):
        fit.predict(lib.sparse(X))


@pytest.mark.parametrize("solver", ["batch", "sgd", "minibatch"])
@pytest.mark.parametrize("shape", [NARROW, WIDE])
def test_descents(solver, shape):
    X, y = table(shape)
    coef, intercept = lstsq(X, y, 0.1)
    least = np.mean((X @ coef + intercept - y) ** 2) / 2 + 0.1 * coef @ coef / 2
    fit = xpfit.fit(sp.csr_array(X), y, l2=0.1, solver=solver)
    assert fit.cost(sp.csr_array(X), y) == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("shape", [NARROW, WIDE])
def test_leave_one_out(shape):
    X, y = table(shape)
    alphas = np.geomspace(0.1, 100, 7)
    found = xpfit.cross_validate(sp.csr_array(X), y, l2_grid=alphas / len(y), folds="loo")
    peer = linear_model.RidgeCV(alphas, store_cv_results=True).fit(X - X.mean(axis=0), y)
    np.testing.assert_allclose(found.errors, peer.cv_results_.mean(axis=0), rtol=1e-8)


def test_inference():
    X, y = table(NARROW)
    X = np.delete(X, 3, axis=1)
    found = xpfit.infer(sp.csr_array(X), y, cov_type="HC3")
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC3")
    np.testing.assert_allclose(found.stderr, expected.bse, rtol=1e-7)


def vast(n_rows=20_000, n_columns=200_000):
    rng = np.random.default_rng(0)
    X = sp.random_array((n_rows, n_columns), density=10 / n_columns, format="csr", rng=rng)
    return X, X @ rng.normal(size=n_columns) + rng.normal(size=n_rows)


def in_chunks(X, y):
    return ((X[at : at + 4000], y[at : at + 4000]) for at in range(0, len(y), 4000))


VAST_CALLS = {
    "ridge": lambda X, y: xpfit.fit(X, y, l2=1e-4, sample_weight=np.arange(len(y)) % 3),
    "lasso": lambda X, y: xpfit.fit(X, y, l1=2e-4),
    "batch": lambda X, y: xpfit.fit(X, y, l2=1e-4, solver="batch"),
    "path": lambda X, y: xpfit.path(X, y, l1_grid=[3e-4, 2e-4])[1],
    "folds": lambda X, y: xpfit.cross_validate(X, y, l2_grid=[1e-3, 1e-4], folds=2).best,
    "chunks": lambda X, y: xpfit.fit(in_chunks(X, y), l2=1e-4),
    "folds of chunks": lambda X, y: xpfit.cross_validate(in_chunks(X, y), l2_grid=[1e-4]).best,
    "estimator": lambda X, y: xpfit.sklearn.Lasso(2e-4).fit(X, y),
}


@pytest.mark.parametrize("name", VAST_CALLS)
@pytest.mark.slow
def test_memory_follows_the_entries(name):
    X, y = vast()  # 32 GB as a dense table
    xpfit.sklearn.Lasso()
    tracemalloc.start()
    try:
        assert VAST_CALLS[name](X, y).score(X, y) > 0.01
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_vast_chunks_are_the_rows_that_they_hold():
    X, y = vast()
    peer = linear_model.Ridge(2.0, solver="sparse_cg", tol=1e-13).fit(X, y)
    np.testing.assert_allclose(xpfit.fit(in_chunks(X, y), l2=1e-4).coef, peer.coef_, atol=1e-10)


def test_refusals():
    X, y = table(NARROW)
    with pytest.raises(TypeError, match="y is sparse"):
        xpfit.fit(X, sp.csr_array(y[:, None]))
    with pytest.raises(ValueError, match="sparse X has no derivatives"):
        xpfit.fit(torch.asarray(X).to_sparse().requires_grad_(), y)
    with pytest.raises(ValueError, match="sparse X has no derivatives"):
        xpfit.fit(torch.asarray(X).to_sparse(), torch.asarray(y).requires_grad_())
    with pytest.raises(ValueError, match=r"must be \(n,\) or \(n, d\)"):
        xpfit.fit(torch.ones(2, 3, 2).to_sparse(), torch.ones(2, 3))
    with pytest.raises(ValueError, match="would make all 200,000 sparse columns"):
        xpfit.fit(*vast(), features=xpfit.Sqrt(0))
    with pytest.raises(ValueError, match="of memory"):
        xpfit.infer(*vast())


def test_leave_one_out_that_cannot_be_held_is_refused():
    X = sp.eye_array(3_000_000, 2_000_000, format="csr")
    with pytest.raises(ValueError, match=r"Leave-one-out.*count of folds"):
        xpfit.cross_validate(X, np.arange(3e6), l2_grid=[1, 2], folds="loo")
