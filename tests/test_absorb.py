"""Absorbed factors, against their indicators and against pyfixest."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import xpfit
from tests import reference
from tests.libraries import host
from xpfit._linalg import schur

NAMES = ["x", "z"]


def panel(kind="mixed", n_rows=4000, seed=0):
    rng, row = np.random.default_rng(seed), np.arange(n_rows)
    worker, year = rng.integers(0, n_rows // 8, n_rows), rng.integers(2000, 2005, n_rows)
    firm = rng.integers(0, 40, n_rows)
    if kind == "unbalanced":  # with singletons, some of which appear only once others are gone
        worker, firm = rng.zipf(1.3, n_rows) % 3000, rng.zipf(1.5, n_rows) % 500
    elif kind == "disconnected":
        firm = firm + 40 * (worker % 3)
    elif kind == "poorly connected":
        worker, firm = row // 6, row % (n_rows // 5 + 1)
    rows = pd.DataFrame({"worker": worker, "firm": [f"f{at}" for at in firm], "year": year})
    rows["x"] = rng.normal(size=n_rows) + np.sin(worker) + firm % 3
    rows["z"] = rng.normal(size=n_rows) + year / 10
    rows["y"] = rows["x"] - 2 * rows["z"] + np.cos(worker) + firm % 5 + rng.normal(size=n_rows)
    return rows.assign(w=rng.integers(2, 12, n_rows) / 4, region=worker % 25)


def by_indicators(rows, factors, y):
    """The slopes and the fitted values."""
    dense = np.hstack([rows[NAMES], *[pd.get_dummies(rows[name]) for name in factors]]).astype(
        float
    )
    coef = np.linalg.lstsq(dense, y, 1e-11)[0]
    return coef[:2], dense @ coef


def test_slopes_effects_and_predictions(lib):
    rows, factors = panel(n_rows=600), ["firm", "worker", "year"]
    rows[NAMES], y = lib.stored(rows[NAMES], rows[["y", "w"]])
    slopes, values = by_indicators(rows, factors, y)
    X = lib(rows[NAMES])
    fit = xpfit.fit(X, lib(y), absorb=rows[factors])
    lib.assert_close(fit.coef, slopes, 1e-10)
    lib.assert_close(fit.predict(X, absorb=rows[factors[::-1]]), values, 1e-10)
    r2 = np.mean(1 - (y - values).var(axis=0) / y.var(axis=0))
    lib.assert_close(fit.score(X, lib(y), absorb=rows[factors]), r2, 1e-10)
    cost = (y - values).var(axis=0).sum() / 2
    lib.assert_close(fit.cost(X, lib(y), absorb=rows[factors]), cost, 1e-10)

    rebuilt = rows[NAMES].to_numpy() @ host(fit.coef) + host(fit.intercept)
    for name, (labels, effects) in fit.effects.items():
        own = pd.DataFrame(host(effects), labels).loc[rows[name]].to_numpy()
        np.testing.assert_allclose(own.mean(axis=0), 0, atol=lib.pick(1e-10, 1e-4))
        rebuilt = rebuilt + own
    np.testing.assert_allclose(rebuilt, values, atol=lib.pick(1e-8, 1e-3))


@pytest.mark.filterwarnings("ignore:.*singleton")
@pytest.mark.parametrize("kind", ["mixed", "unbalanced", "disconnected", "poorly connected"])
@pytest.mark.parametrize(
    ("factors", "weights", "cluster"),
    [
        (["worker", "firm", "year"], None, None),
        (["worker", "firm"], "w", "HC1"),
        (["firm", "worker"], None, "region"),  # in which the workers are nested
        (["worker"], "w", "firm"),
    ],
)
def test_beside_pyfixest(kind, factors, weights, cluster):
    pyfixest, rows = pytest.importorskip("pyfixest"), panel(kind)
    vcov, options = cluster or "iid", {"cov_type": cluster or "nonrobust"}
    if cluster in rows:
        vcov, options = {"CRV1": cluster}, {"cov_type": "cluster", "groups": rows[cluster]}
    demeaner = pyfixest.LsmrDemeaner(fixef_atol=1e-12, fixef_btol=1e-12, fixef_maxiter=10_000)
    formula = f"y ~ x + z | {' + '.join(factors)}"
    peer = pyfixest.feols(formula, rows, vcov=vcov, weights=weights, demeaner=demeaner)
    table = xpfit.infer(
        rows[NAMES],
        rows["y"],
        absorb=rows[factors],
        sample_weight=weights and rows[weights],
        **options,
    )
    assert (table.names, table.nobs) == (NAMES, peer._N)
    np.testing.assert_allclose(table.params, peer.coef(), rtol=1e-8)
    np.testing.assert_allclose(table.stderr, peer.se(), rtol=1e-8)
    np.testing.assert_allclose(table.conf_int(), peer.confint(), rtol=1e-8)
    shares = table.r2, table.adj_r2, table.within_r2
    np.testing.assert_allclose(shares, [peer._r2, peer._adj_r2, peer._r2_within], rtol=1e-8)
    assert f"within R² {peer._r2_within:.4f}" in repr(table)
    assert f"worker ({rows['worker'].nunique():,} levels)" in repr(table)


@pytest.mark.parametrize("route", ["factored", "too much fill"])
def test_a_long_chain_in_two_parts(route, monkeypatch):
    """Each part's firms have effects that average zero, whichever way they are found."""
    if route == "too much fill":
        monkeypatch.setattr(schur, "_FILL_PER_ROW", 0)
    rows = panel("poorly connected", 1200)
    other = panel("poorly connected", 600, seed=1)
    rows = pd.concat([rows, other.assign(worker=-1 - other["worker"], firm="g" + other["firm"])])
    rows = rows.rename(columns={"worker": "firm", "firm": "worker"})
    fit = xpfit.fit(rows[NAMES], rows["y"], absorb=rows[["worker", "firm"]])
    slopes, values = by_indicators(rows, ["worker", "firm"], rows["y"])
    np.testing.assert_allclose(fit.coef, slopes, rtol=1e-10)
    np.testing.assert_allclose(fit.predict(rows, absorb=rows), values, atol=1e-8)
    effects = pd.Series(*fit.effects["firm"][::-1]).loc[rows["firm"]]
    assert effects.groupby(effects.index < 0).mean().abs().max() < 1e-9


@pytest.mark.parametrize("seed", [5, 14, 17])
@pytest.mark.parametrize("digits", [0, 2], ids=["equal weights", "uneven weights"])
def test_a_long_chain_beside_a_factor_of_few_levels(seed, digits):
    rng, row = np.random.default_rng(seed), np.arange(60_000)
    factors = [row // 6, (row + 3) // 6, rng.integers(0, 10, len(row))]
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in factors)
    X = rng.normal(size=(len(row), 2)) + np.outer(effects, [1, 0])
    y, weights = X @ [1, 2] + effects, 10 ** rng.uniform(-digits, digits, len(row))
    fit = xpfit.fit(X, y, absorb=factors, sample_weight=weights)
    np.testing.assert_allclose(fit.coef, [1, 2], rtol=1e-12)
    np.testing.assert_allclose(fit.predict(X, absorb=factors), y, atol=1e-6)


def test_nested_factors_that_explain_a_column():
    rng, firm = np.random.default_rng(0), np.arange(3000) // 5
    X = np.c_[rng.normal(size=3000), rng.normal(size=600)[firm]]
    with pytest.warns(UserWarning, match=r"explain \['x1'\]"):
        fit = xpfit.fit(X, X @ [2, 1], absorb=[firm, firm // 10], l2=[1e-20, 0])
    assert fit.converged
    np.testing.assert_allclose(fit.coef, [2, 0])


def test_it_says_when_it_has_not_converged(monkeypatch):
    monkeypatch.setattr(schur, "_FILL_PER_ROW", 0)
    monkeypatch.setattr(schur, "_MOST_STEPS", 3)
    rows = panel("poorly connected")
    with pytest.warns(xpfit.ConvergenceWarning, match="too weakly linked"):
        assert not xpfit.fit(rows[NAMES], rows["y"], absorb=rows[["worker", "firm"]]).converged


@pytest.mark.parametrize("kind", ["mixed", "poorly connected"])
def test_columns_that_the_factors_explain(kind):
    rows, factors = panel(kind, 1200), ["worker", "firm", "year"]
    rows["age"] = rows["year"] - 1950.1 - np.sin(rows["worker"])
    rows["sum"] = rows["x"] + rows["z"] + rows["age"]
    table = xpfit.infer(rows[["x", "age", "z"]], rows["y"], absorb=rows[factors])
    np.testing.assert_allclose(table.params[::2], by_indicators(rows, factors, rows["y"])[0])
    assert np.isnan([table.params[1], table.stderr[1]]).all()
    assert "the factors explain them: age" in repr(table)
    with pytest.warns(UserWarning, match=r"explain \['age'\]"):
        assert xpfit.fit(rows[["x", "age"]], rows["y"], absorb=rows[factors]).coef[1] == 0
    table = xpfit.infer(rows[["x", "z", "sum", "w"]], rows["y"], absorb=rows[factors])
    assert np.isnan(table.params).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    "options",
    [{"l1": 0.3, "standardize": True}, {"l2": 0.5, "solver": xpfit.BatchGD(tol=1e-14)}],
    ids=["lasso", "descent"],
)
def test_the_effects_take_no_penalty(options):
    rows = panel(n_rows=600)
    fit = xpfit.fit(rows[NAMES], rows["y"], absorb=rows["firm"], sample_weight=rows["w"], **options)
    dense = np.hstack([rows[NAMES], pd.get_dummies(rows["firm"], drop_first=True)]).astype(float)
    name = "l1" if "l1" in options else "l2"
    penalty = {name: options[name] * (np.arange(dense.shape[1]) < 2)}
    weights, standardize = rows["w"].to_numpy(), "standardize" in options
    expected = reference.fit(
        dense, rows["y"].to_numpy(), sample_weight=weights, standardize=standardize, **penalty
    )
    np.testing.assert_allclose(fit.coef, expected.coef[:2], rtol=1e-6)


def test_labels_as_people_hold_them():
    polars, rows = pytest.importorskip("polars"), panel(n_rows=600)
    X, y, labels = rows[NAMES].to_numpy(), rows["y"].to_numpy(), rows[["firm", "year"]]
    slopes, values = by_indicators(rows, ["firm", "year"], y)
    codes = np.column_stack([rows["firm"].factorize()[0], rows["year"]])
    days = pd.to_datetime(rows["year"].astype(str))
    forms = [labels.astype("category"), polars.from_pandas(labels), dict(labels), codes]
    forms += [
        [rows["firm"].tolist(), 1.0 * rows["year"]],
        torch.asarray(codes),
        [rows["firm"], days],
    ]
    for absorb in forms:
        fit = xpfit.fit(sp.csr_array(X), y, absorb=absorb, fit_intercept=False)
        np.testing.assert_allclose(fit.coef, slopes)
        np.testing.assert_allclose(fit.predict(X, absorb=absorb), values)
        assert fit.intercept == 0
    fit = xpfit.fit(X, y, absorb=labels)
    np.testing.assert_allclose(fit.predict(X, absorb=labels.astype({"year": float})), values)
    np.testing.assert_allclose(fit.predict(X, absorb=labels.astype(str)), values)


def test_missing_labels_and_absent_rows():
    rows = panel(n_rows=600)
    rows.loc[7, "firm"], rows.loc[9, ["x", "firm"]] = None, [np.nan, "only here"]
    with pytest.raises(ValueError, match=r"firm has a missing value \(NaN or null\) at row 7"):
        xpfit.fit(rows["z"], rows["y"], absorb=rows[["firm", "year"]])
    fit = xpfit.fit(rows[NAMES], rows["y"], absorb=rows[["firm", "year"]], missing="drop")
    kept = rows.dropna()
    np.testing.assert_allclose(fit.coef, by_indicators(kept, ["firm", "year"], kept["y"])[0])
    assert (fit.nobs, "only here" in fit.effects["firm"].labels) == (598, False)
    expected = fit.score(kept, kept["y"], absorb=kept)
    assert fit.score(rows, rows["y"], missing="drop", absorb=rows) == pytest.approx(expected)


def test_predictions_for_rows_that_lack_a_level_or_a_label():
    rows, columns = panel(), ["x", "firm"]
    fit = xpfit.fit(rows[columns], rows["y"], absorb=rows["worker"])
    expected = fit.predict(rows, absorb=rows)
    rows.loc[1, "firm"], rows.loc[2, "worker"], expected[1:3] = None, np.nan, np.nan
    np.testing.assert_allclose(fit.predict(rows, absorb=rows, missing="nan"), expected)
    assert np.isnan(fit.predict(rows[1:3], absorb=rows[1:3], missing="nan")).all()


def test_refusals():
    rows = panel(n_rows=600)
    X, y, firm = rows[NAMES], rows["y"], rows["firm"]
    fit = xpfit.fit(X, y, absorb=firm)
    for call, message in [
        (lambda: fit.predict(X[:2], absorb=["f1", "new"]), "firm has the level 'new' at row 1"),
        (lambda: fit.predict(X), "has absorbed firm, so it needs the labels"),
        (lambda: fit.score([(X, y)]), "has absorbed firm"),
        (lambda: fit.predict(X, absorb=rows[["year"]]), "lacks the factors"),
        (lambda: xpfit.fit(X, y).predict(X, absorb=firm), "has absorbed no factor"),
        (lambda: xpfit.fit(X, y, absorb="firm"), "pass frame"),
        (lambda: xpfit.fit(X, y, absorb=firm[:9]), "each of 600 rows"),
        (lambda: xpfit.fit(X, y, absorb=firm[::-1]), "indexes of X and absorb disagree"),
        (lambda: xpfit.fit([(X, y)], absorb=firm), "not moments, chunks or Dask"),
        (lambda: xpfit.fit(torch.ones(600, requires_grad=True), y, absorb=firm), "no derivatives"),
        (lambda: xpfit.infer(X, y, absorb=firm, cov_type="HC3"), "needs leverages"),
        (lambda: xpfit.infer(X, y, absorb=firm).interval(X), "errors of the effects"),
        (lambda: xpfit.infer(X, y, absorb=np.arange(600)), "fit every row exactly"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_saved_and_pickled(tmp_path):
    rows = panel(n_rows=600)
    rows["day"] = pd.to_datetime(rows["year"].astype(str))
    fit = xpfit.fit(rows[NAMES], rows["y"], absorb=rows[["worker", "firm", "day"]])
    fit.save(tmp_path / "fit")
    expected = by_indicators(rows, ["worker", "firm", "day"], rows["y"])[1]
    for loaded in (xpfit.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(loaded.predict(rows, absorb=rows), expected)
        assert loaded.effects["firm"].labels.tolist() == sorted(set(rows["firm"]))


def test_a_file_of_version_2():
    """It is never made again. Its y is 2·x, plus 5 in shop b, plus 1 in 2021."""
    fit = xpfit.load(Path(__file__).with_name("saved") / "fit-v2.npz")
    values = fit.predict([1.0, 2.0], absorb={"year": [2021, 2020], "shop": ["a", "b"]})
    np.testing.assert_allclose(values, [3, 9])
