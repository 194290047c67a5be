"""The lasso, the elastic net and bounds, for one target, by a working-set method.

Each round solves exactly on a few coefficients, and then checks the optimality (KKT) conditions on
all. With g the gradient of the smooth part, they are

    gⱼ = −l1ⱼ·sign(coefⱼ) where coefⱼ ≠ 0,    |gⱼ| ≤ l1ⱼ elsewhere,

or that the cost falls only beyond the bound at which coefⱼ stands.

The search reads the Gram matrix if there is one, and else the rows, and ends when rounding hides the
rest. If that is too much in the user's units, `lasso_refinement.py` carries on with precise sums.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import count_per_block, update_where
from xpfit._errors import warn_unconverged
from xpfit._linalg.tolerances import MAX_CONTRACTION
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import method_code, with_refinement
from xpfit._solvers.exact import working_set
from xpfit._solvers.exact.lasso_refinement import Shortcut, refine
from xpfit._solvers.exact.working_set import Point, gradient_noise, point_at
from xpfit._types import Array, given

#: Far more than any problem has needed. It only ends a search that rounding keeps going.
MOST_ROUNDS = 200
#: A singular face never looks accurate, so a point that stays optimal this long is accepted.
_LONGEST_STREAK = 4
#: After a failed factorisation the damping grows by this much: few tries, yet little overshoot.
_CAUTION_GROWTH = 30
#: A round aims at this share of the l1 that would end the search, and at most at this of the last.
_CONTINUATION_SHARE, _SLOWEST_CONTINUATION = 0.25, 0.7
#: Optimality conditions that are blurred by more than this share of l1 confirm nothing.
_MAX_NOISE_SHARE = 0.01


class Search(NamedTuple):
    point: Point
    #: Multiplies the damping.
    caution: Array
    #: Of l1, for the next round.
    multiple: Array
    #: That of the last face, and the squared error that the last step left.
    condition: Array
    error: Array
    rounds: Array
    #: How many rounds in a row have met the optimality conditions.
    streak: Array
    going: Array
    #: How many features the next round should work on.
    wanted: Array


def ended_at(point: Point, condition: Array, error: Array) -> Search:
    """For a point that another method has found in one round."""
    one = 0 * error + 1
    return Search(point, one, one, condition, error, one, one, one == 0, one)


def solve_prepared(problem: Problem) -> tuple[Solution, Point]:
    """The solution, and the point at which the search for it ended."""
    backend, state = problem.backend, _begin(problem)
    if not problem.has_gram and problem.dims.suits_gram:
        # A dense solution needs most of the Gram matrix in every round, and a trace cannot tell.
        is_dense = backend.traced or backend.any(state.wanted > problem.dims.n_features / 2)
        problem = problem.with_gram() if is_dense else problem
    state = problem.on_gram(_descend, state)
    return finish(problem, state), state.point


def prepared(problem: Problem) -> Problem:
    """For many passes over the rows, if there is no Gram matrix. They may cost it one digit."""
    if problem.has_gram:
        return problem
    problem = problem.materialised() if problem.dims.is_wide else problem
    return problem.for_many_passes(digits=1)


def _descend(problem: Problem, state: Search) -> Search:
    backend = problem.backend

    def advance(state: Search) -> Search:
        return _round(problem, state, working_set.common_size(problem, state.wanted))

    def is_going(state: Search) -> Array:
        backend.prefetch(state.going, state.wanted)
        return state.going

    return backend.flow.while_loop(advance, state, is_going, MOST_ROUNDS)


@kernel
def first_point(problem: Problem) -> Point:
    backend, xp, determined = problem.backend, problem.backend.xp, problem.determined
    coef = backend.full((*problem.batch, *problem.stats.xy.shape[-2:]), 0)
    if problem.start is None and not problem.penalty.is_bounded:
        noise = gradient_noise(problem, coef, problem.precision.working_eps)
        return Point(coef, xp.broadcast_to(-problem.stats.xy, coef.shape), noise)
    coef = coef if problem.start is None else coef + problem.start.coef
    coef = coef if determined is None else xp.where(determined, coef, 0.0)
    return point_at(problem, problem.penalty.project(backend, coef))


@kernel
def path_start(problem: Problem) -> tuple[Point, Array]:
    """Zero, or the nearest point within the bounds, with the gradient of the cost without its penalty.

    Also the least multiple of l1 that holds it there, for each target.
    """
    backend, penalty = problem.backend, problem.penalty
    point = first_point(problem._replace(penalty=penalty._replace(l1=None, l2=None)))
    pull = backend.xp.where(point.noise < math.inf, point.gradient, 0.0)
    return point, penalty.l1_max(backend, point.coef, pull)


@kernel
def _begin(problem: Problem) -> Search:
    backend, point = problem.backend, first_point(problem)
    zero = backend.full((*problem.batch, 1, 1), 0)
    multiple, wanted = next_round(problem, point, first_multiple(problem), None)
    return Search(point, zero + 1, multiple, zero, zero, zero, zero, zero == 0, wanted)


@kernel
def _round(problem: Problem, state: Search, size: int) -> Search:
    backend, xp = problem.backend, problem.backend.xp
    step = working_set.step(eased(problem, state.multiple), state.point, size, state.caution)
    error = step.error**2 * problem.size(step.coef - state.point.coef)
    accurate = error <= _goal(problem) ** 2 * problem.size(step.coef)
    point = point_at(problem, step.coef)
    n_violations = working_set.count_violations(problem, point)
    streak = xp.where(n_violations == 0, state.streak + 1, 0.0)
    going = (streak == 0) | (~accurate & (streak < _LONGEST_STREAK))
    going = going & backend.all_per_problem(xp.isfinite(point.gradient))  # or it would never end
    caution = xp.where(step.sound, state.caution, _CAUTION_GROWTH * state.caution)
    multiple, wanted = next_round(problem, point, state.multiple, n_violations)
    return Search(
        point, caution, multiple, step.condition, error, state.rounds + 1, streak, going, wanted
    )


def first_multiple(problem: Problem) -> Array:
    """So large that it limits nothing: beside it, the l1 that was asked for is rounding."""
    return problem.backend.full((*problem.batch, 1, 1), 1 / problem.backend.accum_eps)


def eased(problem: Problem, multiple: Array) -> Problem:
    penalty = problem.penalty
    if penalty.l1 is None or not problem.dims.is_wide:
        return problem
    return problem._replace(penalty=penalty._replace(l1=multiple * penalty.l1))


def next_round(
    problem: Problem, point: Point, multiple: Array, n_violations: Array | None
) -> tuple[Array, Array]:
    """The multiple of l1 that it aims at, and the size of its working set.

    A wide problem comes down to its l1 by continuation. Aimed straight at a small one, each working
    set would fit all rows, only to be replaced by the next.
    """
    backend, xp, penalty = problem.backend, problem.backend.xp, problem.penalty
    if penalty.l1 is not None and problem.dims.is_wide:
        excess = (working_set.kkt_margin(problem, point) - point.noise) / penalty.l1
        is_held = (penalty.l1 > 0) & ~penalty.is_free(point.coef)
        holding = 1 + backend.max(xp.where(is_held, excess, 0.0))  # this multiple would admit none
        multiple = xp.minimum(_CONTINUATION_SHARE * holding, _SLOWEST_CONTINUATION * multiple)
        multiple = backend.at_least(multiple, 1.0)
        n_violations = backend.count(is_held & (excess > multiple - 1) | (penalty.l1 == 0))
    else:
        multiple = 0 * multiple + 1
    if n_violations is None:
        n_violations = working_set.count_violations(problem, point)
    return multiple, working_set.wanted_size(problem, point.coef, n_violations)


def _goal(problem: Problem) -> float:
    """Rounds on a Gram matrix cost less than refinement, so they aim within the tolerance.

    Others stop at 9e-12 in float64 and 6e-6 in float32, since the estimate is cautious.
    """
    precision = problem.precision
    return precision.tolerance / 2 if problem.has_gram else float(precision.eps ** (2 / 3) / 4)


# After the search


class _Found(NamedTuple):
    coef: Array
    rounds: Array
    converged: Array
    method: Array


def finish(problem: Problem, state: Search, shortcut: Shortcut | None = None) -> Solution:
    """The solution to the tolerance, from a search, or from a batch of them."""
    backend, found = problem.backend, _refined(problem, state, shortcut)
    if not backend.traced and not backend.all(found.converged):
        with backend.with_float64() as wider:
            if problem.data is not None and wider.accum_dtype != problem.precision.working:
                found = _search_again(problem, found, wider)
        if not backend.all(found.converged):
            warn_unconverged(
                "The lasso solver could not confirm the minimum: the columns are too alike, or l1 too "
                f"small, for {problem.precision.name} on this device. Add some l2, or use float64."
            )
    return _solution(problem, found, backend.traced)


def _refined(problem: Problem, state: Search, shortcut: Shortcut | None = None) -> _Found:
    converged, method = _verdict(problem, state)
    coef, is_refined = refine(
        problem, state.point, state.condition, state.error, converged, shortcut
    )
    method = problem.backend.xp.where(is_refined, with_refinement(method), method)
    return _Found(coef, state.rounds, converged, method)


@kernel
def _verdict(problem: Problem, state: Search) -> tuple[Array, Array]:
    """Whether it has converged. Float32 may meet the conditions only because rounding hides them."""
    backend, l1, noise = problem.backend, problem.penalty.l1, state.point.noise
    converged = state.streak > 0
    method = method_code(backend, "active set")
    if not problem.precision.is_float32:
        return converged, method
    is_flat = state.condition * problem.precision.working_eps > MAX_CONTRACTION
    if l1 is None:
        return converged & ~is_flat, method
    penalised = (l1 > 0) & backend.xp.isfinite(noise)
    is_blurred = backend.any_per_problem(penalised & (noise > _MAX_NOISE_SHARE * l1))
    return converged & ~(is_blurred if problem.dims.is_wide else is_blurred & is_flat), method


def _search_again(problem: Problem, found: _Found, backend: Backend) -> _Found:
    """In float64, from where the problems that have not converged stand."""
    precision = problem.precision._replace(backend=backend)
    stats, penalty, coef = map_arrays(backend.upcast, (problem.stats, problem.penalty, found.coef))
    wider = Problem(precision, stats, penalty, given(problem.data).with_precision(precision))
    wider = wider.remeasured().starting_at(coef)

    def again(wider: Problem) -> _Found:
        coef, rounds, converged, method = _refined(wider, wider.on_gram(_descend, _begin(wider)))
        coef, rounds, method = map(problem.backend.upcast, (coef, rounds, method))
        return _Found(coef, rounds, converged, method)

    at_once = count_per_block(backend, working_set.matrix_size(problem))
    return update_where(backend, ~found.converged, again, (wider,), found, at_once)


@kernel
def _solution(problem: Problem, found: _Found, traced: bool) -> Solution:
    backend = problem.backend
    coef = backend.xp.where(found.converged, found.coef, math.nan) if traced else found.coef
    return problem.solution(coef)._replace(
        rank=backend.count(problem.penalty.is_free(coef)),
        n_iter=found.rounds,
        converged=found.converged,
        method=found.method,
    )
