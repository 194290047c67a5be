"""Among solutions that fit equally well, the shortest in the user's units."""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._types import Array


def shorten(
    backend: Backend, whitener: Array, v: Array, present: Array, noise: Array, lengths: Array
) -> Array:
    """Add to each column of `whitener` the null vector that makes it shortest.

    `v` holds the singular directions of columns scaled to unit length, of which the `present`
    ones are more than `noise`. `lengths` takes a coefficient back to the user's units.
    """
    xp = backend.xp
    null = xp.where(present.mT, 0.0, v)
    projector = null @ null.mT
    # Rounding links every column to the null space, and unequal units would magnify the link.
    level = xp.max(xp.where(present, 0.0, noise), axis=-2, keepdims=True)
    doubt = level * xp.sqrt(backend.total(whitener * whitener, -1))
    lengths = backend.divide(lengths, xp.max(lengths, axis=-2, keepdims=True))
    basis = lengths * xp.where(xp.abs(projector) > doubt + doubt.mT, projector, 0.0)
    basis = backend.divide(basis, xp.max(xp.abs(basis), axis=-2, keepdims=True))

    # The basis is redundant. A damped Cholesky, unlike an SVD, keeps unrelated groups apart.
    worst = xp.clip(xp.max(doubt, axis=-2, keepdims=True), max=0.01)
    overlap = basis.mT @ basis
    damping = (16 * v.shape[-1] * backend.eps(v.dtype) + worst * worst) * (
        1 + backend.diagonal(overlap)
    )
    root = backend.invert_lower(backend.cholesky(backend.add_diagonal(overlap, damping)))
    span = basis @ root.mT
    short = lengths * whitener
    for _ in range(4):
        short = short - span @ (span.mT @ short)
    short = backend.divide(short, lengths)

    # Whatever the cleaning did, the fitted values must not move.
    kept = v - null
    return short + kept @ (kept.mT @ (whitener - short))
