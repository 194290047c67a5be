"""Refusing, before anything is allocated, a fit that the device cannot hold."""

from __future__ import annotations

import math

from xpfit._backend import Backend, batch_shape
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
    members = math.prod(batch_shape(table.X, table.weights))
    remedy = (
        "Use fewer columns or a lower degree"
        + ', or solver="minibatch", which builds no d × d matrix' * square
    )
    check_size(table.backend, elements * members, f"A fit of {width:,} features", remedy)


def check_size(backend: Backend, elements: int, request: str, remedy: str) -> None:
    if (need := _COPIES * 8 * elements) > (limit := backend.memory()):
        raise ValueError(
            f"{request} would need {_size(need)} of memory, but the device has {_size(limit)}. {remedy}."
        )


def _size(count: int) -> str:
    for unit, power in (("GB", 9), ("TB", 12), ("PB", 15)):
        if count < 10 ** (power + 3):
            return f"{count / 10**power:,.1f} {unit}"
    return f"about 1e{math.log10(count):.0f} bytes"
