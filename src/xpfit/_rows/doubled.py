"""Residuals with more precision than any float type of the device has.

Each factor of a product is split into a short head on a common grid, and a tail. Heads multiply
and add without rounding, in an ordinary matrix product. Only the small terms with a tail round.
"""

from __future__ import annotations

import math

from xpfit._backend import Backend
from xpfit._rows.residuals import Misfit, Plane
from xpfit._rows.table import Block, Table
from xpfit._types import Array


def column_grid(table: Table, variance: Array) -> Array:
    """The spacing of the heads of columns with this variance."""
    backend = table.backend
    return backend.power_of_two(backend.xp.sqrt(variance)) * _spacing(
        backend, max(table.rows, table.width)
    )


def doubled_misfit(table: Table, plane: Plane, grid: Array, square: Array) -> Misfit:
    """`misfit` of a widened table whose centre lies on `grid`. `square` is a guess at that result."""
    backend, xp, centre = table.backend, table.backend.xp, table.centre
    heads, tails = _split_column(backend, plane.coef * grid.mT, table.width)
    residual_grid = column_grid(table, square)

    def sums(block: Block) -> tuple[Array, ...]:
        head, tail = _split(backend, backend.times_row(block.x, 1 / grid))
        constants = [plane.level]
        if centre is not None:
            head = backend.minus_row(head, centre.x / grid)
            constants.append(centre.y)
        rest = backend.matmul(head, tails) + backend.matmul(tail, heads + tails)
        high, low = _add([backend.matmul(head, heads), -block.y, *constants, rest])
        short = xp.round(high / residual_grid) * residual_grid
        short, long = block.weighted(short), block.weighted(high - short + low)
        return (
            backend.column_dots(short + long, high),
            backend.cross(head, short),
            backend.cross(head, long) + backend.cross(tail, short + long),
            backend.column_sums(short),
            backend.column_sums(long),
        )

    squares, slope, slope_tail, mean, mean_tail = table._replace(centre=None).reduce(sums, copies=2)
    totals = (squares, (slope + slope_tail) * grid.mT, mean + mean_tail)
    return Misfit(*[total / table.present for total in totals])


def doubled_intercept(table: Table, plane: Plane, change: Plane) -> Array:
    """The intercept of `plane` plus a small `change`, even if it is what is left of large terms."""
    backend, centre = table.backend, table.centre
    if centre is None:
        return plane.level + change.level
    grid = backend.power_of_two(backend.xp.abs(centre.x)) * _spacing(backend, table.width)
    head, tail = _split(backend, centre.x / grid)
    heads, tails = _split_column(backend, plane.coef * grid.mT, table.width)
    rest = change.level - centre.x @ change.coef - head @ tails - tail @ (heads + tails)
    high, low = _add([centre.y, -(head @ heads), plane.level, rest])
    return high + low


def _spacing(backend: Backend, terms: int) -> float:
    """Relative to a typical value, so that a sum of `terms` products of heads is exact."""
    bits = -math.log2(backend.eps(backend.wide))
    # Longer sums have terms of both signs, and rarely grow to their bound.
    return float(2.0 ** -((bits - min(math.log2(terms), bits / 2)) // 2))


def _split(backend: Backend, values: Array) -> tuple[Array, Array]:
    head = backend.xp.round(values)
    return head, values - head


def _split_column(backend: Backend, values: Array, terms: int) -> tuple[Array, Array]:
    largest = backend.xp.max(backend.xp.abs(values), axis=-2, keepdims=True)
    grid = backend.power_of_two(largest) * (2 * _spacing(backend, terms))
    head, tail = _split(backend, values / grid)
    return head * grid, tail * grid


def _add(terms: list[Array]) -> tuple[Array, Array]:
    """A sum, and what rounding took from it (Knuth's two-sum)."""
    total, lost = terms[0], 0.0
    for term in terms[1:]:
        new = total + term
        part = new - total
        total, lost = new, lost + ((total - (new - part)) + (term - part))
    return total, lost
