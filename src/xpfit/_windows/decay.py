"""Weights that halve with age: row i has 2^((i − t) / halflife) in the window that ends at row t.

A fit sees only their ratios. So each row has one weight for all nearby windows, and running sums serve
as they do without decay. A row is forgotten once its weight is below rounding. Otherwise a column that
has stopped varying would keep a trace of variance, and get a coefficient that is all rounding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._inputs.options import check_number
from xpfit._types import HostArray

#: A span's weights may cover this share of the type's exponents. The rest is for the data's squares.
_SHARE_OF_RANGE = 1 / 4


class Decay(NamedTuple):
    halflife: float
    #: In rows: the age at which one is forgotten, and the most that a span may have.
    memory: int
    reach: int

    @staticmethod
    def read(backend: Backend, halflife: float, n_parameters: int) -> Decay:
        halflife = check_number("halflife", halflife, zero=False, below=2.0**53)
        memory = int(-math.log2(backend.accum_eps) * halflife)
        if memory < n_parameters:
            raise ValueError(
                f"With a halflife of {halflife:g} rows, all but the last {memory} weigh less than "
                f"rounding, which is too few for {n_parameters} parameters."
            )
        exponents = math.log2(backend.xp.finfo(backend.accum_dtype).max)
        return Decay(halflife, memory, int(_SHARE_OF_RANGE * exponents * halflife))

    @property
    def effective_rows(self) -> float:
        """(Σw)² / Σw² of an endless window."""
        return 1 / math.tanh(math.log(2) / 2 / self.halflife)

    def weights(self, rows: HostArray, middle: int) -> HostArray:
        """As a column, on the scale on which the `middle` row weighs one."""
        return np.exp2((rows - middle) / self.halflife)[:, None]
