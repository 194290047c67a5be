"""The same data in another container, or with other types, gives the same fit."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import xpfit
from tests import oracles

da, pl, xarray = map(pytest.importorskip, ("dask.array", "polars", "xarray"))

X, y = oracles.table(30, 2)
COEF, INTERCEPT = oracles.exact(X, y)
NAMED = {
    "record batch": lambda columns: pa.record_batch(columns),
    "xarray": lambda columns: xarray.DataArray(
        np.column_stack(list(columns.values())), {"name": list(columns)}, ("row", "name")
    ),
}


@pytest.mark.parametrize("make", NAMED.values(), ids=NAMED)
def test_names_are_kept(make):
    fit = xpfit.fit(make({"a": X[:, 0], "b": X[:, 1]}), pa.array(y))
    assert fit.feature_names == ["a", "b"]
    np.testing.assert_allclose(
        fit.predict(make({"b": X[:, 1], "a": X[:, 0]})), X @ COEF + INTERCEPT
    )


@pytest.mark.parametrize(
    "hold", [np.asarray, lambda array: da.from_array(array, 7)], ids=["memory", "dask"]
)
def test_a_plain_xarray(hold):
    inputs, target = xarray.DataArray(hold(X)), xarray.DataArray(hold(y))
    np.testing.assert_allclose(xpfit.fit(inputs, target).predict(inputs), X @ COEF + INTERCEPT)


@pytest.mark.parametrize("hold", [pd.Series, np.array, list])
def test_pd_na_among_objects_is_missing(hold):
    values = hold(np.array([pd.NA, *X[1:, 0]], object))
    with pytest.raises(ValueError, match=r"missing value .* row 0"):
        xpfit.fit(values, y)
    np.testing.assert_allclose(
        xpfit.fit(values, y, missing="drop").coef, oracles.exact(X[1:, :1], y[1:])[0]
    )


def test_wide_integers_and_mixed_labels_as_groups():
    wide = pl.Series(np.arange(30) % 2, dtype=pl.Int128)
    expected = oracles.exact(X[1::2], y[1::2])[0]
    for groups in (wide, [1, "b", "1", "b", 1.0, "b"] * 5):
        np.testing.assert_allclose(xpfit.grouped(X, y, groups)[1].coef[1], expected)
    np.testing.assert_allclose(xpfit.fit(wide, y).coef, [y[1::2].mean() - y[::2].mean()])


def containers(values):
    """One column in each library, as it is and as a categorical."""
    yield pd.DataFrame({"kind": pd.Categorical(values)})
    yield pa.table({"kind": pa.array(values).dictionary_encode()})
    yield pa.table({"kind": pa.array(values).dictionary_encode()}).to_pandas(
        types_mapper=pd.ArrowDtype
    )
    yield from (make({"kind": values}) for make in (pd.DataFrame, pl.DataFrame, pa.table))


@pytest.mark.parametrize(
    "levels",
    [
        [2, 10, 33],
        [0.5, 2.0, 10.25],
        [False, True],
        [datetime.date(2020, 1, day) for day in (1, 2, 10)],
        [datetime.datetime(2020, 1, 1, hour) for hour in (0, 5, 12)],
        [datetime.timedelta(hours=hours) for hours in (24, 50, 72)],
        [decimal.Decimal(text) for text in ("1.50", "2.00")],
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_a_level_is_the_same_in_every_library(levels):
    frames, effects = list(containers(levels[::-1] * 2)), np.arange(len(levels))[::-1] ** 2.0
    fits = [xpfit.fit(frame, np.tile(effects, 2)) for frame in frames[:3]]
    for fit in fits:
        np.testing.assert_allclose(fit.coef, effects[-2::-1])
        for frame in frames:
            np.testing.assert_allclose(fit.predict(frame), np.tile(effects, 2), atol=1e-12)
    together = xpfit.fit([(frame, np.tile(effects, 2)) for frame in frames[:3]])
    np.testing.assert_allclose(together.coef, effects[-2::-1])


@pytest.mark.parametrize(
    "levels",
    [
        np.array([0.1, 2, 7.25], "f"),
        [decimal.Decimal(text) for text in ("0.10", "2.00", "7.25")],
        ["0.1", "2.0", "7.25"],
    ],
    ids=["float32", "decimal", "text"],
)
def test_a_number_is_the_same_level_in_every_type(levels):
    fit = xpfit.fit(pd.DataFrame({"dose": pd.Categorical([0.1, 2, 7.25])}), [1, 2, 4])
    for frame in (pd.DataFrame({"dose": levels}), pl.DataFrame({"dose": levels})):
        np.testing.assert_allclose(fit.predict(frame), [1, 2, 4])


def test_text_that_only_looks_like_the_same_number():
    first, second = [
        pd.DataFrame({"version": pd.Categorical([one, "3"])}) for one in ("1.1", "1.10")
    ]
    with pytest.raises(ValueError, match="has not seen"):
        xpfit.fit(first, [1, 2]).predict(second)
    with pytest.raises(ValueError, match="one categorical type"):
        xpfit.fit([(first, [1, 2]), (second, [5, 2])])
    both = pd.CategoricalDtype(["1.1", "1.10", "3"])
    fit = xpfit.fit([(first.astype(both), [1, 2]), (second.astype(both), [5, 2])])
    np.testing.assert_allclose(fit.coef, [4, 1])


def test_saved_levels_of_any_type_meet_new_ones():
    days = pd.Categorical(pd.to_datetime(["2020-01-01", "2020-01-02"]))
    doses = pd.Categorical([decimal.Decimal("2.00"), decimal.Decimal("1.50")])
    saved = xpfit.load(Path(__file__).parent / "saved" / "moments-v1-typed-levels.npz")
    fit = xpfit.fit(saved + xpfit.moments(pd.DataFrame({"day": days, "dose": doses}), [10.0, 1]))
    assert fit.feature_names == ["day[2020-01-02]", "dose[2.00]"]
    np.testing.assert_allclose(fit.coef, [1, 10])


def test_an_ordered_dictionary_and_labels_of_mixed_types():
    sizes = pd.DataFrame({"size": pd.Categorical(list("MSLLSM"), list("SML"), ordered=True)})
    assert xpfit.fit(pa.record_batch(sizes), y[:6]).feature_names == ["size[M]", "size[L]"]
    plots = pd.DataFrame({"plot": pd.Series([7, "7", "B", 8.0, 8, None], dtype=object)})
    fit = xpfit.fit(plots, [1, 1, 5, 3, 3, 99], missing="drop")
    assert dict(zip(fit.feature_names, fit.coef.round(9), strict=True)) == {
        "plot[8]": 2,
        "plot[B]": 4,
    }
    with pytest.raises(ValueError, match=r"level 'b' .* nearest that it has is 'B'"):
        fit.predict(pd.DataFrame({"plot": ["b"]}))


@pytest.mark.parametrize(
    "values",
    [["1.5", "2.5", "n/k"], ["1", "2", "?"], ["1,5", "2,5"], ["$3", "$4"], [1.5, 2.5, "?"]],
    ids=str,
)
def test_a_few_numbers_that_were_read_as_text(values):
    frame = pd.DataFrame({"dose": values * 2})
    with pytest.raises(ValueError, match="'dose' of X is text, but looks like numbers"):
        xpfit.fit(frame, y[: len(frame)])
    assert xpfit.fit(frame.astype(str).astype("category"), y[: len(frame)]).rank == len(values) - 1


@pytest.mark.parametrize("solver", ["normal", "sgd"])
def test_a_column_that_is_text_in_only_some_chunks(solver):
    parts = [(pd.DataFrame({"grade": grades}), y[:2]) for grades in (["1", "X"], [1, 2])]
    with pytest.raises(ValueError, match="chunk 1: Column 'grade' holds numbers in some"):
        xpfit.fit(parts, solver=solver)


def test_an_integer_that_is_a_name():
    frame = pd.DataFrame(np.abs(X), columns=[1, 2019])
    for call in (lambda: xpfit.Sqrt(1)(frame), lambda: xpfit.plot.data(frame, y, column=1)):
        with pytest.raises(ValueError, match=r"both a name and a position. Pass '1'"):
            call()
    np.testing.assert_allclose(xpfit.Sqrt("1", 2019, 0)(frame) ** 2, np.abs(X)[:, [0, 1, 0]])
    with pytest.raises(TypeError, match="matched by position"):
        xpfit.fit(frame, y, l2=pd.Series({2019: 1.0, 1: 0.0}))


@pytest.mark.parametrize("columns", [["a", "b"], [0, 1]], ids=str)
def test_a_row_as_a_series(columns):
    frame = pd.DataFrame(X, columns=columns)
    fit = xpfit.fit(frame, y)
    np.testing.assert_allclose(fit.predict(frame.iloc[3, ::-1]), X[3:4] @ COEF + INTERCEPT)
    with pytest.raises(ValueError, match="pass a row as a frame"):
        fit.predict(frame[columns[0]])


def test_a_row_with_text_as_a_series():
    frame = pd.DataFrame({"town": list("abab"), "area": [1, 2, 4, 7], "price": [2.0, 5, 8, 15]})
    np.testing.assert_allclose(
        xpfit.fit(frame[["town", "area"]], frame["price"]).predict(frame.iloc[3]), [15]
    )


def test_xarray_as_a_frame_and_out_of_line():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    targets = pd.Series(y).to_xarray()
    np.testing.assert_allclose(xpfit.fit(frame.to_xarray(), targets).coef, COEF)
    with pytest.raises(ValueError, match="indexes of X and y disagree"):
        xpfit.fit(frame.to_xarray(), targets[::-1])


def test_labels_that_no_integer_type_holds():
    labels, _ = xpfit.grouped(X, y, [2**63, 2**63 + 1, 5] * 10)
    assert labels.tolist() == [5, 2**63, 2**63 + 1]


def test_timestamps_as_targets(lib):
    x, stamps = np.arange(20.0), 1_700_000_000_000_000_000 + 1000 * np.arange(20)
    for call in (xpfit.fit, lambda X, y: xpfit.rolling(X, y, np.uint32(5))[-1]):
        if lib.double or lib.name in ("numpy", "torch"):
            lib.assert_close(call(lib(x), stamps).coef, [1000.0])
        else:  # without 64-bit types
            with pytest.raises(ValueError, match="Subtract a base value"):
                call(lib(x), stamps)
