"""Mini-batch and stochastic gradient descent. Neither builds a large d × d matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from xpfit._backend import kernel
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Source
from xpfit._inputs.options import check_count, check_flag
from xpfit._objective.problem import Problem
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.descent.epoch import Batching
from xpfit._solvers.descent.objective import Objective, top_eigenvalue
from xpfit._solvers.descent.order import seed_digits
from xpfit._solvers.descent.schedule import Rate
from xpfit._solvers.descent.state import Method
from xpfit._solvers.descent.svrg import Svrg, preconditioner_and_rate
from xpfit._solvers.descent.textbook import Textbook
from xpfit._types import Array, given

#: Decay over a run must stay above exp(-this), far from underflow. A step that alone takes the
#: second share of θ is a run of its own.
_RUN_DECAY, _STEEP_DECAY = 16, 0.9
#: Shorter runs do not repay their products.
_FEWEST_RUN_STEPS = 4
#: Runs are of full length up to this many features, and are whole vector registers long.
_CHEAP_FEATURES, _REGISTER = 16, 8
#: Without a rate, a run has this many rows, or fewer so that an epoch has this many ends to average.
_TUNED_RUN_ROWS, _FEWEST_TUNED_RUNS = 64, 8
#: In segments a run saves few calls, so it is short, and cheap to couple.
_SHORT_RUN_ROWS = 64
#: The multiplications that a GPU does in the time of a step's calls.
_WORK_PER_STEP = 2**28
#: The top eigenvalue is only a guide to the rate, so a sample and a few steps serve.
_SAMPLE_ROWS, _POWER_STEPS = 2048, 6


@dataclass(frozen=True)
class MiniBatchGD(Descent):
    """Mini-batch gradient descent: each step follows the mean gradient of `batch_size` rows.

    Parameters
    ----------
    batch_size
        Rows per step. A short last batch is averaged over its own size.
    learning_rate
        A number, or a function of the step count from 0, gives exactly the textbook recurrence.
        Without one, the steps are preconditioned and variance-reduced (SVRG), at a stable rate.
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
        Descend on z-scored columns, and without a rate allow for their correlations too. That changes
        the route, never the minimum.
    momentum
        Heavy-ball momentum: v ← momentum · v + the batch's gradient, then θ ← θ − rate · v.
    keep_iterates
        Keep the parameters after each epoch, as `fit.iterates`.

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
    momentum: float | None = None
    keep_iterates: bool = False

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

    def plan(self, objective: Objective) -> tuple[Objective, Method]:
        backend, problem, size = objective.backend, objective.problem, self._size(objective)
        seed = backend.from_host(seed_digits(int(self.seed))) if self.shuffle else None
        in_segments = _suits_segments(problem, size, bool(self.heavy_ball))
        if self.is_unrolled:
            run = self._textbook_run(
                objective, _SHORT_RUN_ROWS if in_segments else _run_rows(problem)
            )
        else:
            run = self._tuned_run(objective)
        batching = Batching(size, run if run >= _FEWEST_RUN_STEPS else 1, seed, in_segments)
        if self.is_unrolled:
            return objective, Textbook(batching, self.heavy_ball, bool(self.average))
        scaling = None if self.precondition else objective.scaling[..., :-1, :]
        preconditioner, rate = preconditioner_and_rate(problem, scaling, batching)
        method = Svrg(batching, rate, self.heavy_ball, self.average is not False)
        return objective._replace(preconditioner=preconditioner, infers=True), method

    def steps_per_epoch(self, objective: Objective) -> int:
        return -(-objective.problem.dims.n_rows // self._size(objective))

    def stable_rate(self, objective: Objective) -> Array:
        return _safe_rate(objective, self._size(objective)) * (1 - (self.momentum or 0.0))

    def _size(self, objective: Objective) -> int:
        return min(int(self.batch_size), objective.problem.dims.n_rows)

    def _tuned_run(self, objective: Objective) -> int:
        """In steps. The ends of its runs enter the result, so they are the same on every backend."""
        longest = self.steps_per_epoch(objective) // _FEWEST_TUNED_RUNS
        return 1 if self.heavy_ball else min(_TUNED_RUN_ROWS // self._size(objective), longest)

    def _textbook_run(self, objective: Objective, n_rows: int) -> int:
        """In steps. Any length gives the same result."""
        backend, problem = objective.backend, objective.problem
        longest = min(n_rows // self._size(objective), self.steps_per_epoch(objective))
        has_l2 = problem.penalty.l2 is not None
        if self.heavy_ball and (has_l2 or self.average):
            return 1
        if not has_l2 or longest < _FEWEST_RUN_STEPS:
            return longest
        if backend.traced:  # the decay is out of reach
            return 1
        rate: Any = self.learning_rate
        if callable(rate):
            rate = max(map(rate, range(self.epoch_limit * self.steps_per_epoch(objective))))
        loss = float(backend.detach(backend.xp.max(_fastest_decay(objective)) * rate))
        if loss >= _STEEP_DECAY:
            return 1
        return longest if loss == 0 else int(min(longest, _RUN_DECAY / -math.log1p(-loss)))


@dataclass(frozen=True)
class SGD(MiniBatchGD):
    """Stochastic gradient descent: `MiniBatchGD` with one row a step, and the same settings.

    Parameters
    ----------
    learning_rate, epochs, tol, average, shuffle, seed, precondition, momentum, keep_iterates
        As for `MiniBatchGD`.

    Examples
    --------
    >>> import xpfit
    >>> solver = SGD(learning_rate=0.1, epochs=40)
    >>> xpfit.fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.0, 5.0, 7.0], solver=solver).coef.round(3)
    array([2.])
    """

    batch_size: int = field(default=1, init=False, repr=False)


def _suits_segments(problem: Problem, batch_size: int, has_velocity: bool) -> bool:
    """They carry a square matrix in place of θ. A derivative would keep one for every step."""
    if problem.backend.on_cpu or given(problem.data).meta.in_one_block:
        return False
    size = problem.dims.n_features * (1 + has_velocity) + problem.dims.n_targets
    n_rows = max(batch_size, _SHORT_RUN_ROWS)
    return math.prod(problem.batch) * size * size * (size + n_rows) <= _WORK_PER_STEP


def _run_rows(problem: Problem) -> int:
    """Wider rows cost more to couple, so on a CPU their runs are shorter.

    On a GPU calls cost more than that, so a run only keeps its work the same as the problems grow many.
    """
    backend = problem.backend
    crowding = (
        problem.dims.n_features / _CHEAP_FEATURES if backend.on_cpu else math.prod(problem.batch)
    )
    return max(
        1, int(backend.sizes.run_rows / math.sqrt(max(1, crowding))) // _REGISTER * _REGISTER
    )


def _fastest_decay(objective: Objective) -> Array:
    """The largest scaled l2."""
    l2 = given(objective.problem.penalty.l2)
    return objective.backend.max(l2 * objective.scaling[..., :-1, :])


@kernel
def _safe_rate(objective: Objective, batch_size: int) -> Array:
    """One over the curvature of a batch that holds the longest row."""
    backend, problem, data = objective.backend, objective.problem, given(objective.problem.data)
    # A short last batch gives its rows more weight, but only once in an epoch.
    curvature = longest_row(problem.rows, objective.scaling[..., :-1, :], problem.stats.intercept)
    curvature = curvature / batch_size
    if batch_size > 1:
        sample = objective._replace(problem=problem._replace(data=data.subsample(_SAMPLE_ROWS)))
        curvature = curvature + top_eigenvalue(sample, _POWER_STEPS)
    elif problem.penalty.l2 is not None:
        curvature = curvature + _fastest_decay(objective)
    return backend.xp.broadcast_to(backend.safe_divide(1.0, curvature), (*problem.batch, 1, 1))


def longest_row(rows: Source, scaling: Array, intercept: bool) -> Array:
    """The largest weighted square of a scaled row's length."""
    backend = rows.backend
    scales = rows.backend.cast(scaling, rows.meta.precision.working)

    def largest(block: Block) -> Array:
        return backend.max(block.weighted((block.x * block.x) @ scales + float(intercept)))

    return backend.upcast(
        rows.densely().without_targets().reduce(largest, backend.xp.maximum, copies=2)
    )
