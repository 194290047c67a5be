"""A sparse matrix, (n, d), as its entries in the order of their rows. No place has two.

The standard has no sparse arrays, so all is built on `Backend.add_at`. An adapter overrides what its
library does faster. Shapes depend on the values, so nothing here can be traced.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

from xpfit._types import Array

if TYPE_CHECKING:
    from xpfit._backend.base import Backend


class SparseArray:
    #: A compiled program cannot hold it.
    opaque = True
    #: Above this share of entries, dense blocks give the Gram matrix sooner.
    sparse_share = 1 / 50

    def __init__(
        self, backend: Backend, values: Array, rows: Array, columns: Array, shape: tuple[int, int]
    ) -> None:
        """Three vectors with an item for each entry. The values are in the accumulation dtype."""
        self.backend, self.shape = backend, shape
        self.values, self.rows, self.columns = values, rows, columns

    def max_at(self, values: Array, positions: Array, size: int) -> Array:
        """For each of `size` positions, the largest of the values that are at it, and at least zero."""
        raise NotImplementedError

    # Products

    def matmul(self, right: Array) -> Array:
        """With a dense (d, k)."""
        return self._product(right, self.columns, self.rows, self.shape[0])

    def rmatmul(self, right: Array) -> Array:
        """Its transpose with a dense (n, k)."""
        return self._product(right, self.rows, self.columns, self.shape[1])

    def _product(self, right: Array, source: Array, target: Array, size: int) -> Array:
        xp = self.backend.xp
        terms = (self.values * xp.take(column, source) for column in xp.unstack(right, axis=1))
        return xp.stack([self.backend.add_at(one, target, size) for one in terms], axis=1)

    def gram(self, weights: Array | None) -> Array:
        """selfᵀ·diag(weights)·self, as a dense matrix."""
        backend, (n_rows, n_columns) = self.backend, self.shape
        if self.n_entries < self.sparse_share * n_rows * n_columns:
            return self._gram_by_pairs(weights)

        def of_block(start: int, count: int) -> Array:
            own = None if weights is None else backend.slice_rows(weights, start, count)
            block = self.slice_rows(start, count).to_dense()
            return backend.products.gram(block, own)

        size = max(backend.sizes.gram_rows, n_columns)
        return backend.flow.reduce_blocks(of_block, n_rows, size)

    def _gram_by_pairs(self, weights: Array | None) -> Array:
        """Each step pairs every entry with a later one of its row."""
        xp, n_columns = self.backend.xp, self.shape[1]
        weighted = self.values
        if weights is not None:
            weighted = weighted * xp.take(weights[:, 0], self.rows)
        ahead = xp.take(self.starts[1:], self.rows) - self.backend.arange(self.n_entries)
        half = self.backend.full((n_columns**2,), 0)
        for distance in range(int(xp.max(ahead)) if self.n_entries else 0):
            values, columns = [xp.roll(one, -distance) for one in (self.values, self.columns)]
            terms = xp.where(distance < ahead, weighted * values, 0.0)
            terms = terms if distance else terms / 2
            half = half + self.backend.add_at(
                terms, self.columns * n_columns + columns, n_columns**2
            )
        half = xp.reshape(half, (n_columns, n_columns))
        return half + half.mT

    def to_dense(self) -> Array:
        n_rows, n_columns = self.shape
        flat = self.backend.add_at(
            self.values, self.rows * n_columns + self.columns, n_rows * n_columns
        )
        return self.backend.xp.reshape(flat, self.shape)

    # Its structure

    @property
    def n_entries(self) -> int:
        return self.values.shape[0]

    @functools.cached_property
    def starts(self) -> Array:
        """Where each row's entries begin, and then where the last one's end."""
        return self.backend.xp.searchsorted(self.rows, self.backend.arange(self.shape[0] + 1))

    @property
    def is_binary(self) -> bool:
        return self.backend.all(self.values * self.values == self.values)

    def column_sums(self, weights: Array | None) -> Array:
        """A new array, which the caller may write to."""
        return 1.0 * self._plain_sums if weights is None else self.rmatmul(weights)

    @functools.cached_property
    def _plain_sums(self) -> Array:
        """The means, the variances and the Gram matrix all ask for them."""
        return self.rmatmul(self.backend.full((self.shape[0], 1), 1))

    def column_weights(self, weights: Array | None) -> Array:
        """For each column, the sum of the weights of the rows that are not zero in it."""
        return self.with_values(self.backend.upcast(self.values != 0)).column_sums(weights)

    def by_column(self, row: Array) -> Array:
        """For each entry, the item of a (1, d) that is in its column."""
        return self.backend.xp.take(row[0, :], self.columns)

    # Other matrices

    def copy(self) -> SparseArray:
        return self.take_rows(self.backend.arange(self.shape[0]))

    def above(self, others: list[SparseArray]) -> SparseArray:
        """With their rows after its own."""
        xp, parts = self.backend.xp, [self, *others]
        *firsts, n_rows = itertools.accumulate([part.shape[0] for part in parts], initial=0)
        rows = xp.concat([part.rows + first for part, first in zip(parts, firsts, strict=True)])
        values, columns = (
            xp.concat([one.values for one in parts]),
            xp.concat([one.columns for one in parts]),
        )
        return type(self)(self.backend, values, rows, columns, (n_rows, self.shape[1]))

    def with_values(self, values: Array) -> SparseArray:
        return type(self)(self.backend, values, self.rows, self.columns, self.shape)

    def zeroed(self, mask: Array) -> SparseArray:
        """With zeros for the entries that this vector flags."""
        return self.with_values(self.backend.xp.where(mask, 0.0, self.values))

    def without_zeros(self) -> SparseArray:
        return self._picked(
            self.backend.xp.nonzero(self.values != 0)[0], self.columns, self.shape[1]
        )

    def take_columns(self, index: Array) -> SparseArray:
        """At a vector of distinct positions."""
        xp = self.backend.xp
        columns = xp.take(slots_of(self.backend, index, self.shape[1]), self.columns)
        return self._picked(xp.nonzero(columns >= 0)[0], columns, index.shape[0])

    def split_columns(self, is_taken: Array) -> tuple[Array, SparseArray]:
        """The columns that a (d, 1) flags, as a dense matrix, and itself with zeros in them."""
        taken = self.take_columns(self.backend.positions(is_taken)[:, 0]).to_dense()
        return taken, self.zeroed(self.by_column(is_taken.mT))

    def _picked(self, entries: Array, columns: Array, n_columns: int) -> SparseArray:
        values, rows, columns = self._take(entries, self.values, self.rows, columns)
        return type(self)(self.backend, values, rows, columns, (self.shape[0], n_columns))

    def take_rows(self, index: Array) -> SparseArray:
        """At a vector of positions, which may repeat."""
        backend, xp, count = self.backend, self.backend.xp, index.shape[0]
        first = xp.take(self.starts, index)
        lengths = xp.take(self.starts, index + 1) - first
        rows = xp.repeat(backend.arange(count), lengths)
        moves = first - (xp.cumulative_sum(lengths) - lengths)
        entries = backend.arange(rows.shape[0]) + xp.take(moves, rows)
        values, columns = self._take(entries, self.values, self.columns)
        return type(self)(backend, values, rows, columns, (count, self.shape[1]))

    def slice_rows(self, start: int, count: int) -> SparseArray:
        return self.take_rows(self.backend.arange(count) + start)

    @functools.cached_property
    def transposed(self) -> SparseArray:
        order = self.backend.xp.argsort(self.columns, stable=True)
        values, rows, columns = self._take(order, self.values, self.columns, self.rows)
        return type(self)(self.backend, values, rows, columns, (self.shape[1], self.shape[0]))

    def _take(self, entries: Array, *vectors: Array) -> list[Array]:
        return [self.backend.xp.take(vector, entries) for vector in vectors]


def slots_of(backend: Backend, index: Array, size: int) -> Array:
    """For each of `size` positions, where it stands in a vector of distinct ones, or −1."""
    numbers = backend.upcast(backend.arange(index.shape[0]) + 1)
    return backend.cast(backend.add_at(numbers, index, size), backend.index_dtype) - 1


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Of a caller's sparse X. A vector is one column."""
    if len(shape) not in (1, 2):
        raise ValueError(f"A sparse X must be (n,) or (n, d), but has shape {tuple(shape)}.")
    return shape[0], shape[1] if len(shape) == 2 else 1
