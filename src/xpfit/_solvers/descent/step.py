"""One epoch of any descent. The host looks at its outcome once, and that mostly settles it."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._objective.iterates import flattened
from xpfit._solvers.descent.objective import Objective
from xpfit._solvers.descent.state import Method, State
from xpfit._solvers.descent.stopping import Hope, Rule, hope_of, stopped_if_near
from xpfit._types import Array


class Plan(NamedTuple):
    method: Method
    #: None to take all epochs.
    rule: Rule | None
    keeps_iterates: bool


class _Outcome(NamedTuple):
    state: State
    #: A column for each epoch with its cost, and below that `flattened` θ if the iterates are kept.
    record: Array
    hope: Hope | None


def advance(
    objective: Objective, plan: Plan, old: State, rates: Array | None
) -> tuple[State, Array]:
    """The next state, and the record of the epochs that were taken."""
    backend = objective.backend
    outcome, iterates, is_stale = _take_epoch(objective, plan, old, rates)
    backend.prefetch(is_stale, outcome.state.going, outcome.hope and outcome.hope.is_near)
    if is_stale is not None and (backend.traced or backend.any(is_stale)):
        outcome = _read_again(objective, plan, old, outcome.state, iterates, is_stale)
    state, record, hope = outcome
    return state if hope is None else stopped_if_near(objective, state, hope), record


@kernel
def _take_epoch(
    objective: Objective, plan: Plan, old: State, rates: Array | None
) -> tuple[_Outcome, Array | None, Array | None]:
    backend, objective = objective.backend, objective._replace(anchor=old.anchor)
    point, memory, iterates = plan.method.advance(
        objective, old.point, old.memory, old.epoch, rates
    )
    count = 1 if iterates is None else iterates.shape[0]
    going = backend.all_per_problem(backend.xp.isfinite(point.cost))
    new = State(point, memory, old.anchor, old.n_epochs + count, old.lowest, going, old.epoch)
    is_stale = objective.is_stale(point) & old.going if objective.infers else None
    if backend.traced or math.prod(going.shape) > 1:  # problems that have stopped stay put
        new = backend.flow.select(old.going, new, old)
    new = new._replace(epoch=old.epoch + count)
    return _outcome(objective, plan, old, new, iterates), iterates, is_stale


@kernel
def _read_again(
    objective: Objective,
    plan: Plan,
    old: State,
    new: State,
    iterates: Array | None,
    is_stale: Array,
) -> _Outcome:
    anchor, point = objective._replace(anchor=new.anchor).anchored(new.point, is_stale)
    new = new._replace(anchor=anchor, point=point)
    return _outcome(objective._replace(anchor=anchor), plan, old, new, iterates)


def _outcome(
    objective: Objective, plan: Plan, old: State, new: State, iterates: Array | None
) -> _Outcome:
    backend = objective.backend
    if iterates is None:
        costs = objective.full_cost(new.point)
    else:
        costs = backend.moveaxis(objective.full_cost(objective.at(iterates))[..., 0, :], 0, -2)
    if (scale := objective.problem.coordinates.y_scale) is not None:
        costs = costs * scale * scale
    record = backend.sum(costs, -1).mT
    if plan.keeps_iterates:
        thetas = new.point.theta[None, ...] if iterates is None else iterates
        record = backend.concat([record, flattened(backend, thetas)], -2)
    return _Outcome(new, record, plan.rule and hope_of(objective, old, new, plan.rule))
