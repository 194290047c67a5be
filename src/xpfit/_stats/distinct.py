"""How many distinct values the inputs of a polynomial have, which bounds the rank of its powers."""

from __future__ import annotations

import math

from xpfit._backend import Backend, kernel
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Source
from xpfit._features.polynomial import Polynomial
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING
from xpfit._types import Array

#: Values within this many roundings of each other are one value, computed in two ways.
_SAME_VALUE = 2 * CLEAR_OF_ROUNDING


@kernel
def least_values(data: Source, term: Polynomial) -> Array:
    """The degree + 1 least distinct values of each of its inputs, with infinity for none."""
    backend, eps = data.backend, data.meta.precision.eps
    return _inputs_of(data, term).reduce(
        lambda block: _least(backend, _usable(block), term.degree + 1, eps),
        lambda *parts: merged_values(backend, parts, eps),
    )


def merged_values(backend: Backend, parts: tuple[Array, ...], eps: float) -> Array:
    return _least(backend, backend.xp.concat(parts, axis=-2), parts[0].shape[-2], eps)


def count_values(backend: Backend, values: Array) -> Array:
    """Of `least_values`, as a row."""
    return backend.count(backend.xp.isfinite(values))


def count_in_windows(data: Dataset, term: Polynomial, window: int) -> Array:
    """The count of distinct values in the window that ends at each row, (n, 1, columns)."""
    backend, xp, n_rows = data.backend, data.backend.xp, data.dims.n_rows
    values = _inputs_of(data, term).map(_usable)
    position, counts = backend.arange(n_rows), []
    for column in xp.unstack(values, axis=-1):
        order = xp.argsort(column)
        rising = xp.take(column, order)
        new = _is_above(backend, rising[1:], rising[:-1], data.precision.eps)
        level = xp.cumulative_sum(backend.cast(new, position.dtype), include_initial=True)
        level = xp.take(level, xp.argsort(order))
        # The rows by level and then by position. A row counts once the last of its level has left.
        row = xp.argsort(level, stable=True)
        level = xp.take(level, row)
        usable = xp.isfinite(xp.take(column, row))
        after = xp.where(level[1:] == level[:-1], row[:-1] + window, 0)
        enters = xp.maximum(row, xp.concat([0 * row[:1], after]))
        enters, leaves = [xp.sort(xp.where(usable, at, n_rows)) for at in (enters, row + window)]
        entered, left = [xp.searchsorted(at, position, side="right") for at in (enters, leaves)]
        counts.append(entered - left)
    return backend.upcast(xp.stack(counts, axis=-1)[:, None, :])


def _inputs_of[Rows: Source](data: Rows, term: Polynomial) -> Rows:
    index = data.backend.from_host([term.columns])
    return data.upcast().apply(Dataset.inputs_alone).take_columns(index).densely()


def _usable(block: Block) -> Array:
    """With infinity in the rows that are absent."""
    weights = block.weights
    return block.x if weights is None else block.backend.xp.where(weights != 0, block.x, math.inf)


def _least(backend: Backend, values: Array, count: int, eps: float) -> Array:
    xp = backend.xp
    found = [xp.min(values, axis=-2, keepdims=True)]
    for _ in range(count - 1):
        above = xp.where(_is_above(backend, values, found[-1], eps), values, math.inf)
        found.append(xp.min(above, axis=-2, keepdims=True))
    return xp.concat(found, axis=-2)


def _is_above(backend: Backend, values: Array, other: Array, eps: float) -> Array:
    return values > other + _SAME_VALUE * eps * backend.xp.abs(other)
