"""A learning rate as arrays of the rates of single steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._types import Array

Rate = float | Callable[[int], float] | Any


def rates(
    backend: Backend, rate: Rate | None, epochs: int, steps: int, at_once: int
) -> Iterator[Array]:
    """For `at_once` epochs of `steps` steps at a time. A constant rate comes once per epoch."""
    constant: dict[int, Array] = {}
    for epoch in range(0, epochs, at_once):
        count = min(at_once, epochs - epoch)
        if rate is None:
            yield None
        elif callable(rate):
            yield _schedule(backend, rate, range(epoch * steps, (epoch + count) * steps))
        else:
            if count not in constant:
                factor = float(rate) if backend_of(rate) is HOST else backend.widen(rate)
                constant[count] = _repeated(backend, factor, count)
            yield constant[count]


@kernel
def _repeated(backend: Backend, rate: Any, count: int) -> Array:
    return backend.full((count,), 1, backend.wide) * rate


def _schedule(backend: Backend, function: Callable[[int], Any], steps: range) -> Array:
    first = function(steps[0])
    if backend.traced and backend_of(first) is not HOST:
        return backend.widen(backend.xp.stack([function(step) for step in steps]))
    values = np.array([float(function(step)) for step in steps])
    if not backend.traced and not (values.min() >= 0 and values.max() < math.inf):
        at = int(np.argmin((values >= 0) & (values < math.inf)))
        raise ValueError(
            f"learning_rate({steps[at]}) is {values[at]}. It must be finite and not negative."
        )
    return backend.place(values, backend.wide)
