"""A learning rate as arrays of the rates of single steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._inputs.arrays import is_live, read_array
from xpfit._types import Array, Operand

Rate = float | Callable[[int], float] | Any


def rates(
    backend: Backend, rate: Rate | None, epochs: int, steps: int, at_once: int
) -> Iterator[Array | None]:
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
                value: Any = rate
                factor = float(value) if backend_of(value) is HOST else backend.upcast(value)
                constant[count] = _repeated(backend, factor, count)
            yield constant[count]


@kernel
def _repeated(backend: Backend, rate: Operand, count: int) -> Array:
    return backend.full((count,), 1) * rate


def _schedule(backend: Backend, function: Callable[[int], Any], steps: range) -> Array:
    given = [function(step) for step in steps]
    if any(is_live(rate) for rate in given if not isinstance(rate, float)):
        each = [backend.upcast(read_array(backend, rate, "learning_rate")) for rate in given]
        live = backend.xp.reshape(backend.xp.stack(each), (-1,))
        if not backend.traced:
            _check(backend.to_host(live), steps)
        return live
    values = np.array([float(rate) for rate in given])
    if not backend.traced:
        _check(values, steps)
    return backend.from_host(values, backend.accum_dtype)


def _check(values: Any, steps: range) -> None:
    if not (values.min() >= 0 and values.max() < math.inf):
        at = int(np.argmin((values >= 0) & (values < math.inf)))
        raise ValueError(
            f"learning_rate({steps[at]}) is {values[at]}. It must be finite and not negative."
        )
