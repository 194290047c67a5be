"""The order of the rows in an epoch: the same on every backend, and computed block by block.

The table is cut into equal stretches. Each round takes one row from every stretch, in an order
and from a starting row that are drawn anew for each epoch. Up to 1,024 rows that is a full
shuffle. Beyond, it needs no memory, and every round is a fair sample even of sorted data.
"""

from __future__ import annotations

from collections.abc import Callable

from xpfit._backend import Backend
from xpfit._types import Array

#: Enough that a batch is a fair sample, and few enough to sort in every epoch.
_STRETCHES = 1024
#: Its square fits in 32 bits, and cubing permutes its residues.
_PRIME = 46337


def seed_digits(seed: int) -> tuple[int, ...]:
    """In base `_PRIME`, of which five hold any 64-bit seed."""
    return tuple([seed // _PRIME**place % _PRIME for place in range(5)])


def _scrambled(keys: Array, salt: Array | int) -> Array:
    keys = (keys + salt + 17) % _PRIME
    return keys * keys % _PRIME * keys % _PRIME


def uniform(backend: Backend, positions: Array) -> Array:
    """A fixed number between zero and one for each position, with no pattern."""
    keys = _scrambled(_scrambled(positions % _PRIME, 0), positions // _PRIME)
    return (backend.upcast(_scrambled(keys, 0)) + 0.5) / _PRIME


def shuffled(backend: Backend, rows: int, seed: Array, epoch: Array) -> Callable[[Array], Array]:
    """A function from positions in the epoch to rows. `seed` is an array of `seed_digits`."""
    xp, count = backend.xp, min(rows, _STRETCHES)
    slot = keys = backend.arange(count)
    late, early = epoch // _PRIME, epoch % _PRIME
    # The small numbers only keep equal digits from cancelling. Changing one changes every order.
    for salt in (0, seed[0], early, seed[1] + late, seed[2] + seed[3] * 7 + seed[4] * 49 + 1):
        keys = _scrambled(keys, salt)
    stretch = backend.cast(xp.argsort(keys, stable=False), slot.dtype)
    if count == rows:
        return lambda position: xp.take(stretch, position)

    # The last round is short, so the stretches that come first have one row more.
    length = rows // count + backend.cast(slot < rows % count, slot.dtype)
    in_place = xp.take(length, xp.argsort(stretch, stable=False))
    start = xp.take(backend.cast(xp.cumulative_sum(in_place), slot.dtype) - in_place, stretch)
    offset = keys % length

    def row_at(position: Array) -> Array:
        lap = position // count
        place = position - lap * count
        size, step = xp.take(length, place), xp.take(offset, place) + lap
        return xp.take(start, place) + xp.where(step < size, step, step - size)

    return row_at
