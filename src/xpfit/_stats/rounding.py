"""Where sums over rows round by more than usual, since their roundings do not average out."""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._data.source import Source
from xpfit._types import Array

#: A product adds up 512 terms in a row. If all round alike, they lose about this many eps.
_ALIKE_ROUNDINGS = 64
#: Enough rows to see a value that fills a tenth of a column.
_PILOT_ROWS = 128


def from_dominance(backend: Backend, peaks: Array, mean_square: Array) -> Array:
    """In eps: one row may dwarf the many that are added after it."""
    return _ALIKE_ROUNDINGS * backend.max(backend.safe_divide(peaks, mean_square), -1)


def from_repeats(rows: Source) -> Array:
    """In eps: a column of few values, such as an indicator, gives equal terms. Zeros add nothing."""
    backend, block = rows.backend, rows.without_targets().subsample(_PILOT_ROWS).block()
    x = block.x
    is_term = block.weighted(x)[..., 1:, :] != 0
    is_repeat = is_term & (x[..., 1:, :] == x[..., :-1, :])
    repeats, terms = [backend.sum(backend.cast(mask, x.dtype)) for mask in (is_repeat, is_term)]
    shares = backend.upcast(repeats / (terms + 1))
    return _ALIKE_ROUNDINGS * backend.xp.sqrt(backend.sum(shares * shares, -1))
