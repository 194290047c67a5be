"""How far the cost is above its minimum, without the d × d matrix.

The gap is ½·gᵀH⁻¹g. Conjugate gradients add it up from below, one positive term per product with
H, and the residual bounds what is still to come.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array


class Gap(NamedTuple):
    least: Array
    most: Array


class _Sum(NamedTuple):
    residual: Array
    direction: Array
    square: Array
    total: Array
    #: The last term, and a sum of the terms that forgets the early ones.
    last: Array
    recent: Array
    count: Array


def flattest(objective: Objective) -> float:
    """The least curvature among columns of unit variance that rounding does not hide."""
    return 4 * objective.backend.eps(objective.problem.table.precision)


def estimate_gap(objective: Objective, point: Point, allowed: Array, patient: bool) -> Gap:
    """Bounds on the gap of each target, just tight enough to compare with `allowed`.

    Unless `patient`, it gives up after a few passes over a large table.
    """
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    gradient, free = _steepest(objective, point)
    scale = backend.safe_divide(free, xp.sqrt(backend.at_least(problem.curvature, 0.0)))
    mean, floor = problem.moments.mean_x, flattest(objective)

    def to_unit(slope: Array) -> Array:
        level = slope[..., -1:, :]
        return backend.concat([scale * (slope[..., :-1, :] - mean.mT * level), level], -2)

    def from_unit(step: Array) -> Array:
        coef = scale * step[..., :-1, :]
        return backend.concat([coef, step[..., -1:, :] - mean @ coef], -2)

    def add_term(state: _Sum) -> _Sum:
        curved = to_unit(objective.curve(from_unit(state.direction))) + floor * state.direction
        length = backend.safe_divide(state.square, xp.abs(backend.sum(state.direction * curved)))
        residual = state.residual - length * curved
        square, term = backend.sum(residual * residual), length * state.square / 2
        direction = residual + backend.safe_divide(square, state.square) * state.direction
        recent = 0.9 * state.recent + term
        return _Sum(residual, direction, square, state.total + term, term, recent, state.count + 1)

    def most(state: _Sum) -> Array:
        return state.total + state.square / (2 * floor)

    def undecided(state: _Sum) -> Array:
        near = most(state) <= allowed
        # Going on a little past `allowed` tells how long it is pointless to ask again.
        far = (state.total > 4 * allowed) | (
            (state.total > allowed) & (state.last < state.total / 10)
        )
        return ~backend.all_per_problem(near | far | xp.isnan(state.square))

    residual = to_unit(gradient)
    square = backend.sum(residual * residual)
    width = residual.shape[-2]
    patient = backend.can_stop and (
        patient or objective.hessian is not None or problem.table.is_small
    )
    limit = min(10 * width + 40, 1000) if patient else min(width + 3, 40)
    end = backend.flow.while_loop(
        add_term, _Sum(residual, residual, square, *[0 * square] * 4), undecided, limit
    )
    if not patient:
        return Gap(end.total, most(end))
    # After so many terms, the recent ones are a fair guide to all that are left.
    guess = end.total + 1000 * end.recent
    return Gap(end.total, xp.where(end.count < limit, most(end), xp.minimum(most(end), guess)))


def _steepest(objective: Objective, point: Point) -> tuple[Array, Array]:
    """The shortest subgradient, and one for each coefficient that is free to move."""
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    penalty, determined = problem.penalty, problem.determined
    free = xp.ones_like(problem.curvature) if determined is None else backend.upcast(determined)
    if penalty.is_smooth:
        return point.gradient, free
    coef = point.theta[..., :-1, :]
    slope = penalty.subgradient(backend, coef, point.gradient[..., :-1, :])
    gradient = backend.concat([slope, point.gradient[..., -1:, :]], -2)
    return gradient, xp.where((coef == 0) & (slope == 0), 0.0, free)
