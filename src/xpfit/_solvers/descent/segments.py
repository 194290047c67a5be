"""A long linear recurrence in few calls, for a device on which a call costs more than its arithmetic.

Every step of a descent on least squares is linear in the state θ and in the targets. So a segment
of consecutive steps is a map θ ← A·θ + b, and one pass that starts from [I 0] finds [A b].

1. All segments make that pass at once.
2. Their maps, one after another, give the state at the start of each.
3. All segments take their steps at once, from those states.

The results are those of the plain loop, up to rounding. Of n steps, about √n are left in sequence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xpfit._backend import Backend, is_array, leaves, map_arrays
from xpfit._types import Array

#: A step, which is taken twice, makes about this many calls for each one that a map needs.
_CALLS_PER_MAP = 8
#: Shorter segments do not repay the three loops.
_FEWEST_STEPS = 2

type Step[T] = Callable[..., tuple[T, Any]]


def scan_in_segments[T](
    backend: Backend, step: Step[T], state: T, sources: tuple[Array, ...], *stacks: Array | None
) -> tuple[T, Any]:
    """`flow.scan(step, state, *sources, *stacks)`, for a step that is linear in state and sources.

    Those have a column for each target, and the step must broadcast over a further leading axis.
    """
    xp, n_steps = backend.xp, sources[0].shape[0]
    length = math.isqrt(n_steps // _CALLS_PER_MAP)
    if length < _FEWEST_STEPS:
        return backend.flow.scan(step, state, *sources, *stacks)
    n_segments = n_steps // length
    covered = n_segments * length

    def side_by_side(stack: Array) -> Array:
        split = xp.reshape(stack[:covered, ...], (n_segments, length, *stack.shape[1:]))
        return backend.moveaxis(split, 1, 0)

    def end_to_end(stack: Array) -> Array:
        return xp.reshape(backend.moveaxis(stack, 0, 1), (covered, *stack.shape[2:]))

    own_sources, own_stacks = map_arrays(side_by_side, (sources, stacks))
    maps = _maps(backend, step, state, own_sources, own_stacks)
    starts = _starts(backend, maps, state)
    ends, outputs = backend.flow.scan(step, starts, *own_sources, *own_stacks)
    state, outputs = map_arrays(lambda end: end[-1, ...], ends), map_arrays(end_to_end, outputs)
    if covered == n_steps:
        return state, outputs
    rest = map_arrays(lambda stack: stack[covered:, ...], (*sources, *stacks))
    state, last = backend.flow.scan(step, state, *rest)
    return state, map_arrays(lambda *parts: xp.concat(parts), outputs, last)


def _maps[T](
    backend: Backend, step: Step[T], like: T, sources: tuple[Array, ...], stacks: tuple[Any, ...]
) -> Array:
    """[A b] of each segment."""
    state, n_segments = _joined(backend, like), sources[0].shape[1]
    *batch, size, n_targets = state.shape
    identity = backend.eye(size + n_targets, state.dtype)
    start = backend.xp.broadcast_to(
        identity[:size, :], (n_segments, *batch, size, size + n_targets)
    )
    to_last_columns = identity[size:, :]

    def widened(state: T, *items: Array) -> tuple[T, None]:
        padded = [source @ to_last_columns for source in items[: len(sources)]]
        return step(state, *padded, *items[len(sources) :])[0], None

    return _joined(backend, backend.flow.scan(widened, _split(start, like), *sources, *stacks)[0])


def _starts[T](backend: Backend, maps: Array, state: T) -> T:
    first, size = _joined(backend, state), maps.shape[-2]
    add_product = backend.products.add_product(first)
    _, starts = backend.flow.scan(
        lambda start, matrix, offset: (add_product(offset, matrix, start, 1), start),
        first,
        maps[..., :size],
        maps[..., size:],
    )
    return _split(starts, state)


def _joined(backend: Backend, state: Any) -> Array:
    """Its arrays, such as θ and its velocity, one above the other."""
    return backend.concat(list(filter(is_array, leaves(state))), -2)


def _split[T](joined: Array, like: T) -> T:
    done = 0

    def take(part: Array) -> Array:
        nonlocal done
        start, done = done, done + part.shape[-2]
        return joined[..., start:done, :]

    return map_arrays(take, like)
