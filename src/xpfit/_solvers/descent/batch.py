"""Batch gradient descent: every step uses all rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._linalg.conjugate import Direction, no_direction
from xpfit._linalg.preconditioner import Preconditioner
from xpfit._solvers.descent import curvature
from xpfit._solvers.descent.conjugate import conjugate_step
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.objective import Objective, Point, top_eigenvalue
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._types import Array, given

#: Steps that run between two looks at the cost, and the values that their iterates may fill: 2 MB.
_MOST_AT_ONCE, _ITERATE_VALUES = 1024, 2**18
#: Power iteration is from below, so a rate stays this far under one over its eigenvalue.
_POWER_STEPS, _RATE_MARGIN = 20, 0.9
#: Up to this many parameters, to square a step's matrix costs less than the calls that it saves.
_MOST_SQUARED = 160
#: With so few features, conjugate gradients take few and cheap steps on z-scored columns alone.
_FEW_FEATURES = 32


@dataclass(frozen=True)
class BatchGD(Descent):
    """Batch gradient descent: θ ← θ − rate · ∇J(θ). One epoch is one step.

    Parameters
    ----------
    learning_rate
        A number, or a function of the step count from 0, gives exactly that recurrence. Without
        one, the method is preconditioned conjugate gradients; with l1 or bounds, FISTA; and with
        a momentum, that recurrence at a safe rate.
    epochs
        With a rate, how many steps to take: 500 by default. Without, the most: 2,000 by default.
    tol
        Stop once the cost is within this share of the minimum. Without a rate the default is 1e-6;
        with one, the default is not to stop early.
    momentum
        Heavy-ball momentum: v ← momentum · v + ∇J(θ), then θ ← θ − rate · v.
    precondition
        Descend on z-scored columns, and without a rate allow for their correlations too. That changes
        the route, never the minimum.
    keep_iterates
        Keep the parameters after each epoch, as `fit.iterates`.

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
    keep_iterates: bool = False

    needs = "products"
    takes_l1 = True
    needs_only_sums = True
    default_tol: ClassVar[float] = 1e-6
    is_gradual: ClassVar[bool] = True

    def plan(self, objective: Objective) -> tuple[Objective, Method]:
        problem = objective.problem
        if self.is_unrolled or self.momentum is not None:
            return objective, _Steps(
                self.heavy_ball, self.is_unrolled, not callable(self.learning_rate)
            )
        if not problem.penalty.is_smooth:
            return objective, _Fista()
        # A sample would gather sharded rows, and make sparse ones dense.
        lacks_sample = (problem.dims.is_sharded or problem.dims.is_sparse) and not problem.has_gram
        if not self.precondition or problem.dims.n_features <= _FEW_FEATURES or lacks_sample:
            preconditioner = Preconditioner(objective.scaling[..., :-1, :])
        elif problem.stats.gram is not None:
            preconditioner = curvature.from_gram(problem, problem.stats.gram)
        else:
            preconditioner = curvature.from_sample(problem, curvature.sample_of(problem))
        return objective._replace(preconditioner=preconditioner, infers=True), _ConjugateGradients()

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


class _Steps(NamedTuple):
    """The textbook recurrence, with a proximal step for l1 and bounds."""

    momentum: float | None
    rate_is_given: bool
    rate_is_constant: bool

    name: str = "gradient descent"

    def begin(self, objective: Objective, point: Point) -> tuple[Array | None, Array | None]:
        velocity = None if self.momentum is None else 0 * point.gradient
        return velocity, None if self.rate_is_given else _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, Array | None]:
        backend, scaling = objective.backend, objective.scaling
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
            step_size = (rate if rates is None else rates) * scaling
            theta, velocity = move(point.theta, velocity, point.gradient, step_size)
            return objective.at(theta), (velocity, rate), None

        hessian = given(objective.hessian)
        add_product = backend.products.add_product(point.theta)
        at_zero = objective.anchor.gradient - hessian @ objective.anchor.theta

        is_affine = self.rate_is_constant and is_smooth and momentum is None
        if is_affine and hessian.shape[-1] <= _MOST_SQUARED:
            step_size, count = rates[:1] * scaling, rates.shape[0]
            iterates = _by_squaring(
                backend, point.theta, step_size * hessian, step_size * at_zero, count
            )
            return objective.at(iterates[-1, ...]), memory, iterates

        def step(state: tuple[Array, Any], step_size: Array) -> tuple[tuple[Array, Any], Array]:
            state = move(*state, add_product(at_zero, hessian, state[0], 1), step_size)
            return state, state[0]

        step_sizes = backend.xp.reshape(rates, (-1,) + (1,) * scaling.ndim) * scaling
        (theta, velocity), iterates = backend.flow.scan(step, (point.theta, velocity), step_sizes)
        return objective.at(theta), (velocity, rate), iterates


def _by_squaring(backend: Backend, theta: Array, slope: Array, offset: Array, count: int) -> Array:
    """So many iterates of θ ← θ − (slope·θ + offset), stacked.

    Two such steps make one of the same form, which takes all iterates so far on to as many more.
    """
    iterates = (theta - (slope @ theta + offset))[None, ...]
    while (done := iterates.shape[0]) < count:
        earlier = iterates[: min(done, count - done), ...]
        later = earlier - (backend.products.matmul(slope, earlier) + offset)
        iterates = backend.xp.concat([iterates, later])
        slope, offset = 2 * slope - slope @ slope, 2 * offset - slope @ offset
    return iterates


class _ConjugateGradients(NamedTuple):
    name: str = "conjugate gradients"

    def begin(self, objective: Objective, point: Point) -> Direction:
        return no_direction(objective.backend, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        proposal = objective.preconditioner.times(objective.centred(point.gradient))
        lowest, direction, _ = conjugate_step(objective, point, proposal, memory)
        return lowest, direction, None


class _Fista(NamedTuple):
    """Proximal steps with Nesterov's momentum t / (t + 3), which restarts whenever it points uphill."""

    name: str = "fista"

    def begin(self, objective: Objective, point: Point) -> tuple[Point, Array, Array]:
        return point, 0 * point.cost, _safe_rate(objective)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        backend, (previous, age, rate) = objective.backend, memory
        momentum, step_size = age / (age + 3), rate * objective.scaling
        ahead = point.theta + momentum * (point.theta - previous.theta)
        gradient = point.gradient + momentum * (point.gradient - previous.gradient)
        theta = _prox(objective, ahead - step_size * gradient, step_size)
        slopes = backend.safe_divide((ahead - theta) * (theta - point.theta), objective.scaling)
        age = backend.xp.where(backend.sum(slopes) > 0, 0.0, age + 1)
        return objective.at(theta), (point, age, rate), None


def _prox(objective: Objective, theta: Array, step_size: Array) -> Array:
    backend = objective.backend
    coef = objective.problem.penalty.prox(backend, theta[..., :-1, :], step_size[..., :-1, :])
    return backend.concat([coef, theta[..., -1:, :]], -2)


@kernel
def _safe_rate(objective: Objective) -> Array:
    return objective.backend.safe_divide(_RATE_MARGIN, top_eigenvalue(objective, _POWER_STEPS))
