"""SciPy's sparse arrays, whose compiled loops do nearly all of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from xpfit._backend.base import Backend
from xpfit._backend.sparse import SparseArray, matrix_shape

#: Up to this many columns, SciPy multiplies them faster one by one.
_FEW_COLUMNS = 4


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
    sparse_share = 1 / 16

    def __init__(self, backend: Backend, native: Any) -> None:
        self.backend, self.native, self.shape = backend, native, native.shape

    @property
    def values(self) -> Any:  # type: ignore[override]
        return self.native.data

    @property
    def columns(self) -> Any:  # type: ignore[override]
        return self.native.indices

    @property
    def starts(self) -> Any:
        return self.native.indptr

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
        return unchecked(csc_array, self.shape[::-1], self.values, self.columns, self.starts)

    def _gram_by_pairs(self, weights: Any) -> Any:
        weighted = self
        if weights is not None:
            weighted = self.with_values(self.values * weights[:, 0].repeat(np.diff(self.starts)))
        return (self.transposed.native @ weighted.native).toarray()

    def to_dense(self) -> Any:
        return self.native.toarray()

    def above(self, others: list[Any]) -> ScipySparse:
        return self._like(vstack([part.native for part in (self, *others)], "csr"))

    def with_values(self, values: Any) -> ScipySparse:
        return self._of(values, self.columns, self.starts)

    def without_zeros(self) -> ScipySparse:
        if self.values.all():
            return self
        native = self.native.copy()
        native.eliminate_zeros()
        return self._like(native)

    def take_columns(self, index: Any) -> ScipySparse:
        return self._like(self.native[:, index])

    def take_rows(self, index: Any) -> ScipySparse:
        return self._like(self.native[index])

    def slice_rows(self, start: int, count: int) -> ScipySparse:
        starts = self.starts[start : start + count + 1]
        entries = slice(starts[0], starts[-1])
        return self._of(self.values[entries], self.columns[entries], starts - starts[0])

    @functools.cached_property
    def transposed(self) -> ScipySparse:
        return self._like(self._by_columns.tocsr())

    def _of(self, values: Any, columns: Any, starts: Any) -> ScipySparse:
        shape = len(starts) - 1, self.shape[1]
        return self._like(unchecked(csr_array, shape, values, columns, starts))

    def _like(self, native: Any) -> ScipySparse:
        return ScipySparse(self.backend, native)


def unchecked(kind: Any, shape: tuple[int, int], *arrays: Any) -> Any:
    """Of the very arrays. SciPy's constructor would read them, and may copy them."""
    native = kind(shape)
    native.data, native.indices, native.indptr = arrays
    return native


def _product(multiply: Callable[[Any], Any], right: Any) -> Any:
    if not 1 < right.shape[1] <= _FEW_COLUMNS:
        return multiply(right)
    return np.column_stack([multiply(column) for column in right.T])
