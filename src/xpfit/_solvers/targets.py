"""Targets as members that share X, for when each has a Hessian of its own."""

from __future__ import annotations

from typing import Any

from xpfit._backend import Backend, map_arrays
from xpfit._rows.table import Pair, Table
from xpfit._solvers.problem import Outcome, Solution
from xpfit._types import Array, T


def apart(table: Table) -> Table:
    shared = map_arrays(lambda array: array[..., None, :, :] if array.ndim >= 2 else array, table)
    offset = table.offset and Pair(table.offset.x, columns_apart(table.offset.y))
    return shared._replace(y=columns_apart(table.y), offset=offset)


def columns_apart(tree: T) -> T:
    """Each (..., m, k) as (..., k, m, 1)."""
    return map_arrays(lambda array: array.mT[..., None], tree)


def together(backend: Backend, outcome: Outcome) -> Outcome:
    xp, (solution, origin, penalty) = backend.xp, outcome

    def columns(tree: T) -> T:
        return map_arrays(lambda array: array[..., 0].mT if array.ndim > 2 else array, tree)

    def over_targets(reduce: Any, array: Array) -> Array:
        return None if array is None else reduce(array, axis=-3)

    joined = Solution(
        columns(solution.plane),
        columns(solution.intercept),
        over_targets(xp.min, solution.rank),
        over_targets(xp.sum, solution.history),
        over_targets(xp.max, solution.steps),
        over_targets(xp.all, solution.converged),
    )
    return Outcome(joined, None if origin is None else origin[..., 0, :, :], columns(penalty))
