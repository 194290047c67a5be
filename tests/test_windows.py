"""Rolling and grouped fits, against exact fits of one window or group at a time."""

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import host
from xpfit._backend import HOST
from xpfit._windows.spans import Spans


def each_window(X, y, window, first, weights=None, **options):
    weights, fits = np.ones(len(X)) if weights is None else weights, []
    for end in range(first, len(X) + 1):
        rows = slice(0 if window is None else max(0, end - window), end)
        fits.append(reference.fit(X[rows], y[rows], sample_weight=weights[rows], **options))
    return fits


def assert_equals(lib, rolled, fits, **slack):
    lead = rolled.coef.shape[0] - len(fits)
    assert np.isnan(host(rolled.coef)[:lead]).all()
    assert host(rolled.converged).tolist() == [False] * lead + [True] * len(fits)
    lib.assert_close(rolled.coef[lead:, ...], [fit.coef for fit in fits], **slack)
    lib.assert_close(rolled.intercept[lead:, ...], [fit.intercept for fit in fits], **slack)
    assert host(rolled.rank)[lead:].tolist() == [fit.rank for fit in fits]


@pytest.mark.parametrize("window", [12, None])
def test_rolling(lib, window):
    X, y = lib.stored(*oracles.table(50, 3, targets=2))
    weights = np.arange(1.0, 51) % 4
    rolled = xpfit.rolling(lib(X), lib(y), window, sample_weight=weights, l2=0.01)
    assert_equals(
        lib,
        rolled,
        each_window(X, y, window, window or 5, weights, l2=0.01),
        double=1e-10,
        single=1e-4,
    )


@pytest.mark.parametrize("window", [1, 2, 7, 45, None])
@pytest.mark.parametrize("kind", ["plain", "origin", "singular", "sparse dummy", "huge"])
@pytest.mark.parametrize("lib", ["numpy-float64"], indirect=True)
def test_hard_windows_over_several_spans(lib, window, kind, monkeypatch):
    monkeypatch.setattr(HOST.sizes, "block_bytes", 2000)
    X, y = oracles.table(45, 3)
    X[:, 2] = {"singular": X[:, 0], "sparse dummy": np.arange(45) % 20 == 3}.get(kind, X[:, 2])
    X, options = X * (1e200 if kind == "huge" else 1), {"fit_intercept": kind != "origin"}
    rolled = xpfit.rolling(X, y, window, min_rows=1, **options)
    assert_equals(lib, rolled, each_window(X, y, window, 1, **options), double=1e-9)


@pytest.mark.parametrize("lib", ["torch-float64", "jax-float64", "strict-float32"], indirect=True)
def test_singular_windows_on_other_backends(lib):
    X, y = lib.stored(*oracles.table(12, 2))
    X = X[:, [0, 1, 0]]
    assert_equals(
        lib, xpfit.rolling(lib(X), lib(y), 6), each_window(X, y, 6, 6), double=1e-10, single=1e-4
    )


def test_an_outlier_leaves_no_trace_and_a_trend_costs_nothing(lib):
    X, y = oracles.table(90, 2)
    X[:, 0] += lib.pick(1e9, 1e4) + 10 * np.arange(90)
    X, y = lib.stored(X, y)
    X[20, 1], y[20] = lib.pick(1e200, 1e6), 1e9
    rolled = xpfit.rolling(lib(X), lib(y), 20)
    expected = [oracles.exact(X[end - 20 : end], y[end - 20 : end])[0] for end in range(41, 91)]
    lib.assert_close(rolled.coef[40:, :], expected, 1e-12, 1e-4)


def test_a_window_of_absent_rows_is_nan():
    X, y = oracles.table(30, 1)
    y[10:20] = np.nan
    rolled = xpfit.rolling(X, y, 5, missing="drop")
    assert np.flatnonzero(~rolled.converged).tolist() == [0, 1, 2, 3, *range(13, 21)]
    np.testing.assert_allclose(rolled[22].predict(X), reference.fit(X[20:23], y[20:23]).predict(X))
    with pytest.raises(ValueError, match="row 10"):
        xpfit.rolling(X, y, 5)
    assert np.isnan(xpfit.rolling(X, X, 31).coef).all()


@pytest.mark.parametrize("window", [8, None])
def test_min_rows_counts_usable_rows(lib, window):
    X, y = lib.stored(*oracles.table(30, 1))
    weights = 1.0 * (np.arange(30) >= 9) * (np.arange(30) % 4 > 0)
    usable = [weights[max(0, end - (window or end)) : end].sum() for end in range(1, 31)]
    rolled = xpfit.rolling(lib(X), lib(y), window, min_rows=5, sample_weight=weights)
    assert host(rolled.nobs).tolist() == usable
    assert np.isfinite(host(rolled.coef))[:, 0].tolist() == [count >= 5 for count in usable]


def test_nobs_counts_the_rows_behind_each_fit(tmp_path):
    X, y = oracles.table(12, 1)
    y[3] = np.nan
    weights, options = np.arange(12.0), {"missing": "drop"}
    for fit, expected in [
        (xpfit.fit(X, y, sample_weight=weights, **options), 10),
        (xpfit.fit(X, y, solver="sgd", **options), 11),
        (xpfit.fit(iter([(X, y, weights), (X, y)]), **options), 21),
        (xpfit.fit(X[None], np.stack([y, weights]), **options), [11, 12]),
        (xpfit.path(X, y, l1_grid=[1, 2], **options).fits, [11, 11]),
        (xpfit.cross_validate(X, y, l2_grid=[1], **options).best, 11),
        (xpfit.infer(X, y, **options).fit, 11),
        (xpfit.grouped(X, y, [0] + [1] * 11, **options)[1], [1, 10]),
    ]:
        fit.save(tmp_path / "fit")
        assert fit.nobs.tolist() == xpfit.load(tmp_path / "fit").nobs.tolist() == expected


@pytest.mark.parametrize("options", [{}, {"l2": 0.2, "l1": 0.1}], ids=["plain", "penalised"])
def test_grouped(lib, options):
    X, y = lib.stored(*oracles.table(90, 3))
    groups = np.random.default_rng(0).permutation(
        np.repeat(["d", "a", "c", "b"], [41, 2, 7, 40] if lib.name != "jax" else [22, 23, 22, 23])
    )
    weights = 1 + np.arange(90.0) % 3
    labels, fits = xpfit.grouped(lib(X), lib(y), groups, sample_weight=weights, **options)
    expected = [
        reference.fit(X[rows], y[rows], sample_weight=weights[rows], **options)
        for rows in groups == labels[:, None]
    ]
    assert labels.tolist() == ["a", "b", "c", "d"]
    assert_equals(lib, fits, expected)


def test_groups_of_a_frame_with_gaps():
    X, y = oracles.table(60, 2, targets=2)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(group=[None, 7, *np.arange(58) % 2])
    frame.loc[1, "a"] = np.nan
    labels, fits = xpfit.grouped(
        frame[["a", "b"]],
        y,
        frame["group"],
        missing="drop",
        l2=[[0, 1]],
        features=xpfit.Sinusoid(1, "a"),
    )
    assert (labels.tolist(), fits.feature_names) == ([0, 1], ["a", "b", "sin(a)"])
    np.testing.assert_allclose(
        fits[1].predict(frame[2:]),
        reference.fit(X[3::2], y[3::2], l2=[[0, 1]], features=xpfit.Sinusoid(1, 0)).predict(X[2:]),
    )


def test_nearly_equal_columns_far_from_zero():
    X, y = oracles.table(120, 3)
    X = X[:, :1] + 3e-6 * X + [0, 1e9, 0]
    fits = xpfit.rolling(X, y, 50)
    for end in (60, 90, 120):
        expected = oracles.exact(X[end - 50 : end], y[end - 50 : end])[0]
        np.testing.assert_allclose(fits.coef[end - 1], expected, rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.3, "min_rows": 40},
        {"fit_intercept": False},
        {"sample_weight": np.arange(400) % 5},
    ],
    ids=["plain", "ridge", "origin", "weights"],
)
@pytest.mark.parametrize("lib64", ["numpy-float64", "torch-float64"], indirect=True)
def test_many_features_beside_an_outlier(lib64, options):
    X, y = oracles.table(400, 24, targets=2)
    X[200, 3], y[215] = 1e9, 1e12
    fits = xpfit.rolling(lib64(X), lib64(y), 90, **options)
    options = {name: value for name, value in options.items() if name != "min_rows"}
    for end in (90, 91, 107, 200, 201, 290, 306, 400):
        rows = slice(end - 90, end)
        own = {name: value[rows] if np.ndim(value) else value for name, value in options.items()}
        expected = reference.fit(X[rows], y[rows], **own)
        lib64.assert_close(fits.coef[end - 1, ...], expected.coef)
        lib64.assert_close(fits.intercept[end - 1, ...], expected.intercept, 1e-10)


@pytest.mark.parametrize("options", [{"l2": 0.3}, {"sample_weight": np.arange(400) % 5}])
def test_many_features_need_no_factorisation_of_each_window(lib, monkeypatch, options):
    X, y = lib.stored(*oracles.table(400, 24, targets=2))
    monkeypatch.delattr(Spans, "summaries")
    fits = xpfit.rolling(lib(X), lib(y), 90, **options)
    for end in (90, 91, 106, 107, 108, 400):
        rows = slice(end - 90, end)
        own = {name: value[rows] if np.ndim(value) else value for name, value in options.items()}
        expected = reference.fit(X[rows], y[rows], **own)
        lib.assert_close(fits.coef[end - 1, ...], expected.coef, 1e-12, 1e-5)
        lib.assert_close(
            fits[end - 1].predict(lib(X[:3])), X[:3] @ expected.coef + expected.intercept
        )


def decayed(X, y, end, halflife, window=None, weights=None, l2=0.0):
    """Exactly, from the rows that weigh more than 2⁻¹⁵⁰ of the last."""
    start = max(0, end + 1 - (window or int(150 * halflife)))
    own = 0.5 ** (np.arange(end - start, -1, -1) / halflife)
    own = own if weights is None else own * weights[start : end + 1]
    return oracles.exact(X[start : end + 1], y[start : end + 1], own, l2)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("halflife", [2.5, 30])
def test_halflife(lib, halflife, window):
    X, y = lib.stored(*oracles.table(1500, 3, targets=2))
    weights = np.arange(1.0, 1501) % 4
    fits = xpfit.rolling(lib(X), lib(y), window, halflife=halflife, sample_weight=weights, l2=0.01)
    for end in range(45, 1500, 290):
        coef, intercept = decayed(X, y[:, 1], end, halflife, window, weights, 0.01)
        lib.assert_close(fits.coef[end, :, 1], coef, double=1e-10, single=1e-4)
        lib.assert_close(fits.intercept[end, 1], intercept, double=1e-10, single=1e-4)


@pytest.mark.parametrize("kind", ["drift", "outlier", "correlated", "many"])
@pytest.mark.parametrize("is_growing", [False, True])
def test_halflife_on_hard_rows(kind, is_growing, monkeypatch):
    if is_growing:
        monkeypatch.setattr(HOST.sizes, "block_bytes", 2000)
    rng, n_rows = (
        np.random.default_rng(0),
        1_000_000 if kind == "drift" and not is_growing else 6000,
    )
    X = rng.normal(size=(n_rows, 30 if kind == "many" else 2))
    X[:, 0] += {"drift": 1e9 + np.arange(n_rows), "correlated": 1e4 * X[:, 1]}.get(kind, 0)
    y = X[:, 1] + rng.normal(size=n_rows)
    X[0] += 1e12 * (kind == "outlier")
    halflife, window = (40, 150) if kind == "many" else (4.3, None)
    fits = xpfit.rolling(X, y, window, halflife=halflife)
    for end in (1200, 3301, n_rows - 1):
        rows = slice(end + 1 - (window or 600), end + 1)
        weights = 0.5 ** (np.arange(rows.stop - rows.start)[::-1] / halflife)
        if kind == "many":
            expected = oracles.shortest(X[rows], y[rows], weights)[0]
        else:
            expected = oracles.exact(X[rows], y[rows], weights)[0]
        np.testing.assert_allclose(fits.coef[end], expected, atol=1e-10 * np.abs(expected).max())


@pytest.mark.parametrize("block_bytes", [2**22, 2000], ids=["moving", "growing"])
@pytest.mark.parametrize("last", [0, 1])
def test_a_column_that_stops_varying_is_forgotten(block_bytes, last, monkeypatch):
    monkeypatch.setattr(HOST.sizes, "block_bytes", block_bytes)
    x, noise = np.random.default_rng(1).normal(size=(2, 3000))
    X = np.c_[x, (np.arange(3000) >= 50) == last]
    y = X @ [1, 2] + noise
    fits = xpfit.rolling(X, y, halflife=10)
    np.testing.assert_allclose(fits.coef[300], decayed(X, y, 300, 10)[0], rtol=1e-9)
    np.testing.assert_allclose(fits.coef[-1, 0], decayed(X[:, :1], y, 2999, 10, 600)[0], rtol=1e-11)
    assert np.abs(fits.coef[300:, 1]).max() < 4
    assert (fits.rank[800:] == 1).all()
    assert not fits.coef[800:, 1].any()


@pytest.mark.parametrize("block_bytes", [2**22, 1000], ids=["moving", "growing"])
def test_a_long_gap_leaves_the_fit_as_it_was(block_bytes, monkeypatch):
    monkeypatch.setattr(HOST.sizes, "block_bytes", block_bytes)
    X, y = oracles.table(9000, 2)
    y[50:8900] = np.nan
    fits = xpfit.rolling(X, y, halflife=2, missing="drop")
    np.testing.assert_allclose(fits.coef[[49, 8899]], [decayed(X, y, 49, 2)[0]] * 2, rtol=1e-10)
    np.testing.assert_allclose(fits.coef[-1], decayed(X, y, 8999, 2, 100)[0], rtol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"halflife": 0}, "positive"),
        ({"halflife": "3D"}, "number"),
        ({"halflife": 0.05}, "too few for 5"),
    ],
)
def test_a_bad_halflife(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xpfit.rolling(*oracles.table(), **options)


def test_each_row_by_its_own_window(lib):
    X, y = lib.stored(*oracles.table(40, 2, targets=2))
    fits = xpfit.rolling(lib(X), lib(y), 10)
    ahead = fits[:-1].predict_each(lib(X[1:]))
    expected = [
        one.predict(row) for one, row in zip(each_window(X, y, 10, 10), X[10:], strict=False)
    ]
    lib.assert_close(ahead[9:, ...], expected, single=1e-4)
    assert np.isnan(host(ahead)[:9]).all()


def test_each_row_by_its_own_group():
    X, y = oracles.table(200_000, 2)
    X, keys = X + 1e9, pd.DataFrame({"day": np.arange(200_000) // 20, "side": ["l", "r"] * 100_000})
    labels, fits = xpfit.grouped(X, y, keys)
    found = fits.predict_each(X, keys[["side", "day"]], labels)
    rows = slice(-19, None, 2)
    expected = reference.fit(X[rows] - 1e9, y[rows]).predict(X[rows] - 1e9)
    np.testing.assert_allclose(found[rows], expected, rtol=1e-10)
    lacking = {"day": [0, 0], "side": ["l", None]}
    assert np.isnan(fits.predict_each(X[:2], lacking, labels, "nan")).tolist() == [False, True]
    for arguments, message in [
        ((X[:2], lacking, labels), "missing value"),
        ((X[:2], {"day": [0, 7], "side": ["l", "m"]}, labels), "'7', 'm' at row 1"),
        ((X[:2], [0, 1], labels), "1 keys"),
        ((X[:2], lacking), "go together"),
        ((X[:2],), "2 rows for 20,000 fits"),
        ((X[:1] * np.nan, keys[:1], labels), "X has a missing value"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fits.predict_each(*arguments)
