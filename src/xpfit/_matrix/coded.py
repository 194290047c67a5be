"""A frame whose factors stay codes: its blocks are sparse, with an entry for each factor.

An interaction with factors is coded too. A row's levels pick its one column, and its numbers multiply.
"""

from __future__ import annotations

import collections
import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend
from xpfit._backend.sparse import SparseArray
from xpfit._features.function import Function
from xpfit._features.simple import Interaction
from xpfit._features.term import Term
from xpfit._inputs.columns import MISSING, UNSEEN, Columns, Schema, SparseColumn
from xpfit._linalg.tolerances import Precision
from xpfit._matrix.base import DesignMatrix, RowRange, Rows, host_key
from xpfit._matrix.sparse import Sparse
from xpfit._types import DType, HostArray, Operand, Shape

#: Codes repay their indexing from this many columns, if a row fills at most this share of them.
_FEWEST_COLUMNS, _MOST_FILLED = 40, 1 / 4


class _Group(NamedTuple):
    """Columns of which a row has at most one."""

    #: Positions among the frame's columns. Each factor maps its codes to offsets in the tables.
    factors: list[tuple[int, HostArray]]
    numbers: tuple[int, ...]
    #: For each combination of levels: its column and a one. Without one it has a zero, and a gap NaN.
    columns: HostArray
    values: HostArray

    def look_up(self, table: HostArray, arrays: list[HostArray], key: Any) -> HostArray:
        """Each row's item of a table."""
        if len(self.factors) == 1:
            ((at, axis),) = self.factors
            return table.take(axis).take(arrays[at][key])
        offsets = [axis.take(arrays[at][key]) for at, axis in self.factors]
        return table.take(functools.reduce(operator.iadd, offsets))


def _group(schema: Schema, fields: tuple[int, ...], members: list[tuple[Any, int]]) -> _Group:
    """Each member is the code of each field, and a column."""
    codes, columns = map(np.array, zip(*members, strict=True))
    factors, slots, values = [], 0, np.zeros(1)
    for field, own in zip(fields, codes.T, strict=True):
        if (levels := schema[field].levels) is not None:
            # After the levels that are used come all others, and then the negative codes of gaps.
            used = np.unique(own)
            axis = np.full(len(levels) + 2, len(used))
            axis[used], axis[[MISSING, UNSEEN]] = np.arange(len(used)), len(used) + 1
            factors.append((field, axis * len(values)))
            slots = slots + axis[own] * len(values)
            values = np.append(np.tile(values, len(used) + 1), values + np.nan)
    table = np.full(len(values), columns[0])
    table[slots], values[slots] = columns, 1
    return _Group(factors, tuple(at for at in fields if schema[at].levels is None), table, values)


class Coding:
    """Where the columns of a frame and of its terms go."""

    def __init__(self, columns: Columns, terms: tuple[Term, ...]) -> None:
        schema, self.columns = columns.schema, columns
        #: Of each input: its column of the frame, and its code.
        self.sources = [
            (at, code)
            for at, field in enumerate(schema)
            for code in (range(1, len(field.levels)) if field.levels is not None else (0,))
        ]
        #: The inputs that are numbers, and the terms that read only such, with their first column.
        self.numbers: list[tuple[int, int]] = []
        self.dense_terms: list[tuple[Term, int]] = []
        members, seen = collections.defaultdict(list), collections.Counter[Any]()
        for column, (at, code) in enumerate(self.sources):
            if schema[at].levels is None:
                self.numbers.append((at, column))
            else:
                members[(at,), 0].append(((code,), column))
        self.n_columns, self.is_possible = len(self.sources), True
        for term in terms:
            fields, codes = zip(*[self.sources[at] for at in term.columns], strict=True)
            if isinstance(term, Interaction) and any(codes):
                seen[term.columns] += 1  # a repeat needs an entry of its own
                members[fields, seen[term.columns]].append((codes, self.n_columns))
            else:
                self.dense_terms.append((term, self.n_columns))
                self.is_possible &= not isinstance(term, Function)
            self.n_columns += term.width()
        self.groups = [_group(schema, fields, own) for (fields, _), own in members.items()]

    @functools.cached_property
    def row_entries(self) -> int:
        arrays = [self.columns.arrays[at] for at, _ in self.numbers]
        n_rows = max(1, self.columns.n_rows)
        filled = sum(
            len(one.rows) / n_rows if isinstance(one, SparseColumn) else 1 for one in arrays
        )
        return (
            1 + int(filled) + len(self.groups) + sum(term.width() for term, _ in self.dense_terms)
        )

    @property
    def is_repaid(self) -> bool:
        is_thin = self.row_entries <= _MOST_FILLED * self.n_columns
        return self.is_possible and is_thin and self.n_columns >= _FEWEST_COLUMNS

    @functools.cached_property
    def _is_binary(self) -> bool:
        """Whether its entries are all ones: without numbers, and without the NaN of a gap."""
        factors = {at for group in self.groups for at, _ in group.factors}
        has_gaps = any(self.columns.arrays[at].min(initial=0) < 0 for at in factors)
        has_numbers = self.columns.is_sparse or any(group.numbers for group in self.groups)
        return not has_gaps and not has_numbers

    def entries(self, key: Any, n_rows: int) -> SparseArray:
        # SciPy is slow to import.
        from xpfit._backend.indicators import Indicators  # noqa: PLC0415
        from xpfit._backend.scipy_sparse import ScipySparse  # noqa: PLC0415

        if not self._is_binary:
            return ScipySparse(HOST, self._with_values(key, n_rows))
        picks = [
            one.look_up(
                np.where(one.values == 1, one.columns, self.n_columns), self.columns.arrays, key
            )
            for one in self.groups
        ]
        return Indicators(HOST, picks, self.n_columns)

    def _with_values(self, key: Any, n_rows: int) -> Any:
        from scipy.sparse import csr_array  # noqa: PLC0415

        columns = np.empty((n_rows, len(self.groups)), np.int32)
        values = np.empty(columns.shape)
        arrays = self.columns.arrays
        for at, group in enumerate(self.groups):
            numbers = [arrays[number][key] for number in group.numbers]
            columns[:, at] = group.look_up(group.columns, arrays, key)
            flags = group.look_up(group.values, arrays, key)
            values[:, at] = functools.reduce(operator.imul, numbers, flags)
        starts = np.arange(n_rows + 1, dtype=np.int32 if columns.size < 2**31 else np.int64) * len(
            self.groups
        )
        coded = csr_array((values.ravel(), columns.ravel(), starts), (n_rows, self.n_columns))
        return coded + self._stored_entries[key] if self.columns.is_sparse else coded

    @functools.cached_property
    def _stored_entries(self) -> Any:
        """Those of the frame's sparse columns."""
        from scipy.sparse import coo_array  # noqa: PLC0415

        own = [(self.columns.arrays[at], column) for at, column in self.numbers]
        own = [pair for pair in own if isinstance(pair[0], SparseColumn)]
        rows = np.concatenate([array.rows for array, _ in own])
        columns = np.repeat([column for _, column in own], [len(array.rows) for array, _ in own])
        values = np.concatenate([array.values for array, _ in own], dtype=float)
        return coo_array((values, (rows, columns)), (self.columns.n_rows, self.n_columns)).tocsr()

    def dense(self, key: Any) -> tuple[HostArray, HostArray]:
        """The other columns, and their positions."""
        arrays = self.columns.arrays
        numbers = [pair for pair in self.numbers if not isinstance(arrays[pair[0]], SparseColumn)]
        parts = [arrays[at][key][None] for at, _ in numbers]
        positions = [column for _, column in numbers]
        for term, first in self.dense_terms:
            inputs: Any = np.array([self._input(at, key) for at in term.columns], float)
            parts.append(term.compute(HOST, inputs))
            positions += range(first, first + term.width())
        return (
            (np.concatenate(parts, dtype=float).T, np.array(positions)) if parts else (None, None)
        )

    def _input(self, column: int, key: Any) -> HostArray:
        at, code = self.sources[column]
        return self.columns.arrays[at][key] == code if code else self.columns.arrays[at][key]


@dataclass(frozen=True)
class Coded(DesignMatrix):
    """On the host."""

    coding: Coding

    @property
    def shape(self) -> Shape:
        return self.coding.columns.n_rows, self.coding.n_columns

    @property
    def dtype(self) -> DType:
        return self.coding.columns.dtype

    @property
    def is_computed(self) -> bool:
        return self.coding.n_columns > self.coding.columns.n_columns

    @property
    def row_entries(self) -> int:
        return self.coding.row_entries

    def input_eps(self, precision: Precision) -> Operand:
        if self.is_computed:
            return precision.eps
        return precision.backend.at_least(self.coding.columns.stored_eps, precision.eps)

    def without_terms(self) -> DesignMatrix:
        return Coded(Coding(self.coding.columns, ())) if self.is_computed else self

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        key = host_key(rows)
        entries = self.coding.entries(
            key, rows.length if isinstance(rows, RowRange) else rows.shape[0]
        )
        return Sparse(entries, backend.accum_dtype, *self.coding.dense(key))
