"""Fewer waits for a GPU. The host waits whenever it reads a value, however small."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from xpfit._backend.trees import is_array, leaves, map_arrays
from xpfit._types import Array

if TYPE_CHECKING:
    from xpfit._backend.base import Backend


def packed(backend: Backend, tree: Any) -> Array:
    """All its arrays as one vector of the widest float, which holds flags and positions exactly."""
    arrays = filter(is_array, leaves(tree))
    return backend.xp.concat([backend.xp.reshape(backend.upcast(one), (-1,)) for one in arrays])


def unpacked[T](backend: Backend, vector: Array, like: T) -> T:
    """The way back, on the device of the vector."""
    done = 0

    def take(array: Array) -> Array:
        nonlocal done
        start, done = done, done + math.prod(array.shape)
        return backend.cast(backend.xp.reshape(vector[start:done], array.shape), array.dtype)

    return map_arrays(take, like)


class Prefetched:
    """Small arrays that were brought to the host together, to be read one by one."""

    def __init__(self, backend: Backend, arrays: tuple[Array, ...]) -> None:
        vector, self._copies = backend.to_host(packed(backend, arrays)), []
        for array in arrays:
            size = math.prod(array.shape)
            self._copies.append((array, vector[:size].reshape(tuple(array.shape))))
            vector = vector[size:]

    def get(self, array: Array) -> Any:
        """As NumPy floats, or None if it is not among them."""
        return next((copy for original, copy in self._copies if original is array), None)
