"""The columns of a formula's products. Those that hold a factor are sparse."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from xpfit._backend import HOST
from xpfit._formula.variables import Column
from xpfit._inputs.columns import MOST_PRODUCTS, Field, SparseColumn
from xpfit._inputs.limits import check_size
from xpfit._types import HostArray


def multiplied(parts: list[list[Column]], name: str, n_rows: int) -> list[Column]:
    """Each column of each part times each of the others. The first part varies fastest."""
    if len(parts) == 1:
        return parts[0]
    labels = [[label for field, _ in part for label in field.labels] for part in parts]
    if (count := math.prod(map(len, labels))) > MOST_PRODUCTS:
        raise ValueError(
            f"{name} has {count:,} columns, above the limit of {MOST_PRODUCTS:,}. Merge rare levels, "
            "or absorb it."
        )
    if not count:
        return []
    is_factor = [part[0][0].levels is not None for part in parts]
    numeric = [at for at in range(len(parts)) if not is_factor[at]]
    check_size(HOST, n_rows * math.prod(len(parts[at]) for at in numeric), name, "Simplify it")
    factors = [part[0] for part in itertools.compress(parts, is_factor)]
    cells = _Cells(factors) if factors else None

    @functools.cache
    def numbers(choice: tuple[int, ...]) -> HostArray:
        arrays = [parts[at][own][1][:] for at, own in zip(numeric, choice, strict=True)]
        with np.errstate(all="ignore"):  # a later error names the row
            return functools.reduce(np.multiply, arrays, np.ones(n_rows))

    columns = []
    for backward in itertools.product(*[range(len(own)) for own in reversed(labels)]):
        choice = backward[::-1]
        values = numbers(tuple(choice[at] for at in numeric))
        if cells is not None:
            values = cells.column(tuple(itertools.compress(choice, is_factor)), values)
        columns.append((Field(":".join(map(list.__getitem__, labels, choice))), values))
    return columns


class _Cells:
    """The rows of each combination of some factors' indicators."""

    def __init__(self, factors: list[Column]) -> None:
        self._shape = tuple(len(field.labels) for field, _ in factors)
        least, count = np.min([codes for _, codes in factors], axis=0), math.prod(self._shape)
        cell = np.ravel_multi_index([codes - 1 for _, codes in factors], self._shape, mode="clip")
        # A row at a reference level is in no cell. One that lacks a level is NaN in the first.
        self._is_gap = least < 0
        cell = np.where(least > 0, cell, np.where(self._is_gap, 0, count))
        self._rows = np.argsort(cell.astype(np.min_scalar_type(count)), kind="stable")
        self._ends = np.cumsum([0, *np.bincount(cell, minlength=count)])

    def column(self, indicators: tuple[int, ...], values: HostArray) -> SparseColumn:
        cell = np.ravel_multi_index(indicators, self._shape)
        rows = self._rows[self._ends[cell] : self._ends[cell + 1]]
        return SparseColumn(rows, np.where(self._is_gap[rows], np.nan, values[rows]), len(values))
