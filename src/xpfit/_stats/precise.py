"""Residuals and their products with about twice the digits of the results.

Float32 data needs only float64 for that. Where nothing is wider, the features, the coefficients and
the residuals are split as `_linalg.compensated` describes, and all three passes here do so.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._data.coordinates import Coordinates, Params
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Source
from xpfit._linalg.compensated import (
    Split,
    compensated_sum,
    head_spacing,
    split_at_integers,
    split_columns,
)
from xpfit._matrix import Dense, DesignMatrix, RowRange
from xpfit._stats.accuracy import residual_variance
from xpfit._stats.residuals import ResidualStats, copies_for
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, Index, Operand


def needs_splitting(data: Source) -> bool:
    return bool(data.meta.precision.result == data.backend.accum_dtype)


def precise_eps(data: Source) -> float:
    """The relative rounding of the terms of a precise sum."""
    backend = data.backend
    spacing = head_spacing(backend, data.dims.n_rows) if needs_splitting(data) else 1.0
    return backend.accum_eps * spacing


def residual_stats(data: Source, stats: Statistics, params: Params) -> ResidualStats:
    backend, splitter = data.backend, _Splitter.of(data, stats)
    coef = splitter.split_coef(params.coef)
    variance = residual_variance(backend, stats, params.coef) + backend.accum_eps * stats.var_y
    grid = _grid(data, variance)

    def sums(block: Block) -> tuple[Array, ...]:
        x = splitter.split_features(block)
        high, low = splitter.residuals(block, x, coef, params.centred_intercept)
        head = backend.xp.round(block.weighted(high) / grid) * grid
        tail = (block.weighted(high) - head) + block.weighted(low)
        square = backend.products.column_dots(head + tail, high)
        return square, *splitter.partial_products(x, Split(head, tail))

    rows = data.in_coordinates(splitter.coordinates)
    square, *totals = rows.reduce(sums, copies=_copies(data) * copies_for(data, params))
    return ResidualStats(*[total / data.n_samples for total in (square, *splitter.joined(*totals))])


def residuals(data: Dataset, stats: Statistics, params: Params) -> Array:
    """The predictions less the targets, (..., n, k)."""
    splitter = _Splitter.of(data, stats)
    coef = splitter.split_coef(params.coef)

    def of_block(block: Block) -> Array:
        x = splitter.split_features(block)
        high, low = splitter.residuals(block, x, coef, params.centred_intercept)
        return high + low

    return data.in_coordinates(splitter.coordinates).map(of_block)


def rmatvec(data: Dataset, stats: Statistics, values: Array) -> Array:
    """The centred features, transposed, times `values`, (..., n, k)."""
    backend, splitter = data.backend, _Splitter.of(data, stats)
    rows = data.without_targets().in_coordinates(splitter.coordinates)
    head, tail = split_columns(backend, values, max(data.dims.n_rows, data.dims.n_features))

    def sums(start: Index, count: int) -> tuple[Array, ...]:
        x = splitter.split_features(rows.block(RowRange(start, count)))
        part = Split(*[backend.slice_rows(one, start, count) for one in (head, tail)])
        return splitter.partial_products(x, part)

    totals = backend.flow.reduce_blocks(
        sums, data.dims.n_rows, rows.block_rows(copies=_copies(data))
    )
    product, total = splitter.joined(*totals)
    return product - stats.mean_x.mT * total


def intercept(backend: Backend, coordinates: Coordinates, params: Params, change: Params) -> Array:
    """Of `params` plus a small `change`, even if it is what is left of large terms."""
    shift, n_features = coordinates.x_shift, params.coef.shape[-2]
    if shift is None:
        return params.centred_intercept + change.centred_intercept
    grid = backend.power_of_two(backend.xp.abs(shift)) * head_spacing(backend, n_features)
    x = split_at_integers(backend, shift / grid)
    coef = split_columns(backend, params.coef * grid.mT, n_features)
    small = _tail_product(backend, _Features(*map(Dense, x)), coef)
    rest = change.centred_intercept - shift @ change.coef - small
    exact = -(x.head @ coef.head)
    high, low = compensated_sum(exact, coordinates.y_origin, params.centred_intercept, rest)
    return high + low


class _Features(NamedTuple):
    head: DesignMatrix
    tail: DesignMatrix


class _Splitter(NamedTuple):
    """Reads features in steps of `grid`, and shifts them only once they are split."""

    backend: Backend
    #: What the blocks are read in, and the shifts that this leaves to be done.
    coordinates: Coordinates
    x_shift: Split | None
    y_shift: Operand
    grid: Array

    @staticmethod
    def of(data: Source, stats: Statistics) -> _Splitter:
        backend, (x_scale, y_scale, x_shift, y_shift, _) = data.backend, stats.coordinates
        grid = _grid(data, backend.xp.maximum(stats.var_x, stats.noise).mT)
        split = None if x_shift is None else split_at_integers(backend, x_shift / grid)
        if data.meta.has_integer_targets:  # which are shifted without rounding as they are read
            return _Splitter(
                backend, Coordinates(x_scale, y_scale, None, y_shift), split, 0.0, grid
            )
        y_origin = stats.coordinates.y_origin
        return _Splitter(backend, Coordinates(x_scale, y_scale), split, y_origin, grid)

    def split_features(self, block: Block) -> _Features:
        parts = block.X.split(self.backend, self.grid)
        if self.x_shift is None:
            return _Features(*parts)
        pairs = zip(parts, self.x_shift, strict=True)
        return _Features(*[part.centred(self.backend, None, shift) for part, shift in pairs])

    def split_coef(self, coef: Array) -> Split:
        return split_columns(self.backend, coef * self.grid.mT, coef.shape[-2])

    def residuals(self, block: Block, x: _Features, coef: Split, centred_intercept: Array) -> Split:
        exact = x.head.matvec(self.backend, coef.head)
        rest = _tail_product(self.backend, x, coef)
        return compensated_sum(exact, -block.y, centred_intercept, self.y_shift, rest)

    def partial_products(self, x: _Features, values: Split) -> tuple[Array, ...]:
        """Exact and small parts, to be added up apart over the blocks and then `joined`."""
        backend, (head, tail) = self.backend, values
        small = x.head.rmatvec(backend, tail) + x.tail.rmatvec(backend, head + tail)
        return x.head.rmatvec(backend, head), small, *map(backend.products.column_sums, values)

    def joined(self, *totals: Array) -> tuple[Array, Array]:
        """The products with the features, and with ones."""
        product, small_product, total, small_total = totals
        return (product + small_product) * self.grid.mT, total + small_total


def _copies(data: Source) -> int:
    """A block is split in two. A whole sparse matrix is too, which costs less than to cut it up."""
    return 1 if data.meta.X.is_whole else 2


def _tail_product(backend: Backend, x: _Features, coef: Split) -> Array:
    return x.head.matvec(backend, coef.tail) + x.tail.matvec(backend, coef.head + coef.tail)


def _grid(data: Source, variance: Array) -> Array:
    """The spacing of the heads of columns with this variance."""
    backend = data.backend
    spacing = head_spacing(backend, max(data.dims.n_rows, data.dims.n_features))
    return backend.power_of_two(backend.xp.sqrt(variance)) * spacing
