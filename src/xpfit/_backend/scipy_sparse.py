"""SciPy's sparse arrays, whose compiled loops do nearly all of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from xpfit._backend.base import Backend
from xpfit._backend.sparse import SparseArray, matrix_shape

#: Up to this many columns, SciPy multiplies them faster one by one.
_FEW_COLUMNS = 4
#: Rows of up to this many entries have few enough pairs.
_SHORT_ROW = 16


def read(backend: Backend, X: Any) -> ScipySparse:
    """Of any format. Its arrays are shared where they can be, and never written to."""
    compressed = X.reshape(matrix_shape(X.shape)).tocsr()
    own = csr_array((compressed.data, compressed.indices, compressed.indptr), compressed.shape)
    if not own.has_canonical_format:
        own = own.copy()
        own.sum_duplicates()
    own.data = backend.upcast(own.data)
    return ScipySparse(backend, own)


class ScipySparse(SparseArray):
    values: Any
    columns: Any
    starts: Any
    sparse_share = 1 / 16

    def __init__(self, backend: Backend, native: Any) -> None:
        self.backend, self.native, self.shape = backend, native, native.shape
        self.values, self.columns, self.starts = native.data, native.indices, native.indptr

    @functools.cached_property
    def rows(self) -> Any:  # type: ignore[override]
        return np.arange(self.shape[0]).repeat(np.diff(self.starts))

    def max_at(self, values: Any, positions: Any, size: int) -> Any:
        np.maximum.at(largest := np.zeros(size), positions, values)
        return largest

    def matmul(self, right: Any) -> Any:
        return _product(self.native.dot, right)

    def rmatmul(self, right: Any) -> Any:
        return _product(self._by_columns.dot, right)

    @functools.cached_property
    def _by_columns(self) -> Any:
        """The transpose, in the same arrays."""
        native = csc_array(self.shape[::-1])
        native.data, native.indices, native.indptr = self.values, self.columns, self.starts
        return native

    def _gram_by_pairs(self, weights: Any) -> Any:
        if (lengths := np.diff(self.starts)).min() == lengths.max() <= _SHORT_ROW:
            return self._gram_of_equal_rows(weights)
        weighted = self
        if weights is not None:
            weighted = self.with_values(self.values * weights[:, 0].repeat(np.diff(self.starts)))
        return (self.transposed.native @ weighted.native).toarray()

    def _gram_of_equal_rows(self, weights: Any) -> Any:
        """As factors give them. Each pair of places in a row is then one count by position."""
        n_rows, size = self.shape
        values, columns = [one.reshape(n_rows, -1).T.copy() for one in (self.values, self.columns)]
        weighted = values if weights is None else values * weights.T
        half, starts = np.zeros(size * size), columns * np.intp(size)
        for at in range(1, len(values)):
            np.add.at(
                half, (starts[at] + columns[:at]).ravel(), (weighted[at] * values[:at]).ravel()
            )
        gram = half.reshape(size, size) + half.reshape(size, size).T
        gram.ravel()[:: size + 1] = np.bincount(columns.ravel(), (weighted * values).ravel(), size)
        return gram

    def to_dense(self) -> Any:
        return self.native.toarray()

    def above(self, others: list[Self]) -> Self:
        return self._like(vstack([part.native for part in (self, *others)], "csr"))

    def with_values(self, values: Any) -> Self:
        return self._of(values, self.columns, self.starts)

    def without_zeros(self) -> Self:
        if self.values.all():
            return self
        native = self.native.copy()
        native.eliminate_zeros()
        return self._like(native)

    def take_columns(self, index: Any) -> Self:
        return self._like(self.native[:, index])

    def take_rows(self, index: Any) -> Self:
        return self._like(self.native[index])

    def slice_rows(self, start: int, count: int) -> Self:
        starts = self.starts[start : start + count + 1]
        entries = slice(starts[0], starts[-1])
        return self._of(self.values[entries], self.columns[entries], starts - starts[0])

    @functools.cached_property
    def transposed(self) -> Self:
        return self._like(self._by_columns.tocsr())

    def _of(self, values: Any, columns: Any, starts: Any) -> Self:
        """Of the very arrays. SciPy's constructor would copy one that is part of a larger."""
        native = csr_array((len(starts) - 1, self.shape[1]))
        native.data, native.indices, native.indptr = values, columns, starts
        return self._like(native)

    def _like(self, native: Any) -> Self:
        return type(self)(self.backend, native)


def _product(multiply: Callable[[Any], Any], right: Any) -> Any:
    if not 1 < right.shape[1] <= _FEW_COLUMNS:
        return multiply(right)
    return np.column_stack([multiply(column) for column in right.T])
