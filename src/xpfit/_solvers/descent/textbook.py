"""An epoch of stochastic steps at a given rate: exactly the textbook recurrence."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._solvers.descent import momentum
from xpfit._solvers.descent.epoch import Batching, Runs, run_epoch
from xpfit._solvers.descent.objective import Objective, Point, with_intercept
from xpfit._solvers.descent.runs import Steps, take_steps
from xpfit._types import Array, given


class _Progress(NamedTuple):
    """θ and its velocity, in the working dtype. Also the sum of θ over the steps, and their count."""

    theta: Array
    velocity: Array | None
    total: Array
    n_steps: Array


class Textbook(NamedTuple):
    """An average is only reported: it does not steer the steps."""

    batching: Batching
    momentum: float | None
    average: bool

    name: str = "stochastic gradient descent"

    def begin(self, objective: Objective, point: Point) -> _Progress:
        theta = objective.backend.cast(point.theta, objective.problem.precision.working)
        velocity = None if self.momentum is None else 0 * theta
        return _Progress(theta, velocity, 0 * point.theta, 0 * point.theta[..., :1, :1])

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
        scaling, l2 = objective.scaling, problem.penalty.l2
        l2_rate = None if l2 is None else scaling * with_intercept(backend, l2, 0.0)
        each, scaling, l2_rate = map_arrays(
            lambda array: backend.cast(array, problem.precision.working),
            (given(rates), scaling, l2_rate),
        )

        def take(progress: _Progress, runs: Runs) -> _Progress:
            live = backend.cast(runs.fill > 0, runs.fill.dtype)
            runs = runs._replace(x=xp.concat([runs.x, xp.ones_like(runs.x[..., :1])], axis=-1))
            rates = _rates_at(backend, each, runs.number) * live
            size = self.batching.batch_size
            steps = Steps(runs, size, rates, live, scaling, l2_rate, self.average)
            return self._take(backend, progress, steps)

        end = run_epoch(problem, self.batching, epoch, take, memory)
        reported = end.total / end.n_steps if self.average else backend.upcast(end.theta)
        return objective.at(reported), end, None

    def _take(self, backend: Backend, progress: _Progress, steps: Steps) -> _Progress:
        theta, velocity, total, n_steps = progress
        if self.momentum is None:
            theta, added = take_steps(backend, theta, steps)
        else:
            motion = theta, given(velocity)
            (theta, velocity), added = momentum.take_steps(backend, motion, steps, self.momentum)
        if added is not None:
            counted = steps.live + 0 * backend.upcast(steps.runs.number)  # one entry for every step
            total, n_steps = total + added, n_steps + backend.xp.sum(backend.sum(counted), axis=0)
        return _Progress(theta, velocity, total, n_steps)


def _rates_at(backend: Backend, rates: Array, number: Array) -> Array:
    """From those of an epoch, or from the one that it has throughout."""
    xp, last = backend.xp, rates.shape[0] - 1
    if not last:
        return rates
    return xp.reshape(xp.take(rates, xp.clip(xp.reshape(number, (-1,)), max=last)), number.shape)
