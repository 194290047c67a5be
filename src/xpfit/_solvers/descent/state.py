"""Where a descent stands, from one epoch to the next."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from xpfit._backend import kernel
from xpfit._solvers.descent.objective import Objective, Point, with_level
from xpfit._types import Array


class State(NamedTuple):
    """Where each member of a descent stands."""

    point: Point
    memory: Any
    anchor: Point
    steps: Array
    #: A cost that the minimum is known not to exceed.
    lowest: Array
    going: Array


class Method(Protocol):
    """One way to get through an epoch. Methods are named tuples, so that kernels can take them."""

    def begin(self, objective: Objective, point: Point) -> Any:
        """What it carries from one epoch to the next."""

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        """The next point and memory. If it took several epochs, also θ after each, stacked."""


@kernel
def begin(objective: Objective, method: Method, from_zero: bool) -> State:
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    point, centre = objective.anchor, problem.table.centre
    if problem.start is not None:
        coef = problem.start.coef
        if problem.penalty.positive:
            coef = backend.at_least(coef, 0.0)
        theta = xp.broadcast_to(backend.concat([coef, problem.start.level], -2), point.theta.shape)
        objective, point = objective.anchored(objective.at(theta))
    elif from_zero and centre is not None:
        # Only the level differs from the anchor, so the moments tell the rest.
        drop = -point.theta[..., -1:, :] - backend.upcast(centre.y)
        point = Point(
            point.theta + with_level(backend, 0 * problem.moments.mean_x.mT, 1.0) * drop,
            point.cost + drop * drop / 2,
            point.gradient + with_level(backend, problem.moments.mean_x.mT, 1.0) * drop,
        )
    flags = (*problem.batch, 1, 1)
    steps = backend.full(flags, 0, backend.index_dtype)
    memory = method.begin(objective, point)
    return State(point, memory, objective.anchor, steps, objective.full_cost(point), steps == 0)


@kernel
def advance(
    objective: Objective, method: Method, state: State, epoch: Array, rates: Array
) -> tuple[State, Array, Array]:
    """The next state, the next epoch's number, and the costs to record."""
    backend, xp = objective.backend, objective.backend.xp
    objective = objective._replace(anchor=state.anchor)
    point, memory, trail = method.advance(objective, state.point, state.memory, epoch, rates)
    objective, point = objective.anchored(point)
    count = 1 if trail is None else trail.shape[0]
    going = backend.all_per_problem(xp.isfinite(point.cost))
    new = State(point, memory, objective.anchor, state.steps + count, state.lowest, going)
    if backend.traced or math.prod(going.shape) > 1:  # members that have stopped stay put
        new = backend.flow.select(state.going, new, state)
    if trail is None:
        costs = objective.full_cost(new.point)
    else:
        costs = backend.moveaxis(objective.full_cost(objective.at(trail))[..., 0, :], 0, -2)
    unit = objective.problem.table.unit
    if unit is not None:
        costs = costs * backend.upcast(unit.y) * backend.upcast(unit.y)
    return new, epoch + count, backend.sum(costs, -1).mT
