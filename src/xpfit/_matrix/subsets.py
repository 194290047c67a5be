"""Views of any design matrix, such as some of its rows. Nothing is copied until a block is read."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xpfit._backend import Backend, batch_shape
from xpfit._linalg.tolerances import Precision
from xpfit._matrix.base import Dense, DesignMatrix, RowRange, Rows, row_indices
from xpfit._types import Array, DType, Operand, Shape


@dataclass(frozen=True)
class Wrapper(DesignMatrix):
    """Is as the matrix within it, in all that a subclass does not override."""

    inner: DesignMatrix

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    @property
    def dtype(self) -> DType:
        return self.inner.dtype

    @property
    def is_computed(self) -> bool:
        return self.inner.is_computed

    @property
    def columns_read(self) -> int:
        return self.inner.columns_read

    @property
    def row_entries(self) -> int | None:
        return self.inner.row_entries

    @property
    def is_whole(self) -> bool:
        return self.inner.is_whole

    def input_eps(self, precision: Precision) -> Operand:
        return self.inner.input_eps(precision)


@dataclass(frozen=True)
class Densified(Wrapper):
    """With dense blocks, which are therefore short, for work on the values themselves."""

    @property
    def row_entries(self) -> None:
        return None

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        return Dense(self.inner.row_block(backend, rows, dtype).to_dense(backend))


@dataclass(frozen=True)
class RowSubset(Wrapper):
    rows: Rows

    @property
    def shape(self) -> Shape:
        *batch, _, n_columns = self.inner.shape
        n_rows = self.rows.length if isinstance(self.rows, RowRange) else self.rows.shape[0]
        return (*batch, n_rows, n_columns)

    def without_terms(self) -> DesignMatrix:
        return replace(self, inner=self.inner.without_terms())

    def locate(self, backend: Backend, rows: Rows) -> Rows:
        """Where these rows of the subset are in the whole."""
        own = self.rows
        if isinstance(own, RowRange) and isinstance(rows, RowRange):
            return RowRange(own.start + rows.start, rows.length)
        rows = row_indices(backend, rows)
        return rows + own.start if isinstance(own, RowRange) else backend.xp.take(own, rows)

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        return self.inner.row_block(backend, self.locate(backend, rows), dtype)


@dataclass(frozen=True)
class ColumnSubset(Wrapper):
    #: (..., 1, m): each problem of a batch may take its own.
    index: Array

    @property
    def shape(self) -> Shape:
        return (*batch_shape(self.inner, self.index), self.inner.shape[-2], self.index.shape[-1])

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        return self.inner.row_block(backend, rows, dtype).take_columns(backend, self.index)
