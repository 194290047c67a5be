"""Lasso paths and cold starts that are large enough for windows, elimination and screening."""

import numpy as np
import pytest
import scipy.linalg
from sklearn.linear_model import ElasticNetCV

import xpfit
from tests.libraries import host
from xpfit._solvers.exact import active_set


def table(kind, rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    X = {
        "common factor": X + X[:, :1] / 2 + rng.normal(size=(rows, 1)),
        "random walk": X.cumsum(axis=1) / columns**0.5,
        "duplicated": X[:, rng.integers(0, columns // 2, columns)],
        "far from zero": X * rng.uniform(0.1, 10, columns) + 1000,
    }[kind]
    y = (X[:, :30] / X[:, :30].std(axis=0)) @ rng.normal(size=30)
    return X, y + y.std() / 3 * rng.normal(size=rows)


def grid_for(X, y, depth=1e-3, count=50):
    return np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, depth, count)


def assert_minimal(X, y, coef, l1, l2=0.0, weights=None, low=-np.inf, rtol=1e-12):
    """Each row of `coef` meets the optimality conditions, and solves the equations of its face."""
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    roots = np.sqrt(shares)
    X, y = roots[:, None] * (X - shares @ X), roots * (y - shares @ y)
    for one, a, b in zip(coef.astype(float), *np.broadcast_arrays(l1, l2), strict=True):
        free = one != 0
        face = X[:, free]
        hessian, exact = face.T @ face + b * np.eye(free.sum()), one[free]
        inverse = np.linalg.pinv(hessian, 1e-13, hermitian=True)
        for _ in range(3):
            residual = face.astype(np.longdouble) @ exact - y
            slope = (residual @ face + b * exact + a * np.sign(exact)).astype(float)
            exact = exact - inverse @ slope
        size = np.linalg.norm(np.abs(exact) + a / hessian.diagonal())
        assert np.linalg.norm(one[free] - exact) <= rtol * size
        pull = (y - face @ exact) @ X[:, ~free]
        assert (pull if low == 0 else np.abs(pull)).max(initial=0) <= a * (1 + max(1e-8, rtol))
        assert (one >= low).all()


@pytest.mark.parametrize("kind", ["common factor", "random walk", "duplicated", "far from zero"])
@pytest.mark.parametrize("shape", [(60, 3000), (220, 1200), (500, 250)], ids=str)
@pytest.mark.slow
def test_every_point_is_the_minimum(kind, shape):
    X, y = table(kind, *shape)
    grid = grid_for(X, y)
    path = xpfit.path(X, y, l1_grid=grid)
    assert path.fits.converged.all()
    assert_minimal(X, y, path.coef, grid)
    np.testing.assert_array_equal(path.fits.rank, np.count_nonzero(path.coef, axis=1))
    np.testing.assert_allclose(path.intercept, y.mean() - path.coef @ X.mean(axis=0), atol=1e-7)


def test_on_each_library(lib):
    X, y = lib.stored(*table("common factor", 50, 1400))
    grid = grid_for(X, y, 0.05, 20)
    coef = host(xpfit.path(lib(X), lib(y), l1_grid=grid).coef)
    assert_minimal(X, y, coef, grid, rtol=lib.pick(1e-12, 1e-5))


@pytest.mark.parametrize("kind", ["common factor", "random walk", "duplicated", "far from zero"])
@pytest.mark.parametrize("options", [{}, {"l2": 0.01, "positive": True}], ids=str)
@pytest.mark.parametrize("rows", [20, 200])
def test_the_lines_between_the_knots_of_few_features(kind, options, rows):
    X, y = table(kind, rows, 30)
    grid, targets = grid_for(X, y, count=200), np.column_stack([y, y[::-1]])
    path = xpfit.path(X, targets, l1_grid=grid, **options)
    l2, low = (0.01, 0) if options else (0.0, -np.inf)
    for at in (0, 1):
        assert_minimal(X, targets[:, at], path.coef[..., at], grid, l2, low=low)


def test_a_face_takes_one_solve_and_knots_may_fall_on_the_grid(lib, monkeypatch):
    """On orthogonal columns the lasso is soft thresholding."""
    X, slopes = scipy.linalg.hadamard(8)[:, 1:], np.array([2, -2, 2, 1, -1, 0.5, 0])
    grid, solves, minimise = np.arange(160, 16, -1) / 64, [], active_set.minimise
    monkeypatch.setattr(active_set, "minimise", lambda *given: solves.append(1) or minimise(*given))
    coef = xpfit.path(lib(X), lib(X @ slopes), l1_grid=grid).coef
    lib.assert_close(coef, np.sign(slopes) * (np.abs(slopes) - grid[:, None]).clip(0))
    assert len(solves) < 20


@pytest.mark.parametrize("shape", [(200, 1200), (500, 250)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_weights_targets_l2_and_positive(shape, dtype):
    X, y = (side.astype(dtype).astype(float) for side in table("common factor", *shape))
    grid, weights = grid_for(X, y, count=30), np.arange(len(y)) % 4.0
    targets = np.column_stack([y, y[::-1]])
    options = {"l1_grid": grid, "l2": 0.01, "positive": True, "sample_weight": weights}
    path = xpfit.path(X.astype(dtype), targets.astype(dtype), **options)
    rtol = 1e-12 if dtype == "float64" else 1e-5
    for at in (0, 1):
        assert_minimal(X, targets[:, at], path.coef[..., at], grid, 0.01, weights, 0, rtol)


def test_two_grids_in_any_order():
    X, y = table("common factor", 120, 900)
    grid = np.random.default_rng(0).permutation(grid_for(X, y, 0.01, 15))
    path = xpfit.path(X, y, l1_grid=grid, l2_grid=[0, 0.3])
    assert_minimal(X, y, path.coef, path.l1, path.l2)


@pytest.mark.parametrize("shape", [(60, 700), (400, 150)], ids=str)
def test_an_l2_that_falls_with_l1(shape):
    X, y = table("common factor", *shape)
    ours = xpfit.sklearn.ElasticNetCV(alphas=25, eps=0.01, cv=2).fit(X, y)
    theirs = ElasticNetCV(alphas=25, eps=0.01, cv=2, tol=1e-12, max_iter=10**6).fit(X, y)
    np.testing.assert_allclose(ours.mse_path_, theirs.mse_path_, rtol=1e-7)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_cold_start_comes_down_in_few_rounds(dtype):
    X, y = (side.astype(dtype) for side in table("random walk", 150, 1500))
    fit = xpfit.fit(X, y, l1=1e-5)
    assert fit.rank > 140
    assert fit.n_iter < 30
    rtol = 1e-12 if dtype == "float64" else 1e-5
    assert_minimal(X.astype(float), y.astype(float), fit.coef[None], [1e-5], rtol=rtol)
