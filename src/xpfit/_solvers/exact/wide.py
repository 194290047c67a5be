"""More features than rows: every matrix that is factored has the size of the rows.

The solution is the shortest in a metric: that of the penalty, or else the user's units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import batch_shape, kernel
from xpfit._rows.residuals import Plane, fitted
from xpfit._rows.table import Table
from xpfit._solvers.exact.factor import TRUSTED, direction_noise, inverse_root
from xpfit._solvers.exact.ladder import tolerance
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
        share = backend.cast(table.weights, backend.wide) / (table.mean_weight * table.present)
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
    return Dual(reach, ridge, share, root, slack)


def _metric(problem: Problem, ridge_floor: float | None) -> tuple[Array, Array]:
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    var_x, unit = problem.moments.var_x, problem.table.unit
    plain = xp.ones_like(var_x) if unit is None else backend.cast(unit.x, backend.wide).mT
    plain = plain / xp.max(plain, axis=-2, keepdims=True)
    if l2 is None and ridge_floor is None:
        return plain, backend.full((1, 1), 0, backend.wide)
    l2 = 0 * var_x if l2 is None else l2
    # A free coefficient among penalised ones is the limit of a vanishing penalty.
    least = backend.eps(backend.wide) ** 2 if ridge_floor is None else ridge_floor
    penalised = ~backend.every(l2 == 0) | (ridge_floor is not None)
    reach = backend.divide(1.0, xp.sqrt(xp.maximum(l2, least * var_x)))
    return xp.where(penalised, reach, plain), backend.cast(penalised, backend.wide)


def _reduce_columns(problem: Problem, reach: Array, measure: Callable[[Array], T]) -> T:
    """Add up `measure` of blocks of centred and scaled columns, each with one column to a row."""
    backend, table = problem.backend, problem.table
    scale = backend.cast(reach, table.dtype)
    mean = backend.cast(problem.moments.mean_x, table.dtype).mT

    def read(start: Any, count: int) -> T:
        columns = table.columns(start, count).mT - backend.rows(mean, start, count)
        return measure(columns * backend.rows(scale, start, count))

    size = table.width if table.whole else max(1024, min(table.rows, table.width // 32))
    return backend.reduce_blocks(
        read, table.width, max(size, backend.block_bytes // (8 * table.rows))
    )


def spread(problem: Problem, dual: Dual, alpha: Array) -> Array:
    """Zᵀ·α, in units of the metric."""
    backend, table = problem.backend, problem.table
    values = dual.share * alpha
    plain = table._replace(y=values, unit=_x_only(table.unit), centre=_x_only(table.centre))
    product = plain.reduce(lambda block: backend.cross(block.x, block.y))
    return dual.reach * (product - problem.moments.mean_x.mT * backend.total(values))


def _x_only(pair: Any) -> Any:
    return None if pair is None else pair._replace(y=None)


def gather(problem: Problem, dual: Dual, coef: Array, targets: bool = False) -> Array:
    """The weighted and centred fitted values of `coef`, less the targets if those are wanted."""
    backend, table = problem.backend, problem.table
    plane = problem.through_means(coef) if targets else Plane(coef, -problem.moments.mean_x @ coef)
    values = table.map(lambda block: fitted(table, block, plane) - (block.y if targets else 0.0))
    return dual.share * backend.cast(values, backend.wide)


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
        lambda state: trusted & (state[2] > tolerance(table)),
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
    return backend.total(backend.cast(dual.reach > 0, backend.wide))


@kernel
def _by_svd(problem: Problem, dual: Dual) -> tuple[Array, Array]:
    """Find the rank among columns of unit length, and only then bring in the metric."""
    backend, xp, moments = problem.backend, problem.backend.xp, problem.moments
    table: Table = problem.table.widened()
    x, y, _ = table.block(0, table.rows)
    if table.intercept:
        x, y = [side - (dual.share * dual.share).mT @ side for side in (x, y)]
    length = xp.sqrt(backend.at_least(moments.var_x, 0.0))
    scale = backend.divide(
        1.0, length if moments.varies is None else xp.where(moments.varies, length, 0.0)
    )
    u, values, v = backend.svd(dual.share * x * scale.mT)
    present = values > direction_noise(table, moments.noise * scale * scale, v)

    # Householder's QR is accurate in every row if the rows come in order of size.
    basis = xp.where(present.mT & (scale > 0), v, 0.0) * (length * dual.reach)
    order = xp.argsort(-xp.max(xp.abs(basis), axis=-1, keepdims=True), axis=-2)
    first = xp.argsort(backend.cast(~present, basis.dtype), axis=-2, stable=True)
    q, _ = backend.qr(_sorted(xp, _sorted(xp, basis.mT, first).mT, order))
    kept = _sorted(xp, present, first)
    q = xp.where(kept.mT, _sorted(xp, q, xp.argsort(order, axis=-2)), 0.0)

    # In that basis the problem is square.
    damping = backend.eye(table.rows, q.dtype) * xp.where(kept, dual.ridge, 1.0)
    left, right = backend.qr(backend.join([values * (basis.mT @ q), damping], -2))
    target = left[..., : table.rows, :].mT @ (xp.where(present, u.mT @ (dual.share * y), 0.0))
    coef = dual.reach * (q @ (backend.invert_lower(right.mT).mT @ target))
    rank = backend.total(backend.cast(present, q.dtype))
    return coef, xp.where(dual.ridge > 0, _determined(problem, dual), rank)


def _sorted(xp: Any, matrix: Array, order: Array) -> Array:
    matrix, order = xp.broadcast_arrays(matrix, order)
    return xp.take_along_axis(matrix, order, axis=-2)
