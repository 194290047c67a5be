"""Rows that are split among devices. Each device works on its own, and only small results travel.

Arrays of rows are matrices here, and are *held* as the library needs them: whole where one program
drives all devices, and as this device's part where each runs the program.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xpfit._backend.trees import map_arrays
from xpfit._types import Array, Merge

if TYPE_CHECKING:
    from xpfit._backend.base import Backend


@dataclass(frozen=True)
class Shards:
    """As it stands, one shard that has all rows. An adapter supplies the one collective, a sum."""

    backend: Backend
    count: int = 1
    #: False where a compiler may yet leave all rows on every device. Then anything can run on them.
    is_certain: bool = True

    def n_rows(self, X: Array) -> int:
        """In all shards, of an array as the caller gave it."""
        return X.shape[-2]

    def fewest_rows(self, n_rows: int) -> int:
        """In any one shard."""
        return n_rows // self.count

    def hold(self, array: Array) -> Array:
        """From an array with a row for each row of X, however it is placed."""
        return array

    def release(self, held: Array, n_rows: int) -> Array:
        """A result for each row, for the caller."""
        return held

    def refuse_derivatives(self, inputs: Any) -> None:
        """Raise if the inputs require them and the collective has none."""

    def map[T](self, function: Callable[..., T], *rows: Any) -> T:
        """`function` of each shard's rows gives rows, which stay where they are."""
        return function(*rows)

    def reduce[T](self, function: Callable[..., T], *rows: Any, merge: Merge = operator.add) -> T:
        """Merge `function` of each shard's rows, for every device to have. It must give floats."""
        if self.count == 1:
            return function(*rows)
        if merge is operator.add:
            return self._summed(lambda _, *own: function(*own), *rows)
        return functools.reduce(functools.partial(map_arrays, merge), self.gather(function, *rows))

    def gather[T](self, function: Callable[..., T], *rows: Any) -> list[T]:
        """The same, without merging. Each shard adds its result to the zeros of the others."""
        if self.count == 1:
            return [function(*rows)]
        backend, xp = self.backend, self.backend.xp

        def in_own_slot(position: Any, *own: Any) -> T:
            def place(array: Array) -> Array:
                slots = xp.reshape(backend.arange(self.count), (-1,) + (1,) * array.ndim)
                return xp.where(slots == position, array, 0.0)

            return map_arrays(place, function(*own))

        stacks = self._summed(in_own_slot, *rows)
        return [map_arrays(operator.itemgetter(at), stacks) for at in range(self.count)]

    def to_host(self, held: Array, n_rows: int) -> Any:
        """All rows of a column or two, to word an error with."""
        return self.backend.to_host(held)

    def _summed[T](self, function: Callable[..., T], *rows: Any) -> T:
        """The sum over the shards of `function(position, *rows)`."""
        raise NotImplementedError


def refuse_layout(layout: object) -> ValueError:
    return ValueError(
        f"X is sharded as {layout}, but only the rows of one table may be split among devices. "
        "Shard its first axis alone, or put it on one device."
    )
