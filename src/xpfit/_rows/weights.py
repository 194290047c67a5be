"""Weights, and the rows that they or a missing value make absent."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._features.design import Design
from xpfit._inputs.arrays import read_array, read_host
from xpfit._inputs.columns import Schema
from xpfit._inputs.labels import missing_labels
from xpfit._rows.faults import NoRows, raise_on_bad_value, raise_on_bad_weight
from xpfit._rows.table import Table
from xpfit._types import Array


def read_weights(backend: Backend, weights: Any, X: Array, comparable: bool) -> Array:
    """Unless they must be `comparable` with others, they may come back rescaled."""
    if not comparable and backend.accum_dtype != backend.xp.float64 and backend_of(weights) is HOST:
        weights = read_host(weights, "sample_weight")
        top = np.nanmax(weights, initial=0)
        if 0 < top < 1e-30 or 1e30 < top < np.inf:  # they would not survive the move
            weights = weights / top
    return read_array(backend, weights, "sample_weight", X)


def with_weights(table: Table, weights: Array) -> Table:
    backend = table.backend
    mean, present, sound = _weigh(backend, weights)
    masked = True
    if not backend.traced:
        if backend.any(~sound):
            raise_on_bad_weight(backend, weights)
        masked = backend.any(present < weights.shape[-2])
    return table._replace(weights=weights, mean_weight=mean, present=present, masked=masked)


@kernel
def _weigh(backend: Backend, weights: Array) -> tuple[Array, Array, Array]:
    """The mean and the count of the positive weights, and whether the weights are usable."""
    xp, rows = backend.xp, weights.shape[-2]

    def read(start: Any, count: int) -> Array:
        return backend.upcast(backend.slice_rows(weights, start, count))

    def extremes(start: Any, count: int) -> tuple[Array, Array]:
        block = backend.detach(read(start, count))
        return xp.max(block, axis=-2, keepdims=True), -xp.min(block, axis=-2, keepdims=True)

    def sums(start: Any, count: int) -> tuple[Array, Array]:
        block = read(start, count)
        return backend.sum(block / top), backend.sum(backend.upcast(block > 0))

    top, negative = backend.flow.reduce_blocks(
        extremes, rows, backend.sizes.block_bytes // 16, xp.maximum
    )
    total, present = backend.flow.reduce_blocks(sums, rows, backend.sizes.block_bytes // 16)
    sound = (negative <= 0) & (total >= 1)
    return xp.where(sound, total / present * top, xp.nan), present, sound


def effective_rows(table: Table) -> Any:
    """How many rows of the greatest weight would weigh as much as all."""
    backend = table.backend
    if table.weights is None:
        return table.rows
    each = [backend.upcast(backend.max(piece.weights)) for piece in table.each_piece()]
    return table.present * (table.mean_weight / functools.reduce(backend.xp.maximum, each))


def without_missing(table: Table, schema: Schema | None, weights: Array, labels: Any) -> Array:
    """Weights that are zero for every row with a missing value."""
    backend, xp = table.backend, table.backend.xp
    flags = _flag_rows(table)
    gaps, infinite = flags[..., :1], flags[..., 1:]
    if not backend.traced and backend.any(infinite):
        raise_on_bad_value(table, Design(table.width, (), schema), allow_missing=True)
    gaps = gaps & ~infinite
    if labels is not None and np.shape(unlabelled := missing_labels(labels)) == (table.rows,):
        gaps = gaps | backend.from_host(unlabelled[:, None])
    if weights is not None:
        weights = backend.upcast(weights)
        gaps = gaps | xp.isnan(weights)
        weights = xp.where(gaps, 0.0, weights)
    elif backend.traced or backend.any(gaps):
        weights = ~gaps
    if not backend.traced and weights is not None and backend.any(backend.all_per_problem(gaps)):
        raise NoRows('Every row has a missing value, so missing="drop" leaves none to fit.')
    return weights


@kernel
def _flag_rows(table: Table) -> Array:
    """For each row, whether it holds a NaN and whether it holds an infinity."""
    xp = table.backend.xp

    def holds(test: Any, x: Array, y: Array) -> Array:
        return xp.any(test(x), axis=-1, keepdims=True) | xp.any(test(y), axis=-1, keepdims=True)

    return table.map(
        lambda block: xp.concat(
            [holds(xp.isnan, block.x, block.y), holds(xp.isinf, block.x, block.y)], axis=-1
        )
    )


def log_weight_sum(table: Table) -> float:
    """The sum of the logarithms of the positive weights, scaled to average one."""
    if table.weights is None:
        return 0.0
    xp, weights = table.backend.xp, table.backend.upcast(table.weights)
    return float(xp.sum(xp.log(xp.where(weights > 0, weights / table.mean_weight, 1.0))))
