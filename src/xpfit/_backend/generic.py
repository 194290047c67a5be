"""A library on a device: what it can do, and the sizes that suit it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xpfit._backend.factorisations import Factorisations
from xpfit._types import Array, DType

_TYPICAL_MEMORY = 2**34


class Backend(Factorisations):
    """One library on one device. As it stands, it serves any library that follows the standard."""

    #: The size of a block of rows: it should stay in the cache.
    block_bytes = 2**22
    #: Fewest rows in a block, so that a wide product still runs at full speed.
    block_rows = 4096
    #: Rows that stochastic descent takes in one triangular solve, at up to 16 features.
    run_rows = 96
    #: Whether a slice shares memory.
    has_views = True

    def __init__(self, xp: Any, device: Any, name: str, wide: DType, on_cpu: bool = True) -> None:
        self.xp = xp
        self.device = device
        self.name = name
        self.wide = wide
        self.integer = xp.int64 if wide == xp.float64 else xp.int32
        self.on_cpu = on_cpu
        if not on_cpu:
            self.block_bytes, self.block_rows, self.run_rows = 2**29, 8192, 2048

    @property
    def backend(self) -> Backend:
        return self

    def memory(self) -> int:
        """Bytes that the device holds."""
        if not hasattr(os, "sysconf"):
            return _TYPICAL_MEMORY
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def run_length(self, width: int) -> int:
        """Wider rows cost more to couple, so their runs are shorter, unless calls cost more."""
        share = min(1, math.sqrt(16 / width)) if self.on_cpu else 1
        return max(1, int(self.run_rows * share) // 8 * 8)

    def check_placement(self, X: Array) -> None:
        """Raise if blocks of rows cannot be read from X where it is."""

    @contextmanager
    def widest(self) -> Iterator[Backend]:
        """A scope with this backend's twin that has float64, if one can be had, or else with itself."""
        yield self

    def working(self, dtype: DType) -> DType:
        """The type to multiply in for results that are accurate in `dtype`."""
        return dtype

    def bucket(self, size: int) -> int:
        """A size of at least `size`, among few enough that each can be compiled."""
        return size
