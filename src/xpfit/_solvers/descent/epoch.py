"""One stochastic pass over the rows, a block of runs at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._data.dataset import Dataset
from xpfit._solvers.descent.objective import Objective, with_intercept
from xpfit._solvers.descent.order import shuffled
from xpfit._solvers.descent.runs import Steps, take_steps
from xpfit._types import Array, Index, given

#: A block is held three times, in float64: as it is read, with its ones, and scaled.
_BYTES_PER_VALUE = 3 * 8


class Batching(NamedTuple):
    """How the rows are grouped into steps."""

    batch_size: int
    #: Steps in one triangular solve.
    run: int
    #: An array of the seed's digits, or None to keep the rows in order.
    seed: Array | None

    def n_steps(self, n_rows: int) -> int:
        return -(-n_rows // self.batch_size)


class Schedule(NamedTuple):
    """Functions of the step numbers within an epoch, as a column."""

    rate: Callable[[Array], Array]
    #: The weight of each step's result in the average, or None for no average.
    emphasis: Callable[[Array], Array] | None


class Progress(NamedTuple):
    theta: Array
    #: The emphasised sum of the values of θ on the way, and the sum of the emphasis.
    total: Array
    weight: Array


def run_epoch(
    objective: Objective, batching: Batching, theta: Array, epoch: Array, schedule: Schedule
) -> Progress:
    backend, problem, n_steps = objective.backend, objective.problem, 0
    state = Progress(
        backend.cast(theta, problem.precision.working), 0 * theta, 0 * theta[..., :1, :1]
    )
    for part in problem.rows.parts():
        state = _run_part(objective, part, batching, state, (epoch, n_steps), schedule)
        n_steps += batching.n_steps(part.dims.n_rows)
    return state._replace(theta=backend.upcast(state.theta))


def _run_part(
    objective: Objective,
    data: Dataset,
    batching: Batching,
    state: Progress,
    clock: tuple[Array, int],
    schedule: Schedule,
) -> Progress:
    """`clock` is the epoch, and the steps that it has had before this part."""
    backend, xp = objective.backend, objective.backend.xp
    epoch, before = clock
    dtype, n_rows, size = data.precision.working, data.dims.n_rows, batching.batch_size
    l2, batch = objective.problem.penalty.l2, objective.problem.batch
    decay = None if l2 is None else objective.preconditioner * with_intercept(backend, l2, 0.0)
    decay = None if decay is None else backend.cast(decay, dtype)
    preconditioner = backend.cast(objective.preconditioner, dtype)
    row_at = None if batching.seed is None else shuffled(backend, n_rows, batching.seed, epoch)
    n_blocks, n_runs = _blocks_and_runs(data, batching, math.prod(batch))
    block_steps = n_runs * batching.run

    def in_runs(values: Array) -> Array:
        values = values[(None,) * (len(batch) + 2 - values.ndim) + (...,)]
        if values.shape[-2] == 1:
            return values[None, ...]
        split = xp.reshape(values, (*values.shape[:-2], n_runs, -1, values.shape[-1]))
        return backend.moveaxis(split, -3, 0) if batch else split

    def step_block(state: Progress, index: Index) -> Progress:
        position = backend.arange(block_steps * size) + index * (block_steps * size)
        inside = None
        is_full = isinstance(index, int) and (index + 1) * block_steps * size <= n_rows
        if data.has_absent_rows or not is_full:
            inside = position < n_rows
            position = xp.where(inside, position, 0)
        block = data.block(position if row_at is None else row_at(position))
        counts = backend.full((1, 1), 1, dtype)
        shares = counts / size
        if inside is not None:
            counted = inside[:, None]
            if data.has_absent_rows:
                counted = counted & (given(block.weights) != 0)
            shares, counts = _shares(backend, backend.cast(counted, dtype), size)
        number = backend.arange(block_steps)[:, None] + (before + index * block_steps)
        rates = backend.cast(schedule.rate(number), dtype) * counts
        emphasis = None
        if schedule.emphasis is not None:
            emphasis = backend.cast(schedule.emphasis(number), dtype) * counts
        x = xp.concat([block.x, xp.ones_like(block.x[..., :1])], axis=-1)
        steps = map_arrays(in_runs, Steps(x, block.y, block.weighted(shares), rates, emphasis))
        theta, total = take_steps(backend, state.theta, steps, size, preconditioner, decay)
        if emphasis is None or total is None:
            return state._replace(theta=theta)
        return Progress(
            theta, state.total + total, state.weight + backend.products.column_sums(emphasis)
        )

    return backend.flow.fori_loop(step_block, state, n_blocks)


def _blocks_and_runs(data: Dataset, batching: Batching, n_problems: int) -> tuple[int, int]:
    """How many blocks, and runs in each. They are all alike: the last is filled up with idle rows."""
    n_rows, n_features, n_targets, *_ = data.dims
    run_rows = batching.run * batching.batch_size
    n_runs = -(-n_rows // run_rows)
    coupling = run_rows // 2 if batching.run > 1 else 0
    run_bytes = _BYTES_PER_VALUE * n_problems * max(n_features + n_targets, coupling) * run_rows
    at_once = n_runs if data.in_one_block else max(1, data.backend.sizes.block_bytes // run_bytes)
    n_blocks = -(-n_runs // at_once)
    return n_blocks, -(-n_runs // n_blocks)


def _shares(backend: Backend, counted: Array, size: int) -> tuple[Array, Array]:
    """One over its batch's size for each row that counts, and one for each step that has any."""
    if size == 1:
        return counted, counted
    by_step = backend.xp.reshape(counted, (*counted.shape[:-2], -1, size))
    counts = backend.sum(by_step, -1)
    shares = backend.xp.reshape(by_step / backend.at_least(counts, 1.0), counted.shape)
    return shares, backend.cast(counts > 0, counted.dtype)
