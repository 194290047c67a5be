"""The cost and R² of a fitted model on new rows, or on their summary."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import adopt, backend_of, kernel
from xpfit._data.dask import is_dask
from xpfit._data.dataset import Dataset
from xpfit._data.faults import raise_on_bad_value
from xpfit._data.read import read_data
from xpfit._data.source import Block
from xpfit._inputs.arrays import result_dtype
from xpfit._linalg.qr import QRFactor
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING
from xpfit._model.observations import moments
from xpfit._model.prediction import Model, about_anchor, anchored, prepare
from xpfit._stats.residuals import copies_for
from xpfit._stats.sample import Sample
from xpfit._types import Array, Operand, given

#: In roundings of y: a deviation that storing a constant leaves, and an error that still matches it.
_CONSTANT_ROUNDINGS, _MATCHING_ROUNDINGS = 1 / 4, 16


def cost(model: Model, X: Any, y: Any, weights: Any, missing: Any) -> Array:
    return _evaluate(_cost, model, X, y, weights, missing)


def score(model: Model, X: Any, y: Any, weights: Any, missing: Any) -> Array:
    return _evaluate(_score, model, X, y, weights, missing)


def _evaluate(
    measure: Callable[[Sample, Model], Array],
    model: Model,
    X: Any,
    y: Any,
    weights: Any,
    missing: Any,
) -> Array:
    if y is None:
        raise TypeError(
            "y is None. cost and score need rows and their targets, not moments or chunks."
        )
    features: Any = model.spec
    sample = None
    if is_dask(X):
        sample = moments(X, y, features=features, sample_weight=weights, missing=missing)._sample(
            True
        )
    backend = backend_of(X, y, weights, model) if sample is None else sample.backend
    with backend.full_precision():
        if sample is None:
            data = read_data(backend, X, y, weights, features, missing=missing).data
            data, model = prepare(data, model)
            sample = Sample.of(data, model.spec, True)
        else:
            model = adopt(backend, model, sample.any_array)
        if (n_targets := sample.dims.n_targets) != model.coef.shape[-1]:
            raise ValueError(f"y has {n_targets} targets, but the fit has {model.coef.shape[-1]}.")
        value = measure(sample, model)
        if (
            sample.data is not None
            and not backend.traced
            and backend.any(~backend.xp.isfinite(value))
        ):
            raise_on_bad_value(sample.dataset, model.spec)
        is_double = result_dtype(backend, model.coef) == backend.accum_dtype
        value = value if is_double else backend.cast(value, sample.precision.result)
        return backend.as_result(value[..., 0, 0])


@kernel
def mean_squares(sample: Sample, model: Model) -> Array:
    """The weighted mean of the squared errors, (..., 1, k)."""
    if sample.data is None:
        return _summary_squares(sample, model, 1.0)
    backend, (rows, params) = sample.backend, anchored(sample.dataset, model)

    def squares(block: Block) -> Array:
        residual = block.residuals(params)
        return backend.products.column_dots(block.weighted(residual), residual)

    return rows.reduce(squares, copies=copies_for(rows, params)) / rows.n_samples


def _summary_squares(sample: Sample, model: Model, unit: Operand) -> Array:
    """In this `unit` of y: the variance of the errors, and the square of their mean."""
    backend, summary = sample.backend, given(sample.summary)
    origin, params = about_anchor(sample.precision, model)
    (x_shift, y_shift), (mean_x, mean_y) = summary.sides(summary.shift), summary.sides(summary.mean)
    coef, (r, c, rest) = backend.upcast(params.coef), summary.factor
    offset = (x_shift if origin is None else x_shift - origin) + mean_x
    mean = offset @ coef + (backend.upcast(params.centred_intercept) - y_shift) - mean_y
    variance = QRFactor(r, c / unit, rest / unit).residual_square(backend, coef / unit)
    return variance + (mean / unit) ** 2


@kernel
def _cost(sample: Sample, model: Model) -> Array:
    penalty = model.penalty.value(sample.backend, sample.backend.upcast(model.coef))
    return sample.backend.sum(mean_squares(sample, model) / 2 + penalty, -1)


class _Squares(NamedTuple):
    """For each target, in a unit in which none of them overflows."""

    residual: Array
    variance: Array
    #: The square of one rounding of y, and that of its range.
    rounding: Array
    extent: Array


@kernel
def _score(sample: Sample, model: Model) -> Array:
    backend, xp = sample.backend, sample.backend.xp
    found = _of_summary(sample, model) if sample.data is None else _of_rows(sample.dataset, model)
    residual, variance, rounding, extent = found
    # A rare step makes a small variance, but is no rounding.
    has_step = extent > CLEAR_OF_ROUNDING**2 * rounding
    constant = (variance <= 0) | (is_rounding(variance, rounding) & ~has_step)
    matched = backend.upcast(residual <= _MATCHING_ROUNDINGS**2 * rounding)
    matched = xp.where(xp.isfinite(residual), matched, residual)
    scores = xp.where(constant, matched, 1 - residual / xp.where(constant, 1.0, variance))
    return backend.sum(scores, -1) / scores.shape[-1]


def is_rounding(variance: Array, rounding: Operand) -> Array:
    """Whether a target is constant but for its `rounding`, which is squared too."""
    return variance <= _CONSTANT_ROUNDINGS**2 * rounding


def _of_summary(sample: Sample, model: Model) -> _Squares:
    backend, summary = sample.backend, given(sample.summary)
    (_, c, rest), middle = summary.factor, summary.sides(summary.shift)[1]
    deviation = backend.norm(backend.xp.concat([c, rest]))
    unit = backend.power_of_two(backend.xp.hypot(deviation, middle))
    rounding = (sample.precision.eps * middle / unit) ** 2
    variance = (deviation / unit) ** 2
    return _Squares(_summary_squares(sample, model, unit), variance, rounding, variance)


def _of_rows(data: Dataset, model: Model) -> _Squares:
    backend, products = data.backend, data.backend.products
    middle, unit, extent = _locate_targets(backend.detach(data).targets_alone())
    rows, params = anchored(data, model)

    def sums(block: Block) -> tuple[Array, Array, Array]:
        residual, offset = block.residuals(params) / unit, (block.y - middle) / unit
        weighted = block.weighted(offset)
        squares = products.column_dots(block.weighted(residual), residual)
        return squares, products.column_dots(weighted, offset), products.column_sums(weighted)

    residual, square, mean = [total / data.n_samples for total in rows.reduce(sums)]
    rounding = (data.target_eps * backend.upcast(middle / unit)) ** 2
    return _Squares(residual, square - mean * mean, rounding, backend.upcast(extent / unit) ** 2)


def _locate_targets(targets: Dataset) -> tuple[Array, Array, Array]:
    """A shift and a scale with which no square of y cancels or overflows, and the range of y."""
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
    return middle, backend.power_of_two(xp.maximum(high, minus_low)), high + minus_low
