"""Any design matrix, scaled and centred as each block is read: X / scale − shift."""

from __future__ import annotations

from dataclasses import dataclass

from xpfit._backend import Backend
from xpfit._matrix.base import Dense, DesignMatrix, Rows
from xpfit._matrix.subsets import Wrapper
from xpfit._types import Array, DType

#: Without these bits, any integer fits the float of its own size.
_LOW_BITS = 2**12 - 1


@dataclass(frozen=True)
class Centred(Wrapper):
    """Both are rows, whose values the arithmetic's type holds exactly. Scales are powers of two."""

    scale: Array | None = None
    shift: Array | None = None

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        block = self.inner.row_block(backend, rows, dtype).astype(backend, dtype)
        return block.centred(backend, self.scale, self.shift)


@dataclass(frozen=True)
class CentredIntegers(Centred):
    """Long integers, such as times, are centred before a float can lose their last bits."""

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        values = self.inner.row_block(backend, rows, dtype).to_dense(backend)
        low = values & _LOW_BITS
        high = Dense(backend.cast(values - low, dtype)).centred(backend, self.scale, self.shift)
        rest = Dense(backend.cast(low, dtype)).centred(backend, self.scale, None)
        return Dense(high.to_dense(backend) + rest.to_dense(backend))
