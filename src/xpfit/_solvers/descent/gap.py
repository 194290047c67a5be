"""How far the cost is above its minimum, without the d × d matrix.

The gap is ½·gᵀH⁻¹g. Conjugate gradients add it up from below, one positive term per product with
H, and the residual r bounds what is still to come by ½·‖r‖² over the least curvature.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array

#: In exact arithmetic d + 1 terms are all. Rounding may take ten times as many, and these at most.
_TERMS_PER_FEATURE, _FEW_TERMS, _MOST_TERMS = 10, 40, 1000
#: The recent terms are about the last ten. If the limit is reached, a generous multiple of them
#: stands for all that are left.
_FORGETTING, _TAIL_FACTOR = 0.9, 1000
#: Going on this far past what is allowed tells how long it is pointless to ask again.
_WELL_PAST = 4


class Gap(NamedTuple):
    least: Array
    most: Array


class _Series(NamedTuple):
    residual: Array
    direction: Array
    square: Array
    total: Array
    #: The last term, and a sum of the terms that forgets the early ones.
    last: Array
    recent: Array
    n_terms: Array


def least_curvature(objective: Objective) -> float:
    """Among columns of unit variance, the least that a few roundings do not hide."""
    return 4 * objective.problem.precision.eps


def estimate_gap(objective: Objective, point: Point, allowed: Array, patient: bool) -> Gap:
    """Bounds on the gap of each target, just tight enough to compare with `allowed`.

    Unless `patient`, it gives up after a few passes over a large dataset.
    """
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    gradient, free = _steepest(objective, point)
    scale = backend.safe_divide(free, xp.sqrt(backend.at_least(problem.diagonal, 0.0)))
    mean, floor = problem.stats.mean_x, least_curvature(objective)

    def z_scored(slope: Array) -> Array:
        last = slope[..., -1:, :]
        return backend.concat([scale * (slope[..., :-1, :] - mean.mT * last), last], -2)

    def as_theta(step: Array) -> Array:
        coef = scale * step[..., :-1, :]
        return backend.concat([coef, step[..., -1:, :] - mean @ coef], -2)

    def add_term(state: _Series) -> _Series:
        product = z_scored(objective.hessian_product(as_theta(state.direction)))
        product = product + floor * state.direction
        length = backend.safe_divide(state.square, xp.abs(backend.sum(state.direction * product)))
        residual = state.residual - length * product
        square, term = backend.sum(residual * residual), length * state.square / 2
        direction = residual + backend.safe_divide(square, state.square) * state.direction
        recent = _FORGETTING * state.recent + term
        return _Series(
            residual, direction, square, state.total + term, term, recent, state.n_terms + 1
        )

    def most(state: _Series) -> Array:
        return state.total + state.square / (2 * floor)

    def undecided(state: _Series) -> Array:
        has_settled = state.last < (1 - _FORGETTING) * state.total
        far = (state.total > _WELL_PAST * allowed) | ((state.total > allowed) & has_settled)
        return ~backend.all_per_problem((most(state) <= allowed) | far | xp.isnan(state.square))

    residual = z_scored(gradient)
    square, size = backend.sum(residual * residual), residual.shape[-2]
    patient = backend.can_stop and (patient or problem.has_gram or problem.has_cheap_passes)
    most_terms = min(_TERMS_PER_FEATURE * size + _FEW_TERMS, _MOST_TERMS)
    limit = most_terms if patient else min(size + 3, _FEW_TERMS)
    first = _Series(residual, residual, square, *[0 * square] * 4)
    end = backend.flow.while_loop(add_term, first, undecided, limit)
    if not patient:
        return Gap(end.total, most(end))
    guess = xp.minimum(most(end), end.total + _TAIL_FACTOR * end.recent)
    return Gap(end.total, xp.where(end.n_terms < limit, most(end), guess))


def _steepest(objective: Objective, point: Point) -> tuple[Array, Array]:
    """The shortest subgradient, and one for each coefficient that is free to move."""
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    penalty, determined, coef = problem.penalty, problem.determined, point.theta[..., :-1, :]
    free = xp.ones_like(problem.diagonal) if determined is None else backend.upcast(determined)
    if penalty.is_smooth:
        return point.gradient, free
    slope = penalty.kkt_violation(backend, coef, point.gradient[..., :-1, :])
    gradient = backend.concat([slope, point.gradient[..., -1:, :]], -2)
    return gradient, xp.where(~penalty.is_free(coef) & (slope == 0), 0.0, free)
