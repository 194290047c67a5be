"""Data frames and series of pandas, polars and pyarrow, through narwhals."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Sized
from typing import Any

import numpy as np

from xpfit._inputs.columns import MISSING, UNSEEN, Columns, Field, Schema, Solid, recode
from xpfit._types import Array

MOST_LEVELS = 1000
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
    return dependencies.is_into_dataframe(value) or dependencies.is_into_series(value)


def read_frame(value: Any, name: str, schema: Schema | None = None) -> Columns:
    """Its columns, or those of `schema` by name."""
    if (solid := _solid(value, schema)) is not None:
        return solid
    available, rows = _by_name(value, name)
    if (
        schema
        and len(schema) == 1
        and not hasattr(value, "columns")
        and _UNNAMED in (schema[0].name, *available)
    ):
        available = {schema[0].name: next(iter(available.values()))}
    if lacking := [field.name for field in schema or () if field.name not in available]:
        raise ValueError(f"{name} lacks the columns {lacking}. It has {list(available)}.")
    if not available:
        raise ValueError(f"{name} has no columns.")
    wanted = {field.name: field for field in schema} if schema else dict.fromkeys(available)
    read = [_read_column(available[label], label, name, field) for label, field in wanted.items()]
    return Columns(tuple(field for field, _ in read), [array for _, array in read], rows)


def read_numbers(value: Any, name: str) -> Array:
    """A numeric frame as a matrix, or a series as a vector."""
    if (solid := _solid(value, None)) is not None:
        return solid.simplified()
    available, _ = _by_name(value, name)
    arrays = [_numbers(series, label, name) for label, series in available.items()]
    for label, array in zip(available, arrays, strict=True):
        if array is None:
            raise TypeError(f"{name} must hold numbers, but {label!r} holds text or categories.")
    return np.column_stack(arrays) if hasattr(value, "columns") else arrays[0]


def column_names(value: Any) -> tuple[str, ...]:
    """Those of a frame, or none."""
    if not hasattr(value, "columns") or not is_frame(value):
        return ()
    names = map(str, value.column_names if hasattr(value, "num_columns") else value.columns)
    return tuple(name for name in names if not name.startswith(_STORED_INDEX))


def check_indexes(**arguments: Any) -> None:
    """Rows are matched by position, so pandas objects must agree on what each position is."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return
    indexed = [
        (name, one.index)
        for name, one in arguments.items()
        if isinstance(one, (pandas.DataFrame, pandas.Series))
    ]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"The indexes of {indexed[0][0]} and {name} disagree. Align them with .loc, "
                "or pass .to_numpy() to match the rows by position."
            )


def _solid(value: Any, schema: Schema | None) -> Solid | None:
    """A pandas frame that is one array of floats needs no look at each of its columns."""
    if not type(value).__module__.startswith("pandas") or value.ndim != 2 or 0 in value.shape:
        return None
    first, names = value.iloc[:1].to_numpy(), list(map(str, value.columns.tolist()))
    if first.dtype.kind != "f" or not np.may_share_memory(first, value.iloc[:, 0].to_numpy()):
        return None
    if schema is not None:
        return (
            Solid(schema, value.to_numpy())
            if schema == tuple((name, None, None) for name in names)
            else None
        )
    plain = len(set(names)) == len(names) and not names[-1].startswith(_STORED_INDEX)
    return Solid(tuple(map(Field, names)), value.to_numpy()) if plain else None


def _by_name(value: Any, name: str) -> tuple[dict[str, Any], int]:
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


def _wrapped(series: Any) -> Any:
    import narwhals  # noqa: PLC0415

    return narwhals.from_native(series, series_only=True)


def _numbers(series: Any, label: str, name: str) -> Array:
    """The values, with NaN for nulls, or None if they are text or categories."""
    import narwhals  # noqa: PLC0415

    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiub":
        return series.values
    if getattr(series.dtype, "kind", "") == "c":
        raise TypeError(f"Column {label!r} of {name} is complex. Convert it to real numbers first.")
    series = _wrapped(series)
    kind = series.dtype
    if kind.is_numeric() and not kind.is_decimal() and not series.null_count():
        return series.to_numpy()
    if kind in (narwhals.String, narwhals.Categorical, narwhals.Enum):
        return None if series.null_count() < len(series) else np.full(len(series), np.nan)
    if kind.is_temporal():
        raise TypeError(
            f"Column {label!r} of {name} holds dates or times. Convert it to a number, such as the "
            "days since a start, or leave it out."
        )
    if series.null_count() == len(series):
        return np.full(len(series), np.nan)
    try:
        return series.cast(
            narwhals.Float32 if kind == narwhals.Float32 else narwhals.Float64
        ).to_numpy()
    except Exception as error:  # each library raises its own kinds
        raise TypeError(
            f"Column {label!r} of {name} has type {kind}. Convert it to numbers, or to "
            f"text if it holds labels. ({error})"
        ) from None


def _read_column(series: Any, label: str, name: str, known: Field | None) -> tuple[Field, Array]:
    values = _numbers(series, label, name)
    if values is not None and (known is None or known.levels is None):
        return Field(label), values
    if known is not None and known.levels is None:
        raise TypeError(
            f"Column {label!r} of {name} holds text or categories, but was fitted as numbers."
        )
    field, codes = _levels(_wrapped(series), label, name)
    if known is None:
        return field, codes
    levels = field.levels or ()
    matched = recode(codes, levels, known.levels or ())
    if (unseen := matched == UNSEEN).any():
        raise ValueError(
            f"Column {label!r} of {name} has the level {levels[codes[unseen.argmax()]]!r} at row "
            f"{unseen.argmax()}, which the fit has not seen."
        )
    return known, matched


def _levels(series: Any, label: str, name: str) -> tuple[Field, Array]:
    """The levels that occur, sorted or in their declared order, and each row's position in them."""
    import narwhals  # noqa: PLC0415

    present = ~series.is_null().to_numpy().astype(bool)
    known, text = series.drop_nulls(), series.dtype == narwhals.String
    if series.dtype.is_float():
        present &= ~np.isnan(series.cast(narwhals.Float64).to_numpy())
        known = known.filter(~known.is_nan())
    if not series.dtype.is_numeric() and (
        not series.implementation.is_pandas_like() or _declared(series) is None
    ):
        known = known.cast(narwhals.String)
    distinct = known.unique()
    if len(distinct) > MOST_LEVELS:
        raise ValueError(
            f"Column {label!r} of {name} has {len(distinct):,} distinct values, above the limit of "
            f"{MOST_LEVELS:,} levels. Leave it out, convert it to numbers, or merge its rare values."
        )
    values, declared = sorted(distinct.to_list(), key=str), None
    if text:
        _refuse_misread_numbers(values, label, name)
    elif (every := _declared(series)) is not None:
        occurring = set(values)
        values, declared = [level for level in every if level in occurring], _as_text(every)
    codes = np.full(len(series), MISSING, np.int16)
    if values:
        codes[present] = known.replace_strict(
            values, range(len(values)), return_dtype=narwhals.Int16
        ).to_numpy()
    return Field(label, _as_text(values), declared), codes


def _declared(series: Any) -> Any:
    kinds: tuple[Any, Any] = (series.dtype, getattr(series.to_native(), "dtype", None))
    return next(
        (kind.categories for kind in kinds if isinstance(getattr(kind, "categories", None), Sized)),
        None,
    )


def _as_text(values: Any) -> tuple[str, ...]:
    """A whole number is the same level whether or not a gap has made its column a float."""
    return tuple(
        str(int(one) if isinstance(one, float) and one.is_integer() else one) for one in values
    )


def _refuse_misread_numbers(values: list[Any], label: str, name: str) -> None:
    """One "?" or a decimal comma makes a reader take a column of numbers for text."""
    others = [
        one
        for one in values
        if not re.fullmatch(r"[-+$€£ ]*[.,]?\d[\d.,]*([eE][-+]?\d+)?[% ]*", str(one))
    ]
    if len(values) > 10 and len(others) < len(values) / 5:
        raise ValueError(
            f"Column {label!r} of {name} is text, but looks like numbers, with "
            f"{(others or values)[0]!r} among them. Convert it to numbers, or to a "
            "categorical type if the values are labels."
        )
