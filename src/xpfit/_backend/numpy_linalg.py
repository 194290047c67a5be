"""NumPy's factorisations: SciPy's bare LAPACK where its wrappers would cost more than the work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpfit._backend.linalg import Linalg
from xpfit._types import DType

# NumPy's public Cholesky raises for a whole stack. This private one gives NaN for the problem.
_cholesky_of_each = getattr(getattr(np.linalg, "_umath_linalg", None), "cholesky_lo", None)

#: SciPy has its own BLAS. On larger matrices it starts threads, which would fight NumPy's.
_SERIAL_SIZE = 96
#: It does so for a triangular solve with this many values in several right sides.
_SERIAL_SOLVE = 1024
#: From this size that fight costs less than the two transposed copies that NumPy's Cholesky makes.
_LONG_CHOLESKY = 3000
#: Up to this size, NumPy's general solver on a stack beats a Python loop over more than a few.
_STACKED_SOLVE_SIZE, _FEW_PROBLEMS = 24, 8
#: Substitution across a stack beats that loop on matrices this small, once there are this many.
_TINY_SIZE, _MANY_PROBLEMS = 16, 64
#: For a tall QR: the fewest rows, and the fastest panel width up to each number of columns.
_TALL_ROWS, _PANELS = 64, {64: 8, 512: 32, math.inf: 96}


class NumpyLinalg(Linalg):
    def cholesky(self, matrix: Any) -> Any:
        if _are_many_and_tiny(matrix):
            return _across(_factor_across, matrix)
        if matrix.ndim > 2 or _SERIAL_SIZE < matrix.shape[-1] < _LONG_CHOLESKY:
            return (_cholesky_of_each or super().cholesky)(matrix)
        matrix = matrix.T if matrix.flags.c_contiguous else matrix  # it is symmetric
        lower, failed = _routine("potrf", matrix.dtype)(matrix, 1)
        return lower * math.nan if failed else lower

    def solve_lower(self, lower: Any, right: Any, transposed: bool = False) -> Any:
        if _is_quicker_stacked(lower):
            return super().solve_lower(lower, right, transposed)
        return self.one_by_one(lambda a, b: self._substitute(a, b, transposed), lower, right)

    def _substitute(self, lower: Any, right: Any, transposed: bool) -> Any:
        """By halves where SciPy would start threads, so that the large products are NumPy's."""
        size = len(lower)
        if right.shape[1] == 1 or right.size < _SERIAL_SOLVE:
            # BLAS takes column-major arrays, and a row-major one is that of the transpose.
            is_lower = lower.flags.f_contiguous
            triangle, flips = lower if is_lower else lower.T, transposed == is_lower
            if right.shape[1] == 1:
                return _routine("trsv", lower.dtype)(triangle, right, 1, 0, is_lower, flips)
            return _routine("trsm", lower.dtype)(1.0, triangle, right, 0, is_lower, flips)
        if size <= _SERIAL_SIZE:
            inverse = self.invert_lower(lower)
            return (inverse.T if transposed else inverse) @ right
        top, bottom = slice(size // 2), slice(size // 2, size)
        first, second = (bottom, top) if transposed else (top, bottom)
        corner = lower[bottom, top].T if transposed else lower[bottom, top]
        solved = np.empty(right.shape, lower.dtype)
        solved[first] = self._substitute(lower[first, first], right[first], transposed)
        rest = right[second] - corner @ solved[first]
        solved[second] = self._substitute(lower[second, second], rest, transposed)
        return solved

    def cholesky_solve(self, lower: Any, right: Any) -> Any:
        size, count = right.shape[-2:]
        if _is_quicker_stacked(lower) or size > _SERIAL_SIZE or size * count >= _SERIAL_SOLVE:
            return super().cholesky_solve(lower, right)
        solve = _routine("potrs", lower.dtype)
        if lower.ndim == 2 == right.ndim:
            return solve(lower, right, 1)[0]
        return self.one_by_one(lambda a, b: solve(a.T, b, 0)[0], lower, right)

    def unit_lower_solver(self, like: Any) -> Callable[[Any, Any], Any]:
        vector, matrix = _routine("trsv", like.dtype), _routine("trsm", like.dtype)

        def solve(lower: Any, right: Any) -> Any:
            # The transposes are the column-major arrays that BLAS takes.
            if right.shape[1] == 1:
                return vector(lower.T, right, 1, 0, 0, 1, 1)
            return matrix(1.0, lower.T, right.T, 1, 0, 0, 1).T

        return solve if like.ndim == 2 else functools.partial(self.one_by_one, solve)

    def invert_lower(self, lower: Any) -> Any:
        size = lower.shape[-1]
        if _are_many_and_tiny(lower):
            return _across(_invert_across, lower)
        if size <= _SERIAL_SIZE:
            invert = _routine("trtri", lower.dtype)
            if lower.ndim == 2:
                return invert(lower, lower=1)[0]
            return self.one_by_one(lambda one: invert(one, lower=1)[0], lower)
        half = size // 2  # so that the large products are NumPy's
        inverse = np.zeros_like(lower)
        inverse[..., :half, :half] = first = self.invert_lower(lower[..., :half, :half])
        inverse[..., half:, half:] = second = self.invert_lower(lower[..., half:, half:])
        inverse[..., half:, :half] = -(second @ lower[..., half:, :half]) @ first
        return inverse

    def qr_r(self, matrix: Any) -> Any:
        rows, columns = matrix.shape[-2:]
        if matrix.ndim > 2 or rows < max(columns, _TALL_ROWS):
            return np.linalg.qr(matrix, mode="r")
        # The recursive factorisation is some five times as fast on tall matrices.
        panel = min(columns, *[width for most, width in _PANELS.items() if columns <= most])
        return np.triu(_routine("geqrt", matrix.dtype)(panel, matrix)[0][:columns])

    def _svd(self, matrix: Any) -> Any:
        if matrix.ndim > 2:
            return super()._svd(matrix)
        # By the BLAS that `qr_r` has just woken.
        *factors, failed = _routine("gesdd", matrix.dtype)(matrix, full_matrices=0)
        return _routine("gesvd", matrix.dtype)(matrix, full_matrices=0)[:3] if failed else factors

    def one_by_one(self, function: Callable[..., Any], *stacks: Any) -> Any:
        if all(stack.ndim == 3 and len(stack) == len(stacks[0]) for stack in stacks):
            return np.array(list(map(function, *stacks)))
        return super().one_by_one(function, *stacks)


def _is_quicker_stacked(matrices: Any) -> bool:
    size: int = matrices.shape[-1]
    return size <= _STACKED_SOLVE_SIZE and matrices.size > _FEW_PROBLEMS * size * size


def _are_many_and_tiny(matrices: Any) -> bool:
    size: int = matrices.shape[-1]
    return size <= _TINY_SIZE and matrices.size > _MANY_PROBLEMS * size * size


def _across(function: Callable[[Any], Any], matrices: Any) -> Any:
    """Apply it to all problems at once, with them along the last and fastest axis."""
    size = matrices.shape[-1]
    stack = matrices.reshape(-1, size, size).transpose(1, 2, 0)
    is_innermost = stack.strides[-1] == stack.itemsize
    result = function(stack if is_innermost else stack.copy()).transpose(2, 0, 1)
    return (result if is_innermost else result.copy()).reshape(matrices.shape)


def _factor_across(stack: Any) -> Any:
    """Cholesky's recurrence, a column at a time. A pivot that is not positive gives NaN."""
    lower = np.zeros(stack.shape, stack.dtype)
    for at in range(len(stack)):
        column = stack[at:, at] - np.einsum("ikb,kb->ib", lower[at:, :at], lower[at, :at])
        lower[at:, at] = column / np.sqrt(column[0])
    return lower


def _invert_across(stack: Any) -> Any:
    """Forward substitution."""
    inverse = np.zeros(stack.shape, stack.dtype)
    for row in range(len(stack)):
        inverse[row, row] = 1
        inverse[row, :row] = -np.einsum("kb,kjb->jb", stack[row, :row], inverse[:row, :row])
        inverse[row, : row + 1] /= stack[row, row]
    return inverse


@functools.cache
def _routine(name: str, dtype: DType) -> Any:
    from scipy.linalg import blas, lapack  # noqa: PLC0415 (slow to import)

    name = ("d" if dtype == np.float64 else "s") + name
    return getattr(blas, name, None) or getattr(lapack, name)
