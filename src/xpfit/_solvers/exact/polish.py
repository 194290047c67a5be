"""Iterative refinement for the lasso: further steps, from gradients that are summed precisely.

A search cannot see a pull that is smaller than the rounding of its gradient. Beside a large column
that may be all of the pull on a small one, whose coefficient is then wrong, or wrongly zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._backend.batches import update_where
from xpfit._rows.doubled import precise_eps, precise_misfit
from xpfit._rows.residuals import misfit
from xpfit._solvers.exact import working_set
from xpfit._solvers.exact.factor import TRUSTED
from xpfit._solvers.exact.working_set import Point
from xpfit._solvers.problem import Problem, members_at_once
from xpfit._types import Array

#: Enough for a face that is barely fit to refine on, and for a few changes of the working set.
_MOST_STEPS = 24
#: If even by QR a step leaves more than this share as error, the face is singular.
_USABLE = 0.5
#: A search overstates its gain, and with it its error, by at least this factor.
_CAUTION = 4
#: The same for the noise in its gradient.
_NOISE_CAUTION = 8


class _State(NamedTuple):
    coef: Array
    rough: Array
    #: Whether its face is too ill-conditioned for Cholesky.
    rotate: Array


def polish(problem: Problem, point: Point, gain: Array, error: Array, eligible: Array) -> Array:
    """coef to the tolerance, for the `eligible` members. The rest is what a search knows."""
    backend = problem.backend
    gain, error = gain / _CAUTION, error / _CAUTION**2
    rough = _is_rough(problem, point, gain, error) & eligible
    if not backend.traced and not backend.any(rough):
        return point.coef
    # Picking members would repeat the rows of a table that has several of its own.
    picks = problem.table.batch in ((), problem.batch)

    # Sums in the table's own arithmetic take a fifth of the time.
    precise = backend.traced or backend.any(rough & _needs_precision(problem, point, gain))

    def advance(state: _State) -> _State:
        blank = Point(state.coef, 0 * state.coef, 0 * state.coef)
        inputs = (problem, state.coef, precise)
        point = (
            update_where(backend, state.rough, _point_on_rows, inputs, blank)
            if picks
            else _point_on_rows(*inputs)
        )
        size = working_set.size_for(problem, _wanted(problem, point))
        most = members_at_once(backend, size * size)
        state = update_where(
            backend, state.rough & ~state.rotate, _step, (problem, point, size, False), state, most
        )
        return update_where(
            backend, state.rough & state.rotate, _step, (problem, point, size, True), state, most
        )

    state = _State(point.coef, rough, rough & ~rough)
    return backend.flow.while_loop(advance, state, lambda state: state.rough, _MOST_STEPS).coef


def _allowed(problem: Problem, coef: Array, free: Array) -> Array:
    """The squared error that is within the tolerance, among columns of unit variance.

    A coefficient is what l1 leaves of a larger one, and can only be as accurate as that.
    """
    xp, l1 = problem.backend.xp, problem.penalty.l1
    size = coef if l1 is None else xp.where(free, xp.abs(coef) + l1 / problem.curvature, 0.0)
    return problem.table.tolerance**2 * problem.error_scale(size, free)


@kernel
def _is_rough(problem: Problem, point: Point, gain: Array, error: Array) -> Array:
    """Whether rounding may have moved a coefficient, or kept one at zero, by too much."""
    backend, xp, curvature = problem.backend, problem.backend.xp, problem.curvature
    terms = curvature.mT @ (point.coef * point.coef) + problem.moments.var_y
    if problem.moments.xx is None:
        moved = error + problem.rounding_of_a_pass(point.coef, gain)
    else:
        moved = error + (2 * problem.eps * gain) ** 2 * terms
    if problem.table.rounds_terms:
        moved = moved + gain * terms * backend.sum(
            backend.safe_divide(problem.moments.noise, curvature)
        )
    noise, active = point.noise, point.coef != 0
    if problem.moments.eps is not None:
        noise = working_set.gradient_noise(problem, point.coef, problem.eps)
    unseen = working_set.excess(problem, point) + noise / _NOISE_CAUTION
    near = (unseen > 0) & (unseen < math.inf) & ~active
    allowed = _allowed(problem, point.coef, active | near)

    def with_unseen() -> Array:
        # Beside an active column, which it may nearly equal, the faintest pull can move a zero far.
        # Only if none is active does pull / curvature bound the move.
        alone = backend.sum(xp.where(near, unseen * unseen / curvature, 0.0)) > allowed
        return alone | backend.any_per_problem(active)

    return backend.flow.cond(
        backend.any_per_problem(near), with_unseen, (moved > allowed) & (allowed > 0)
    )


@kernel
def _needs_precision(problem: Problem, point: Point, gain: Array) -> Array:
    """Whether a pass in the table's own arithmetic would leave too much error, or hide a pull."""
    backend, active = problem.backend, point.coef != 0
    near = ~active & (backend.xp.abs(working_set.excess(problem, point)) < point.noise)
    rough = problem.rounding_of_a_pass(point.coef, gain) > _allowed(problem, point.coef, active)
    return (
        rough
        | ~backend.all_per_problem(~near | (point.noise == math.inf))
        | problem.table.rounds_terms
    )


@kernel
def _point_on_rows(problem: Problem, coef: Array, precise: bool) -> Point:
    backend, table, l1 = problem.backend, problem.table, problem.penalty.l1
    plane = problem.through_means(coef)
    found = precise_misfit(table, problem.moments, plane) if precise else misfit(table, plane)
    gradient = problem.gradient(coef, found)
    eps = precise_eps(table) if precise else backend.eps(table.dtype)
    noise = working_set.gradient_noise(problem, coef, eps)
    if l1 is not None:  # a pull that equals l1 to the digits of the results leaves a zero as it is
        noise = noise + 8 * backend.eps(table.precision) * l1
    return Point(coef, gradient, noise)


@kernel
def _wanted(problem: Problem, point: Point) -> Array:
    at_zero = (point.coef == 0) & (working_set.excess(problem, point) > point.noise)
    backend = problem.backend
    return working_set.wanted(problem, point.coef, backend.sum(backend.upcast(at_zero)))


@kernel
def _step(problem: Problem, point: Point, size: int, rotate: bool) -> _State:
    backend, xp = problem.backend, problem.backend.xp
    step = working_set.step(problem, point, size, 1.0, rotate)
    usable = step.sound & (step.slack < (_USABLE if rotate else TRUSTED))
    moved = backend.sum(problem.curvature * (step.coef - point.coef) ** 2)
    # Pulls outside the working set are known only as they were before the step.
    reach = working_set.excess(problem, point) + xp.sqrt(size * moved * problem.curvature)
    trust = xp.where(
        backend.all_per_problem((step.coef != 0) | ~(reach > point.noise)), step.slack, 1.0
    )
    rough = trust**2 * moved > _allowed(problem, step.coef, (step.coef != 0) | (point.coef != 0))
    coef = xp.where(usable, step.coef, point.coef)
    if rotate:  # what QR cannot mend is left as it is
        return _State(coef, usable & rough, xp.ones_like(usable))
    return _State(coef, ~usable | rough, ~usable)
