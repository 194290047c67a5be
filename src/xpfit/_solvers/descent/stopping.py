"""When a descent stops, and whether it has then converged or failed."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._solvers.descent.gap import estimate_gap
from xpfit._solvers.descent.objective import Objective, Point
from xpfit._solvers.descent.state import State
from xpfit._types import Array

#: A cost this many times that of the start, or of zero, is no fluctuation.
_BLOWN_UP = 25
#: A descent that tunes itself aims a little under its tolerance, since the gap is an estimate.
_AIM = 0.9
#: Beside the variance of y, it pursues no cost under eps to this power: steps are rounding there.
_NOISE_POWER = 1.25
#: A gap near its limit takes long to confirm, so it is measured once it seems to be this share of that.
#: In case the guess is too high, it is also measured once an epoch gains only the second share.
_WELL_WITHIN, _STALLED = 1 / 3, 1 / 50


class Rule(NamedTuple):
    tol: float
    #: Whether an epoch's decrease hints at the gap that is left, as it does for single steps.
    gradual: bool
    #: Whether to go on past the rule for `converged`, which excuses a lot when R² is near one.
    thorough: bool


class Hope(NamedTuple):
    #: Whether the gap is worth measuring, and how large it may be.
    is_near: Array
    allowed: Array


def stopped_if_near(objective: Objective, state: State, hope: Hope) -> State:
    """With the problems stopped whose gap is within the tolerance."""
    backend = objective.backend

    def measured() -> tuple[Array, Array]:
        return _measure(*backend.detach((objective, state)), hope.allowed, True)[:2]

    current = backend.detach(state.lowest), state.going
    lowest, going = backend.flow.cond(hope.is_near, measured, current)
    return state._replace(lowest=lowest, going=going)


def judge(
    objective: Objective, start: State, end: State, tol: float, stopped: bool
) -> tuple[Array, Array]:
    """Which problems failed, and which converged. `stopped` says that they were checked."""
    backend = objective.backend
    objective, start, end = backend.detach((objective, start, end))
    failed, settled, unknown, allowed = _review(objective, start, end, tol, stopped)
    backend.prefetch(failed, settled, unknown)
    return failed, backend.flow.cond(
        unknown, lambda: _measure(objective, end, allowed, stopped)[2], settled
    )


@kernel
def _measure(
    objective: Objective, state: State, allowed: Array, patient: bool
) -> tuple[Array, Array, Array]:
    """The lowest cost known after a look at the gap, and whether it is above or within `allowed`."""
    backend = objective.backend
    gap = estimate_gap(objective, state.point, allowed, patient)
    lowest = backend.xp.minimum(state.lowest, objective.full_cost(state.point) - gap.least)
    near = backend.all_per_problem(gap.most <= allowed)
    return lowest, ~near, near


def hope_of(objective: Objective, old: State, new: State, rule: Rule) -> Hope:
    objective, old, new = objective.backend.detach((objective, old, new))
    backend, cost = objective.backend, objective.full_cost(new.point)
    eps = objective.problem.precision.eps
    allowed = _allowed(objective, cost, rule.tol)
    if rule.thorough:
        var_y = objective.problem.stats.var_y
        for_constant_y = eps**2 * _cost_at_zero(objective) / rule.tol
        floor = backend.xp.where(var_y > 0, eps**_NOISE_POWER * var_y, for_constant_y)
        allowed = _AIM * rule.tol * backend.xp.maximum(cost, floor)
    blurred = allowed + math.sqrt(eps) * cost  # for differences of rounded costs
    hopeful = cost - old.lowest <= blurred
    decrease = objective.full_cost(old.point) - cost
    if objective.preconditioner.least is not None:  # it is near enough to H⁻¹ to guess the gap
        guess = objective.guess_gap(new.point)
        hopeful = hopeful & ((guess <= _WELL_WITHIN * allowed) | (decrease <= _STALLED * allowed))
    elif rule.gradual:
        hopeful = hopeful & (decrease <= blurred)
    return Hope(backend.all_per_problem(hopeful) & new.going, allowed)


@kernel
def _review(
    objective: Objective, start: State, end: State, tol: float, stopped: bool
) -> tuple[Array, ...]:
    """Which problems failed, converged or are yet to be measured, and the gap they may have."""
    backend, cost = objective.backend, objective.full_cost(end.point)
    failed = ~backend.all_per_problem(
        cost <= _BLOWN_UP * backend.xp.maximum(start.lowest, _cost_at_zero(objective))
    )
    settled = ~end.going & ~failed & stopped
    return failed, settled, ~settled & ~failed, _allowed(objective, cost, tol)


def _allowed(objective: Objective, cost: Array, tol: float) -> Array:
    backend = objective.backend
    floor = math.sqrt(objective.problem.precision.eps) * _cost_at_zero(objective)
    return tol * backend.xp.maximum(cost, floor)


def _cost_at_zero(objective: Objective) -> Array:
    stats = objective.problem.stats
    return (stats.var_y + (stats.mean_y + stats.coordinates.y_origin) ** 2) / 2


def add_unstable(
    objective: Objective, point: Point, history: Array, verdict: tuple[Array, Array], limit: Any
) -> Array:
    """The failed problems, and those that are shown to diverge though they have not blown up yet."""
    backend = objective.backend
    objective, point, limit = backend.detach((objective, point, limit))
    rising = _is_rising(backend, history[..., -2:], *verdict)
    return backend.flow.cond(rising, lambda: _is_steeper(objective, point, limit), verdict[0])


@kernel
def _is_rising(backend: Backend, history: Array, failed: Array, converged: Array) -> Array:
    return (history[..., -1:] > history[..., -2:-1]) & ~failed & ~converged


@kernel
def _is_steeper(objective: Objective, point: Point, limit: Any) -> Array:
    """Whether the curvature along the gradient is past `limit`, so that steps overshoot for good."""
    backend = objective.backend
    step = objective.scaling * point.gradient
    curvature = backend.sum(step * objective.hessian_product(step))
    return ~backend.all_per_problem(curvature <= limit * backend.sum(step * point.gradient))
