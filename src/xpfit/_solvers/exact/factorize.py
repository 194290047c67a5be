"""The two factorisations of a tall problem's Hessian, gram + diag(l2), over the features in `keep`.

Cholesky starts from the Gram matrix, and so squares the condition of the columns. The other starts
from their QR factor r, and takes the SVD of r stacked over √l2, which also decides the rank.
"""

from __future__ import annotations

from xpfit._data.source import Block, Source
from xpfit._linalg.factorization import (
    Factorization,
    Triangular,
    cholesky,
    factor_dtype,
    triangular,
)
from xpfit._linalg.rank import ScaledSVD, pseudo_inverse, scaled_svd
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING
from xpfit._objective.problem import Problem
from xpfit._stats.row_qr import FLAT
from xpfit._types import Array, given


def by_cholesky(problem: Problem, keep: Array | None) -> Factorization:
    return cholesky(problem.backend, problem.hessian, problem.rounding(), keep)


def by_triangle(problem: Problem, keep: Array | None) -> Triangular:
    """`by_cholesky`, in the cheapest type and without a root, for a Hessian that is only solved with."""
    backend, gram, l2 = problem.backend, given(problem.stats.gram), problem.penalty.l2
    dtype = factor_dtype(problem.precision, problem.dims.n_features)
    hessian = backend.cast(gram, dtype) if l2 is None else backend.add_diagonal(gram, l2, dtype)
    return triangular(backend, hessian, problem.rounding(), keep)


def by_qr(problem: Problem, keep: Array | None) -> tuple[Factorization, ScaledSVD]:
    """`problem` comes from `with_qr`."""
    backend, xp, data = problem.backend, problem.backend.xp, problem.data
    r, l2 = given(problem.stats.factor).r, problem.penalty.l2
    if l2 is not None:
        r = backend.concat([r, backend.eye(r.shape[-1]) * xp.sqrt(l2)], -2)
    scale = backend.safe_divide(1.0, xp.sqrt(backend.sum(r * r)).mT)
    scale = scale if keep is None else xp.where(keep, scale, 0.0)
    svd = scaled_svd(problem.precision, r, scale, problem.stats.noise, problem.dims[:2])
    if data is not None:  # a faint direction may be a large step in a few rows
        significant = backend.flow.cond(
            backend.any_per_problem(svd.faint),
            lambda: svd.significant | (svd.faint & _stands_out(problem, data, svd)),
            svd.significant,
        )
        svd = svd._replace(significant=significant)
    inverse = pseudo_inverse(backend, svd, 1 / problem.coordinates.x_unit)
    if problem.dims.is_sparse:  # most of its factor comes from the Gram matrix
        inverse = inverse._replace(error=inverse.error + problem.eps / FLAT)
    return inverse, svd


def _stands_out(problem: Problem, data: Source, svd: ScaledSVD) -> Array:
    """Whether some row lies along each direction by far more than that row's rounding."""
    xp, coordinates, directions = problem.backend.xp, problem.coordinates, svd.scale * svd.v
    rounded = xp.abs(directions) * data.meta.X.input_eps(problem.precision)

    def ratios(block: Block) -> Array:
        along = (block.x - problem.stats.mean_x) @ directions
        return block.largest(
            along / (xp.abs(block.x + coordinates.x_origin) @ rounded + svd.threshold.mT)
        )

    rows = data.upcast().densely().without_targets().in_coordinates(coordinates)
    return rows.reduce(ratios, xp.maximum, copies=4).mT > CLEAR_OF_ROUNDING
