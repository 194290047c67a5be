"""`fit.method` names the route that ran, and the route never changes the answer."""

import jax
import numpy as np
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import host

X, y = oracles.table(200)
WIDE = oracles.table(10, 30)
TWINS = X[:, [0, 1, 0]]


@pytest.mark.parametrize(
    ("data", "options", "method"),
    [
        ((X, y), {}, "cholesky"),
        (oracles.conditioned(20_000, 5, 1e3, 0.1), {}, "cholesky + refinement"),
        ((TWINS, y), {}, "qr + refinement"),
        (WIDE, {"l2": 1.0}, "dual cholesky"),
        ((WIDE[0][[0, 1, 2, 0]], WIDE[1][:4]), {}, "dual qr"),
        ((X, y), {"l1": 0.1}, "active set"),
        ((X, y), {"solver": "batch"}, "conjugate gradients"),
        ((X, y), {"solver": "batch", "l1": 0.1}, "fista"),
        ((X, y), {"solver": xpfit.BatchGD(0.1, 3)}, "gradient descent"),
        ((X, y), {"solver": xpfit.SGD(0.01, 1)}, "stochastic gradient descent"),
        ((X, y), {"solver": "minibatch"}, "preconditioned svrg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_method(data, options, method, tmp_path):
    fit = xpfit.fit(*data, **options)
    fit.save(tmp_path / "fit")
    assert fit.method == xpfit.load(tmp_path / "fit").method == method


def test_each_problem_of_a_batch_has_its_own(lib64):
    fits = xpfit.fit(lib64([X[:, :3], TWINS]), lib64([y, y]))
    assert [fits[0].method, fits[1].method] == ["cholesky", "qr + refinement"]
    assert fits.method == "cholesky, qr + refinement"


def test_it_comes_out_of_a_trace():
    with jax.enable_x64(True):
        assert jax.jit(xpfit.fit)(TWINS, y).method == "qr + refinement"


@pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
def test_every_entry_point_reports_it():
    lasso = xpfit.path(X, y, l1_grid=[0.1, 0])
    assert [fit.method for fit in lasso] == ["active set", "cholesky"]
    assert xpfit.path(*WIDE, l2_grid=np.arange(1.0, 9)).fits.method == "dual cholesky"
    assert xpfit.cross_validate(X, y, l1_grid=[1, 0.1]).best.method == "active set"
    assert xpfit.cross_validate(X, y, l2_grid=[1, 0.1], folds="loo").best.method == "cholesky"
    assert xpfit.infer(TWINS, y).fit.method.startswith("qr")
    assert xpfit.grouped(X, y, np.arange(200) % 2)[1][0].method.startswith("cholesky")
    assert [xpfit.rolling(X, y, 100)[at].method for at in (0, 150)] == [None, "cholesky"]
    assert xpfit.rolling(TWINS, y, 100)[150].method.startswith("qr")


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": 0.05}], ids=str)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_wide_rows_that_are_known_only_by_their_moments(lib64, options, fit_intercept):
    X, y = WIDE
    total = xpfit.moments(lib64(X[:4]), lib64(y[:4])) + xpfit.moments(lib64(X[4:]), lib64(y[4:]))
    fit = xpfit.fit(total, fit_intercept=fit_intercept, **options)
    expected = reference.fit(X, y, fit_intercept=fit_intercept, **options)
    lib64.assert_close(fit.coef, expected.coef, 1e-10)
    assert fit.method.startswith("active set" if "l1" in options else "dual")


@pytest.mark.parametrize("rows", [40, 30_000])
def test_all_routes_agree_on_the_rank(rows):
    X, y = oracles.table(rows)
    X = np.column_stack([X, X[:, 0] * 1.8 + 32])
    ranks = [
        xpfit.fit(X, y).rank,
        xpfit.path(X, y, l2_grid=[*np.geomspace(1, 1e-3, 6), 0])[-1].rank,
        xpfit.fit(iter([(X[:9], y[:9]), (X[9:], y[9:])])).rank,
        xpfit.grouped(X, y, np.zeros(rows))[1][0].rank,
        xpfit.rolling(X, y)[-1].rank,
        xpfit.infer(X, y).df_model,
    ]
    assert [int(host(rank)) for rank in ranks] == [4] * 6
