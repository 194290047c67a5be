"""Weights, and the rows that they or a missing value make absent."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._backend.batches import count_per_block
from xpfit._data.dataset import Dataset, Weights
from xpfit._data.faults import NoRows, raise_on_bad_value, raise_on_bad_weight
from xpfit._data.source import Block, Source
from xpfit._data.spec import ModelSpec
from xpfit._inputs.arrays import read_array, read_host
from xpfit._inputs.columns import Schema
from xpfit._inputs.labels import missing_labels
from xpfit._types import Array, Index, Operand, given

#: Well within the range of float32, whose largest value is 3e38.
_LARGE_IN_FLOAT32 = 1e30


def read_weights(backend: Backend, weights: Any, beside: Array, comparable: bool) -> Array:
    """Unless they must be `comparable` with others, they may come back rescaled."""
    if not comparable and backend.accum_dtype != backend.xp.float64 and backend_of(weights) is HOST:
        weights = read_host(weights, "sample_weight")
        top = np.nanmax(weights, initial=0)
        if 0 < top < 1 / _LARGE_IN_FLOAT32 or _LARGE_IN_FLOAT32 < top < np.inf:
            weights = weights / top
    return read_array(backend, weights, "sample_weight", beside)


def checked_weights(backend: Backend, values: Array) -> Weights:
    mean, n_positive, usable = _weigh(backend, values)
    if not backend.traced and backend.any(~usable):
        raise_on_bad_weight(backend, values)
    has_zeros = backend.traced or backend.any(n_positive < values.shape[-2])
    return Weights(values, mean, n_positive, has_zeros)


@kernel
def _weigh(backend: Backend, weights: Array) -> tuple[Array, Array, Array]:
    """The mean and the count of the positive weights, and whether the weights are usable."""
    xp, n_rows = backend.xp, weights.shape[-2]
    size = count_per_block(backend, 2)  # a weight, and what is made of it

    def read(start: Index, count: int) -> Array:
        return backend.upcast(backend.slice_rows(weights, start, count))

    def extremes(start: Index, count: int) -> tuple[Array, Array]:
        block = backend.detach(read(start, count))
        return backend.max(block), -xp.min(block, axis=-2, keepdims=True)

    def sums(start: Index, count: int) -> tuple[Array, Array]:
        block = read(start, count)
        return backend.sum(block / top), backend.count(block > 0)

    top, negative = backend.flow.reduce_blocks(extremes, n_rows, size, xp.maximum)
    total, n_positive = backend.flow.reduce_blocks(sums, n_rows, size)
    usable = (negative <= 0) & (total >= 1)
    return xp.where(usable, total / n_positive * top, math.nan), n_positive, usable


def effective_rows(data: Source) -> Operand:
    """How many rows of the greatest weight would weigh as much as all."""
    backend, weights = data.backend, data.meta.weights
    if weights is None:
        return data.dims.n_rows
    each = [backend.upcast(backend.max(given(part.weights).values)) for part in data.parts()]
    return data.n_samples * (weights.mean / functools.reduce(backend.xp.maximum, each))


def log_weight_sum(data: Dataset) -> float:
    """The sum of the logarithms of the positive weights, scaled to average one."""
    if data.weights is None:
        return 0.0
    xp = data.backend.xp
    values = data.backend.upcast(data.weights.values)
    return float(xp.sum(xp.log(xp.where(values > 0, values / data.weights.mean, 1.0))))


def without_missing(
    data: Dataset, schema: Schema | None, weights: Array | None, labels: Any
) -> Array | None:
    """Weights that are zero for every row with a missing value, in the data or among the `labels`."""
    backend, xp = data.backend, data.backend.xp
    flags = _flag_rows(data)
    gaps, infinite = flags[..., :1], flags[..., 1:]
    if not backend.traced and backend.any(infinite):
        raise_on_bad_value(data, ModelSpec(data.dims.n_features, (), schema), allow_missing=True)
    gaps = gaps & ~infinite
    if labels is not None and np.shape(unlabelled := missing_labels(labels)) == (data.dims.n_rows,):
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
def _flag_rows(data: Dataset) -> Array:
    """For each row, whether it holds a NaN and whether it holds an infinity."""
    xp = data.backend.xp

    def holds(test: Any, block: Block) -> Array:
        x, y = [xp.any(test(side), axis=-1, keepdims=True) for side in (block.x, block.y)]
        return x | y

    return data.map(
        lambda block: xp.concat([holds(xp.isnan, block), holds(xp.isinf, block)], axis=-1)
    )
