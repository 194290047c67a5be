"""A data frame's columns: their names, their levels, and their values or codes on the host."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpfit._types import HostArray


class Field(NamedTuple):
    """A column of a frame. Of its levels, if it has any, all but the first become indicators."""

    name: str
    levels: tuple[str, ...] | None = None
    #: All levels in their order, if its type declares them.
    declared: tuple[str, ...] | None = None

    @property
    def labels(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        return [f"{self.name}[{level}]" for level in self.levels[1:]]

    @staticmethod
    def from_json(lists: list[Any]) -> Field:
        name, *levels = lists
        return Field(name, *[None if one is None else tuple(one) for one in levels])


Schema = tuple[Field, ...]


def labels_of(schema: Schema) -> list[str]:
    return [label for field in schema for label in field.labels]


def reference_labels(schema: Schema) -> list[str]:
    """What the indicators that are left out would be called."""
    factors = [field for field in schema if field.levels and field.levels[0] != NO_LEVEL]
    return [f"{field.name}[{(field.levels or ())[0]}]" for field in factors]


#: An interaction may have this many columns. Each has a name, and an object of its own.
MOST_PRODUCTS = 100_000
#: Codes that stand for no level.
MISSING, UNSEEN = -1, -2
#: A reference level that no row has.
NO_LEVEL = "\0"
#: How libraries and types differ in writing one value: a flag, a day, a whole number, a duration.
_SPELLINGS: list[tuple[re.Pattern[str], Callable[[re.Match[str]], str]]] = [
    (re.compile(r"true|false"), lambda found: found[0].title()),
    (re.compile(r"(\d{4}-\d\d-\d\d) 00:00:00"), lambda found: found[1]),
    (re.compile(r"(-?\d+)\.0+"), lambda found: found[1]),
    (
        re.compile(r"(?:(-?\d+) days?,? \+?)?0?(\d+:\d\d:[\d.]+)"),
        lambda found: f"{found[1] or 0} days {found[2]}",
    ),
]


class SparseColumn:
    """Numbers that are zero except in these rows, which ascend."""

    def __init__(self, rows: HostArray, values: HostArray, length: int) -> None:
        self.rows, self.values, self.length = rows, values, length
        self.dtype, self.itemsize = values.dtype, values.itemsize

    def __getitem__(self, rows: Any) -> HostArray:
        """A slice, or an index. Its time follows the rows that are asked for, not the length."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.length)
            within = slice(*self.rows.searchsorted([start, stop]))
            dense = np.zeros(stop - start, self.dtype)
            dense[self.rows[within] - start] = self.values[within]
            return dense
        if not len(self.rows):
            return np.zeros(len(rows), self.dtype)
        at = self.rows.searchsorted(rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[at] == rows, self.values[at], self.dtype.type(0))


class Columns:
    #: The labels of the rows, where they are to be compared with those of other arguments.
    index: Any = None

    def __init__(self, schema: Schema, arrays: list[HostArray], rows: int) -> None:
        """`arrays` holds numbers, or positions among the levels."""
        self.schema, self.arrays = schema, arrays
        self._spans = [1 if field.levels is None else len(field.levels[1:]) for field in schema]
        self.is_sparse = any(isinstance(array, SparseColumn) for array in arrays)
        self._numeric = all(field.levels is None for field in schema)
        self.n_rows, self.n_columns = rows, sum(self._spans)
        narrow = all(array.dtype.kind == "f" and array.itemsize <= 4 for array in arrays)
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    @property
    def stored_eps(self) -> HostArray:
        """The precision that each column was stored in, as a column."""
        each = [
            np.finfo(array.dtype).eps if array.dtype.kind == "f" else 0.0 for array in self.arrays
        ]
        return np.repeat(each, self._spans)[:, None].astype(float)

    def to_array(self, rows: Any = slice(None)) -> HostArray:
        """These rows as a matrix, with indicators for the levels."""
        parts = [array[rows] for array in self.arrays]
        count = len(parts[0])
        if not self._numeric:
            parts = [
                _indicators(part, field) for part, field in zip(parts, self.schema, strict=True)
            ]
        return np.concatenate(parts, dtype=self.dtype).reshape(self.n_columns, count).T

    def observed(self, present: HostArray) -> Columns:
        """With only the levels that the `present` rows have."""
        pairs = zip(self.schema, self.arrays, strict=True)
        return self.recoded(tuple(with_levels_present(*pair, present) for pair in pairs))

    def recoded(self, schema: Schema) -> Columns:
        """The same columns, with other levels."""
        arrays = [
            array if old.levels is None else recode(array, old.levels, new.levels or ())
            for array, old, new in zip(self.arrays, self.schema, schema, strict=True)
        ]
        return Columns(schema, arrays, self.n_rows)


class Solid(Columns):
    """Numeric columns that are one array already."""

    is_sparse = False

    def __init__(self, schema: Schema, matrix: HostArray) -> None:
        self.schema, self._matrix = schema, matrix
        (self.n_rows, self.n_columns), self.dtype = matrix.shape, matrix.dtype

    def to_array(self, rows: Any = slice(None)) -> HostArray:
        return self._matrix[rows]

    def observed(self, present: HostArray) -> Columns:
        return self

    def recoded(self, schema: Schema) -> Columns:
        return self


def with_levels_present(field: Field, codes: HostArray, present: HostArray) -> Field:
    if not field.levels:
        return field
    counts = np.bincount(codes[present & (codes >= 0)])
    return field._replace(levels=tuple(itertools.compress(field.levels, counts)))


def recode(codes: HostArray, old: tuple[str, ...], new: tuple[str, ...]) -> HostArray:
    position = {level: code for code, level in enumerate(new)}
    known = [position.get(level, UNSEEN) for level in respelled(old, new)]
    return np.array([*known, UNSEEN, MISSING], np.int32)[codes]


def respelled(levels: tuple[str, ...], like: tuple[str, ...]) -> tuple[str, ...]:
    """Each level as `like` spells it. Two that either of them keeps apart stay apart."""
    if not (lacking := set(levels) - set(like)):
        return levels
    others = {_plain_spelling(level): level for level in sorted(set(like) - set(levels))}
    return tuple(
        others.pop(_plain_spelling(level), level) if level in lacking else level for level in levels
    )


def _plain_spelling(level: str) -> str:
    for pattern, rewrite in _SPELLINGS:
        if found := pattern.fullmatch(level):
            return rewrite(found)
    return level


def _indicators(values: HostArray, field: Field) -> HostArray:
    if field.levels is None:
        return values
    matches = values == np.arange(1, len(field.levels))[:, None]
    return (np.where(values < 0, np.nan, matches) if values.min(initial=0) < 0 else matches).ravel()
