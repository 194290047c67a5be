"""Refusing, before anything is allocated, a fit that the device cannot hold."""

from __future__ import annotations

import math

from xpfit._backend import batch_shape
from xpfit._rows.table import Table

#: Matrices of its largest size that a solver holds at once.
_COPIES = 4


def check_memory(table: Table, square: bool) -> None:
    width, rows = table.width, table.rows
    if width < 512:
        return
    if square:
        elements = width * width
    elif table.terms:  # a wide solver builds all features at once
        elements = width * (rows if width > rows else 256)
    else:
        return
    need = _COPIES * 8 * elements * math.prod(batch_shape(table.X, table.weights))
    if need > (limit := table.backend.memory()):
        raise ValueError(
            f"This fit has {width:,} features and would need {_size(need)} of memory, but the device "
            f"has {_size(limit)}. Use fewer columns or a lower degree"
            + ', or solver="minibatch", which builds no d × d matrix' * square
            + "."
        )


def _size(count: int) -> str:
    for unit, power in (("GB", 9), ("TB", 12), ("PB", 15)):
        if count < 10 ** (power + 3):
            return f"{count / 10**power:,.1f} {unit}"
    return f"about 1e{math.log10(count):.0f} bytes"
