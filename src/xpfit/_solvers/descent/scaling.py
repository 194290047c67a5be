"""Into the coordinates that a descent works in, and back.

Descending on z-scored columns is the same as moving the origin to the means, and multiplying each
gradient by one over the column's variance. So the columns themselves are never rescaled.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._data.coordinates import Coordinates, Params
from xpfit._objective.iterates import flattened, stacked
from xpfit._objective.problem import Problem
from xpfit._solvers.descent.objective import Objective, as_params, objective_of, with_intercept
from xpfit._types import Array


class Scaling(NamedTuple):
    """Given coordinates (x − mean) / deviation. Both are rows, in the user's units."""

    mean: Array
    deviation: Array


@kernel
def scaled(problem: Problem, precondition: bool | Scaling, textbook: bool) -> Objective:
    """The objective about the origin of the descent's coordinates."""
    backend, xp, unit = problem.backend, problem.backend.xp, problem.coordinates.x_unit
    if (shift := problem.coordinates.x_shift) is not None:
        origin = shift + problem.stats.mean_x if precondition or not textbook else 0 * shift
        origin = (precondition.mean.mT / unit).mT if isinstance(precondition, Scaling) else origin
        problem = _moved(problem, shift, problem.precision.rounded(origin))

    if isinstance(precondition, Scaling):
        diagonal = (unit / precondition.deviation.mT) ** 2
    elif not precondition:
        diagonal = (unit * xp.ones_like(problem.stats.var_x)) ** 2
    elif textbook:
        diagonal = problem.stats.std(backend) ** -2
    else:  # left to itself, a descent scales by the penalty's curvature too
        diagonal = problem.jacobi()
    return objective_of(problem, with_intercept(backend, diagonal, float(problem.stats.intercept)))


def _moved(problem: Problem, old: Array, new: Array) -> Problem:
    coordinates = problem.coordinates._replace(x_shift=new)
    start = problem.start
    stats = problem.stats._replace(
        coordinates=coordinates, mean_x=problem.stats.mean_x + (old - new)
    )
    return problem._replace(stats=stats, start=start and _about(start, new - old))


def _about(params: Params, move: Array) -> Params:
    return Params(params.coef, params.centred_intercept + move @ params.coef)


@kernel
def restored(
    objective: Objective, theta: Array, failed: Array, coordinates: Coordinates
) -> tuple[Params, Array]:
    """θ as params in the problem's own `coordinates`, and its intercept."""
    own = objective.problem.coordinates.x_shift
    params = as_params(objective.backend.xp.where(failed, math.nan, theta))
    params = params if own is None else _about(params, coordinates.x_origin - own)
    return params, coordinates.intercept(params)


@kernel
def restored_iterates(
    objective: Objective, start: Array, later: Array, coordinates: Coordinates
) -> Array:
    """θ at the start and its `flattened` successors, in the user's units."""
    backend, none_failed = objective.backend, objective.backend.full((1, 1), 0) > 0
    thetas = backend.xp.concat([start[None, ...], stacked(backend, later, start.shape[-1])])
    (coef, centred), _ = restored(objective, thetas, none_failed, coordinates)
    parts = [coef / coordinates.x_unit, centred + coordinates.y_origin]
    return flattened(backend, backend.concat(parts, -2) * coordinates.y_unit)
