"""Work on some problems of a batch, at no cost to the others."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from xpfit._backend.base import Backend
from xpfit._backend.trees import map_arrays
from xpfit._types import Array, Shape


def update_where[T](
    backend: Backend,
    mask: Array,
    function: Callable[..., T],
    inputs: Any,
    current: T,
    at_once: int = sys.maxsize,
) -> T:
    """`current`, with `function(*inputs)` for the problems in `mask`, a few `at_once`."""
    xp, batch = backend.xp, tuple(mask.shape[:-2])
    if not batch or backend.traced or math.prod(batch) == 1:
        return backend.flow.cond(mask, lambda: function(*inputs), current)
    flat = xp.reshape(mask, (-1,))
    chosen = backend.positions(flat[:, None])[:, 0]
    if chosen.shape[0] == 0:
        return current
    if chosen.shape[0] == flat.shape[0] <= at_once:
        return function(*inputs)
    slots = xp.where(flat, xp.cumulative_sum(backend.cast(flat, chosen.dtype)) - 1, 0)

    def put(old: Array, *groups: Array) -> Array:
        new = xp.take(xp.concat(groups), slots, axis=0)
        return xp.where(mask, xp.reshape(new, (*batch, *new.shape[-2:])), old)

    return map_arrays(
        put, current, *map_problems(backend, function, inputs, batch, chosen, at_once)
    )


def map_problems[T](
    backend: Backend,
    function: Callable[..., T],
    inputs: Any,
    batch: Shape,
    chosen: Array,
    at_once: int,
) -> list[T]:
    """`function(*inputs)` for each group of the `chosen` problems, with one leading axis."""
    results = []
    for start in range(0, chosen.shape[0], at_once):
        group = chosen[start : min(start + at_once, chosen.shape[0])]
        result = function(*take_problems(backend, inputs, batch, group))
        results.append(broadcast_batch(backend, result, (group.shape[0],)))
    return results


def take_problems[T](backend: Backend, tree: T, batch: Shape, chosen: Array) -> T:
    """The problems at these positions in the flattened batch. What all share is not repeated."""
    xp = backend.xp

    def take(array: Array) -> Array:
        count = math.prod(array.shape[:-2])
        if count == 1:
            return xp.reshape(array, (1, *array.shape[-2:])) if array.ndim > 3 else array
        index = chosen
        if count < math.prod(batch):
            owner = xp.broadcast_to(xp.reshape(backend.arange(count), array.shape[:-2]), batch)
            index = xp.take(xp.reshape(owner, (-1,)), chosen)
        taken = backend.take_rows(xp.reshape(array, (count, math.prod(array.shape[-2:]))), index)
        return xp.reshape(taken, (chosen.shape[0], *array.shape[-2:]))

    return map_arrays(take, tree)


def broadcast_batch[T](backend: Backend, tree: T, batch: Shape) -> T:
    """With all the leading axes on every array, so that such trees can be joined."""

    def broadcast(array: Array) -> Array:
        shape = (*batch, *array.shape[-2:])
        return array if tuple(array.shape) == shape else backend.xp.broadcast_to(array, shape)

    return map_arrays(broadcast, tree)


def in_order[T](backend: Backend, groups: list[T], positions: list[Any]) -> T:
    """Groups of problems as one batch. `positions`, on the host, say where each one belongs."""
    xp = backend.xp
    order = np.argsort(np.concatenate(positions))
    if len(groups) == 1 and (np.diff(order) > 0).all():
        return groups[0]
    places = backend.from_host(order)
    return map_arrays(lambda *arrays: xp.take(xp.concat(arrays), places, axis=0), *groups)


def count_per_block(backend: Backend, n_entries: int) -> int:
    """How many problems, rows or columns fill a block, if each has this many float64 entries."""
    return max(1, backend.sizes.block_bytes // (8 * n_entries))
