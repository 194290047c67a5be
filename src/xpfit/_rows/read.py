"""From a caller's arguments to a table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, kernel
from xpfit._features.design import Design, bind_terms
from xpfit._features.function import Function
from xpfit._inputs.arrays import as_matrix, read_array, read_host, result_dtype
from xpfit._inputs.options import check_choice, check_flag
from xpfit._rows.faults import raise_on_bad_value, raise_on_bad_weight
from xpfit._rows.table import Table
from xpfit._types import Array


class Data(NamedTuple):
    table: Table
    design: Design
    #: Whether y came without an axis for its targets.
    flat: bool


def read_data(
    backend: Backend,
    X: Any,
    y: Any,
    weights: Any = None,
    features: Any = (),
    intercept: bool = True,
    missing: str = "raise",
) -> Data:
    """Check shapes, types and weights. Bad values show later, in the first pass over the rows.

    `features` may be the design of an earlier fit, which X must then match.
    """
    check_choice("missing", missing, ("raise", "drop"))
    X = as_matrix(read_array(backend, X, "X"))
    if 0 in X.shape:
        lacking = "rows" if X.shape[-2] == 0 else "columns" if X.shape[-1] == 0 else "members"
        raise ValueError(f"X has no {lacking}: its shape is {tuple(X.shape)}.")
    typed = not isinstance(y, (list, tuple))  # a list takes the type of X
    y = read_array(backend, y, "y", X)
    precision = result_dtype(backend, X, y) if typed else result_dtype(backend, X)
    flat = y.ndim < X.ndim
    y = _beside(X, y, "y", flat)
    design = read_design(backend, X, features, precision)
    table = Table(
        backend,
        X,
        y,
        design.terms,
        design.width,
        precision,
        backend.working(precision),
        check_flag("fit_intercept", intercept),
        float(X.shape[-2]),
    )
    if weights is not None:
        weights = _read_weights(backend, weights, X)
        if weights.ndim == 1:
            weights = weights[(None,) * (X.ndim - 2) + (...,)]
        weights = _beside(X, weights, "sample_weight", weights.ndim < X.ndim)
        if weights.shape[-1] != 1:
            raise ValueError(f"sample_weight has shape {tuple(weights.shape)}. Give one per row.")
        check_members(y, weights, "y", "sample_weight")
    if missing == "drop":
        weights = _without_missing(table, design, weights)
    if weights is not None:
        table = with_weights(table, weights)
    if table.dtype != backend.wide and table.is_small:
        table = table.widened()
    functions = [term for term in table.terms if isinstance(term, Function)]
    if functions and (table.is_small or any(term.live for term in functions)):
        table = table.materialised()  # as plain arrays they can be compiled and differentiated
    return Data(table, design, flat)


def read_design(backend: Backend, X: Array, features: Any, dtype: Any) -> Design:
    if not isinstance(features, Design):
        return Design(X.shape[-1], bind_terms(features, None, backend, X, dtype))
    if X.shape[-1] != features.inputs:
        raise ValueError(
            f"X has {X.shape[-1]} columns, but the fit has {features.inputs} inputs. "
            f"A single row needs the shape (1, {features.inputs})."
        )
    return features


def _read_weights(backend: Backend, weights: Any, X: Array) -> Array:
    if backend.wide != backend.xp.float64 and backend_of(weights) is HOST:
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


def _beside(X: Array, other: Array, name: str, flat: bool) -> Array:
    """`other` as a matrix with the rows of X."""
    given = tuple(other.shape)
    if other.ndim not in (X.ndim - 1, X.ndim):
        raise ValueError(
            f"X has shape {tuple(X.shape)} and {name} has shape {given}: {name} needs as many axes "
            "as X, or one fewer. To share an array among problems, give it a leading axis of size 1."
        )
    other = other[..., None] if flat else other
    if other.shape[-2] != X.shape[-2]:
        raise ValueError(
            f"X has {X.shape[-2]} rows but {name} has {other.shape[-2]}: "
            f"their shapes are {tuple(X.shape)} and {given}."
        )
    if 0 in given:
        raise ValueError(f"{name} is empty: its shape is {given}.")
    if X.ndim > 2:
        check_members(X, other, "X", name)
    return other


def check_members(first: Array, second: Array, first_name: str, second_name: str) -> None:
    left, right = tuple(first.shape[:-2]), tuple(second.shape[:-2])
    if any(1 != a != b != 1 for a, b in zip(left[::-1], right[::-1], strict=False)):
        raise ValueError(
            f"The leading axes of {first_name}, {left}, and of {second_name}, {right}, "
            "do not broadcast. Each must be equal, or of size 1."
        )


@kernel
def _weigh(backend: Backend, weights: Array) -> tuple[Array, Array, Array]:
    """The mean and the count of the positive weights, and whether the weights are usable."""
    xp, rows = backend.xp, weights.shape[-2]

    def read(start: Any, count: int) -> Array:
        return backend.cast(backend.rows(weights, start, count), backend.wide)

    def extremes(start: Any, count: int) -> tuple[Array, Array]:
        block = backend.detach(read(start, count))
        return xp.max(block, axis=-2, keepdims=True), -xp.min(block, axis=-2, keepdims=True)

    def sums(start: Any, count: int) -> tuple[Array, Array]:
        block = read(start, count)
        return backend.total(block / top), backend.total(backend.cast(block > 0, backend.wide))

    top, negative = backend.reduce_blocks(extremes, rows, backend.block_bytes // 16, xp.maximum)
    total, present = backend.reduce_blocks(sums, rows, backend.block_bytes // 16)
    sound = (negative <= 0) & (total >= 1)
    return xp.where(sound, total / present * top, xp.nan), present, sound


def _without_missing(table: Table, design: Design, weights: Array) -> Array:
    """Weights that are zero for every row with a missing value."""
    backend, xp = table.backend, table.backend.xp
    flags = _flag_rows(table._replace(terms=(), width=design.inputs))
    gaps, infinite = flags[..., :1], flags[..., 1:]
    if not backend.traced and backend.any(infinite):
        raise_on_bad_value(table, design, allow_missing=True)
    gaps = gaps & ~infinite
    if weights is not None:
        weights = backend.cast(weights, backend.wide)
        weights = xp.where(gaps | xp.isnan(weights), 0.0, weights)
    elif backend.traced or backend.any(gaps):
        weights = ~gaps
    if not backend.traced and weights is not None and backend.any(backend.every(gaps)):
        raise ValueError('Every row has a missing value, so missing="drop" leaves none to fit.')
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
