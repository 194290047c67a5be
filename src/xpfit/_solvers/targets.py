"""Targets as a batch of problems that share X, for when each has a Hessian of its own."""

from __future__ import annotations

from dataclasses import replace

from xpfit._backend import Backend, map_arrays
from xpfit._data.pieces import Chunks
from xpfit._data.source import Source
from xpfit._matrix.subsets import ColumnSubset
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import across_targets
from xpfit._types import given


def have_own_hessians(problem: Problem) -> bool:
    return problem.stats.xy.shape[-1] > 1 and not problem.penalty.is_shared


def apart(problem: Problem) -> Problem:
    """With the targets along a new last leading axis."""
    stats, shared = problem.stats, _with_axis(problem.stats)
    mean_y, var_y, xy = columns_apart((stats.mean_y, stats.var_y, stats.xy))
    y_scale, y_shift = columns_apart((stats.coordinates.y_scale, stats.coordinates.y_shift))
    coordinates = shared.coordinates._replace(y_scale=y_scale, y_shift=y_shift)
    factor = stats.factor and columns_apart(stats.factor)._replace(r=_with_axis(stats.factor.r))
    stats = shared._replace(
        coordinates=coordinates, mean_y=mean_y, var_y=var_y, xy=xy, factor=factor
    )
    penalty, start = columns_apart((problem.penalty, problem.start))
    return Problem(problem.precision, stats, penalty, problem.data and _apart(problem.data), start)


def _apart(data: Source) -> Source:
    index = data.backend.arange(data.dims.n_targets)[:, None, None]
    if data.dims.is_sharded:  # y stays as it is, so that to pick some targets moves no rows
        return data.apply(lambda part: replace(part, y=ColumnSubset(given(part.y), index)))
    meta = replace(_with_axis(data.meta), y=columns_apart(data.meta.y))
    return replace(data, template=meta, target_index=index) if isinstance(data, Chunks) else meta


def together(backend: Backend, solution: Solution) -> Solution:
    params, intercept = columns_together((solution.params, solution.intercept))
    iterates = solution.iterates
    if iterates is not None:
        iterates = backend.xp.reshape(iterates, (*iterates.shape[:-3], -1, iterates.shape[-1]))
    joined = across_targets(backend, solution, -3, False)
    return joined._replace(params=params, intercept=intercept, iterates=iterates)


def _with_axis[T](tree: T) -> T:
    """Arrays without leading axes broadcast as they are."""
    return map_arrays(lambda array: array[..., None, :, :] if array.ndim > 2 else array, tree)


def columns_apart[T](tree: T) -> T:
    """Each (..., m, k) as (..., k, m, 1). A vector is an index of rows, and stays."""
    return map_arrays(lambda array: array.mT[..., None] if array.ndim > 1 else array, tree)


def columns_together[T](tree: T) -> T:
    return map_arrays(lambda array: array[..., 0].mT, tree)
