"""Matrix products, cut up in the ways that are fastest and round least."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from xpfit._backend.sizes import NARROW, PARTIAL_SUM_ROWS
from xpfit._backend.trees import is_shared
from xpfit._types import Array, Operand

if TYPE_CHECKING:
    from xpfit._backend.base import Backend

#: A product with at most this many rows, and entries in its result, is too quick to cut up.
_FEW_ROWS, _FEW_ENTRIES = 256, 1024
#: For a matrix of up to this many values, strips cost more in calls than they save in work.
_FEW_VALUES = 2**16
#: The partial sums of a wide product are large, so there are fewer and longer ones.
_WIDE_PARTIAL_SUM_ROWS = 4096

#: (c, a, b, sign) ↦ c + sign·a·b
AddProduct = Callable[[Array, Array, Array, int], Array]


class Products:
    #: aᵀ·b is faster with the narrower matrix on the left, if the other has more columns than this.
    narrow_first_above = 0

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def matmul(self, left: Array, right: Array) -> Array:
        if right.ndim == 2:
            return self._matmul(left, right)
        return self._once_if_shared(self._matmul, left, right)

    def crossprod(self, left: Array, right: Array) -> Array:
        """leftᵀ·right. This and the other sums over rows are in the accumulation dtype."""
        if right.ndim == 2:
            return self._crossprod(left, right)
        return self._once_if_shared(self._crossprod, left, right)

    def column_sums(self, matrix: Array, weights: Array | None = None) -> Array:
        if weights is None:
            return self.backend.upcast(self.backend.sum(matrix))
        return self.crossprod(matrix, weights).mT

    def column_dots(self, left: Array, right: Array) -> Array:
        return self.column_sums(left * right)

    def upper_gram(self, matrix: Array, weights: Array | None = None) -> Array:
        """The upper triangle of matrixᵀ·weights·matrix. What lies below it is undefined.

        Strips of columns skip most of the lower triangle, where a library has no `syrk`.
        """
        xp, columns, width = self.backend.xp, matrix.shape[-1], self._strip_width(matrix)
        if weights is not None and _many_share(matrix, weights):
            return self._grams_of_shared(matrix, weights)
        weighted = matrix if weights is None else weights * matrix
        if width >= columns or matrix.shape[-2] * columns <= _FEW_VALUES:
            return self.crossprod(matrix, weighted)
        strips = []
        for low in range(0, columns, width):
            strip = self.crossprod(
                weighted[..., low : min(low + width, columns)], matrix[..., low:]
            )
            strips.append(
                xp.concat([self.backend.full((*strip.shape[:-1], low), 0), strip], axis=-1)
            )
        return xp.concat(strips, axis=-2)

    def gram(self, matrix: Array, weights: Array | None = None) -> Array:
        """Both triangles, of rows that are all at hand."""
        return self.mirror(self.upper_gram(matrix, weights), matrix.shape[-2])

    def lone_gram(self, matrix: Array) -> Array:
        """`upper_gram`, where no other block is at work, so that it may take all cores."""
        return self.upper_gram(matrix)

    def _grams_of_shared(self, matrix: Array, weights: Array) -> Array:
        """Each pair of columns is multiplied once, and one product adds that up under all weights."""
        backend, xp, columns = self.backend, self.backend.xp, matrix.shape[-1]
        first, second = np.triu_indices(columns)
        left, right = [
            backend.take_rows(matrix.mT, backend.from_host(at)) for at in (first, second)
        ]
        sums = self.crossprod((left * right).mT, weights)
        pair = np.empty((columns, columns), int)
        pair[first, second] = pair[second, first] = np.arange(len(first))
        entries = backend.take_rows(sums, backend.from_host(pair.ravel()))
        return xp.reshape(entries, (*sums.shape[:-2], columns, columns))

    def mirror(self, upper: Array, n_rows: int) -> Array:
        """The symmetric matrix of an `upper_gram`, or of a sum of them over this many rows."""
        if self._strip_width(upper) >= upper.shape[-1] or n_rows * upper.shape[-1] <= _FEW_VALUES:
            return upper
        index = self.backend.arange(upper.shape[-1])
        return self.backend.xp.where(index[:, None] <= index[None, :], upper, upper.mT)

    def covariances(self, sums: Array, count: Operand, mean: Array | None) -> Array:
        """sums / count − meanᵀ·mean. It may overwrite the sums."""
        return sums / count if mean is None else sums / count - mean.mT * mean

    def add_product(self, like: Array) -> AddProduct:
        """The one with the least overhead, for a tight loop in which b is like `like`."""
        return lambda c, a, b, sign: c + a @ b if sign > 0 else c - a @ b

    def transposed_times(self, matrix: Array, factor: Array) -> Array:
        """`matrix.mT * factor`, in the layout that is best as the right side of a product."""
        return matrix.mT * factor

    def _once_if_shared(
        self, product: Callable[[Array, Array], Array], left: Array, right: Array
    ) -> Array:
        """If all problems share `left`, their right sides become the columns of one product."""
        if not is_shared(left, right) or left.ndim > right.ndim:
            return product(left, right)
        shared = self.backend.xp.reshape(left, left.shape[-2:])
        return self.as_columns(lambda columns: product(shared, columns), right)

    def as_columns(self, product: Callable[[Array], Array], right: Array) -> Array:
        """A product with each matrix of a batch, as one with all their columns."""
        backend, xp, batch = self.backend, self.backend.xp, tuple(right.shape[:-2])
        result = product(xp.reshape(backend.moveaxis(right, -2, 0), (right.shape[-2], -1)))
        return backend.moveaxis(xp.reshape(result, (-1, *batch, right.shape[-1])), 0, -2)

    def _matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def _crossprod(self, left: Array, right: Array) -> Array:
        """As a stack of partial products. Short sums round less, and a stack runs in parallel."""
        backend, rows = self.backend, left.shape[-2]
        if left.shape[-1] > max(right.shape[-1], self.narrow_first_above):
            return self._crossprod(right, left).mT
        tiny = rows <= _FEW_ROWS and left.shape[-1] * right.shape[-1] <= _FEW_ENTRIES
        height = rows if tiny else self._partial_sum_rows(rows, left.shape[-1], right.shape[-1])
        if height >= rows:
            return backend.upcast(left.mT @ right)
        if rest := rows % height:
            head, tail = [
                self._crossprod(backend.slice_rows(left, *cut), backend.slice_rows(right, *cut))
                for cut in ((0, rows - rest), (rows - rest, rest))
            ]
            return head + tail
        left, right = [
            backend.xp.reshape(side, (*side.shape[:-2], rows // height, height, side.shape[-1]))
            for side in (left, right)
        ]
        return backend.upcast(backend.sum(left.mT @ right, -3)[..., 0, :, :])

    def _partial_sum_rows(self, rows: int, left: int, right: int) -> int:
        height = PARTIAL_SUM_ROWS if max(left, right) <= NARROW else _WIDE_PARTIAL_SUM_ROWS
        # A short stack does not repay the second product that its rest would need.
        return rows if rows % height and rows < 4 * height else height

    def _strip_width(self, matrix: Array) -> int:
        """Eight strips do 9/16 of the work of a full product."""
        return max(NARROW, -(-matrix.shape[-1] // 8))


def _many_share(matrix: Array, weights: Array) -> bool:
    """Whether they are so many that its pairs of columns take less room than a copy for each."""
    return is_shared(matrix, weights) and matrix.shape[-1] < 2 * math.prod(weights.shape[:-2])
