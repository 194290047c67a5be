"""The factors that `absorb=` gives: their names, their labels, and each row's code."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpfit._inputs.columns import respelled
from xpfit._inputs.frames import as_frame, check_indexes, is_frame
from xpfit._inputs.labels import missing_labels, read_labels
from xpfit._inputs.series import level_name
from xpfit._types import HostArray

#: A factor without a name goes by its position.
Name = str | int


@dataclass(frozen=True, eq=False)
class Factor:
    name: Name
    #: Sorted.
    labels: HostArray

    def __str__(self) -> str:
        return _called(self.name)


def _called(name: Name) -> str:
    return name if isinstance(name, str) else f"factor {name}"


def split_factors(absorb: Any, argument: str = "absorb", **beside: Any) -> dict[Name, Any]:
    """The labels of each, as they were given. They must have the rows of the arguments `beside`."""
    absorb = as_frame(absorb)
    _require_labels(absorb, argument)
    pairs: list[tuple[Name, Any]]
    if isinstance(absorb, Mapping):
        pairs = [(str(name), labels) for name, labels in absorb.items()]
    elif is_frame(absorb) and hasattr(absorb, "columns"):
        import narwhals  # noqa: PLC0415 (slow to import)

        columns = narwhals.from_native(absorb, eager_only=True).iter_columns()
        pairs = [(str(column.name), column.to_native()) for column in columns]
    else:
        pairs = [(name_of(one, at), one) for at, one in enumerate(_columns_of(absorb))]
    if not pairs:
        raise ValueError(f"{argument} holds no factor.")
    for _, labels in pairs:
        _require_labels(labels, argument)
    is_distinct = len(dict(pairs)) == len(pairs)
    factors = {name if is_distinct else at: labels for at, (name, labels) in enumerate(pairs)}
    check_indexes(**beside, **{called(argument, factors, name): factors[name] for name in factors})
    return factors


def called(argument: str, factors: Sized, name: Name) -> str:
    """One of the factors that an argument holds, in a message."""
    return argument if len(factors) == 1 else f"{argument}[{name!r}]"


def _require_labels(value: Any, argument: str) -> None:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        raise TypeError(
            f"{argument} takes a label for each row, or a frame or a list of such columns, but has "
            f"{value!r}. For a column of a frame, pass frame[name]."
        )


def _columns_of(absorb: Any) -> list[Any]:
    if isinstance(absorb, (list, tuple)):
        is_nested = not absorb or (isinstance(absorb[0], Sized) and not isinstance(absorb[0], str))
        return list(absorb) if is_nested else [absorb]
    if getattr(absorb, "ndim", 1) == 2:
        return [absorb[:, at] for at in range(absorb.shape[1])]
    return [absorb]


def name_of(series: Any, default: Name) -> Name:
    name = getattr(series, "name", None)
    return name if isinstance(name, str) and name else default


def with_gaps(columns: list[Any]) -> HostArray:
    """One column that is NaN wherever any of these lacks a label."""
    gaps, *others = map(missing_labels, columns)
    for own in others:
        if own.shape == gaps.shape:  # or else reading it will say so
            gaps = gaps | own
    return np.where(gaps, np.nan, 0.0)


def read_factors(
    given: dict[Name, Any], present: HostArray
) -> tuple[tuple[Factor, ...], list[HostArray]]:
    """With the levels that the `present` rows have. The codes of the other rows are arbitrary."""
    factors, codes = [], []
    for name, labels in given.items():
        levels, own = read_labels(labels, f"In absorb, {_called(name)}", len(present), present)
        levels = (
            levels.astype(object) if levels.dtype.kind == "T" else levels
        )  # as frames hold text
        factors.append(Factor(name, levels))
        codes.append(own if present.all() else np.where(present, own, 0))
    return tuple(factors), codes


def codes_among(
    fitted: tuple[Factor, ...], given: dict[Name, Any], present: HostArray
) -> list[HostArray]:
    """Of new rows. Factors are matched by name if both sides have names, and else by position."""
    names = [factor.name for factor in fitted]
    if all(isinstance(name, str) for name in (*names, *given)):
        if lacking := [name for name in names if name not in given]:
            raise ValueError(f"absorb lacks the factors {lacking}. It has {list(given)}.")
        given = {name: given[name] for name in names}
    if len(given) != len(fitted):
        raise ValueError(f"absorb has {len(given)} factors, but the fit has {len(fitted)}.")
    matched = []
    for factor, new, codes in zip(fitted, *read_factors(given, present), strict=True):
        positions = positions_among(new.labels, factor.labels)
        if (positions < 0).any():
            row = ((positions[codes] < 0) & present).argmax()
            raise ValueError(
                f"In absorb, {factor} has the level {level_name(new.labels[codes[row]])!r} at row "
                f"{row}, which the fit has not seen."
            )
        matched.append(positions[codes])
    return matched


def positions_among(labels: HostArray, fitted: HostArray) -> HostArray:
    """Or −1. A value is the same level in every type."""
    kinds = {labels.dtype.kind, fitted.dtype.kind}
    if kinds <= {"i", "u"} or kinds in ({"f"}, {"M"}, {"m"}, {"U"}):
        # Signed beside unsigned integers would be searched as floats.
        alike = labels.astype(fitted.dtype) if len(kinds) > 1 else labels
        positions = np.searchsorted(fitted, alike).clip(max=len(fitted) - 1)
        return np.where(fitted[positions] == labels, positions, -1)
    known, names = as_text(fitted), as_text(labels)
    position = {name: at for at, name in enumerate(known)}
    return np.array([position.get(name, -1) for name in respelled(names, known)], np.intp)


def as_text(labels: HostArray) -> tuple[str, ...]:
    values = labels.astype("datetime64[us]") if labels.dtype.kind == "M" else labels
    return tuple(map(level_name, values.tolist()))
