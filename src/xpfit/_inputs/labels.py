"""One label per row: folds, groups and clusters."""

from __future__ import annotations

from types import NoneType
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._inputs.arrays import is_missing
from xpfit._inputs.frames import as_frame, is_frame
from xpfit._inputs.series import WHOLE_IN_FLOAT64, level_name

#: Integer labels below this many times the rows are counted, which is quicker than a sort.
_DENSE_CODES = 4


def read_labels(value: Any, name: str, rows: int, present: Any = None) -> tuple[Any, Any]:
    """The sorted labels of the `present` rows, and each row's position among them, on the host."""
    labels, index = _distinct(value)
    if (shape := (labels if index is None else index).shape) not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} needs one label for each of {rows} rows, but has shape {shape}.")
    labels, present = labels.ravel(), np.ones(rows, bool) if present is None else present
    gaps = is_missing(labels)
    if gaps.any() and (gaps := (gaps if index is None else gaps[index]) & present).any():
        raise ValueError(f"{name} has a missing value (NaN or null) at row {gaps.argmax()}.")
    if index is None:
        return _sorted(labels, present)
    levels, positions = _sorted(labels, _occurs(index, present, len(labels)))
    return levels, positions.take(index)


def _occurs(codes: Any, present: Any, size: int) -> Any:
    occurs = np.zeros(size, bool)
    occurs[codes if present.all() else codes[present]] = True
    return occurs


def _are_codes(labels: Any) -> bool:
    is_whole = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "iu" and len(labels) > 0
    return bool(is_whole and labels.min() >= 0 and labels.max() < _DENSE_CODES * len(labels))


def _sorted(labels: Any, present: Any) -> tuple[Any, Any]:
    if _are_codes(labels):
        seen = _occurs(labels, present, int(labels.max()) + 1)
        levels = np.flatnonzero(seen).astype(labels.dtype)
        return levels, labels.astype(np.intp) if seen.all() else (np.cumsum(seen) - 1)[labels]
    try:
        levels, codes = np.unique(labels[present], return_inverse=True)
    except TypeError:  # of mixed types, which count by their text, as levels do
        names = np.array([level_name(label) for label in labels[present]], object)
        levels, codes = np.unique(names, return_inverse=True)
    positions = np.zeros(len(labels), np.intp)
    positions[present] = codes
    return levels, positions


def _distinct(value: Any) -> tuple[Any, Any]:
    """The labels and None; or, where hashing is quicker than a sort, few and each row's among them."""
    is_series = type(value).__module__.startswith("pandas") and hasattr(value, "to_frame")
    if is_series and hasattr(value, "iloc") and not _are_codes(value):
        index, distinct = value.factorize(use_na_sentinel=False)
        return _on_host(distinct.to_series()), index
    labels = _on_host(value)
    if labels.dtype != object or labels.ndim != 1 or not set(map(type, labels)) <= {str, NoneType}:
        return labels, None
    position = {label: at for at, label in enumerate(dict.fromkeys(labels))}
    return np.array([*position], object), np.fromiter(map(position.get, labels), np.intp)


def missing_labels(value: Any) -> Any:
    labels, index = _distinct(value)
    return is_missing(labels.ravel())[slice(None) if index is None else index]


def _on_host(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.array(None), value.data)
    if is_frame(value) and not hasattr(value := as_frame(value), "columns"):
        import narwhals  # noqa: PLC0415 (slow to import)

        series = narwhals.from_native(value, series_only=True)
        if series.null_count() or series.dtype in (narwhals.Int128, narwhals.UInt128):
            return np.where(
                series.is_null().to_numpy().astype(bool),
                np.array(None),
                np.array(series.to_list(), object),
            )
    if isinstance(value, (list, tuple)) and len({isinstance(label, str) for label in value}) > 1:
        return np.array(value, object)  # NumPy would make text of a NaN
    labels = np.asarray(backend_of(value).to_host(value))
    is_listed_floats = isinstance(value, (list, tuple)) and labels.dtype == float
    if is_listed_floats and (abs(labels) > WHOLE_IN_FLOAT64).any():
        return np.array(
            value, object
        )  # NumPy has made floats of integers that no type of its holds
    return labels
