"""The same data in another container, or with other types, gives the same fit."""

import datetime
import decimal

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray

import xpfit
from tests import oracles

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
        [decimal.Decimal(text) for text in ("1.50", "2.00")],
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_a_level_is_the_same_in_every_library(levels):
    frames, effects = list(containers(levels[::-1] * 2)), np.arange(len(levels))[::-1] ** 2.0
    fits = [xpfit.fit(frame, np.tile(effects, 2)) for frame in frames[:3]]
    for fit in fits:
        assert fit.feature_names == fits[0].feature_names
        np.testing.assert_allclose(fit.coef, effects[-2::-1])
        for frame in frames:
            np.testing.assert_allclose(fit.predict(frame), np.tile(effects, 2), atol=1e-12)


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
