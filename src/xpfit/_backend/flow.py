"""Control flow. Plain Python here; an adapter overrides what its tracer cannot follow."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from xpfit._backend.trees import map_arrays
from xpfit._types import Array, T


class Flow:
    xp: Any
    #: False where a loop cannot end on the value of an array.
    can_stop = True

    @property
    def traced(self) -> bool:
        """Whether values are out of reach, so that nothing can be raised on them."""
        return False

    def exact(self) -> AbstractContextManager[Any]:
        """A scope with full-precision products and no floating-point warnings."""
        return np.errstate(all="ignore")

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a kernel, compiled if the library compiles."""
        return function(*arguments)

    def untraced(self, function: Callable[[], T], instead: str) -> T:
        """Run a loop that stops on a value where `can_stop` is false, or say what to pass."""
        raise ValueError(
            "This fit loops until a test on its values holds, which PyTorch cannot do under vmap. "
            f"Stack the problems along a leading axis instead, or pass {instead}."
        )

    def detach(self, tree: T) -> T:
        return tree

    def may_differentiate(self, inputs: Any) -> bool:
        return False

    def with_derivative(self, value: T, model: Callable[[Any, T], T], inputs: Any) -> T:
        """`value`, with the derivatives that `model(inputs, value)` has in `inputs`."""
        return map_arrays(
            lambda fixed, live: fixed + (live - self.detach(live)), value, model(inputs, value)
        )

    def any(self, mask: Array) -> bool:
        """Read a flag from the device."""
        return bool(self.xp.any(mask))

    def all(self, mask: Array) -> bool:
        return not self.any(~mask)

    def choose(self, mask: Array, chosen: T, otherwise: T) -> T:
        """`where` over whole trees."""
        return map_arrays(
            lambda new, old: new if new is old else self.xp.where(mask, new, old), chosen, otherwise
        )

    def branch(self, mask: Array, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` where `mask` holds. The work is skipped if it holds nowhere."""
        if not self.traced and not self.any(mask):
            return otherwise
        return self._where(mask, compute(), otherwise)

    def _where(self, mask: Array, chosen: T, otherwise: T) -> T:
        """`choose`, for a mask that is known to hold somewhere unless it is traced."""
        alone = not self.traced and math.prod(mask.shape) == 1
        return chosen if alone else self.choose(mask, chosen, otherwise)

    def repeat(
        self, step: Callable[[T], T], state: T, going: Callable[[T], Array], limit: int
    ) -> T:
        """Apply `step` to each member for as long as it is `going`, at most `limit` times."""
        for _ in range(limit):
            mask = going(state)
            if not self.traced and not self.any(mask):
                break
            state = self._where(mask, step(state), state)
        return state

    def loop(self, step: Callable[[T, Any], T], state: T, count: int) -> T:
        for index in range(count):
            state = step(state, index)
        return state

    def unstack(self, stack: Array) -> Iterable[Array]:
        return self.xp.unstack(stack)  # type: ignore[no-any-return]

    def scan(
        self, step: Callable[..., tuple[T, Array]], state: T, *stacks: Array
    ) -> tuple[T, Array]:
        """Run `step(state, *items)` along the first axis, and stack its second results."""
        outputs = []
        columns = [itertools.repeat(None) if one is None else self.unstack(one) for one in stacks]
        for items in zip(*columns, strict=False):
            state, output = step(state, *items)
            outputs.append(output)
        if outputs[0] is None:
            return state, None
        return state, map_arrays(lambda *arrays: self.stack(list(arrays)), *outputs)

    def stack(self, arrays: list[Array]) -> Array:
        return self.xp.stack(arrays)

    def iterate(
        self,
        step: Callable[[T, Array], tuple[T, Array]],
        state: T,
        inputs: Iterable[Array],
        going: Callable[[T], Array],
    ) -> tuple[T, Array]:
        """Run `step` on each input while any member is `going`; join its outputs end to end."""
        outputs = []
        for item in inputs:
            state, output = step(state, item)
            outputs.append(output)
            if not self.traced and not self.any(going(state)):
                break
        return state, self._end_to_end(outputs)

    def _end_to_end(self, outputs: list[Array]) -> Array:
        return self.xp.concat(outputs, axis=-1)

    def fold_blocks(self, step: Callable[[T, Any, int], T], state: T, rows: int, size: int) -> T:
        """Run `step(state, start, count)` over consecutive blocks of `size` rows."""
        if rows <= size:
            return step(state, 0, rows) if rows else state
        full, rest = divmod(rows, size)
        state = self.loop(lambda state, index: step(state, index * size, size), state, full)
        return step(state, full * size, rest) if rest else state

    def reduce_blocks(
        self,
        measure: Callable[[Any, int], T],
        rows: int,
        size: int,
        combine: Callable[[Array, Array], Array] = operator.add,
        parallel: bool = False,
    ) -> T:
        """Combine `measure(start, count)` over all blocks."""
        if rows <= size:
            return measure(0, rows)
        before = (rows - 1) // size * size
        return self.fold_blocks(
            lambda total, start, count: map_arrays(combine, total, measure(start, count)),
            measure(before, rows - before),
            before,
            size,
        )

    def map_blocks(
        self, compute: Callable[[Any, int], Array], rows: int, size: int, parallel: bool = False
    ) -> Array:
        """Join `compute(start, count)` of all blocks along the rows."""
        if rows <= size:
            return compute(0, rows)
        parts = [compute(start, min(size, rows - start)) for start in range(0, rows, size)]
        return self.xp.concat(parts, axis=-2)
