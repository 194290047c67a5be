"""Iterative refinement for the lasso: further steps, from gradients that are summed precisely.

A search cannot see a pull that is smaller than the rounding of its gradient. Beside a large column
that may be all of the pull on a small one, whose coefficient is then wrong, or wrongly zero.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._rows.doubled import precise_eps, precise_misfit
from xpfit._solvers.exact import working_set
from xpfit._solvers.exact.factor import TRUSTED
from xpfit._solvers.exact.working_set import Point
from xpfit._solvers.problem import Problem, members_at_once
from xpfit._types import Array

#: Enough for a face that is barely fit to refine on, and for a few changes of the working set.
_MOST_STEPS = 24
#: If even by QR a step leaves more than this share as error, the face is singular.
_USABLE = 0.5


class _State(NamedTuple):
    coef: Array
    rough: Array
    #: Whether its face is too ill-conditioned for Cholesky.
    rotate: Array


def polish(problem: Problem, point: Point, gain: Array, eligible: Array) -> Array:
    """coef to the tolerance, for the `eligible` members. `point` and `gain` are a search's."""
    backend = problem.backend
    rough = _is_rough(problem, point, gain) & eligible
    # Picking members would repeat the rows of a table that has several of its own.
    picks = problem.table.batch in ((), problem.batch)

    def advance(state: _State) -> _State:
        blank = Point(state.coef, 0 * state.coef, 0 * state.coef)
        inputs = (problem, state.coef)
        point = (
            backend.redo(state.rough, _precise_point, inputs, blank)
            if picks
            else _precise_point(*inputs)
        )
        size = working_set.size_for(problem, _wanted(problem, point))
        most = members_at_once(backend, size * size)
        state = backend.redo(
            state.rough & ~state.rotate, _step, (problem, point, size, False), state, most
        )
        return backend.redo(
            state.rough & state.rotate, _step, (problem, point, size, True), state, most
        )

    state = _State(point.coef, rough, rough & ~rough)
    return backend.repeat(advance, state, lambda state: state.rough, _MOST_STEPS).coef


def _allowed(problem: Problem, point: Point) -> Array:
    """The squared error that is within the tolerance, among columns of unit variance.

    A coefficient is what l1 leaves of a larger one, and can only be as accurate as that.
    """
    backend, xp, l1 = problem.backend, problem.backend.xp, problem.penalty.l1
    free = (point.coef != 0) | (working_set.excess(problem, point) + point.noise > 0)
    free = free & xp.isfinite(point.noise)
    size = xp.abs(point.coef)
    if l1 is not None:
        size = size + xp.where(free, backend.divide(l1, problem.curvature), 0.0)
    return problem.table.tolerance**2 * problem.error_scale(size, free)


@kernel
def _is_rough(problem: Problem, point: Point, gain: Array) -> Array:
    """Whether rounding may have moved a coefficient, or kept one at zero, by too much."""
    backend, xp, curvature = problem.backend, problem.backend.xp, problem.curvature
    terms = backend.total(curvature * point.coef**2) + problem.moments.var_y
    # The search's gain is a cautious one, so it need not be doubled as the ladder's is.
    empty = backend.every(point.coef == 0)
    moved = xp.where(empty, 0.0, (problem.eps * gain / 2) ** 2 * terms)
    if problem.table.rounds_terms:
        moved = moved + gain * terms * backend.total(
            backend.divide(problem.moments.noise, curvature)
        )
    noise = working_set.gradient_noise(problem, point.coef, problem.eps)
    unseen = xp.where(point.coef == 0, working_set.excess(problem, point) + noise / 8, 0.0)
    unseen = xp.where(xp.isfinite(noise) & (unseen > 0), backend.divide(unseen**2, curvature), 0.0)
    # Beside other columns, which it may nearly equal, the faintest pull can move a zero far.
    unknown = ~empty & ~backend.every(unseen == 0)
    return unknown | (
        moved + backend.total(unseen) > _allowed(problem, point._replace(noise=noise))
    )


@kernel
def _precise_point(problem: Problem, coef: Array) -> Point:
    backend, table, l1 = problem.backend, problem.table, problem.penalty.l1
    gradient = problem.gradient(
        coef, precise_misfit(table, problem.moments, problem.through_means(coef))
    )
    noise = working_set.gradient_noise(problem, coef, precise_eps(table))
    # A pull that equals l1 to the digits of the results leaves a zero as it is.
    return Point(
        coef, gradient, noise if l1 is None else noise + 8 * backend.eps(table.precision) * l1
    )


@kernel
def _wanted(problem: Problem, point: Point) -> Array:
    at_zero = (point.coef == 0) & (working_set.excess(problem, point) > point.noise)
    backend = problem.backend
    return working_set.wanted(problem, point.coef, backend.total(backend.widen(at_zero)))


@kernel
def _step(problem: Problem, point: Point, size: int, rotate: bool) -> _State:
    backend, xp = problem.backend, problem.backend.xp
    step = working_set.step(problem, point, size, 1.0, rotate)
    usable = step.sound & (step.slack < (_USABLE if rotate else TRUSTED))
    moved = backend.total(problem.curvature * (step.coef - point.coef) ** 2)
    # Pulls outside the working set are known only as they were before the step.
    trust = step.slack if size == problem.table.width else 1.0
    rough = trust**2 * moved > _allowed(problem, point._replace(coef=step.coef))
    coef = xp.where(usable, step.coef, point.coef)
    return _State(coef, usable & rough if rotate else ~usable | rough, ~usable | rotate)
