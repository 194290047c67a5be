"""Where a descent stands, from one epoch to the next."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from xpfit._backend import kernel
from xpfit._data.coordinates import Params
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
    #: The number of the next epoch, (1,), which all problems share.
    epoch: Array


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
        anchor = point
        if problem.has_gram:
            anchor, point = objective.anchored(point, objective.is_stale(point))
        objective = objective._replace(anchor=anchor)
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
    cost, epoch = objective.full_cost(point), backend.full((1,), 0, backend.index_dtype)
    return State(point, memory, objective.anchor, zero, cost, zero == 0, epoch)
