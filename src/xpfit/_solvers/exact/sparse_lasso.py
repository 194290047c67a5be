"""The lasso and bounds from products alone, where the active columns are too many to factor.

Each round takes the columns that are in use or nearest to entering, and makes projected Newton steps
on them: a few conjugate gradients on the face, and then a search along the step's projection on that
face. Once the face has settled, `iterative.refined` solves it to the tolerance, and the gradient
confirms the optimality conditions of all columns. Vectors are (d, 1).
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from xpfit._linalg import conjugate
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import method_code
from xpfit._solvers.exact import iterative, lasso, working_set
from xpfit._solvers.exact.working_set import Point, WorkingSet
from xpfit._types import Array, given

#: A round takes in at least so many new columns, if so many would enter, or as many as are in use.
#: With less room, further rounds cost more than the narrower products save.
_LEAST_ROOM = 4096
#: A set has room for this share more than those, which are likely to follow them.
_SPARE_SHARE = 0.2
#: While columns are left out that would enter, a round cuts the violation by no more than this.
_ROUND_REDUCTION = 0.03
#: A Newton step cuts its residual by at least this much. Near the minimum it aims lower.
_LOOSEST = 0.3
#: The damping of a step, beside the diagonal, for each unit of relative violation.
_DAMPING = 0.1
#: A step that does not go downhill is cut to this share, at most so often.
_BACKTRACK, _MOST_BACKTRACKS = 0.4, 40


class _Part(NamedTuple):
    """The problem on some columns. To cut them out costs as much as several products with all."""

    chosen: WorkingSet
    problem: Problem


class _Search(NamedTuple):
    point: Point
    n_products: int
    #: That of the last round, which holds every column in use.
    part: _Part | None = None


def solve(problem: Problem, limit: int) -> tuple[Solution, Point]:
    """With at most about `limit` products. The point holds the gradient."""
    backend = problem.backend
    search, goal = _Search(lasso.first_point(problem), 0), math.sqrt(backend.accum_eps)
    for rounds in itertools.count():
        is_spent = search.n_products >= limit or rounds == lasso.MOST_ROUNDS
        if is_spent or _violation(problem, search.point) <= goal:
            solution, search = _finished(problem, search, limit)
            if backend.all(given(solution.converged)) or is_spent or not goal:
                break
            goal = 0.0  # the face had not settled
        search = _round(problem, search, goal, limit)
    return solution._replace(n_iter=backend.full((1, 1), rounds)), search.point


def _violation(problem: Problem, point: Point) -> float:
    """The largest that is more than rounding, beside the spread of y and of its column."""
    backend = problem.backend
    slope = backend.xp.abs(problem.penalty.kkt_violation(backend, point.coef, point.gradient))
    beyond = backend.xp.where(slope > point.noise, slope, 0.0)
    return float(backend.max(working_set.urge(problem, beyond))[0, 0])


def _restricted(problem: Problem, index: Array) -> _Part:
    return _Part(WorkingSet(index), problem.take_columns(index).materialised())


def _round(problem: Problem, search: _Search, goal: float, limit: int) -> _Search:
    backend, point = problem.backend, search.point
    is_used = point.coef != 0
    is_entering = ~is_used & (working_set.kkt_margin(problem, point) > point.noise)
    n_used, n_entering = [backend.largest(backend.count(mask)) for mask in (is_used, is_entering)]
    n_taken = min(n_entering, max(_LEAST_ROOM, n_used))
    size = min(problem.dims.n_features, math.ceil((1 + _SPARE_SHARE) * (n_used + n_taken)))
    index = backend.top_k(working_set.scores(problem, point, is_used), size)
    chosen, part = _restricted(problem, index)
    own = search._replace(point=chosen.take(backend, point))
    if n_entering > _SPARE_SHARE * n_used:
        goal = max(goal, _ROUND_REDUCTION * _violation(problem, point))
    while own.n_products < limit and (violation := _violation(part, own.point)) > goal:
        own, has_moved = _newton_step(part, own, violation, limit)
        if not has_moved:
            break
    coef = chosen.put(backend, point.coef, own.point.coef)
    return _Search(working_set.point_at(problem, coef), own.n_products + 1, _Part(chosen, part))


def _newton_step(
    problem: Problem, search: _Search, violation: float, limit: int
) -> tuple[_Search, bool]:
    """The damping keeps it finite on a singular face, and fades with the violation."""
    backend, xp, penalty = problem.backend, problem.backend.xp, problem.penalty
    (coef, gradient, noise), n_products, _ = search
    slope = penalty.kkt_violation(backend, coef, gradient)
    scaling = problem.jacobi((penalty.is_free(coef) | (slope != 0)) & (noise < math.inf))
    damping = _DAMPING * violation * problem.diagonal
    allowed = min(_LOOSEST**2, violation) * backend.sum(scaling * slope * slope)
    solved = conjugate.solve(
        backend,
        lambda vector: problem.hessian_product(vector) + damping * vector,
        -slope,
        scaling,
        lambda state: backend.sum(scaling * state.residual**2) > allowed,
        limit - n_products,
    )
    sign, step = backend.sign(xp.where(coef == 0, -slope, coef)), solved.x
    n_products += solved.n_steps
    for _ in range(_MOST_BACKTRACKS):
        n_products += 1
        trial = penalty.project_to_face(backend, coef + step, sign)
        product = problem.hessian_product(trial - coef)
        if has_moved := backend.all(backend.sum((trial - coef) * (slope + product / 2)) < 0):
            coef, gradient = trial, gradient + product
            break
        step = _BACKTRACK * step
    noise = working_set.gradient_noise(problem, coef, problem.precision.working_eps)
    return _Search(Point(coef, gradient, noise), n_products), has_moved


def _finished(problem: Problem, search: _Search, limit: int) -> tuple[Solution, _Search]:
    """The minimum of the present face, which has converged if it is that of the whole."""
    backend, penalty, coef = problem.backend, problem.penalty, search.point.coef
    solution = problem.solution(coef)._replace(converged=backend.full((1, 1), 1) > 0)
    n_products = search.n_products
    if backend.any(penalty.is_free(coef)):
        chosen, part = search.part or _restricted(problem, backend.positions(coef != 0))
        start = chosen.take(backend, coef)
        metric = iterative.Metric(part.jacobi(part.penalty.is_free(start)), None)
        solution = iterative.refined(part, start, None, metric, max(0, limit - n_products))
        n_products += backend.largest(given(solution.n_iter))
        values = part.penalty.project_to_face(backend, solution.params.coef, backend.sign(start))
        coef = chosen.put(backend, coef, values)
        if backend.any(values != solution.params.coef):
            solution = problem.solution(coef)._replace(converged=solution.converged)
    point = working_set.point_at(problem, coef)
    params = solution.params._replace(coef=coef)
    if _violation(problem, point) > 0:  # which may be only the rounding of a long column's sum
        found = problem.residual_stats(params, precisely=True)
        point = point._replace(gradient=problem.gradient(coef, found))
    solution = solution._replace(
        params=params,
        rank=backend.count(penalty.is_free(coef)),
        converged=given(solution.converged) & (_violation(problem, point) == 0),
        method=method_code(backend, "projected newton"),
    )
    return solution, _Search(point, n_products)
