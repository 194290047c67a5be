"""A few rows that stand for all, by priority sampling.

A row's priority is its squared length over a uniform number, and the highest are kept. If τ is the
least of those, a kept row stands for max(1, τ / its squared length) rows. So an outlier, a heavy
weight or the only row of a rare category is kept, and counts once. An even sample would miss it, or
make far too much of it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from xpfit._backend import map_arrays
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Source
from xpfit._matrix import RowRange
from xpfit._solvers.descent.order import uniform
from xpfit._types import Array, Index

#: Rows are ranked a stretch at a time. Each has about eight numbers meanwhile.
_BYTES_PER_ROW = 64


class RowSample(NamedTuple):
    #: (..., m, d), scaled so that rowsᵀ·rows estimates the Gram matrix.
    rows: Array
    #: How many rows each stands for.
    copies: Array


class _Candidates(NamedTuple):
    """Columns."""

    priority: Array
    length: Array
    position: Array


def sample_rows(features: Source, scaling: Array, count: int) -> RowSample:
    """At most `count`. Lengths are in the diagonal metric `scaling`. A batch shares its choice."""
    backend, xp, n_rows = features.backend, features.backend.xp, features.dims.n_rows
    features = features.densely()
    positions, copies = backend.arange(min(count, n_rows)), backend.full((1, 1), 1)
    if n_rows > count:
        kept = _highest_priorities(features, scaling, count)
        positions = kept.position[:, 0]
        copies = backend.at_least(backend.safe_divide(xp.min(kept.priority), kept.length), 1.0)
    x, weights = _rows_at(features, positions)
    roots = xp.sqrt(copies * weights / features.n_samples)
    return RowSample(x * backend.cast(roots, x.dtype), copies)


def _highest_priorities(features: Source, scaling: Array, count: int) -> _Candidates:
    """In the order of the rows."""
    backend, xp = features.backend, features.backend.xp
    scaling = backend.cast(scaling, features.meta.precision.working)

    def squared_lengths(block: Block) -> Array:
        lengths = block.weighted((block.x * block.x) @ scaling)
        return xp.max(xp.reshape(lengths, (-1, *lengths.shape[-2:])), axis=0)

    def admit(
        part: Dataset, before: int, kept: _Candidates, start: Index, length: int
    ) -> _Candidates:
        lengths = backend.upcast(
            part.subset(RowRange(start, length)).map(squared_lengths, copies=2)
        )
        positions = backend.arange(length, kept.position.dtype)[:, None] + (before + start)
        new = _Candidates(lengths / uniform(backend, positions), lengths, positions)
        both = map_arrays(lambda *columns: xp.concat(columns), kept, new)
        best = xp.sort(backend.top_k(both.priority, count), axis=0)
        return map_arrays(lambda column: backend.gather(column, best, -2), both)

    blank, before = backend.full((count, 1), -1), 0
    stretch = backend.sizes.block_bytes // _BYTES_PER_ROW
    kept = _Candidates(blank, blank, backend.full((count, 1), 0, backend.index_dtype))
    for part in features.parts():
        step = functools.partial(admit, part, before)
        kept = backend.flow.fold_blocks(step, kept, part.dims.n_rows, stretch)
        before += part.dims.n_rows
    return kept


def _rows_at(features: Source, positions: Array) -> tuple[Array, Array]:
    """And their weights."""
    backend = features.backend

    def of(block: Block) -> tuple[Array, Array]:
        return block.x, backend.upcast(block.weighted(backend.xp.ones_like(block.x[..., :1])))

    if isinstance(features, Dataset):
        return of(features.block(positions))
    wanted, blocks = backend.to_host(positions), []
    for part in features.parts():
        if len(own := wanted[(wanted >= 0) & (wanted < part.dims.n_rows)]):
            blocks.append(of(part.block(backend.from_host(own))))
        wanted = wanted - part.dims.n_rows
    return map_arrays(lambda *arrays: backend.xp.concat(arrays, axis=-2), *blocks)
