"""Inverses of the Hessian, each with a measure of how far it can be trusted."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._rows.table import Table
from xpfit._rows.triangle import Triangle
from xpfit._solvers.exact.shortest import shorten
from xpfit._solvers.problem import Problem
from xpfit._types import Array

#: A factor is fit to refine with if each step leaves at most this share of the error.
TRUSTED = 0.01


class Factor(NamedTuple):
    #: W such that W·Wᵀ is the inverse of the Hessian, or its pseudo-inverse.
    root: Array
    rank: Array
    #: How much the inverse magnifies rounding: 2 for orthogonal columns.
    gain: Array
    #: The share of its error that a solution keeps through a step of refinement.
    slack: Array

    def solve(self, backend: Backend, right: Array) -> Array:
        return backend.matmul(self.root, backend.matmul(self.root.mT, right))


def by_cholesky(problem: Problem, keep: Array) -> Factor:
    """From the covariances, of the features in `keep` or of all. Its slack may be infinite."""
    backend, moments, l2 = problem.backend, problem.moments, problem.penalty.l2
    hessian = moments.xx if l2 is None else backend.add_diagonal(moments.xx, l2)
    root = inverse_root(backend, hessian, keep)
    rank = float(root.shape[-1]) if keep is None else backend.total(backend.cast(keep, root.dtype))
    inverse = backend.total(root * root, -1)
    # The sum of the variance inflation factors. Rounding is relative to the uncentred squares.
    gain = (problem.curvature.mT + moments.mean_x * moments.mean_x) @ inverse + (2 - rank)
    # That Cholesky succeeded does not show that every direction is more than rounding.
    resolved = inverse.mT @ moments.noise < 1
    slack = backend.xp.where(resolved, gain * (2 * backend.eps(problem.table.dtype)), math.inf)
    return Factor(root, backend.cast(resolved, root.dtype) * rank, gain, slack)


def inverse_root(backend: Backend, matrix: Array, keep: Array = None) -> Array:
    """The inverse of the upper Cholesky factor of the rows and columns in `keep`, zero elsewhere."""
    if keep is None:
        return backend.invert_lower(backend.cholesky(matrix)).mT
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
        r = backend.join([r, backend.eye(table.width, r.dtype) * xp.sqrt(l2)], -2)
    scale = backend.divide(1.0, xp.sqrt(backend.total(r * r)).mT)
    if keep is not None:
        scale = xp.where(keep, scale, 0.0)
    u, values, v = backend.svd(r * scale.mT)
    noise = direction_noise(table, problem.moments.noise * scale * scale, v)
    return Directions(scale, u, values, v, noise, values > noise)


def by_svd(problem: Problem, triangle: Triangle, found: Directions) -> tuple[Factor, Array]:
    """The factor without the directions that are only rounding, and the solution."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    (scale, u, values, v, noise, present), r, width = found, triangle.r, table.width
    inverse = xp.where(present, backend.divide(1.0, values), 0.0)
    whitener = v * inverse.mT
    rank = backend.total(backend.cast(present, r.dtype))
    gain = backend.total(inverse * inverse) + (2 - rank)
    lengths = scale if table.unit is None else scale / backend.cast(table.unit.x, r.dtype).mT
    whitener = backend.branch(
        rank < backend.total(backend.cast(scale > 0, r.dtype)),
        lambda: shorten(backend, whitener, v, present, noise, lengths),
        whitener,
    )
    slack = xp.sqrt(gain * width) * (4 * backend.eps(backend.wide))
    root = scale * whitener
    return Factor(root, rank, gain, slack), root @ (u[..., :width, :].mT @ triangle.c)


def direction_noise(table: Table, noise: Array, directions: Array) -> Array:
    """The spread that rounding can give each direction among columns of unit length."""
    backend = table.backend
    arithmetic = backend.eps(table.precision) * (4 * math.sqrt(table.width) + 8)
    arithmetic += backend.eps(backend.wide) * math.sqrt(table.rows) / 16
    return backend.xp.sqrt((directions * directions).mT @ noise) + arithmetic
