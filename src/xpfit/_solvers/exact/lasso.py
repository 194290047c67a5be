"""l1 and `positive`, for one target: steps on a working set, until the whole is optimal.

The search works on the covariances, or on the rows if there are none, and ends when rounding
hides the rest. If that is too much in the user's units, `polish` carries on with precise sums.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import NARROW, Backend, kernel, map_arrays
from xpfit._backend.batches import update_where
from xpfit._errors import warn_unconverged
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import measure
from xpfit._rows.residuals import misfit, skip_centring
from xpfit._rows.table import Table
from xpfit._solvers.exact import working_set
from xpfit._solvers.exact.factor import TRUSTED
from xpfit._solvers.exact.polish import polish
from xpfit._solvers.exact.working_set import Point, gradient_noise
from xpfit._solvers.problem import Problem, Solution, members_at_once
from xpfit._types import Array

#: Far more than any problem has needed. It only ends a search that rounding keeps going.
_MOST_ROUNDS = 200
#: A singular face never looks accurate, so a point that stays optimal this long is accepted.
_LONGEST_STREAK = 4


class Search(NamedTuple):
    point: Point
    #: Multiplies the damping, and grows if a factorisation fails.
    caution: Array
    #: How much the last face magnified rounding, and the squared error that the last step left.
    gain: Array
    error: Array
    rounds: Array
    #: How many rounds in a row have met the optimality conditions.
    streak: Array
    going: Array
    #: How many features the next round should work on.
    wanted: Array


def needs_square(table: Table, penalty: Penalty) -> bool:
    """A sparse solution needs few of the covariances of many features, unless targets share them."""
    narrow = table.width <= NARROW * table.y.shape[-1]
    return table.width <= table.rows and (
        narrow or table.is_small or penalty.l1 is None or bool(table.terms)
    )


def solve(problem: Problem) -> Solution:
    backend, problem = problem.backend, prepared(problem)
    table, state = problem.table, _begin(problem)
    tall = problem.moments.xx is None and table.width <= table.rows
    if tall and (backend.traced or backend.any(state.wanted > table.width / 2)):
        problem = problem._replace(moments=problem.moments._replace(xx=measure(table, True).xx))
    return finish(problem, _descend(problem, state))


def prepared(problem: Problem) -> Problem:
    """For many passes over the rows, if there are no covariances."""
    if problem.moments.xx is not None:
        return problem
    table = skip_centring(problem.table.materialised(), problem.moments, digits=1)
    return problem._replace(table=table)


def search(problem: Problem) -> Search:
    """The minimum of a `prepared` problem, as far as its own arithmetic can tell."""
    return _descend(problem, _begin(problem))


def finish(problem: Problem, state: Search) -> Solution:
    """The solution to the tolerance, from a search, or from a stack of them."""
    backend = problem.backend
    found = _conclude(problem, state)
    if not backend.traced:
        found = _wider_if_needed(problem, found)
    polished = polish(
        problem, state.point._replace(coef=found.coef), state.gain, state.error, found.to_polish
    )
    return _solution(problem, found._replace(coef=polished), backend.traced)


class _Found(NamedTuple):
    coef: Array
    rounds: Array
    converged: Array
    #: Whether the search's own arithmetic has found it.
    to_polish: Array


def _wider_if_needed(problem: Problem, found: _Found) -> _Found:
    backend, table = problem.backend, problem.table
    if backend.all(found.converged):
        return found
    with backend.with_float64() as wider:
        if wider.accum_dtype != table.dtype:
            found = _search_wider(problem, found, wider)
    if not backend.all(found.converged):
        warn_unconverged(
            "The lasso solver could not confirm the minimum: the columns are too alike, or l1 too "
            f"small, for {table.precision_name} on this device. Add some l2, or use float64."
        )
    return found


def _search_wider(problem: Problem, found: _Found, backend: Backend) -> _Found:
    table = problem.table._replace(backend=backend).widened()
    moments = measure(table, problem.moments.xx is not None)._replace(varies=problem.moments.varies)
    penalty, coef = map_arrays(lambda array: backend.upcast(array), (problem.penalty, found.coef))
    wider = Problem(table, moments, penalty)
    wider = wider._replace(start=wider.through_means(coef))

    def search_again(wider: Problem) -> _Found:
        state = search(wider)
        again = _conclude(wider, state)
        coef = polish(wider, state.point, state.gain, state.error, again.to_polish)
        coef, rounds = map_arrays(problem.backend.upcast, (coef, again.rounds))
        return _Found(coef, rounds, again.converged, backend.xp.zeros_like(again.converged))

    most = members_at_once(backend, working_set.matrix_size(problem))
    return update_where(backend, ~found.converged, search_again, (wider,), found, most)


def _descend(problem: Problem, state: Search) -> Search:
    def advance(state: Search) -> Search:
        return _round(problem, state, working_set.size_for(problem, state.wanted))

    return problem.backend.flow.while_loop(advance, state, lambda state: state.going, _MOST_ROUNDS)


@kernel
def _begin(problem: Problem) -> Search:
    backend, xp = problem.backend, problem.backend.xp
    shape = (*problem.batch, problem.table.width, 1)
    coef = backend.full(shape, 0, backend.accum_dtype)
    zero = coef[..., :1, :]
    if problem.start is None:
        noise = gradient_noise(problem, coef, backend.eps(problem.table.dtype))
        point = Point(coef, xp.broadcast_to(-problem.moments.xy, shape), noise)
    else:
        coef = coef + problem.start.coef
        if problem.determined is not None:
            coef = xp.where(problem.determined, coef, 0.0)
        point = _point(problem, backend.at_least(coef, 0.0) if problem.penalty.positive else coef)
    wanted = working_set.wanted(problem, point.coef, working_set.violations(problem, point))
    return Search(point, zero + 1, zero, zero, zero, zero, zero == 0, wanted)


@kernel
def _round(problem: Problem, state: Search, size: int) -> Search:
    backend, xp = problem.backend, problem.backend.xp
    coef, gain, slack, sound = working_set.step(problem, state.point, size, state.caution)
    moved, length = [
        backend.sum(problem.curvature * vector * vector)
        for vector in (coef - state.point.coef, coef)
    ]
    error = slack * slack * moved
    accurate = error <= _goal(problem.table) ** 2 * length
    point = _point(problem, coef)
    violations = working_set.violations(problem, point)
    streak = xp.where(violations == 0, state.streak + 1, 0.0)
    going = (streak == 0) | (~accurate & (streak < _LONGEST_STREAK))
    going = going & backend.all_per_problem(
        xp.isfinite(point.gradient)
    )  # bad values never look optimal
    caution = xp.where(sound, state.caution, 30 * state.caution)
    wanted = working_set.wanted(problem, coef, violations)
    return Search(point, caution, gain, error, state.rounds + 1, streak, going, wanted)


def _goal(table: Table) -> float:
    """The error at which the search ends: 9e-12 in float64 and 6e-6 in float32."""
    return float(table.backend.eps(table.precision) ** (2 / 3) / 4)


def _point(problem: Problem, coef: Array) -> Point:
    backend, moments, l2 = problem.backend, problem.moments, problem.penalty.l2
    if moments.xx is None:
        gradient = problem.gradient(coef, misfit(problem.table, problem.through_means(coef)))
    else:
        gradient = backend.products.matmul(moments.xx, coef) - moments.xy
        gradient = gradient if l2 is None else gradient + l2 * coef
    return Point(coef, gradient, gradient_noise(problem, coef, backend.eps(problem.table.dtype)))


@kernel
def _conclude(problem: Problem, state: Search) -> _Found:
    backend, converged = problem.backend, state.streak > 0
    if backend.eps(problem.table.dtype) > 1e-10:
        converged = converged & ~_is_blurred(problem, state)
    return _Found(state.point.coef, state.rounds, converged, converged)


def _is_blurred(problem: Problem, state: Search) -> Array:
    """Whether float32 meets the optimality conditions only because rounding hides them."""
    backend, table, l1 = problem.backend, problem.table, problem.penalty.l1
    flat = state.gain * backend.eps(table.dtype) > TRUSTED
    if l1 is None:
        return flat
    noise = state.point.noise
    hidden = backend.any_per_problem((noise > l1 / 100) & (l1 > 0) & backend.xp.isfinite(noise))
    return hidden if table.width > table.rows else hidden & flat


@kernel
def _solution(problem: Problem, found: _Found, traced: bool) -> Solution:
    backend = problem.backend
    coef = backend.xp.where(found.converged, found.coef, math.nan) if traced else found.coef
    rank = backend.sum(backend.upcast(coef != 0))
    plane = problem.through_means(coef)
    return Solution(plane, rank=rank, steps=found.rounds, converged=found.converged)
