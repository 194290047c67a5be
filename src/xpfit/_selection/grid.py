"""The penalties to try."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import backend_of
from xpfit._features.design import Design
from xpfit._inputs.arrays import read_host
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import survey
from xpfit._rows.table import Table
from xpfit._solvers.pipeline import pose

_AUTO_POINTS = 100


class Grid(NamedTuple):
    """One l1 and one l2 for each point, on the host, and a penalty that all points add to."""

    l1: Any
    l2: Any
    base: Penalty

    @property
    def is_plain_ridge(self) -> bool:
        return self.base.is_smooth and self.base.l2 is None and not self.l1.any()

    def select(self, points: Any) -> Grid:
        return self._replace(l1=self.l1[points], l2=self.l2[points])


def read_grid(table: Table, design: Design, base: Penalty, l1_grid: Any, l2_grid: Any) -> Grid:
    """`table` serves for the automatic grids."""
    if l1_grid is None and l2_grid is None:
        raise ValueError('Give the penalties to try: l1_grid or l2_grid, as "auto" or a sequence.')
    axes = []
    for name, given, fixed in (("l1", l1_grid, base.l1), ("l2", l2_grid, base.l2)):
        if given is not None and fixed is not None:
            raise ValueError(f"Both {name} and {name}_grid are given. Leave one of them out.")
        if fixed is not None and (fixed.ndim > 2 or fixed.shape[-1] > 1):
            raise ValueError(f"Beside a grid, {name} must be a number or one value per feature.")
        if given is None:
            axes.append([0.0])
        elif isinstance(given, str) and given == "auto":
            axes.append(_automatic(table, design, base, name))
        else:
            axes.append(read_values(given, f"{name}_grid"))
    l1, l2 = np.transpose(list(itertools.product(*axes)))
    return Grid(l1, l2, base)


def read_values(given: Any, name: str) -> Any:
    if isinstance(given, str):
        raise ValueError(f'{name} must be "auto" or a sequence of numbers, but is {given!r}.')
    values = read_host(backend_of(given).to_host(given), name).astype(float)
    if values.ndim != 1 or not values.size or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"{name} must be a sequence of finite numbers, none negative, but is {given}."
        )
    return values


def zeroing_l1(table: Table, design: Design, base: Penalty) -> Any:
    """The smallest l1 that zeroes all coefficients, for each target that needs any; or else one."""
    backend, xp = table.backend, table.backend.xp
    problem, _ = pose(*survey(table, design, False), unit_penalty(table, base), None)
    slope = problem.moments.xy if base.positive else xp.abs(problem.moments.xy)
    if problem.moments.varies is not None:
        slope = xp.where(problem.moments.varies, slope, 0.0)
    each = backend.to_host(xp.max(slope / problem.penalty.l1, axis=0)).astype(float)
    return each[each > 0] if (each > 0).any() else np.ones(1)


def _automatic(table: Table, design: Design, base: Penalty, name: str) -> Any:
    if name == "l1":
        each = zeroing_l1(table, design, base)
        return np.geomspace(each.max(), max(each.min() / 1e3, each.max() / 1e12), _AUTO_POINTS)
    backend = table.backend
    problem, _ = pose(*survey(table, design, False), unit_penalty(table, base), None)
    moments = problem.moments
    spreads = backend.to_host(moments.var_x / problem.penalty.l2)[
        backend.to_host(moments.var_x > moments.noise)
    ]
    spreads = spreads.astype(float) if spreads.size else np.ones(1)
    # From shrinking every direction a hundredfold to barely touching the narrowest column.
    return np.geomspace(100 * spreads.sum(), 1e-6 * spreads.min(), _AUTO_POINTS)


def unit_penalty(table: Table, base: Penalty) -> Penalty:
    ones = table.backend.full((table.width, 1), 1, table.backend.wide)
    return base._replace(l1=ones, l2=ones)
