"""Preconditioned stochastic variance-reduced gradient descent (SVRG).

An epoch starts at coefficients θ₀, whose full gradient g is known. With δ = θ − θ₀, each step is

    δ ← δ − rate·P·(Xᵀ·X·δ / rows + l2·δ + g),    for the rows X of its batch.

Its noise is in proportion to δ, so a constant rate converges linearly. In the first epoch δ would be
all of θ, and plain stochastic gradients are the less noisy. An epoch's move is the average of its δ.
Its length, and the share of the last move that goes with it, are then the best that there are.

Small batches are taken in runs. Then l2·δ acts once a run, and the average is over their ends.

The rows are centred, so the intercept needs no steps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import count_per_block
from xpfit._linalg.conjugate import Direction, no_direction
from xpfit._linalg.preconditioner import Preconditioner
from xpfit._objective.problem import Problem
from xpfit._solvers.descent import curvature
from xpfit._solvers.descent.conjugate import conjugate_step
from xpfit._solvers.descent.epoch import Batching, Runs, among_batches, per_row, run_epoch
from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array, DType, Index, given

#: The steps in this first share of an epoch are still on their way, and are left out of its average.
_BURN_IN = 1 / 6
#: If less than this share of a move is of use, the rate shrinks to match, but at most by the second.
_USEFUL_SHARE, _STEEPEST_CUT = 1 / 2, 1 / 8
#: Within this share of a rounding of its cost, it stays put. Soon after, moves would follow only the
#: rounding of the gradient, far along directions that nothing determines. Their noise gives them some
#: curvature, so `conjugate_step` would not take them for flat.
_IDLE_SHARE = 1 / 16


@kernel
def preconditioner_and_rate(
    problem: Problem, scaling: Array | None, batching: Batching
) -> tuple[Preconditioner, Array]:
    """P is a multiple of `scaling`, if that is given. The rate is one over a batch's curvature.

    That is at most the squared length of its longest row, over its size, plus about one for all rows.
    """
    backend, sample = problem.backend, curvature.sample_of(problem)
    if scaling is None:
        preconditioner = curvature.from_sample(problem, sample)
    else:
        trace = backend.sum(scaling * problem.diagonal)
        preconditioner = Preconditioner(backend.safe_divide(scaling, trace))
    in_working_dtype = _cast(backend, preconditioner, sample.rows.dtype)

    def of_block(start: Index, count: int) -> Array:
        rows = backend.slice_rows(sample.rows, start, count)
        return in_working_dtype.squared_lengths(backend, rows)

    n_rows, n_features = sample.rows.shape[-2:]
    lengths = backend.flow.map_blocks(of_block, n_rows, count_per_block(backend, n_features))
    longest = backend.max(backend.upcast(lengths) / sample.copies) * given(problem.data).n_samples
    # l2 acts for all the steps of a run at once.
    shared = 1 if problem.penalty.l2 is None else batching.run
    rate = 1 / (longest / batching.batch_size + shared)
    return preconditioner, backend.xp.broadcast_to(rate, (*problem.batch, 1, 1))


class _Field(NamedTuple):
    """What the steps of an epoch share, in the working dtype."""

    preconditioner: Preconditioner
    rate: Array
    l2: Array | None
    #: One in the first epoch, whose steps see the targets, and zero in the others, which see g.
    plain_share: Array
    gradient: Array
    momentum: float | None
    batch_size: int
    #: The number of the first step that counts towards the average.
    first_counted: int

    def push(self, position: Array, gradient: Array, x: Array, rated: Array, rate: Array) -> Array:
        """The rate times a stochastic gradient. The residuals of x are `rated` already."""
        shared = gradient if self.l2 is None else gradient + self.l2 * position
        return x.mT @ rated + rate * shared

    def sources(self, backend: Backend, runs: Runs, y: Array) -> tuple[Array, Array]:
        """What drives each run: its targets, and g."""
        return y, runs.each(backend, self.gradient[None, ...])


#: The position, which is δ or in the first epoch θ, and its velocity if there is momentum.
_Motion = tuple[Array, Any]


class _Progress(NamedTuple):
    motion: _Motion
    #: The weighted sum of the positions so far, and the sum of the weights.
    total: Array
    weight: Array


class Svrg(NamedTuple):
    batching: Batching
    first_rate: Array
    momentum: float | None
    average: bool

    name: str = "preconditioned svrg"

    def begin(self, objective: Objective, point: Point) -> tuple[Array, Direction]:
        rate = self.first_rate if self.momentum is None else self.first_rate * (1 - self.momentum)
        return rate, no_direction(objective.backend, point.theta)

    def advance(
        self, objective: Objective, point: Point, memory: Any, epoch: Array, rates: Array | None
    ) -> tuple[Point, Any, None]:
        backend, (rate, last) = objective.backend, memory
        move = self._move(objective, point, rate, epoch)
        if objective.preconditioner.least is not None:
            floor = _IDLE_SHARE * objective.problem.precision.eps * point.cost
            move = backend.xp.where(objective.guess_gap(point) > floor, move, 0.0)
        lowest, direction, share = conjugate_step(objective, point, -move, last)
        share = backend.sum(share, -1) / share.shape[-1]
        cut = backend.xp.where(share < _USEFUL_SHARE, backend.at_least(share, _STEEPEST_CUT), 1.0)
        return lowest, (rate * cut, direction), None

    def _move(self, objective: Objective, point: Point, rate: Array, epoch: Array) -> Array:
        backend, problem = objective.backend, objective.problem
        plain_share = backend.upcast(epoch == 0)
        start = plain_share * point.theta[..., :-1, :]
        field = _Field(
            objective.preconditioner,
            rate,
            problem.penalty.l2,
            plain_share,
            (1 - plain_share) * objective.centred(point.gradient),
            self.momentum,
            self.batching.batch_size,
            int(_BURN_IN * self.batching.n_steps(problem.dims.n_rows)),
        )
        position, field = _cast(backend, (start, field), problem.precision.working)
        velocity = None if self.momentum is None else 0 * position
        end = run_epoch(
            problem,
            self.batching,
            epoch,
            lambda progress, runs: _take_steps(backend, progress, runs, field),
            _Progress((position, velocity), 0 * start, 0 * start[..., :1, :1]),
        )
        return (end.total / end.weight if self.average else backend.upcast(end.motion[0])) - start


@kernel
def _take_steps(backend: Backend, progress: _Progress, runs: Runs, field: _Field) -> _Progress:
    xp, count = backend.xp, runs.x.shape[-2] // field.batch_size
    # A short batch takes a short step, so that its rows count no more than others.
    row_rates = field.rate * runs.shares * per_row(backend, runs.fill, field.batch_size)
    fill = xp.broadcast_to(runs.fill, (*runs.fill.shape[:-2], count, 1))
    take = _one_by_one if count == 1 else _in_runs
    runs = runs._replace(y=field.plain_share * runs.y)
    motion, positions = take(backend, progress.motion, runs, field, row_rates, field.rate * fill)
    weights = backend.sum(fill * backend.cast(runs.number >= field.first_counted, fill.dtype))
    total, weight = [backend.upcast(xp.sum(one, axis=0)) for one in (weights * positions, weights)]
    return _Progress(motion, progress.total + total, progress.weight + weight)


def _one_by_one(
    backend: Backend, motion: _Motion, runs: Runs, field: _Field, row_rates: Array, rates: Array
) -> tuple[_Motion, Array]:
    """The motion at the end, and the position after each step."""

    def step(
        motion: _Motion, y: Array, gradient: Array, x: Array, row_rates: Array, rate: Array
    ) -> tuple[_Motion, Array]:
        position, velocity = motion
        push = field.push(position, gradient, x, row_rates * (x @ position - y), rate)
        if field.momentum is not None:
            push = velocity = field.momentum * velocity + push
        position = position - field.preconditioner.times(push)
        return (position, velocity), position

    of_steps = [runs.each(backend, one) for one in (row_rates, rates)]
    return runs.scan(backend, step, motion, field.sources(backend, runs, runs.y), runs.x, *of_steps)


def _in_runs(
    backend: Backend, motion: _Motion, runs: Runs, field: _Field, row_rates: Array, rates: Array
) -> tuple[_Motion, Array]:
    """The same for runs, whose residuals solve one triangular system as in `runs.py`."""
    preconditioner, size = field.preconditioner, field.batch_size
    products = preconditioner.inner_products(backend, runs.x, row_rates.mT)
    coupling = among_batches(backend, products, size)
    # Before each row is read, g has moved the position by as much as the rates add up to.
    before = per_row(backend, backend.xp.cumulative_sum(rates, axis=-2) - rates, size)
    y = runs.y + before * (runs.x @ preconditioner.times(field.gradient))
    solve = backend.linalg.unit_lower_solver(motion[0])

    def run(
        position: Array,
        y: Array,
        gradient: Array,
        x: Array,
        coupling: Array,
        row_rates: Array,
        rate: Array,
    ) -> tuple[Array, Array]:
        residuals = solve(coupling, x @ position - y)
        push = field.push(position, gradient, x, row_rates * residuals, rate)
        position = position - preconditioner.times(push)
        return position, position

    of_runs = [runs.each(backend, one) for one in (row_rates, backend.sum(rates))]
    sources = field.sources(backend, runs, y)
    position, positions = runs.scan(backend, run, motion[0], sources, runs.x, coupling, *of_runs)
    return (position, None), positions


def _cast[T](backend: Backend, tree: T, dtype: DType) -> T:
    return map_arrays(lambda array: backend.cast(array, dtype), tree)
