"""More features than rows: every matrix that is factored has the size of the rows.

The solution is the shortest in a metric: that of the penalty, or else the user's units.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import batch_shape, kernel
from xpfit._rows.residuals import Plane, fitted
from xpfit._rows.triangle import balanced_rows
from xpfit._solvers.exact.factor import TRUSTED, direction_noise, inverse_root
from xpfit._solvers.problem import Problem, Solution
from xpfit._types import Array, T


class Dual(NamedTuple):
    """The n × n system (Z·Zᵀ + ridge)·α = y, for Z = the centred, weighted rows times `reach`."""

    #: How far each coefficient moves for one unit of length, (..., d, 1).
    reach: Array
    #: One with a penalty, and zero without.
    ridge: Array
    #: The square roots of weights that sum to one, (..., n, 1).
    share: Array
    #: The eigenvalue given to the direction that centring leaves empty.
    filler: Array
    #: The inverse of the upper Cholesky factor, and the error that it leaves in a solution.
    root: Array
    slack: Array


def solve(problem: Problem) -> Solution:
    backend = problem.backend
    problem = problem._replace(table=problem.table.materialised())
    dual = factorise(problem, problem.determined)
    coef, rank, rough = _by_cholesky(problem, dual)
    coef, rank = backend.redo(rough, _by_svd, (problem, dual), (coef, rank))
    return Solution(problem.through_means(coef), rank=rank)


@kernel
def factorise(problem: Problem, keep: Array, ridge_floor: float | None = None) -> Dual:
    """`ridge_floor` is a least penalty, relative to each feature's variance."""
    backend, xp, table, moments = (
        problem.backend,
        problem.backend.xp,
        problem.table,
        problem.moments,
    )
    reach, ridge = _metric(problem, ridge_floor)
    if keep is not None:
        reach = xp.where(keep, reach, 0.0)
    share = backend.full((table.rows, 1), 1 / table.rows, backend.wide)
    if table.weights is not None:
        share = backend.widen(table.weights) / (table.mean_weight * table.present)
    share = xp.sqrt(share)

    gram = _reduce_columns(problem, reach, backend.upper_gram)
    gram = share * backend.mirror(gram) * share.mT
    size = backend.total(backend.diagonal(gram)) / table.rows
    size = xp.where(size > 0, size, 1.0)
    if table.intercept:  # centring left one direction empty
        gram = gram + size * share * share.mT
    gram = backend.add_diagonal(gram, ridge + xp.where(share == 0, size, 0.0))
    root = inverse_root(backend, gram)
    inverse = backend.total(root * root, -1)
    gain = backend.diagonal(gram).mT @ inverse + (2 - table.rows)
    noise = xp.max(moments.noise * reach * reach, axis=-2, keepdims=True)
    resolved = noise * backend.total(inverse) < 1
    slack = xp.where(resolved, gain * (2 * backend.eps(table.dtype)), xp.inf)
    return Dual(reach, ridge, share, size * float(table.intercept), root, slack)


def _metric(problem: Problem, ridge_floor: float | None) -> tuple[Array, Array]:
    """Infinite where free coefficients stand beside penalised ones, which only the SVD takes."""
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    if ridge_floor is not None:
        floor = ridge_floor * problem.moments.var_x
        reach = backend.divide(1.0, xp.sqrt(floor if l2 is None else xp.maximum(l2, floor)))
        return reach, backend.full((1, 1), 1, backend.wide)
    if l2 is None:
        return _lengths(problem), backend.full((1, 1), 0, backend.wide)
    penalised = ~backend.every(l2 == 0)
    return xp.where(penalised, 1 / xp.sqrt(l2), _lengths(problem)), backend.widen(penalised)


def _lengths(problem: Problem) -> Array:
    """The reach that makes lengths those in the user's units."""
    backend, xp, unit = problem.backend, problem.backend.xp, problem.table.unit
    if unit is None:
        return xp.ones_like(problem.moments.var_x)
    return backend.widen(unit.x / xp.max(unit.x, axis=-1, keepdims=True)).mT


def _reduce_columns(problem: Problem, reach: Array, measure: Callable[[Array], T]) -> T:
    """Add up `measure` of blocks of centred and scaled columns, each with one column to a row."""
    backend, table = problem.backend, problem.table
    scale = backend.cast(reach, table.dtype)
    mean = backend.cast(problem.moments.mean_x, table.dtype).mT

    def read(start: Any, count: int) -> T:
        part = table._replace(y=None).with_columns((start + backend.arange(count))[None, :])
        columns = part.block(0, table.rows).x.mT - backend.rows(mean, start, count)
        return measure(columns * backend.rows(scale, start, count))

    size = table.width if table.whole else max(1024, min(table.rows, table.width // 32))
    return backend.reduce_blocks(
        read, table.width, max(size, backend.block_bytes // (8 * table.rows))
    )


def spread(problem: Problem, dual: Dual, alpha: Array) -> Array:
    """Zᵀ·α, in units of the metric."""
    backend, table = problem.backend, problem.table
    values = dual.share * alpha
    plain = table._replace(
        y=values,
        unit=_x_only(table.unit),
        centre=_x_only(table.centre),
        offset=_x_only(table.offset),
    )
    product = plain.reduce(lambda block: backend.cross(block.x, block.y))
    return dual.reach * (product - problem.moments.mean_x.mT * backend.total(values))


def _x_only(pair: Any) -> Any:
    return None if pair is None else pair._replace(y=None)


def gather(problem: Problem, dual: Dual, coef: Array, targets: bool = False) -> Array:
    """The weighted and centred fitted values of `coef`, less the targets if those are wanted."""
    backend, table = problem.backend, problem.table
    plane = problem.through_means(coef) if targets else Plane(coef, -problem.moments.mean_x @ coef)
    values = table.map(lambda block: fitted(table, block, plane) - (block.y if targets else 0.0))
    return dual.share * backend.widen(values)


@kernel
def _by_cholesky(problem: Problem, dual: Dual) -> tuple[Array, Array, Array]:
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    batch, targets = batch_shape(problem.moments.xy, dual.root), table.y.shape[-1]

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coef, alpha, error = state
        residual = gather(problem, dual, coef, targets=True) + dual.ridge * alpha
        step = dual.root @ (dual.root.mT @ residual)
        return coef - dual.reach * spread(problem, dual, step), alpha - step, error * dual.slack

    trusted = dual.slack < TRUSTED
    coef, _, _ = backend.repeat(
        refine,
        (
            backend.full((*batch, table.width, targets), 0, backend.wide),
            backend.full((*batch, table.rows, targets), 0, backend.wide),
            backend.full((*batch, 1, 1), 1, backend.wide),
        ),
        lambda state: trusted & (state[2] > table.tolerance),
        limit=6,
    )
    rank = xp.where(
        dual.ridge > 0,
        _determined(problem, dual),
        table.present - float(table.intercept) + 0 * dual.ridge,
    )
    return coef, xp.broadcast_to(rank, (*batch, 1, 1)), xp.broadcast_to(~trusted, (*batch, 1, 1))


def _determined(problem: Problem, dual: Dual) -> Array:
    backend = problem.backend
    return backend.total(backend.widen(dual.reach > 0))


@kernel
def _by_svd(problem: Problem, dual: Dual) -> tuple[Array, Array]:
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    (x, y, *_), lengths = balanced_rows(problem.table), _lengths(problem)
    free, span, rank = _operator(
        problem, x, lengths if l2 is None else xp.where(l2 == 0, lengths, 0.0), 0.0
    )
    if l2 is None:
        return free(y), rank
    # The penalised coefficients explain what the free ones cannot.
    rest = x - span @ (span.mT @ x)
    penalised, _, _ = _operator(problem, rest, backend.divide(1.0, xp.sqrt(l2)), 1.0)
    coef = penalised(y - span @ (span.mT @ y))
    return coef + free(y - x @ coef), rank + backend.total(backend.widen(l2 > 0))


def _operator(
    problem: Problem, x: Array, reach: Array, ridge: float
) -> tuple[Callable[[Array], Array], Array, Array]:
    """The map from targets to the coefficients that `reach` lets move, their span, and its rank.

    The rank is found among columns of unit length. Only then does the metric come in.
    """
    backend, xp, moments, rows = problem.backend, problem.backend.xp, problem.moments, x.shape[-2]
    moving = reach > 0 if moments.varies is None else (reach > 0) & moments.varies
    length = xp.where(moving, xp.sqrt(backend.at_least(moments.var_x, 0.0)), 0.0)
    scale = backend.divide(1.0, length)
    u, values, v = backend.svd(x * scale.mT)
    present = values > direction_noise(problem.table, moments.noise * scale * scale, v)
    span = xp.where(present.mT, u, 0.0)

    # Householder's QR is accurate in every row if the rows come in order of size.
    basis = xp.where(present.mT, v, 0.0) * (length * reach)
    order = xp.argsort(-xp.max(xp.abs(basis), axis=-1, keepdims=True), axis=-2)
    first = xp.argsort(backend.cast(~present, basis.dtype), axis=-2, stable=True)
    q, _ = backend.qr(backend.gather(backend.gather(basis, first.mT, -1), order, -2))
    kept = backend.gather(present, first, -2)
    q = xp.where(kept.mT & moving, backend.gather(q, xp.argsort(order, axis=-2), -2), 0.0)

    # In that basis the problem is square.
    damping = backend.eye(rows, q.dtype) * backend.cast(~kept | (ridge > 0), q.dtype)
    left, right = backend.qr(backend.join([values * (basis.mT @ q), damping], -2))
    inner = backend.invert_lower(right.mT).mT @ left[..., :rows, :].mT @ span.mT
    return lambda y: reach * (q @ (inner @ y)), span, backend.total(backend.cast(present, q.dtype))
