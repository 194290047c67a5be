"""Each row's prediction by one fit of a batch: that of its window, or of its group."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpfit._backend import adopt, backend_of, kernel
from xpfit._data.dataset import Dataset
from xpfit._data.faults import raise_on_bad_value, refuse_stack
from xpfit._data.read import read_inputs
from xpfit._formula.arguments import by_name
from xpfit._formula.evaluation import Table
from xpfit._inputs.factors import with_gaps
from xpfit._inputs.keys import members_of, split_keys
from xpfit._matrix import RowRange
from xpfit._model.prediction import Model, about_anchor, predicted_dtype
from xpfit._types import Array, HostArray, Index


def predict_each(model: Model, X: Any, groups: Any, labels: Any, missing: str) -> Array:
    """With an axis for the targets."""
    if model.coef.ndim != 3 or model.spec.absorbed:
        raise TypeError("predict_each is for the fits of rolling or grouped. Use predict.")
    if groups is not None and model.spec.formula is not None:
        groups = by_name(groups, Table(X))
    backend = backend_of(X, model)
    with backend.full_precision():
        data = read_inputs(backend, X, model.spec).on_one_device("predict_each")
        refuse_stack(data, "predict_each")
        model, n_rows = adopt(backend, model, data.X.any_array), data.dims.n_rows
        dtype = predicted_dtype(data, model)
        if not n_rows:
            return backend.full((0, model.coef.shape[-1]), 0, dtype)
        member, has_one = _members(model.coef.shape[0], n_rows, X, groups, labels, missing)
        values = _predicted(data.densely().upcast(), model, backend.from_host(member[:, None]))
        if not backend.traced and not backend.all(backend.xp.isfinite(values)):
            raise_on_bad_value(data, model.spec, allow_missing=missing == "nan")
        if not has_one.all():
            values = backend.xp.where(backend.from_host(has_one[:, None]), values, math.nan)
        return backend.cast(values, dtype)


def _members(
    n_fits: int, n_rows: int, X: Any, groups: Any, labels: Any, missing: str
) -> tuple[HostArray, HostArray]:
    """The position of each row's fit, and whether it has one."""
    has_one = np.ones(n_rows, bool)
    if (groups is None) != (labels is None):
        raise TypeError("groups and labels go together: the rows' keys, and what grouped returned.")
    if groups is None:
        if n_rows != n_fits:
            raise ValueError(
                f"X has {n_rows:,} rows for {n_fits:,} fits. Give one for each, or groups and labels."
            )
        return np.arange(n_rows), has_one
    if len(labels) != n_fits:
        raise ValueError(f"There are {len(labels):,} labels for {n_fits:,} fits.")
    keys = split_keys(groups, X=X)
    if missing == "nan" and len(gaps := with_gaps(list(keys.values()))) == n_rows:
        has_one = gaps == 0
    return members_of(keys, labels, has_one) if has_one.any() else np.zeros(n_rows, int), has_one


@kernel
def _predicted(data: Dataset, model: Model, member: Array) -> Array:
    backend, (origin, params) = data.backend, about_anchor(data.precision, model)

    def of_block(start: Index, count: int) -> Array:
        own = backend.slice_rows(member, start, count)[:, 0]

        def each(array: Array) -> Array:
            is_shared = math.prod(array.shape[:-2]) == 1
            if not is_shared:
                array = backend.moveaxis(
                    backend.take_rows(backend.moveaxis(array, 0, 1), own), 1, 0
                )
            return backend.upcast(array)

        x = data.block(RowRange(start, count)).x[:, None, :]
        x = x if origin is None else x - each(origin)
        return (backend.sum(x.mT * each(params.coef)) + each(params.centred_intercept))[:, 0, :]

    block_rows = data.block_rows(copies=2 + 2 * model.coef.shape[-1])
    return backend.flow.map_blocks(of_block, data.dims.n_rows, block_rows, False)
