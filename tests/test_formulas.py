"""Formulas, against statsmodels and pyfixest on the real tables that statsmodels ships."""

import json
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import xpfit

pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")

GRUNFELD = sm.datasets.grunfeld.load_pandas().data.astype({"firm": str})
MACRO = sm.datasets.macrodata.load_pandas().data
RAND = sm.datasets.randhie.load_pandas().data.assign(
    health=lambda rows: np.select(
        [rows.hlthg > 0, rows.hlthf > 0, rows.hlthp > 0], ["good", "fair", "poor"], "best"
    ),
    plan=lambda rows: rows.lncoins.round().astype(int),
)
CASES = [
    (GRUNFELD, "invest ~ value + capital"),
    (GRUNFELD, "np.log(invest) ~ np.log(value) * capital + firm + C(year)"),
    (GRUNFELD, "invest ~ firm * value + capital"),
    (GRUNFELD, "invest ~ firm:value + firm:capital + C(year)"),
    (GRUNFELD, "invest ~ value + firm - 1"),
    (GRUNFELD, "invest ~ 0 + value"),
    (GRUNFELD, "invest ~ firm / value"),
    (GRUNFELD, "invest ~ value + C(firm, Treatment('IBM'))"),
    (GRUNFELD, "invest ~ value * C(firm, Sum)"),
    (GRUNFELD, "invest ~ 1"),
    (MACRO, "infl ~ bs(unemp, df=5) + C(quarter, Helmert)"),
    (MACRO, "infl ~ cr(unemp, df=4, constraints='center') + center(tbilrate):C(quarter)"),
    (MACRO, "center(realinv) ~ standardize(realgdp) + I(standardize(realgdp) ** 2)"),
    (MACRO, "infl ~ C(quarter, levels=[3, 1, 2, 4]) + Q('unemp')"),
    (RAND, "mdvis ~ health * C(plan) + disea"),
    (RAND, "mdvis ~ health:C(plan)"),
    (MACRO, "infl ~ I(year > 1980):unemp + I(quarter == 1) - 1"),
    (RAND, "mdvis ~ health:C(idp) - 1"),
    (RAND, "np.log1p(mdvis) ~ (lpi + fmde + health) ** 2 + health:C(idp):disea"),
]


def plain(name):
    """statsmodels' name as xpfit spells it. The two count a spline's columns from 0 and from 1."""
    name = name.replace("[T.", "[").replace("Intercept", "intercept").replace(".0]", "]")
    return re.sub(r"^((?:bs|cr)\(.*\))\[(\d)\]", lambda m: f"{m[1]}[{int(m[2]) + 1}]", name)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12 * np.abs(expected).max())


def order_of(table, peer):
    key = [sorted(name.replace("[True]", "").split(":")) for name in table.names]
    assert len(key) == len(peer.params)
    return [
        key.index(sorted(plain(name).replace("[True]", "").split(":")))
        for name in peer.params.index
    ]


@pytest.mark.parametrize("kind", ["nonrobust", "HC1"])
@pytest.mark.parametrize(("rows", "formula"), CASES, ids=[formula for _, formula in CASES])
def test_against_statsmodels(rows, formula, kind):
    table = xpfit.infer(formula, rows, cov_type=kind)
    peer = smf.ols(formula, rows).fit(method="qr", cov_type=kind, use_t=True)
    order = order_of(table, peer)
    assert_close(table.params[order], peer.params)
    assert_close(table.stderr[order], peer.bse)
    assert table.df_resid == peer.df_resid
    np.testing.assert_allclose(table.r2, peer.rsquared, 1e-8, 1e-14)
    assert_close(table.test(table.names[-1]).pvalue, peer.pvalues.iloc[np.argmax(order)])

    new = rows.iloc[[40, 7, 8]]  # which have other means, knots and levels than all rows
    ahead = peer.get_prediction(new)
    assert_close(table.predict(new.iloc[:, ::-1]), ahead.predicted_mean)
    assert_close(table.interval(new, "mean"), ahead.conf_int())
    assert table.target_names == [formula.partition(" ~")[0]]
    assert table.names[-1] in table.summary()


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, pd.DataFrame.convert_dtypes]
)
@pytest.mark.parametrize("case", [1, 2, 7, 10, 14])
def test_other_frames(convert, case):
    rows, formula = CASES[case]
    fit, peer = xpfit.fit(formula, convert(rows)), smf.ols(formula, rows).fit(method="qr")
    assert_close(fit.predict(rows), peer.fittedvalues)
    assert_close(fit.predict(convert(rows[:3])), peer.fittedvalues[:3])
    assert_close(fit.score(convert(rows)), peer.rsquared)


@pytest.mark.parametrize(
    ("ours", "theirs", "keys"),
    [
        ("firm + year", "firm + year", ["firm"]),
        ("C(firm)", "firm", ["firm", "year"]),
        ("firm:I(year // 5)", "firm^period", ["year"]),
    ],
)
def test_absorbed_against_pyfixest(ours, theirs, keys):
    pyfixest = pytest.importorskip("pyfixest")
    rows, model = GRUNFELD.assign(period=GRUNFELD.year // 5), "invest ~ np.log(value) * capital | "
    table = xpfit.infer(model + ours, rows, cov_type="cluster", groups=keys)
    vcov, ssc = {"CRV1": "+".join(keys)}, pyfixest.ssc(G_df="conventional")
    peer = pyfixest.feols(model + theirs, rows, vcov=vcov, ssc=ssc)
    assert table.names == list(peer.coef().index)
    assert_close(table.params, peer.coef())
    assert_close(table.stderr, peer.se())
    assert_close(table.pvalues, peer.pvalue())
    assert_close(table.predict(pl.from_pandas(rows[::7])), peer.predict()[::7])


def test_only_a_constant_or_only_effects():
    means = GRUNFELD.groupby("firm").invest.transform("mean")
    fit = xpfit.fit("invest ~ 1", GRUNFELD, l2=1)
    assert (fit.coef.shape, fit.feature_names) == ((0,), [])
    assert_close(fit.intercept, GRUNFELD.invest.mean())
    assert "0 features" in repr(fit)
    table = xpfit.infer("invest ~ 1 | firm", GRUNFELD)
    assert_close(table.predict(GRUNFELD), means)
    assert table.to_frame().empty
    assert "identified" not in str(table)
    assert_close(
        xpfit.rolling("invest ~ 1", GRUNFELD).intercept, GRUNFELD.invest.expanding().mean()
    )
    assert_close(
        xpfit.grouped("invest ~ 1", GRUNFELD, "firm")[1].intercept,
        GRUNFELD.groupby("firm").invest.mean(),
    )
    assert xpfit.infer("invest ~ 1", GRUNFELD).cov.shape == (1, 1)


@pytest.mark.filterwarnings("ignore:The best penalty lies")
def test_each_entry_point_equals_its_matrix():
    formula = "infl ~ unemp + C(quarter) + tbilrate:C(quarter)"
    peer = smf.ols(formula, MACRO)
    X = peer.exog[:, 1:][:, np.argsort(order_of(xpfit.infer(formula, MACRO), peer.fit())[1:])]
    halves = MACRO.year > 1985

    def results(*rows, weights):
        return [
            xpfit.fit(*rows, l1=0.1, sample_weight=weights).coef,
            xpfit.path(*rows, l1_grid=[1, 0.01]).coef,
            xpfit.cross_validate(*rows, l2_grid=[1, 0.01], sample_weight=weights).errors,
            xpfit.rolling(*rows, 40).coef[39:],
            xpfit.grouped(*rows, halves)[1].coef,
        ]

    expected = results(X, peer.endog, weights=MACRO["pop"])
    for found, one in zip(results(formula, MACRO, weights="pop"), expected, strict=True):
        assert_close(found, one)


def test_several_targets_and_all_other_columns():
    rows = MACRO[["infl", "unemp", "tbilrate", "m1"]].rename(columns={"m1": "money stock"})
    fit = xpfit.fit("infl + np.log(`money stock`) ~ unemp + tbilrate", rows)
    assert fit.target_names == ["infl", "np.log(`money stock`)"]
    assert_close(fit.coef[:, 1], smf.ols("np.log(m1) ~ unemp + tbilrate", MACRO).fit().params[1:])
    assert xpfit.fit("infl ~ . - unemp", rows).feature_names == ["tbilrate", "money stock"]


@pytest.mark.parametrize("how", ["missing", "weight"])
def test_an_absent_row_has_no_say_in_knots_or_levels(how):
    formula = "scale(invest) ~ bs(value, df=5) + firm:center(capital) + poly(year, 2) + firm"
    rows, is_absent = GRUNFELD.copy(), GRUNFELD.firm == "General Motors"
    if how == "missing":
        rows.loc[is_absent, "capital"] = np.nan
    options = {"missing": "drop"} if how == "missing" else {"sample_weight": ~is_absent}
    found, clean = xpfit.infer(formula, rows, **options), xpfit.infer(formula, rows[~is_absent])
    assert found.names == clean.names
    assert_close(found.params, clean.params)


@pytest.mark.parametrize(
    "term",
    [
        "firm:value",
        "I(value.abs() > 300)",
        "value.between(0, 300)",
        "firm.str.contains('G')",
        "I(firm.str.lower() == 'ibm')",
        "np.where(np.log(value) > 6, 1, 0)",
        "C(value > 300)",
        "bs(value, df=4)",
    ],
)
@pytest.mark.parametrize("column", ["firm", "value"])
def test_a_gap_stays_a_gap(term, column):
    formula = f"invest ~ {term}" + " + firm:value" * (column not in term)
    rows = GRUNFELD.assign(**{column: GRUNFELD[column].mask(GRUNFELD.index == 25)})
    with pytest.raises(ValueError, match=r"missing value .* row 25"):
        xpfit.fit(formula, rows)
    fit = xpfit.fit(formula, rows, missing="drop")
    assert_close(fit.coef, xpfit.fit(formula, rows.dropna()).coef)
    assert np.flatnonzero(np.isnan(fit.predict(rows, missing="nan"))).tolist() == [25]


def test_integers_do_not_overflow_and_a_column_may_be_named_as_a_function():
    rows = pd.DataFrame({"C": np.arange(60) % 3, "age": np.arange(20, 80, dtype=np.int8)})
    rows["y"] = rows.age.astype(float) ** 2 + (rows.C == 2)
    np.testing.assert_allclose(xpfit.fit("y ~ I(age**2) + C(C)", rows).coef, [1, 0, 1], atol=1e-9)


def test_many_levels_stay_sparse():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": rng.integers(3000, size=200_000), "x": rng.normal(size=200_000)})
    slopes = rng.normal(size=3000)
    fit = xpfit.fit("y ~ C(shop):x - 1", rows.assign(y=slopes[rows.shop] * rows.x))
    assert fit.method == "conjugate gradients"
    assert_close(fit.coef, slopes)


def halved(values):
    return values / 2


def test_names_of_the_caller(tmp_path):
    cutoff, scale = 300, None  # noqa: F841 (the formula reads them)
    fit = xpfit.fit(
        "invest ~ halved(value) + I(value > cutoff * math.e) + scale(capital)", GRUNFELD
    )
    X = np.c_[GRUNFELD.value / 2, GRUNFELD.value > 300 * math.e, GRUNFELD.capital]
    expected = sm.OLS(GRUNFELD.invest, sm.add_constant(X)).fit().fittedvalues[:5]
    assert_close(pickle.loads(pickle.dumps(fit)).predict(GRUNFELD[:5]), expected)
    with pytest.raises(ValueError, match=r"halved\(value\) in the formula is code.*pickle"):
        fit.save(tmp_path / "fit.npz")
    assert not list(tmp_path.iterdir())


SAVED = [*CASES, (GRUNFELD, "invest ~ poly(value, 2) + cc(capital, df=3) | firm:I(year // 5)")]


@pytest.mark.parametrize(("rows", "formula"), SAVED, ids=[formula for _, formula in SAVED])
def test_saving(rows, formula, tmp_path):
    fit = xpfit.fit(formula, rows)
    fit.save(tmp_path / "fit.npz")
    loaded = xpfit.load(tmp_path / "fit.npz")
    np.testing.assert_array_equal(loaded.predict(rows[5:9]), fit.predict(rows[5:9]))
    assert (loaded.score(rows), loaded.feature_names) == (fit.score(rows), fit.feature_names)


@pytest.mark.parametrize("source", ["print(_0)", "_0.abs()", "np.load(_0)", "center(_0, 'a\"]')"])
def test_a_file_with_code_does_not_open(source, tmp_path):
    path = tmp_path / "fit.npz"
    xpfit.fit("invest ~ np.log(value)", GRUNFELD).save(path)
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["header"]))
    header["design"]["formula"]["expressions"][1][2] = source
    np.savez(path, **arrays | {"header": np.array(json.dumps(header))})
    with pytest.raises(ValueError, match="damaged"):
        xpfit.load(path)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("invest ~ valeu", "no column 'valeu'. The nearest that it has is 'value'"),
        ("invest ~ np.log(valeu)", "Cannot evaluate np.log.*nearest that it has is 'value'"),
        ("invest ~ (value", "Cannot read the formula"),
        ("invest ~ np.log(value +)", "Cannot read the formula"),
        ("grunfeld.csv", "is no formula"),
        ("invest ~ value | firm | year", "is no formula"),
        ("invest:value ~ capital", "left side"),
        ("invest ~ 0", "neither a term nor an intercept"),
        ("firm ~ value", "target firm must hold numbers"),
        ("invest ~ value.mean()", "a value for each of the 220 rows"),
        ("invest ~ I(GRUNFELD.value)", "'GRUNFELD', which is no column"),
        ("invest ~ np.log(year - 1935)", r"infinity .* row 0, column 'np.log\(year - 1935\)'"),
        ("invest ~ center(np.log(year - 1935))", "infinity .* row 0"),
        ("invest ~ C(firm, Treatment('Acme'))", "no fitted row has the level 'Acme'"),
        ("invest ~ C(year, levels=[1935])", "has the value '1936', which it does not list"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xpfit.fit(formula, GRUNFELD)


def test_refusals_of_the_other_arguments():
    fit = xpfit.fit("invest ~ value + C(year)", GRUNFELD)
    for call, message in [
        (lambda: xpfit.fit("y ~ x", np.eye(3)), "reads a data frame"),
        (lambda: fit.predict(np.eye(20)), "reads a data frame"),
        (lambda: fit.predict(GRUNFELD[["value"]]), "no column 'year'"),
        (lambda: fit.predict(GRUNFELD.assign(year=1999)), "level '1999' at row 0"),
        (lambda: xpfit.rolling("invest ~ value | firm", GRUNFELD), "absorbs no factors"),
        (lambda: xpfit.fit("invest ~ value | firm", GRUNFELD, absorb="year"), "not both"),
        (lambda: xpfit.path("invest ~ 1", GRUNFELD, l1_grid="auto"), "no term"),
        (lambda: xpfit.fit("invest ~ 1", GRUNFELD, sample_weight=GRUNFELD.value[::-1]), "indexes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_plots():
    from matplotlib import pyplot

    formula = "invest ~ bs(value, df=4) + capital + firm"
    fit, peer = xpfit.fit(formula, GRUNFELD), smf.ols(formula, GRUNFELD).fit()
    along, curve = xpfit.plot.line(fit, GRUNFELD, GRUNFELD.invest).lines[0].get_data()
    others = {"capital": np.sort(GRUNFELD.capital)[109], "firm": "American Steel"}
    assert_close(curve, peer.predict(pd.DataFrame({"value": along, **others})))
    points = xpfit.plot.residuals(fit, GRUNFELD).collections[0].get_offsets()
    assert_close(points[:, 1], peer.resid)
    pyplot.close("all")


def test_a_saved_file_of_version_2():
    fit = xpfit.load(Path(__file__).with_name("saved") / "fit-v2-formula.npz")
    rows = pd.DataFrame({"x": np.arange(1.0, 25), "kind": list("abc") * 8})
    peer = smf.ols("np.sin(x) ~ bs(x, df=4) + kind * np.log(x)", rows).fit()
    assert_close(fit.predict(rows[3:9]), peer.fittedvalues[3:9])


@pytest.mark.parametrize("convert", [pl.from_pandas, pd.DataFrame.convert_dtypes])
@pytest.mark.parametrize(
    "terms",
    [
        "I(~war & big)",
        "I(war + big)",
        "war:value",
        "C(war, Treatment(True))",
        "C(day.dt.month)",
        "I(firm > 'H')",
        "I(firm.map(len))",
    ],
)
def test_expressions_mean_the_same_in_every_library(convert, terms):
    rows = GRUNFELD.assign(war=GRUNFELD.year.between(1941, 1945), big=GRUNFELD.value > 500)
    rows["day"] = pd.date_range("2020-01-01", periods=len(rows))
    other = convert(rows)
    other = other.cast({"day": pl.Date}) if isinstance(other, pl.DataFrame) else other
    expected = smf.ols(f"invest ~ {terms}", rows).fit().fittedvalues
    assert_close(xpfit.fit(f"invest ~ {terms}", other).predict(rows), expected)
    assert_close(xpfit.fit(f"invest ~ {terms}", rows).predict(other), expected)


def test_a_dot_leaves_out_columns_that_have_another_part():
    fit = xpfit.fit("scale(invest) ~ . | firm", GRUNFELD, sample_weight="capital")
    assert fit.feature_names == ["value", "year"]
    by_option = xpfit.fit("scale(invest) ~ .", GRUNFELD, sample_weight="capital", absorb="firm")
    np.testing.assert_array_equal(by_option.predict(GRUNFELD), fit.predict(GRUNFELD))


def test_gaps_that_an_expression_handles_and_dates_that_it_cannot():
    rows = GRUNFELD.assign(value=GRUNFELD.value.shift(), day=pd.Timestamp("2020-01-01"))
    assert xpfit.fit("invest ~ np.where(value.isna(), 0, value > 300)", rows).nobs == 220
    assert xpfit.fit("invest ~ I(lag(value) > 300)", rows, missing="drop").nobs == 218
    with pytest.raises(ValueError, match="convert dates"):
        xpfit.fit("invest ~ scale(day)", rows)


def test_keys_by_name_for_a_single_row():
    rows = GRUNFELD.assign(war=GRUNFELD.year.between(1941, 1945))
    labels, fits = xpfit.grouped("invest ~ 1", rows, ["firm", "war"])
    expected = rows.groupby(["firm", "war"]).invest.transform("mean")
    assert_close(fits.predict_each(rows[:1], ["firm", "war"], labels), expected[:1])


def test_a_lag_in_a_panel():
    with pytest.raises(ValueError, match="another firm's"):
        xpfit.fit("invest ~ lag(value) | firm", GRUNFELD, missing="drop")
    fit = xpfit.fit("invest ~ I(value.groupby(firm).shift(1)) | firm", GRUNFELD, missing="drop")
    lagged = GRUNFELD.assign(last=GRUNFELD.groupby("firm").value.shift())
    assert_close(fit.coef, smf.ols("invest ~ last + firm", lagged).fit().params["last"])
