"""How far the cost is above its minimum, without the d × d matrix.

The gap is ½·gᵀH⁻¹g. Conjugate gradients add it up from below, one positive term per product with
H. Two bounds hold for what is still to come, given the residuals rᵢ so far:

    ½·‖r‖² / (the least curvature, which l2 raises),
    ½ / (μ·Σᵢ 1 / (rᵢᵀ·P·rᵢ)),    if the preconditioner P knows a μ below the eigenvalues of P·H.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._linalg.conjugate import Direction, next_direction, no_direction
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
    #: P times the centred residual.
    proposal: Array
    #: 1 / Σᵢ 1 / (rᵢᵀ·P·rᵢ).
    harmonic: Array
    direction: Direction
    total: Array
    #: The last term, and a sum of the terms that forgets the early ones.
    last: Array
    recent: Array
    n_terms: Array


def estimate_gap(objective: Objective, point: Point, allowed: Array, patient: bool) -> Gap:
    """Bounds on the gap of each target, just tight enough to compare with `allowed`.

    Unless `patient`, it gives up after a few passes over a large dataset.
    """
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    gradient, free = _steepest(objective, point)
    floor, l2 = objective.least_curvature, problem.penalty.l2
    flattest = floor[..., :-1, :] if l2 is None else floor[..., :-1, :] + l2
    inverse_flattest = backend.safe_divide(free, flattest)

    def preconditioned(residual: Array) -> tuple[Array, Array]:
        """The proposal, and rᵀ·P·r."""
        centred = objective.centred(residual)
        proposal = free * objective.preconditioner.times(centred)
        return proposal, xp.abs(backend.sum(centred * proposal)) + residual[..., -1:, :] ** 2

    def add_term(state: _Series) -> _Series:
        direction = next_direction(
            backend,
            objective.with_intercept_step(state.proposal, state.residual),
            state.direction,
            lambda step: objective.hessian_product(step) + floor * step,
        )
        length = backend.sum(direction.step * state.residual)
        residual, term = state.residual - length * direction.product, length * length / 2
        proposal, square = preconditioned(residual)
        harmonic = square * backend.safe_divide(state.harmonic, state.harmonic + square)
        terms = state.total + term, term, _FORGETTING * state.recent + term, state.n_terms + 1
        return _Series(residual, proposal, harmonic, direction, *terms)

    def most(state: _Series) -> Array:
        centred = objective.centred(state.residual)
        left = backend.sum(inverse_flattest * centred * centred) + state.residual[..., -1:, :] ** 2
        if (least := objective.preconditioner.least) is not None:
            by_least = backend.safe_divide(state.harmonic, least)
            left = xp.where(least > 0, xp.minimum(left, by_least), left)
        return state.total + left / 2

    def undecided(state: _Series) -> Array:
        has_settled = state.last < (1 - _FORGETTING) * state.total
        far = (state.total > _WELL_PAST * allowed) | ((state.total > allowed) & has_settled)
        return ~backend.all_per_problem(~(most(state) > allowed) | far)

    size, zero = gradient.shape[-2], 0 * gradient[..., :1, :]
    patient = backend.can_stop and (patient or problem.has_gram or problem.has_cheap_passes)
    most_terms = min(_TERMS_PER_FEATURE * size + _FEW_TERMS, _MOST_TERMS)
    limit = most_terms if patient else min(size + 3, _FEW_TERMS)
    first = _Series(
        gradient, *preconditioned(gradient), no_direction(backend, gradient), *[zero] * 4
    )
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
