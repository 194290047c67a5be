"""Factorisations and triangular solves. None raises on a value: a problem that fails is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xpfit._backend.trees import batch_shape
from xpfit._types import Array

if TYPE_CHECKING:
    from xpfit._backend.base import Backend

#: For each term, how far the squares of a factor's row may add up from the matrix's diagonal.
_FACTOR_ROUNDINGS = 4


class Linalg:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor."""
        backend, xp = self.backend, self.backend.xp
        try:
            lower = xp.linalg.cholesky(matrix)
        except ValueError:
            if matrix.ndim == 2:
                return matrix * math.nan
            return self.one_by_one(self.cholesky, matrix)
        # CuPy does not raise, and leaves the rows from the failed pivot on unfinished, yet finite.
        diagonal, rounding = backend.diagonal(matrix), _FACTOR_ROUNDINGS * backend.eps(matrix.dtype)
        miss = xp.abs(backend.sum(lower * lower, -1) - diagonal)
        is_sound = (backend.diagonal(lower) > 0) & (miss <= rounding * matrix.shape[-1] * diagonal)
        return xp.where(backend.all_per_problem(is_sound), lower, math.nan)

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        xp = self.backend.xp
        if transposed:
            return xp.linalg.solve(lower.mT, right)
        # Pivoting would mix rows of unequal scale. An upper triangle leaves no choice of pivot.
        upper = xp.flip(lower, axis=(-2, -1))
        return xp.flip(xp.linalg.solve(upper, xp.flip(right, axis=-2)), axis=-2)

    def cholesky_solve(self, lower: Array, right: Array) -> Array:
        return self.solve_lower(lower, self.solve_lower(lower, right), transposed=True)

    def unit_lower_solver(self, like: Array) -> Callable[[Array, Array], Array]:
        """Solves with the part of a matrix below its diagonal, and ones on it.

        It has the least overhead for a tight loop in which the right sides are like `like`.
        """
        backend = self.backend
        return lambda matrix, right: self.solve_lower(
            backend.add_diagonal(backend.xp.tril(matrix, k=-1), 1.0), right
        )

    def invert_lower(self, lower: Array) -> Array:
        identity = self.backend.eye(lower.shape[-1], lower.dtype)
        return self.solve_lower(lower, self.backend.xp.broadcast_to(identity, lower.shape))

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        """The reduced factorisation."""
        q, r = self._factorize("qr", matrix, mode="reduced")
        return q, r

    def qr_r(self, matrix: Array) -> Array:
        """R alone."""
        return self.qr(matrix)[1]

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """The eigenvalues as a rising column, and the eigenvectors."""
        values, vectors = self._factorize("eigh", matrix)
        return values[..., None], vectors

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        """U, the singular values as a column, and V. Non-finite entries would hang it, and are zero."""
        xp = self.backend.xp
        u, values, vh = self._svd(xp.where(xp.isfinite(matrix), matrix, 0.0))
        return u, values[..., None], vh.mT

    def _svd(self, matrix: Array) -> Any:
        return self._factorize("svd", matrix, full_matrices=False)

    def _factorize(self, name: str, matrix: Array, **options: Any) -> Any:
        return getattr(self.backend.xp.linalg, name)(matrix, **options)

    def one_by_one(self, function: Callable[..., Array], *stacks: Array) -> Array:
        """Apply a function of plain matrices to every problem."""
        if all(stack.ndim == 2 for stack in stacks):
            return function(*stacks)
        backend, xp, batch = self.backend, self.backend.xp, batch_shape(*stacks)
        flat = [
            xp.reshape(xp.broadcast_to(one, (*batch, *one.shape[-2:])), (-1, *one.shape[-2:]))
            for one in stacks
        ]
        result = backend.xp.stack(list(map(function, *map(backend.unstack, flat))))
        return xp.reshape(result, (*batch, *result.shape[1:]))
