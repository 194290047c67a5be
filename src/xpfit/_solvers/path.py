"""The exact minimum at every point of a grid of penalties.

Ridge is one batch of problems, whose factorisations `exact/ridge_path.py` shares. With l1 or
bounds, the points are solved in turn from the strongest l1 down, each starting from the last.
"""

from __future__ import annotations

import math

import numpy as np

from xpfit._backend import map_arrays
from xpfit._backend.batches import count_per_block, in_order, take_problems
from xpfit._objective.penalty import Grid, Penalty
from xpfit._objective.problem import Problem, Solution
from xpfit._progress import track
from xpfit._solvers import targets
from xpfit._solvers.base import Outcome, Solver, completed
from xpfit._solvers.exact import ActiveSet, lasso, lasso_path
from xpfit._solvers.exact.trail import first_trail
from xpfit._solvers.lost_terms import check_terms
from xpfit._solvers.pipeline import in_users_units, minimise, scale_problem
from xpfit._solvers.select import select
from xpfit._stats.sample import Sample


def solve_path(sample: Sample, grid: Grid, progress: bool | None = False) -> Outcome:
    """The grid's points are the first leading axis."""
    backend, n_axes = sample.backend, len(sample.dims.batch)
    if grid.is_smooth:
        return minimise(sample, grid.stacked(backend, n_axes))
    solver, gram, _ = select(sample, grid.pattern, is_path=True)
    problem, users_pattern = scale_problem(sample, sample.statistics(gram), grid.pattern)
    check_terms(problem, sample.spec)
    problem, ridge = lasso.prepared(problem), select(sample, Penalty()).solver
    assert isinstance(solver, ActiveSet)

    def along_path(problem: Problem) -> Solution:
        return _along_path(problem, grid, solver, ridge, progress)

    if sample.dims.n_targets == 1:
        solution = along_path(problem)
    else:
        each, count = targets.apart(problem), sample.dims.n_targets
        at_once = count_per_block(backend, solver.matrix_size(each))  # each has its own Hessian
        groups = map(
            backend.from_host, np.array_split(np.arange(count), math.ceil(count / at_once))
        )
        parts = [along_path(take_problems(backend, each, (count,), group)) for group in groups]
        joined = map_arrays(lambda *arrays: backend.xp.concat(arrays, axis=1), *parts)
        solution = targets.together(backend, joined)
    scaled, users = [
        grid._replace(pattern=pattern).stacked(backend, n_axes)
        for pattern in (problem.penalty, users_pattern)
    ]
    return in_users_units(problem._replace(penalty=scaled), solution, users)


def _along_path(
    problem: Problem, grid: Grid, solver: ActiveSet, ridge: Solver, progress: bool | None
) -> Solution:
    """`problem` has the grid's pattern as its penalty. `ridge` solves the points without l1."""
    backend = problem.backend
    grid = grid._replace(pattern=problem.penalty)
    is_smooth = (grid.l1 == 0) & (not grid.pattern.is_bounded)
    repeats_l2 = len(set(grid.l2)) < len(grid.l2)  # then each value of l2 has a path of its own
    order = np.lexsort((-grid.l1, -grid.l2)) if repeats_l2 else np.argsort(-grid.l1)
    points = [order[~is_smooth[order]]]
    parts = [_warm_started(problem, grid.take(points[0]), solver, progress)]
    if is_smooth.any():
        points.append(np.flatnonzero(is_smooth))
        penalty = grid.take(points[1]).stacked(backend, len(problem.batch))
        parts.append(ridge.solve_batch(problem._replace(penalty=penalty), False))
    parts = [
        completed(backend, part, (len(own), *problem.batch))
        for own, part in zip(points, parts, strict=True)
    ]
    return in_order(backend, parts, points)


def _warm_started(
    problem: Problem, grid: Grid, solver: ActiveSet, progress: bool | None
) -> Solution:
    backend, parts = problem.backend, []
    bar = iter(track(grid.l1, len(grid.l1), "penalty", backend, progress))
    next(bar)  # it counts an item as done when the next is asked for
    for part in lasso_path.solutions(problem, grid, first_trail(problem), solver.methods):
        parts.append(part)
        for _ in range(part.intercept.shape[0]):
            next(bar, None)
    return map_arrays(lambda *arrays: backend.xp.concat(arrays), *parts)
