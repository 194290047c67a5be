"""Targets that lack different rows, in sets that lack the same ones. Each is a plain problem."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend, backend_of
from xpfit._data.faults import NoRows, raise_on_bad_value, refuse_stack
from xpfit._data.read import read_data
from xpfit._data.source import Dims
from xpfit._data.spec import ModelSpec
from xpfit._formula.design import Design
from xpfit._inputs.columns import Columns
from xpfit._inputs.frames import check_indexes, is_frame, read_frame
from xpfit._types import Array, HostArray, given

PER_TARGET = "drop_per_target"
OPTION = f'missing="{PER_TARGET}"'


class Patterns(NamedTuple):
    backend: Backend
    #: As it is to be passed on. With the spec, all sets have the same levels and terms.
    X: Any
    spec: ModelSpec
    y: Array
    #: The positions of each set's targets.
    sets: list[HostArray]
    dims: Dims

    def select(self, array: Array, targets: HostArray) -> Array:
        """Along its last axis."""
        return take_last(self.backend, array, targets)

    def joined(self, arrays: list[Array]) -> Array:
        return joined(arrays, self.order)

    @property
    def order(self) -> HostArray:
        """Where each target is among those of the sets, one after another."""
        return np.argsort(np.concatenate(self.sets))


def joined(arrays: list[Array], order: HostArray) -> Array:
    """The last axes of one array for each set, in the order of the targets."""
    backend = backend_of(arrays[0], tuple(arrays))
    return take_last(backend, backend.xp.concat(arrays, axis=-1), order)


def take_last(backend: Backend, array: Array, index: HostArray) -> Array:
    return backend.xp.take(array, backend.from_host(index), axis=array.ndim - 1)


def read_patterns(
    X: Any, y: Any, weights: Any, features: Any, intercept: bool, labels: Any = None
) -> Patterns | None:
    """None if y has no axis for its targets. A row counts if it has any of them."""
    backend = backend_of(X, y, weights)
    if backend.traced:
        raise TypeError(f"{OPTION} sorts the targets by their gaps, which a trace cannot see.")
    check_indexes(X=X, y=y, sample_weight=weights)
    if backend is HOST and is_frame(X):  # which is then read only once
        known = features if isinstance(features, ModelSpec) else ModelSpec(0)
        X = known.formula.columns(X) if known.formula else read_frame(X, "X", known.schema)
    data, named, is_flat = read_data(backend, X, y, None, features, intercept)
    if is_flat:
        return None
    refuse_stack(data.on_one_device(OPTION), OPTION)
    xp, values = backend.xp, given(data.y).to_dense(backend)
    if isinstance(y, (list, tuple)):  # which takes the type of X
        values = backend.cast(values, data.precision.result)
    floats = backend.upcast(values)
    is_gap = xp.isnan(floats)
    if backend.any(xp.isinf(floats)):  # now, while each target has its own number
        raise_on_bad_value(data, named, allow_missing=True)
    any_target = xp.where(xp.all(is_gap, axis=1), np.nan, backend.full((1,), 0))
    with backend.full_precision():
        rows, spec, _ = read_data(
            backend, X, any_target, weights, features, intercept, "drop", labels
        )
    if isinstance(X, Columns) and not isinstance(features, ModelSpec):
        X = X.observed(rows.present_rows())
        values = X.y if isinstance(X, Design) else values
        X = X.recoded(given(spec.schema))
    has_value = ~backend.to_host(is_gap)[rows.present_rows()]
    if len(empty := np.flatnonzero(~has_value.any(axis=0))):
        name = repr(named.targets[empty[0]]) if named.targets else empty[0]
        raise NoRows(f"Target {name} has no value in any row that counts. Leave it out.")
    sets: dict[bytes, list[int]] = {}
    for target, pattern in enumerate(np.packbits(np.ascontiguousarray(has_value.T), axis=1)):
        sets.setdefault(pattern.tobytes(), []).append(target)
    spec = replace(spec, targets=named.targets)
    return Patterns(backend, X, spec, values, [np.array(own) for own in sets.values()], rows.dims)
