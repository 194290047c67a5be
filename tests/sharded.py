"""What every kind of sharded array must do. `spread` shards the rows of a NumPy array."""

import numpy as np
import pytest

import xpfit
from tests import oracles, reference

X, Y = oracles.table(400, 5, targets=2)
WEIGHTS = np.r_[np.zeros(200), 1 + np.arange(200.0) % 3]  # some shards have no row that counts
FITS = {
    "plain": {},
    "ridge": {"l2": 0.1, "standardize": True, "features": xpfit.Polynomial(2, 0)},
    "lasso": {"l1": 0.2, "fit_intercept": False},
}


def close(actual, expected, tolerance=1e-11):
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check_fit(spread, name):
    fit = xpfit.fit(spread(X), spread(Y), sample_weight=spread(WEIGHTS), **FITS[name])
    expected = reference.fit(X, Y, sample_weight=WEIGHTS, **FITS[name])
    close(fit.coef, expected.coef)
    close(fit.predict(spread(X)), expected.predict(X))
    assert int(fit.nobs) == 200


def check_large_float32(spread):
    rows, targets = [one.astype("float32") for one in oracles.conditioned(40_000, 4, 30, 0.1)]
    coef, _ = oracles.shortest(rows.astype(float), targets.astype(float))
    close(xpfit.fit(spread(rows), spread(targets)).coef, coef, 1e-5)


def check_hard_tables(spread):
    rows, targets = oracles.conditioned(400, 5, 1e9, 0.1)
    close(xpfit.fit(spread(rows), spread(targets)).coef, oracles.exact(rows, targets)[0])
    rows, targets = oracles.table(8, 12)
    close(xpfit.fit(spread(rows), spread(targets)).coef, oracles.shortest(rows, targets)[0])


def check_other_calls(spread):
    rows, y, design = spread(X), Y[:, 0], np.c_[np.ones(400), X]
    coef, intercept = oracles.exact(X, y)
    variance = np.sum((X @ coef + intercept - y) ** 2) / 394
    stderr = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    close(xpfit.infer(rows, spread(y)).stderr, stderr)
    fit = xpfit.fit(rows, y, solver="batch")  # y may be on the host
    close(fit.coef, coef, 1e-3)
    close(fit.score(rows, spread(y)), 1 - variance * 394 / 400 / y.var(), 1e-6)
    path = xpfit.path(rows, spread(y), l2_grid=[1.0, 0.1])
    close(path.coef, [oracles.exact(X, y, l2=l2)[0] for l2 in (1.0, 0.1)])
    close(
        path.fits.predict(rows), np.asarray(path.coef) @ X.T + np.asarray(path.intercept)[:, None]
    )


def check_an_estimator(spread):
    model = xpfit.sklearn.Ridge(40.0).fit(spread(X), spread(Y[:, 0]))
    close(model.coef_, oracles.exact(X, Y[:, 0], l2=0.1)[0])


def check_missing_values(spread):
    spoiled, y = X.copy(), spread(Y[:, 0])
    spoiled[333, 2] = np.nan
    with pytest.raises(ValueError, match="row 333, column 2"):
        xpfit.fit(spread(spoiled), y)
    with pytest.raises(ValueError, match="-1 at row 350"):
        xpfit.fit(spread(X), y, sample_weight=np.where(np.arange(400) == 350, -1.0, 1))
    fit = xpfit.fit(spread(spoiled), y, missing="drop")
    close(fit.coef, oracles.exact(np.delete(X, 333, 0), np.delete(Y[:, 0], 333))[0])
    with pytest.raises(ValueError, match="row 333, column 2"):
        fit.predict(spread(spoiled))


def check_refusals(spread):
    rows, y = spread(X), spread(Y[:, 0])
    for call in [
        lambda: xpfit.fit(rows, y, solver="sgd"),
        lambda: xpfit.fit([(rows, y)]),
        lambda: xpfit.moments(rows, y),
        lambda: xpfit.cross_validate(rows, y, l2_grid=[1.0]),
        lambda: xpfit.infer(rows, y, cov_type="HC1"),
        lambda: xpfit.infer(rows, y).interval(rows),
        lambda: xpfit.rolling(rows, y, window=20),
        lambda: xpfit.grouped(rows, y, np.arange(400) % 2),
        lambda: xpfit.sklearn.GDRegressor().partial_fit(rows, y),
    ]:
        with pytest.raises(ValueError, match="needs the rows on one device, but X is sharded"):
            call()
    with pytest.raises(ValueError, match="only the rows of one table"):
        xpfit.fit(spread(X.reshape(4, 100, 5)), Y[:, 0].reshape(4, 100))


CHECKS = [check_large_float32, check_hard_tables, check_other_calls]
CHECKS += [check_an_estimator, check_missing_values, check_refusals]
