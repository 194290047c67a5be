"""Least squares reduced by orthogonal steps, which lose no accuracy to squaring.

With x = Q·r and c = Qᵀ·y, for rows x (..., n, d) and y (..., n, k),

    ‖x·θ − y‖² = ‖r·θ − c‖² + rest²    for every θ and each target.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._linalg.factorization import Factorization, Rounding, from_lower, lower_factor
from xpfit._types import Array


class QRFactor(NamedTuple):
    """r is (..., m, d), c is (..., m, k) and rest (..., 1, k). Until it is reduced, r is any rows."""

    r: Array
    c: Array
    rest: Array

    def misses(self, backend: Backend, coef: Array) -> Array:
        return backend.products.matmul(self.r, coef) - self.c

    def residual_square(self, backend: Backend, coef: Array) -> Array:
        return backend.sum(self.misses(backend, coef) ** 2) + self.rest**2

    def scaled(self, x_factor: Array, y_factor: Array) -> QRFactor:
        return QRFactor(self.r * x_factor, self.c * y_factor, self.rest * y_factor)

    def reduced(self, backend: Backend) -> QRFactor:
        """With a d × d triangle for r, by Householder's QR."""
        (x, y, rest), n_columns = self, self.r.shape[-1]
        if x.shape[-2] < n_columns:
            x, y = [_padded(backend, side, n_columns) for side in (x, y)]
        # Beyond twice as many targets as columns, forming Q is cheaper than factoring them too.
        if x.shape[:-2] == y.shape[:-2] and y.shape[-1] <= 2 * n_columns:
            joint = backend.linalg.qr_r(backend.xp.concat([x, y], axis=-1))
            r, c = joint[..., :n_columns, :n_columns], joint[..., :n_columns, n_columns:]
            left = joint[..., n_columns:, n_columns:] if joint.shape[-2] > n_columns else 0 * c
        else:
            q, r = backend.linalg.qr(x)
            c = backend.products.crossprod(q, y)
            left = y - backend.products.matmul(q, c)
        return QRFactor(r, c, backend.xp.hypot(rest, backend.norm(left)))

    def reduced_quickly(self, backend: Backend, tolerance: float) -> QRFactor:
        """`reduced`, by Cholesky where its relative error is within the tolerance."""
        xp, eps = backend.xp, backend.accum_eps
        scale = backend.power_of_two(backend.max(xp.abs(self.r)))
        x = self.r / scale
        gram = backend.products.gram(x)
        squares = backend.diagonal(gram)
        r, c, factorization = from_gram(
            backend, gram, x.mT @ self.c, Rounding(eps, squares.mT, 0 * squares)
        )
        left = backend.norm(self.c - x @ (factorization.root @ c))
        quick = QRFactor(r * scale, c, xp.hypot(self.rest, left))
        is_accurate = factorization.error < tolerance
        return backend.flow.cond(~is_accurate, lambda: self.reduced(backend), quick)


def from_gram(
    backend: Backend, gram: Array, xy: Array, rounding: Rounding
) -> tuple[Array, Array, Factorization]:
    """r and c by Cholesky, and the factorisation, whose error says how good they are."""
    keep = backend.diagonal(gram) != 0  # a column of exact zeros needs no QR
    lower = lower_factor(backend, gram, keep)
    factorization = from_lower(backend, lower, rounding, keep)
    return backend.xp.where(keep, lower.mT, 0.0), factorization.root.mT @ xy, factorization


def _padded(backend: Backend, matrix: Array, n_rows: int) -> Array:
    zeros = backend.full((n_rows - matrix.shape[-2], matrix.shape[-1]), 0, matrix.dtype)
    return backend.concat([matrix, zeros], -2)
