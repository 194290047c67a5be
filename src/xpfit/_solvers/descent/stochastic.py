"""Mini-batch and stochastic gradient descent. Neither builds the d × d matrix."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import kernel
from xpfit._inputs.options import check_count, check_flag
from xpfit._inputs.penalty import Penalty
from xpfit._rows.table import Table
from xpfit._solvers.descent.conjugate import minimise_along, no_directions
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.epoch import Sweep, run_epoch
from xpfit._solvers.descent.objective import Objective, Point, top_curvature
from xpfit._solvers.descent.order import seed_digits
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._solvers.problem import Problem
from xpfit._types import Array

#: Decay over a run must stay above exp(-this), far from underflow.
_RUN_DECAY = 16


@dataclass(frozen=True)
class MiniBatchGD(Descent):
    """Mini-batch gradient descent: each step follows the mean gradient of `batch_size` rows.

    Parameters
    ----------
    batch_size
        Rows per step. A short last batch is averaged over its own size.
    learning_rate
        A number, or a function of the step count from 0, gives exactly the textbook recurrence.
        Without one, a stable rate is chosen, each epoch's steps are averaged, and the epoch ends
        at the best combination of its move and the last few.
    epochs
        With a rate, how many passes to make: 500 by default. Without, the most: 2,000 by default.
    tol
        Stop once the cost is within this share of the minimum. Without a rate the default is 1e-3;
        with one, the default is not to stop early.
    average
        Report the mean of θ over all steps. By default only a chosen rate brings averaging.
    shuffle, seed
        Visit the rows in a new order in each epoch. One seed gives one order on every backend.
    precondition
        Descend on z-scored columns. That changes the route, never the minimum.

    Examples
    --------
    >>> import xpfit
    >>> solver = MiniBatchGD(batch_size=2, learning_rate=0.2, epochs=40)
    >>> xpfit.fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.0, 5.0, 7.0], solver=solver).coef.round(3)
    array([2.])
    """

    batch_size: int = 32
    learning_rate: Rate | None = None
    epochs: int | None = None
    tol: float | None = None
    average: bool | None = None
    shuffle: bool = True
    seed: int = 0
    precondition: bool = True

    default_tol: ClassVar[float] = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, least=0)
        check_flag("shuffle", self.shuffle)
        if self.average is not None:
            check_flag("average", self.average)

    @property
    def rows_per_step(self) -> int:
        return int(self.batch_size)

    def needs_square(self, table: Table, penalty: Penalty) -> bool:
        return False

    def prepared(self, problem: Problem) -> Problem:
        """Batches close up over absent rows, unless members of a stack differ in which they are."""
        backend, table = problem.backend, problem.table
        if not table.masked or backend.traced or math.prod(table.weights.shape[:-2]) > 1:
            return problem
        present = backend.xp.nonzero(backend.xp.reshape(table.weights, (-1,)) != 0)[0]
        return problem._replace(table=table.subset(present)._replace(masked=False))

    def method(self, objective: Objective) -> Method:
        backend, size = objective.backend, self._size(objective)
        seed = backend.from_host(seed_digits(int(self.seed))) if self.shuffle else None
        run = min(
            _run_length(backend, objective.problem.table.width) // size,
            self.steps_per_epoch(objective),
        )
        run = run if run >= 4 else 1  # shorter runs do not repay their products
        if not self.is_unrolled:
            return _Tuned(Sweep(size, run, seed), self.average is not False)
        return _Given(Sweep(size, min(run, self._longest_run(objective)), seed), bool(self.average))

    def steps_per_epoch(self, objective: Objective) -> int:
        return -(-objective.problem.table.rows // self._size(objective))

    def stable_rate(self, objective: Objective) -> Array:
        return _safe_rate(objective, self._size(objective))

    def _size(self, objective: Objective) -> int:
        return min(int(self.batch_size), objective.problem.table.rows)

    def _longest_run(self, objective: Objective) -> int:
        backend, l2, rate = objective.backend, objective.problem.penalty.l2, self.learning_rate
        if l2 is None or backend.sizes.run_rows == 1:
            return sys.maxsize
        if backend.traced:
            return 1
        if callable(rate):
            rate = max(map(rate, range(self.epoch_limit * self.steps_per_epoch(objective))))
        loss = float(backend.detach(backend.xp.max(l2 * objective.metric[..., :-1, :]) * rate))
        return max(1, int(_RUN_DECAY / max(-math.log1p(-loss), 1e-6))) if loss < 0.9 else 1


@dataclass(frozen=True)
class SGD(MiniBatchGD):
    """Stochastic gradient descent: `MiniBatchGD` with one row a step, and the same settings.

    Parameters
    ----------
    learning_rate, epochs, tol, average, shuffle, seed, precondition
        As for `MiniBatchGD`.

    Examples
    --------
    >>> import xpfit
    >>> solver = SGD(learning_rate=0.1, epochs=40)
    >>> xpfit.fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.0, 5.0, 7.0], solver=solver).coef.round(3)
    array([2.])
    """

    batch_size: int = field(default=1, init=False, repr=False)


class _Given(NamedTuple):
    """The textbook recurrence. An average is only reported: it does not steer the steps."""

    sweep: Sweep
    average: bool

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Array]:
        return point.theta, 0 * point.theta[..., :1, :1]

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        xp, (theta, seen), last = objective.backend.xp, memory, rates.shape[0] - 1

        def rate_at(step: Array) -> Array:
            return xp.take(rates, xp.clip(step[:, 0], max=last))[:, None] if last else rates

        emphasis_at = xp.ones_like if self.average else None
        theta, total, count = run_epoch(objective, self.sweep, theta, epoch, rate_at, emphasis_at)
        if not self.average:
            return objective.at(theta), (theta, seen), None
        return (
            objective.at((seen * point.theta + total) / (seen + count)),
            (theta, seen + count),
            None,
        )


class _Tuned(NamedTuple):
    """Each epoch proposes a move, which is then combined with the last few.

    The rate halves whenever a move alone would have raised the cost. As it shrinks, the move turns
    into the full gradient and the method into conjugate gradients, so noise sets no floor.
    """

    sweep: Sweep
    average: bool

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Any]:
        backend, l2, size = objective.backend, objective.problem.penalty.l2, self.sweep.batch_size
        rate = _safe_rate(objective, size)
        if l2 is not None:  # as slow a decay as the longest run of any backend needs
            stiffest = backend.xp.max(l2 * objective.metric[..., :-1, :], axis=-2, keepdims=True)
            rate = rate / backend.at_least(rate * stiffest * max(2, 2048 / _RUN_DECAY / size), 1.0)
        return rate, no_directions(objective, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array
    ) -> tuple[Point, Any, Array]:
        backend, xp, (rate, past) = objective.backend, objective.backend.xp, memory
        # The first steps of all are far from the minimum, and count for little.
        ramp = backend.upcast(epoch == 0) * (self.sweep.steps(objective.problem.table.rows) / 6) + 1

        def emphasis_at(step: Array) -> Array:
            return xp.clip(backend.upcast(step + 1) / ramp, max=1.0) ** 2

        theta, total, weight = run_epoch(
            objective,
            self.sweep,
            point.theta,
            epoch,
            lambda _: rate,
            emphasis_at if self.average else None,
        )
        move = (total / weight if self.average else theta) - point.theta
        move = xp.where(xp.isfinite(backend.sum(move * move)), move, 0.0)
        proposed, lowest, past = minimise_along(objective, point.theta + move, move, past)
        change = backend.sum(backend.safe_divide(proposed.cost - point.cost, point.cost), -1)
        lost = ~(change < 0) | backend.all_per_problem(move == 0)
        # From much higher up, the way back would not be accurate.
        lowest = backend.flow.select(proposed.cost < 100 * point.cost, lowest, point)
        return lowest, (xp.where(lost, rate / 2, rate), past), None


def _run_length(backend: Any, width: int) -> int:
    """Wider rows cost more to couple, so their runs are shorter, unless calls cost more."""
    share = min(1, math.sqrt(16 / width)) if backend.on_cpu else 1
    return max(1, int(backend.sizes.run_rows * share) // 8 * 8)


@kernel
def _safe_rate(objective: Objective, batch_size: int) -> Array:
    """One over the curvature of a batch that holds the longest row."""
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    table, l2 = problem.table, problem.penalty.l2
    longest = longest_row(table, objective.metric[..., :-1, :], float(table.intercept))
    # A short last batch gives its rows more weight, but only once in an epoch.
    curvature = backend.upcast(longest) / batch_size
    if batch_size > 1:
        sample = objective._replace(problem=problem._replace(table=table.sample(2048)))
        curvature = curvature + top_curvature(sample, 6)
    elif l2 is not None:
        curvature = curvature + xp.max(l2 * objective.metric[..., :-1, :], axis=-2, keepdims=True)
    return xp.broadcast_to(backend.safe_divide(1.0, curvature), (*problem.batch, 1, 1))


def longest_row(table: Table, metric: Array, level: float) -> Array:
    """The largest weighted square of a row's length, in the metric and with the intercept's part."""
    xp, scales = table.backend.xp, table.backend.cast(metric, table.dtype)
    return table._replace(y=None).reduce(
        lambda block: xp.max(
            block.weighted((block.x * block.x) @ scales + level), axis=-2, keepdims=True
        ),
        xp.maximum,
        copies=2,
    )
