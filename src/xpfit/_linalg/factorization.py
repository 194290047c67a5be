"""The inverse of a symmetric positive semidefinite matrix H, (..., m, m), and how far to trust it.

Cholesky, QR and the SVD all end in a root W with W·Wᵀ = H⁻¹, or its pseudo-inverse.

The `condition` is an estimate for H with a unit diagonal, so the units of the columns do not matter:

    condition = 2 + Σⱼ (VIFⱼ − 1),    with the variance inflation factors VIFⱼ = Hⱼⱼ·(H⁻¹)ⱼⱼ.

Their sum is the trace of the scaled inverse, so it grows as one over the least eigenvalue, however
that direction is spread. Orthogonal columns add nothing, however many there are. Like the usual
condition number of H, it is the square of that of the columns, and times eps it is a relative error.

The errors along m flat directions add up as squares, so the trace overstates them up to √m times. A
large matrix therefore takes Frobenius's norm in its place, which a few solves estimate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import NARROW, Backend
from xpfit._linalg.tolerances import MAX_CONTRACTION, Precision, cholesky_error, start_vector
from xpfit._types import Array, DType, Operand

#: The condition of orthogonal columns. Each variance inflation factor adds what it has above one.
ORTHOGONAL = 2
#: So many probes all miss a direction by a factor of ten about once in a million times.
#: Their entries are sines.
_PROBES, _PROBE_VARIANCE = 8, 1 / 2
#: Above this size the condition is probed, and a factor that is only solved with is not inverted.
LARGE = NARROW


class Factorization(NamedTuple):
    root: Array
    #: These are (..., 1, 1).
    rank: Array
    condition: Array
    #: The relative error of a solve, not squared. It is also the share that survives a refinement.
    error: Array
    #: Filter factors: if a batch of matrices shares the root, the inverse of each is W·diag(filters)·Wᵀ.
    filters: Array | None = None

    @property
    def is_trusted(self) -> Array:
        """Whether it is fit to refine with."""
        return self.error < MAX_CONTRACTION

    def half_solve(self, backend: Backend, right: Array) -> Array:
        """The coordinates of H⁻¹·right among the columns of the root."""
        along = backend.products.matmul(self.root.mT, right)
        return along if self.filters is None else self.filters * along

    def solve(self, backend: Backend, right: Array) -> Array:
        return backend.products.matmul(self.root, self.half_solve(backend, right))


class Triangular(NamedTuple):
    """A Cholesky factor, to solve with. To invert a large one would take three times as long."""

    lower: Array
    #: One for each row that is kept, and zero for the others.
    kept: Array
    rank: Array
    condition: Array
    error: Array

    @property
    def is_trusted(self) -> Array:
        return self.error < MAX_CONTRACTION

    def solve(self, backend: Backend, right: Array) -> Array:
        return _solve_in_its_type(backend, self.lower, self.kept * right)


class Rounding(NamedTuple):
    """What the entries of a Gram matrix carry before it is factored."""

    #: The relative rounding of its sums, and the uncentred squares that it is relative to, as a row.
    eps: Operand
    squares: Array
    #: The variance that rounding has put into each column, as a column.
    noise: Array
    #: Whether that is an error of ours, as in computed terms, and not a property of the input.
    noise_is_error: bool = False


def cholesky(
    backend: Backend, matrix: Array, rounding: Rounding, keep: Array | None = None
) -> Factorization:
    """Of the rows and columns in `keep`, or of all. Where it fails, its error is infinite."""
    return from_lower(backend, lower_factor(backend, matrix, keep), rounding, keep)


def triangular(
    backend: Backend, matrix: Array, rounding: Rounding, keep: Array | None
) -> Triangular:
    """`cholesky`, without the root."""
    size, lower = matrix.shape[-1], lower_factor(backend, matrix, keep)
    kept = backend.full((size, 1), 1) if keep is None else backend.upcast(keep)
    vectors = kept * probe_vectors(backend, size)
    # The root times the probes, whose squares estimate those of its rows.
    rows = backend.linalg.solve_lower(lower, backend.cast(vectors, lower.dtype), transposed=True)
    inverse_diagonal = backend.sum(backend.upcast(rows) ** 2, -1) / (_PROBES * _PROBE_VARIANCE)
    condition = _probe(
        backend, functools.partial(_solve_in_its_type, backend, lower), vectors, rounding
    )
    verdict = assess(backend, backend.sum(kept), inverse_diagonal, rounding, condition)
    return Triangular(lower, kept, *verdict)


def _solve_in_its_type(backend: Backend, lower: Array, right: Array) -> Array:
    return backend.upcast(backend.linalg.cholesky_solve(lower, backend.cast(right, lower.dtype)))


def factor_dtype(precision: Precision, size: int) -> DType:
    """The type of its products is enough for a large Gram matrix, which has their rounding anyway."""
    return precision.working if size > LARGE else precision.backend.accum_dtype


def lower_factor(backend: Backend, matrix: Array, keep: Array | None) -> Array:
    return backend.linalg.cholesky(matrix if keep is None else restrict(backend, matrix, keep))


def restrict(backend: Backend, matrix: Array, keep: Array) -> Array:
    """`matrix` in the rows and columns of `keep`, and the identity in the others."""
    return backend.xp.where(keep & keep.mT, matrix, backend.eye(matrix.shape[-1], matrix.dtype))


def from_lower(
    backend: Backend, lower: Array, rounding: Rounding, keep: Array | None = None
) -> Factorization:
    root = backend.upcast(backend.linalg.invert_lower(lower)).mT
    rank: Operand = float(root.shape[-1])
    if keep is not None:
        root, rank = root * backend.upcast(keep), backend.count(keep)
    condition = None
    if root.shape[-1] > LARGE:
        vectors = probe_vectors(backend, root.shape[-1])
        vectors = vectors if keep is None else vectors * backend.upcast(keep)
        condition = _probe(backend, lambda right: root @ (root.mT @ right), vectors, rounding)
    verdict = assess(backend, rank, backend.sum(root * root, -1), rounding, condition)
    return Factorization(root, *verdict)


def _probe(
    backend: Backend, solve: Callable[[Array], Array], vectors: Array, rounding: Rounding
) -> Array:
    lengths = backend.xp.sqrt(rounding.squares.mT)
    return probed_condition(backend, vectors, solve(lengths * vectors), lengths)


def assess(
    backend: Backend,
    rank: Operand,
    inverse_diagonal: Array,
    rounding: Rounding,
    condition: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The rank, the condition and the error of every factorisation that starts from a Gram matrix."""
    if condition is None:
        condition = rounding.squares @ inverse_diagonal + (ORTHOGONAL - rank)
    error = cholesky_error(condition, rounding.eps)
    # That Cholesky succeeded does not show that every direction is more than rounding.
    noise_share = inverse_diagonal.mT @ rounding.noise
    resolved = noise_share < 1
    if rounding.noise_is_error:
        error = error + backend.xp.sqrt(noise_share)
    error = backend.xp.where(resolved, error, math.inf)
    return backend.upcast(resolved) * rank, condition, error


def probe_vectors(backend: Backend, size: int) -> Array:
    return start_vector(backend, size, _PROBES)


def probed_condition(backend: Backend, vectors: Array, solved: Array, lengths: Array) -> Array:
    """From `solved`, which is H⁻¹·(lengths·vectors). The lengths are the root of H's diagonal, or zero.

    With a unit diagonal, it estimates 2 + ‖H⁻¹ − I‖ in Frobenius's norm, which is what multiplies
    independent roundings of H's entries.
    """
    xp = backend.xp
    change = xp.where(lengths > 0, lengths * solved - vectors, 0.0)
    squares = backend.sum(backend.sum(change * change), -1)
    return ORTHOGONAL + xp.sqrt(squares / (_PROBES * _PROBE_VARIANCE))
