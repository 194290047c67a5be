"""Into the coordinates that a descent works in, and back."""

from __future__ import annotations

import math

from xpfit._backend import kernel
from xpfit._rows.moments import Scaling, deviation, recentre
from xpfit._rows.residuals import Plane
from xpfit._rows.table import Pair
from xpfit._solvers.descent.objective import Objective, as_plane, objective_of, with_level
from xpfit._solvers.problem import Problem
from xpfit._types import Array


@kernel
def set_out(problem: Problem, precondition: bool | Scaling, textbook: bool) -> Objective:
    """The objective about the origin of the descent's coordinates, with their metric."""
    backend, xp = problem.backend, problem.backend.xp
    table, moments, start = problem.table, problem.moments, problem.start
    unit = 1.0 if table.unit is None else backend.upcast(table.unit.x)
    if table.centre is not None:
        old = table.origin
        origin = old + moments.mean_x if precondition else 0 * old
        origin = backend.cast(
            precondition.mean / unit if isinstance(precondition, Scaling) else origin, table.dtype
        )
        table, moments = recentre(table, moments, Pair(origin, table.centre.y))
        if start is not None:
            start = Plane(start.coef, start.level + (table.origin - old) @ start.coef)
    problem = problem._replace(table=table, moments=moments, start=start)

    if isinstance(precondition, Scaling):
        metric = (unit / precondition.deviation).mT ** 2
    elif not precondition:
        metric = (unit * xp.ones_like(moments.var_x.mT)).mT ** 2
    elif textbook:
        metric = deviation(table, moments) ** -2
    else:  # left to itself, a descent scales by the penalty's curvature too
        moves = problem.determined
        metric = backend.safe_divide(
            1.0, problem.curvature if moves is None else xp.where(moves, problem.curvature, 0.0)
        )
    return objective_of(problem, with_level(backend, metric, float(table.intercept)))


@kernel
def finish(objective: Objective, theta: Array, failed: Array, centre: Pair | None) -> Plane:
    """θ as a plane about `centre`."""
    backend, own = objective.backend, objective.problem.table.centre
    plane = as_plane(backend.xp.where(failed, math.nan, theta))
    if centre is None or own is None:
        return plane
    shift = backend.upcast(centre.x) - backend.upcast(own.x)
    return Plane(plane.coef, plane.level + shift @ plane.coef)
