"""The minimum at every point of a grid."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpfit._backend import map_arrays
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._progress import track
from xpfit._rows.moments import survey
from xpfit._rows.table import Table
from xpfit._selection.grid import Grid, unit_penalty
from xpfit._selection.spectrum import Spectrum, decompose, ridge_solutions
from xpfit._solvers import SOLVERS
from xpfit._solvers.pipeline import in_users_units, pose
from xpfit._solvers.problem import Outcome, Problem
from xpfit._solvers.targets import apart, together
from xpfit._types import Array


def sweep(table: Table, design: Design, grid: Grid, progress: bool | None = False) -> Outcome:
    """The grid's points are the leading axis. The table should be a stand-in, unless it is wide."""
    if grid.is_plain_ridge:
        ridge = Ridge(table, design, grid.base)
        return ridge.outcome(grid)
    if table.y.shape[-1] > 1:
        return together(table.backend, _one_by_one(apart(table), design, grid, progress))
    return _one_by_one(table, design, grid, progress)


class Ridge:
    """A table that is decomposed once, for any grid of l2."""

    def __init__(self, table: Table, design: Design, base: Penalty) -> None:
        ones = unit_penalty(table, base).l2
        self.problem, self.penalty = pose(
            *survey(table, design, False), base._replace(l2=ones), None
        )
        self.spectrum: Spectrum = decompose(self.problem)

    def outcome(self, grid: Grid) -> Outcome:
        strengths = _stacked(self.problem, grid.l2)
        solution = ridge_solutions(self.problem, self.spectrum, strengths)
        penalty = self.penalty._replace(l2=strengths * self.penalty.l2)
        return Outcome(*in_users_units(self.problem, solution), penalty)


def _one_by_one(table: Table, design: Design, grid: Grid, progress: bool | None) -> Outcome:
    """From the largest l1 down, each starting where the last ended."""
    backend, base, tall = table.backend, grid.base, table.width <= table.rows
    # Each point multiplies a penalty: a fixed one by one, and a penalty of ones by its value.
    ones = unit_penalty(table, base)
    multiplied = ones._replace(
        **{name: fixed for name, fixed in (("l1", base.l1), ("l2", base.l2)) if fixed is not None}
    )
    l1 = grid.l1 if base.l1 is None else np.ones_like(grid.l1)
    l2 = grid.l2 if base.l2 is None else np.ones_like(grid.l2)
    problem, users = pose(
        *survey(table if tall else table.materialised(), design, tall), multiplied, None
    )

    order = np.lexsort((-l1, -l2)) if len(set(l2)) < len(l2) else np.argsort(-l1)
    solutions: list[Any] = [None] * len(order)
    start = None
    for point in track(order, len(order), "penalty", backend, progress):
        penalty = _scaled(problem.penalty, float(l1[point]), float(l2[point]))
        found = SOLVERS["normal"].solve(problem._replace(penalty=penalty, start=start), False)
        solutions[point], start = found._replace(intercept=None).completed(), found.plane
    stacked = map_arrays(lambda *arrays: backend.stack(list(arrays)), *solutions)
    lead = (slice(None),) + (None,) * len(table.batch) + (...,)
    penalty = users._replace(
        l1=_stacked(problem, l1)[lead] * users.l1 if l1.any() else None,
        l2=_stacked(problem, l2)[lead] * users.l2 if l2.any() else None,
    )
    return Outcome(*in_users_units(problem._replace(penalty=Penalty()), stacked), penalty)


def _scaled(penalty: Penalty, l1: float, l2: float) -> Penalty:
    return penalty._replace(l1=l1 * penalty.l1 if l1 else None, l2=l2 * penalty.l2 if l2 else None)


def _stacked(problem: Problem, values: Any) -> Array:
    return problem.backend.place(values[:, None, None], problem.backend.wide)
