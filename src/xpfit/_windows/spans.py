"""The rows of a rolling fit, a span of blocks at a time, and the sums of the windows in each.

The rows are cut into blocks as long as the window. Each window is then the end of one block and
the start of the next, so two running sums per block give all windows at a fixed cost per row.
A growing window is all earlier spans and the start of one block.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._inputs.limits import check_size
from xpfit._rows.table import Table
from xpfit._types import Array
from xpfit._windows import refinement
from xpfit._windows.prefixes import Part, ends_of_blocks, first_present, join, prefixes, rooted_part
from xpfit._windows.refinement import Double, Sums


class Span(NamedTuple):
    """Blocks of rows [x y] and of weights. Rows outside the table, like absent ones, are zeros."""

    backend: Backend
    #: The row at which its first window ends, and how many windows it has.
    start: int
    windows: int
    rows: Array
    weights: Array
    #: Of a growing window: all earlier rows, in the rooted form.
    before: Part | None


class Spans:
    """They are short enough that the moments of their windows stay in the cache."""

    def __init__(self, table: Table, window: int | None) -> None:
        self._table, self._window, backend = table, window, table.backend
        size = (table.width + 1) * (table.width + table.y.shape[-1])
        budget = min(table.rows, max(1, backend.sizes.block_bytes // (8 * size)))
        self.length = window or budget
        self._count = -(-budget // self.length) * self.length
        request = f"A window of {self.length:,} rows and {table.width:,} features"
        check_size(backend, 3 * self._count * size, request, "Shorten it")
        # The precise sums of a growing window are brought up to date only when they are needed.
        self._summed = 0
        self._sums: Double | None = None
        self._first: Array = None

    def __iter__(self) -> Iterator[Span]:
        table, before = self._table, None
        for start in range(0, table.rows, self._count):
            span = Span(table.backend, start, self._count, *self._read(start), before)
            yield span
            if self._window is None:
                before = _extended(table.backend, span.rows, span.weights, table.width, before)

    def parts(self, span: Span, rooted: bool) -> Part:
        """The moments of the window that ends at each row."""
        table, fixed = self._table, self._window is not None
        return _windows(span.backend, *span[3:], table.width, fixed, rooted)

    def precise_sums(self, span: Span) -> Sums:
        if self._window is not None:
            centre = first_present(span.backend, span.rows[1:, ...], span.weights[1:, ...])
            return self._window_sums(span.rows, span.weights, centre, None)
        while True:
            rows, weights = self._read(self._summed)
            if self._sums is None or not span.backend.any(self._sums.high != 0):
                self._first = first_present(span.backend, rows, weights)
            sums = self._window_sums(rows, weights, self._first, self._sums)
            self._sums = Double(*[part[-1, ...] for part in sums.products])
            self._summed += self._count
            if self._summed > span.start:
                return sums

    def _window_sums(
        self, rows: Array, weights: Array, centre: Array, before: Double | None
    ) -> Sums:
        table, fixed = self._table, self._window is not None
        centre = centre if table.intercept else 0 * centre
        return refinement.window_sums(
            table.backend, rows, weights, centre, table.width, fixed, before
        )

    def _read(self, start: int) -> tuple[Array, Array]:
        index = np.arange(start - (self._window or 0), start + self._count)
        return _blocks(self._table, self._table.backend.from_host(index), self.length)


@kernel
def _blocks(table: Table, index: Array, length: int) -> tuple[Array, Array]:
    backend, xp = table.backend, table.backend.xp
    inside = (index >= 0) & (index < table.rows)
    block = table.take(xp.where(inside, index, 0))
    weights = block.weighted(backend.upcast(inside[:, None]))
    rows = xp.where(weights > 0, xp.concat([block.x, block.y], axis=-1), 0.0)
    return xp.reshape(rows, (-1, length, rows.shape[-1])), xp.reshape(weights, (-1, length, 1))


@kernel
def _windows(
    backend: Backend,
    rows: Array,
    weights: Array,
    before: Part | None,
    width: int,
    fixed: bool,
    rooted: bool,
) -> Part:
    of_prefixes = functools.partial(prefixes, backend, width=width, rooted=rooted)
    if fixed:
        before = ends_of_blocks(backend, of_prefixes, rows[:-1, ...], weights[:-1, ...])
        rows, weights = rows[1:, ...], weights[1:, ...]
    elif before is not None and not rooted:
        before = before.squared(backend)
    parts = of_prefixes(rows, weights)
    lever = None
    if not rooted:  # a centre is one row, which may be an outlier
        lever = backend.xp.abs(parts.mean) + (
            0.0 if before is None else backend.xp.abs(before.mean)
        )
    parts = (parts if before is None else join(backend, before, parts))._replace(lever=lever)
    return map_arrays(lambda array: backend.xp.reshape(array, (-1, *array.shape[2:])), parts)


@kernel
def _extended(
    backend: Backend, rows: Array, weights: Array, width: int, before: Part | None
) -> Part:
    """`before` with one more block."""
    xp, rows, weights = backend.xp, rows[0, ...], weights[0, ...]
    weight = backend.sum(weights)
    centre = backend.safe_divide(weights, weight).mT @ rows
    mean = backend.safe_divide(weights, weight).mT @ (rows - centre)
    apart = xp.where(weights > 0, rows - centre - mean, 0.0)
    padded = xp.concat(
        [xp.sqrt(weights) * apart, backend.full((width, rows.shape[-1]), 0, rows.dtype)]
    )
    part = rooted_part(
        backend, (weight, centre, mean), padded, [], backend.max(xp.abs(apart[:, :width]))
    )
    return part if before is None else join(backend, before, part)
