"""Batch gradient descent: every step uses all rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import kernel
from xpfit._inputs.options import check_number
from xpfit._solvers.descent.conjugate import Directions, minimise_along, no_directions
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.objective import Objective, Point, top_eigenvalue
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._types import Array, given

#: Steps that run between two looks at the cost, and the values that their iterates may fill: 2 MB.
_MOST_AT_ONCE, _ITERATE_VALUES = 1024, 2**18
#: Power iteration is from below, so a rate stays this far under one over its eigenvalue.
_POWER_STEPS, _RATE_MARGIN = 20, 0.9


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

    needs = "products"
    takes_l1 = True
    default_tol: ClassVar[float] = 1e-6
    is_gradual: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum is not None:
            check_number("momentum", self.momentum, below=1)

    def method(self, objective: Objective) -> Method:
        if self.is_unrolled or self.momentum is not None:
            return _Steps(float(self.momentum) if self.momentum else None, self.is_unrolled)
        return _ConjugateGradients() if objective.problem.penalty.is_smooth else _Fista()

    def steps_per_epoch(self, objective: Objective) -> int:
        return 1

    def epochs_at_once(self, objective: Objective) -> int:
        if objective.hessian is None or not self.is_unrolled:
            return 1
        if objective.backend.traced:
            return self.epoch_limit
        return max(
            1, min(_MOST_AT_ONCE, _ITERATE_VALUES // math.prod(objective.anchor.theta.shape))
        )

    def stable_rate(self, objective: Objective) -> Array:
        return _safe_rate(objective)

    @property
    def stability_limit(self) -> float:
        return 2 * (1 + (self.momentum or 0.0))


class _Steps(NamedTuple):
    """The textbook recurrence, with a proximal step for l1 and bounds."""

    momentum: float | None
    rate_is_given: bool

    name: str = "gradient descent"

    def begin(self, objective: Objective, point: Point) -> tuple[Array | None, Array | None]:
        velocity = None if self.momentum is None else 0 * point.gradient
        return velocity, None if self.rate_is_given else _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, Array | None]:
        backend, preconditioner = objective.backend, objective.preconditioner
        velocity, rate = memory
        is_smooth, momentum = objective.problem.penalty.is_smooth, self.momentum

        def move(
            theta: Array, velocity: Any, gradient: Array, step_size: Array
        ) -> tuple[Array, Any]:
            if momentum is not None:
                gradient = velocity = momentum * velocity + gradient
            theta = theta - step_size * gradient
            return theta if is_smooth else _prox(objective, theta, step_size), velocity

        if rates is None or rates.shape[0] == 1:
            step_size = (rate if rates is None else rates) * preconditioner
            theta, velocity = move(point.theta, velocity, point.gradient, step_size)
            return objective.at(theta), (velocity, rate), None

        hessian = given(objective.hessian)
        add_product = backend.products.add_product(point.theta)
        at_zero = objective.anchor.gradient - hessian @ objective.anchor.theta

        def step(state: tuple[Array, Any], step_size: Array) -> tuple[tuple[Array, Any], Array]:
            state = move(*state, add_product(at_zero, hessian, state[0], 1), step_size)
            return state, state[0]

        step_sizes = backend.xp.reshape(rates, (-1,) + (1,) * preconditioner.ndim) * preconditioner
        (theta, velocity), iterates = backend.flow.scan(step, (point.theta, velocity), step_sizes)
        return objective.at(theta), (velocity, rate), iterates


class _ConjugateGradients(NamedTuple):
    name: str = "conjugate gradients"

    def begin(self, objective: Objective, point: Point) -> Directions:
        return no_directions(objective, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        direction = objective.preconditioner * point.gradient
        _, lowest, memory = minimise_along(objective, point.theta, direction, memory)
        return lowest, memory, None


class _Fista(NamedTuple):
    """Proximal steps with Nesterov's momentum t / (t + 3), which restarts whenever it points uphill."""

    name: str = "fista"

    def begin(self, objective: Objective, point: Point) -> tuple[Point, Array, Array]:
        return point, 0 * point.cost, _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        backend, (previous, age, rate) = objective.backend, memory
        momentum, step_size = age / (age + 3), rate * objective.preconditioner
        ahead = point.theta + momentum * (point.theta - previous.theta)
        gradient = point.gradient + momentum * (point.gradient - previous.gradient)
        theta = _prox(objective, ahead - step_size * gradient, step_size)
        slopes = backend.safe_divide(
            (ahead - theta) * (theta - point.theta), objective.preconditioner
        )
        age = backend.xp.where(backend.sum(slopes) > 0, 0.0, age + 1)
        return objective.at(theta), (point, age, rate), None


def _prox(objective: Objective, theta: Array, step_size: Array) -> Array:
    backend = objective.backend
    coef = objective.problem.penalty.prox(backend, theta[..., :-1, :], step_size[..., :-1, :])
    return backend.concat([coef, theta[..., -1:, :]], -2)


@kernel
def _safe_rate(objective: Objective) -> Array:
    return objective.backend.safe_divide(_RATE_MARGIN, top_eigenvalue(objective, _POWER_STEPS))
