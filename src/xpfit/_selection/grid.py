"""The penalties to try."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import backend_of
from xpfit._features.design import Design
from xpfit._inputs.arrays import is_live, read_array, read_host
from xpfit._inputs.penalty import Penalty, checked_strength
from xpfit._rows.limits import check_results
from xpfit._rows.summary import Summary
from xpfit._rows.table import Table
from xpfit._solvers.pipeline import pose, surveyed
from xpfit._types import Array

_AUTO_POINTS = 100
#: Ten thousand times the usual grid. Even its smallest fits would take minutes.
MOST_POINTS = 1_000_000


class Grid(NamedTuple):
    """One l1 and one l2 for each point, and a penalty that all points add to.

    They are on the host, unless derivatives may be taken in them.
    """

    l1: Any
    l2: Any
    base: Penalty

    @property
    def is_smooth(self) -> bool:
        return self.base.is_smooth and _is_zero(self.l1)

    @property
    def is_plain_ridge(self) -> bool:
        return self.is_smooth and self.base.l2 is None

    def select(self, points: Any) -> Grid:
        return self._replace(l1=self.l1[points], l2=self.l2[points])

    def penalty(self, table: Table) -> Penalty:
        """With the points along a first axis, before any of the table's."""
        backend, shape = table.backend, (-1, *(1,) * len(table.batch), 1, 1)

        def stack(values: Any, fixed: Array) -> Array:
            values = backend.xp.reshape(
                backend.upcast(read_array(backend, values, "the grid")), shape
            )
            return values + (
                backend.full((table.width, 1), 0, backend.accum_dtype) if fixed is None else fixed
            )

        l1, l2, base = self
        absent = _is_zero(l1) and base.l1 is None
        return base._replace(
            l1=None if absent else stack(l1, base.l1),
            l2=None if _is_zero(l2) and base.l2 is None and not absent else stack(l2, base.l2),
        )


def _is_zero(values: Any) -> bool:
    return isinstance(values, np.ndarray) and not values.any()


def read_grid(
    table: Table, design: Design, summary: Summary | None, base: Penalty, l1_grid: Any, l2_grid: Any
) -> Grid:
    """`table` and any `summary` of it serve for the automatic grids."""
    if l1_grid is None and l2_grid is None:
        raise ValueError('Give the penalties to try: l1_grid or l2_grid, as "auto" or a sequence.')
    axes = []
    for name, given, fixed in (("l1", l1_grid, base.l1), ("l2", l2_grid, base.l2)):
        if given is not None and fixed is not None:
            raise ValueError(f"Both {name} and {name}_grid are given. Leave one of them out.")
        if fixed is not None and (fixed.ndim > 2 or fixed.shape[-1] > 1):
            raise ValueError(f"Beside a grid, {name} must be a number or one value per feature.")
        if given is None:
            axes.append(np.zeros(1))
        elif isinstance(given, str) and given == "auto":
            if table.backend.may_differentiate(table) or table.backend.traced:
                raise ValueError(
                    f'{name}_grid="auto" depends on the data in a way that has no derivative here. '
                    f"Give the values, such as the .{name} of a path on detached data."
                )
            axes.append(_automatic(table, design, summary, base, name))
        else:
            axes.append(_read_axis(table, given, name))
    counts = [axis.shape[0] for axis in axes]
    check_points(table, math.prod(counts))
    l1, l2 = [
        backend_of(axis).xp.take(axis, backend_of(axis).from_host(index.ravel()))
        for axis, index in zip(axes, np.indices(counts), strict=True)
    ]
    return Grid(l1, l2, base)


def check_points(table: Table, count: int) -> None:
    request = f"A grid of {count:,} points"
    if count > MOST_POINTS:
        raise ValueError(f"{request} is above the limit of {MOST_POINTS:,}. Use a coarser one.")
    check_results(table, count, request, "Use a coarser one, or fewer targets")


def _read_axis(table: Table, given: Any, name: str) -> Any:
    values = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not any(is_live(value) for value in values):
        return read_values(given, f"{name}_grid")
    backend = table.backend
    arrays = [
        backend.upcast(read_array(backend, value, f"{name}_grid", table.X)) for value in values
    ]
    axis = backend.xp.stack(arrays) if isinstance(given, (list, tuple)) else arrays[0]
    if axis.ndim != 1 or not axis.shape[0]:
        raise ValueError(
            f"{name}_grid must be a sequence of numbers, but has shape {tuple(axis.shape)}."
        )
    return checked_strength(backend, axis, f"{name}_grid", given)


def read_values(given: Any, name: str) -> Any:
    if isinstance(given, str):
        raise ValueError(f'{name} must be "auto" or a sequence of numbers, but is {given!r}.')
    if isinstance(given, Sized) and getattr(given, "ndim", None) != 0 and len(given) > MOST_POINTS:
        raise ValueError(f"{name} has {len(given):,} values, above the limit of {MOST_POINTS:,}.")
    values = read_host(backend_of(given).to_host(given), name).astype(float)
    if values.ndim != 1 or not values.size or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"{name} must be a sequence of finite numbers, none negative, but is {given}."
        )
    return values


def zeroing_l1(table: Table, design: Design, summary: Summary | None, base: Penalty) -> Any:
    """The smallest l1 that zeroes all coefficients, for each target that needs any; or else one."""
    backend, xp = table.backend, table.backend.xp
    problem, _ = pose(*surveyed(table, design, False, summary), unit_penalty(table, base), None)
    slope = problem.moments.xy if base.positive else xp.abs(problem.moments.xy)
    if problem.moments.varies is not None:
        slope = xp.where(problem.moments.varies, slope, 0.0)
    each = backend.to_host(xp.max(slope / problem.penalty.l1, axis=0)).astype(float)
    return each[each > 0] if (each > 0).any() else np.ones(1)


def _automatic(
    table: Table, design: Design, summary: Summary | None, base: Penalty, name: str
) -> Any:
    if name == "l1":
        each = zeroing_l1(table, design, summary, base)
        return np.geomspace(each.max(), max(each.min() / 1e3, each.max() / 1e12), _AUTO_POINTS)
    backend = table.backend
    problem, _ = pose(*surveyed(table, design, False, summary), unit_penalty(table, base), None)
    moments = problem.moments
    spreads = backend.to_host(moments.var_x / problem.penalty.l2)[
        backend.to_host(moments.var_x > moments.noise)
    ]
    spreads = spreads.astype(float) if spreads.size else np.ones(1)
    # From shrinking every direction a hundredfold to barely touching the narrowest column.
    return np.geomspace(100 * spreads.sum(), 1e-6 * spreads.min(), _AUTO_POINTS)


def unit_penalty(table: Table, base: Penalty) -> Penalty:
    ones = table.backend.full((table.width, 1), 1, table.backend.accum_dtype)
    return base._replace(l1=ones, l2=ones)
