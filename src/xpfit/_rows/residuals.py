"""Passes that compare a model with the rows."""

from typing import NamedTuple

from xpfit._backend import kernel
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
    values = backend.matmul(block.x, backend.cast(plane.coef, table.dtype))
    return values + backend.cast(plane.level, table.dtype)


def misfit_sums(table: Table, block: Block, residual: Array) -> Misfit:
    backend, weighted = table.backend, block.weighted(residual)
    return Misfit(
        backend.column_dots(weighted, residual) / table.present,
        backend.cross(block.x, weighted) / table.present,
        backend.column_sums(weighted) / table.present,
    )


@kernel
def misfit(table: Table, plane: Plane) -> Misfit:
    return table.reduce(
        lambda block: misfit_sums(table, block, fitted(table, block, plane) - block.y)
    )
