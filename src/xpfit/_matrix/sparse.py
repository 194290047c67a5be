"""A sparse matrix, which is centred after its products: (X − shift)·v = X·v − shift·v.

That cancels only in a column that is far from zero beside its spread. If a share p of the weight has
an entry there, mean² ≤ p·(mean² + variance). So up to a half, at most one bit is lost. Any fuller
column is held as a dense one and centred beforehand, which for equal weights takes no more memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from xpfit._backend import Backend
from xpfit._backend.sparse import SparseArray, slots_of
from xpfit._inputs.limits import check_size
from xpfit._linalg.compensated import split_at_integers
from xpfit._linalg.tolerances import Precision
from xpfit._matrix.base import Dense, DesignMatrix, RowRange, Rows, rounding_of, select_rows
from xpfit._types import Array, DType, Operand, Shape

#: The share of the weight above which a column is held as a dense one.
_FULL = 1 / 2


@dataclass(frozen=True)
class Sparse(DesignMatrix):
    """Its values are in the accumulation dtype, whatever `stored` type they came in."""

    entries: SparseArray
    stored: DType
    #: The columns that are held as dense, (n, m), and their positions. Their entries are zero.
    dense: Array | None = None
    positions: Array | None = None
    #: A row that is yet to be subtracted. It is zero in the dense columns.
    shift: Array | None = None
    #: Whether `weighed` has seen exactly these rows.
    is_weighed: bool = False
    #: As for `Dense`.
    stored_eps: Operand | None = None

    @property
    def shape(self) -> Shape:
        return self.entries.shape

    @property
    def dtype(self) -> DType:
        return self.stored

    @property
    def is_computed(self) -> bool:
        return False

    @property
    def row_entries(self) -> int:
        n_dense = 0 if self.dense is None else self.dense.shape[1]
        return n_dense + self.entries.n_entries // max(1, self.shape[0]) + 1

    @property
    def is_whole(self) -> bool:
        return True

    @property
    def any_array(self) -> Array:
        return self.entries.values

    def input_eps(self, precision: Precision) -> Operand:
        return rounding_of(precision, self.stored) if self.stored_eps is None else self.stored_eps

    # Other matrices

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        if not isinstance(rows, RowRange):
            entries = self.entries.take_rows(rows)
        elif rows.length < self.shape[0]:
            entries = self.entries.slice_rows(*rows)
        else:
            return self
        dense = None if self.dense is None else select_rows(backend, self.dense, rows)
        return replace(self, entries=entries, dense=dense, is_weighed=False)

    def take_columns(self, backend: Backend, index: Array) -> DesignMatrix:
        if math.prod(index.shape[:-1]) > 1:
            return super().take_columns(backend, index)
        xp, index = backend.xp, backend.xp.reshape(index, (1, -1))
        shift = None if self.shift is None else backend.gather(self.shift, index, -1)
        entries = self.entries.take_columns(index[0, :])
        taken = Sparse(entries, self.stored, shift=shift, is_weighed=self.is_weighed)
        if self.dense is None or self.positions is None:
            return taken
        slots = xp.take(slots_of(backend, self.positions, self.shape[1]), index[0, :])
        positions = xp.nonzero(slots >= 0)[0]
        slots = xp.take(slots, positions)
        return taken._with_dense(backend, xp.take(self.dense, slots, axis=1), positions)

    def astype(self, backend: Backend, dtype: DType) -> DesignMatrix:
        return self if self.stored == dtype else replace(self, stored=dtype)

    def centred(self, backend: Backend, scale: Array | None, shift: Array | None) -> DesignMatrix:
        entries, dense, later = self.entries, self.dense, self.shift
        if scale is not None:
            entries = entries.with_values(entries.values / entries.by_column(scale))
            dense = None if dense is None else dense / self._of_dense(backend, scale)
            later = None if later is None else later / scale
        if shift is not None:
            if dense is not None:
                dense = backend.minus_row(dense, self._of_dense(backend, shift))
                shift = self._put(backend, shift.mT, 0 * dense[:1, :].mT).mT
            later = shift if later is None else later + shift
        return replace(self, entries=entries, dense=dense, shift=later)

    def weighed(self, backend: Backend, weights: Array | None, has_zeros: bool) -> DesignMatrix:
        """Absent rows become zero, and the columns that most of the weight has become dense."""
        if self.is_weighed:
            return self
        xp, entries, dense = backend.xp, self.entries, self.dense
        if weights is not None and has_zeros:
            entries = entries.zeroed(xp.take(weights[:, 0] == 0, entries.rows))
            dense = None if dense is None else xp.where(weights != 0, dense, 0.0)
        is_full = entries.column_weights(weights) > _FULL * self._total(backend, weights)
        weighed = replace(self, entries=entries, dense=dense, is_weighed=True)
        if not backend.any(is_full):
            return weighed
        positions, shift = backend.positions(is_full)[:, 0], self.shift
        columns, rest = entries.split_columns(is_full)
        if shift is not None:
            columns = columns - xp.take(shift, positions, axis=1)
            shift = xp.where(is_full.mT, 0.0, shift)
        return replace(weighed, entries=rest, shift=shift)._with_dense(backend, columns, positions)

    def split(self, backend: Backend, grid: Array) -> tuple[DesignMatrix, DesignMatrix]:
        steps = self.centred(backend, grid, None)
        assert isinstance(steps, Sparse) and steps.shift is None
        values = split_at_integers(backend, steps.entries.values)
        dense = (None, None) if steps.dense is None else split_at_integers(backend, steps.dense)
        head, tail = [
            replace(steps, entries=steps.entries.with_values(own), dense=columns)
            for own, columns in zip(values, dense, strict=True)
        ]
        return head, tail

    def to_dense(self, backend: Backend) -> Array:
        request = "As dense ones, {:,} sparse rows of {:,} columns".format(*self.shape)
        check_size(backend, math.prod(self.shape), request, "Use fewer columns")
        values = self.entries.to_dense()
        if self.dense is not None:
            values = self._put(backend, values.mT, self.dense.mT).mT
        return values if self.shift is None else values - self.shift

    # Products

    def matvec(self, backend: Backend, coef: Array) -> Array:
        def product(coef: Array) -> Array:
            values = self.entries.matmul(coef)
            if self.dense is not None:
                values += backend.products.matmul(self.dense, self._of_dense(backend, coef.mT).mT)
            if self.shift is not None:
                values -= self.shift @ coef
            return values

        return _side_by_side(backend, product, coef)

    def rmatvec(self, backend: Backend, values: Array) -> Array:
        def product(values: Array) -> Array:
            sums = self.entries.rmatmul(values)
            if self.shift is not None:
                sums -= self.shift.mT * backend.products.column_sums(values)
            if self.dense is None:
                return sums
            return self._put(backend, sums, backend.products.crossprod(self.dense, values))

        return _side_by_side(backend, product, values)

    def column_moments(
        self, backend: Backend, weights: Array | None, order: Literal[1, 2]
    ) -> Array:
        entries = self.entries
        if order == 2:
            entries = entries.with_values(entries.values * entries.values)
        sums = entries.column_sums(weights)
        if self.shift is not None and order == 1:
            sums -= self.shift.mT * self._total(backend, weights)
        elif self.shift is not None:
            sums -= 2 * self.shift.mT * self._about_half_shift(backend, weights)
        if self.dense is None:
            return sums.mT
        dense = Dense(self.dense).column_moments(backend, weights, order)
        return self._put(backend, sums, dense.mT).mT

    def gram(self, backend: Backend, weights: Array | None) -> Array:
        gram = self.entries.gram(weights)
        if self.shift is not None and backend.any(self.shift != 0):
            shift, sums = self.shift.mT, self._about_half_shift(backend, weights)
            gram -= backend.concat([shift, sums], -1) @ backend.concat([sums, shift], -1).mT
        if self.dense is None:
            return gram
        strip = self.rmatvec(backend, self.dense if weights is None else weights * self.dense).mT
        return self._put(backend, self._put(backend, gram, strip).mT, strip)

    def outer_gram(self, backend: Backend, scale: Array) -> Array:
        """X·diag(scale²)·Xᵀ."""
        if scale.ndim > 2:
            return backend.linalg.one_by_one(lambda own: self.outer_gram(backend, own), scale)
        squares, entries = scale * scale, self.entries
        gram = entries.transposed.gram(squares)
        if self.shift is not None:
            weighted = squares * self.shift.mT
            along = entries.matmul(weighted) - self.shift @ weighted / 2
            gram -= along + along.mT
        if self.dense is None:
            return gram
        scaled = self.dense * self._of_dense(backend, scale.mT)
        return gram + scaled @ scaled.mT

    def _about_half_shift(self, backend: Backend, weights: Array | None) -> Array:
        """m = Σ w·(x − shift / 2), for which Σ w·(x − shift)² = Σ w·x² − 2·shift·m."""
        assert self.shift is not None
        return self.entries.column_sums(weights) - self.shift.mT * (
            self._total(backend, weights) / 2
        )

    def _total(self, backend: Backend, weights: Array | None) -> Operand:
        return float(self.shape[0]) if weights is None else backend.sum(weights)

    # Its values

    def largest(self, backend: Backend, weights: Array | None) -> Array:
        """Each column of a weighed block has zeros among the rows that count."""
        xp, entries, shift = backend.xp, self.entries, self.shift
        sizes = xp.abs(
            entries.values if shift is None else entries.values - entries.by_column(shift)
        )
        largest = entries.max_at(sizes, entries.columns, self.shape[1])[:, None]
        largest = largest if shift is None else xp.maximum(largest, xp.abs(shift.mT))
        largest = xp.where(xp.isnan(largest), math.inf, largest)
        if self.dense is None:
            return largest.mT
        return self._put(backend, largest, Dense(self.dense).largest(backend, weights).mT).mT

    def any_in_row(self, backend: Backend, test: Callable[[Array], Array]) -> Array:
        entries = self.entries
        found = entries.with_values(backend.upcast(test(entries.values)))
        flags = found.matmul(backend.full((self.shape[1], 1), 1)) > 0
        return flags if self.dense is None else flags | Dense(self.dense).any_in_row(backend, test)

    # The dense columns

    def _of_dense(self, backend: Backend, rows: Array) -> Array:
        return backend.xp.take(rows, self.positions, axis=1)

    def _put(self, backend: Backend, matrix: Array, rows: Array) -> Array:
        """With these rows for the dense columns, where `matrix` has a row for every column."""
        assert self.positions is not None
        return backend.scatter(matrix, self.positions[:, None], rows)

    def _with_dense(self, backend: Backend, columns: Array, positions: Array) -> Sparse:
        if not positions.shape[0]:
            return self
        if self.dense is not None and self.positions is not None:
            columns = backend.xp.concat([self.dense, columns], axis=1)
            positions = backend.xp.concat([self.positions, positions])
        return replace(self, dense=columns, positions=positions)


def stacked(backend: Backend, parts: list[Sparse]) -> Sparse:
    """Of matrices as they were read."""
    is_uniform = len({part.stored for part in parts}) == 1
    entries = parts[0].entries.above([part.entries for part in parts[1:]])
    return Sparse(entries, parts[0].stored if is_uniform else backend.accum_dtype)


def _side_by_side(backend: Backend, product: Callable[[Array], Array], right: Array) -> Array:
    """The right sides of a batch become the columns of one product."""
    return product(right) if right.ndim == 2 else backend.products.as_columns(product, right)
