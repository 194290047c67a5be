"""The lasso with more features than rows, solved on the few columns that can matter.

The columns that are in use, or likely to enter, become a problem of their own. They are so few that
the widest float and refinement cost little. One product of its residuals with all columns then shows
whether its solution leaves every other coefficient clearly at zero, and so solves the whole.
"""

from __future__ import annotations

import math

from xpfit._backend import kernel, map_arrays
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import lasso, lasso_path, working_set
from xpfit._solvers.exact.trail import Trail, plan
from xpfit._solvers.exact.working_set import Point, WorkingSet
from xpfit._types import Array, given

#: If columns are still missing at the l1 that was asked for, the next set is this much larger, so that
#: the sets cannot cycle.
_GROWTH = 1.1
#: Screening is given up where a set needs more columns without a coefficient than this many for each
#: row, plus `_MOST_IDLE`.
_IDLE_PER_ROW, _MOST_IDLE = 2, 512


def solve(problem: Problem) -> tuple[Solution, Point]:
    """Of a `prepared` problem, in rounds. The point holds the gradient."""
    backend, (n_rows, n_features, *_) = problem.backend, problem.dims
    # Without l1 nothing is clearly at zero, and on a small table to choose costs more than it saves.
    if problem.penalty.l1 is None or problem.dims.is_small:
        return lasso.solve_prepared(problem)
    point, size = lasso.first_point(problem), 0
    multiple = lasso.first_multiple(problem)
    for rounds in range(1, lasso.MOST_ROUNDS):
        multiple, wanted, n_used, scores = _next_round(problem, point, multiple)
        backend.prefetch(wanted, n_used, is_last := multiple == 1)
        size = max(working_set.common_size(problem, wanted), backend.sizes.padded(size))
        is_crowded = size > backend.largest(n_used) + _IDLE_PER_ROW * n_rows + _MOST_IDLE
        if size >= working_set.NEARLY_ALL * n_features or is_crowded:
            problem = problem if is_crowded else _in_widest(problem)
            break
        chosen = WorkingSet(backend.top_k(scores, size))
        eased = lasso.eased(problem, multiple)
        part, start, solution = _restricted(eased, chosen), chosen.take(backend, point), None
        if backend.all(is_last):
            solution, _ = lasso.solve_prepared(part.with_gram().starting_at(start.coef))
        values = _step(part, start) if solution is None else solution.params.coef
        point, passed, n_tied = _point(eased, part, chosen, values)
        backend.prefetch(passed, n_tied)
        if solution is not None and backend.all(passed):
            solution = solution._replace(n_iter=0 * given(solution.n_iter) + rounds)
            return _with_coef(solution, point.coef), point
        if backend.largest(n_tied) > size:  # l1 is lost in rounding
            break
        size = 0 if solution is None else math.ceil(_GROWTH * size)
    return lasso.solve_prepared(problem.starting_at(point.coef))


def by_window(problem: Problem, grid: Grid, trail: Trail) -> tuple[Solution, Trail] | None:
    """As `lasso_path.by_window`."""
    backend, (chosen, grid) = problem.backend, plan(problem, grid, trail, trail.coef != 0)
    part = _in_widest(problem) if chosen.positions is None else _restricted(problem, chosen)
    own_trail, count = chosen.take(backend, trail), len(grid.l1)
    if part.precision.working != problem.precision.working:
        own_trail = _with_own_gradient(part, own_trail)
    if chosen.positions is None:
        return lasso_path.by_window(part, grid, own_trail)
    stacks = lasso_path.solutions(part, grid._replace(pattern=part.penalty), own_trail)
    solution = map_arrays(lambda *arrays: backend.xp.concat(arrays), *stacks)

    values, points = solution.params.coef, lasso_path.padded(backend, count)
    if len(points) > count:
        values = backend.xp.take(values, backend.from_host(points), axis=0)
    problems = problem._replace(penalty=grid.take(points).stacked(backend, len(problem.batch)))
    coef, gradient, passed = _check(problems, part, chosen, values)
    kept = min(count, lasso_path.count_leading(backend, passed))
    if not kept:
        return None
    trail = trail.extended(coef, gradient, grid.l1[:kept])
    return lasso_path.first(_with_coef(solution, coef), kept), trail


def _with_coef(solution: Solution, coef: Array) -> Solution:
    return solution._replace(params=solution.params._replace(coef=coef))


def _in_widest(problem: Problem) -> Problem:
    return problem.remeasured() if problem.can_remeasure else problem


def _restricted(problem: Problem, chosen: WorkingSet) -> Problem:
    return _in_widest(_columns(problem, given(chosen.positions)))


@kernel
def _with_own_gradient(part: Problem, trail: Trail) -> Trail:
    bare = part._replace(penalty=part.penalty._replace(l2=None))
    return trail._replace(gradient=bare.gradient_at(trail.coef))


@kernel
def _columns(problem: Problem, index: Array) -> Problem:
    return problem.take_columns(index).materialised()


@kernel
def _next_round(problem: Problem, point: Point, multiple: Array) -> tuple[Array, ...]:
    """Its multiple of l1, the columns that it wants, those in use, and a score for each."""
    backend, is_used = problem.backend, point.coef != 0
    multiple, wanted = lasso.next_round(problem, point, multiple, None)
    at_bounds = backend.count(is_used & ~problem.penalty.is_free(point.coef))
    scores = working_set.scores(lasso.eased(problem, multiple), point, is_used)
    return multiple, wanted + at_bounds, backend.count(is_used), scores


@kernel
def _step(part: Problem, start: Point) -> Array:
    """On the way down, the solution need not be confirmed."""
    return working_set.step(part, start, part.dims.n_features, caution=1.0).coef


@kernel
def _point(
    problem: Problem, part: Problem, chosen: WorkingSet, values: Array
) -> tuple[Point, Array, Array]:
    """Of the whole; whether it solves that; and how many columns are within rounding of entering."""
    coef, gradient, passed = _check(problem, part, chosen, values)
    noise = working_set.gradient_noise(problem, coef, part.precision.working_eps)
    point = Point(coef, problem.penalty.plus_l2_gradient(gradient, coef), noise)
    is_tied = problem.backend.xp.abs(working_set.kkt_margin(problem, point)) <= noise
    return point, passed, problem.backend.count(is_tied & (noise < math.inf))


@kernel
def _check(
    problems: Problem, part: Problem, chosen: WorkingSet, values: Array
) -> tuple[Array, Array, Array]:
    """All coefficients and gradients, and whether no column that was left out is near to entering."""
    backend, xp, determined = problems.backend, problems.backend.xp, problems.stats.varies
    residuals = part.operator.residuals(values)
    gradient = problems.operator.rmatvec(residuals)
    # The residuals have rounded in the part's arithmetic, and their products in that of the whole.
    terms = part.precision.working_eps**2 * (part.stats.var_y + part.stats.var_x.mT @ values**2)
    terms = terms + problems.eps**2 * backend.sum(residuals * residuals)
    if values.ndim > given(chosen.positions).ndim:  # one bound serves all points of a window
        terms = xp.max(terms, axis=0)
    limit = -working_set.GRADIENT_ROUNDINGS * xp.sqrt(xp.abs(problems.stats.var_x * terms))
    limit = limit if determined is None else xp.where(determined, limit, math.inf)
    limit = chosen.put(backend, limit, backend.full(given(chosen.positions).shape, math.inf))
    zero = backend.full((problems.dims.n_features, 1), 0)
    passed = backend.all_per_problem(problems.penalty.kkt_margin(backend, zero, gradient) <= limit)
    return chosen.put(backend, zero, values), gradient, passed
