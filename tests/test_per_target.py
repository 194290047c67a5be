"""Targets with gaps of their own, against a fit of each target alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import xpfit
from tests import oracles, reference
from tests.libraries import host

OWN = {"missing": "drop_per_target"}


def with_gaps(rows=60, columns=3):
    X, y = oracles.table(rows, columns, targets=4, noise=2)
    y[: rows // 2, 0] = y[rows // 3 :: 7, 2] = y[rows // 3 :: 7, 3] = X[-5, 1] = np.nan
    return X, y


def alone(X, y, target):
    rows = ~np.isnan(X).any(axis=1) & ~np.isnan(y[:, target])
    return X[rows], y[rows, target], rows


def test_fit_and_score(lib):
    X, y = lib.stored(*with_gaps())
    weights, l2 = np.arange(1.0, 61), np.array([[0.1, 0, 1, 2]])
    fit = xpfit.fit(lib(X), lib(y), l2=l2, sample_weight=weights, **OWN)
    own = [alone(X, y, target) for target in range(4)]
    each = [
        reference.fit(a, b, l2=strength, sample_weight=weights[rows])
        for (a, b, rows), strength in zip(own, l2[0], strict=True)
    ]
    lib.assert_close(fit.coef, np.transpose([one.coef for one in each]))
    lib.assert_close(fit.predict(lib(X[:4])), np.transpose([one.predict(X[:4]) for one in each]))
    assert host(fit.nobs).tolist() == [len(b) for _, b, _ in own]
    scores = [one.score(a, b) for one, (a, b, _) in zip(each, own, strict=True)]
    lib.assert_close(fit.score(lib(X), lib(y), per_target=True, **OWN), scores)
    lib.assert_close(fit.score(lib(X), lib(y), **OWN), np.mean(scores))
    costs = [one.cost(a, b) for one, (a, b, _) in zip(each, own, strict=True)]
    lib.assert_close(fit.cost(lib(X), lib(y), **OWN), sum(costs))


@pytest.mark.parametrize("options", [{"solver": "batch"}, {"l1": 0.2, "standardize": True}])
def test_other_solvers(options, tmp_path):
    X, y = with_gaps()
    xpfit.fit(X, y, **options, **OWN).save(tmp_path / "fit.npz")
    fit, each = (
        xpfit.load(tmp_path / "fit.npz"),
        [xpfit.fit(*alone(X, y, at)[:2], **options) for at in range(4)],
    )
    np.testing.assert_allclose(fit.coef.T, [one.coef for one in each], atol=1e-6)
    costs = sum(one.cost(*alone(X, y, at)[:2]) for at, one in enumerate(each))
    np.testing.assert_allclose([fit.cost(X, y, **OWN), *fit.cost_history[-1:]], costs)


def listed_in_turn(rows, targets=12):
    """Each target starts on a row of its own, but for the last six, which are complete."""
    X, y = oracles.table(rows, 3, targets=targets + 6, noise=2)
    for target in range(targets):
        y[: (target + 1) * rows // (targets + 2), target] = np.nan
    X[-5, 1] = np.nan
    return X, y


@pytest.mark.parametrize("rows", [60, 5000])
@pytest.mark.parametrize("case", ["plain", "weighted", "no intercept", "trend"])
def test_many_targets_with_gaps_of_their_own(lib, rows, case):
    X, y = listed_in_turn(rows)
    X[:, 0] = np.arange(rows) / rows + 3 if case == "trend" else X[:, 0]
    (X, y), l2 = lib.stored(X, y), np.arange(18.0)[None, :] / 100
    weights = np.arange(rows) % 3 if case == "weighted" else np.ones(rows)
    options = {"fit_intercept": case != "no intercept"}
    given = weights if case == "weighted" else None
    fit = xpfit.fit(lib(X), lib(y), l2=l2, sample_weight=given, **options, **OWN)
    own = [alone(X, y, target) for target in range(18)]
    each = [
        reference.fit(a, b, l2=strength, sample_weight=weights[kept], **options)
        for (a, b, kept), strength in zip(own, l2[0], strict=True)
    ]
    lib.assert_close(fit.coef, np.transpose([one.coef for one in each]))
    lib.assert_close(fit.predict(lib(X[:4])), np.transpose([one.predict(X[:4]) for one in each]))
    assert host(fit.nobs).tolist() == [np.count_nonzero(weights[kept]) for *_, kept in own]


@pytest.mark.parametrize("rows", [60, 5000])
@pytest.mark.parametrize(
    "options",
    [
        {"l1": 0.2, "standardize": True},
        {"l1": np.arange(18.0)[None, :] / 50, "l2": [0, 1, 2]},
        {"bounds": (-0.5, [1, 0.1, 1])},
        {"features": xpfit.Polynomial(2)},
    ],
)
def test_many_targets_take_each_option(rows, options, tmp_path):
    X, y = listed_in_turn(rows)
    xpfit.fit(X, y, **options, **OWN).save(tmp_path / "fit.npz")
    fit, cost = xpfit.load(tmp_path / "fit.npz"), 0
    for at in range(18):
        own = options | {"l1": options["l1"][0, at]} if "l2" in options else options
        one = xpfit.fit(*alone(X, y, at)[:2], **own)
        np.testing.assert_allclose(fit.coef[:, at], one.coef, rtol=1e-8, atol=1e-10)
        cost += one.cost(*alone(X, y, at)[:2])
    np.testing.assert_allclose(fit.cost(X, y, **OWN), cost)


@pytest.mark.parametrize("outlier", [1e9, 1e200])
def test_an_outlier_touches_only_the_targets_that_have_its_row(outlier):
    X, y = listed_in_turn(5000)
    X[400, 0] = outlier  # which only the first and the complete targets have
    fit = xpfit.fit(X, y, **OWN)
    for at in range(1, 12):
        np.testing.assert_allclose(fit.coef[:, at], reference.fit(*alone(X, y, at)[:2]).coef, 1e-11)


@pytest.mark.parametrize("targets", [2, 12])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_outlier_costs_the_other_targets_predictions_no_digits(targets, dtype):
    X, y = (side.astype(dtype) for side in listed_in_turn(60, targets))
    y = y[:, :targets]
    X[np.flatnonzero(~np.isnan(y[:, 0]))[0], 0] = 1e9  # the first target, with the most rows, alone
    fit, rows = xpfit.fit(X, y, **OWN), X[-4:].astype(float)
    expected = (rows @ fit.coef + fit.intercept)[:, 1:]
    slack = 100 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(fit.predict(X[-4:])[:, 1:], expected, rtol=0, atol=slack)


def test_an_infinity_is_named_by_its_own_column():
    X, y = listed_in_turn(5000)
    y[-1, 15] = np.inf
    with pytest.raises(ValueError, match="row 4999, column 15"):
        xpfit.fit(X, y, **OWN)


def test_many_targets_of_a_frame_that_each_lack_levels():
    X, y = listed_in_turn(5000)
    frame = pd.DataFrame({"x": X[:, 0], "era": np.array(list("zyxwv"))[np.arange(5000) // 1000]})
    y[2:, 0] = np.nan
    y[:2, 0] = 1, 2
    fit = xpfit.fit(frame, y, **OWN)
    design = pd.get_dummies(frame, drop_first=True).to_numpy(float)
    for at in range(18):
        a, b, _ = alone(design, y, at)
        shortest = np.linalg.lstsq(a - a.mean(axis=0), b - b.mean(), rcond=1e-10)[0]
        np.testing.assert_allclose(fit.coef[:, at], shortest, atol=1e-10)


@pytest.mark.parametrize("kind", ["nonrobust", "HC3", "cluster", "HAC"])
def test_infer(kind):
    (X, y), labels = with_gaps(), np.arange(60) // 5
    options = {"cluster": {"groups": labels}, "HAC": {"maxlags": 2}}.get(kind, {})
    table = xpfit.infer(X, y, cov_type=kind, influence=True, **options, **OWN)
    table, test = pickle.loads(pickle.dumps(table)), table.test("x0 = x1, x2")
    for at in range(4):
        a, b, rows = alone(X, y, at)
        own = {"groups": labels[rows]} if kind == "cluster" else options
        peer = sm.OLS(b, sm.add_constant(a)).fit(cov_type=kind, cov_kwds=own, use_t=True)
        theirs = peer.f_test("x1 = x2, x3")
        ahead = peer.t_test(sm.add_constant(X[:3]))
        mean, spread = ahead.effect, ahead.conf_int()[:, 1] - ahead.effect
        for found, expected in [
            (table.cov[..., at], peer.cov_params()),
            (table.conf_int()[:, at], peer.conf_int()),
            (table.to_frame().loc[f"target {at}", "p"], peer.pvalues),
            (table.interval(X[:3], "mean")[:, at], mean[:, None] + np.outer(spread, [-1, 1])),
            (table.leverage[rows, at], peer.get_influence().hat_matrix_diag),
            (
                [table.r2[at], table.nobs[at], test.pvalue[at]],
                [peer.rsquared, len(b), theirs.pvalue],
            ),
        ]:
            np.testing.assert_allclose(found, expected, rtol=1e-8)
        assert test.df[1][at] == theirs.df_denom
        assert f"target {at} ({at + 1} of 4): {len(b)} rows" in str(table)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_a_formula_with_levels_that_one_target_lacks():
    rows = sm.datasets.grunfeld.load_pandas().data.astype({"firm": str})
    rows["late"] = rows.capital.where((rows.year > 1940) & (rows.firm != "IBM"))
    table = xpfit.infer("late + invest ~ value + C(year) | firm", rows, **OWN)
    for at, name in enumerate(table.target_names):
        peer = smf.ols(f"{name} ~ value + C(year) + firm", rows).fit()
        np.testing.assert_allclose(table.stderr[0, at], peer.bse["value"], rtol=1e-8)
        fitted = pd.Series(table.predict(rows)[:, at])
        np.testing.assert_allclose(fitted[peer.fittedvalues.index], peer.fittedvalues, atol=1e-8)
        np.testing.assert_allclose(table.fit.score(rows, per_target=True, **OWN)[at], peer.rsquared)
    labels, effects = table.fit.effects["firm"]
    assert labels[np.isnan(effects).any(axis=1)].tolist() == ["IBM"]


@pytest.mark.parametrize("window", [{"window": 15}, {"halflife": 9}])
def test_rolling(lib, window):
    X, y = lib.stored(*with_gaps())
    fits = xpfit.rolling(lib(X), lib(y), **window, **OWN)
    for at in range(4):
        one = xpfit.rolling(X, y[:, at], missing="drop", **window)
        assert host(fits.nobs)[:, at].tolist() == one.nobs.tolist()
        assert (np.isnan(host(fits.coef)[..., at]) == np.isnan(one.coef)).all()
        lib.assert_close(fits.coef[45:, :, at], one.coef[45:], single=1e-4)
    found = host(fits.predict_each(lib(X), missing="nan"))
    np.testing.assert_allclose(found[:, 3], one.predict_each(X, missing="nan"), 1e-4, 1e-4)


@pytest.mark.parametrize("keys", [1, 2])
def test_grouped(keys):
    X, y = with_gaps(120)
    groups = pd.DataFrame(
        {"era": np.array(list("zyx"))[np.arange(120) // 40], "half": np.arange(120) % 2}
    )
    groups = groups.iloc[:, :keys]
    labels, fits = xpfit.grouped(X, y, groups, l2=0.1, **OWN)
    found, is_complete = (
        fits.predict_each(X, groups, labels, missing="nan"),
        ~np.isnan(X).any(axis=1),
    )
    for _, rows in groups[is_complete].groupby(list(groups)):
        for at in range(4):
            a, b, _ = alone(X[rows.index], y[rows.index], at)
            expected = reference.fit(a, b, l2=0.1).predict(X[rows.index]) if len(b) else np.nan
            np.testing.assert_allclose(found[rows.index, at], expected, rtol=1e-9)
    assert (len(labels), fits.nobs[-1, 0]) == (3 * keys, 0)


@pytest.mark.parametrize("table", [with_gaps(), listed_in_turn(5000)])
def test_derivatives_pass(table):
    torch, (X, y) = pytest.importorskip("torch"), table
    l2 = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda l2: xpfit.fit(torch.tensor(X), torch.tensor(y), l2=l2, **OWN).coef, l2
    )


def test_one_target_and_refusals():
    X, y = with_gaps()
    assert xpfit.infer(X, y[:, 0], **OWN).nobs == 29
    for call, message in [
        (
            lambda: xpfit.fit(X, pd.DataFrame({"a": y[:, 0], "b": np.nan}), **OWN),
            "Target 'b' has no",
        ),
        (lambda: xpfit.fit([(X, y)], **OWN), "needs the rows"),
        (lambda: xpfit.fit(X[None], y[None], **OWN), "takes one problem"),
        (lambda: xpfit.fit(X, y, solver="batch", init=(0, 0), **OWN), "neither init"),
        (lambda: xpfit.path(X, y, l2_grid=[1], **OWN), "missing must be one of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
