"""The rows of a rolling fit, a span of blocks at a time, and the summaries of the windows in each.

The rows are cut into blocks as long as the window. Each window is then the end of one block and
the start of the next, so two running sums per block give all windows at a fixed cost per row.
A growing window is all earlier spans and the start of one block. If its rows decay, its sums begin anew
from time to time, without the spans that are forgotten.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel
from xpfit._backend.batches import count_per_block
from xpfit._data.dataset import Dataset
from xpfit._inputs.limits import check_size
from xpfit._linalg.compensated import Split
from xpfit._linalg.qr import QRFactor
from xpfit._stats.summary import Summary
from xpfit._types import Array, given
from xpfit._windows import prefixes
from xpfit._windows.decay import Decay
from xpfit._windows.precise_sums import Sums, window_sums
from xpfit._windows.prefixes import first_present, merged

#: A decaying window begins anew this many times within its memory, and so overshoots that but little.
_RENEWALS = 4


class Span(NamedTuple):
    """Blocks of rows [x y] and of weights. Rows outside the dataset, like absent ones, are zeros."""

    #: The row at which its first window ends, and how many windows it has.
    start: int
    n_windows: int
    rows: Array
    weights: Array
    #: Of a growing window: all earlier rows, with their QR factor.
    before: Summary | None


class Spans:
    """They are short enough that the summaries of their windows stay in the cache."""

    def __init__(self, data: Dataset, window: int | None, decay: Decay | None) -> None:
        n_rows, n_features, n_targets, *_ = data.dims
        size = (n_features + 1) * (n_features + n_targets)
        budget = min(n_rows, count_per_block(data.backend, size))
        if decay is not None:
            budget = min(budget, decay.reach)
            # A short memory is quickest as a moving window. A long one takes less room as a growing one.
            if window is not None or decay.memory < min(n_rows, _RENEWALS * budget):
                window = min(window or decay.memory, decay.memory)
        self._data, self._window, self._decay = data, window, decay
        #: The rows of a block, and so the terms of the longest running sum.
        self.length = window or budget
        self._count = -(-budget // self.length) * self.length
        request = f"A window of {self.length:,} rows and {n_features:,} features"
        n_values = 3 * self._count * size  # two parts and their sum
        check_size(data.backend, n_values, request, "Shorten it")
        # The precise sums of a growing window are brought up to date only when they are needed.
        self._first = self._summed = 0
        self._sums: Split | None = None
        self._shift: Array | None = None

    def map[T](self, compute: Callable[[Span], T]) -> list[T]:
        data, starts = self._data, range(0, self._data.dims.n_rows, self._count)
        if self._window is not None:  # then no span depends on another
            return data.backend.flow.map_each(
                lambda start: compute(Span(start, self._count, *self._read(start), None)),
                starts,
                data.repays_threads(gram=True),
            )
        results, before = [], None

        def extended(rows: Array, weights: Array, before: Summary | None) -> Summary:
            return _extended(data.backend, rows, weights, data.dims.n_features, before)

        for start in starts:
            if (first := self._first_remembered(start)) > self._first:
                self._first = self._summed = first
                self._sums, before = None, None
                for earlier in range(first, start, self._count):
                    before = extended(*self._read(earlier), before=before)
            span = Span(start, self._count, *self._read(start), before)
            results.append(compute(span))
            before = extended(span.rows, span.weights, before=before)
        return results

    def summaries(self, span: Span, by_qr: bool) -> tuple[Summary, Array]:
        """Of the window that ends at each row, and how far its running sums were from their means."""
        data, is_fixed = self._data, self._window is not None
        return _windows(data.backend, *span[2:], data.dims.n_features, is_fixed, by_qr)

    def precise_sums(self, span: Span, intercept: bool) -> Sums:
        backend, is_fixed = self._data.backend, self._window is not None

        def sums_of(rows: Array, weights: Array, shift: Array) -> Sums:
            shift = shift if intercept else 0 * shift
            n_features = self._data.dims.n_features
            return window_sums(backend, rows, weights, shift, n_features, is_fixed, self._sums)

        if is_fixed:
            shift = first_present(backend, span.rows[1:, ...], span.weights[1:, ...])
            return sums_of(span.rows, span.weights, shift)
        while True:
            rows, weights = self._read(self._summed)
            if self._sums is None or not backend.any(self._sums.head != 0):
                self._shift = first_present(backend, rows, weights)
            sums = sums_of(rows, weights, given(self._shift))
            self._sums = Split(*[part[-1, ...] for part in sums.products])
            self._summed += self._count
            if self._summed > span.start:
                return sums

    def _first_remembered(self, start: int) -> int:
        """The row at which the sums of a growing window begin, for the span at `start`."""
        if self._decay is None:
            return 0
        period = self._count * max(1, self._decay.memory // _RENEWALS // self._count)
        return max(0, (start // period * period - self._decay.memory) // self._count * self._count)

    def _read(self, start: int) -> tuple[Array, Array]:
        backend, decay = self._data.backend, self._decay
        rows, decayed = np.arange(start - (self._window or 0), start + self._count), None
        if decay is not None:
            middle = int(rows[len(rows) // 2]) if self._window else self._first + decay.memory // 2
            decayed = backend.from_host(decay.weights(rows, middle))
        return _blocks(self._data, backend.from_host(rows), decayed, self.length)


@kernel
def _blocks(data: Dataset, index: Array, decayed: Array | None, length: int) -> tuple[Array, Array]:
    xp = data.backend.xp
    inside = (index >= 0) & (index < data.dims.n_rows)
    block = data.block(xp.where(inside, index, 0))
    weights = block.weighted(data.backend.upcast(inside[:, None]))
    weights = weights if decayed is None else weights * decayed
    rows = xp.where(weights > 0, xp.concat([block.x, block.y], axis=-1), 0.0)
    return xp.reshape(rows, (-1, length, rows.shape[-1])), xp.reshape(weights, (-1, length, 1))


@kernel
def _windows(
    backend: Backend,
    rows: Array,
    weights: Array,
    before: Summary | None,
    n_features: int,
    is_fixed: bool,
    by_qr: bool,
) -> tuple[Summary, Array]:
    kind = prefixes.qr_prefixes if by_qr else prefixes.scatter_prefixes
    of_prefixes = functools.partial(kind, backend, n_features)
    if is_fixed:
        before = prefixes.suffixes(backend, of_prefixes, rows[:-1, ...], weights[:-1, ...])
        rows, weights = rows[1:, ...], weights[1:, ...]
    elif before is not None and not by_qr:
        before = before.as_scatter(backend)
    windows = of_prefixes(rows, weights)
    distance = backend.xp.abs(windows.mean)  # a shift is one row, which may be an outlier
    if before is not None:
        windows = merged(backend, before, windows)
        distance = distance + backend.xp.abs(before.mean)
    return prefixes.flattened(backend, (windows, distance))


@kernel
def _extended(
    backend: Backend, rows: Array, weights: Array, n_features: int, before: Summary | None
) -> Summary:
    """`before` with one more block."""
    xp, rows, weights = backend.xp, rows[0, ...], weights[0, ...]
    shares = backend.safe_divide(weights, backend.sum(weights))
    shift = shares.mT @ rows
    mean = shares.mT @ (rows - shift)
    centred = xp.where(weights > 0, rows - shift - mean, 0.0)
    scaled = xp.sqrt(shares) * centred
    peak = backend.max(xp.abs(centred[:, :n_features]))
    factor = QRFactor(scaled[:, :n_features], scaled[:, n_features:], 0 * mean[:, n_features:])
    block = Summary(backend.sum(weights), shift, mean, factor.reduced(backend), peak)
    return block if before is None else merged(backend, before, block)
