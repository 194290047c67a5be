"""One stochastic pass over the rows, a block of runs at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._data.dataset import Dataset
from xpfit._objective.problem import Problem
from xpfit._solvers.descent.order import shuffled
from xpfit._solvers.descent.segments import Step, scan_in_segments
from xpfit._types import Array, Index, Shape, given

#: A block is held this many times: as it is read, centred, and scaled.
_COPIES = 3
#: To repay its calls a block has this many runs, even if that makes it as many times too large.
_FEWEST_RUNS = 4


class Batching(NamedTuple):
    """How the rows are grouped into steps."""

    batch_size: int
    #: Steps in one triangular solve.
    run: int
    #: An array of the seed's digits, or None to keep the rows in order.
    seed: Array | None
    #: Whether many runs are taken at once, as in `segments.py`.
    in_segments: bool

    def n_steps(self, n_rows: int) -> int:
        return -(-n_rows // self.batch_size)


class Runs(NamedTuple):
    """Arrays are (runs, ..., rows or steps of a run, columns), with size 1 where nothing varies."""

    x: Array
    y: Array
    #: Each row's share in its batch's gradient.
    shares: Array
    #: For each step: the share of a full batch that it has, and its number within the epoch.
    fill: Array
    number: Array
    in_segments: bool

    def scan[T](
        self, backend: Backend, step: Step[T], state: T, sources: tuple[Array, ...], *stacks: Any
    ) -> tuple[T, Any]:
        """A loop over the runs, for a step that is linear in its state and in the `sources`."""
        if self.in_segments:
            return scan_in_segments(backend, step, state, sources, *stacks)
        return backend.flow.scan(step, state, *sources, *stacks)

    def each(self, backend: Backend, values: Array) -> Array:
        """With an entry for every run, for a loop over them."""
        return backend.xp.broadcast_to(values, (self.x.shape[0], *values.shape[1:]))


def per_row(backend: Backend, values: Array, batch_size: int, axis: int = -2) -> Array:
    """From one value for each step along that axis."""
    is_same = 1 in (batch_size, values.shape[axis])
    return values if is_same else backend.xp.repeat(values, batch_size, axis=axis)


def among_batches(backend: Backend, coupling: Array, batch_size: int) -> Array:
    """Of the rows of a run, for a triangular solve. Rows of one batch do not see each other's steps."""
    if batch_size == 1:
        return coupling
    batch = backend.arange(coupling.shape[-1]) // batch_size
    return coupling * backend.cast(batch[:, None] > batch[None, :], coupling.dtype)


def run_epoch[T](
    problem: Problem, batching: Batching, epoch: Array, take: Callable[[T, Runs], T], state: T
) -> T:
    """Carry a state through all the epoch's steps. `take` takes those of a block."""
    n_steps = 0
    for part in problem.rows.densely().parts():
        state = _run_part(part, batching, problem.batch, (epoch, n_steps), take, state)
        n_steps += batching.n_steps(part.dims.n_rows)
    return state


def _run_part[T](
    data: Dataset,
    batching: Batching,
    batch: Shape,
    clock: tuple[Array, int],
    take: Callable[[T, Runs], T],
    state: T,
) -> T:
    """`clock` is the epoch, and the steps that it has had before this part."""
    epoch, steps_before = clock
    backend, xp = data.backend, data.backend.xp
    dtype, n_rows, size = data.precision.working, data.dims.n_rows, batching.batch_size
    row_at = None if batching.seed is None else shuffled(backend, n_rows, batching.seed, epoch)
    n_blocks, n_runs = _blocks_and_runs(data, batching, math.prod(batch))
    block_steps = n_runs * batching.run

    def in_runs(values: Array) -> Array:
        values = values[(None,) * (len(batch) + 2 - values.ndim) + (...,)]
        if values.shape[-2] == 1:
            return values[None, ...]
        split = xp.reshape(values, (*values.shape[:-2], n_runs, -1, values.shape[-1]))
        return backend.moveaxis(split, -3, 0) if batch else split

    def read(index: Index) -> Runs:
        position = backend.arange(block_steps * size) + index * (block_steps * size)
        inside = None
        is_full = isinstance(index, int) and (index + 1) * block_steps * size <= n_rows
        if data.has_absent_rows or not is_full:
            inside = position < n_rows
            position = xp.where(inside, position, 0)
        block = data.block(position if row_at is None else row_at(position))
        fill = backend.full((1, 1), 1, dtype)
        shares = fill / size
        if inside is not None:
            counted = inside[:, None]
            if data.has_absent_rows:
                counted = counted & (given(block.weights) != 0)
            shares, fill = _shares_and_fill(backend, backend.cast(counted, dtype), size)
        number = backend.arange(block_steps)[:, None] + (steps_before + index * block_steps)
        runs = Runs(block.x, block.y, block.weighted(shares), fill, number, batching.in_segments)
        return map_arrays(in_runs, runs)

    return backend.flow.fori_loop(lambda state, index: take(state, read(index)), state, n_blocks)


def _blocks_and_runs(data: Dataset, batching: Batching, n_problems: int) -> tuple[int, int]:
    """How many blocks, and runs in each. They are all alike: the last is filled up with idle rows."""
    n_rows, n_features, n_targets, *_ = data.dims
    run_rows = batching.run * batching.batch_size
    n_runs = -(-n_rows // run_rows)
    coupling = run_rows // 2 if batching.run > 1 else 0
    values = _COPIES * max(n_features + n_targets, coupling) * run_rows + n_features * n_targets
    run_bytes = (4 if data.precision.is_float32 else 8) * n_problems * values
    fitting = data.backend.sizes.block_bytes / run_bytes
    at_once = max(1, int(fitting), min(_FEWEST_RUNS, int(_FEWEST_RUNS * fitting)))
    at_once = n_runs if data.in_one_block else at_once
    n_blocks = -(-n_runs // at_once)
    return n_blocks, -(-n_runs // n_blocks)


def _shares_and_fill(backend: Backend, counted: Array, size: int) -> tuple[Array, Array]:
    """A row that counts has one over its own batch's size."""
    if size == 1:
        return counted, counted
    by_step = backend.xp.reshape(counted, (*counted.shape[:-2], -1, size))
    counts = backend.sum(by_step, -1)
    shares = backend.xp.reshape(by_step / backend.at_least(counts, 1.0), counted.shape)
    return shares, counts / size
