"""Weights that halve with age: row i has 2^((i − t) / halflife) in the window that ends at row t.

A fit sees only their ratios. So within a span each row has one weight for all its windows, and running
sums serve as they do without decay. Between spans, the sums are scaled by an exact power of two.
"""

from __future__ import annotations

import math

import numpy as np

from xpfit._data.dataset import Dataset
from xpfit._inputs.options import check_number
from xpfit._types import HostArray

#: A span's weights may cover this share of the type's exponents. The rest is for the data's squares.
_SHARE_OF_RANGE = 1 / 4
#: In rows. Under it, a single step would use up that range in float32.
_SHORTEST_HALFLIFE = 0.1


class Decay:
    def __init__(self, data: Dataset, halflife: float, window: int | None) -> None:
        self._halflife = check_number("halflife", halflife, zero=False)
        if self._halflife < _SHORTEST_HALFLIFE:
            raise ValueError(
                f"halflife must be at least {_SHORTEST_HALFLIFE} rows, but is {halflife}."
            )
        backend, n_rows = data.backend, data.dims.n_rows
        halvings = round(_SHARE_OF_RANGE * math.log2(backend.xp.finfo(backend.accum_dtype).max))
        #: The most rows that a span may have.
        self.reach = int(min(halvings * self._halflife, n_rows))
        if window is not None and window > self.reach:
            raise ValueError(
                f"The window is over {halvings} half-lives long, and its oldest rows would weigh "
                "nothing. Leave window out."
            )
        # Time moves only at rows that are present, and by a bounded step. So after a long gap the
        # earlier rows have faded beyond all rounding, but not to zero.
        present = np.flatnonzero(data.present_rows())
        steps = np.zeros(n_rows, np.int64)
        steps[present[1:]] = np.minimum(np.diff(present), self.reach)
        self._time = np.cumsum(steps)

    @property
    def effective_rows(self) -> float:
        """(Σw)² / Σw² of an endless window."""
        return 1 / math.tanh(math.log(2) / 2 / self._halflife)

    def weights(self, rows: HostArray) -> HostArray:
        """Of a span's rows, as a column. Those outside the table do not matter."""
        time = self._time.take(rows, mode="clip")
        middle = time[len(rows) // 2]
        return np.exp2((time - middle + middle % self._halflife) / self._halflife)[:, None]

    def rescaling(self, rows: HostArray, later: HostArray) -> float:
        """What brings weights from the scale of one span's rows to that of a `later` one's."""
        first, second = [self._time.take(one[len(one) // 2], mode="clip") for one in (rows, later)]
        return float(2.0 ** (first // self._halflife - second // self._halflife))
