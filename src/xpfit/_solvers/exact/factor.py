"""Inverses of the Hessian, each with a measure of how far it can be trusted."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend
from xpfit._rows.moments import CLEAR_OF_ROUNDING, largest_present, rounding
from xpfit._rows.table import Block, Table
from xpfit._rows.triangle import Triangle
from xpfit._solvers.exact.shortest import shorten
from xpfit._solvers.problem import Problem
from xpfit._types import Array, DType

#: A factor is fit to refine with if each step leaves at most this share of the error.
TRUSTED = 0.01
#: With such a factor, this many steps reach the tolerance of any type.
MOST_STEPS = 6


class Factor(NamedTuple):
    #: W such that W·Wᵀ is the inverse of the Hessian, or its pseudo-inverse.
    root: Array
    rank: Array
    #: How much the inverse magnifies rounding: 2 for orthogonal columns.
    gain: Array
    #: The share of its error that a solution keeps through a step of refinement.
    slack: Array
    #: If members with several penalties share W, the inverse of each is W·diag(scales)·Wᵀ.
    scales: Array = None

    def solve(self, backend: Backend, right: Array) -> Array:
        along = backend.products.matmul(self.root.mT, right)
        return backend.products.matmul(
            self.root, along if self.scales is None else self.scales * along
        )


def by_cholesky(problem: Problem, keep: Array) -> Factor:
    """From the covariances, of the features in `keep` or of all. Its slack may be infinite."""
    backend, moments, l2 = problem.backend, problem.moments, problem.penalty.l2
    hessian = moments.xx if l2 is None else backend.add_diagonal(moments.xx, l2)
    root = inverse_root(backend, hessian, keep)
    rank = float(root.shape[-1]) if keep is None else backend.sum(backend.cast(keep, root.dtype))
    return rated(problem, root, rank, backend.sum(root * root, -1))


def rated(problem: Problem, root: Array, rank: Any, inverse: Array) -> Factor:
    """A factor of the covariances, given the diagonal of the inverse that it stands for."""
    backend, xp, moments = problem.backend, problem.backend.xp, problem.moments
    # The sum of the variance inflation factors. Rounding is relative to the uncentred squares.
    gain = (problem.curvature.mT + moments.mean_x * moments.mean_x) @ inverse + (2 - rank)
    # That Cholesky succeeded does not show that every direction is more than rounding.
    blur = inverse.mT @ moments.noise
    resolved, slack = blur < 1, gain * (2 * problem.eps)
    if problem.table.rounds_terms:
        slack = slack + xp.sqrt(blur)
    return Factor(
        root, backend.cast(resolved, root.dtype) * rank, gain, xp.where(resolved, slack, math.inf)
    )


def slack_of_rotations(problem: Problem, gain: Array) -> Array:
    """That of a factor that comes from the triangle, which does not square the condition."""
    backend = problem.backend
    return backend.xp.sqrt(gain * problem.table.width) * (4 * backend.accum_eps)


def inverse_root(backend: Backend, matrix: Array, keep: Array = None) -> Array:
    """The inverse of the upper Cholesky factor of the rows and columns in `keep`, zero elsewhere."""
    if keep is None:
        return backend.linalg.invert_lower(backend.linalg.cholesky(matrix)).mT
    return inverse_root(backend, restrict(backend, matrix, keep)) * backend.cast(keep, matrix.dtype)


def restrict(backend: Backend, matrix: Array, keep: Array) -> Array:
    """`matrix` in the rows and columns of `keep`, and the identity in the others."""
    return backend.xp.where(keep & keep.mT, matrix, backend.eye(matrix.shape[-1], matrix.dtype))


class Directions(NamedTuple):
    """The SVD of the triangle, under the penalty's rows, with columns scaled to unit length."""

    scale: Array
    u: Array
    values: Array
    v: Array
    noise: Array
    #: Whether each direction is more than its noise.
    present: Array


def directions(problem: Problem, triangle: Triangle, keep: Array) -> Directions:
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    r, l2 = triangle.r, problem.penalty.l2
    if l2 is not None:
        r = backend.concat([r, backend.eye(table.width, r.dtype) * xp.sqrt(l2)], -2)
    scale = backend.safe_divide(1.0, xp.sqrt(backend.sum(r * r)).mT)
    if keep is not None:
        scale = xp.where(keep, scale, 0.0)
    u, values, v = backend.linalg.svd(r * scale.mT)
    noise = direction_noise(table, problem.moments.noise * scale * scale, v)
    present = values > noise
    if not table.is_stand_in:
        # Above the noise of the arithmetic, a direction may be a large step in a few rows.
        faint = ~present & (
            values > CLEAR_OF_ROUNDING * arithmetic_noise(table, backend.accum_dtype)
        )
        present = backend.flow.cond(
            backend.any_per_problem(faint),
            lambda: present | (faint & _stands_out(problem, scale * v, noise)),
            present,
        )
    return Directions(scale, u, values, v, noise, present)


def _stands_out(problem: Problem, directions: Array, noise: Array) -> Array:
    """Whether some row lies along each direction by far more than that row's rounding."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table.widened()
    centre = 0.0 if table.centre is None else table.origin
    rounded = xp.abs(directions) * rounding(table)

    def ratios(block: Block) -> Array:
        along = (block.x - problem.moments.mean_x) @ directions
        allowed = xp.abs(block.x + centre) @ rounded + noise.mT
        return largest_present(backend, along / allowed, block.weights)

    return table._replace(y=None).reduce(ratios, xp.maximum, copies=4).mT > CLEAR_OF_ROUNDING


def by_svd(problem: Problem, triangle: Triangle, found: Directions) -> tuple[Factor, Array]:
    """The factor without the directions that are only rounding, and the solution."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    (scale, u, values, v, noise, present), r = found, triangle.r
    inverse = xp.where(present, backend.safe_divide(1.0, values), 0.0)
    whitener = v * inverse.mT
    rank = backend.sum(backend.cast(present, r.dtype))
    gain = backend.sum(inverse * inverse) + (2 - rank)
    lengths = scale if table.unit is None else scale / backend.cast(table.unit.x, r.dtype).mT
    whitener = backend.flow.cond(
        rank < backend.sum(backend.cast(scale > 0, r.dtype)),
        lambda: shorten(backend, whitener, v, present, noise, lengths),
        whitener,
    )
    root = scale * whitener
    coef = root @ (u[..., : r.shape[-2], :].mT @ triangle.c)
    return Factor(root, rank, gain, slack_of_rotations(problem, gain)), coef


def direction_noise(table: Table, noise: Array, directions: Array) -> Array:
    """The spread that rounding can give each direction among columns of unit length."""
    stored = table.backend.xp.sqrt((directions * directions).mT @ noise)
    return stored + arithmetic_noise(table, table.precision)


def arithmetic_noise(table: Table, dtype: DType) -> Any:
    """Of columns that were computed from each other in `dtype`, and of the sums over the rows."""
    eps = table.backend.eps
    return (
        eps(dtype) * (4 * table.width**0.5 + 8)
        + eps(table.backend.accum_dtype) * table.rows**0.5 / 16
    )
