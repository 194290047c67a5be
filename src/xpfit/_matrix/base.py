"""What the rest of xpfit may ask of a design matrix X, (..., n, d), and its plain dense form.

X is only ever read a block of rows at a time. A block is a design matrix too, and the products are
taken of blocks. So a new kind needs only `shape`, `dtype` and a `row_block` that gives a `Dense`.

A kind with structure gives blocks of its own kind instead. It must then override `to_dense`, and may
override any product. Each block first goes through `astype`, `centred` and `weighed`. They make it
dense, where they have anything to do, unless they are overridden too.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, NamedTuple

from xpfit._backend import Backend, Node, is_array, is_shared, leaves
from xpfit._inputs.arrays import result_dtype
from xpfit._linalg.compensated import split_at_integers
from xpfit._linalg.tolerances import Precision
from xpfit._types import Array, DType, Index, Operand, Shape


class RowRange(NamedTuple):
    start: Index
    length: int


#: Consecutive rows, or those at a vector of positions. A kind must take both, and under JAX even
#: `start` may be traced, so read them through `select_rows` or `row_indices`.
Rows = RowRange | Array


def row_indices(backend: Backend, rows: Rows) -> Array:
    return backend.arange(rows.length) + rows.start if isinstance(rows, RowRange) else rows


def host_key(rows: Rows) -> Any:
    """As an index into NumPy arrays."""
    return slice(rows.start, rows.start + rows.length) if isinstance(rows, RowRange) else rows


def select_rows(backend: Backend, array: Array, rows: Rows) -> Array:
    """Of an array with at least two axes. A range is a view, where the library has views."""
    if not isinstance(rows, RowRange):
        return backend.take_rows(array, rows)
    return array if rows.length == array.shape[-2] else backend.slice_rows(array, *rows)


class DesignMatrix(Node, ABC):
    """Subclasses are frozen dataclasses. Their arrays are fields, with at most two axes of their own."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> DType:
        """The type of its entries. Results are float32 for that or less, and else float64."""

    @abstractmethod
    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        """These rows. Entries that are computed are computed in `dtype`; stored ones need no cast."""

    @property
    def is_computed(self) -> bool:
        """Whether its entries are computed as they are read, so that reading costs and rounds."""
        return True

    @property
    def columns_read(self) -> int:
        """How wide the rows are that a block is made from."""
        return self.shape[-1]

    @property
    def row_entries(self) -> int | None:
        """If its blocks are sparse, how many values a row holds on average. They are then far longer."""
        return None

    @property
    def is_whole(self) -> bool:
        """Whether it is sparse and at hand as one block, so that any shorter one would be a copy."""
        return False

    def input_eps(self, precision: Precision) -> Operand:
        """The relative error that its entries may carry: one number, or a column with one each."""
        return precision.eps

    @property
    def any_array(self) -> Any:
        """One of its arrays, to tell its device by."""
        return next(filter(is_array, leaves(self)), None)

    def without_terms(self) -> DesignMatrix:
        return self

    def to_dense(self, backend: Backend) -> Array:
        everything = RowRange(0, self.shape[-2])
        block = self.row_block(backend, everything, result_dtype(backend, self))
        if type(block) is type(self):
            raise TypeError(
                f"{type(self).__name__} gives blocks of its own kind, so it needs to_dense."
            )
        return block.to_dense(backend)

    def matvec(self, backend: Backend, coef: Array) -> Array:
        """X·coef."""
        return backend.products.matmul(self.to_dense(backend), coef)

    def rmatvec(self, backend: Backend, values: Array) -> Array:
        """Xᵀ·values. This and the other sums over rows are in the accumulation dtype."""
        return backend.products.crossprod(self.to_dense(backend), values)

    def gram(self, backend: Backend, weights: Array | None) -> Array:
        """Xᵀ·diag(weights)·X. Only its upper triangle is used."""
        return backend.products.upper_gram(self.to_dense(backend), weights)

    def column_moments(
        self, backend: Backend, weights: Array | None, order: Literal[1, 2]
    ) -> Array:
        """The weighted sum of each column, or of its squares, as a row."""
        x = self.to_dense(backend)
        if order == 1:
            return backend.products.column_sums(x, weights)
        return backend.products.column_dots(x if weights is None else weights * x, x)

    def largest(self, backend: Backend, weights: Array | None) -> Array:
        """The largest magnitude in each column, among the rows that count. NaN counts as infinite."""
        xp, sizes = backend.xp, backend.xp.abs(self.to_dense(backend))
        largest = backend.max(sizes if weights is None else xp.where(weights != 0, sizes, 0.0))
        return xp.where(xp.isnan(largest), math.inf, largest)

    def any_in_row(self, backend: Backend, test: Callable[[Array], Array]) -> Array:
        """Whether a value passes a test that zero fails, as a column."""
        return backend.xp.any(test(self.to_dense(backend)), axis=-1, keepdims=True)

    def take_columns(self, backend: Backend, index: Array) -> DesignMatrix:
        """Those at `index`, (..., 1, m)."""
        return Dense(backend.gather(self.to_dense(backend), index, -1))

    def astype(self, backend: Backend, dtype: DType) -> DesignMatrix:
        return self if self.dtype == dtype else Dense(backend.cast(self.to_dense(backend), dtype))

    def centred(self, backend: Backend, scale: Array | None, shift: Array | None) -> DesignMatrix:
        """X / scale − shift, in its own type. Centring before a product keeps its digits."""
        x = self.to_dense(backend)
        x = x if scale is None else x / backend.cast(scale, x.dtype)
        return Dense(x if shift is None else backend.minus_row(x, backend.cast(shift, x.dtype)))

    def weighed(self, backend: Backend, weights: Array | None, has_zeros: bool) -> DesignMatrix:
        """Fit for sums with these weights. A row of weight zero is absent, and may hold anything."""
        if weights is None or not has_zeros:
            return self
        xp, x, counts = backend.xp, self.to_dense(backend), weights != 0
        is_moderate = xp.abs(x) < 1 / backend.eps(x.dtype)  # they stay, for a derivative
        if not backend.traced and is_shared(x, weights):
            # Problems go on sharing X, unless one of them needs a value that another must not see.
            if backend.all(is_moderate):
                return self
            if not backend.any(counts & ~xp.all(is_moderate, axis=-1, keepdims=True)):
                return Dense(xp.where(is_moderate, x, 0.0))
        return Dense(xp.where(counts | is_moderate, x, 0.0))

    def split(self, backend: Backend, grid: Array) -> tuple[DesignMatrix, DesignMatrix]:
        """X / grid, as the nearest whole numbers and the rest."""
        head, tail = split_at_integers(backend, self.to_dense(backend) * (1 / grid))
        return Dense(head), Dense(tail)


def check_kind(backend: Backend, X: DesignMatrix) -> DesignMatrix:
    """One that is passed as X is tried on a row, so that a mistake in it is named."""
    name, wanted = type(X).__name__, (*X.shape[:-2], min(1, X.shape[-2]), X.shape[-1])
    if not is_dataclass(X):
        raise TypeError(f"{name} must be a dataclass, with its arrays as fields.")
    block = X.row_block(backend, backend.arange(wanted[-2]), result_dtype(backend, X))
    if not isinstance(block, DesignMatrix):
        raise TypeError(f"{name}.row_block must give a DesignMatrix. Wrap an array in Dense.")
    if tuple(block.shape) != wanted:
        raise ValueError(f"{name}.row_block gave shape {tuple(block.shape)} in place of {wanted}.")
    return X


@dataclass(frozen=True)
class Dense(DesignMatrix):
    """An array of any real type. It is never copied whole, and never written to."""

    values: Array
    #: The relative rounding of each column, if its type no longer shows it.
    stored_eps: Operand | None = None

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def is_computed(self) -> bool:
        return False

    @property
    def any_array(self) -> Array:
        return self.values

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        values = select_rows(backend, self.values, rows)
        return self if values is self.values else Dense(values)

    def to_dense(self, backend: Backend) -> Array:
        return self.values

    def input_eps(self, precision: Precision) -> Operand:
        return rounding_of(precision, self.dtype) if self.stored_eps is None else self.stored_eps


def rounding_of(precision: Precision, dtype: DType) -> float:
    """The relative error that values of this type may carry."""
    backend = precision.backend
    if dtype == precision.result or not backend.is_float(dtype):
        return precision.eps
    # Half types are rounded once, for storage. Wider ones may be the result of some arithmetic.
    stored = backend.eps(dtype)
    return max(precision.eps, stored / 2 if stored > backend.eps(backend.xp.float32) else stored)
