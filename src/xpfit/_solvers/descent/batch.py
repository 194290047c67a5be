"""Batch gradient descent: every step uses all rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import kernel
from xpfit._inputs.options import check_number
from xpfit._inputs.penalty import Penalty
from xpfit._rows.table import Table
from xpfit._solvers.descent.conjugate import Directions, minimise_along, no_directions
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.objective import Objective, Point, top_curvature
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._types import Array


@dataclass(frozen=True)
class BatchGD(Descent):
    """Batch gradient descent: θ ← θ − rate · ∇J(θ). One epoch is one step.

    Parameters
    ----------
    learning_rate
        A number, or a function of the step count from 0, gives exactly that recurrence. Without
        one, each step's length and momentum are the best for it (conjugate gradients).
    epochs
        With a rate, how many steps to take: 500 by default. Without, the most: 2,000 by default.
    tol
        Stop once the cost is within this share of the minimum. Without a rate the default is 1e-6;
        with one, the default is not to stop early.
    momentum
        Heavy-ball momentum: v ← momentum · v + ∇J(θ), then θ ← θ − rate · v.
    precondition
        Descend on z-scored columns. That changes the route, never the minimum.

    Examples
    --------
    >>> import xpfit
    >>> solver = BatchGD(learning_rate=0.5, epochs=40)
    >>> xpfit.fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.0, 5.0, 7.0], solver=solver).coef.round(3)
    array([2.])
    """

    learning_rate: Rate | None = None
    epochs: int | None = None
    tol: float | None = None
    momentum: float | None = None
    precondition: bool = True

    default_tol: ClassVar[float] = 1e-6
    is_gradual: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum is not None:
            check_number("momentum", self.momentum, below=1)

    def check(self, penalty: Penalty) -> None:
        """It takes every penalty."""

    def needs_square(self, table: Table, penalty: Penalty) -> bool:
        """The covariances give the same steps at O(d²) each, if there are enough to repay them."""
        steps = self.epoch_limit if self.is_unrolled else min(self.epoch_limit, 40)
        light = table.width <= 512 or table.width <= table.rows / 80
        return light and table.width <= table.rows and steps >= 3 + table.width / 30

    def method(self, objective: Objective) -> Method:
        if self.is_unrolled or self.momentum is not None:
            return _Steps(float(self.momentum) if self.momentum else None, self.is_unrolled)
        return _Conjugate() if objective.problem.penalty.is_smooth else _Nesterov()

    def steps_per_epoch(self, objective: Objective) -> int:
        return 1

    def epochs_at_once(self, objective: Objective) -> int:
        if objective.hessian is None or not self.is_unrolled:
            return 1
        if objective.backend.traced:
            return self.epoch_limit
        return int(max(1, min(1024, 2**18 // math.prod(objective.anchor.theta.shape))))

    def stable_rate(self, objective: Objective) -> Array:
        return _safe_rate(objective)

    @property
    def overshoot(self) -> float:
        return 2 * (1 + (self.momentum or 0.0))


class _Steps(NamedTuple):
    """The textbook recurrence, with a proximal step for l1 and `positive`."""

    momentum: float | None
    rate_is_given: bool

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Array]:
        velocity = None if self.momentum is None else 0 * point.gradient
        return velocity, None if self.rate_is_given else _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        backend, (velocity, rate) = objective.backend, memory
        smooth = objective.problem.penalty.is_smooth

        def move(
            theta: Array, velocity: Array, gradient: Array, stride: Array
        ) -> tuple[Array, Array]:
            if velocity is not None:
                gradient = velocity = self.momentum * velocity + gradient
            theta = theta - stride * gradient
            return theta if smooth else _shrink(objective, theta, stride), velocity

        if rates is None or rates.shape[0] == 1:
            stride = (rate if rates is None else rates) * objective.metric
            theta, velocity = move(point.theta, velocity, point.gradient, stride)
            return objective.at(theta), (velocity, rate), None

        hessian, anchor = objective.hessian, objective.anchor
        add_product = backend.products.add_product(point.theta)
        origin = anchor.gradient - hessian @ anchor.theta

        def step(state: tuple[Array, Array], stride: Array) -> tuple[tuple[Array, Array], Array]:
            state = move(*state, add_product(origin, hessian, state[0], 1), stride)
            return state, state[0]

        strides = backend.xp.reshape(rates, (-1,) + (1,) * objective.metric.ndim) * objective.metric
        (theta, velocity), trail = backend.flow.scan(step, (point.theta, velocity), strides)
        return objective.at(theta), (velocity, rate), trail


class _Conjugate(NamedTuple):
    def begin(self, objective: Objective, point: Point) -> Directions:
        return no_directions(objective, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        _, lowest, memory = minimise_along(
            objective, point.theta, objective.metric * point.gradient, memory
        )
        return lowest, memory, None


class _Nesterov(NamedTuple):
    """Proximal steps with momentum (FISTA), which restarts whenever it points uphill."""

    def begin(self, objective: Objective, point: Point) -> tuple[Point, Array, Array]:
        return point, 0 * point.cost, _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        backend, (previous, age, rate) = objective.backend, memory
        momentum = age / (age + 3)
        ahead = point.theta + momentum * (point.theta - previous.theta)
        gradient = point.gradient + momentum * (point.gradient - previous.gradient)
        theta = _shrink(
            objective, ahead - rate * objective.metric * gradient, rate * objective.metric
        )
        uphill = (
            backend.sum(
                backend.safe_divide((ahead - theta) * (theta - point.theta), objective.metric)
            )
            > 0
        )
        return objective.at(theta), (point, backend.xp.where(uphill, 0.0, age + 1), rate), None


def _shrink(objective: Objective, theta: Array, stride: Array) -> Array:
    backend = objective.backend
    coef = objective.problem.penalty.shrink(backend, theta[..., :-1, :], stride[..., :-1, :])
    return backend.concat([coef, theta[..., -1:, :]], -2)


@kernel
def _safe_rate(objective: Objective) -> Array:
    return objective.backend.safe_divide(0.9, top_curvature(objective, 20))
