"""Factorisations. None raises on a value: a member that fails is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xpfit._backend.arrays import batch_shape
from xpfit._backend.products import Products
from xpfit._types import Array


class Factorisations(Products):
    def _per_member(self, function: Callable[..., Array], *stacks: Array) -> Array:
        """Apply a function of plain matrices to every member."""
        if all(stack.ndim == 2 for stack in stacks):
            return function(*stacks)
        xp, batch = self.xp, batch_shape(*stacks)
        flat = [
            xp.reshape(xp.broadcast_to(one, (*batch, *one.shape[-2:])), (-1, *one.shape[-2:]))
            for one in stacks
        ]
        result = self.stack(
            [function(*member) for member in zip(*map(self.unstack, flat), strict=True)]
        )
        return xp.reshape(result, (*batch, *result.shape[1:]))

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor."""
        try:
            return self.xp.linalg.cholesky(matrix)
        except ValueError:
            return (
                matrix * math.nan if matrix.ndim == 2 else self._per_member(self.cholesky, matrix)
            )

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        xp = self.xp
        if transposed:
            return xp.linalg.solve(lower.mT, right)
        # Pivoting would mix rows of unequal scale. An upper triangle leaves no choice of pivot.
        upper = xp.flip(lower, axis=(-2, -1))
        return xp.flip(xp.linalg.solve(upper, xp.flip(right, axis=-2)), axis=-2)

    def small_solve(self, like: Array) -> Callable[[Array, Array], Array]:
        """`solve_unit_lower` with the least overhead, for right sides like `like`."""
        return self.solve_unit_lower

    def solve_unit_lower(self, matrix: Array, right: Array) -> Array:
        """Solve with the part of `matrix` below the diagonal, and ones on it."""
        return self.solve_lower(self.add_diagonal(self.xp.tril(matrix, k=-1), 1.0), right)

    def invert_lower(self, lower: Array) -> Array:
        identity = self.eye(lower.shape[-1], lower.dtype)
        return self.solve_lower(lower, self.xp.broadcast_to(identity, lower.shape))

    def triangle(self, matrix: Array) -> Array:
        """R of the reduced QR factorisation."""
        return self.qr(matrix)[1]

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = self.xp.linalg.qr(matrix, mode="reduced")
        return q, r

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """The eigenvalues as a rising column, and the eigenvectors."""
        values, vectors = self._eigh(matrix)
        return values[..., None], vectors

    def _eigh(self, matrix: Array) -> Any:
        return self.xp.linalg.eigh(matrix)

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        """U, the singular values as a column, and V. Non-finite entries count as zero."""
        u, values, vh = self._svd(self.xp.where(self.xp.isfinite(matrix), matrix, 0.0))
        return u, values[..., None], vh.mT

    def _svd(self, matrix: Array) -> Any:
        return self.xp.linalg.svd(matrix, full_matrices=False)
