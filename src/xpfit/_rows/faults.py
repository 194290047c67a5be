"""Finding the value that spoiled a pass, to name it in an error."""

from __future__ import annotations

import numpy as np

from xpfit._backend import Backend
from xpfit._features.design import Design
from xpfit._rows.table import Table
from xpfit._types import Array


class NoRows(ValueError):
    """No row is present. For one chunk among others, that is no error."""


def refuse_stack(table: Table) -> None:
    if table.batch:
        raise ValueError(f"X must be (n,) or (n, d) here, but has shape {tuple(table.X.shape)}.")


def raise_on_bad_value(table: Table, design: Design, allow_missing: bool = False) -> None:
    """Raise for the first row that is present and holds a NaN or an infinity, if any does."""
    backend, xp = table.backend, table.backend.xp
    table = table._replace(unit=None, centre=None, masked=False, whole=False)
    if allow_missing:
        table = table._replace(terms=())
    size = table.block_size()
    for start in range(0, table.rows, size):
        block = table.block(start, min(size, table.rows - start))
        values = block.x if block.y is None else backend.concat([block.x, block.y], -1)
        bad = xp.isinf(values) if allow_missing else ~xp.isfinite(values)
        if block.weights is not None:
            bad = bad & (block.weights != 0)
        if not backend.any(bad):
            continue
        *member, row, column = first = _first(backend, bad)
        value = float(backend.detach(xp.broadcast_to(values, bad.shape))[first])
        row = (
            table.first_row + start + row
            if table.selection is None
            else int(table.selection[start + row])
        )
        place = f"row {row}{_of(member)}"
        if column >= block.x.shape[-1]:
            target = f", column {column - block.x.shape[-1]}" * (block.y.shape[-1] > 1)
            raise _bad_value("y", value, place + target, droppable=True)
        if column < design.inputs:
            names = [field.name for field in design.schema or () for _ in field.labels]
            label = repr(names[column]) if names else column
            raise _bad_value("X", value, f"{place}, column {label}", droppable=block.y is not None)
        raise ValueError(
            f"The feature {design.names[column]} is {value} at {place}, though X is finite there. "
            f"Rescale or shift its inputs, so that it is defined and finite in {table.precision_name}."
        )


def raise_on_bad_weight(backend: Backend, weights: Array) -> None:
    xp = backend.xp
    weights = backend.upcast(backend.detach(weights))
    bad = ~(xp.isfinite(weights) & (weights >= 0))
    if not backend.any(bad):
        raise NoRows("sample_weight is zero for every row. At least one must be positive.")
    *member, row, _ = first = _first(backend, bad)
    value, place = float(weights[first]), f"row {row}{_of(member)}"
    if np.isfinite(value):
        raise ValueError(f"sample_weight is {value:g} at {place}. Weights must not be negative.")
    raise _bad_value("sample_weight", value, place, droppable=True)


def _first(backend: Backend, mask: Array) -> tuple[int, ...]:
    host = backend.to_host(mask)
    return tuple(int(index) for index in np.unravel_index(host.argmax(), host.shape))


def _of(member: list[int]) -> str:
    return f" of problem {member}" if member else ""


def _bad_value(name: str, value: float, place: str, droppable: bool) -> ValueError:
    if np.isinf(value):
        return ValueError(f"{name} has an infinity ({value}) at {place}. Values must be finite.")
    advice = ', or pass missing="drop" to leave such rows out' * droppable
    return ValueError(
        f"{name} has a missing value (NaN, null or masked) at {place}. Fill it in{advice}."
    )
