"""From a caller's arguments to a dataset."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, is_sparse
from xpfit._backend.base import fits_int32
from xpfit._data.dataset import Dataset
from xpfit._data.faults import NoRows
from xpfit._data.limits import check_memory
from xpfit._data.padding import padded
from xpfit._data.sharded import sharded
from xpfit._data.spec import ModelSpec, read_spec
from xpfit._data.weights import checked_weights, read_weights, without_missing
from xpfit._features.function import Function
from xpfit._formula.design import Design
from xpfit._inputs.arrays import (
    as_matrix,
    broadcasts,
    read_array,
    read_host,
    read_sparse,
    result_dtype,
)
from xpfit._inputs.columns import Columns, Schema
from xpfit._inputs.frames import check_indexes, column_names, is_frame, read_frame
from xpfit._inputs.options import check_choice, check_flag
from xpfit._linalg.tolerances import Precision
from xpfit._matrix import Dense, DesignMatrix
from xpfit._matrix.base import check_kind
from xpfit._matrix.frame import Frame, matrix_of
from xpfit._matrix.sparse import Sparse
from xpfit._matrix.terms import with_terms
from xpfit._types import Array, Shape, given

#: Up to here, float32 holds every integer.
_WHOLE_IN_FLOAT32 = 2**24
#: Rounding by this share of y's spread keeps the promise for float32.
_SURVIVING_SHARE = 1e-5
#: Terms make each block of a sparse X dense. Beyond this many columns that would dwarf all else.
_MOST_MADE_DENSE = 2**13


class Read(NamedTuple):
    data: Dataset
    spec: ModelSpec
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
    pads: bool = False,
) -> Read:
    """Check shapes, types and weights. Bad values show later, in the first pass over the rows.

    `features` may be the spec of an earlier fit, which X must then match. Rows whose `labels`
    are missing are dropped along with the others. `comparable` keeps the scale of the weights.
    A caller that takes only sums over the rows may say that it `pads` them with absent ones.
    """
    check_choice("missing", missing, ("raise", "drop"))
    check_flag("fit_intercept", intercept)
    if backend is HOST:
        check_indexes(X=X, y=y, sample_weight=weights, groups=labels)
    known = features if isinstance(features, ModelSpec) else None
    inputs, columns = _read_matrix(backend, X, known)
    names = column_names(y)
    y, precision = _checked_targets(backend, inputs, y, names, known)
    flat = y.ndim < len(inputs.shape)
    if weights is not None:
        weights = row_weights(
            backend, inputs, (*y.shape, 1) if flat else y.shape, weights, comparable
        )
    if pads and (filled := padded(backend, inputs, y, weights)):
        is_final = weights is None and missing != "drop"
        data = Dataset(precision, filled.X, Dense(filled.y), filled.weights if is_final else None)
        weights = None if is_final else filled.weights.values
    else:
        data = _placed(Dataset(precision, inputs, Dense(y[..., None] if flat else y)))
    check_memory(backend, data.dims, gram=False)
    if weights is not None:
        weights = data.shards.hold(weights)
    if missing == "drop":
        weights = without_missing(data, _schema(columns), weights, labels)
    if weights is not None:
        data = replace(data, weights=checked_weights(data, weights))
    data, spec = _with_features(data, columns, features, intercept)
    if known is None and names:
        spec = replace(spec, targets=names)
    return Read(_ready(data, spec), spec, flat)


def read_inputs(backend: Backend, X: Any, spec: ModelSpec) -> Dataset:
    """New rows for a fit, without targets."""
    inputs, columns = _read_matrix(backend, X, spec)
    data = _placed(Dataset(_precision(backend, inputs), inputs))
    if not data.shards.is_certain:  # one product leaves the rows where the compiler has them
        data = Dataset(data.precision, inputs, in_one_block=True)
    read_spec(spec, _schema(columns), data)
    if not spec.terms:
        return data
    data = _with_terms(data, columns, spec)
    has_function = any(isinstance(term, Function) for term in spec.terms)
    return data.materialised() if has_function and data.dims.is_sharded else data


def _placed(data: Dataset) -> Dataset:
    """As a sharded dataset, if its rows are split among devices."""
    if data.backend is HOST:
        return data
    shards = data.backend.shards_of(data.X.any_array, None if data.y is None else data.y.any_array)
    if shards is None:
        return data
    if isinstance(data.X, Dense) and not data.dims.batch:
        return sharded(data, shards)
    if shards.is_certain:
        raise ValueError(
            f"{type(data.X).__name__} holds sharded arrays. Only a plain X may be sharded."
        )
    return data


def _read_matrix(
    backend: Backend, X: Any, known: ModelSpec | None
) -> tuple[DesignMatrix, Columns | None]:
    """The inputs, and their columns if they are a frame's."""
    if type(X) is not np.ndarray and isinstance(X, DesignMatrix):
        return check_kind(backend, X), None
    if known is not None and known.formula is not None and not isinstance(X, Columns):
        X = known.formula.columns(X)
    if isinstance(X, Columns):
        return matrix_of(X), X
    if backend is HOST and is_frame(X):
        columns = read_frame(X, "X", None if known is None else known.schema)
        return matrix_of(columns), columns
    if type(X) is not np.ndarray and is_sparse(X):
        return Sparse(read_sparse(backend, X), X.dtype), None
    return Dense(as_matrix(read_array(backend, X, "X"))), None


def _schema(columns: Columns | None) -> Schema | None:
    return None if columns is None else columns.schema


def _precision(backend: Backend, X: DesignMatrix, *others: Array) -> Precision:
    result = result_dtype(backend, X, *others)
    # Sparse products spend their time on the indices, so narrow values would save little.
    working = backend.accum_dtype if X.row_entries else backend.working_dtype(result)
    return Precision(backend, result, working)


def _checked_targets(
    backend: Backend, X: DesignMatrix, given_y: Any, names: tuple[str, ...], known: ModelSpec | None
) -> tuple[Array, Precision]:
    y = _read_targets(backend, given_y, X.any_array)
    shape = tuple(X.shape)
    if known and names != known.targets and sorted(names) == sorted(known.targets):
        order = [names.index(name) for name in known.targets]
        y = backend.xp.take(y, backend.from_host(order), axis=1)
    if shape[-2] == 0 == math.prod(y.shape):
        raise NoRows(f"X has no rows: its shape is {shape}.")
    if 0 in (*shape[:-2], shape[-1]) and not isinstance(X, Frame):
        raise ValueError(
            f"X has no {'problems' if shape[-1] else 'columns'}: its shape is {shape}."
        )
    # A list takes the type of X, and so do labels and counts.
    has_a_say = not isinstance(given_y, (list, tuple)) and backend.is_float(y.dtype)
    precision = _precision(backend, X, y) if has_a_say else _precision(backend, X)
    _check_beside(shape, tuple(y.shape), "y")
    return y, precision


def _read_targets(backend: Backend, y: Any, beside: Array) -> Array:
    if backend.accum_dtype != backend.xp.float64 and backend_of(y) is HOST:
        y = read_host(y, "y")
        if y.dtype.kind in "iu" and not fits_int32(y):  # they will move as float32
            lost = np.abs(y - y.astype(np.float32)).max(axis=0)
            spread = y.std(axis=0)
            if ((lost > _SURVIVING_SHARE * spread) & (spread > 0)).any():
                raise ValueError(
                    "y holds integers above 2**31 that vary too little for float32, and this device "
                    "has no 64-bit types. Subtract a base value first, or on JAX set jax_enable_x64."
                )
    return read_array(backend, y, "y", beside)


def row_weights(
    backend: Backend, X: DesignMatrix, y_shape: Shape, value: Any, comparable: bool
) -> Array:
    """As a column."""
    shape, weights = tuple(X.shape), read_weights(backend, value, X.any_array, comparable)
    if weights.ndim == 1 and len(shape) > 2:
        weights = weights[(None,) * (len(shape) - 2) + (...,)]
    _check_beside(shape, tuple(weights.shape), "sample_weight")
    weights = weights[..., None] if weights.ndim < len(shape) else weights
    if weights.shape[-1] != 1:
        raise ValueError(f"sample_weight has shape {tuple(weights.shape)}. Give one per row.")
    check_batches(y_shape, weights.shape, "y", "sample_weight")
    return weights


def _with_features(
    data: Dataset, columns: Columns | None, features: Any, intercept: bool
) -> tuple[Dataset, ModelSpec]:
    """With its terms, and with a frame's indicators for the levels that are present."""
    is_new = not isinstance(features, ModelSpec)
    if columns is None:
        spec = read_spec(features, None, data)
        return _with_terms(data, None, spec) if spec.terms else data, spec
    if data.has_absent_rows and is_new:
        columns = columns.observed(data.present_rows())
        data = replace(data, X=matrix_of(columns))
    if not columns.n_columns:
        raise ValueError("X has no columns but categorical ones with a single level.")
    spec = read_spec(features, columns.schema, data)
    if is_new and isinstance(columns, Design):  # whose transforms of y may have learned anew
        spec = replace(spec, targets=columns.target_names, formula=columns.formula)
        data = replace(data, y=Dense(columns.y.reshape(columns.n_rows, -1)))
    elif is_new and not intercept:
        spec = spec.without_intercept()
        columns = columns.recoded(spec.schema or ())
    is_as_read = not spec.terms and columns.n_columns == data.dims.n_features
    return data if is_as_read else _with_terms(data, columns, spec), spec


def _with_terms(data: Dataset, columns: Columns | None, spec: ModelSpec) -> Dataset:
    X = with_terms(data.X, spec.terms) if columns is None else matrix_of(columns, spec.terms)
    if data.dims.is_sparse and X.row_entries is None and spec.inputs > _MOST_MADE_DENSE:
        raise ValueError(
            f"These features would make all {spec.inputs:,} sparse columns of X dense. Add their "
            "columns to X beforehand."
        )
    data = replace(data, X=X)
    check_memory(data.backend, data.dims, gram=False)
    return data


def _ready(data: Dataset, spec: ModelSpec) -> Dataset:
    """In the arithmetic that it needs, and with plain functions called now if that is better."""
    if data.dims.is_sparse:
        if data.densely().dims.is_small:
            data = data.densely().materialised()
        elif data.X.is_whole:
            data = data.materialised()
    is_small = data.dims.is_small
    if not data.precision.is_widest and (is_small or _has_long_integers(data)):
        data = data.upcast()
    functions = [term for term in spec.terms if isinstance(term, Function)]
    if functions and (is_small or data.dims.is_sharded or any(term.live for term in functions)):
        return data.materialised()  # as plain arrays they can be compiled and differentiated
    return data.materialised() if is_small and type(data.X) is Frame else data


def _has_long_integers(data: Dataset) -> bool:
    """Whether it has targets that float32 may not hold."""
    backend, xp = data.backend, data.backend.xp
    y = given(data.y).to_dense(data.backend)
    if backend.is_float(y.dtype) or y.dtype == xp.bool or xp.iinfo(y.dtype).max < _WHOLE_IN_FLOAT32:
        return False
    if backend.traced or not xp.isdtype(y.dtype, "signed integer"):
        return True
    return data.any_in_rows((y > _WHOLE_IN_FLOAT32) | (y < -_WHOLE_IN_FLOAT32))


def _check_beside(x_shape: Shape, shape: Shape, name: str) -> None:
    """That an array of this shape has the rows of X, with or without an axis of columns."""
    if len(x_shape) - len(shape) not in (0, 1):
        raise ValueError(
            f"X has shape {x_shape} and {name} has shape {shape}: {name} needs as many axes "
            "as X, or one fewer. To share an array among problems, give it a leading axis of size 1."
        )
    whole = (*shape, 1) if len(shape) < len(x_shape) else shape
    if whole[-2] != x_shape[-2]:
        raise ValueError(
            f"X has {x_shape[-2]} rows but {name} has {whole[-2]}: "
            f"their shapes are {x_shape} and {shape}."
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {shape}.")
    if len(x_shape) > 2:
        check_batches(x_shape, whole, "X", name)


def check_batches(first: Shape, second: Shape, first_name: str, second_name: str) -> None:
    left, right = tuple(first[:-2]), tuple(second[:-2])
    if not broadcasts(left, right):
        raise ValueError(
            f"The leading axes of {first_name}, {left}, and of {second_name}, {right}, "
            "do not broadcast. Each must be equal, or of size 1."
        )
