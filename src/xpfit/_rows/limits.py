"""The memory that a fit of a table needs, beyond the table."""

from __future__ import annotations

import math

from xpfit._backend import batch_shape
from xpfit._inputs.limits import check_size
from xpfit._rows.table import Table
from xpfit._types import Array

#: Rows of terms that are built at once, unless a wide solver builds them all.
_BUILT_ROWS = 256
#: With fewer features and targets than this, one problem fits on any device.
_NARROW = 512


def check_memory(table: Table, square: bool, *penalties: Array) -> None:
    """`square` says that the solver holds d × d matrices."""
    width, rows, targets = table.width, table.rows, table.y.shape[-1]
    if width < _NARROW and targets < _NARROW and not batch_shape(table.X, table.y, *penalties):
        return
    if square or table.terms:
        height = width if square else rows if width > rows else _BUILT_ROWS
        members = math.prod(batch_shape(table.X, table.weights))
        remedy = (
            "Use fewer columns or a lower degree"
            + ', or solver="minibatch", which builds no d × d matrix' * square
        )
        check_size(table.backend, width * height * members, f"A fit of {width:,} features", remedy)
    if (count := math.prod(batch_shape(table.X, table.y, table.weights, *penalties)) * targets) > 1:
        # Each has its coefficients, and its part of a block of rows.
        elements = count * (width + min(rows, table.block_size(square)) // 4)
        request = f"A fit of {count:,} targets or problems"
        check_size(table.backend, elements, request, "Fit some of them at a time")


def check_results(table: Table, count: int, request: str, remedy: str) -> None:
    """For `count` fits that are returned together."""
    check_size(table.backend, count * (table.width + 1) * table.y.shape[-1], request, remedy)
