"""Control flow, under JAX's names. Plain Python here; an adapter overrides what it must trace.

A mask has one flag for each problem of a batch, and a step changes only the problems that it flags.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from xpfit._backend.trees import map_arrays
from xpfit._types import Array, Index, Merge

if TYPE_CHECKING:
    from xpfit._backend.base import Backend


class Flow:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a kernel, compiled if the library compiles."""
        return function(*arguments)

    def sequentially[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Run many small steps that each branch on the last. A GPU may leave them to the host."""
        return function(*arguments)

    def untraced[T](self, function: Callable[[], T], instead: str) -> T:
        """Run a loop that stops on a value where `can_stop` is false, or say what to pass."""
        raise ValueError(
            "This fit loops until a test on its values holds, which PyTorch cannot do under vmap. "
            f"Stack the problems along a leading axis instead, or pass {instead}."
        )

    def with_derivative[T](self, value: T, model: Callable[..., T], inputs: Any, *fixed: Any) -> T:
        """`value`, with the derivatives that `model(inputs, value, *fixed)` has in `inputs`."""
        detach, live = self.backend.detach, model(inputs, value, *fixed)
        return map_arrays(lambda exact, live: exact + (live - detach(live)), value, live)

    def select[T](self, mask: Array, chosen: T, otherwise: T) -> T:
        """`where` over whole trees."""
        where = self.backend.xp.where
        return map_arrays(
            lambda new, old: new if new is old else where(mask, new, old), chosen, otherwise
        )

    def cond[T](self, mask: Array, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` where `mask` holds. The work is skipped if it holds nowhere."""
        if not self.backend.traced and not self.backend.any(mask):
            return otherwise
        return self._update(mask, compute(), otherwise)

    def cheap_cond[T](self, mask: Array, compute: Callable[[], T], otherwise: T) -> T:
        """`cond`, for work that costs less than a wait for a GPU or a branch in a program."""
        if self.backend.on_cpu and not self.backend.traced:
            return self.cond(mask, compute, otherwise)
        return self.select(mask, compute(), otherwise)

    def either[T](self, mask: Array, compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
        """`cond`, where the other branch is work too."""
        if not self.backend.traced and self.backend.all(mask):
            return compute()
        return self.cond(mask, compute, otherwise())

    def while_loop[T](
        self, step: Callable[[T], T], state: T, going: Callable[[T], Array], limit: int
    ) -> T:
        """Apply `step` to each problem for as long as it is `going`, at most `limit` times."""
        for _ in range(limit):
            mask = going(state)
            if not self.backend.traced and not self.backend.any(mask):
                break
            state = self._update(mask, step(state), state)
        return state

    def _update[T](self, mask: Array, chosen: T, otherwise: T) -> T:
        """`select`, for a mask that is known to hold somewhere unless it is traced."""
        alone = not self.backend.traced and math.prod(mask.shape) == 1
        return chosen if alone else self.select(mask, chosen, otherwise)

    def fori_loop[T](self, step: Callable[[T, Index], T], state: T, count: int) -> T:
        for index in range(count):
            state = step(state, index)
        return state

    def scan[T](self, step: Callable[..., tuple[T, Any]], state: T, *stacks: Any) -> tuple[T, Any]:
        """Run `step(state, *items)` along the first axis, and stack its second results."""
        backend, outputs = self.backend, []
        columns = [itertools.repeat(one) if one is None else backend.unstack(one) for one in stacks]
        for items in zip(*columns, strict=False):
            state, output = step(state, *items)
            outputs.append(output)
        if outputs[0] is None:
            return state, None
        return state, map_arrays(lambda *arrays: backend.xp.stack(arrays), *outputs)

    def scan_while[T](
        self,
        step: Callable[[T, Any], tuple[T, Array]],
        state: T,
        inputs: Iterable[Any],
        going: Callable[[T], Array],
    ) -> tuple[T, Array]:
        """Run `step` on each input while any problem is `going`; join its outputs end to end."""
        outputs = []
        for item in inputs:
            state, output = step(state, item)
            outputs.append(output)
            if not self.backend.traced and not self.backend.any(going(state)):
                break
        return state, self._end_to_end(outputs)

    def _end_to_end(self, outputs: list[Array]) -> Array:
        return self.backend.xp.concat(outputs, axis=-1)

    def fold_blocks[T](
        self, step: Callable[[T, Index, int], T], state: T, rows: int, size: int
    ) -> T:
        """Run `step(state, start, count)` over consecutive blocks of `size` rows."""
        if rows <= size:
            return step(state, 0, rows) if rows else state
        full, rest = divmod(rows, size)
        state = self.fori_loop(lambda state, index: step(state, index * size, size), state, full)
        return step(state, full * size, rest) if rest else state

    def reduce_blocks[T](
        self,
        measure: Callable[[Index, int], T],
        rows: int,
        size: int,
        merge: Merge = operator.add,
        parallel: bool = False,
    ) -> T:
        """Merge `measure(start, count)` of all blocks. It may run on threads if `parallel`."""
        if rows <= size:
            return measure(0, rows)
        before = (rows - 1) // size * size
        return self.fold_blocks(
            lambda total, start, count: map_arrays(merge, total, measure(start, count)),
            measure(before, rows - before),
            before,
            size,
        )

    def map_each[T](self, compute: Callable[[int], T], items: range, parallel: bool) -> list[T]:
        """In their order, or on threads if `parallel`."""
        return [compute(item) for item in items]

    def map_blocks(
        self, compute: Callable[[Index, int], Array], rows: int, size: int, parallel: bool = False
    ) -> Array:
        """Join `compute(start, count)` of all blocks along the rows."""
        if rows <= size:
            return compute(0, rows)
        parts = [compute(start, min(size, rows - start)) for start in range(0, rows, size)]
        return self.backend.xp.concat(parts, axis=-2)
