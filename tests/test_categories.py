"""Factors with many levels stay codes, and give what their indicators would."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import xpfit
from tests import reference


def frame(n_rows=3000, levels=(60, 12, 2), seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": 1e3 + rng.normal(size=n_rows), "z": rng.uniform(1, 2, n_rows)})
    y = X["x"] - X["z"] + rng.normal(size=n_rows)
    for name, count in zip("abc", levels, strict=False):
        codes = rng.permutation(n_rows) % count
        X[name], y = pd.Categorical(codes), y + rng.normal(size=count)[codes]
    return X, y.to_numpy()


def indicators(X, name):
    return pd.get_dummies(X[name], drop_first=True).to_numpy(float)


def expanded(X):
    return np.hstack([X[["x", "z"]], *[indicators(X, name) for name in X.columns[2:]]])


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.1, "standardize": True}, {"l1": 0.003}, {"sample_weight": np.arange(3000) % 3}],
    ids=["plain", "ridge", "lasso", "weights"],
)
def test_as_their_indicators(options):
    X, y = frame()
    fit, expected = xpfit.fit(X, y, **options), reference.fit(expanded(X), y, **options)
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-9)
    np.testing.assert_allclose(fit.predict(X), expanded(X) @ fit.coef + fit.intercept)


def test_interactions_and_other_terms():
    X, y = frame(levels=(20, 6))
    terms = [xpfit.Interaction("a", "z"), xpfit.Sqrt("z"), xpfit.Interaction("a", "b")]
    a, b, z = indicators(X, "a"), indicators(X, "b"), X[["z"]].to_numpy()
    products = (a[:, :, None] * b[:, None, :]).reshape(len(X), -1)
    dense = np.hstack([expanded(X), a * z, z**0.5, products, a * z])
    fit = xpfit.fit(X, y, l2=1e-3, features=[*terms, terms[0]])
    np.testing.assert_allclose(fit.coef, reference.fit(dense, y, l2=1e-3).coef, atol=1e-9)
    np.testing.assert_allclose(fit.predict(X), dense @ fit.coef + fit.intercept)


def test_a_factor_that_is_nested_in_another():
    X, y = frame()
    X["b"] = pd.Categorical(X["a"].cat.codes // 5)
    table, dense = xpfit.infer(X, y, cov_type="HC1"), expanded(X)
    centred = dense - dense.mean(axis=0)
    np.testing.assert_allclose(
        table.fit.coef, np.linalg.lstsq(centred, y - y.mean(), 1e-10)[0], atol=1e-10
    )
    expected = sm.OLS(y, sm.add_constant(expanded(X.drop(columns="b")))).fit(cov_type="HC1")
    np.testing.assert_allclose(table.stderr[1:3], expected.bse[1:3], rtol=1e-7)
    assert table.df_resid == expected.df_resid
    assert np.isnan(table.params[table.names.index("b[3]")])


def test_a_missing_level():
    X, y = frame()
    X.loc[2000, "b"] = np.nan
    with pytest.raises(ValueError, match=r"missing value .* row 2000, column 'b'"):
        xpfit.fit(X, y)
    expected = reference.fit(expanded(X.drop(index=2000)), np.delete(y, 2000))
    np.testing.assert_allclose(xpfit.fit(X, y, missing="drop").coef, expected.coef, atol=1e-9)


def test_forty_thousand_levels(tmp_path):
    X, y = frame(200_000, levels=(40_000,))
    X["a"] = "route " + X["a"].astype(str)
    tracemalloc.start()
    try:
        fit = xpfit.fit(X, y)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    columns = X[["x", "z"]].assign(y=y)
    within = (columns - columns.groupby(X["a"]).transform("mean")).to_numpy()
    np.testing.assert_allclose(
        fit.coef[:2], np.linalg.lstsq(within[:, :2], within[:, 2])[0], rtol=1e-10
    )
    fit.save(tmp_path / "fit")
    residuals = pd.Series(y - xpfit.load(tmp_path / "fit").predict(X))
    assert residuals.groupby(X["a"]).mean().abs().max() < 1e-9


def test_an_identifier_is_refused():
    X = pd.DataFrame({"id": [f"row {at}" for at in range(3000)], "x": np.arange(3000.0)})
    with pytest.raises(ValueError, match="'id' of X has 3,000 distinct values in 3,000 rows"):
        xpfit.fit(X, X["x"])
    with pytest.raises(ValueError, match="as an identifier has"):
        xpfit.fit((X[at : at + 600], X["x"][at : at + 600]) for at in range(0, 3000, 600))
