"""The sizes that suit a device."""

from __future__ import annotations

import os
from dataclasses import dataclass

#: Assumed where the system does not say: 16 GB.
_TYPICAL_MEMORY = 2**34
#: A pass holds a few blocks at once, beside the caller's data and model. Longer ones save no time.
_GPU_BLOCKS_IN_MEMORY, _LARGEST_GPU_BLOCK = 64, 2**29
#: Up to this many columns a product is bound by memory, and beyond it by arithmetic.
NARROW = 128
#: A partial sum of a product has this many rows. It fits the cache, and rounds little.
PARTIAL_SUM_ROWS = 512


@dataclass
class Sizes:
    #: Of a block of rows. On a CPU it should stay in the cache between two products.
    block_bytes: int = 2**22
    #: Fewest rows in a block whose Gram matrix is taken, so that the product runs at full speed.
    gram_rows: int = 4096
    #: Rows that stochastic descent couples in one triangular solve. More save calls but add work.
    run_rows: int = 96
    #: Whether a slice shares memory.
    has_views: bool = True
    #: Whether each new shape is compiled.
    compiles: bool = False

    def padded(self, size: int) -> int:
        """At least `size`. Where shapes are compiled, a power of two, so that there are few."""
        return max(NARROW, 1 << (size - 1).bit_length()) if self.compiles else size


def is_cpu(platform: str) -> bool:
    """Every choice between a CPU's ways and a GPU's starts here, so that tests can make it."""
    return platform == "cpu"


def gpu_sizes(memory: int) -> Sizes:
    """A call costs far more than arithmetic there, so all is large. They are not measured."""
    block_bytes = min(_LARGEST_GPU_BLOCK, memory // _GPU_BLOCKS_IN_MEMORY)
    return Sizes(block_bytes, gram_rows=8192, run_rows=2048)


def host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return _TYPICAL_MEMORY
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
