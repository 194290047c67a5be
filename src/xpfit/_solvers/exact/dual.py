"""Factors of the n × n system (Z·Zᵀ + ridge)·α = y, whose solution gives coef = reach·Zᵀ·α.

Z is the centred and weighted rows, times `reach`. So coef is the shortest in a metric: that of the
penalty, or else the user's units.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xpfit._backend import kernel
from xpfit._rows.moments import CLEAR_OF_ROUNDING
from xpfit._rows.triangle import balanced_rows
from xpfit._solvers.exact.factor import (
    arithmetic_noise,
    direction_noise,
    inverse_root,
    restrict,
    slack_of_rotations,
)
from xpfit._solvers.problem import Problem
from xpfit._types import Array


class Dual(NamedTuple):
    #: How far each coefficient moves for one unit of length, (..., d, 1).
    reach: Array
    ridge: Array
    #: The square roots of weights that sum to one, (..., n, 1).
    share: Array
    #: The mean diagonal of Z·Zᵀ. The direction that centring leaves empty is given that eigenvalue.
    size: Array
    #: W such that W·Wᵀ is the inverse of the system, and the error that it leaves in a solution.
    root: Array
    slack: Array
    rank: Array
    #: If members with several penalties share W, the inverse of each is W·diag(scales)·Wᵀ.
    scales: Array = None
    #: From QR: Zᵀ·W, which cancels if it is multiplied out, and an orthonormal basis of Z's span.
    basis: Array = None
    span: Array = None
    #: The factor for the coefficients without a penalty, beside others that have one.
    free: Dual | None = None


def row_shares(problem: Problem) -> Array:
    backend, table = problem.backend, problem.table
    if table.weights is None:
        return backend.full((table.rows, 1), table.rows**-0.5, backend.accum_dtype)
    return backend.xp.sqrt(backend.upcast(table.weights) / (table.mean_weight * table.present))


def shortest_metric(problem: Problem) -> Array:
    """The reach that makes lengths those in the user's units."""
    backend, xp, unit = problem.backend, problem.backend.xp, problem.table.unit
    if unit is None:
        return xp.ones_like(problem.moments.var_x)
    return backend.upcast(unit.x / xp.max(unit.x, axis=-1, keepdims=True)).mT


@kernel
def factorise(problem: Problem, keep: Array, ridge_floor: float | None = None) -> Dual:
    """By Cholesky. `ridge_floor` is a least penalty, relative to each feature's variance."""
    reach, ridge = _metric(problem, ridge_floor)
    if keep is not None:
        reach = problem.backend.xp.where(keep, reach, 0.0)
    return by_cholesky(problem, gram(problem, reach), reach, ridge)


def _metric(problem: Problem, ridge_floor: float | None) -> tuple[Array, Array]:
    """Infinite where free coefficients stand beside penalised ones, which only QR takes."""
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    if ridge_floor is not None:
        floor = ridge_floor * problem.moments.var_x
        reach = backend.safe_divide(1.0, xp.sqrt(floor if l2 is None else xp.maximum(l2, floor)))
        return reach, backend.full((1, 1), 1, backend.accum_dtype)
    if l2 is None:
        return shortest_metric(problem), backend.full((1, 1), 0, backend.accum_dtype)
    penalised = ~backend.all_per_problem(l2 == 0)
    return xp.where(penalised, 1 / xp.sqrt(l2), shortest_metric(problem)), backend.upcast(penalised)


@kernel
def gram(problem: Problem, reach: Array) -> Array:
    """Z·Zᵀ, added up over blocks of columns."""
    backend, table = problem.backend, problem.table
    scale = backend.cast(reach, table.dtype)
    mean = backend.cast(problem.moments.mean_x, table.dtype).mT

    def of_columns(start: Any, count: int) -> Array:
        part = table._replace(y=None).with_columns((start + backend.arange(count))[None, :])
        columns = part.block(0, table.rows).x.mT - backend.slice_rows(mean, start, count)
        return backend.products.upper_gram(columns * backend.slice_rows(scale, start, count))

    # Each block adds an n × n matrix, so it should have many columns, yet be a small part of X.
    size = table.width if table.whole else max(1024, min(table.rows, table.width // 32))
    size = max(size, backend.sizes.block_bytes // (8 * table.rows))
    share = row_shares(problem)
    return (
        share
        * backend.products.mirror(backend.flow.reduce_blocks(of_columns, table.width, size))
        * share.mT
    )


@kernel
def by_cholesky(problem: Problem, gram: Array, reach: Array, ridge: Array) -> Dual:
    """Its slack is infinite if a direction may be only rounding."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    share = row_shares(problem)
    size = backend.sum(backend.diagonal(gram)) / table.rows
    size = xp.where(size > 0, size, 1.0)
    if table.intercept:
        gram = gram + size * share * share.mT
    gram = backend.add_diagonal(gram, ridge + xp.where(share == 0, size, 0.0))
    root = inverse_root(backend, gram)
    inverse = backend.sum(root * root, -1)
    gain = backend.diagonal(gram).mT @ inverse + (2 - table.rows)
    resolved = backend.max(problem.moments.noise * reach * reach) * backend.sum(inverse) < 1
    slack = xp.where(resolved, gain * (2 * backend.eps(table.dtype)), xp.inf)
    rank = xp.where(
        ridge > 0,
        backend.sum(backend.upcast(reach > 0)),
        table.present - float(table.intercept) + 0 * ridge,
    )
    return Dual(reach, ridge, share, size, root, slack, rank)


class RowSpace(NamedTuple):
    """Rows as span·loadingsᵀ, without the directions that are only rounding, which come last."""

    span: Array
    loadings: Array
    present: Array
    #: How much the directions that are present magnify rounding.
    gain: Array


@kernel
def row_space(problem: Problem, reach: Array, ridge: Array, outside: Array = None) -> RowSpace:
    """Of the columns that `reach` lets move, less their part in the span `outside`.

    The rank is found among columns of unit length, so that no metric has a say in it. As in a tall
    table, a direction that the penalty determines stays, though the data has it only as rounding.
    """
    backend, xp, moments = problem.backend, problem.backend.xp, problem.moments
    x = balanced_rows(problem.table)[0]
    if outside is not None:
        x = x - outside @ (outside.mT @ x)
    moving = reach > 0 if moments.varies is None else (reach > 0) & moments.varies
    length = xp.where(moving, xp.sqrt(backend.at_least(moments.var_x, 0.0)), 0.0)
    scale = backend.safe_divide(1.0, length)
    u, values, v = backend.linalg.svd(x * scale.mT)
    noise = direction_noise(problem.table, moments.noise * scale * scale, v)
    penalty = ridge * ((v * v).mT @ backend.safe_divide(scale, reach) ** 2)
    computed = values > CLEAR_OF_ROUNDING * arithmetic_noise(problem.table, backend.accum_dtype)
    present = (values > noise) | (computed & (values * values + penalty > noise * noise))
    values = xp.where(present, values, 0.0)
    gain = backend.sum(backend.safe_divide(1.0, values * values)) + 2
    first = xp.argsort(backend.cast(~present, values.dtype), axis=-2, stable=True).mT
    span, loadings, present = [
        backend.gather(matrix, first, -1)
        for matrix in (xp.where(present.mT, u, 0.0), length * v * values.mT, present.mT)
    ]
    return RowSpace(span, loadings, present.mT, gain)


@kernel
def by_rotations(problem: Problem, rows: RowSpace, reach: Array, ridge: Array) -> Dual:
    """By QR of Zᵀ above the root of the ridge, which keeps small columns beside large ones."""
    backend, xp, width = problem.backend, problem.backend.xp, problem.table.width
    kept = backend.upcast(rows.present)
    damping = backend.eye(kept.shape[-2], kept.dtype) * (kept * xp.sqrt(ridge))
    stacked = backend.concat([reach * rows.loadings, damping], -2)
    # Householder's QR is accurate in every row if the rows come in order of size.
    sizes = xp.max(xp.abs(stacked), axis=-1, keepdims=True)
    order = xp.argsort(-sizes, axis=-2)
    q, r = backend.linalg.qr(backend.gather(stacked, order, -2))
    basis = backend.gather(q, xp.argsort(order, axis=-2)[..., :width, :], -2)
    basis = xp.where(rows.present.mT & (sizes[..., :width, :] > 0), basis, 0.0)
    root = rows.span @ backend.linalg.invert_lower(restrict(backend, r.mT, rows.present)).mT
    rank = xp.where(ridge > 0, backend.sum(backend.upcast(reach > 0)), backend.sum(kept))
    slack = slack_of_rotations(problem, rows.gain)
    dual = Dual(reach, ridge, row_shares(problem), 0 * slack, root, slack, rank)
    return dual._replace(basis=basis, span=rows.span)


def factorise_by_rotations(problem: Problem) -> Dual:
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    reach, ridge = _metric(problem, None)
    unpenalised = None if l2 is None else (l2 == 0) & (ridge > 0)
    if unpenalised is None or not (backend.traced or backend.any(unpenalised)):
        return by_rotations(problem, row_space(problem, reach, ridge), reach, ridge)
    # The penalised coefficients explain what the free ones cannot.
    lengths = xp.where(unpenalised, shortest_metric(problem), 0.0)
    reach = xp.where(unpenalised, 0.0, reach)
    free = by_rotations(problem, row_space(problem, lengths, 0 * ridge), lengths, 0 * ridge)
    dual = by_rotations(problem, row_space(problem, reach, ridge, free.span), reach, ridge)
    return dual._replace(free=free, rank=dual.rank + free.rank, slack=dual.slack + free.slack)
