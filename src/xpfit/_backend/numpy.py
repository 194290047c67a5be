"""NumPy: its ufuncs without their wrappers, and products in the shapes that OpenBLAS likes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from xpfit._backend.base import Backend
from xpfit._backend.numpy_linalg import NumpyLinalg
from xpfit._backend.numpy_threads import ThreadedFlow
from xpfit._backend.products import Products
from xpfit._backend.sizes import NARROW, PARTIAL_SUM_ROWS
from xpfit._backend.sparse import SparseArray
from xpfit._backend.trees import batch_shape
from xpfit._types import DType, Shape

#: The flags of a single problem, read-only. Counting takes a quarter of the time of a reduction.
_TRUE, _FALSE = np.broadcast_to(True, (1, 1)), np.broadcast_to(False, (1, 1))
#: NumPy's loops are slow over short rows, so this many are joined into one.
_JOINED_ROWS = 128
#: Up to this many problems, a Python loop of `take` beats `take_along_axis`.
_FEW_PROBLEMS = 16
#: OpenBLAS runs a product of up to this many multiplications on the calling thread.
_SERIAL_PRODUCT = 500_000
#: For a product with a vector, that is this many. A product of a few times as many is cut up to stay
#: there, since OpenBLAS's threads spin long after it and would slow those of the blocks.
_SERIAL_MATMUL, _MOST_SERIAL_PIECES = 450_000, 4
#: Threads save nothing on a Gram matrix of this few values, and may wait for SciPy's to stop spinning.
_UNTHREADED_GRAM = 2**16
#: With this few values, the calls around a product take longer than it does, and `dot` has fewest.
_TINY_PRODUCT = 2048
#: OpenBLAS's kernels work on panels of this many columns, or of half as many.
_PANEL = 32
#: For column-major blocks, its fast small kernel takes results of up to this many entries.
_SMALL_KERNEL_ENTRIES = 1200


class NumpyBackend(Backend):
    traced = False
    accum_eps = float(np.finfo(float).eps)

    def __init__(self) -> None:
        # NumPy follows the standard as it is, and skipping the wrappers speeds up small fits.
        super().__init__(np, "cpu", "NumPy", np.dtype(np.float64))
        self.flow = ThreadedFlow(self)
        self.products = _Products(self)
        self.linalg = NumpyLinalg(self)

    def any(self, mask: Any) -> bool:
        return bool(mask if mask.size == 1 else np.count_nonzero(mask))

    def all(self, mask: Any) -> bool:
        return bool(mask if mask.size == 1 else np.count_nonzero(mask) == mask.size)

    def eps(self, dtype: DType) -> float:
        return _eps(dtype)

    def is_float(self, dtype: DType) -> bool:
        return bool(dtype.kind == "f")

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype, copy=False)

    def upcast(self, array: Any) -> Any:
        return array.astype(self.accum_dtype, copy=False)

    def locate(self, array: Any) -> str:
        return "cpu"

    def read_sparse(self, X: Any) -> SparseArray:
        from xpfit._backend import scipy_sparse  # noqa: PLC0415

        return scipy_sparse.read(self, X)

    def from_host(self, values: Any, dtype: DType = None) -> Any:
        return np.asarray(values, dtype)

    def to_host(self, array: Any) -> Any:
        return array

    def as_result(self, array: Any) -> Any:
        return array if array.ndim else array[()]

    def full(self, shape: Shape, value: float, dtype: DType = None) -> Any:
        dtype = self.accum_dtype if dtype is None else dtype
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    def full_result(self, shape: Shape, value: int, dtype: DType) -> Any:
        return np.full(shape, value, dtype) if shape else dtype(value)

    def sum(self, array: Any, axis: int = -2) -> Any:
        return np.add.reduce(array, axis, keepdims=True)

    def max(self, matrix: Any, axis: int = -2) -> Any:
        return np.maximum.reduce(matrix, axis, keepdims=True)

    def count(self, mask: Any) -> Any:
        if mask.ndim == 2 and mask.shape[1] == 1:
            return np.array(np.count_nonzero(mask), float, ndmin=2)
        return super().count(mask)

    def add_at(self, values: Any, positions: Any, size: int) -> Any:
        if values.ndim == 1:
            return np.bincount(positions, values, size).astype(float, copy=False)
        from scipy.sparse import csc_array  # noqa: PLC0415 (slow to import)

        starts = np.arange(len(positions) + 1, dtype=positions.dtype)
        return (
            csc_array((np.ones(len(positions)), positions, starts), (size, len(positions))) @ values
        )

    def any_per_problem(self, mask: Any) -> Any:
        if mask.ndim == 2:
            return _TRUE if self.any(mask) else _FALSE
        return np.logical_or.reduce(mask, (-2, -1), keepdims=True)

    def all_per_problem(self, mask: Any) -> Any:
        if mask.ndim == 2:
            return _TRUE if self.all(mask) else _FALSE
        return np.logical_and.reduce(mask, (-2, -1), keepdims=True)

    def at_least(self, array: Any, floor: float) -> Any:
        return np.maximum(array, floor)

    def power_of_two(self, size: Any) -> Any:
        return np.ldexp(size.dtype.type(1), np.frexp(size)[1] - 1)

    def minus_row(self, matrix: Any, row: Any) -> Any:
        """With short rows joined into long ones, if there are enough."""
        rows, columns = matrix.shape[-2:]
        joins = rows >= 8 * _JOINED_ROWS and not rows % _JOINED_ROWS and 1 < columns < NARROW
        if not joins or row.size != columns or not matrix.flags.c_contiguous:
            return matrix - row
        long_row = row.reshape(1, columns).repeat(_JOINED_ROWS, axis=0).reshape(-1)
        return (matrix.reshape(-1, long_row.size) - long_row).reshape(matrix.shape)

    def diagonal(self, matrix: Any) -> Any:
        return matrix.diagonal(0, -2, -1)[..., None]

    def add_diagonal(self, matrix: Any, column: Any, dtype: DType = None) -> Any:
        if matrix.ndim > 2 or np.ndim(column) != 2:
            return super().add_diagonal(matrix, column, dtype)
        result = matrix.astype(dtype or np.result_type(matrix, column), order="C")
        result.ravel()[:: len(matrix) + 1] += column[:, 0]
        return result

    def take_rows(self, matrix: Any, index: Any) -> Any:
        # `take` is the faster, but first copies the whole of an array in any other layout.
        if matrix.flags.c_contiguous and matrix.flags.aligned:
            return matrix.take(index, axis=-2)
        return matrix[..., index, :]

    def gather(self, array: Any, index: Any, axis: int) -> Any:
        if array.ndim == 2 == index.ndim and index.size == index.shape[axis]:
            if array.flags.c_contiguous:
                return array.take(index.ravel(), axis)
            return array[index.ravel()] if axis in (0, -2) else array[:, index.ravel()]
        if array.ndim == 3 == index.ndim and len(array) == len(index) <= _FEW_PROBLEMS and axis < 0:
            return np.array([self.gather(*pair, axis) for pair in zip(array, index, strict=True)])
        return super().gather(array, index, axis)

    def submatrix(self, matrix: Any, index: Any) -> Any:
        if matrix.ndim == 2 == index.ndim:
            return matrix.take(index[:, 0], 0).take(index[:, 0], 1)
        if index.shape[-2] < _PANEL:
            return super().submatrix(matrix, index)
        return self.linalg.one_by_one(self.submatrix, matrix, index)

    def scatter(self, matrix: Any, index: Any, rows: Any) -> Any:
        if matrix.ndim == 2 == rows.ndim and matrix.shape[1] == rows.shape[1]:
            result = matrix.copy()
        else:
            result = np.empty((*batch_shape(matrix, rows), matrix.shape[-2], rows.shape[-1]))
            result[...] = matrix
        if index.ndim == 2:
            result[..., index[:, 0], :] = rows
        else:
            np.put_along_axis(result, index[(None,) * (result.ndim - index.ndim)], rows, -2)
        return result

    def positions(self, mask: Any) -> Any:
        return mask.nonzero()[0][:, None]

    def top_k(self, column: Any, count: int) -> Any:
        # Columns are gathered three times as fast in their order.
        return np.sort(np.argpartition(column, -count, -2)[..., -count:, :], -2)

    def batch_innermost(self, array: Any) -> Any:
        return np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1)

    def unstack(self, stack: Any) -> Any:
        return stack

    def moveaxis(self, array: Any, source: int, destination: int) -> Any:
        if array.ndim == 3 and {source % 3, destination % 3} == {0, 1}:  # far cheaper to call
            return array.swapaxes(0, 1)
        return np.moveaxis(array, source, destination)


class _Products(Products):
    narrow_first_above = NARROW

    def crossprod(self, left: Any, right: Any) -> Any:
        is_tiny = left.size + right.size <= _TINY_PRODUCT
        if is_tiny and left.ndim == 2 == right.ndim and len(right) <= PARTIAL_SUM_ROWS:
            return left.T.dot(right).astype(self.backend.accum_dtype, copy=False)
        return super().crossprod(left, right)

    def matmul(self, left: Any, right: Any) -> Any:
        # `dot` takes a single number for a factor, and skips a zero, which would hide a NaN.
        if (
            left.size + right.size <= _TINY_PRODUCT
            and left.ndim == 2 == right.ndim
            and len(right) > 1
        ):
            return left.dot(right)
        return super().matmul(left, right)

    def column_sums(self, matrix: Any, weights: Any = None) -> Any:
        if weights is not None and weights.ndim > 2:  # the problems may share the matrix
            return super().column_sums(matrix, weights)
        ones = _ones(matrix.shape[-2], matrix.dtype) if weights is None else weights
        return self.crossprod(ones, matrix)

    def column_dots(self, left: Any, right: Any) -> Any:
        if left.shape[-1] == 1 == right.shape[-1]:
            return self.crossprod(left, right)
        # `einsum` makes no copy, but is slow on short rows and sums them all in the type given.
        rounds_little = left.dtype == float or len(left) <= PARTIAL_SUM_ROWS
        if left.ndim == 2 == right.ndim and left.shape[1] >= _PANEL // 2 and rounds_little:
            return np.einsum("ij,ij->j", left, right).astype(float, copy=False)[None, :]
        return super().column_dots(left, right)

    def upper_gram(self, matrix: Any, weights: Any = None) -> Any:
        if weights is not None and matrix.shape[-1] > NARROW:
            # NumPy does half the work when both sides are one array.
            return super().upper_gram(np.sqrt(weights) * matrix)
        return super().upper_gram(matrix, weights)

    def lone_gram(self, matrix: Any) -> Any:
        # `syrk` is slow on narrow matrices.
        if matrix.shape[-1] < 2 * _PANEL or matrix.size <= _UNTHREADED_GRAM:
            return self.upper_gram(matrix)
        return self.backend.upcast(matrix.mT @ matrix)

    def covariances(self, sums: Any, count: Any, mean: Any) -> Any:
        """In place and by strips, where each temporary would have to be paged in."""
        if sums.ndim > 2 or len(sums) <= NARROW or mean is None:
            return super().covariances(sums, count, mean)
        for start in range(0, len(sums), _PANEL):
            strip = sums[start : start + _PANEL]
            strip /= count
            strip -= mean[:, start : start + _PANEL].T * mean
        return sums

    def add_product(self, like: Any) -> Any:
        if like.ndim > 2:
            return super().add_product(like)
        return lambda c, a, b, sign: c + a.dot(b) if sign > 0 else c - a.dot(b)

    def transposed_times(self, matrix: Any, factor: Any) -> Any:
        return np.multiply(matrix.mT, factor, order="C")

    def _matmul(self, left: Any, right: Any) -> Any:
        if left.shape[-1] == 1:
            return left * right  # BLAS is slow at outer products
        (rows, inner), columns = left.shape[-2:], right.shape[-1]
        pieces = -(-rows * inner * columns // _SERIAL_MATMUL)
        if not 1 < pieces <= _MOST_SERIAL_PIECES or inner > NARROW:
            return left @ right
        if rows >= columns:
            return np.concatenate([part @ right for part in np.array_split(left, pieces, -2)], -2)
        return np.concatenate([left @ part for part in np.array_split(right, pieces, -1)], -1)

    def _partial_sum_rows(self, rows: int, left: int, right: int) -> int:
        """Narrow products stay on the calling thread, since blocks have threads of their own."""
        if max(left, right) > NARROW or left * right * _PANEL > _SERIAL_PRODUCT:
            return rows
        return min(PARTIAL_SUM_ROWS, 1 << int(math.log2(_SERIAL_PRODUCT / (left * right))))

    def _strip_width(self, matrix: Any) -> int:
        columns: int = matrix.shape[-1]
        if columns > NARROW:
            return columns
        if columns > _PANEL:
            column_major = matrix.strides[-2] == matrix.itemsize
            return _SMALL_KERNEL_ENTRIES // columns if column_major else _PANEL
        # One strip would go to `syrk`, which is slow on narrow matrices.
        return _PANEL // 2 if columns > _PANEL // 2 else max(1, columns - 1)


@functools.cache
def _eps(dtype: DType) -> float:
    return float(np.finfo(dtype).eps)


@functools.lru_cache(maxsize=8)
def _ones(rows: int, dtype: DType) -> Any:
    return np.ones((rows, 1), dtype)
