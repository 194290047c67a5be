"""A fitted model on new rows: predictions, cost and R²."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, adopt, backend_of, batch_shape, kernel
from xpfit._features.design import Design
from xpfit._inputs.arrays import result_dtype
from xpfit._inputs.limits import check_size
from xpfit._inputs.penalty import Penalty
from xpfit._rows.faults import raise_on_bad_value
from xpfit._rows.moments import CLEAR_OF_ROUNDING, largest_present, target_rounding
from xpfit._rows.read import check_members, read_data, read_inputs
from xpfit._rows.residuals import Plane, fitted
from xpfit._rows.table import Block, Pair, Table
from xpfit._solvers.problem import Outcome
from xpfit._streams.dask import Blocks, is_dask
from xpfit._types import Array


class Anchor(NamedTuple):
    """A point, and the prediction there by these coefficients and this intercept."""

    origin: Array
    level: Array
    coef: Array
    intercept: Array


class Model(NamedTuple):
    """A fit with both matrix axes on every array."""

    coef: Array
    intercept: Array
    anchor: Anchor | None
    penalty: Penalty
    design: Design
    #: Whether it was fitted in float64 and has been rounded to float32.
    narrowed: bool = False


def model_of(outcome: Outcome, design: Design) -> Model:
    ((coef, level), intercept, *_), origin, penalty = outcome
    return Model(
        coef,
        intercept,
        None if origin is None else Anchor(origin, level, coef, intercept),
        penalty,
        design,
    )


def predict(model: Model, X: Any) -> Array:
    backend = backend_of(X, model)
    with backend.full_precision():
        table = read_inputs(backend, X, model.design)
        X, design = table.X, model.design
        given, model = model, _beside(backend, model, X)
        table = _in_precision_of(table, model)
        if table.rows == 0:
            return backend.full(
                (*batch_shape(X, model.coef), 0, model.coef.shape[-1]), 0, table.precision
            )
        count = math.prod(batch_shape(X, model.coef)) * table.rows * model.coef.shape[-1]
        check_size(
            backend, count, "The predictions", "Predict fewer rows, or with fewer members", 1
        )
        table = table._replace(whole=backend.may_differentiate(X))
        _check_narrowing(table, given, model)
        values, total = _predict(table, _anchored_if_needed(table, model))
        if not backend.traced and backend.any(total):
            raise_on_bad_value(table, design)
        return values


def cost(model: Model, X: Any, y: Any, weights: Any, missing: str) -> Array:
    return _evaluate(_cost, model, X, y, weights, missing)


def score(model: Model, X: Any, y: Any, weights: Any, missing: str) -> Array:
    return _evaluate(_score, model, X, y, weights, missing)


def _evaluate(measure: Any, model: Model, X: Any, y: Any, weights: Any, missing: str) -> Array:
    if y is None:
        raise TypeError(
            "y is None. cost and score need rows and their targets, not moments or chunks."
        )
    design, summed = model.design, None
    if is_dask(X):
        summed = Blocks(X, y, weights).moments(design, missing)._stand_in(True)
    backend = backend_of(X, y, weights, model) if summed is None else summed.backend
    with backend.full_precision():
        table = summed or read_data(backend, X, y, weights, design, missing=missing).table
        if table.y.shape[-1] != model.coef.shape[-1]:
            raise ValueError(
                f"y has {table.y.shape[-1]} targets, but the fit has {model.coef.shape[-1]}."
            )
        given, model = model, _beside(backend, model, table.X)
        _check_narrowing(table, given, model)
        table = _in_precision_of(table, model)
        table = table._replace(whole=backend.may_differentiate(table))
        value = measure(table, _anchored_if_needed(table, model))
        if not backend.traced and backend.any(~backend.xp.isfinite(value)):
            raise_on_bad_value(table, design)
        return backend.as_result(backend.cast(value, table.precision)[..., 0, 0])


def _in_precision_of(table: Table, model: Model) -> Table:
    wide = table.backend.accum_dtype
    if table.precision == wide or result_dtype(table.backend, model.coef) != wide:
        return table
    return table.widened()._replace(precision=wide)


def _beside(backend: Backend, model: Model, X: Array) -> Model:
    """The model in the library and on the device of X."""
    if model.coef.ndim > 2 and X.ndim > 2:
        check_members(X, model.coef, "X", "the fit")
    return adopt(backend, model, X)


def _check_narrowing(table: Table, given: Model, model: Model) -> None:
    backend = table.backend
    if not model.design.terms or model.anchor is None or backend.traced:
        return
    narrowed = backend.eps(model.coef.dtype) > backend_of(given.coef).eps(given.coef.dtype)
    if (narrowed or model.narrowed) and backend.any(
        _cancels(table, model, 1e3, _swing(table, model))
    ):
        raise ValueError(
            "In float32 the terms of this fit cancel to nothing, and there is no float64: the device "
            "lacks it, or the fit was converted. Predict in float64, or fit again with centred "
            "columns or with Polynomial's center=."
        )


def _anchored_if_needed(table: Table, model: Model) -> Model:
    """Measuring from the anchor costs a copy of each block, so a large table first asks."""
    backend = table.backend
    if model.anchor is None or backend.traced or table.is_small or table.is_stand_in:
        return model
    if table.dtype != table.precision:  # the intercept has fewer digits than the level
        return model
    cancels = _cancels(
        table._replace(X=None, y=None, weights=None),
        model,
        backend.eps(table.precision) ** -0.25,
        0.0,
    )
    return model if backend.any(cancels) else model._replace(anchor=None)


def _plane(table: Table, model: Model) -> tuple[Table, Plane]:
    backend = table.backend
    if model.anchor is None:
        return table, Plane(model.coef, model.intercept)
    centre = backend.cast(backend.detach(model.anchor.origin), table.dtype)
    origin, level, coef, intercept, here, new_coef, new_intercept = [
        backend.upcast(array) for array in (*backend.detach(model.anchor), centre, *model[:2])
    ]
    # The level only restores what rounding took. If it says more, its arrays have been changed.
    plain, xp = intercept + origin @ coef, backend.xp
    rounding = (
        64
        * backend.eps(model.anchor.coef.dtype)
        * (xp.abs(intercept) + xp.abs(origin) @ xp.abs(coef))
    )
    level = xp.where(xp.abs(level - plain) <= rounding, level, plain)
    level = level + (here - origin) @ coef + here @ (new_coef - coef) + (new_intercept - intercept)
    return table._replace(centre=Pair(centre, None)), Plane(model.coef, level)


@kernel
def _cancels(table: Table, model: Model, factor: float, swing: Array) -> Array:
    """Whether at the anchor, the terms of X·coef are `factor` times the prediction plus `swing`."""
    backend, anchor = table.backend, model.anchor
    assert anchor is not None
    terms = backend.norm(backend.upcast(anchor.origin).mT * backend.upcast(model.coef))
    return terms > factor * (backend.xp.abs(_plane(table, model)[1].level) + swing)


@kernel
def _swing(table: Table, model: Model) -> Array:
    """How far the predictions stray from that at the anchor."""
    backend, (table, plane) = table.backend, _plane(table._replace(y=None), model)
    flat = Plane(plane.coef, 0 * plane.level)
    return table.reduce(
        lambda block: largest_present(backend, fitted(table, block, flat), block.weights),
        backend.xp.maximum,
    )


@kernel
def _predict(table: Table, model: Model) -> tuple[Array, Array]:
    """The predictions, and whether any is not finite."""
    backend = table.backend
    table, plane = _plane(table, model)
    if (
        model.anchor is None
        and not table.terms
        and table.X.dtype == table.dtype
        and hasattr(table.X, "mT")
    ):
        table = table._replace(whole=True)  # nothing is copied, so one product is fastest
    values = table.map(lambda block: backend.cast(fitted(table, block, plane), table.precision))
    return values, ~backend.xp.isfinite(backend.xp.sum(values[..., :1]))


@kernel
def mean_squares(table: Table, model: Model) -> Array:
    """The weighted mean of the squared errors, (..., 1, k)."""
    backend = table.backend
    table, plane = _plane(table, model)

    def squares(block: Block) -> Array:
        residual = fitted(table, block, plane) - block.y
        return backend.products.column_dots(block.weighted(residual), residual)

    copies = 1 + math.prod(model.intercept.shape) // table.width
    return table.reduce(squares, copies=copies) / table.present


@kernel
def _cost(table: Table, model: Model) -> Array:
    backend = table.backend
    penalty = model.penalty.cost(backend, backend.upcast(model.coef))
    return backend.sum(mean_squares(table, model) / 2 + penalty, -1)


def _locate_targets(table: Table) -> tuple[Array, Array, Array]:
    """A shift and a scale with which no square of y cancels or overflows, and the range of y."""
    backend, xp = table.backend, table.backend.xp
    targets = table._replace(
        X=table.y,
        terms=(),
        width=table.y.shape[-1],
        y=None,
        offset=table.offset and Pair(table.offset.y, None),
    )

    def ends(block: Block) -> tuple[Array, Array]:
        upper = lower = block.x
        if block.weights is not None:
            upper, lower = [
                xp.where(block.weights != 0, block.x, end) for end in (-math.inf, math.inf)
            ]
        return backend.max(upper), -xp.min(lower, axis=-2, keepdims=True)

    high, minus_low = targets.reduce(ends, xp.maximum)
    unit = backend.power_of_two(xp.maximum(high, minus_low))
    mean = (
        targets.reduce(lambda block: backend.products.column_sums(block.x, block.weights))
        / table.present
    )
    # If the sum has overflowed, the middle of the range serves.
    middle = xp.where(xp.isfinite(mean), backend.cast(mean, table.dtype), high / 2 - minus_low / 2)
    return middle, unit, high + minus_low


@kernel
def _score(table: Table, model: Model) -> Array:
    backend, xp = table.backend, table.backend.xp
    middle, unit, spread = _locate_targets(backend.detach(table))
    table, plane = _plane(table, model)

    def sums(block: Block) -> tuple[Array, Array, Array]:
        residual, offset = (fitted(table, block, plane) - block.y) / unit, (block.y - middle) / unit
        weighted = block.weighted(offset)
        squares = backend.products.column_dots(block.weighted(residual), residual)
        return (
            squares,
            backend.products.column_dots(weighted, offset),
            backend.products.column_sums(weighted),
        )

    residual, square, mean = [total / table.present for total in table.reduce(sums)]
    variance = square - mean * mean
    rounding = (target_rounding(table) * backend.upcast(middle / unit)) ** 2
    # A rare step makes a small variance, but is no rounding.
    steps = backend.upcast(spread / unit) ** 2 > CLEAR_OF_ROUNDING**2 * rounding
    constant = (variance <= 0) | ((variance <= rounding / 16) & ~steps)
    matched = xp.where(xp.isfinite(residual), backend.upcast(residual <= 256 * rounding), residual)
    scores = xp.where(constant, matched, 1 - residual / xp.where(constant, 1.0, variance))
    return backend.sum(scores, -1) / scores.shape[-1]
