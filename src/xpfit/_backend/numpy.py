"""NumPy: LAPACK without its wrappers, and threads where BLAS makes poor use of the cores."""

from __future__ import annotations

import contextvars
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from xpfit._backend.generic import Backend
from xpfit._backend.trees import map_arrays
from xpfit._types import Array, DType, T

# NumPy's public Cholesky raises for a whole stack. This private one gives NaN for the member.
_cholesky_of_each = getattr(getattr(np.linalg, "_umath_linalg", None), "cholesky_lo", None)

# OpenBLAS runs a product of up to this many multiplications on the calling thread.
_SERIAL_PRODUCT = 500_000
# Past this width, one product on BLAS's own threads beats many small ones on ours.
NARROW = 128
# NumPy's loops are slow over rows shorter than this.
_SHORT_ROW = 128
# With this few values, choosing how to cut up a product takes longer than the product.
_TINY_PRODUCT = 2048
# Each thread holds a block, and more of them would only wait for memory.
_MOST_THREADS = 4
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Once glibc has freed a chunk this large, it keeps the memory of smaller ones for reuse. Otherwise
# every block's temporaries go back to the system, and paging them in again doubles the time.
np.empty(2**24, np.uint8)


class NumpyBackend(Backend):
    narrow_first = False

    def __init__(self) -> None:
        # NumPy follows the standard as it is, and skipping the wrappers speeds up small fits.
        super().__init__(np, "cpu", "NumPy", np.dtype(np.float64))

    def any(self, mask: Array) -> bool:
        return bool(np.count_nonzero(mask))

    def unstack(self, stack: Array) -> Iterable[Array]:
        return stack  # type: ignore[no-any-return]

    def stack(self, arrays: list[Array]) -> Array:
        return np.array(arrays)

    def reduce_blocks(
        self,
        measure: Callable[[Any, int], T],
        rows: int,
        size: int,
        combine: Callable[[Array, Array], Array] = operator.add,
        parallel: bool = False,
    ) -> T:
        if rows <= size:
            return measure(0, rows)
        parts = _each_block(measure, rows, size, parallel)
        combine = operator.iadd if combine is operator.add else combine
        return functools.reduce(functools.partial(map_arrays, combine), parts)

    def map_blocks(
        self, compute: Callable[[Any, int], Array], rows: int, size: int, parallel: bool = False
    ) -> Array:
        if rows <= size:
            return compute(0, rows)
        result = None
        for index, part in enumerate(_each_block(compute, rows, size, parallel)):
            if result is None:
                result = np.empty((*part.shape[:-2], rows, part.shape[-1]), part.dtype)
            result[..., index * size : (index + 1) * size, :] = part
        return result

    def locate(self, array: Array) -> str | None:
        return "cpu"

    def eps(self, dtype: DType) -> float:
        return _EPS[np.dtype(dtype).char]

    def is_float(self, dtype: DType) -> bool:
        return bool(dtype.kind == "f")

    def place(self, values: Any, dtype: DType = None) -> Array:
        return np.asarray(values, dtype)

    def to_host(self, array: Array) -> Any:
        return array

    def filled(self, batch: tuple[int, ...], value: int, dtype: DType) -> Array:
        return np.full(batch, value, dtype) if batch else dtype(value)

    def public(self, array: Array) -> Array:
        return array if array.ndim else array[()]

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype, copy=False)

    def widen(self, array: Array) -> Array:
        return array.astype(self.wide, copy=False)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)

    def total(self, array: Array, axis: int = -2) -> Array:
        return np.add.reduce(array, axis, keepdims=True)

    def largest(self, matrix: Array) -> Array:
        return np.maximum.reduce(matrix, -2, keepdims=True)

    def moveaxis(self, array: Array, source: int, destination: int) -> Array:
        if array.ndim == 3 and {source % 3, destination % 3} == {0, 1}:  # far cheaper to call
            return array.swapaxes(0, 1)
        return np.moveaxis(array, source, destination)

    def at_least(self, array: Array, floor: float) -> Array:
        return np.maximum(array, floor)

    def some(self, mask: Array) -> Array:
        return np.logical_or.reduce(mask, (-2, -1), keepdims=True)

    def every(self, mask: Array) -> Array:
        return np.logical_and.reduce(mask, (-2, -1), keepdims=True)

    def power_of_two(self, size: Array) -> Array:
        return np.ldexp(size.dtype.type(1), np.frexp(size)[1] - 1)

    def diagonal(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)[..., None]

    def add_diagonal(self, matrix: Array, column: Array) -> Array:
        if np.ndim(column) < 2 or column.shape[:-2] not in ((), matrix.shape[:-2]):
            return super().add_diagonal(matrix, column)
        result = matrix.copy()
        result.reshape(*matrix.shape[:-2], -1)[..., :: matrix.shape[-1] + 1] += column[..., 0]
        return result

    def gather(self, array: Array, index: Array, axis: int) -> Array:
        if array.ndim == 2 == index.ndim and index.size == index.shape[axis]:
            if array.flags.c_contiguous:
                return array.take(index.ravel(), axis)
            return array[index.ravel()] if axis in (0, -2) else array[:, index.ravel()]
        if array.ndim == 3 == index.ndim and len(array) == len(index) <= 16 and axis < 0:
            return np.array(
                [self.gather(*member, axis) for member in zip(array, index, strict=True)]
            )
        return super().gather(array, index, axis)

    def take_rows(self, matrix: Array, index: Array) -> Array:
        # `take` is the faster, but first copies the whole of an array in any other layout.
        if isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous and matrix.flags.aligned:
            return matrix.take(index, axis=-2)
        return matrix[..., index, :]

    def minus_row(self, matrix: Array, row: Array, scratch: bool = False) -> Array:
        if scratch and matrix.flags.f_contiguous and row.ndim == 2:
            return np.subtract(matrix, row, out=matrix)
        return _with_row(np.subtract, matrix, row)

    def add_into(self, scratch: Array, row: Array) -> Array:
        return np.add(scratch, row, out=scratch if row.ndim == 2 else None)

    def times_row(self, matrix: Array, row: Array) -> Array:
        return _with_row(np.multiply, matrix, row)

    def column_sums(self, matrix: Array, weights: Array = None) -> Array:
        if weights is None:
            weights = _ones(matrix.shape[-2], matrix.dtype)
        return self.cross(weights, matrix)

    def cross(self, left: Array, right: Array) -> Array:
        if left.size + right.size <= _TINY_PRODUCT and right.ndim == 2 and len(right) <= 512:
            return (left.mT @ right).astype(self.wide, copy=False)
        return super().cross(left, right)

    def column_dots(self, left: Array, right: Array) -> Array:
        if left.shape[-1] == 1 == right.shape[-1]:
            return self.cross(left, right)
        if (
            left.ndim == 2 == right.ndim
            and left.shape[1] >= 16
            and (left.dtype == float or len(left) <= 512)
        ):
            return np.einsum("ij,ij->j", left, right).astype(float, copy=False)[None, :]
        return super().column_dots(left, right)

    def _matmul(self, left: Array, right: Array) -> Array:
        if left.shape[-1] == 1:  # BLAS is slow at outer products
            return left * right
        return left @ right

    def small_product(self, like: Array) -> Callable[[Array, Array, Array, int], Array]:
        if like.ndim > 2:
            return super().small_product(like)
        return lambda c, a, b, sign: c + a.dot(b) if sign > 0 else c - a.dot(b)

    def transposed(self, matrix: Array) -> Array:
        return matrix.mT.copy()

    def _stack_height(self, rows: int, left: int, right: int) -> int:
        if max(left, right) > NARROW or left * right * 32 > _SERIAL_PRODUCT:
            return rows
        return min(512, 1 << int(math.log2(_SERIAL_PRODUCT / (left * right))))

    def _strip_width(self, matrix: Array) -> int:
        columns: int = matrix.shape[-1]
        if columns > NARROW:
            return columns
        if columns > 32 and matrix.strides[-2] == matrix.itemsize:
            return 1200 // columns  # for column-major blocks, the fast kernel has this limit
        # One strip would go to `syrk`, which is slow on narrow matrices.
        return 32 if columns > 32 else 16 if columns > 16 else max(1, columns - 1)

    def upper_gram(self, matrix: Array, weights: Array = None) -> Array:
        if weights is not None and matrix.shape[-1] > NARROW:
            # NumPy does half the work when both sides are one array.
            return super().upper_gram(np.sqrt(weights) * matrix)
        return super().upper_gram(matrix, weights)

    def _per_member(self, function: Callable[..., Array], *stacks: Array) -> Array:
        if all(stack.ndim == 3 and len(stack) == len(stacks[0]) for stack in stacks):
            return np.array(list(map(function, *stacks)))
        return super()._per_member(function, *stacks)

    def cholesky(self, matrix: Array) -> Array:
        if matrix.ndim > 2 or matrix.shape[-1] > 96:
            return (_cholesky_of_each or super().cholesky)(matrix)
        lower, failed = _routine("potrf", matrix.dtype)(matrix, lower=1)
        return lower * math.nan if failed else lower

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        if lower.ndim > 2 and lower.shape[-1] <= 24:  # one call beats a Python loop
            return super().solve_lower(lower, right, transposed)
        solve = _routine("trtrs", lower.dtype)
        return self._per_member(
            lambda a, b: solve(a.T, b, lower=0, trans=not transposed)[0], lower, right
        )

    def small_solve(self, like: Array) -> Callable[[Array, Array], Array]:
        vector, matrix = _routine("trsv", like.dtype), _routine("trsm", like.dtype)

        def solve(lower: Array, right: Array) -> Array:
            # The transposes are the column-major arrays that BLAS takes.
            if right.shape[1] == 1:
                return vector(lower.T, right, 1, 0, 0, 1, 1)
            return matrix(1.0, lower.T, right.T, 1, 0, 0, 1).T

        return solve if like.ndim == 2 else functools.partial(self._per_member, solve)

    def invert_lower(self, lower: Array) -> Array:
        size = lower.shape[-1]
        if lower.ndim > 2 and size <= 16 and lower.size > 64 * size * size:
            # Substitution for all members at once, which lie along the fastest axis.
            stack = lower.reshape(-1, size, size).transpose(1, 2, 0).copy()
            inverse = np.zeros_like(stack)
            for row in range(size):
                inverse[row, row] = 1
                inverse[row, :row] = -np.einsum("kb,kjb->jb", stack[row, :row], inverse[:row, :row])
                inverse[row, : row + 1] /= stack[row, row]
            return inverse.transpose(2, 0, 1).copy().reshape(lower.shape)
        if size <= 96:
            invert = functools.partial(_routine("trtri", lower.dtype), lower=1)
            if lower.ndim == 2:
                return invert(lower)[0]
            return self._per_member(lambda member: invert(member)[0], lower)
        # SciPy has its own BLAS, whose threads would fight NumPy's. So halve, and multiply.
        half = size // 2
        inverse = np.zeros_like(lower)
        inverse[..., :half, :half] = first = self.invert_lower(lower[..., :half, :half])
        inverse[..., half:, half:] = second = self.invert_lower(lower[..., half:, half:])
        inverse[..., half:, :half] = -(second @ lower[..., half:, :half]) @ first
        return inverse

    def _svd(self, matrix: Array) -> Any:
        if matrix.ndim > 2:
            return super()._svd(matrix)
        # By the BLAS that `triangle` has just woken.
        *factors, failed = _routine("gesdd", matrix.dtype)(matrix, full_matrices=0)
        return _routine("gesvd", matrix.dtype)(matrix, full_matrices=0)[:3] if failed else factors

    def triangle(self, matrix: Array) -> Array:
        rows, columns = matrix.shape[-2:]
        if matrix.ndim > 2 or rows < max(columns, 64):
            return np.linalg.qr(matrix, mode="r")
        # The recursive factorisation is some five times as fast on tall matrices.
        panel = min(columns, 8 if columns <= 64 else 32 if columns <= 512 else 96)
        return np.triu(_routine("geqrt", matrix.dtype)(panel, matrix)[0][:columns])


_EPS = {code: float(np.finfo(code).eps) for code in "efdg"}


@functools.cache
def _routine(name: str, dtype: DType) -> Any:
    from scipy.linalg import blas, lapack  # noqa: PLC0415 (slow to import)

    name = ("d" if dtype == np.float64 else "s") + name
    return getattr(blas, name, None) or getattr(lapack, name)


@functools.lru_cache(maxsize=8)
def _ones(rows: int, dtype: DType) -> Array:
    return np.ones((rows, 1), dtype)


def _with_row(operation: np.ufunc, matrix: Array, row: Array) -> Array:
    """Broadcast `row` over `matrix`, with short rows joined into long ones."""
    rows, columns = matrix.shape[-2:]
    if rows < 1024 or rows % 128 or not 1 < columns < _SHORT_ROW or row.size != columns:
        return operation(matrix, row)
    if not matrix.flags.c_contiguous:
        return operation(matrix, row)
    long_row = row.reshape(1, columns).repeat(128, axis=0).reshape(-1)
    return operation(matrix.reshape(-1, long_row.size), long_row).reshape(matrix.shape)


def _threads() -> int:
    """No more than BLAS may use. joblib's workers say so in the environment."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = (os.environ.get(name, "") for name in _THREAD_SETTINGS)
    limits = [int(one) for one in settings if one.isdigit() and int(one)]
    if "threadpoolctl" in sys.modules:  # or else nothing can have set a limit through it
        limits += [library.num_threads for library in _blas_libraries()]
    return min(cores or 1, _MOST_THREADS, *limits)


@functools.cache
def _blas_libraries() -> list[Any]:
    """Finding them takes milliseconds, but NumPy's was loaded before this module."""
    controller = sys.modules["threadpoolctl"].ThreadpoolController()
    return list(controller.select(user_api="blas").lib_controllers)


def _each_block(
    compute: Callable[[int, int], T], rows: int, size: int, parallel: bool
) -> Iterator[T]:
    """Results in row order, so that their sum does not depend on the number of threads."""
    starts = range(0, rows, size)
    threads = min(_threads(), len(starts) // 2) if parallel else 1
    if threads <= 1:
        yield from (compute(start, min(size, rows - start)) for start in starts)
        return
    context = contextvars.copy_context()  # holds the caller's `errstate`
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(
            lambda start: context.copy().run(compute, start, min(size, rows - start)), starts
        )
    finally:
        pool.shutdown(cancel_futures=True)
