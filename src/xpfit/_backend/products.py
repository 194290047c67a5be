"""Matrix products, cut up in the ways that are fastest and round least."""

from __future__ import annotations

import math
from collections.abc import Callable

from xpfit._backend.arrays import Arrays
from xpfit._types import Array


class Products(Arrays):
    #: Whether aᵀ·b is faster with the narrower matrix on the left.
    narrow_first = True

    def column_sums(self, matrix: Array, weights: Array = None) -> Array:
        if weights is None:
            return self.widen(self.total(matrix))
        return self.cross(matrix, weights).mT

    def column_dots(self, left: Array, right: Array) -> Array:
        return self.column_sums(left * right)

    def share(self, function: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
        """`function(left, right)`, done once where all members of `right` share `left`."""
        xp, batch = self.xp, tuple(right.shape[:-2])
        if math.prod(batch) == 1 or math.prod(left.shape[:-2]) > 1 or left.ndim > right.ndim:
            return function(left, right)
        columns = xp.reshape(self.moveaxis(right, -2, 0), (right.shape[-2], -1))
        result = function(xp.reshape(left, left.shape[-2:]), columns)
        return self.moveaxis(xp.reshape(result, (result.shape[0], *batch, right.shape[-1])), 0, -2)

    def matmul(self, left: Array, right: Array) -> Array:
        return (
            self._matmul(left, right) if right.ndim == 2 else self.share(self._matmul, left, right)
        )

    def _matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def small_product(self, like: Array) -> Callable[[Array, Array, Array, int], Array]:
        """(c, a, b, sign) ↦ c + sign·a·b with the least overhead, where b is like `like`."""
        return lambda c, a, b, sign: c + a @ b if sign > 0 else c - a @ b

    def cross(self, left: Array, right: Array) -> Array:
        """leftᵀ right, in the widest float."""
        return self._cross(left, right) if right.ndim == 2 else self.share(self._cross, left, right)

    def _cross(self, left: Array, right: Array) -> Array:
        xp, rows = self.xp, left.shape[-2]
        if right.shape[-1] < left.shape[-1] and self.narrow_first:
            return self._cross(right, left).mT
        tiny = rows <= 256 and left.shape[-1] * right.shape[-1] <= 1024
        height = rows if tiny else self._stack_height(rows, left.shape[-1], right.shape[-1])
        if height >= rows:
            return self.widen(left.mT @ right)
        if rest := rows % height:
            parts = [
                (self.rows(left, *cut), self.rows(right, *cut))
                for cut in ((0, rows - rest), (rows - rest, rest))
            ]
            return self._cross(*parts[0]) + self._cross(*parts[1])
        left, right = [
            xp.reshape(side, (*side.shape[:-2], rows // height, height, side.shape[-1]))
            for side in (left, right)
        ]
        return self.widen(self.total(left.mT @ right, -3)[..., 0, :, :])

    def _stack_height(self, rows: int, left: int, right: int) -> int:
        """Rows per partial product. Short sums round less, and a stack runs in parallel."""
        height = 512 if max(left, right) <= 128 else 4096
        return rows if rows % height and rows < 4 * height else height

    def _strip_width(self, matrix: Array) -> int:
        return int(max(128, -(-matrix.shape[-1] // 8)))

    def upper_gram(self, matrix: Array, weights: Array = None) -> Array:
        """The upper triangle of matrixᵀ·weights·matrix. What lies below it is undefined."""
        weighted = matrix if weights is None else weights * matrix
        columns = matrix.shape[-1]
        width = self._strip_width(matrix)
        if width >= columns:
            return self.cross(matrix, weighted)
        strips = []
        for low in range(0, columns, width):
            high = min(low + width, columns)
            strip = self.cross(weighted[..., low:high], matrix[..., low:])
            blank = self.full((*strip.shape[:-1], low), 0, strip.dtype)
            strips.append(self.xp.concat([blank, strip], axis=-1))
        return self.xp.concat(strips, axis=-2)

    def mirror(self, upper: Array) -> Array:
        """The symmetric matrix of an `upper_gram`."""
        size = upper.shape[-1]
        if self._strip_width(upper) >= size:
            return upper
        index = self.arange(size)
        return self.xp.where(index[:, None] <= index[None, :], upper, upper.mT)
