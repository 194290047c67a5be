"""The minimum at every point of a grid."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpfit._backend import map_arrays
from xpfit._backend.batches import broadcast_batch, take_problems
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._progress import track
from xpfit._rows.residuals import Plane
from xpfit._rows.summary import Summary
from xpfit._rows.table import Table
from xpfit._selection.grid import Grid, unit_penalty
from xpfit._solvers import SOLVERS
from xpfit._solvers.exact import lasso, working_set
from xpfit._solvers.pipeline import in_users_units, minimise, pose, surveyed
from xpfit._solvers.problem import Outcome, Problem, Solution, members_at_once
from xpfit._solvers.targets import apart, together
from xpfit._solvers.terms import check_terms
from xpfit._types import Array


def sweep(
    table: Table, design: Design, summary: Summary | None, grid: Grid, progress: bool | None = False
) -> Outcome:
    """The grid's points are the leading axis. A `summary` of the table saves the first pass."""
    if grid.is_smooth:
        return minimise(table, design, grid.penalty(table), SOLVERS["normal"], summary=summary)
    backend, base, tall = table.backend, grid.base, table.width <= table.rows
    # Each point multiplies a penalty: a fixed one by one, and a penalty of ones by its value.
    fixed = {name: one for name, one in (("l1", base.l1), ("l2", base.l2)) if one is not None}
    l1 = grid.l1 if base.l1 is None else np.ones_like(grid.l1)
    l2 = grid.l2 if base.l2 is None else np.ones_like(grid.l2)
    problem, users = pose(
        *surveyed(table if tall else table.materialised(), design, tall, summary),
        unit_penalty(table, base)._replace(**fixed),
        None,
    )
    check_terms(problem, design)
    if table.y.shape[-1] == 1:
        solution = _along_path(problem, l1, l2, progress)
    else:
        solution = together(backend, _for_each_target(apart(problem), l1, l2, progress))
    outcome = in_users_units(problem._replace(penalty=Penalty()), solution)
    return Outcome(*outcome, _stacked(problem, users, l1, l2))


def _for_each_target(problem: Problem, l1: Any, l2: Any, progress: bool | None) -> Solution:
    """A few at a time, since each has a Hessian of its own."""
    backend, count = problem.backend, math.prod(problem.batch)
    most = members_at_once(backend, working_set.matrix_size(problem))
    groups = [np.arange(start, min(start + most, count)) for start in range(0, count, most)]
    each = [
        _along_path(
            take_problems(backend, problem, (count,), backend.from_host(group)), l1, l2, progress
        )
        for group in groups
    ]
    return map_arrays(lambda *parts: backend.xp.concat(parts, axis=1), *each)


def _along_path(problem: Problem, l1: Any, l2: Any, progress: bool | None) -> Solution:
    """`problem` has the penalty that the values multiply."""
    backend, smooth = problem.backend, (l1 == 0) & (not problem.penalty.positive)
    order = np.lexsort((-l1, -l2)) if len(set(l2)) < len(l2) else np.argsort(-l1)
    chain, others = order[~smooth[order]], np.flatnonzero(smooth)
    parts = [(chain, _warm_started(problem, l1[chain], l2[chain], progress))]
    if len(others):
        ridge = _stacked(problem, problem.penalty, l1[others], l2[others])
        parts.append(
            (others, SOLVERS["normal"].solve_members(problem._replace(penalty=ridge), False))
        )
    solutions = [
        broadcast_batch(backend, solution.completed(problem.table), (len(points), *problem.batch))
        for points, solution in parts
    ]
    places = backend.from_host(np.argsort(np.concatenate([points for points, _ in parts])))
    xp = backend.xp
    return map_arrays(lambda *arrays: xp.take(xp.concat(arrays), places, axis=0), *solutions)


def _warm_started(problem: Problem, l1: Any, l2: Any, progress: bool | None) -> Solution:
    """Each search starts where the last ended. One pass then polishes all that need it."""
    backend, problem = problem.backend, lasso.prepared(problem)
    unit, start, searches = problem.penalty, None, []
    for a, b in track(
        zip(l1.tolist(), l2.tolist(), strict=True), len(l1), "penalty", backend, progress
    ):
        penalty = unit._replace(l1=a * unit.l1 if a else None, l2=b * unit.l2 if b else None)
        searches.append(lasso.search(problem._replace(penalty=penalty, start=start)))
        start = Plane(searches[-1].point.coef, None)
    stacked = map_arrays(lambda *arrays: backend.stack(list(arrays)), *searches)
    return lasso.finish(problem._replace(penalty=_stacked(problem, unit, l1, l2)), stacked)


def _stacked(problem: Problem, unit: Penalty, l1: Any, l2: Any) -> Penalty:
    """The multiples of `unit`, along an axis before those of the problem's members."""
    backend, shape = problem.backend, (-1, *(1,) * len(problem.batch), 1, 1)

    def multiples(values: Any, strength: Array) -> Array:
        return backend.from_host(values.reshape(shape), backend.accum_dtype) * strength

    return unit._replace(
        l1=multiples(l1, unit.l1) if l1.any() else None,
        l2=multiples(l2, unit.l2) if l2.any() else None,
    )
