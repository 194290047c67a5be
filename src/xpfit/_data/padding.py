"""Absent rows that fill a table up to one of a few lengths, where each shape is compiled anew.

Only the tiny program that pads is then new for a new row count.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._data.dataset import Weights
from xpfit._matrix import Dense, DesignMatrix
from xpfit._types import Array

#: Up to this many values, the copy and the added rows cost a warm fit less than its calls do.
_MOST_VALUES = 2**17


class Padded(NamedTuple):
    X: Dense
    y: Array
    #: Zero for the added rows. Their mean and their count hold only if none were given.
    weights: Weights


def padded(backend: Backend, X: DesignMatrix, y: Array, weights: Array | None) -> Padded | None:
    """None to leave them as they are. y may lack the axis of its targets, and comes back with it."""
    if not backend.sizes.compiles or backend.traced or type(X) is not Dense or len(X.shape) > 2:
        return None
    (n_rows, n_features), length = X.shape, backend.sizes.padded(X.shape[0])
    length = min(length, n_features - 1) if n_features > n_rows else length  # it stays wide
    n_targets = 1 if y.ndim == 1 else y.shape[1]
    if length * (n_features + n_targets) > _MOST_VALUES or backend.shards_of(X.values, y):
        return None
    return _pad(backend, X.values, y, weights, length)


@kernel
def _pad(backend: Backend, x: Array, y: Array, weights: Array | None, length: int) -> Padded:
    xp, n_rows = backend.xp, x.shape[0]

    def filled(array: Array) -> Array:
        """With copies of the last row, for which every term is defined."""
        rows = xp.reshape(array, (n_rows, -1))
        return xp.concat([rows, xp.broadcast_to(rows[-1:, :], (length - n_rows, rows.shape[1]))])

    is_given = backend.arange(length)[:, None] < n_rows
    weights = is_given if weights is None else xp.where(is_given, filled(weights), 0)
    one, count = backend.full((1, 1), 1), backend.full((1, 1), n_rows)
    return Padded(Dense(filled(x)), filled(y), Weights(weights, one, count, True))
