"""Data frames and series of pandas, polars and pyarrow, through narwhals."""

from __future__ import annotations

import difflib
import sys
from collections import Counter
from typing import Any

import numpy as np

from xpfit._inputs.columns import NO_LEVEL, UNSEEN, Columns, Field, Schema, Solid, recode
from xpfit._inputs.series import read_levels, read_values
from xpfit._types import HostArray

_UNNAMED = "x0"
#: How pandas names its row labels in Arrow and Parquet.
_STORED_INDEX = "__index_level_"


def is_frame(value: Any) -> bool:
    """Whether it is a frame or a series."""
    if (
        isinstance(value, (np.ndarray, list, tuple))
        or not {"pandas", "polars", "pyarrow"} & sys.modules.keys()
    ):
        return False
    from narwhals import dependencies  # noqa: PLC0415 (slow to import)

    if dependencies.is_polars_lazyframe(value):
        raise TypeError("This frame is lazy. Call .collect() first, or pass an iterable of chunks.")
    value = as_frame(value)
    return dependencies.is_into_dataframe(value) or dependencies.is_into_series(value)


def as_frame(value: Any) -> Any:
    """Other containers with named columns or with nulls, as those that narwhals knows."""
    arrow, xarray = sys.modules.get("pyarrow"), sys.modules.get("xarray")
    if arrow and isinstance(value, arrow.RecordBatch):
        return arrow.Table.from_batches([value])
    if arrow and isinstance(value, arrow.Array):
        return arrow.chunked_array([value])
    if xarray and isinstance(value, xarray.Dataset):
        return value.to_dataframe()[list(value.data_vars)]
    if xarray and isinstance(value, xarray.DataArray) and value.ndim == 2 and value.chunks is None:
        return value.to_pandas() if value.dims[1] in value.indexes else value
    return value


def read_frame(value: Any, name: str, schema: Schema | None = None) -> Columns:
    """Its columns, or those of `schema` by name."""
    value = _row_as_frame(as_frame(value), schema)
    if (solid := _solid(value, schema)) is not None:
        return solid
    available, rows = columns_by_name(value, name)
    if (
        schema
        and len(schema) == 1
        and not hasattr(value, "columns")
        and _UNNAMED in (schema[0].name, *available)
    ):
        available = {schema[0].name: next(iter(available.values()))}
    if lacking := [field.name for field in schema or () if field.name not in available]:
        advice = (
            "" if hasattr(value, "columns") else " A series is one column: pass a row as a frame."
        )
        raise ValueError(f"{name} lacks the columns {lacking}. It has {list(available)}.{advice}")
    if not available:
        raise ValueError(f"{name} has no columns.")
    wanted = {field.name: field for field in schema} if schema else dict.fromkeys(available)
    read = [read_column(available[label], label, name, field) for label, field in wanted.items()]
    return Columns(tuple(field for field, _ in read), [array for _, array in read], rows)


def _row_as_frame(value: Any, schema: Schema | None) -> Any:
    """A pandas series whose labels are the names of the fitted columns is one row."""
    if not schema or not type(value).__module__.startswith("pandas") or value.ndim != 1:
        return value
    # Labels that are integers may as well number the rows of a column.
    if value.index.dtype.kind in "iu" and not len(value) == len(schema) > 1:
        return value
    if not {field.name for field in schema} <= set(map(str, value.index)):
        return value
    return value.to_frame().T.infer_objects()


def read_numbers(value: Any, name: str) -> HostArray:
    """A numeric frame as a matrix, or a series as a vector."""
    value = as_frame(value)
    if (solid := _solid(value, None)) is not None:
        return solid.to_array()
    available, _ = columns_by_name(value, name)
    arrays = [read_values(series, _where(label, name)) for label, series in available.items()]
    for label, array in zip(available, arrays, strict=True):
        if array is None:
            raise TypeError(f"{name} must hold numbers, but {label!r} holds text or categories.")
    arrays = [array[:] for array in arrays]  # which makes a sparse one dense
    return np.column_stack(arrays) if hasattr(value, "columns") else arrays[0]


def column_names(value: Any) -> tuple[str, ...]:
    """Those of a frame, or none."""
    if (
        type(value) is np.ndarray
        or not hasattr(value := as_frame(value), "columns")
        or not is_frame(value)
    ):
        return ()
    names = map(str, value.column_names if hasattr(value, "num_columns") else value.columns)
    return tuple(name for name in names if not name.startswith(_STORED_INDEX))


def check_indexes(**arguments: Any) -> None:
    """Rows are matched by position, so labelled arguments must agree on what each position is."""
    if "pandas" not in sys.modules:
        return
    indexed = [
        (name, index)
        for name, one in arguments.items()
        if one is not None and type(one) is not np.ndarray and (index := row_index(one)) is not None
    ]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"The indexes of {indexed[0][0]} and {name} disagree. Align them with .loc, "
                "or pass .to_numpy() to match the rows by position."
            )


def row_index(value: Any) -> Any:
    """The labels of its rows, or None."""
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if (
        xarray
        and isinstance(value, (xarray.DataArray, xarray.Dataset))
        and 0 < len(value.dims) <= 2
    ):
        return value.indexes.get(next(iter(value.dims)))
    is_labelled = pandas and isinstance(value, (pandas.DataFrame, pandas.Series, Columns))
    return value.index if is_labelled else None


def _solid(value: Any, schema: Schema | None) -> Solid | None:
    """A pandas frame that is one array of floats needs no look at each of its columns."""
    if not type(value).__module__.startswith("pandas") or value.ndim != 2 or 0 in value.shape:
        return None
    first = value.iloc[:1].to_numpy()
    names = list(map(str, value.columns.tolist()))
    if first.dtype.kind != "f" or not np.may_share_memory(first, value.iloc[:, 0].to_numpy()):
        return None
    if schema is not None:
        if schema == tuple((name, None, None) for name in names):
            return Solid(schema, value.to_numpy())
        return None
    plain = len(set(names)) == len(names) and not names[-1].startswith(_STORED_INDEX)
    return Solid(tuple(map(Field, names)), value.to_numpy()) if plain else None


def columns_by_name(value: Any, name: str) -> tuple[dict[str, Any], int]:
    import narwhals  # noqa: PLC0415

    if narwhals.dependencies.is_pandas_dataframe(value):  # much faster than wrapping each column
        columns = [(str(label), series) for label, series in value.items()]
    else:
        wrapped = narwhals.from_native(value, eager_only=True, allow_series=True)
        every = wrapped.iter_columns() if isinstance(wrapped, narwhals.DataFrame) else [wrapped]
        columns = [
            (_UNNAMED if series.name in (None, "") else str(series.name), series)
            for series in every
        ]
    if repeated := [
        label for label, count in Counter(label for label, _ in columns).items() if count > 1
    ]:
        raise ValueError(f"{name} has more than one column named {repeated[0]!r}. Rename them.")
    return {label: one for label, one in columns if not label.startswith(_STORED_INDEX)}, len(value)


def _where(label: str, name: str) -> str:
    return f"Column {label!r} of {name}"


def read_column(series: Any, label: str, name: str, known: Field | None) -> tuple[Field, HostArray]:
    where = _where(label, name)
    if known is not None and known.levels is not None:
        return known, _codes_among(
            known.levels, *read_levels(series, label, where, known.levels), where
        )
    if (values := read_values(series, where)) is not None:
        return Field(label), values
    if known is not None:
        raise TypeError(f"{where} holds text or categories, but was fitted as numbers.")
    return read_levels(series, label, where)


def _codes_among(fitted: tuple[str, ...], field: Field, codes: HostArray, where: str) -> HostArray:
    levels = field.levels or ()
    matched = recode(codes, levels, fitted)
    if (unseen := matched == UNSEEN).any():
        level = levels[codes[unseen.argmax()]]
        folded = {one.strip().casefold(): one for one in fitted if one != NO_LEVEL}
        nearest = difflib.get_close_matches(level.strip().casefold(), folded, n=1, cutoff=0)
        hint = f" The nearest that it has is {folded[nearest[0]]!r}." if nearest else ""
        raise ValueError(
            f"{where} has the level {level!r} at row {unseen.argmax()}, which the fit has not "
            f"seen.{hint}"
        )
    return matched
