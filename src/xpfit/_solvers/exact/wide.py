"""More features than rows: every matrix that is factored has the size of the rows.

The dual system is solved and refined against the rows, as the ladder does for tall tables: by
Cholesky where that can be trusted and by QR where not, and last with precise sums if need be.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import batch_shape, kernel
from xpfit._backend.batches import update_where
from xpfit._rows.accuracy import user_lengths
from xpfit._rows.doubled import precise_products, precise_residuals
from xpfit._rows.residuals import Plane, fitted, products
from xpfit._solvers.exact.dual import Dual, factorise, factorise_by_rotations
from xpfit._solvers.exact.factor import MOST_STEPS, TRUSTED
from xpfit._solvers.problem import Problem, Solution
from xpfit._types import Array


class _Iterate(NamedTuple):
    coef: Array
    alpha: Array
    #: The squared error that the steps so far have left, in the metric, for each target.
    error: Array


def solve(problem: Problem) -> Solution:
    problem = problem._replace(table=problem.table.materialised())
    dual = factorise(problem, problem.determined)
    found = solve_with(problem, dual)
    untrusted = problem.backend.xp.broadcast_to(~(dual.slack < TRUSTED), found.rank.shape)
    return update_where(problem.backend, untrusted, _by_rotations, (problem,), found)


def _by_rotations(problem: Problem) -> Solution:
    problem = problem._replace(table=problem.table.widened())
    return solve_with(problem, factorise_by_rotations(problem))


def solve_with(problem: Problem, dual: Dual) -> Solution:
    iterate, rough = _in_own_arithmetic(problem, dual)
    coef = update_where(problem.backend, rough, _precisely, (problem, dual, iterate), iterate.coef)
    rank = problem.backend.xp.broadcast_to(dual.rank, rough.shape)
    return Solution(problem.through_means(coef), rank=rank)


def spread(problem: Problem, dual: Dual, alpha: Array) -> Array:
    """Zᵀ·α, in units of the metric."""
    return dual.reach * products(problem.table, problem.moments, dual.share * alpha)


def gather(problem: Problem, dual: Dual, coef: Array, targets: bool = False) -> Array:
    """The weighted and centred fitted values of `coef`, less the targets if those are wanted."""
    backend, table = problem.backend, problem.table
    plane = problem.through_means(coef) if targets else Plane(coef, -problem.moments.mean_x @ coef)
    values = table.map(lambda block: fitted(table, block, plane) - (block.y if targets else 0.0))
    return dual.share * backend.upcast(values)


def weighted_targets(problem: Problem, dual: Dual) -> Array:
    """The right side of the dual system."""
    table = problem.table
    y = table.with_columns(problem.backend.arange(1)[None, :]).block(0, table.rows).y
    return dual.share * (problem.backend.upcast(y) - problem.moments.mean_y)


@kernel
def _in_own_arithmetic(problem: Problem, dual: Dual) -> tuple[_Iterate, Array]:
    """The solution, and which members it leaves too rough."""
    backend, xp = problem.backend, problem.backend.xp
    table, moments = problem.table, problem.moments
    coef, alpha = _correction(problem, dual, weighted_targets(problem, dual), spread)
    first = _Iterate(coef, alpha, dual.slack**2 * _square_length(problem, dual, coef))

    def refine(iterate: _Iterate) -> _Iterate:
        return _refined(problem, dual, iterate, gather(problem, dual, iterate.coef, True), spread)

    def floor(iterate: _Iterate) -> Array:
        """The squared error from rounding: 2 eps in the residuals, and 4 in the sums of Zᵀ·α."""
        terms = moments.var_y + backend.sum(moments.var_x * iterate.coef**2)
        columns = backend.sum(dual.root * dual.root).mT
        inverse = backend.sum(columns if dual.scales is None else columns * dual.scales)
        sums = 16 * dual.size * backend.sum(iterate.alpha**2)
        return backend.eps(table.dtype) ** 2 * (4 * terms * inverse / table.rows + sums)

    def is_improving(iterate: _Iterate) -> Array:
        removable = xp.where(iterate.error > floor(iterate), iterate.error, 0.0)
        return _is_rough(problem, dual, iterate.coef, removable)

    last = backend.flow.while_loop(refine, first, is_improving, MOST_STEPS)
    rough = _is_rough(problem, dual, last.coef, last.error + floor(last))
    return last, xp.broadcast_to(rough, (*batch_shape(last.coef), 1, 1))


@kernel
def _precisely(problem: Problem, dual: Dual, iterate: _Iterate) -> Array:
    backend, table, moments = problem.backend, problem.table.widened(), problem.moments
    problem = problem._replace(table=table)

    def spread_precisely(problem: Problem, dual: Dual, alpha: Array) -> Array:
        return dual.reach * precise_products(table, moments, dual.share * alpha)

    def refine(iterate: _Iterate) -> _Iterate:
        residual = dual.share * precise_residuals(
            table, moments, problem.through_means(iterate.coef)
        )
        if table.intercept:  # the level was only as accurate as the means
            residual = residual - dual.share * (dual.share.mT @ residual)
        return _refined(problem, dual, iterate, residual, spread_precisely)

    # No residual shows what rounding has added outside the span of the rows, but Zᵀ·α does.
    coef, alpha, error = iterate
    spanned = dual.reach * spread_precisely(problem, dual, alpha)
    if dual.basis is None:
        coef = spanned
    else:
        coef, alpha = _without_defect(problem, dual, coef, alpha, spanned)
    return backend.flow.while_loop(
        refine,
        _Iterate(coef, alpha, error + backend.xp.inf),
        lambda iterate: _is_rough(problem, dual, iterate.coef, iterate.error),
        MOST_STEPS + 1 if backend.can_stop else 2,
    ).coef


def _without_defect(
    problem: Problem, dual: Dual, coef: Array, alpha: Array, spanned: Array
) -> tuple[Array, Array]:
    """coef and α, moved so that coef is `spanned` by α, while their residual stays as it is.

    With the defect e = coef − Zᵀ·α and K = Z·Zᵀ + ridge, α gains K⁻¹·Z·e and coef Zᵀ·K⁻¹·Z·e − e.
    """
    backend = problem.backend
    length, defect = [backend.safe_divide(1.0, dual.reach) * one for one in (coef, coef - spanned)]
    # Beside a very large column, the rounding of α makes a defect that is itself no correction.
    small = backend.sum(defect * defect) < TRUSTED * backend.sum(length * length)
    defect = backend.xp.where(small, defect, 0.0)
    along = backend.products.matmul(dual.basis.mT, defect)
    along = along if dual.scales is None else dual.scales * along
    change = backend.products.matmul(dual.basis, along) - defect
    return coef + dual.reach * change, alpha + backend.products.matmul(dual.root, along)


Spread = Callable[[Problem, Dual, Array], Array]


def _refined(
    problem: Problem, dual: Dual, iterate: _Iterate, residual: Array, spread: Spread
) -> _Iterate:
    coef, alpha = _correction(problem, dual, -residual - dual.ridge * iterate.alpha, spread)
    error = dual.slack**2 * _square_length(problem, dual, coef)
    return _Iterate(iterate.coef + coef, iterate.alpha + alpha, error)


def _correction(problem: Problem, dual: Dual, right: Array, spread: Spread) -> tuple[Array, Array]:
    """coef and α for this right side."""
    backend = problem.backend
    along = backend.products.matmul(dual.root.mT, right)
    along = along if dual.scales is None else dual.scales * along
    alpha = backend.products.matmul(dual.root, along)
    length = (
        spread(problem, dual, alpha)
        if dual.basis is None
        else backend.products.matmul(dual.basis, along)
    )
    coef = dual.reach * length
    if dual.free is not None:
        coef = (
            coef + _correction(problem, dual.free, right - gather(problem, dual, coef), spread)[0]
        )
    return coef, alpha


def _whole_reach(dual: Dual) -> Array:
    return dual.reach if dual.free is None else dual.reach + dual.free.reach


def _square_length(problem: Problem, dual: Dual, coef: Array) -> Array:
    return problem.backend.sum((coef * problem.backend.safe_divide(1.0, _whole_reach(dual))) ** 2)


def _is_rough(problem: Problem, dual: Dual, coef: Array, error: Array) -> Array:
    """Whether a squared error in the metric is too much in the user's units, for a trusted factor."""
    backend, lengths = problem.backend, user_lengths(problem.table)
    exposure = backend.max(lengths * _whole_reach(dual)) ** 2
    allowed = problem.table.tolerance**2 * backend.sum((lengths * coef) ** 2)
    usable = (dual.slack < TRUSTED) | (dual.basis is not None)
    return usable & backend.any_per_problem(error * exposure > allowed)
