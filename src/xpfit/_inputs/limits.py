"""Refusing, before anything is allocated, a request that the device cannot hold."""

from __future__ import annotations

import math

from xpfit._backend import Backend

#: Arrays of its largest size that a solver holds at once.
COPIES = 4
#: Any device holds this many numbers, so smaller requests need not ask it.
_SURELY_FITS = 2**20


def check_size(
    backend: Backend, elements: int, request: str, remedy: str, copies: int = COPIES
) -> None:
    if elements > _SURELY_FITS and (need := copies * 8 * elements) > (limit := backend.memory()):
        raise ValueError(
            f"{request} would need {_size(need)} of memory, but the device has {_size(limit)}. {remedy}."
        )


def _size(count: int) -> str:
    for unit, power in (("GB", 9), ("TB", 12), ("PB", 15)):
        if count < 10 ** (power + 3):
            return f"{count / 10**power:,.1f} {unit}"
    return f"about 1e{math.log10(count):.0f} bytes"
