"""Leading axes are independent problems."""

import dataclasses

import numpy as np
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import host
from xpfit._solvers.exact import normal

TABLES = [oracles.table(40, 3, seed=seed) for seed in range(6)]
X, y = (np.array(arrays) for arrays in zip(*TABLES, strict=True))
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, (6, 40))
OPTIONS = {
    "normal": {},
    "lasso": {"l1": 0.3, "standardize": True},
    "batch": {"solver": "batch"},
    "steps": {"solver": xpfit.BatchGD(0.1, 30, momentum=0.3)},
    "sgd": {"solver": "sgd", "l2": 0.1},
    "minibatch": {"solver": xpfit.MiniBatchGD(4, 0.05, 3, average=True), "l2": 0.1},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_member_is_its_own_fit(lib64, options):
    stack = [lib64(array.reshape(2, 3, *array.shape[1:])) for array in (X, y, WEIGHTS)]
    fit = xpfit.fit(*stack[:2], sample_weight=stack[2], **options)
    singles = [
        xpfit.fit(a, b, sample_weight=w, **options) for a, b, w in zip(X, y, WEIGHTS, strict=True)
    ]
    lib64.assert_close(fit.coef, np.reshape([one.coef for one in singles], (2, 3, 3)), 1e-9)
    scores = [one.score(a, b) for one, a, b in zip(singles, X, y, strict=True)]
    lib64.assert_close(fit.score(*stack[:2]), np.reshape(scores, (2, 3)), 1e-9)
    lib64.assert_close(fit[1][2].predict(lib64(X[0])), singles[5].predict(X[0]), 1e-9)
    assert host(fit.n_iter).ravel().tolist() == [one.n_iter for one in singles]
    assert fit.converged.shape == fit.cost_history.shape[:-1] == (2, 3)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("lib", ["numpy-float64", "strict-float32"], indirect=True)
def test_one_x_among_many_targets_and_penalties(lib, options):
    strengths = np.array([0.01, 2.0])
    options = options | {"l2": strengths[:, None, None, None]}
    fit = xpfit.fit(lib(X[:1, None]), lib(y[None]), **options)
    expected = [[xpfit.fit(X[0], b, **options | {"l2": l2}).coef for b in y] for l2 in strengths]
    lib.assert_close(fit.coef, expected, 1e-9, 2e-3)


def test_a_singular_member_climbs_alone(lib, monkeypatch):
    climbed, by_qr = [], normal._by_qr

    def spy(problem, keep):
        climbed.append(problem.batch)
        return by_qr(problem, keep)

    monkeypatch.setattr(normal, "_by_qr", spy)
    singular = X.copy()
    singular[4, :, 2] = singular[4, :, 0]
    fit = xpfit.fit(lib(singular), lib(y))
    lib.assert_close(
        fit.coef, [oracles.shortest(a, b)[0] for a, b in zip(singular, y, strict=True)]
    )
    assert host(fit.rank).tolist() == [3, 3, 3, 3, 2, 3]
    assert climbed == [(1,)]


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": 0.1}], ids=str)
def test_wide_members(lib64, options):
    wide = X.transpose(0, 2, 1).copy()
    wide[2, 1] = wide[2, 0]
    fit = xpfit.fit(lib64(wide), lib64(y[:, :3]), **options)
    lib64.assert_close(
        fit.coef,
        [reference.fit(a, b[:3], **options).coef for a, b in zip(wide, y, strict=True)],
        1e-9,
    )


def test_a_bad_member_is_named():
    bad = X.copy()
    bad[3, 7, 1] = np.nan
    with pytest.raises(ValueError, match=r"row 7 of problem \[3\], column 1"):
        xpfit.fit(bad, y)
    np.testing.assert_allclose(
        xpfit.fit(bad, y, missing="drop").coef[3],
        oracles.exact(np.delete(X[3], 7, 0), np.delete(y[3], 7))[0],
    )


def test_predictions_follow_replaced_parameters():
    changed = dataclasses.replace(xpfit.fit(X[0], y[0]), coef=np.ones(3), intercept=np.array(2.0))
    np.testing.assert_allclose(changed.predict(X[1]), X[1].sum(axis=1) + 2)


def test_a_singular_member_without_numpys_private_cholesky(monkeypatch):
    monkeypatch.setattr("xpfit._backend.numpy_linalg._cholesky_of_each", None)
    X, y = oracles.table(30, 2)
    twice = X[:, [0, 0]]
    fits = xpfit.fit(np.stack([X, twice]), np.stack([y, y]))
    np.testing.assert_allclose(fits.coef, [oracles.exact(X, y)[0], oracles.shortest(twice, y)[0]])
