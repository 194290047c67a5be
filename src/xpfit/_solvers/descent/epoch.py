"""One stochastic pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import Backend
from xpfit._rows.table import Table
from xpfit._solvers.descent.objective import Objective, with_level
from xpfit._solvers.descent.order import shuffled
from xpfit._solvers.descent.runs import Steps, take_steps
from xpfit._types import Array


class Sweep(NamedTuple):
    """How the rows are grouped into steps."""

    batch_size: int
    #: Steps in one triangular solve.
    run: int
    #: An array of the seed's digits, or None to keep the rows in order.
    seed: Array

    def steps(self, rows: int) -> int:
        return -(-rows // self.batch_size)


def run_epoch(
    objective: Objective,
    sweep: Sweep,
    theta: Array,
    epoch: Array,
    rate_at: Callable[[Array], Array],
    emphasis_at: Callable[[Array], Array] | None,
) -> tuple[Array, Array, Array]:
    """θ after the epoch, the emphasised sum of its values on the way, and the sum of the emphasis.

    Both functions take step numbers within the epoch, as a column.
    """
    backend, table = objective.backend, objective.problem.table
    sums = (None, None) if emphasis_at is None else (0 * theta, 0 * theta[..., :1, :1])
    state, steps = (backend.cast(theta, table.dtype), *sums), 0
    for piece in [table] if table.pieces is None else table.each_piece():
        state = _run_piece(objective, piece, sweep, state, (epoch, steps), rate_at, emphasis_at)
        steps += sweep.steps(piece.rows)
    return backend.upcast(state[0]), state[1], state[2]


def _run_piece(
    objective: Objective,
    table: Table,
    sweep: Sweep,
    state: tuple[Array, Array, Array],
    clock: tuple[Array, int],
    rate_at: Callable[[Array], Array],
    emphasis_at: Callable[[Array], Array] | None,
) -> tuple[Array, Array, Array]:
    """`clock` is the epoch, and the steps that it has had before this piece."""
    backend, xp, theta, (epoch, before) = objective.backend, objective.backend.xp, state[0], clock
    dtype, rows, size = table.dtype, table.rows, sweep.batch_size
    l2, batch = objective.problem.penalty.l2, objective.problem.batch
    metric = objective.metric
    stiffness = None if l2 is None else backend.cast(metric * with_level(backend, l2, 0.0), dtype)
    metric = backend.cast(metric, dtype)
    row_at = None if sweep.seed is None else shuffled(backend, rows, sweep.seed, epoch)

    # Blocks are all alike. The last is filled up with rows that have no effect.
    run_rows = sweep.run * size
    runs = -(-rows // run_rows)
    per_row = math.prod(batch) * max(table.width + theta.shape[-1], run_rows * (sweep.run > 1) // 2)
    blocks = (
        1
        if table.whole
        else -(-runs // max(1, backend.sizes.block_bytes // (24 * per_row * run_rows)))
    )
    runs = -(-runs // blocks)
    block_steps = runs * sweep.run

    def in_runs(values: Array) -> Array:
        values = values[(None,) * (len(batch) + 2 - values.ndim) + (...,)]
        if values.shape[-2] == 1:
            return values[None, ...]
        split = xp.reshape(values, (*values.shape[:-2], runs, -1, values.shape[-1]))
        return backend.moveaxis(split, -3, 0) if batch else split

    def step_block(state: tuple[Array, Array, Array], index: Any) -> tuple[Array, Array, Array]:
        theta, total, weight = state
        position = backend.arange(block_steps * size) + index * (block_steps * size)
        inside = None
        if table.masked or not isinstance(index, int) or (index + 1) * block_steps * size > rows:
            inside = position < rows
            position = xp.where(inside, position, 0)
        x, y, weights = table.take(position if row_at is None else row_at(position))
        present = backend.full((1, 1), 1, dtype)
        shares = present / size
        if inside is not None:
            counted = inside[:, None] & (weights != 0) if table.masked else inside[:, None]
            shares, present = _shares(backend, backend.cast(counted, dtype), size)
        number = backend.arange(block_steps)[:, None] + (before + index * block_steps)
        emphasis = (
            None if emphasis_at is None else backend.cast(emphasis_at(number), dtype) * present
        )
        steps = Steps(
            in_runs(xp.concat([x, xp.ones_like(x[..., :1])], axis=-1)),
            in_runs(y),
            in_runs(shares if weights is None else shares * weights),
            in_runs(backend.cast(rate_at(number), dtype) * present),
            None if emphasis is None else in_runs(emphasis),
        )
        theta, part = take_steps(backend, theta, steps, size, metric, stiffness)
        if emphasis is None:
            return theta, None, None
        return theta, total + part, weight + backend.products.column_sums(emphasis)

    return backend.flow.fori_loop(step_block, state, blocks)


def _shares(backend: Backend, counted: Array, size: int) -> tuple[Array, Array]:
    """One over its batch's size for each row that counts, and one for each step that has any."""
    if size == 1:
        return counted, counted
    by_step = backend.xp.reshape(counted, (*counted.shape[:-2], -1, size))
    counts = backend.sum(by_step, -1)
    shares = backend.xp.reshape(by_step / backend.at_least(counts, 1.0), counted.shape)
    return shares, backend.cast(counts > 0, counted.dtype)
