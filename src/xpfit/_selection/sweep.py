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
from xpfit._selection.grid import Grid
from xpfit._selection.spectrum import Spectrum, decompose, ridge_solutions
from xpfit._solvers import SOLVERS
from xpfit._solvers.pipeline import in_users_units, pose
from xpfit._solvers.problem import Outcome, Problem, Solution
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
        ones = table.backend.full((table.width, 1), 1, table.backend.wide)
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
    backend, exact, base = table.backend, SOLVERS["normal"], grid.base
    if not (tall := table.width <= table.rows):
        table = table.materialised()
    ones = backend.full((table.width, 1), 1, backend.wide)
    # A penalty is either fixed, or a multiple of ones.
    l1, l2 = [
        (np.ones_like(values), fixed) if fixed is not None else (values, ones)
        for values, fixed in zip(grid[:2], base[:2], strict=True)
    ]
    problem, users = pose(*survey(table, design, tall), base._replace(l1=l1[1], l2=l2[1]), None)

    solutions: dict[int, Solution] = {}
    start = None
    order = (
        np.lexsort((-grid.l1, -grid.l2))
        if len(set(grid.l2)) < len(grid.l2)
        else np.argsort(-grid.l1)
    )
    for point in track(order, len(order), "penalty", backend, progress):
        penalty = _scaled(problem.penalty, float(l1[0][point]), float(l2[0][point]))
        found = exact.solve(problem._replace(penalty=penalty, start=start), False)
        count, start = 0 * found.plane.level, found.plane
        solutions[point] = Solution(
            start,
            rank=found.rank + count,
            steps=count if found.steps is None else found.steps,
            converged=count == 0 if found.converged is None else found.converged,
        )
    stacked = map_arrays(
        lambda *arrays: backend.stack(list(arrays)),
        *[solutions[point] for point in range(len(order))],
    )
    lead = (slice(None),) + (None,) * len(table.batch) + (...,)
    penalty = users._replace(
        l1=(_stacked(problem, l1[0])[lead] * users.l1) if l1[0].any() else None,
        l2=(_stacked(problem, l2[0])[lead] * users.l2) if l2[0].any() else None,
    )
    return Outcome(*in_users_units(problem._replace(penalty=Penalty()), stacked), penalty)


def _scaled(penalty: Penalty, l1: float, l2: float) -> Penalty:
    return penalty._replace(l1=l1 * penalty.l1 if l1 else None, l2=l2 * penalty.l2 if l2 else None)


def _stacked(problem: Problem, values: Any) -> Array:
    return problem.backend.place(values[:, None, None], problem.backend.wide)
