"""The promise is about coef, so a large column must cost the small ones nothing."""

import numpy as np
import pytest
from sklearn import linear_model

import xpfit
from tests import oracles, reference
from tests.arbiter import Arbiter
from tests.libraries import host

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")


def beside_a_timestamp(rows, columns, large=3e17):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = X[:, 1:].sum(axis=1) + rng.normal(size=rows)
    X[:, 7] = large * (4 + rng.random(rows))
    return X, y


@pytest.mark.parametrize("shape", [(300, 30), (14, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "lib",
    [
        "numpy-float64",
        "numpy-float32",
        "torch-float64",
        "torch-float32",
        "strict-float64",
        "strict-float32",
    ],
    indirect=True,
)
def test_ridge_paths_and_folds_beside_a_timestamp(lib, shape):
    X, y = lib.stored(*beside_a_timestamp(*shape, lib.pick(3e17, 3e7)))
    grid, arbiter = np.geomspace(1e-3, 1e9, 7), Arbiter(X, y)
    path = xpfit.path(lib(X), lib(y), l2_grid=grid)
    for fit, l2 in zip(path, grid, strict=True):
        lib.assert_close(fit.coef, arbiter.minimum(l2)[0], 1e-12, 1e-5)
    found = xpfit.cross_validate(lib(X), lib(y), l2_grid=grid, folds=2).fold_errors
    half = len(y) // 2
    expected = np.mean((reference.fit(X[half:], y[half:], l2=grid[0]).predict(X) - y)[:half] ** 2)
    lib.assert_close(found[0, 0], expected, 1e-9, 1e-3)


@pytest.mark.parametrize("shape", [(40, 12), (10, 20)], ids=["tall", "wide"])
def test_leave_one_out_beside_a_timestamp(shape):
    X, y = beside_a_timestamp(*shape)
    rows, model = (
        np.arange(len(y)),
        xpfit.sklearn.RidgeCV([0.1, 1e7], store_cv_results=True).fit(X, y),
    )
    for at, alpha in enumerate(model.alphas):
        fits = [
            reference.fit(X[rows != row], y[rows != row], l2=alpha / (len(y) - 1)) for row in rows
        ]
        errors = [fit.predict(X[row]) - y[row] for fit, row in zip(fits, rows, strict=True)]
        np.testing.assert_allclose(model.cv_results_[:, at], np.square(errors), rtol=1e-9)


def test_a_steep_row_is_refitted_with_the_same_standardisation():
    X, y = oracles.table(20, 3)
    X[:, 0], X[:, 2] = 1e3 * X[:, 0], np.eye(20)[4]
    found = xpfit.cross_validate(X, y, l2_grid=[1e-14, 0.5], folds="loo", standardize=True).errors
    model = linear_model.RidgeCV([10.0]).fit(X / X.std(axis=0), y)
    assert found[1] == pytest.approx(-model.best_score_)


@pytest.mark.parametrize("rows", [16_384, 16_385], ids=["small", "large"])
@pytest.mark.parametrize("options", [{}, {"l1": 1e-4}, {"positive": True}], ids=str)
def test_small_coefficients_beside_a_large_effect(lib, rows, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3)) * [lib.pick(1e14, 1e6), 1, 1]
    X, y = lib.stored(X, X @ [1, 0.2, 0.3] + rng.normal(size=rows))
    coef = Arbiter(X, y).minimum(**options)[0]
    # Where nothing is wider, the precision of the sums is not quite doubled.
    alone = lib.double or lib.name in ("jax", "strict")
    lib.assert_close(xpfit.fit(lib(X), lib(y), **options).coef, coef, 1e-8, 1e-4 if alone else 1e-6)


@pytest.mark.parametrize("dtype", ["d", "f"])
def test_a_large_wide_table_beside_a_large_effect(dtype):
    """The solution is made first, in the span of the rows, from numbers that do not round."""
    rng = np.random.default_rng(0)
    X, alpha = rng.integers(-3, 4, (16, 5000)).astype(float), rng.integers(-2, 3, 16)
    X[:, 0] *= 2**10
    coef = X.T @ alpha
    y = X @ coef
    if dtype == "f":
        y = y.astype("f").astype(float)
        coef = X.T @ np.linalg.solve(X @ X.T, y)
    found = xpfit.fit(X.astype(dtype), y.astype(dtype), fit_intercept=False).coef
    assert np.linalg.norm(found - coef) <= (1e-12 if dtype == "d" else 1e-5) * np.linalg.norm(coef)


def test_the_shortest_solution_is_the_same_by_every_route(lib64):
    X, y = oracles.table(8, 12)
    X = X * np.geomspace(1e-4, 1e4, 12)
    coef, twice = Arbiter(X, y).minimum()[0], np.arange(16) % 8
    for fit in [
        xpfit.fit(lib64(X), lib64(y)),
        xpfit.fit(lib64(X[twice]), lib64(y[twice])),
        xpfit.fit(xpfit.moments(lib64(X), lib64(y))),
    ]:
        lib64.assert_close(fit.coef, coef, 1e-9)


def test_members_of_a_stack_do_not_mind_their_units(lib64):
    X, y = oracles.table(9, 3)
    X[:, 1] *= 1e15
    fit = xpfit.fit(lib64([X, X]), lib64([y, y]), l2=1e13)
    np.testing.assert_allclose(host(fit.coef)[0], oracles.exact(X, y, l2=1e13)[0], rtol=1e-11)


def test_positive_coefficients_of_nearly_equal_columns():
    X, _ = oracles.conditioned(200, 5, 1e9, 0)
    y = X @ [1, 2, 0.5, 1, 3]
    np.testing.assert_allclose(
        xpfit.fit(X, y, positive=True).coef, Arbiter(X, y).minimum(positive=True)[0], rtol=1e-9
    )


@pytest.mark.parametrize("seed", [14, 18])
def test_a_penalty_keeps_the_faint_rows_of_a_square_table(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 30))
    X[:, 0] = 1.7e9 + 86400 * np.arange(30)
    X, y = X.astype("f"), (X[:, 1:].sum(axis=1) + rng.normal(size=30)).astype("f")
    weights = np.exp(4 * rng.normal(size=30)).astype("f")
    best = xpfit.cross_validate(X, y, l2_grid=[2**-20], folds="loo", sample_weight=weights).best
    expected = Arbiter(X, y, weights).minimum(2**-20)[0]
    assert np.linalg.norm(best.coef - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "penalty", [{"l2": [[1e-6, 2e-6]]}, {"l1": 1e-4}, {"positive": True}], ids=str
)
@pytest.mark.parametrize(
    "lib64", ["numpy-float64", "torch-float64", "strict-float64"], indirect=True
)
def test_chunks_that_are_read_again_keep_their_targets_apart(lib64, penalty):
    X, y = oracles.table(200, 4, targets=2)
    X = X[:, :1] + 0.01 * X
    fit = xpfit.fit(
        [(lib64(X[rows]), lib64(y[rows])) for rows in (slice(90), slice(90, 200))], **penalty
    )
    last = {name: np.ravel(value)[-1] for name, value in penalty.items()}
    lib64.assert_close(fit.coef[:, 1], Arbiter(X, y[:, 1]).minimum(**last)[0])


def test_ridge_on_a_column_so_small_that_l2_decides(lib):
    X, y = oracles.table()
    X[:, 0] *= lib.pick(1e-170, 1e-25)
    X, y = lib.stored(X, y)
    others = reference.fit(X[:, 1:], y, l2=2.0)
    expected = X[:, 0] @ (y - others.predict(X[:, 1:])) / len(y) / 2
    fits = [
        xpfit.fit(lib(X), lib(y), l2=2.0),
        xpfit.fit(xpfit.moments(lib(X), lib(y)), l2=2.0),
        xpfit.path(lib(X), lib(y), l1_grid=[0.1, 0.0], l2=2.0)[1],
        xpfit.cross_validate(lib(X), lib(y), l2_grid=[2.0], folds="loo").best,
    ]
    for fit in fits:
        np.testing.assert_allclose(
            host(fit.coef), [expected, *others.coef], rtol=lib.pick(1e-9, 1e-3)
        )


def test_noise_that_underflows_is_no_error():
    for seed in range(40):
        X = oracles.table(seed=seed)[0].astype(np.float32)
        y, weights = np.full(60, 0.1, np.float32), np.random.default_rng(seed).random(60) * 1e-200
        chunks = [(X[part], y[part], weights[part]) for part in np.array_split(np.arange(60), 3)]
        fits = xpfit.path(iter(chunks), l2_grid=[1e20, 1e6, 1.0]).fits
        np.testing.assert_allclose(fits.predict(X), 0.1, rtol=1e-6)
