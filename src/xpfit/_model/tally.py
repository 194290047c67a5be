"""A model's squared errors on some rows, in a form that merges with those on other rows."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block
from xpfit._model.prediction import Model, anchored
from xpfit._stats import summary
from xpfit._stats.residuals import copies_for
from xpfit._stats.summary import Scatter, Summary
from xpfit._types import Array, given


class Targets(NamedTuple):
    """Rows with one entry for each target, in a `unit` of y in which no square overflows."""

    unit: Array
    #: The mean, as a point near it and the rest.
    middle: Array
    rest: Array
    variance: Array
    low: Array
    high: Array
    #: The relative error that a target may carry.
    eps: Array


class Tally(NamedTuple):
    #: The sum of the weights as they were given.
    weight: Array
    #: The weighted mean of the squared errors, (..., 1, k). With `targets`, it is in their unit.
    squares: Array
    targets: Targets | None = None


@kernel
def of_errors(data: Dataset, model: Model) -> Tally:
    backend, (rows, params) = data.backend, anchored(data, model)

    def squares(block: Block) -> Array:
        residual = block.residuals(params)
        return backend.products.column_dots(block.weighted(residual), residual)

    total = rows.reduce(squares, copies=copies_for(rows, params))
    return Tally(data.total_weight, total / rows.n_samples)


@kernel
def of_errors_and_targets(data: Dataset, model: Model) -> Tally:
    backend, products = data.backend, data.backend.products
    middle, unit, low, high = _locate(*backend.detach((data.targets_alone(), model)))
    rows, params = anchored(data, model)

    def sums(block: Block) -> tuple[Array, Array, Array]:
        residual, offset = block.residuals(params) / unit, (block.y - middle) / unit
        weighted = block.weighted(offset)
        squares = products.column_dots(block.weighted(residual), residual)
        return squares, products.column_dots(weighted, offset), products.column_sums(weighted)

    totals = rows.reduce(sums, copies=copies_for(rows, params))
    errors, square, rest = [total / data.n_samples for total in totals]
    middle, low, high = [backend.upcast(one / unit) for one in (middle, low, high)]
    eps = backend.full((1, 1), data.target_eps)
    targets = Targets(backend.upcast(unit), middle, rest, square - rest * rest, low, high, eps)
    return Tally(data.total_weight, errors, targets)


def _locate(targets: Dataset, model: Model) -> tuple[Array, Array, Array, Array]:
    """A shift and a scale with which no square of y cancels or overflows, and the ends of y."""
    backend, xp = targets.backend, targets.backend.xp

    def ends(block: Block) -> tuple[Array, Array]:
        upper = lower = block.x
        if block.weights is not None:
            upper, lower = [
                xp.where(block.weights != 0, block.x, end) for end in (-math.inf, math.inf)
            ]
        return backend.max(upper), -xp.min(lower, axis=-2, keepdims=True)

    high, minus_low = targets.reduce(ends, xp.maximum)
    total = targets.reduce(lambda block: block.X.column_moments(backend, block.weights, 1))
    mean = backend.cast(total / targets.n_samples, high.dtype)
    # If the sum has overflowed, the middle of the range serves.
    middle = xp.where(xp.isfinite(mean), mean, high / 2 - minus_low / 2)
    # Where all targets are zero, as in one chunk they may be, the errors are of the model's size.
    size, terms = (
        xp.maximum(high, minus_low),
        backend.sum(xp.abs(model.coef)) + xp.abs(model.intercept),
    )
    terms = backend.max(xp.reshape(terms, (-1, terms.shape[-1])))
    size = xp.where(size > 0, size, backend.cast(terms, size.dtype))
    return middle, backend.power_of_two(size), -minus_low, high


@kernel
def merge(backend: Backend, first: Tally, second: Tally) -> Tally:
    xp, weight, targets = backend.xp, first.weight + second.weight, None
    if first.targets is not None and second.targets is not None:
        unit = xp.maximum(first.targets.unit, second.targets.unit)
        first, second = _in_unit(first, unit), _in_unit(second, unit)
        targets = _merged_targets(backend, first, second)
    squares = first.weight / weight * first.squares + second.weight / weight * second.squares
    return Tally(weight, squares, targets)


def _in_unit(found: Tally, unit: Array) -> Tally:
    old, middle, rest, variance, low, high, eps = given(found.targets)
    ratio = old / unit
    middle, rest, low, high = [one * ratio for one in (middle, rest, low, high)]
    targets = Targets(unit, middle, rest, variance * ratio * ratio, low, high, eps)
    return Tally(found.weight, found.squares * ratio * ratio, targets)


def _merged_targets(backend: Backend, first: Tally, second: Tally) -> Targets:
    xp, weight = backend.xp, first.weight + second.weight
    one, other = given(first.targets), given(second.targets)

    def summarised(targets: Targets, share: Array) -> Summary:
        return Summary(share, targets.middle, targets.rest, Scatter(None, share * targets.variance))

    both = summary.merge(
        backend, summarised(one, first.weight / weight), summarised(other, second.weight / weight)
    )
    ends = xp.minimum(one.low, other.low), xp.maximum(one.high, other.high)
    return Targets(
        one.unit, both.shift, both.mean, both.spread[-1], *ends, xp.maximum(one.eps, other.eps)
    )
