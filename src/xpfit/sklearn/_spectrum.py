"""`LinearRegression.singular_`."""

from __future__ import annotations

import math

from xpfit._rows.table import Table
from xpfit._rows.triangle import balanced_rows
from xpfit._types import Array


def singular_values(table: Table, weight: float) -> Array:
    """Of the centred rows, each times the root of its weight, if the weights sum to `weight`."""
    backend, xp = table.backend, table.backend.xp
    with backend.full_precision():
        x = balanced_rows(backend.detach(table))[0]
        size = backend.power_of_two(xp.max(xp.abs(x), keepdims=True))
        x = x / size
        # For a wide table the Gram matrix is far cheaper, and only the small values suffer.
        values = (
            backend.linalg.svd(x)[1]
            if x.shape[0] > x.shape[1]
            else xp.flip(xp.sqrt(xp.abs(backend.linalg.eigh(x @ x.mT)[0])))
        )
        return backend.cast(values * size * math.sqrt(weight), table.precision)[:, 0]
