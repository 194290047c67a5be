"""The exact solver, and the methods of its result."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import xpfit
from tests import oracles
from tests.libraries import host

WEIGHTS = np.random.default_rng(1).integers(0, 4, 60).astype(float)
SOLVERS = ["normal", "batch", "sgd", "minibatch"]


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.3}, {"l2": [0, 1, 0.1, 5], "sample_weight": WEIGHTS}, {"fit_intercept": False}],
    ids=["plain", "ridge", "weighted", "origin"],
)
def test_equals_exact_arithmetic(lib, options):
    X, y = lib.stored(*oracles.table())
    weights, l2 = options.get("sample_weight"), np.array(options.get("l2", 0.0))
    coef, intercept = oracles.exact(X, y, weights, l2, options.get("fit_intercept", True))
    fit = xpfit.fit(lib(X), lib(y), **options)
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.intercept, intercept)
    lib.assert_close(fit.predict(lib(X)), X @ coef + intercept)
    lib.assert_close(
        fit.cost(lib(X), lib(y), weights), oracles.cost(X, y, coef, intercept, weights, l2)
    )
    assert (int(fit.rank), int(fit.n_iter), bool(fit.converged)) == (4, 0, True)


@pytest.mark.parametrize(("rows", "columns"), [(150_001, 5), (9001, 70), (2500, 300)])
def test_tables_of_many_blocks(lib, rows, columns):
    X, y = lib.stored(*oracles.table(rows, columns))
    weights = np.random.default_rng(0).random(rows) if columns == 70 else None
    coef, intercept = oracles.shortest(X, y, weights)
    fit = xpfit.fit(lib(X), lib(y), sample_weight=weights)
    lib.assert_close(fit.coef, coef, single=1e-5)
    lib.assert_close(fit.predict(lib(X)), X @ coef + intercept)


def test_several_targets_with_a_penalty_each(lib):
    X, y = lib.stored(*oracles.table(targets=3))
    strengths = [0.0, 0.5, 20.0]
    fit = xpfit.fit(lib(X), lib(y), l2=[strengths])
    coefs, intercepts = zip(
        *(oracles.exact(X, y[:, k], l2=strengths[k]) for k in range(3)), strict=True
    )
    lib.assert_close(fit.coef, np.transpose(coefs))
    lib.assert_close(fit.intercept, intercepts)
    costs = [oracles.cost(X, y[:, k], coefs[k], intercepts[k], l2=strengths[k]) for k in range(3)]
    lib.assert_close(fit.cost(lib(X), lib(y)), sum(costs))
    assert fit.rank.shape == fit.converged.shape == ()


def test_score_is_r_squared(lib):
    from sklearn.metrics import r2_score

    X, y = lib.stored(*oracles.table(targets=2, noise=2))
    fit = xpfit.fit(lib(X[:30]), lib(y[:30]))
    expected = r2_score(y, host(fit.predict(lib(X))), sample_weight=WEIGHTS)
    lib.assert_close(fit.score(lib(X), lib(y), WEIGHTS), expected)


def test_standardize_penalises_unit_variance_columns(lib):
    X, y = lib.stored(*oracles.table())
    fit = xpfit.fit(lib(X), lib(y), l2=0.4, standardize=True)
    coef, intercept = oracles.exact(X, y, l2=0.4 * X.var(axis=0))
    lib.assert_close(fit.coef, coef)
    lib.assert_close(
        fit.cost(lib(X), lib(y)), oracles.cost(X, y, coef, intercept, l2=0.4 * X.var(axis=0))
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("tail", [(), (1,), (3,)])
def test_shapes_follow_y(solver, tail):
    rng = np.random.default_rng(0)
    fit = xpfit.fit(rng.normal(size=20), rng.normal(size=(20, *tail)), solver=solver)
    assert (fit.coef.shape, fit.intercept.shape) == ((1, *tail), tail)
    assert fit.predict(np.ones(7)).shape == (7, *tail)
    assert fit.predict(np.ones((0, 1))).shape == (0, *tail)
    assert fit.cost_history.shape == (fit.n_iter,)
    assert type(fit.intercept) is (np.ndarray if tail else np.float64)
    assert [type(one) for one in (fit.n_iter, fit.converged, fit.nobs)] == [
        np.int64,
        np.bool_,
        np.int64,
    ]


def test_predict_follows_its_own_input(lib):
    X, y = lib.stored(*oracles.table())
    expected = xpfit.fit(X, y).predict(X)
    lib.assert_close(
        xpfit.fit(X, y).predict(lib(X))
        if lib.double
        else xpfit.fit(X.astype("f"), y.astype("f")).predict(lib(X)),
        expected,
    )
    back = xpfit.fit(lib(X), y.tolist()).predict(X)
    assert type(back) is np.ndarray
    np.testing.assert_allclose(back, expected, atol=1e-4)


def test_pickles(lib):
    X, y = oracles.table()
    fit = xpfit.fit(lib(X), lib(y), features=xpfit.Sinusoid(1))
    np.testing.assert_array_equal(
        host(pickle.loads(pickle.dumps(fit)).predict(lib(X))), host(fit.predict(lib(X)))
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "features", [(), [xpfit.Polynomial(2, [0, 1]), xpfit.Sinusoid(1)]], ids=["plain", "terms"]
)
@pytest.mark.slow
def test_memory_stays_far_below_the_table(solver, features, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2_000_000, 10))
    y = X[:, 0] + rng.standard_normal(len(X))
    xpfit.fit(X[:50], y[:50])  # imports allocate too
    tracemalloc.start()
    xpfit.fit(X, y, solver=solver, features=features)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8  # blocks have a fixed size, so larger tables fare better


def test_import_loads_no_heavy_package():
    heavy = {"torch", "jax", "sklearn", "matplotlib", "dask", "scipy", "pandas"}
    code = f"import sys; from xpfit import *; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("targets", [None, 2])
def test_predictions_for_incomplete_rows(lib, targets):
    X, y = lib.stored(*oracles.table(targets=targets))
    fit, gapped = xpfit.fit(lib(X), lib(y), features=xpfit.Polynomial(2, 0)), X.copy()
    gapped[[3, 7], [0, 2]] = np.nan
    expected = host(fit.predict(lib(X))).copy()
    expected[[3, 7]] = np.nan
    lib.assert_close(fit.predict(lib(gapped), missing="nan"), expected)
    assert np.isnan(host(fit.predict(lib(gapped[3:4]), missing="nan"))).all()
    gapped[9, 1] = np.inf
    with pytest.raises(ValueError, match=r"infinity .* row 9"):
        fit.predict(lib(gapped), missing="nan")
