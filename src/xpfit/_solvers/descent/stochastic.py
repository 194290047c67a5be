"""Mini-batch and stochastic gradient descent. Neither builds the d × d matrix."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Source
from xpfit._inputs.options import check_count, check_flag
from xpfit._objective.problem import Problem
from xpfit._solvers.descent.conjugate import minimise_along, no_directions
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.epoch import Batching, Schedule, run_epoch
from xpfit._solvers.descent.objective import Objective, Point, top_eigenvalue
from xpfit._solvers.descent.order import seed_digits
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._types import Array, given

#: Decay over a run must stay above exp(-this), far from underflow. A step that alone takes the
#: second share of θ is a run of its own.
_RUN_DECAY, _STEEP_DECAY = 16, 0.9
#: The longest run of any backend, so that a chosen rate is the same on all.
_LONGEST_RUN_ROWS = 2048
#: Shorter runs do not repay their products.
_FEWEST_RUN_STEPS = 4
#: Runs are of full length up to this many features, and are whole vector registers long.
_CHEAP_FEATURES, _REGISTER = 16, 8
#: The top eigenvalue is only a guide to the rate, so a sample and a few steps serve.
_SAMPLE_ROWS, _POWER_STEPS = 2048, 6
#: The steps in this first share of the first epoch are far from the minimum, and count for little.
_BURN_IN = 1 / 6
#: From this many times the cost, the way back down would not be accurate.
_TOO_HIGH = 100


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

    needs = "rows"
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

    def prepared(self, problem: Problem) -> Problem:
        """Batches close up over absent rows, unless the problems of a batch differ in which they are."""
        weights = given(problem.data).meta.weights
        if weights is None or problem.backend.traced or math.prod(weights.values.shape[:-2]) > 1:
            return problem
        return problem.with_data(Dataset.without_absent_rows)

    def method(self, objective: Objective) -> Method:
        backend, size = objective.backend, self._size(objective)
        seed = backend.from_host(seed_digits(int(self.seed))) if self.shuffle else None
        run_rows = _run_rows(backend, objective.problem.dims.n_features)
        run = min(run_rows // size, self.steps_per_epoch(objective))
        run = run if run >= _FEWEST_RUN_STEPS else 1
        if not self.is_unrolled:
            return _Tuned(Batching(size, run, seed), self.average is not False)
        return _Given(
            Batching(size, min(run, self._longest_run(objective)), seed), bool(self.average)
        )

    def steps_per_epoch(self, objective: Objective) -> int:
        return -(-objective.problem.dims.n_rows // self._size(objective))

    def stable_rate(self, objective: Objective) -> Array:
        return _safe_rate(objective, self._size(objective))

    def _size(self, objective: Objective) -> int:
        return min(int(self.batch_size), objective.problem.dims.n_rows)

    def _longest_run(self, objective: Objective) -> int:
        backend = objective.backend
        if objective.problem.penalty.l2 is None or backend.sizes.run_rows == 1:
            return sys.maxsize
        if backend.traced:
            return 1
        rate: Any = self.learning_rate
        if callable(rate):
            rate = max(map(rate, range(self.epoch_limit * self.steps_per_epoch(objective))))
        loss = float(backend.detach(backend.xp.max(_fastest_decay(objective)) * rate))
        if loss >= _STEEP_DECAY:
            return 1
        return max(1, int(_RUN_DECAY / max(-math.log1p(-loss), _RUN_DECAY / _LONGEST_RUN_ROWS)))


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

    batching: Batching
    average: bool

    name: str = "stochastic gradient descent"

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Array]:
        return point.theta, 0 * point.theta[..., :1, :1]

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        xp = objective.backend.xp
        theta, seen = memory
        each = given(rates)
        last = each.shape[0] - 1

        def rate(step: Array) -> Array:
            return xp.take(each, xp.clip(step[:, 0], max=last))[:, None] if last else each

        schedule = Schedule(rate, xp.ones_like if self.average else None)
        theta, total, count = run_epoch(objective, self.batching, theta, epoch, schedule)
        reported = (seen * point.theta + total) / (seen + count) if self.average else theta
        return objective.at(reported), (theta, seen + count), None


class _Tuned(NamedTuple):
    """Each epoch proposes a move, which is then combined with the last few.

    The rate halves whenever a move alone would have raised the cost. As it shrinks, the move turns
    into the full gradient and the method into conjugate gradients, so noise sets no floor.
    """

    batching: Batching
    average: bool

    name: str = "stochastic gradient descent + subspace search"

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Any]:
        size = self.batching.batch_size
        rate = _safe_rate(objective, size)
        if objective.problem.penalty.l2 is not None:  # as slow a decay as the longest run needs
            most_loss = 1 / max(2, _LONGEST_RUN_ROWS / _RUN_DECAY / size)
            loss = rate * _fastest_decay(objective)
            rate = rate / objective.backend.at_least(loss / most_loss, 1.0)
        return rate, no_directions(objective, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        backend, xp = objective.backend, objective.backend.xp
        rate, past = memory
        n_steps = self.batching.n_steps(objective.problem.dims.n_rows)
        ramp = backend.upcast(epoch == 0) * (n_steps * _BURN_IN) + 1

        def emphasis(step: Array) -> Array:
            return xp.clip(backend.upcast(step + 1) / ramp, max=1.0) ** 2

        schedule = Schedule(lambda _: rate, emphasis if self.average else None)
        theta, total, weight = run_epoch(objective, self.batching, point.theta, epoch, schedule)
        move = (total / weight if self.average else theta) - point.theta
        move = xp.where(xp.isfinite(backend.sum(move * move)), move, 0.0)
        proposed, lowest, past = minimise_along(objective, point.theta + move, move, past)
        change = backend.sum(backend.safe_divide(proposed.cost - point.cost, point.cost), -1)
        lost = ~(change < 0) | backend.all_per_problem(move == 0)
        lowest = backend.flow.select(proposed.cost < _TOO_HIGH * point.cost, lowest, point)
        return lowest, (xp.where(lost, rate / 2, rate), past), None


def _run_rows(backend: Backend, n_features: int) -> int:
    """Wider rows cost more to couple, so their runs are shorter, unless calls cost more."""
    share = min(1, math.sqrt(_CHEAP_FEATURES / n_features)) if backend.on_cpu else 1
    return max(1, int(backend.sizes.run_rows * share) // _REGISTER * _REGISTER)


def _fastest_decay(objective: Objective) -> Array:
    """The largest preconditioned l2."""
    l2 = given(objective.problem.penalty.l2)
    return objective.backend.max(l2 * objective.preconditioner[..., :-1, :])


@kernel
def _safe_rate(objective: Objective, batch_size: int) -> Array:
    """One over the curvature of a batch that holds the longest row."""
    backend, problem, data = objective.backend, objective.problem, given(objective.problem.data)
    rows = problem.rows
    preconditioner = objective.preconditioner
    # A short last batch gives its rows more weight, but only once in an epoch.
    curvature = longest_row(rows, preconditioner[..., :-1, :], problem.stats.intercept) / batch_size
    if batch_size > 1:
        sample = objective._replace(problem=problem._replace(data=data.subsample(_SAMPLE_ROWS)))
        curvature = curvature + top_eigenvalue(sample, _POWER_STEPS)
    elif problem.penalty.l2 is not None:
        curvature = curvature + _fastest_decay(objective)
    return backend.xp.broadcast_to(backend.safe_divide(1.0, curvature), (*problem.batch, 1, 1))


def longest_row(rows: Source, preconditioner: Array, intercept: bool) -> Array:
    """The largest weighted square of a preconditioned row's length."""
    backend = rows.backend
    scales = rows.backend.cast(preconditioner, rows.meta.precision.working)

    def largest(block: Block) -> Array:
        return backend.max(block.weighted((block.x * block.x) @ scales + float(intercept)))

    return backend.upcast(rows.without_targets().reduce(largest, backend.xp.maximum, copies=2))
