"""Passes that compare a model with the rows."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._rows.moments import Covariances
from xpfit._rows.table import Block, Table
from xpfit._types import Array


class Plane(NamedTuple):
    """A model in a table's own coordinates: `level` is its value at the table's centre."""

    coef: Array
    level: Array


class Misfit(NamedTuple):
    """Averages of the residual r: of r², of r times each feature, and of r."""

    square: Array
    slope: Array
    mean: Array


def fitted(table: Table, block: Block, plane: Plane) -> Array:
    backend = table.backend
    values = backend.products.matmul(block.x, backend.cast(plane.coef, table.dtype))
    return backend.plus_row(values, backend.cast(plane.level, table.dtype))


def copies_for(table: Table, plane: Plane) -> int:
    """How many times as large a block gets by the residuals of a stack of planes."""
    columns = math.prod(plane.coef.shape[:-2]) * plane.coef.shape[-1]
    return 1 if plane.coef.ndim <= table.X.ndim else 1 + columns // table.width


@kernel
def misfit(table: Table, plane: Plane) -> Misfit:
    return misfits(table, (plane, True))[0]


def misfits(table: Table, *asked: tuple[Plane, bool]) -> list[Misfit]:
    """For each plane, with the targets or with zeros in their place, from one read of the rows."""
    backend, centre = table.backend, None
    if table.near_zero and table.centre is not None:
        centre, table = table.origin, table._replace(centre=table.centre._replace(x=None))
        asked = tuple(
            [(Plane(coef, level - centre @ coef), aimed) for (coef, level), aimed in asked]
        )

    def sums(block: Block, plane: Plane, aimed: bool) -> Misfit:
        residual = fitted(table, block, plane) - block.y if aimed else fitted(table, block, plane)
        weighted = block.weighted(residual)
        return Misfit(
            backend.products.column_dots(weighted, residual),
            backend.products.crossprod(block.x, weighted),
            backend.products.column_sums(weighted),
        )

    totals = table.reduce(
        lambda block: tuple([sums(block, *one) for one in asked]),
        copies=copies_for(table, asked[0][0]),
    )
    found = [Misfit(*[total / table.present for total in one]) for one in totals]
    return (
        found
        if centre is None
        else [one._replace(slope=one.slope - centre.mT * one.mean) for one in found]
    )


def products(table: Table, moments: Covariances, values: Array) -> Array:
    """The centred features, transposed, times `values` (..., n, k). Weights play no part."""
    backend, table = table.backend, table._replace(y=None)

    def sums(start: Array, count: int) -> Array:
        part = backend.cast(backend.slice_rows(values, start, count), table.dtype)
        return backend.products.crossprod(table.block(start, count).x, part)

    total = backend.flow.reduce_blocks(
        sums, table.rows, table.block_size(), parallel=not table.terms
    )
    return total - moments.mean_x.mT * backend.sum(values)


def skip_centring(table: Table, moments: Covariances, digits: float | None = None) -> Table:
    """The table marked `near_zero`, if its offsets cost only `digits`, or a sixth of them all."""
    if table.backend.traced or table.is_small or table.centre is None:
        return table
    limit = table.backend.eps(table.dtype) ** (-1 / 6) if digits is None else 10.0**digits
    return table._replace(near_zero=not table.backend.any(_is_far(table, moments, limit)))


@kernel
def _is_far(table: Table, moments: Covariances, limit: float) -> Array:
    return (table.origin.mT / limit) ** 2 > moments.var_x
