"""Finding the value that spoiled a pass, to name it in an error."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from xpfit._backend import kernel
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block
from xpfit._data.spec import ModelSpec
from xpfit._matrix import RowRange
from xpfit._matrix.subsets import RowSubset, Wrapper
from xpfit._types import Array, HostArray


class NoRows(ValueError):
    """No row is present. For one chunk among others, that is no error."""


def refuse_stack(data: Dataset, caller: str) -> None:
    if data.dims.batch:
        raise ValueError(
            f"{caller} takes one problem, so X must be (n,) or (n, d), but has shape "
            f"{tuple(data.X.shape)}. Only fit takes leading axes."
        )


def raise_on_bad_value(data: Dataset, spec: ModelSpec, allow_missing: bool = False) -> None:
    """Raise for the first row that is present and holds a NaN or an infinity, if any does."""
    data = replace(data.backend.detach(data), in_one_block=False)
    if data.dims.is_sparse:
        data = _first_bad_row(data, allow_missing)
    found = data.shards.to_host(_first_in_each_row(data, allow_missing), data.dims.n_rows)
    if (is_bad := found[..., 0] >= 0).any():
        *problem, row = first = _first(is_bad)
        column, value = found[first]
        place = f"row {_number_in_whole(data, row)}{_of(problem)}"
        raise _explain(data, spec, float(value), place, int(column))


def _first_bad_row(data: Dataset, allow_missing: bool) -> Dataset:
    """That row alone, or any if none is bad, as a dense one."""
    backend, xp = data.backend, data.backend.xp
    is_bad = xp.isinf if allow_missing else lambda values: ~xp.isfinite(values)
    flags = backend.to_host(data.map(lambda block: block.any_in_row(is_bad)))
    return data.subset(RowRange(int(flags.argmax()), 1)).densely()


@kernel
def _first_in_each_row(data: Dataset, allow_missing: bool) -> Array:
    """The column of its first bad value, or −1, and that value."""
    backend, xp = data.backend, data.backend.xp

    def of_block(block: Block) -> Array:  # absent rows are finite
        values = block.x if block.targets is None else backend.concat([block.x, block.y], -1)
        is_bad = xp.isinf(values) if allow_missing else ~xp.isfinite(values)
        column = xp.argmax(backend.cast(is_bad, xp.int8), axis=-1, keepdims=True)
        found = xp.where(xp.any(is_bad, axis=-1, keepdims=True), backend.upcast(column), -1.0)
        return xp.concat(
            [found, backend.upcast(xp.take_along_axis(values, column, axis=-1))], axis=-1
        )

    return data.map(of_block, copies=2)


def _number_in_whole(data: Dataset, row: int) -> int:
    X = data.X
    while isinstance(X, Wrapper):
        if isinstance(X, RowSubset):
            row = int(X.rows.start + row if isinstance(X.rows, RowRange) else X.rows[row])
        X = X.inner
    return row


def _explain(data: Dataset, spec: ModelSpec, value: float, place: str, column: int) -> ValueError:
    """`column` counts the inputs, then the terms, then the targets."""
    _, n_features, n_targets, *_ = data.dims
    if column >= n_features:
        target = f", column {column - n_features}" * (n_targets > 1)
        return _bad_value("y", value, place + target, droppable=True)
    if column < spec.inputs:
        names = [field.name for field in spec.schema or () for _ in field.labels]
        label = repr(names[column]) if names else column
        return _bad_value("X", value, f"{place}, column {label}", droppable=n_targets > 0)
    return ValueError(
        f"The feature {spec.names[column]} is {value} at {place}, though X is finite there. "
        f"Rescale or shift its inputs, so that it is defined and finite in {data.precision.name}."
    )


def raise_on_bad_weight(weights: HostArray) -> None:
    is_bad = ~(np.isfinite(weights) & (weights >= 0))
    if not is_bad.any():
        raise NoRows("sample_weight is zero for every row. At least one must be positive.")
    *problem, row, _ = first = _first(is_bad)
    value, place = float(weights[first]), f"row {row}{_of(problem)}"
    if np.isfinite(value):
        raise ValueError(f"sample_weight is {value:g} at {place}. Weights must not be negative.")
    raise _bad_value("sample_weight", value, place, droppable=True)


def _first(mask: HostArray) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))


def _of(problem: list[int]) -> str:
    return f" of problem {problem}" if problem else ""


def _bad_value(name: str, value: float, place: str, droppable: bool) -> ValueError:
    if np.isinf(value):
        return ValueError(f"{name} has an infinity ({value}) at {place}. Values must be finite.")
    advice = ', or pass missing="drop" to leave such rows out' * droppable
    return ValueError(
        f"{name} has a missing value (NaN, null or masked) at {place}. Fill it in{advice}."
    )
