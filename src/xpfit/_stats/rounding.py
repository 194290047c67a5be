"""Where sums over rows round by more than usual, since their roundings do not average out."""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._data.source import Block, Source
from xpfit._linalg.compensated import split_at_integers
from xpfit._matrix.sparse import Sparse
from xpfit._types import Array

#: A product adds up 512 terms in a row. If all round alike, they lose about this many eps.
_ALIKE_ROUNDINGS = 64
#: Enough rows to see a value that fills a tenth of a column.
_PILOT_ROWS = 128
#: A sparse column's squares are at most twice its variance, and its mean rounds as much as they do.
_SHIFTED_AFTERWARDS = 4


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


def from_long_sums(block: Block) -> Array:
    """In eps. A sparse product adds up all of a column in one run, so its rounding is measured."""
    assert isinstance(block.X, Sparse)
    backend, xp, entries = block.backend, block.backend.xp, block.X.entries
    if block.weights is None and entries.is_binary:  # indicators add up exactly
        return backend.full((1, 1), 1)
    terms = entries.values * entries.values
    if block.weights is not None:
        terms = terms * xp.take(block.weights[:, 0], entries.rows)
    ones = backend.full((entries.shape[0], 1), 1)
    sums = entries.with_values(terms).rmatmul(ones)
    grid = backend.power_of_two(sums) * (4 * backend.accum_eps)  # whose multiples add up exactly
    head, tail = [
        entries.with_values(part).rmatmul(ones)
        for part in split_at_integers(backend, terms / entries.by_column(grid.mT))
    ]
    measured = backend.max(backend.safe_divide(xp.abs((sums / grid - head) - tail), head))
    return _SHIFTED_AFTERWARDS * (1 + measured / backend.accum_eps)
