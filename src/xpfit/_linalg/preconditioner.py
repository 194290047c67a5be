"""Cheap stand-ins P for the inverse of a Hessian H = rowsᵀ·rows + diag(extra), (..., d, d).

A small H is simply inverted. Of a large one, a randomised Nyström approximation BᵀB of low rank keeps
the steep directions, and a diagonal Δ all that is left. By Woodbury's identity,

    P = (BᵀB + Δ)⁻¹ = Δ⁻¹ − root·rootᵀ,    root = Δ⁻¹·Bᵀ·L⁻ᵀ,    L·Lᵀ = I + B·Δ⁻¹·Bᵀ.

It takes O(d·rank) to hold and to apply. A preconditioner changes only how fast a method converges.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._linalg.factorization import lower_factor
from xpfit._types import Array, given


class Preconditioner(NamedTuple):
    """Either diag(diagonal) − root·rootᵀ, whose root may be left out, or a dense matrix."""

    diagonal: Array | None = None
    root: Array | None = None
    dense: Array | None = None
    #: A number that no eigenvalue of P·H is below, if one is known. It may be zero.
    least: Array | None = None

    def times(self, vectors: Array) -> Array:
        if self.dense is not None:
            return self.dense @ vectors
        scaled = given(self.diagonal) * vectors
        return scaled if self.root is None else scaled - self.root @ (self.root.mT @ vectors)

    def inner_products(self, backend: Backend, rows: Array, factors: Array) -> Array:
        """rows·P·rowsᵀ, with each column times one of the `factors`, which are a row."""
        transposed_times = backend.products.transposed_times
        if self.dense is not None:
            return rows @ (self.dense @ transposed_times(rows, factors))
        products = (rows * given(self.diagonal).mT) @ rows.mT
        if self.root is not None:
            along = rows @ self.root
            products = products - along @ along.mT
        return products * factors

    def squared_lengths(self, backend: Backend, rows: Array) -> Array:
        """x·P·xᵀ for each row x."""
        if self.dense is not None:
            return backend.sum(rows * (rows @ self.dense), -1)
        squares = (rows * rows) @ given(self.diagonal)
        return squares if self.root is None else squares - backend.sum((rows @ self.root) ** 2, -1)


def by_cholesky(backend: Backend, hessian: Array, floor: Array, keep: Array) -> Preconditioner:
    """Of hessian + diag(floor), over the coefficients in `keep`. If that fails, of its diagonal."""
    xp, matrix = backend.xp, backend.add_diagonal(hessian, floor)
    root = backend.linalg.invert_lower(lower_factor(backend, matrix, keep)).mT
    lengths = xp.sqrt(xp.where(keep, backend.diagonal(matrix), 1.0))
    is_sound = backend.all_per_problem(xp.isfinite(root))
    root = xp.where(keep, xp.where(is_sound, root, backend.eye(root.shape[-1]) / lengths), 0.0)
    # P·hessian = I − P·diag(floor), and the trace of the latter bounds its eigenvalues.
    least = backend.at_least(1 - floor.mT @ backend.sum(root * root, -1), 0.0)
    return Preconditioner(dense=root @ root.mT, least=xp.where(is_sound, least, 0.0))


def low_rank_part(backend: Backend, rows: Array, scaling: Array, rank: int) -> Array:
    """B: the rows, projected on the span of their products with a few of themselves.

    `scaling`, a column, is the diagonal metric of those products. It takes out the columns' units.
    """
    few = rows[..., :: rows.shape[-2] // rank, :][..., :rank, :]
    basis, _ = backend.linalg.qr(rows @ (backend.cast(scaling, rows.dtype) * few.mT))
    return backend.upcast(basis.mT @ rows)


def by_woodbury(
    backend: Backend, low_rank: Array, inverse_rest: Array, least: Array
) -> Preconditioner:
    """From B and Δ⁻¹. If that fails, from the diagonal of BᵀB + Δ."""
    xp, inner = backend.xp, (low_rank * inverse_rest.mT) @ low_rank.mT
    inverse = backend.linalg.invert_lower(backend.linalg.cholesky(backend.add_diagonal(inner, 1.0)))
    is_sound = backend.all_per_problem(xp.isfinite(inverse))
    root = (xp.where(is_sound, inverse, 0.0) @ low_rank).mT
    root *= inverse_rest
    plain = inverse_rest / (1 + inverse_rest * backend.products.column_dots(low_rank, low_rank).mT)
    diagonal = xp.where(is_sound, inverse_rest, plain)
    return Preconditioner(diagonal, root, least=xp.where(is_sound, least, 0.0))
