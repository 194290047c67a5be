"""Where a descent stands, from one epoch to the next."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from xpfit._backend import kernel
from xpfit._data.coordinates import Params
from xpfit._objective.iterates import flattened
from xpfit._solvers.descent.objective import Objective, Point, with_intercept
from xpfit._types import Array


class State(NamedTuple):
    point: Point
    #: What the method carries.
    memory: Any
    anchor: Point
    n_epochs: Array
    #: A cost that the minimum is known not to exceed.
    lowest: Array
    going: Array


class Method(Protocol):
    """One way to get through an epoch. Methods are named tuples, so that kernels can take them."""

    @property
    def name(self) -> str: ...

    def begin(self, objective: Objective, point: Point) -> Any:
        """What it carries from one epoch to the next."""

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, Array | None]:
        """The next point and memory. If it took several epochs, also θ after each, stacked."""


@kernel
def begin(objective: Objective, method: Method, from_zero: bool) -> State:
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    point, y_shift, mean_x = objective.anchor, problem.coordinates.y_shift, problem.stats.mean_x.mT
    start, penalty = problem.start, problem.penalty
    if start is None and penalty.is_bounded:  # zero may be out of bounds
        start = problem.with_best_intercept(penalty.project(backend, 0 * problem.stats.xy))
        if from_zero:
            coef, centred = start
            start = Params(coef, centred - problem.coordinates.intercept(start))
    if start is not None:
        coef, intercept = start
        coef = penalty.project(backend, coef)
        theta = xp.broadcast_to(backend.concat([coef, intercept], -2), point.theta.shape)
        point = objective.at(theta)
        objective, point = (
            objective.anchored(point)
            if problem.has_gram
            else (objective._replace(anchor=point), point)
        )
    elif from_zero and y_shift is not None:
        # Only the intercept differs from the anchor, so the statistics tell the rest.
        drop = -point.theta[..., -1:, :] - y_shift
        point = Point(
            point.theta + with_intercept(backend, 0 * mean_x, 1.0) * drop,
            point.cost + drop * drop / 2,
            point.gradient + with_intercept(backend, mean_x, 1.0) * drop,
        )
    zero = backend.full((*problem.batch, 1, 1), 0, backend.index_dtype)
    memory = method.begin(objective, point)
    return State(point, memory, objective.anchor, zero, objective.full_cost(point), zero == 0)


@kernel
def advance(
    objective: Objective,
    method: Method,
    state: State,
    epoch: Array,
    rates: Array | None,
    keeps: bool,
) -> tuple[State, Array, Array]:
    """The next state, the next epoch's number, and a column for each epoch with its cost.

    If it `keeps` the iterates, `flattened` θ stands below that.
    """
    backend = objective.backend
    objective = objective._replace(anchor=state.anchor)
    point, memory, iterates = method.advance(objective, state.point, state.memory, epoch, rates)
    objective, point = objective.anchored(point)
    count = 1 if iterates is None else iterates.shape[0]
    going = backend.all_per_problem(backend.xp.isfinite(point.cost))
    new = State(point, memory, objective.anchor, state.n_epochs + count, state.lowest, going)
    if backend.traced or math.prod(going.shape) > 1:  # problems that have stopped stay put
        new = backend.flow.select(state.going, new, state)
    if iterates is None:
        costs = objective.full_cost(new.point)
    else:
        costs = backend.moveaxis(objective.full_cost(objective.at(iterates))[..., 0, :], 0, -2)
    if (scale := objective.problem.coordinates.y_scale) is not None:
        costs = costs * scale * scale
    record = backend.sum(costs, -1).mT
    if keeps:
        thetas = new.point.theta[None, ...] if iterates is None else iterates
        record = backend.concat([record, flattened(backend, thetas)], -2)
    return new, epoch + count, record
