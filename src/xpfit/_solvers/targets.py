"""Targets as members that share X, for when each has a Hessian of its own."""

from __future__ import annotations

from typing import Any

from xpfit._backend import Backend, batch_shape, map_arrays
from xpfit._solvers.problem import Problem, Solution, Solver
from xpfit._types import Array, T


def solve_targets(solver: Solver, problem: Problem, progress: bool | None) -> Solution:
    """The minimum for all targets, whether or not one Hessian serves them."""
    if differ_by_target(problem):
        return together(problem.backend, solver.solve_members(apart(problem), progress))
    if problem.table.X.ndim == 2 and batch_shape(*problem.penalty[:2]):  # a stack of penalties
        return solver.solve_members(problem, progress)
    return solver.solve(problem, progress)


def differ_by_target(problem: Problem) -> bool:
    return problem.table.y.shape[-1] > 1 and not problem.penalty.is_shared


def apart(problem: Problem) -> Problem:
    """With the targets along a new last leading axis."""
    table, moments, penalty, start = problem
    shared_table, shared = map_arrays(
        lambda array: array[..., None, :, :] if array.ndim >= 2 else array, (table, moments)
    )
    pairs = {
        name: getattr(shared_table, name)._replace(y=columns_apart(pair.y))
        for name in ("unit", "centre", "offset")
        if (pair := getattr(table, name)) is not None
    }
    if table.pieces is not None:
        pairs["targets"] = table.backend.arange(table.y.shape[-1])[:, None, None]
    mean_y, var_y, xy = columns_apart((moments.mean_y, moments.var_y, moments.xy))
    triangle = moments.triangle and columns_apart(moments.triangle)._replace(r=moments.triangle.r)
    return Problem(
        shared_table._replace(y=columns_apart(table.y), **pairs),
        shared._replace(mean_y=mean_y, var_y=var_y, xy=xy, triangle=triangle),
        *columns_apart((penalty, start)),
    )


def columns_apart(tree: T) -> T:
    """Each (..., m, k) as (..., k, m, 1)."""
    return map_arrays(lambda array: array.mT[..., None], tree)


def columns_together(tree: T) -> T:
    return map_arrays(lambda array: array[..., 0].mT, tree)


def together(backend: Backend, solution: Solution) -> Solution:
    xp = backend.xp

    def over_targets(reduce: Any, array: Array) -> Array:
        return array if array is None or array.ndim < 3 else reduce(array, axis=-3)

    return Solution(
        *columns_together((solution.plane, solution.intercept)),
        over_targets(xp.min, solution.rank),
        over_targets(xp.sum, solution.history),
        over_targets(xp.max, solution.steps),
        over_targets(xp.all, solution.converged),
    )
