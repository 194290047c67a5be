"""From a caller's arguments to a table."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend, backend_of
from xpfit._features.design import Design, make_design
from xpfit._features.function import Function
from xpfit._inputs.arrays import (
    as_matrix,
    broadcasts,
    read_array,
    read_host,
    read_matrix,
    result_dtype,
)
from xpfit._inputs.columns import Columns, Schema
from xpfit._inputs.frames import check_indexes, column_names, is_frame, read_frame
from xpfit._inputs.options import check_choice, check_flag
from xpfit._rows.faults import NoRows
from xpfit._rows.limits import check_memory
from xpfit._rows.table import Table
from xpfit._rows.weights import read_weights, with_weights, without_missing
from xpfit._types import Array

#: Up to here, float32 holds every integer.
_WHOLE_IN_FLOAT32 = 2**24
#: Rounding by this share of y's spread keeps the promise for float32.
_SURVIVING_SHARE = 1e-5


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
    labels: Any = None,
    comparable: bool = False,
) -> Data:
    """Check shapes, types and weights. Bad values show later, in the first pass over the rows.

    `features` may be the design of an earlier fit, which X must then match. Rows whose `labels`
    are missing are dropped along with the others. `comparable` keeps the scale of the weights.
    """
    check_choice("missing", missing, ("raise", "drop"))
    if backend is HOST:
        check_indexes(X=X, y=y, sample_weight=weights, groups=labels)
    known, frame = features if isinstance(features, Design) else None, None
    if backend is HOST and is_frame(X):
        frame = read_frame(X, "X", known.schema if known else None)
    X = frame or as_matrix(read_array(backend, X, "X"))
    backend.check_placement(X)
    typed = not isinstance(y, (list, tuple))  # a list takes the type of X
    targets = column_names(y)
    y = _read_targets(backend, y, X)
    if known and targets != known.targets and sorted(targets) == sorted(known.targets):
        order = [targets.index(name) for name in known.targets]
        y = backend.xp.take(y, backend.from_host(order), axis=1)
    flat = y.ndim < X.ndim
    table = _plain_table(backend, X, y, flat, typed, check_flag("fit_intercept", intercept))

    if weights is not None:
        weights = row_weights(table, weights, comparable)
    if missing == "drop":
        weights = without_missing(table, frame.schema if frame else None, weights, labels)
    if weights is not None:
        table = with_weights(table, weights)

    table, design = _with_design(table, frame, features)
    if known is None and targets:
        design = replace(design, targets=targets)
    return Data(_ready(table), design, flat)


def _read_targets(backend: Backend, y: Any, X: Array) -> Array:
    if backend.accum_dtype != backend.xp.float64 and backend_of(y) is HOST:
        y = read_host(y, "y")
        if (
            y.dtype.kind in "iu" and y.size and np.abs(y).max() >= 2**31
        ):  # they will move as float32
            _check_survival(y)
    return read_array(backend, y, "y", X)


def _check_survival(integers: Array) -> None:
    lost = np.abs(integers - integers.astype(np.float32)).max(axis=0)
    spread = integers.std(axis=0)
    if ((lost > _SURVIVING_SHARE * spread) & (spread > 0)).any():
        raise ValueError(
            "y holds integers above 2**31 that vary too little for float32, and this device has no "
            "64-bit types. Subtract a base value first, or on JAX set jax_enable_x64."
        )


def _plain_table(
    backend: Backend, X: Array, y: Array, flat: bool, typed: bool, intercept: bool
) -> Table:
    """Without weights or terms."""
    if X.shape[-2] == 0 == math.prod(y.shape):
        raise NoRows(f"X has no rows: its shape is {tuple(X.shape)}.")
    if not isinstance(X, Columns) and 0 in (*X.shape[:-2], X.shape[-1]):
        lacking = "members" if X.shape[-1] else "columns"
        raise ValueError(f"X has no {lacking}: its shape is {tuple(X.shape)}.")
    has_a_say = typed and backend.is_float(y.dtype)  # labels and counts take the type of X too
    precision = result_dtype(backend, X, y) if has_a_say else result_dtype(backend, X)
    y, dtype = _beside(X, y, "y", flat), backend.working_dtype(precision)
    table = Table(backend, X, y, (), X.shape[-1], precision, dtype, intercept, float(X.shape[-2]))
    check_memory(table, square=False)
    return table


def row_weights(table: Table, given: Any, comparable: bool) -> Array:
    X = table.X
    weights = read_weights(table.backend, given, X, comparable)
    if weights.ndim == 1:
        weights = weights[(None,) * (X.ndim - 2) + (...,)]
    weights = _beside(X, weights, "sample_weight", weights.ndim < X.ndim)
    if weights.shape[-1] != 1:
        raise ValueError(f"sample_weight has shape {tuple(weights.shape)}. Give one per row.")
    check_members(table.y, weights, "y", "sample_weight")
    return weights


def _with_design(table: Table, frame: Columns | None, features: Any) -> tuple[Table, Design]:
    """The table with its terms, and with a frame's indicators for the levels that are present."""
    backend, is_new = table.backend, not isinstance(features, Design)
    if frame is None:
        design = read_design(backend, table.X, features, table.precision)
    else:
        frame = frame.observed(table.present_rows()) if table.masked and is_new else frame
        if not frame.shape[1]:
            raise ValueError("X has no columns but categorical ones with a single level.")
        design = read_design(backend, frame, features, table.precision, frame.schema)
        if is_new and not table.intercept:
            design = design.without_intercept()
            frame = frame.recoded(design.schema or ())
        table = table._replace(X=frame.simplified())
    if design.terms or frame:
        table = table._replace(terms=design.terms, width=design.width)
        check_memory(table, square=False)
    return table, design


def _ready(table: Table) -> Table:
    """In the arithmetic that it needs, and with any plain functions called if that is better."""
    backend = table.backend
    if table.dtype != backend.accum_dtype and (
        table.is_small or _has_long_integers(backend, table.y)
    ):
        table = table.widened()
    functions = [term for term in table.terms if isinstance(term, Function)]
    if functions and (table.is_small or any(term.live for term in functions)):
        return table.materialised()  # as plain arrays they can be compiled and differentiated
    return table


def _has_long_integers(backend: Backend, y: Array) -> bool:
    """Whether it has integers that float32 may not hold."""
    xp = backend.xp
    if backend.is_float(y.dtype) or y.dtype == xp.bool or xp.iinfo(y.dtype).bits <= 16:
        return False
    if backend.traced or not xp.isdtype(y.dtype, "signed integer"):
        return True
    return backend.any((xp.max(y) > _WHOLE_IN_FLOAT32) | (xp.min(y) < -_WHOLE_IN_FLOAT32))


def read_inputs(backend: Backend, X: Any, design: Design) -> Table:
    """New rows for a fit, without targets."""
    X, schema = read_matrix(backend, X, design.schema)
    read_design(backend, X, design, None, schema)
    precision = result_dtype(backend, X)
    dtype = backend.working_dtype(precision)
    return Table(backend, X, None, design.terms, design.width, precision, dtype, True, X.shape[-2])


def read_design(
    backend: Backend, X: Array, features: Any, dtype: Any, schema: Schema | None = None
) -> Design:
    if not isinstance(features, Design):
        return make_design(features, schema, backend, X, dtype)
    if features.schema is None and any(field.levels is not None for field in schema or ()):
        raise TypeError("X has text or categorical columns, but the fit was made on plain numbers.")
    if X.shape[-1] != features.inputs:
        raise ValueError(
            f"X has {X.shape[-1]} columns, but the fit has {features.inputs} inputs. "
            f"A single row needs the shape (1, {features.inputs})."
        )
    return features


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
    if not broadcasts(left, right):
        raise ValueError(
            f"The leading axes of {first_name}, {left}, and of {second_name}, {right}, "
            "do not broadcast. Each must be equal, or of size 1."
        )
