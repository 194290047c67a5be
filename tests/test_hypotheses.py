"""Joint tests, two-way clusters and labelled results, against statsmodels on its own tables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import xpfit
from tests import oracles
from tests.test_inference import KINDS, settings, statsmodels

GRUNFELD = sm.datasets.grunfeld.load_pandas().data
R, Q = np.array([[1.0, 2, 0, 0], [0, 1, -1, 0]]), np.array([3.0, 0.5])


def assert_same_test(found, peer):
    np.testing.assert_allclose(found.statistic, peer.fvalue, rtol=1e-8)
    np.testing.assert_allclose(found.pvalue, peer.pvalue, rtol=1e-8)
    assert found.df == (peer.df_num, peer.df_denom)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_macro_data(kind):
    rows = sm.datasets.macrodata.load_pandas().data
    X, options = rows[["realgdp", "unemp", "tbilrate"]], settings(kind, len(rows))
    table = xpfit.infer(X, rows["realinv"], cov_type=kind, **options)
    peer = statsmodels(sm.add_constant(X), rows["realinv"], kind, **options)
    np.testing.assert_allclose(table.cov, peer.cov_params(), rtol=1e-8)
    text = "intercept + 2*realgdp = 3, unemp - 1/2 = tbilrate"
    matrix = np.array([[1.0, 2, 0, 0], [0, 0, 1, -1]])
    for found in (table.test(text), table.test(text.split(",")), table.test(matrix, Q)):
        assert_same_test(found, peer.f_test((matrix, Q)))
        each = peer.t_test(matrix)
        np.testing.assert_allclose([found.estimate, found.stderr], [each.effect - Q, each.sd], 1e-8)


@pytest.mark.parametrize("kind", ["nonrobust", "HC1"])
def test_several_targets_on_each_library(lib, kind):
    X, y = lib.stored(*oracles.table(50, 3, targets=2, noise=4))
    table = xpfit.infer(lib(X), lib(y), cov_type=kind)
    peers = [statsmodels(sm.add_constant(X), one, kind) for one in y.T]
    lib.assert_close(table.cov, np.dstack([peer.cov_params() for peer in peers]))
    lib.assert_close(
        table.test(lib(R), Q).statistic, [peer.f_test((R, Q)).fvalue for peer in peers]
    )
    scores = table.fit.score(lib(X), lib(y), per_target=True)
    lib.assert_close(scores, [peer.rsquared for peer in peers])


def test_units_have_no_say():
    X, y = oracles.table(50, 3, noise=4)
    units = np.array([1, 1e150, 1e-150, 1])
    peer = statsmodels(sm.add_constant(X), y).f_test((R, Q))
    assert_same_test(xpfit.infer(X * units[1:], y).test(R * units, Q), peer)


def test_contrasts_of_levels_with_and_without_a_reference():
    y, numbers = GRUNFELD["invest"], GRUNFELD[["value"]]
    full = pd.concat([numbers, pd.get_dummies(GRUNFELD["firm"], dtype=float)], axis=1)
    peer = sm.OLS(y, full).fit(cov_type="HC1", use_t=True)
    matrix = np.array([(full.columns == "IBM") * 1.0 - (full.columns == "American Steel")])
    coded = xpfit.infer(GRUNFELD[["value", "firm"]], y, cov_type="HC1")
    assert_same_test(coded.test("firm[IBM] = firm[American Steel]"), peer.f_test(matrix))
    assert "Reference levels: firm[American Steel]" in str(coded)

    singular = xpfit.infer(full, y, cov_type="HC1")
    assert_same_test(singular.test("IBM = American Steel"), peer.f_test(matrix))
    assert np.isnan([singular.test("IBM").statistic, *singular.test("IBM").estimate]).all()
    assert np.isfinite(singular.cov).sum() == 1


def test_equations_that_repeat_count_once():
    table = xpfit.infer(*oracles.table(noise=9))
    found = table.test("x0 = x1 = x2, x2 = x0")
    assert (found.df[0], len(found.estimate)) == (2, 3)
    assert found.statistic == pytest.approx(table.test("x0 = x1, x1 = x2").statistic)
    assert table.test(table.names[1:]).statistic == pytest.approx(table.fvalue)


def test_names_that_look_like_arithmetic():
    X, y = oracles.table(noise=9)
    table = xpfit.infer(pd.DataFrame(X, columns=["a", "a*b", "1", "c = d, e"]), y)
    found = table.test("2*a*b - a + 1 = `1`, c = d, e").estimate
    np.testing.assert_allclose(found, [table.params @ [0, -1, 2, -1, 0] + 1, table.params[4]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x0 = x9"], "names of the parameters: intercept, x0"),
        (["x0 * x1"], "must be linear"),
        (["x0 > 0"], "must be linear"),
        (["print(x0)"], "must be linear"),
        ([""], "Cannot read"),
        (["x0 = 1, x0 = 2"], "contradicts itself"),
        (["x0 = x0"], "says nothing"),
        ([np.eye(3)], "each of the 5 names"),
        ([np.eye(5), [1, 2]], "q has 2 values"),
        ([np.eye(5), np.nan], "not finite"),
    ],
)
def test_a_bad_hypothesis(arguments, message):
    with pytest.raises(ValueError, match=message):
        xpfit.infer(*oracles.table()).test(*arguments)


def test_two_way_clusters():
    X, y, keys = GRUNFELD[["value", "capital"]], GRUNFELD["invest"], GRUNFELD[["firm", "year"]]
    codes = np.column_stack([pd.factorize(keys[name])[0] for name in keys])
    peer = statsmodels(sm.add_constant(X), y, "cluster", groups=codes)
    for groups in (keys, codes, [keys["firm"], keys["year"]]):
        table = xpfit.infer(X, y, cov_type="cluster", groups=groups)
        np.testing.assert_allclose([table.stderr, table.pvalues], [peer.bse, peer.pvalues], 1e-8)
    assert_same_test(table.test("value = capital"), peer.f_test("value = capital"))
    assert "11 and 20 clusters.\np-values use 10 degrees of freedom" in str(table)

    gapped = keys.assign(year=keys["year"].where(keys.index > 2))
    table = xpfit.infer(X, y, cov_type="cluster", groups=gapped, missing="drop")
    rest = xpfit.infer(X[3:], y[3:], cov_type="cluster", groups=keys[3:])
    np.testing.assert_allclose(table.stderr, rest.stderr)
    assert "of weight zero: 3" in str(table)
    with pytest.raises(ValueError, match="two at most"):
        xpfit.infer(X, y, cov_type="cluster", groups=GRUNFELD)


def test_a_negative_two_way_variance_is_no_error_bar():
    first, second = np.divmod(np.arange(16), 4)
    x, y = np.arange(16) % 3, (-1.0) ** (first + second)
    peer = statsmodels(sm.add_constant(x), y, "cluster", groups=np.c_[first, second])
    table = xpfit.infer(x, y, cov_type="cluster", groups=[first, second])
    assert peer.cov_params()[0, 0] < 0
    assert np.isnan(table.stderr[0])


def test_a_frame_and_a_whole_summary():
    X, y = oracles.table(200, 50, targets=6)
    table = xpfit.infer(X, pd.DataFrame(y, columns=list("abcdef")))
    frame = table.to_frame(level=0.9)
    peer = statsmodels(sm.add_constant(X), y[:, 4])
    expected = np.c_[peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)]
    np.testing.assert_allclose(frame.loc["e"], expected, 1e-8)
    assert list(frame) == ["estimate", "stderr", "t", "p", "low", "high"]
    assert list(frame.loc["e"].index) == table.names
    assert table.target_names == table.fit.target_names == list("abcdef")
    assert (table.summary().count("\nx40 "), str(table).count("\nx40 ")) == (6, 0)
    np.testing.assert_allclose(table.predict(X)[:, 4], peer.fittedvalues)


def test_the_summary_says_what_depends_on_what():
    X, y = oracles.table()
    rows = pd.DataFrame(X, columns=list("abcd")).eval("e = a + b\nf = 2 * c + 1\ng = 5.0\nh = 0.0")
    lines = str(xpfit.infer(rows, pd.Series(y, name="wage"))).splitlines()
    assert lines[0].startswith("Least squares of wage:")
    found = [line.rpartition(": ")[2] for line in lines if line.startswith("Not identified")]
    assert found == ["a, b, e", "intercept, c, f", "intercept, g", "h"]


def test_groups_of_several_keys():
    rows = GRUNFELD.assign(late=GRUNFELD["year"] > 1944)
    rows.loc[0, "firm"] = None
    labels, fits = xpfit.grouped(
        rows["value"], rows["invest"], rows[["firm", "late"]], missing="drop"
    )
    parts = dict(list(rows.groupby(["firm", "late"])))
    assert (labels.tolist(), labels.dtype.names) == (list(parts), ("firm", "late"))
    slopes = [np.polyfit(part["value"], part["invest"], 1)[0] for part in parts.values()]
    np.testing.assert_allclose(fits.coef[:, 0], slopes)
    with pytest.raises(ValueError, match=r"groups has a missing value .* at row 0"):
        xpfit.grouped(rows["value"], rows["invest"], rows[["firm", "late"]])


@pytest.mark.parametrize("kind", ["nonrobust", "HC1"])
@pytest.mark.parametrize("unit", [1e-20, 1e13, 1e20])
def test_a_chain_of_equations_in_far_units(kind, unit):
    X, y = oracles.table(80, 3, noise=20)
    table = xpfit.infer(X * [1, unit, 1], y, cov_type=kind)
    peer = statsmodels(sm.add_constant(X), y, kind)
    np.testing.assert_allclose(table.test("x0 = x1 = x2 = 0").statistic, peer.fvalue, rtol=1e-9)


def test_labels_of_a_hypothesis_are_matched_by_name():
    table = xpfit.infer(GRUNFELD[["value", "capital"]], GRUNFELD["invest"])
    peer = sm.OLS(GRUNFELD["invest"], sm.add_constant(GRUNFELD[["value", "capital"]])).fit()
    factors = {"capital": -1, "value": 3, "intercept": 0}
    for R in (factors, pd.Series(factors), pd.DataFrame([factors])[["capital", "value"]]):
        assert_same_test(table.test(R), peer.f_test("3*value = capital"))
    assert_same_test(table.test(GRUNFELD.columns[1:3]), peer.f_test("value, capital"))
    with pytest.raises(ValueError, match=r"labels \['const'\]"):
        table.test({"const": 1})
    with pytest.raises(TypeError, match=r"test\(R, q\)"):
        table.test((np.eye(3), np.zeros(3)))


def test_a_float32_test_has_the_digits_of_the_solution():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2)).astype(np.float32)
    y = (X @ [1e3, 1e3] + 1e-2 * rng.normal(size=500)).astype(np.float32)
    peer = sm.OLS(y.astype(float), sm.add_constant(X.astype(float))).fit().f_test("x1 = x2")
    np.testing.assert_allclose(xpfit.infer(X, y).test("x0 = x1").statistic, peer.fvalue, 1e-5)


@pytest.mark.parametrize("other", ["y", "sample_weight", "year"])
def test_labels_in_another_order_than_their_neighbours(other):
    X = GRUNFELD[["value"]].to_numpy()
    given = {
        "y": GRUNFELD["invest"],
        "sample_weight": GRUNFELD["capital"],
        "year": GRUNFELD["year"],
    }
    given = {name: one if name == other else one.to_numpy() for name, one in given.items()}
    keys = {"firm": GRUNFELD["firm"][::-1], "year": given.pop("year")}
    for call in (
        lambda: xpfit.infer(X, cov_type="cluster", groups=keys, **given),
        lambda: xpfit.grouped(X, groups=keys, **given),
        lambda: xpfit.fit(X, absorb=keys, **given),
    ):
        with pytest.raises(ValueError, match=r"indexes of .* disagree"):
            call()


def test_keys_as_a_tuple_for_each_row():
    X, y, keys = GRUNFELD[["value"]], GRUNFELD["invest"], GRUNFELD[["firm", "year"]]
    tuples = list(keys.itertuples(index=False))
    tables = [xpfit.infer(X, y, cov_type="cluster", groups=one) for one in (keys, tuples)]
    np.testing.assert_array_equal(tables[0].cov, tables[1].cov)
    with pytest.raises(ValueError, match=r"groups\['year'\] has a missing value .* row 0"):
        xpfit.infer(X, y, cov_type="cluster", groups=keys.assign(year=keys["year"].shift()))


def test_the_summary_says_why_there_is_no_f():
    X, y = oracles.table(30, 4)
    assert "There is no F" in str(xpfit.infer(X, y, cov_type="cluster", groups=np.arange(30) % 3))
    assert "There is no F" not in str(xpfit.infer(X, y))


def test_a_factor_by_its_name():
    table = xpfit.infer(GRUNFELD[["value", "firm"]], GRUNFELD["invest"])
    short, long = [
        sm.OLS.from_formula(f"invest ~ value{more}", GRUNFELD).fit() for more in ("", " + firm")
    ]
    f, p, _ = long.compare_f_test(short)
    assert repr(table.test("firm")) == f"WaldTest: F(10, 208) = {f:.4g}, p = {p:.4g}"
    few = xpfit.infer(
        GRUNFELD[["value", "firm"]],
        GRUNFELD["invest"],
        cov_type="cluster",
        groups=GRUNFELD["year"] % 3,
    )
    assert "more equations than clusters" in repr(few.test("firm"))
