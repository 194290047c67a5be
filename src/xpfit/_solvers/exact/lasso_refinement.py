"""Iterative refinement for the lasso: further steps, from gradients that are summed precisely.

A search cannot see a gradient that is smaller than its own rounding. Beside a large column that may
be all of the gradient of a small one, whose coefficient is then wrong, or wrongly zero.
Errors are squared, and among columns of unit variance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._backend.batches import count_per_block, update_where
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, MAX_CONTRACTION, cholesky_error
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import working_set
from xpfit._solvers.exact.working_set import Point, Step, kkt_margin
from xpfit._types import Array

#: Enough for a face that is barely fit to refine on, and for a few changes of the working set.
_MOST_STEPS = 24
#: If even by QR a step leaves more than this share as error, the face is singular.
_MAX_QR_CONTRACTION = 0.5
#: A search overstates the noise in its gradient by at least this factor.
_NOISE_MARGIN = 8

#: A step from a point by a factorisation that the search has left, and the size of its working set.
Shortcut = Callable[[Point], tuple[Step, int]]


class _State(NamedTuple):
    coef: Array
    going: Array
    #: Whether its face is too ill-conditioned for Cholesky.
    by_qr: Array


def refine(
    problem: Problem,
    point: Point,
    condition: Array,
    error: Array,
    eligible: Array,
    shortcut: Shortcut | None,
) -> tuple[Array, Array]:
    """coef to the tolerance for the `eligible` problems, and which of them needed steps for that."""
    backend = problem.backend
    needed = _needs_refinement(problem, point, condition, error) & eligible
    if not backend.traced and not backend.any(needed):
        return point.coef, needed
    # Picking problems would repeat the rows of a dataset that is a batch of its own.
    picks = problem.dims.batch in ((), problem.batch)
    # Sums in the working dtype take a fifth of the time.
    precisely = backend.traced or backend.any(needed & _needs_precision(problem, point, condition))

    def advance(state: _State) -> _State:
        inputs = (problem, state.coef, precisely)
        blank = Point(state.coef, 0 * state.coef, 0 * state.coef)
        point = (
            update_where(backend, state.going, _point, inputs, blank) if picks else _point(*inputs)
        )
        size = working_set.common_size(problem, _wanted_size(problem, point))
        for by_qr in (False, True):
            mask = state.going & (state.by_qr == by_qr)
            arguments = (problem, point, size, by_qr)
            state = update_where(
                backend, mask, _step, arguments, state, count_per_block(backend, size**2)
            )
        return state

    first = _State(point.coef, needed, backend.xp.zeros_like(needed))
    if shortcut is not None:
        point = _point(problem, point.coef, precisely)
        step, size = shortcut(point)
        stepped = _after(problem, point, step, size, False)
        stepped = stepped._replace(by_qr=stepped.by_qr & step.sound)  # else it only lacked room
        first = backend.flow.select(needed, stepped, first)
    last = backend.flow.while_loop(advance, first, lambda state: state.going, _MOST_STEPS)
    return last.coef, needed


def _allowed(problem: Problem, coef: Array, free: Array) -> Array:
    """The error that is within the tolerance.

    A coefficient is what l1 leaves of a larger one, and can only be as accurate as that.
    """
    xp, l1 = problem.backend.xp, problem.penalty.l1
    size = coef if l1 is None else xp.where(free, xp.abs(coef) + l1 / problem.diagonal, 0.0)
    return problem.precision.tolerance**2 * problem.error_scale(size, free)


@kernel
def _needs_refinement(problem: Problem, point: Point, condition: Array, error: Array) -> Array:
    """Whether rounding may have moved a coefficient, or kept one at zero, by too much."""
    backend, xp, diagonal = problem.backend, problem.backend.xp, problem.diagonal
    terms = problem.size(point.coef) + problem.stats.var_y
    if problem.has_gram:
        moved = error + cholesky_error(condition, problem.eps) ** 2 * terms
    else:
        moved = error + problem.refinement_floor(point.coef, condition)
    if problem.rounds_features:
        noise_share = backend.sum(backend.safe_divide(problem.stats.noise, diagonal))
        moved = moved + condition * terms * noise_share
    noise, active = point.noise, problem.penalty.is_free(point.coef)
    if problem.stats.eps is not None:
        noise = working_set.gradient_noise(problem, point.coef, problem.eps)
    unseen = kkt_margin(problem, point) + noise / _NOISE_MARGIN
    near = (unseen > 0) & (unseen < math.inf) & ~active
    allowed = _allowed(problem, point.coef, active | near)

    def with_unseen() -> Array:
        # Beside an active column, which it may nearly equal, the faintest gradient can move a zero
        # far. Only if none is active does gradient / diagonal bound the move.
        alone = backend.sum(xp.where(near, unseen * unseen / diagonal, 0.0)) > allowed
        return alone | backend.any_per_problem(active)

    return backend.flow.cheap_cond(
        backend.any_per_problem(near), with_unseen, (moved > allowed) & (allowed > 0)
    )


@kernel
def _needs_precision(problem: Problem, point: Point, condition: Array) -> Array:
    """Whether a pass in the working dtype would leave too much error, or hide a violation."""
    backend, active = problem.backend, problem.penalty.is_free(point.coef)
    is_unclear = backend.xp.abs(kkt_margin(problem, point)) < point.noise
    hides = backend.any_per_problem(~active & is_unclear & (point.noise < math.inf))
    floor = problem.refinement_floor(point.coef, condition)
    return (floor > _allowed(problem, point.coef, active)) | hides | problem.rounds_features


@kernel
def _point(problem: Problem, coef: Array, precisely: bool) -> Point:
    """From the rows."""
    found = problem.residual_stats(problem.with_best_intercept(coef), precisely)
    l1 = problem.penalty.l1
    eps = problem.operator.precise_eps if precisely else problem.precision.working_eps
    noise = working_set.gradient_noise(problem, coef, eps)
    # A gradient that equals l1 to the digits of the results leaves a zero as it is.
    if l1 is not None:
        noise = noise + CLEAR_OF_ROUNDING * problem.precision.eps * l1
    return Point(coef, problem.gradient(coef, found), noise)


@kernel
def _wanted_size(problem: Problem, point: Point) -> Array:
    entering = ~problem.penalty.is_free(point.coef) & (kkt_margin(problem, point) > point.noise)
    return working_set.wanted_size(problem, point.coef, problem.backend.count(entering))


@kernel
def _step(problem: Problem, point: Point, size: int, by_qr: bool) -> _State:
    return _after(problem, point, working_set.step(problem, point, size, 1.0, by_qr), size, by_qr)


@kernel
def _after(problem: Problem, point: Point, step: Step, size: int, by_qr: bool) -> _State:
    backend, xp, is_free = problem.backend, problem.backend.xp, problem.penalty.is_free
    usable = step.sound & (step.error < (_MAX_QR_CONTRACTION if by_qr else MAX_CONTRACTION))
    moved = problem.size(step.coef - point.coef)
    # Gradients outside the working set are known only as they were before the step.
    margin = kkt_margin(problem, point) + xp.sqrt(size * moved * problem.diagonal)
    may_enter = backend.any_per_problem(~is_free(step.coef) & (margin > point.noise))
    error = xp.where(may_enter, 1.0, step.error) ** 2 * moved
    needed = error > _allowed(problem, step.coef, is_free(step.coef) | is_free(point.coef))
    coef = xp.where(usable, step.coef, point.coef)
    if by_qr:  # what QR cannot mend is left as it is
        return _State(coef, usable & needed, xp.ones_like(usable))
    return _State(coef, ~usable | needed, ~usable)
