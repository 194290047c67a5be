"""Derivatives of the minimum, without differentiating any factorisation.

A Newton step with a fixed Hessian leaves the minimum where it is, and squares the error of its
dependence on the data. So one step has exact first derivatives, and two have exact second ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xpfit._rows.moments import measure
from xpfit._rows.residuals import Plane
from xpfit._solvers.exact import ladder, wide
from xpfit._solvers.problem import Problem
from xpfit._types import Array

Inverse = Callable[[Array], Array]


def follow_minimum(fixed: Problem, live: Problem, plane: Plane) -> Plane:
    """`plane`, the minimum of `fixed`, as a function of the arrays of its twin `live`."""
    backend, xp, penalty = fixed.backend, fixed.backend.xp, fixed.penalty
    keep = None
    if not penalty.is_smooth:  # zeros stay zero
        keep = plane.coef != 0 if penalty.positive else (plane.coef != 0) | (penalty.l1 == 0)
    tall = fixed.table.width <= fixed.table.rows
    inverse, unique = _tall_inverse(fixed, keep) if tall else _wide_inverse(fixed, keep)
    for _ in range(2 if tall else 4):
        plane = live.newton_step(plane, inverse)
    # Adds nothing to the value. Its derivative is zero, or NaN where the minimum is not unique.
    sound = backend.cast(unique, backend.wide)
    return Plane(*[part + (xp.sqrt(0 * part + sound) - sound) for part in plane])


def _tall_inverse(problem: Problem, keep: Array) -> tuple[Inverse, Array]:
    backend, moments = problem.backend, problem.moments
    if moments.xx is None:
        moments = moments._replace(xx=measure(problem.table, True).xx)
    factor = ladder.trusted_factor(problem._replace(moments=moments), keep)
    needed = (
        problem.table.width if keep is None else backend.total(backend.cast(keep, backend.wide))
    )
    return lambda gradient: factor.solve(backend, gradient), factor.rank == needed


def _wide_inverse(problem: Problem, keep: Array) -> tuple[Inverse, Array]:
    """By Woodbury's identity. That needs some penalty everywhere; further steps undo it."""
    backend = problem.backend
    problem = problem._replace(table=problem.table.materialised().widened())
    dual = wide.factorise(problem, keep, math.sqrt(backend.eps(backend.wide)))

    def inverse(gradient: Array) -> Array:
        values = wide.gather(problem, dual, dual.reach * dual.reach * gradient)
        back = wide.spread(problem, dual, dual.root @ (dual.root.mT @ values))
        return dual.reach * (dual.reach * gradient - back)

    # Steps shrink every error, unless the Hessian has a null space for some of it to stay in.
    width, l2 = problem.table.width, problem.penalty.l2
    probe = backend.place(np.sin(np.arange(1.0, width + 1) ** 2)[:, None], backend.wide)
    length = backend.xp.sqrt(problem.curvature)
    error = backend.divide(probe, length) * backend.cast(dual.reach > 0, backend.wide)
    for _ in range(2):
        curved = backend.divide(
            wide.spread(problem, dual, wide.gather(problem, dual, error)), dual.reach
        )
        error = error - inverse(curved if l2 is None else curved + l2 * error)
    return inverse, backend.total((error * length) ** 2) < 1e-4
