"""Ridge and least squares with enough columns that the condition is probed and the error measured."""

import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
from sklearn.linear_model import Lasso, Ridge

import xpfit
from tests import oracles
from tests.libraries import host
from xpfit._backend import HOST
from xpfit._data.source import Source
from xpfit._linalg.factorization import probe_vectors


def activations(rows=4000, columns=300):
    rng = np.random.default_rng(0)
    layer = rng.normal(size=(40, columns)) / np.arange(1, 41)[:, None]
    X = np.maximum(rng.normal(size=(rows, 40)) @ layer, 0)
    y = X @ rng.normal(size=columns)
    return X, y / y.std() + 0.1 * rng.normal(size=rows)


def by_svd(X, y, l2=0.0):
    u, s, vt = scipy.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    filters = np.where(s > 1e-10 * s[0], s / (s * s + l2 * len(y)), 0)
    return vt.T @ (filters * (u.T @ (y - y.mean(axis=0))).T).T


def relative_error(coef, expected):
    return np.linalg.norm(host(coef) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("l2", [1e-2, 0])
def test_float32_activations_need_no_qr(lib32, l2):
    X, y = lib32.stored(*activations())
    fit = xpfit.fit(lib32(X), lib32(y), l2=l2)
    assert fit.method == "cholesky + refinement"
    assert relative_error(fit.coef, by_svd(X, y, l2)) < 1e-5


def test_a_ridge_on_them_makes_no_float64_pass(monkeypatch):
    X, y = (side.astype("f") for side in activations())
    monkeypatch.delattr(Source, "upcast")
    assert xpfit.fit(X, y, l2=0.1).method == "cholesky + refinement"


@pytest.mark.parametrize("condition", [30, 300, 3000, 30_000])
def test_float32_at_any_condition(condition):
    X, y = (side.astype("f") for side in oracles.conditioned(3000, 150, condition, 0.01))
    path = xpfit.path(X, y, l2_grid=np.geomspace(1e-9, 1, 8))
    X64, y64 = X.astype(float), y.astype(float)
    assert relative_error(xpfit.fit(X, y).coef, by_svd(X64, y64)) < 1e-5
    assert max(map(relative_error, path.coef, [by_svd(X64, y64, l2) for l2 in path.l2])) < 1e-5


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(6))
def test_a_dependence_is_found_even_if_cholesky_succeeds(dtype, seed):
    rng = np.random.default_rng(seed)
    X = np.round(100 * (rng.normal(size=(2000, 140)) + 5 * rng.normal(size=(2000, 1))))
    X[:, -1] = X[:, 0] + X[:, 1] - X[:, 2]
    y = X[:, 0] + np.round(30 * rng.normal(size=2000))
    fit = xpfit.fit(X.astype(dtype), y.astype(dtype))
    assert fit.rank == 139
    assert relative_error(fit.coef, by_svd(X, y)) < (1e-11 if dtype == "float64" else 1e-5)


@pytest.mark.parametrize("condition", [1e3, 1e4])
def test_a_wide_float32_table_needs_no_qr(condition):
    X = oracles.conditioned(400, 150, condition, 0.01)[0].T.astype("f")
    y, grid = np.random.default_rng(0).normal(size=150).astype("f"), np.geomspace(1e-9, 1, 8)
    fit, path = xpfit.fit(X, y), xpfit.path(X, y, l2_grid=grid)
    expected = [by_svd(X.astype(float), y.astype(float), l2) for l2 in (0, *grid)]
    assert max(map(relative_error, [fit.coef, *path.coef], expected)) < 1e-5
    assert all(one.method.startswith("dual cholesky") for one in (fit, *path))


@pytest.mark.parametrize("pilot_is_correlated", [False, True])
@pytest.mark.parametrize("rest_is_correlated", [False, True])
def test_pilot_rows_choose_only_the_speed(pilot_is_correlated, rest_is_correlated):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2**18, 4))
    is_pilot = np.arange(len(X)) % 2048 == 0
    correlated = np.where(is_pilot, pilot_is_correlated, rest_is_correlated)
    X[correlated, 1] = X[correlated, 0] + 1e-3 * X[correlated, 1]
    X, y = X.astype("f"), (X.sum(axis=1) + rng.normal(size=len(X))).astype("f")
    fit = xpfit.fit(X, y)
    assert fit.coef.dtype == np.float32
    assert relative_error(fit.coef, by_svd(X.astype(float), y.astype(float))) < 1e-5
    assert ("refinement" in fit.method) == (rest_is_correlated and not pilot_is_correlated)


@pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
@pytest.mark.parametrize(("kind", "intercept"), [("l1", True), ("l2", False)])
@pytest.mark.slow
def test_folds_that_keep_their_rows(lib, kind, intercept):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(900, 260)) + 1, rng.uniform(0.5, 2, 900)
    X[300:, 7] = 0.3  # constant in the first training set
    X, y, weights = lib.stored(X, X[:, :9].sum(axis=1) + rng.normal(size=900), weights)
    grid, model = np.geomspace(1, 0.02, 6), {"fit_intercept": intercept}
    found = xpfit.cross_validate(
        lib(X), lib(y), folds=3, sample_weight=lib(weights), **{f"{kind}_grid": grid}, **model
    )

    def peer(rows, strength):
        alpha = strength if kind == "l1" else strength * weights[rows].sum()
        estimator = Lasso(alpha, tol=1e-14, **model) if kind == "l1" else Ridge(alpha, **model)
        return estimator.set_params(max_iter=10**5).fit(X[rows], y[rows], weights[rows])

    misses = [peer(slice(300, None), one).predict(X[:300]) - y[:300] for one in grid]
    errors = np.average(np.square(misses), axis=1, weights=weights[:300])
    lib.assert_close(found.fold_errors[0, ...], errors, 1e-8, 1e-4)
    lib.assert_close(found.best.coef, peer(slice(None), grid[found.best_index]).coef_, 1e-9, 1e-4)


@pytest.mark.parametrize(("shape", "seed"), [((5000, 130), 37), ((50_000, 5), 3)])
def test_columns_of_two_values_round_alike(shape, seed):
    rng = np.random.default_rng(seed)
    flags = rng.random(shape) < 0.16
    y = (flags @ rng.standard_normal(shape[1])).astype("f")
    for size in rng.uniform(0.1, 2, 5):
        X = (flags * size).astype("f")
        assert relative_error(xpfit.fit(X, y).coef, by_svd(X.astype(float), y.astype(float))) < 1e-5


@pytest.mark.parametrize("l2", [1e-12, 1e-30])
@pytest.mark.parametrize("rows", [100, 5000])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_constant_column_under_a_faint_ridge(rows, l2, weighted):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((rows, 50)).astype("f"), rng.standard_normal(rows).astype("f")
    X[:, 5] = 3.3
    fit = xpfit.fit(X, y, l2=l2, sample_weight=np.full(rows, 0.7) if weighted else None)
    assert relative_error(fit.coef, by_svd(X.astype(float), y.astype(float))) < 1e-5


@pytest.mark.parametrize("shape", [(1500, 260), (60, 100)])
def test_float32_folds_are_scored_in_float64(shape):
    X, y = oracles.table(*shape)
    X, y, grid = X.astype("f"), (y + 1e5).astype("f"), [1e-2, 1e-3, 1e-4]
    with warnings.catch_warnings(action="ignore"):
        narrow = xpfit.cross_validate(X, y, l2_grid=grid)
        wide = xpfit.cross_validate(X.astype(float), y.astype(float), l2_grid=grid)
    np.testing.assert_allclose(narrow.fold_errors, wide.fold_errors, rtol=1e-4)


def test_columns_that_only_seem_to_lie_about_zero():
    """The pilot rows are every 512th, and all others are far away."""
    X, y = oracles.table(2**17, 2)
    X = X - X.mean(axis=0)
    X[np.arange(len(X)) % 512 > 0, 0] += 300
    X, y = X.astype("f"), y.astype("f")
    assert relative_error(xpfit.fit(X, y).coef, by_svd(X.astype(float), y.astype(float))) < 1e-5


@pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
@pytest.mark.parametrize("shape", [(40, 200), (300, 20)], ids=["wide", "tall"])
def test_folds_of_many_targets(lib, shape):
    X, y = oracles.table(*shape, targets=30)
    X, y = lib.stored(
        X, y + np.geomspace(1, 100, 30) * np.random.default_rng(1).normal(size=y.shape)
    )
    grid = np.geomspace(0.1, 1000, 7)
    found = xpfit.cross_validate(lib(X), lib(y), l2_grid=grid, folds=2, per_target=True)
    (test, train), (y_test, y_train) = np.split(X, 2), np.split(y, 2)
    shifted, targets = test - train.mean(axis=0), y_test - y_train.mean(axis=0)
    errors = [((shifted @ by_svd(train, y_train, l2) - targets) ** 2).mean(axis=0) for l2 in grid]
    lib.assert_close(found.fold_errors[0, ...], np.array(errors), 1e-9, 1e-4)
    for fit, index in ((found.best, found.best_index), (found.one_se, found.one_se_index)):
        assert len(set(index)) > 1
        expected = [by_svd(X, y[:, at], grid[point]) for at, point in enumerate(index)]
        lib.assert_close(fit.coef, np.transpose(expected))


def test_the_probes_see_every_pair_of_columns():
    vectors = probe_vectors(HOST, 1500)
    for sign in (1, -1):
        distances = scipy.spatial.distance.cdist(vectors, sign * vectors)
        np.fill_diagonal(distances, np.inf)
        assert distances.min() > np.median(distances) / 20


@pytest.mark.parametrize("pair", [(66, 76), (7, 37), (0, 199)])
def test_a_duplicate_is_found_wherever_it_stands(pair):
    X, y = oracles.table(2000, 200)
    X[:, pair[1]] = X[:, pair[0]]
    fit = xpfit.fit(X, y)
    assert fit.rank == 199
    assert relative_error(fit.coef, by_svd(X, y)) < 1e-12


@pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
def test_a_target_that_chooses_no_l1_gets_the_shortest_solution():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 20))
    X[:, 1] = 3 * X[:, 0]
    y = np.column_stack([X.sum(axis=1), X[:, 5] + 3 * rng.normal(size=500)])
    found = xpfit.cross_validate(X, y, l1_grid=[0, 0.1, 0.3], per_target=True)
    assert found.best_index[0] == 0 < found.best_index[1]
    assert relative_error(found.best.coef[:, 0], by_svd(X, y[:, 0])) < 1e-12
