"""A fitted model on new rows.

X·coef + intercept cancels where the columns are far from zero. So a fit keeps an anchor: a point near
the middle of its rows, and its value there. Predictions are measured from that where it matters.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xpfit._backend import adopt, backend_of, batch_shape, kernel
from xpfit._data.coordinates import Coordinates, Params
from xpfit._data.dataset import Dataset, Weights
from xpfit._data.faults import raise_on_bad_value, refuse_stack
from xpfit._data.read import check_batches, read_inputs
from xpfit._data.spec import ModelSpec
from xpfit._inputs.arrays import result_dtype
from xpfit._inputs.factors import Name, codes_among, split_factors, with_gaps
from xpfit._inputs.limits import check_size
from xpfit._linalg.tolerances import Precision
from xpfit._objective.penalty import Penalty
from xpfit._solvers.base import Outcome
from xpfit._types import Array, DType, Operand, given

#: An anchor's value may differ from what its own arrays give by this many of their roundings.
_ANCHOR_ROUNDINGS = 64
#: Terms this many times their sum leave fewer than four digits of float32.
_FATAL_CANCELLATION = 1e3


class Anchor(NamedTuple):
    """A point, and the prediction there by these coefficients and this intercept."""

    origin: Array
    value: Array
    coef: Array
    intercept: Array


class Model(NamedTuple):
    """A fit with both matrix axes on every array."""

    coef: Array
    intercept: Array
    anchor: Anchor | None
    penalty: Penalty
    spec: ModelSpec
    #: Whether it was fitted in float64 and has been rounded to float32.
    narrowed: bool = False
    #: Those of all absorbed factors, one below the other: (..., levels, k).
    effects: Array | None = None


def model_of(outcome: Outcome, spec: ModelSpec) -> Model:
    ((coef, centred), intercept, *_), origin, penalty = outcome
    anchor = None if origin is None else Anchor(origin, centred, coef, intercept)
    return Model(coef, intercept, anchor, penalty, spec)


def given_factors(model: Model, absorb: Any, X: Any, **beside: Any) -> dict[Name, Any] | None:
    """The labels of new rows, which a fit needs if and only if it has absorbed factors."""
    factors, formula = model.spec.absorbed, model.spec.formula
    if factors and absorb is None and formula is not None and formula.syntax.absorbed:
        absorb = formula.labels(X)
    if factors and absorb is None:
        raise TypeError(
            f"This fit has absorbed {', '.join(map(str, factors))}, so it needs the labels of the new "
            "rows: pass absorb= to predict, score or cost, with the rows in an array or a frame."
        )
    if absorb is not None and not factors:
        raise TypeError("absorb is given, but this fit has absorbed no factor.")
    return None if absorb is None else split_factors(absorb, X=X, **beside)


def given_targets(model: Model, X: Any, y: Any) -> Any:
    """A formula finds them in the frame."""
    if y is None and model.spec.formula is None:
        raise TypeError("y is None. Give the rows and their targets.")
    return given(model.spec.formula).targets(X) if y is None else y


def row_effects(data: Dataset, model: Model, labels: dict[Name, Any]) -> Array:
    """The sum of the effects of each row's levels."""
    backend, factors, start = data.backend, model.spec.absorbed, 0
    refuse_stack(data.on_one_device("absorb="), "absorb=")
    terms = []
    for factor, codes in zip(
        factors, codes_among(factors, labels, data.present_rows()), strict=True
    ):
        terms.append(backend.take_rows(given(model.effects), backend.from_host(codes + start)))
        start += len(factor.labels)
    return sum(terms[1:], terms[0])


def predicted_dtype(data: Dataset, model: Model) -> DType:
    """The wider of the rows' type and the fit's."""
    accum = data.backend.accum_dtype
    return accum if result_dtype(data.backend, model.coef) == accum else data.precision.result


def predict(
    model: Model, X: Any, flat: bool = False, absorb: Any = None, missing: str = "raise"
) -> Array:
    """Without the axis of the targets, if `flat`."""
    backend, labels = backend_of(X, model), given_factors(model, absorb, X)
    with backend.full_precision():
        data, model = prepare(read_inputs(backend, X, model.spec), model)
        shape = (*batch_shape(data.X, model.coef), data.dims.n_rows, model.coef.shape[-1])
        if data.dims.n_rows == 0:
            return _released(data, backend.full(shape, 0, data.precision.result), flat)
        remedy = "Predict fewer rows, or with fewer fits"
        check_size(backend, math.prod(shape), "The predictions", remedy, copies=1)
        values, is_spoiled = _predict(data, model, flat)
        if missing == "nan":
            data = _without_incomplete_rows(data, labels)
            is_complete = given(data.weights).values
            values = backend.xp.where(
                is_complete[..., 0] if flat else is_complete, values, math.nan
            )
        if not backend.traced and backend.any(is_spoiled):
            raise_on_bad_value(data, model.spec)
        if labels is not None and data.present_rows().any():
            effects = row_effects(data, model, labels)
            values = backend.cast(values + (effects[..., 0] if flat else effects), values.dtype)
        return _released(data, values, flat) if data.dims.is_sharded else values


def _without_incomplete_rows(data: Dataset, labels: dict[Name, Any] | None) -> Dataset:
    """They become absent, so that only faults in the others are raised."""
    backend, inputs = data.backend, data.on_one_device('missing="nan"').inputs_alone()
    is_complete = ~inputs.map(lambda block: block.any_in_row(backend.xp.isnan))
    if labels is not None and len(gaps := with_gaps(list(labels.values()))) == data.dims.n_rows:
        is_complete = is_complete & backend.from_host(gaps[:, None] == 0)
    weights = Weights(is_complete, backend.full((1, 1), 1), backend.count(is_complete), True)
    return replace(data, weights=weights)


def _released(data: Dataset, values: Array, flat: bool) -> Array:
    values = data.shards.release(values, data.dims.n_rows)
    return values[..., 0] if flat else values


@kernel
def _predict(data: Dataset, model: Model, flat: bool) -> tuple[Array, Array]:
    """The predictions, and whether any is not finite."""
    backend, (rows, params) = data.backend, anchored(data, model)
    if rows.is_read_in_place:
        values = rows.block().predict(params)
        values = backend.cast(values, data.precision.result)
    else:
        values = rows.map(lambda block: backend.cast(block.predict(params), data.precision.result))
    xp, first = backend.xp, values[..., 0]
    if data.dims.is_sharded:
        return values, ~xp.isfinite(data.shards.reduce(xp.sum, backend.moveaxis(first, -1, 0)))
    return first if flat else values, ~xp.isfinite(xp.sum(first))


def prepare(data: Dataset, given_model: Model) -> tuple[Dataset, Model]:
    """The model on the rows' device, and both as its predictions need them."""
    backend, accum = data.backend, data.backend.accum_dtype
    if given_model.coef.ndim > 2 and data.dims.x_batch:
        check_batches(data.X.shape, given_model.coef.shape, "X", "the fit")
    data.shards.refuse_derivatives((data, given_model))
    model = adopt(backend, given_model, data.X.any_array)
    if predicted_dtype(data, model) != data.precision.result:
        data = replace(data, precision=Precision(backend, accum, accum))
    if backend.may_differentiate(data):
        data = replace(data, in_one_block=True)
    if model.anchor is None or backend.traced:
        return data, model
    if model.spec.terms and data.dims.n_rows:
        _check_narrowing(data, given_model, model)
    # Measuring from the anchor costs a copy of each block, so a large dataset first asks. In wider
    # arithmetic it is always needed, since the intercept has fewer digits than the anchor's value.
    if data.dims.is_small or data.precision.working != data.precision.result:
        return data, model
    factor = data.precision.eps**-0.25  # a quarter of the digits
    cancels = _cancels(data.precision, model, factor, 0.0)
    return data, model if backend.any(cancels) else model._replace(anchor=None)


def _check_narrowing(data: Dataset, given_model: Model, model: Model) -> None:
    backend = data.backend
    given_eps = backend_of(given_model.coef).eps(given_model.coef.dtype)
    if not model.narrowed and backend.eps(model.coef.dtype) <= given_eps:
        return
    if backend.any(_cancels(data.precision, model, _FATAL_CANCELLATION, _swing(data, model))):
        raise ValueError(
            "In float32 the terms of this fit cancel to nothing, and there is no float64: the device "
            "lacks it, or the fit was converted. Predict in float64, or fit again with centred "
            "columns or with Polynomial's center=."
        )


def anchored(data: Dataset, model: Model) -> tuple[Dataset, Params]:
    """The rows and the model, both about its anchor if it has one."""
    shift, params = about_anchor(data.precision, model)
    return data if shift is None else data.in_coordinates(Coordinates(x_shift=shift)), params


def about_anchor(precision: Precision, model: Model) -> tuple[Array | None, Params]:
    """The point nearest to the anchor that the working dtype holds, and the params about that."""
    backend, xp = precision.backend, precision.backend.xp
    if model.anchor is None:
        return None, Params(model.coef, model.intercept)
    origin, value, coef, intercept = map(backend.upcast, backend.detach(model.anchor))
    here = precision.rounded(origin)
    # The value only restores what rounding took. If it says more, its arrays have been changed.
    plain = intercept + origin @ coef
    terms = xp.abs(intercept) + xp.abs(origin) @ xp.abs(coef)
    rounding = _ANCHOR_ROUNDINGS * backend.eps(model.anchor.coef.dtype) * terms
    value = xp.where(xp.abs(value - plain) <= rounding, value, plain)
    value = value if here is origin else value + (here - origin) @ coef
    value = value + here @ (backend.upcast(model.coef) - coef)
    return here, Params(model.coef, value + (backend.upcast(model.intercept) - intercept))


@kernel
def _cancels(precision: Precision, model: Model, factor: float, swing: Operand) -> Array:
    """Whether at the anchor, the terms of X·coef are `factor` times the prediction plus `swing`."""
    backend, (origin, params) = precision.backend, about_anchor(precision, model)
    terms = backend.norm(given(origin).mT * backend.upcast(model.coef))
    return terms > factor * (backend.xp.abs(params.centred_intercept) + swing)


@kernel
def _swing(data: Dataset, model: Model) -> Array:
    """How far the predictions stray from that at the anchor."""
    rows, (coef, centred) = anchored(data.without_targets(), model)
    slopes = Params(coef, 0 * centred)
    return rows.reduce(lambda block: block.largest(block.predict(slopes)), data.backend.xp.maximum)
