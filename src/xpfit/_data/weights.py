"""Weights, and the rows that they or a missing value make absent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._backend.batches import count_per_block
from xpfit._backend.shards import Shards
from xpfit._backend.sizes import PARTIAL_SUM_ROWS
from xpfit._data.dataset import Dataset, Weights
from xpfit._data.faults import NoRows, raise_on_bad_value, raise_on_bad_weight
from xpfit._data.source import Source
from xpfit._data.spec import ModelSpec
from xpfit._inputs.arrays import read_array, read_host
from xpfit._inputs.columns import Schema
from xpfit._inputs.labels import missing_labels
from xpfit._types import Array, Index, Merge, Operand, given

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


def checked_weights(data: Dataset, values: Array) -> Weights:
    backend, n_rows = data.backend, data.dims.n_rows
    mean, n_positive, usable, has_zeros = _weigh(data.shards, values)
    if backend.traced:
        return Weights(values, mean, n_positive, True)
    backend.prefetch(usable, has_zeros)
    if not backend.all(usable):
        raise_on_bad_weight(data.shards.to_host(backend.upcast(values), n_rows))
    return Weights(values, mean, n_positive, backend.any(has_zeros))


@kernel
def _weigh(shards: Shards, weights: Array) -> tuple[Array, Array, Array, Array]:
    """The mean and the count of the positive weights, whether they are usable, and if any is zero."""
    backend, xp = shards.backend, shards.backend.xp
    size = count_per_block(backend, 2)  # a weight, and what is made of it

    def reduce[T](measure: Callable[[Array], T], merge: Merge) -> T:
        def of_shard(own: Array) -> T:
            def of_block(start: Index, count: int) -> T:
                return measure(backend.upcast(backend.slice_rows(own, start, count)))

            return backend.flow.reduce_blocks(of_block, own.shape[-2], size, merge)

        return shards.reduce(of_shard, weights, merge=merge)

    def extremes(block: Array) -> tuple[Array, Array]:
        block = backend.detach(block)
        return backend.max(block), -xp.min(block, axis=-2, keepdims=True)

    top, negative = reduce(extremes, xp.maximum)
    total, n_positive = reduce(
        lambda block: (backend.sum(block / top), backend.count(block > 0)), operator.add
    )
    usable = (negative <= 0) & (total >= 1)
    mean = xp.where(usable, total / n_positive * top, math.nan)
    return mean, n_positive, usable, negative == 0


def check_total(total: float) -> None:
    """Of weights that count as they are given."""
    if total == math.inf:
        raise ValueError(
            "The weights of the chunks add up to more than the type holds. Rescale them."
        )


def effective_rows(data: Source) -> Operand:
    """How many rows of the greatest weight would weigh as much as all."""
    backend, weights = data.backend, data.meta.weights
    # A sparse product adds up a whole block in one run, which rounds as if there were fewer rows.
    share = min(1.0, PARTIAL_SUM_ROWS / data.meta.block_rows()) if data.dims.is_sparse else 1
    if weights is None:
        return data.dims.n_rows * share
    top = data.combine(
        lambda part: backend.upcast(backend.max(given(part.weights).values)), backend.xp.maximum
    )
    return data.n_samples * (weights.mean / top) * share


def log_weight_sum(data: Dataset) -> float:
    """The sum of the logarithms of the positive weights, scaled to average one."""
    return 0.0 if data.weights is None else float(_log_sum(data))


@kernel
def _log_sum(data: Dataset) -> Array:
    backend, xp, mean = data.backend, data.backend.xp, given(data.weights).mean

    def of_part(part: Dataset) -> Array:
        values = backend.upcast(given(part.weights).values)
        return xp.sum(xp.log(xp.where(values > 0, values / mean, 1.0)))

    return data.combine(of_part)


def without_missing(
    data: Dataset, schema: Schema | None, weights: Array | None, labels: Any
) -> Array | None:
    """Weights that are zero for every row with a missing value, in the data or among the `labels`."""
    backend, xp = data.backend, data.backend.xp
    flags = _flag_rows(data)
    gaps, infinite = flags[..., :1], flags[..., 1:]
    if not backend.traced and data.any_in_rows(infinite):
        raise_on_bad_value(data, ModelSpec(data.dims.n_features, (), schema), allow_missing=True)
    gaps = gaps & ~infinite
    if labels is not None and np.shape(unlabelled := missing_labels(labels)) == (data.dims.n_rows,):
        gaps = gaps | backend.from_host(unlabelled[:, None])
    if weights is not None:
        weights = backend.upcast(weights)
        gaps = gaps | xp.isnan(weights)
        weights = xp.where(gaps, 0.0, weights)
    elif backend.traced or data.any_in_rows(gaps):
        weights = ~gaps
    if backend.traced or weights is None:
        return weights
    if backend.any(data.shards.reduce(backend.count, ~gaps) == 0):
        raise NoRows('Every row has a missing value, so missing="drop" leaves none to fit.')
    return weights


@kernel
def _flag_rows(data: Dataset) -> Array:
    """For each row, whether it holds a NaN and whether it holds an infinity."""
    xp = data.backend.xp
    return data.map(
        lambda block: xp.concat([block.any_in_row(xp.isnan), block.any_in_row(xp.isinf)], axis=-1)
    )
