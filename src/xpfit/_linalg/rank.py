"""The rank decision, for every route: which singular directions are more than rounding.

The columns are scaled to unit length, so that their units have no say. A direction v then counts if
its singular value is above

    √(Σⱼ vⱼ²·noiseⱼ)  +  the noise of the arithmetic,

where noiseⱼ is the variance that storing column j has put into it.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._linalg.factorization import ORTHOGONAL, Factorization
from xpfit._linalg.minimum_norm import minimum_norm_root
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, Precision, arithmetic_noise, qr_error
from xpfit._types import Array, Operand


class ScaledSVD(NamedTuple):
    """matrix·diag(scale) = u·diag(values)·vᵀ. All but u and v are columns."""

    scale: Array
    u: Array
    values: Array
    v: Array
    threshold: Array
    significant: Array
    #: Directions below the threshold that the arithmetic has resolved. More evidence may admit them.
    faint: Array


def scaled_svd(
    precision: Precision, matrix: Array, scale: Array, noise: Array, size: tuple[int, int]
) -> ScaledSVD:
    """`scale` is one over each column's length, or zero to leave it out. `size` is the dataset's."""
    backend = precision.backend
    u, values, v = backend.linalg.svd(matrix * scale.mT)
    stored = backend.xp.sqrt((v * v).mT @ (noise * scale * scale))
    threshold = stored + arithmetic_noise(backend, precision.eps, *size)
    significant = values > threshold
    resolved = values > CLEAR_OF_ROUNDING * arithmetic_noise(backend, backend.accum_eps, *size)
    return ScaledSVD(scale, u, values, v, threshold, significant, resolved & ~significant)


def pseudo_inverse(backend: Backend, svd: ScaledSVD, units: Operand) -> Factorization:
    """Of the matrix's Gram matrix. Its solutions have the least norm once multiplied by `units`."""
    inverse = backend.xp.where(svd.significant, backend.safe_divide(1.0, svd.values), 0.0)
    root, rank = svd.v * inverse.mT, backend.count(svd.significant)
    condition = backend.sum(inverse * inverse) + (ORTHOGONAL - rank)
    root = backend.flow.cond(
        rank < backend.count(svd.scale > 0),
        lambda: minimum_norm_root(
            backend, root, svd.v, svd.significant, svd.threshold, svd.scale * units
        ),
        root,
    )
    error = qr_error(backend, condition, root.shape[-2])
    return Factorization(svd.scale * root, rank, condition, error)
