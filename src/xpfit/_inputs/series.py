"""One column of pandas, polars or pyarrow: as numbers, or as levels and a code for each row."""

from __future__ import annotations

import datetime
import decimal
import itertools
import numbers
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from xpfit._inputs.columns import MISSING, Field, SparseColumn
from xpfit._types import HostArray

#: Text with more levels than this, and with one for nearly every row, is an identifier.
_MANY_LEVELS, _NEARLY_ALL = 1000, 0.9

#: Up to here, float64 holds every integer.
WHOLE_IN_FLOAT64 = 2**53

_NUMBER = re.compile(r"[-+$€£ ]*[.,]?\d[\d.,]*([eE][-+]?\d+)?[% ]*")
#: What a reader leaves as text, though whoever wrote it meant a number.
_NUMBER_AS_TYPED = re.compile(r"[$€£]|\d,\d")
_NO_VALUE = {"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "missing"}
#: More distinct numbers than this are unlikely to be labels.
_FEW_LABELS = 10
#: Among that many numbers, up to this share of other text is taken for misread values.
_STRAY_SHARE = 1 / 5
_NUMBER_TYPES = (numbers.Real, decimal.Decimal)


def _wrapped(series: Any) -> Any:
    import narwhals  # noqa: PLC0415 (slow to import)

    return narwhals.from_native(series, series_only=True)


def _has_codes(series: Any) -> bool:
    """Whether it is a categorical column of pandas."""
    return hasattr(getattr(series, "array", None), "codes")


def read_values(series: Any, where: str) -> HostArray:
    """The values, with NaN for nulls, or None if they are text or categories."""
    import narwhals  # noqa: PLC0415

    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiub":
        return series.values
    if (
        hasattr(series.dtype, "fill_value") and series.dtype.kind in "fiub"
    ):  # a sparse one of pandas
        array = series.array
        if isinstance(array.fill_value, (numbers.Real, np.bool_)) and array.fill_value == 0:
            return SparseColumn(array.sp_index.to_int_index().indices, array.sp_values, len(array))
        return series.to_numpy(float, na_value=np.nan)
    if _has_codes(series) and series.array.codes.max(initial=-1) >= 0:
        return None
    if getattr(series.dtype, "kind", "") == "c":
        raise TypeError(f"{where} is complex. Convert it to real numbers first.")
    series = _wrapped(series)
    if (
        getattr(series.to_native(), "dtype", None) == np.dtype(object)
        and series.implementation.is_pandas_like()
    ):
        return _read_objects(series.to_native(), where)
    kind = series.dtype
    if kind.is_numeric() and not _is_beyond_numpy(kind) and not series.null_count():
        return series.to_numpy()
    if kind.is_temporal():
        raise _dates(where)
    if series.null_count() == len(series):
        return np.full(len(series), np.nan)
    if kind in (narwhals.String, narwhals.Categorical, narwhals.Enum):
        return None
    try:
        return series.cast(
            narwhals.Float32 if kind == narwhals.Float32 else narwhals.Float64
        ).to_numpy()
    except Exception as error:  # each library raises its own kinds
        raise _unusable(where, kind, error) from None


def as_pandas(series: Any) -> Any:
    """For a user's arithmetic. Numbers become float64, since powers of integers overflow silently."""
    import narwhals  # noqa: PLC0415
    import pandas  # noqa: PLC0415 (optional)

    wrapped = _wrapped(series)
    is_pandas = wrapped.implementation.is_pandas_like()
    index, kind = wrapped.to_native().index if is_pandas else None, wrapped.dtype
    if is_boolean(series):
        flags = pandas.Series(read_values(series, "A column"), index)
        return flags.astype("boolean" if flags.hasnans else bool)
    if kind.is_numeric():
        values = read_values(series, "A column")
        is_long = values.dtype.kind in "iu" and np.abs(values).max(initial=0) > WHOLE_IN_FLOAT64
        return pandas.Series(
            values if is_long else values.astype(float, copy=False), index, copy=False
        )
    if is_pandas:
        return wrapped.to_native()
    if kind not in (narwhals.Categorical, narwhals.Enum):
        objects = pandas.Series(wrapped.to_list())
        return pandas.to_datetime(objects) if kind == narwhals.Date else objects
    values, codes, declared = factorise(wrapped)
    labels = pandas.Series(pandas.Categorical.from_codes(codes, values))
    return labels if declared is None else labels.cat.set_categories(declared)


def is_boolean(series: Any) -> bool:
    """With gaps, pandas may hold such a column as objects."""
    import narwhals  # noqa: PLC0415

    if series.dtype is np.dtype(object):
        return {*map(type, series.dropna().tolist())} in ({bool}, {np.bool_})
    return bool(_wrapped(series).dtype == narwhals.Boolean)


def _is_beyond_numpy(kind: Any) -> bool:
    import narwhals  # noqa: PLC0415

    return bool(kind.is_decimal() or kind in (narwhals.Int128, narwhals.UInt128))


def _read_objects(series: Any, where: str) -> HostArray:
    """A pandas column of Python objects, which may be of any mix of types."""
    kinds = set(map(type, series.dropna().tolist()))
    if any(issubclass(kind, str) for kind in kinds):
        return None
    if any(issubclass(kind, (datetime.date, datetime.time, datetime.timedelta)) for kind in kinds):
        raise _dates(where)
    try:
        return series.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError, OverflowError) as error:
        raise _unusable(where, "object", error) from None


def _dates(where: str) -> TypeError:
    return TypeError(
        f"{where} holds dates or times. Convert it to a number, such as the days since a start, "
        "or leave it out."
    )


def _unusable(where: str, kind: Any, error: Exception) -> TypeError:
    return TypeError(
        f"{where} has type {kind}. Convert it to numbers, or to text if it holds labels. ({error})"
    )


def read_levels(
    series: Any, label: str, where: str, fitted: tuple[str, ...] = ()
) -> tuple[Field, HostArray]:
    """The levels that occur, sorted or in their declared order, and each row's position in them.

    Numbers take the names of equal `fitted` levels. Without any, numbers that a reader has left as
    text are refused.
    """
    import narwhals  # noqa: PLC0415

    series = _wrapped(series)
    values, codes, declared = factorise(series)
    names = _names_among(values, fitted)
    occurring = set(names)
    if (
        not fitted
        and declared is None
        and series.dtype not in (narwhals.Categorical, narwhals.Enum)
    ):
        refuse_identifier(len(occurring), len(codes) - series.null_count(), where)
        _refuse_misread_numbers(sorted(occurring), where)
    if declared is None and values and all(isinstance(one, _NUMBER_TYPES) for one in values):
        declared = sorted(values)
    order = None if declared is None else tuple(dict.fromkeys(_names_among(declared, fitted)))
    levels = tuple(name for name in order or sorted(occurring) if name in occurring)
    position = {name: at for at, name in enumerate(levels)}
    recoded = np.array([*[position[name] for name in names], MISSING], np.int32)
    return Field(label, levels, order), recoded.take(codes)


def refuse_identifier(n_levels: int, n_rows: int, where: str) -> None:
    if n_levels > max(_MANY_LEVELS, _NEARLY_ALL * n_rows):
        raise ValueError(
            f"{where} has {n_levels:,} distinct values in {n_rows:,} rows, as an identifier has. Leave "
            "it out, convert it to numbers, or give it a categorical type if these are its levels."
        )


def factorise(series: Any) -> tuple[list[Any], HostArray, list[Any] | None]:
    """Of a narwhals series: its distinct values, each row's position in them or −1, and any order."""
    import narwhals  # noqa: PLC0415

    native, declared = series.to_native(), None
    if series.implementation.is_pandas_like():
        if _has_codes(native):
            declared, codes = native.dtype.categories.tolist(), native.array.codes
            occurs = np.zeros(len(declared) + 1, bool)  # the last is that of the gaps
            occurs[codes] = True
            occurs = occurs[:-1]
            codes = codes if occurs.all() else np.append(occurs.cumsum() - 1, -1)[codes]
            return list(itertools.compress(declared, occurs)), codes, declared
        if not hasattr(native.dtype, "pyarrow_dtype"):
            codes, values = native.factorize()
            return values.tolist(), codes, None
        native = native.array.__arrow_array__()
    if hasattr(native, "unify_dictionaries"):  # pyarrow
        if hasattr(native.type, "ordered") and native.num_chunks:
            dictionary = native.unify_dictionaries().chunk(0).dictionary
            declared = dictionary.to_pylist() if native.type.ordered else None
            native = native.cast(native.type.value_type)
        series = _wrapped(native)
    elif series.dtype in (narwhals.Categorical, narwhals.Enum):
        declared, series = _categories(series.dtype), series.cast(narwhals.String)
    if series.dtype.is_float():
        series = series.fill_nan(None)
    known, codes = series.drop_nulls(), np.full(len(series), -1)
    values = known.unique().sort().to_list()
    if values:
        if known.dtype == narwhals.String:  # hashing text is faster than sorting it
            positions = known.replace_strict(
                values, range(len(values)), return_dtype=narwhals.Int64
            )
        else:
            positions = known.rank("dense") - 1
        codes[~series.is_null().to_numpy().astype(bool)] = positions.to_numpy()
    return values, codes, declared


def _categories(dtype: Any) -> list[Any] | None:
    categories = getattr(dtype, "categories", None)
    return list(categories) if isinstance(categories, Collection) else None


def level_name(value: Any) -> str:
    """The same whether or not a gap has made the value a float."""
    whole = isinstance(value, (float, np.floating)) and float(value).is_integer()
    return str(int(value) if whole else value)


def _names_among(values: list[Any], fitted: tuple[str, ...]) -> list[str]:
    names = [level_name(value) for value in values]
    if not fitted or set(names) <= set(fitted):
        return names
    by_fraction = {fraction_in(level): level for level in fitted if level not in names}
    by_fraction.pop(None, None)
    return [
        by_fraction.get(fraction_in(name), name)
        if isinstance(value, _NUMBER_TYPES) and name not in fitted
        else name
        for value, name in zip(values, names, strict=True)
    ]


def fraction_in(level: str) -> str | None:
    """The number with a decimal point that it spells, if any, without the digits that its type adds.

    Those are a decimal's zeros at the end, and what a float32 gains as a float64.
    """
    if not re.fullmatch(r"-?\d{1,30}\.\d+", level):
        return None
    number, single = float(level), np.float32(level)
    return str(single) if float(single) == number else str(number)


def _refuse_misread_numbers(values: list[str], where: str) -> None:
    """One "?" or a decimal comma makes a reader take a column of numbers for text."""
    found = [one for one in values if _NUMBER.fullmatch(one)]
    others = [one for one in values if not _NUMBER.fullmatch(one)]
    if len(found) <= max(1, len(others)):
        return
    many = len(values) > _FEW_LABELS and len(others) < _STRAY_SHARE * len(values)
    gaps = others and all(one.strip().lower() in _NO_VALUE for one in others)
    measured = others and any("." in one for one in found)
    if many or gaps or measured or any(_NUMBER_AS_TYPED.search(one) for one in found):
        raise ValueError(
            f"{where} is text, but looks like numbers, with {(others or found)[0]!r} among them. "
            "Convert it to numbers, or to a categorical type if the values are labels."
        )
