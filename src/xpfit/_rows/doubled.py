"""Residuals with more precision than the results have.

Float32 data is widened to float64. Where nothing is wider, the precision is doubled: each factor
of a product is split into a short head on a common grid, and a tail. Heads multiply and add
without rounding, in an ordinary matrix product. Only the small terms with a tail round.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._rows.moments import Covariances
from xpfit._rows.residuals import Misfit, Plane, copies_for, fitted, misfit, products
from xpfit._rows.table import Block, Pair, Table
from xpfit._types import Array


def precise_eps(table: Table) -> float:
    """The relative rounding of the terms of the sums in this module."""
    eps = table.backend.accum_eps
    return eps * _spacing(table.backend, table.rows) if _needs_doubling(table) else eps


def precise_misfit(table: Table, moments: Covariances, plane: Plane) -> Misfit:
    """`misfit`, to `precise_eps`."""
    backend, table = table.backend, table.widened()
    if not _needs_doubling(table):
        return misfit(table, plane)
    rows = _SplitRows.of(table, moments)
    coef = rows.split_coef(plane.coef)
    square = backend.xp.abs(moments.var_y - backend.sum(plane.coef * moments.xy))
    grid = _grid(table, square + backend.accum_eps * moments.var_y)

    def sums(block: Block) -> tuple[Array, ...]:
        x = rows.split_features(block)
        high, low = rows.residuals(block, x, coef, plane.level)
        short = backend.xp.round(block.weighted(high) / grid) * grid
        long = (block.weighted(high) - short) + block.weighted(low)
        return backend.products.column_dots(short + long, high), *_products(
            backend, x, _Split(short, long)
        )

    totals = rows.table.reduce(sums, copies=2 * copies_for(table, plane))
    return Misfit(*[total / table.present for total in (totals[0], *rows.joined(totals[1:]))])


def precise_residuals(table: Table, moments: Covariances, plane: Plane) -> Array:
    """The fitted values less the targets, (..., n, k)."""
    table = table.widened()
    if not _needs_doubling(table):
        return table.map(lambda block: fitted(table, block, plane) - block.y)
    rows = _SplitRows.of(table, moments)
    coef = rows.split_coef(plane.coef)
    return rows.table.map(
        lambda block: sum(rows.residuals(block, rows.split_features(block), coef, plane.level))
    )


def precise_products(table: Table, moments: Covariances, values: Array) -> Array:
    """`products`, to `precise_eps`."""
    backend, table = table.backend, table.widened()
    if not _needs_doubling(table):
        return products(table, moments, values)
    rows = _SplitRows.of(table, moments)
    head, tail = _split_column(backend, values, max(table.rows, table.width))

    def sums(start: Array, count: int) -> tuple[Array, ...]:
        x = rows.split_features(rows.table.block(start, count))
        parts = _Split(
            backend.slice_rows(head, start, count), backend.slice_rows(tail, start, count)
        )
        return _products(backend, x, parts)

    totals = backend.flow.reduce_blocks(sums, table.rows, rows.table.block_size(copies=2))
    uncentred, total = rows.joined(totals)
    return uncentred - moments.mean_x.mT * total


def doubled_intercept(table: Table, plane: Plane, change: Plane) -> Array:
    """The intercept of `plane` plus a small `change`, even if it is what is left of large terms."""
    backend, centre = table.backend, table.widened().centre
    if centre is None:
        return plane.level + change.level
    grid = backend.power_of_two(backend.xp.abs(centre.x)) * _spacing(backend, table.width)
    head, tail = _split(backend, centre.x / grid)
    heads, tails = _split_column(backend, plane.coef * grid.mT, table.width)
    rest = change.level - centre.x @ change.coef - head @ tails - tail @ (heads + tails)
    high, low = compensated_sum([centre.y, -(head @ heads), plane.level, rest])
    return high + low


def compensated_sum(terms: list[Array]) -> tuple[Array, Array]:
    """A sum, and what rounding took from it (Knuth's two-sum)."""
    total, lost = terms[0], 0.0
    for term in terms[1:]:
        new = total + term
        part = new - total
        total, lost = new, lost + ((total - (new - part)) + (term - part))
    return total, lost


def _needs_doubling(table: Table) -> bool:
    """The rows of a stand-in were rounded when they were made, so it has no digits to recover."""
    return table.precision == table.backend.accum_dtype and not table.is_stand_in


class _Split(NamedTuple):
    head: Array
    tail: Array


class _SplitRows(NamedTuple):
    """A table whose features are read in steps of `grid`, and centred only once they are split."""

    table: Table
    grid: Array
    centre: _Split | None
    #: What is still to be subtracted from the targets.
    centre_y: Array

    @staticmethod
    def of(table: Table, moments: Covariances) -> _SplitRows:
        backend, centre = table.backend, table.centre
        grid = _grid(table, backend.xp.maximum(moments.var_x, moments.noise).mT)
        if centre is None:
            return _SplitRows(table, grid, None, 0.0)
        split = _split(backend, centre.x / grid)
        if table.has_integer_targets:  # whose centre is whole too, so that nothing rounds
            return _SplitRows(table._replace(centre=Pair(None, centre.y)), grid, split, 0.0)
        return _SplitRows(table._replace(centre=None), grid, split, centre.y)

    def split_features(self, block: Block) -> _Split:
        backend = self.table.backend
        x = _split(backend, backend.times_row(block.x, 1 / self.grid))
        return x if self.centre is None else _Split(*map(backend.minus_row, x, self.centre))

    def split_coef(self, coef: Array) -> _Split:
        return _split_column(self.table.backend, coef * self.grid.mT, self.table.width)

    def residuals(self, block: Block, x: _Split, coef: _Split, level: Array) -> tuple[Array, Array]:
        matmul = self.table.backend.products.matmul
        rest = matmul(x.head, coef.tail) + matmul(x.tail, coef.head + coef.tail)
        return compensated_sum([matmul(x.head, coef.head), -block.y, level, self.centre_y, rest])

    def joined(self, totals: tuple[Array, ...]) -> tuple[Array, Array]:
        """From the sums of `_products`, the products with the features and with ones."""
        head, tail, total, total_tail = totals
        return (head + tail) * self.grid.mT, total + total_tail


def _products(backend: Backend, x: _Split, values: _Split) -> tuple[Array, ...]:
    return (
        backend.products.crossprod(x.head, values.head),
        backend.products.crossprod(x.head, values.tail)
        + backend.products.crossprod(x.tail, values.head + values.tail),
        backend.products.column_sums(values.head),
        backend.products.column_sums(values.tail),
    )


def _grid(table: Table, variance: Array) -> Array:
    """The spacing of the heads of columns with this variance."""
    backend = table.backend
    spacing = _spacing(backend, max(table.rows, table.width))
    return backend.power_of_two(backend.xp.sqrt(variance)) * spacing


def _spacing(backend: Backend, terms: int) -> float:
    """Relative to a typical value, so that a sum of `terms` products of heads is exact."""
    bits = round(-math.log2(backend.accum_eps))
    # Longer sums have terms of both signs, and rarely grow to their bound. The length is compared,
    # not computed with, so that `torch.compile` needs few programs for all row counts.
    growth = next((size for size in range(2, bits // 2, 4) if terms <= 2**size), bits // 2)
    return float(2.0 ** -((bits - growth) // 2))


def _split(backend: Backend, values: Array) -> _Split:
    head = backend.xp.round(values)
    return _Split(head, values - head)


def _split_column(backend: Backend, values: Array, terms: int) -> _Split:
    largest = backend.xp.max(backend.xp.abs(values), axis=-2, keepdims=True)
    grid = backend.power_of_two(largest) * (2 * _spacing(backend, terms))
    head, tail = _split(backend, values / grid)
    return _Split(head * grid, tail * grid)
