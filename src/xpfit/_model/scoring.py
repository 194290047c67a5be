"""The cost and R² of a fitted model on new rows: arrays, or chunks that are read once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from xpfit._backend import Backend, adopt, backend_of, kernel, map_arrays
from xpfit._data.chunks import in_chunk, is_stream, numbered, refuse_weights
from xpfit._data.dask import Blocks, is_dask
from xpfit._data.dataset import Dataset
from xpfit._data.faults import NoRows, raise_on_bad_value, refuse_stack
from xpfit._data.patterns import OPTION, PER_TARGET, Patterns, read_patterns
from xpfit._data.read import read_data
from xpfit._data.weights import check_total
from xpfit._inputs.factors import Name, with_gaps
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING
from xpfit._matrix import Dense
from xpfit._model import tally
from xpfit._model.prediction import (
    Anchor,
    Model,
    given_factors,
    given_targets,
    predicted_dtype,
    prepare,
    row_effects,
)
from xpfit._model.tally import Tally
from xpfit._types import Array, HostArray, Operand, given

#: In roundings of y: a deviation that storing a constant leaves, and an error that still matches it.
_CONSTANT_ROUNDINGS, _MATCHING_ROUNDINGS = 1 / 4, 16


class _Metric(NamedTuple):
    measure: Callable[[Dataset, Model], Tally]
    finish: Callable[[Backend, Tally, Model], Array]


def cost(model: Model, rows: tuple[Any, Any, Any], missing: Any, absorb: Any) -> Array:
    """`rows` are X, y and the weights."""
    if missing == PER_TARGET:
        return sum(_by_pattern(cost, model, rows, absorb)[1])  # type: ignore[return-value]
    return _evaluate(_Metric(tally.of_errors, _cost), model, rows, missing, absorb)


def score(
    model: Model, rows: tuple[Any, Any, Any], missing: Any, absorb: Any, per_target: bool
) -> Array:
    if missing == PER_TARGET:
        patterns, each = _by_pattern(functools.partial(score, per_target=True), model, rows, absorb)
        scores = each[0] if patterns is None else patterns.joined(each)
        return scores if per_target else backend_of(scores).xp.mean(scores, axis=-1)
    metric = _Metric(tally.of_errors_and_targets, _scores if per_target else _mean_score)
    return _evaluate(metric, model, rows, missing, absorb)


def _by_pattern(
    measure: Callable[..., Array], model: Model, rows: tuple[Any, Any, Any], absorb: Any
) -> tuple[Patterns | None, list[Array]]:
    """For each set of targets that lack the same rows."""
    X, y, weights = rows
    if is_dask(X) or is_stream(X, y):
        raise TypeError(f"{OPTION} needs the rows in an array or a frame, not chunks or Dask.")
    y, labels = given_targets(model, X, y), given_factors(model, absorb, X)
    patterns, n_targets = read_patterns(X, y, weights, model.spec, True), model.coef.shape[-1]
    if patterns is None or patterns.y.shape[-1] != n_targets:
        return None, [measure(model, rows, "drop", absorb)]
    model, absorb = adopt(patterns.backend, model, patterns.y), labels if absorb is None else absorb

    def of_targets(targets: HostArray) -> Array:
        def own[T](tree: T) -> T:
            """An array with one column is shared by all targets."""
            return map_arrays(
                lambda one: one if one.shape[-1] == 1 else patterns.select(one, targets), tree
            )

        anchor = model.anchor and Anchor(model.anchor.origin, *own(model.anchor[1:]))
        coef, intercept, penalty, effects = own(
            (model.coef, model.intercept, model.penalty, model.effects)
        )
        part = Model(coef, intercept, anchor, penalty, model.spec, model.narrowed, effects)
        return measure(part, (patterns.X, own(patterns.y), weights), "drop", absorb)

    return patterns, list(map(of_targets, patterns.sets))


@kernel
def _cost(backend: Backend, found: Tally, model: Model) -> Array:
    penalty = model.penalty.value(backend, backend.upcast(model.coef))
    return backend.sum(found.squares / 2 + penalty, -1)[..., 0, 0]


@kernel
def _mean_score(backend: Backend, found: Tally, model: Model) -> Array:
    return backend.xp.mean(_scores(backend, found, model), axis=-1)


@kernel
def _scores(backend: Backend, found: Tally, model: Model) -> Array:
    xp, residual, targets = backend.xp, found.squares, given(found.targets)
    rounding = (targets.eps * targets.middle) ** 2
    # A rare step makes a small variance, but is no rounding.
    has_step = (targets.high - targets.low) ** 2 > CLEAR_OF_ROUNDING**2 * rounding
    constant = (targets.variance <= 0) | (is_rounding(targets.variance, rounding) & ~has_step)
    matched = backend.upcast(residual <= _MATCHING_ROUNDINGS**2 * rounding)
    matched = xp.where(xp.isfinite(residual), matched, residual)
    scores = xp.where(constant, matched, 1 - residual / xp.where(constant, 1.0, targets.variance))
    return scores[..., 0, :]


def is_rounding(variance: Array, rounding: Operand) -> Array:
    """Whether a target is constant but for its `rounding`, which is squared too."""
    return variance <= _CONSTANT_ROUNDINGS**2 * rounding


def _evaluate(
    metric: _Metric, model: Model, rows: tuple[Any, Any, Any], missing: Any, absorb: Any
) -> Array:
    X, y, weights = rows
    if is_dask(X) or is_stream(X, y):
        given_factors(model, None, X)
        return _of_chunks(metric, model, X, y, weights, missing)
    labels = given_factors(model, absorb, X, y=y, sample_weight=weights)
    rows = X, (y := given_targets(model, X, y)), weights
    backend = backend_of(X, y, weights, model)
    with backend.full_precision():
        data, model = _read(backend, model, rows, missing, labels=labels)
        effects = None if labels is None else row_effects(data, model, labels)
        value, is_finite = _of_dataset(data, model, metric, effects)
        if not backend.traced and not backend.all(is_finite):
            raise_on_bad_value(data, model.spec)
        return backend.as_result(value)


def _read(
    backend: Backend,
    model: Model,
    rows: tuple[Any, ...],
    missing: Any,
    comparable: bool = False,
    labels: dict[Name, Any] | None = None,
) -> tuple[Dataset, Model]:
    X, y, weights = rows
    columns = [] if labels is None or missing != "drop" else list(labels.values())
    gaps = with_gaps(columns) if columns else None
    data, *_ = read_data(
        backend, X, y, weights, model.spec, True, missing, gaps, comparable, pads=labels is None
    )
    if (n_targets := data.dims.n_targets) != model.coef.shape[-1]:
        raise ValueError(f"y has {n_targets} targets, but the fit has {model.coef.shape[-1]}.")
    return prepare(data, model)


@kernel
def _of_dataset(
    data: Dataset, model: Model, metric: _Metric, effects: Array | None
) -> tuple[Array, Array]:
    backend, found = data.backend, metric.measure(data, model)
    if effects is not None:  # they change the errors, but not the spread of y
        y = backend.upcast(given(data.y).to_dense(backend)) - effects
        squares = tally.of_errors(replace(data.upcast(), y=Dense(y)), model).squares
        found = found._replace(squares=squares / (found.targets.unit**2 if found.targets else 1.0))
    value = metric.finish(backend, found, model)
    return backend.cast(value, predicted_dtype(data, model)), backend.xp.isfinite(value)


class _Part(NamedTuple):
    found: Tally
    is_widest: bool


def _of_chunks(metric: _Metric, model: Model, X: Any, y: Any, weights: Any, missing: Any) -> Array:
    measure = functools.partial(_of_chunk, metric, model, missing)
    if is_dask(X):
        [total] = Blocks(X, y, weights).reduce(measure, _joined)
    else:
        refuse_weights(weights)
        total = None
        for number, chunk in numbered(X):
            with in_chunk(number):
                total = _joined([total, measure(*chunk)])
    if total is None:
        raise ValueError("There are no rows to score. A generator that was read before is empty.")
    backend = backend_of(total.found.squares, total.found, model)
    if not backend.traced:
        check_total(float(backend.xp.max(backend.detach(total.found.weight))))
    with backend.full_precision():
        value = metric.finish(backend, total.found, adopt(backend, model, total.found.squares))
    value = value if total.is_widest else backend.cast(value, backend.xp.float32)
    return backend.as_result(value)


def _of_chunk(metric: _Metric, model: Model, missing: Any, *rows: Any) -> _Part | None:
    backend = backend_of(*rows, model)
    with backend.full_precision():
        try:
            data, model = _read(backend, model, rows, missing, comparable=True)
        except NoRows:
            return None
        refuse_stack(data, "A chunk")
        found = metric.measure(data, model)
        if not backend.traced and not backend.all(backend.xp.isfinite(found.squares)):
            raise_on_bad_value(data, model.spec)
    return _Part(found, predicted_dtype(data, model) == backend.accum_dtype)


def _joined(parts: list[_Part | None]) -> _Part | None:
    """On the device of the first."""
    if not (present := [part for part in parts if part is not None]):
        return None
    beside = present[0].found.squares
    backend = backend_of(beside, tuple(present))
    with backend.full_precision():
        each = [adopt(backend, part.found, beside) for part in present]
        found = functools.reduce(functools.partial(tally.merge, backend), each)
    return _Part(found, any(part.is_widest for part in present))
