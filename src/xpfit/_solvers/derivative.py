"""Derivatives of the minimum, without differentiating any factorisation.

A Newton step with a fixed Hessian leaves the minimum where it is, and squares the error of its
dependence on the data. So one step has exact first derivatives, and two have exact second ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xpfit._rows.moments import measure
from xpfit._rows.residuals import Plane, misfit
from xpfit._solvers.exact import dual as duals
from xpfit._solvers.exact import ladder, wide, working_set
from xpfit._solvers.exact.factor import TRUSTED
from xpfit._solvers.problem import Problem
from xpfit._types import Array

#: One for the value and one for each of two derivatives; twice, since absent rows lag by a step.
_DUAL_STEPS = 6

Inverse = Callable[[Array], Array]


def follow_minimum(fixed: Problem, live: Problem, plane: Plane) -> Plane:
    """`plane`, the minimum of `fixed`, as a function of the arrays of its twin `live`."""
    penalty = fixed.penalty
    keep = None
    if not penalty.is_smooth:  # zeros stay zero
        keep = plane.coef != 0 if penalty.positive else (plane.coef != 0) | (penalty.l1 == 0)
    tall = fixed.table.width <= fixed.table.rows
    if not tall and keep is None:
        plane, unique = _follow_dual(fixed, live)
        return _spoiled_unless(fixed, unique, plane)
    inverse, unique = _tall_inverse(fixed, keep) if tall else _wide_inverse(fixed, keep)
    if keep is not None:
        unique = unique & _zeros_are_firm(fixed, plane, keep)
    for _ in range(2 if tall else 4):
        plane = live.newton_step(plane, inverse)
    return _spoiled_unless(fixed, unique, plane)


def _spoiled_unless(problem: Problem, unique: Array, plane: Plane) -> Plane:
    """Adds nothing to the value. Its derivative is zero, or NaN where the minimum is not unique."""
    sound = problem.backend.upcast(unique)
    return Plane(*[part + (problem.backend.xp.sqrt(0 * part + sound) - sound) for part in plane])


def _zeros_are_firm(problem: Problem, plane: Plane, keep: Array) -> Array:
    """False if a zero is on the point of moving, as that of a duplicated column is."""
    backend, penalty = problem.backend, problem.penalty
    gradient = problem.gradient(plane.coef, misfit(problem.table, plane))
    pressure = -gradient if penalty.positive else backend.xp.abs(gradient)
    everywhere = problem._replace(moments=problem.moments._replace(varies=None))
    noise = working_set.gradient_noise(everywhere, plane.coef, backend.eps(problem.table.dtype))
    return backend.all_per_problem(
        keep | (pressure + noise < (0.0 if penalty.l1 is None else penalty.l1))
    )


def _follow_dual(fixed: Problem, live: Problem) -> tuple[Plane, Array]:
    """Refine the n × n system of the live rows from zero, with the factor of the fixed ones.

    The system is (Z·Zᵀ + ridge)·α = y, as in `dual`, and `length` is Zᵀ·α.
    """
    backend, xp, l2 = fixed.backend, fixed.backend.xp, fixed.penalty.l2
    dual = duals.factorise(fixed._replace(table=fixed.table.materialised().widened()), None)
    unique, reach = dual.slack < TRUSTED, dual.reach
    if l2 is not None:
        unique = unique & backend.all_per_problem(l2 > 0)
        reach = xp.where(unique, live.penalty.l2, 1.0) ** -0.5
    root = xp.where(unique, dual.root, 0.0)  # a NaN here would spoil the value too

    table = live.table.widened()
    x, y, weights = table.block(0, table.rows)
    weights = (xp.ones_like(x[..., :1]) if weights is None else weights) / table.present
    mean_x, mean_y = [weights.mT @ side * float(table.intercept) for side in (x, y)]
    x, y = (x - mean_x) * reach.mT, y - mean_y
    # A square root has no derivative at zero, so absent rows stay out of the system. Each pulls on
    # the solution with its weight times its residual, which is zero but has a derivative.
    present, filler = dual.share > 0, dual.size * float(table.intercept)
    share = xp.where(present, xp.sqrt(xp.where(present, weights, 1.0)), 0.0)
    absent = xp.where(present, 0.0, weights) * dual.ridge

    alpha, length = 0 * share * y, 0 * reach * mean_y
    pull = alpha
    for _ in range(_DUAL_STEPS):
        residual = y - x @ length
        if table.masked:
            new = absent * residual
            length, pull = length + x.mT @ (new - pull), new
            residual = y - x @ length
        damped = dual.ridge * alpha + filler * share * backend.sum(share * alpha + pull)
        step = root @ (root.mT @ (share * residual - damped))
        alpha, length = alpha + step, length + x.mT @ (share * step)
    return Plane(reach * length, mean_y - mean_x @ (reach * length)), unique


def _tall_inverse(problem: Problem, keep: Array) -> tuple[Inverse, Array]:
    backend, moments = problem.backend, problem.moments
    if moments.xx is None:
        moments = moments._replace(xx=measure(problem.table, True).xx)
    factor = ladder.trusted_factor(problem._replace(moments=moments), keep)
    needed = problem.table.width if keep is None else backend.sum(backend.upcast(keep))
    return lambda gradient: factor.solve(backend, gradient), factor.rank == needed


def _wide_inverse(problem: Problem, keep: Array) -> tuple[Inverse, Array]:
    """By Woodbury's identity. That needs some penalty everywhere; further steps undo it."""
    backend = problem.backend
    problem = problem._replace(table=problem.table.materialised().widened())
    dual = duals.factorise(problem, keep, math.sqrt(backend.accum_eps))

    def inverse(gradient: Array) -> Array:
        values = wide.gather(problem, dual, dual.reach * dual.reach * gradient)
        back = wide.spread(problem, dual, dual.root @ (dual.root.mT @ values))
        return dual.reach * (dual.reach * gradient - back)

    # Steps shrink every error, unless the Hessian has a null space for some of it to stay in.
    width, l2 = problem.table.width, problem.penalty.l2
    probe = backend.from_host(np.sin(np.arange(1.0, width + 1) ** 2)[:, None], backend.accum_dtype)
    length = backend.xp.sqrt(problem.curvature)
    error = backend.safe_divide(probe, length) * backend.upcast(dual.reach > 0)
    for _ in range(2):
        curved = backend.safe_divide(
            wide.spread(problem, dual, wide.gather(problem, dual, error)), dual.reach
        )
        error = error - inverse(curved if l2 is None else curved + l2 * error)
    unique = backend.sum((error * length) ** 2) < backend.accum_eps**0.5
    dual = dual._replace(
        root=backend.xp.where(unique, dual.root, 0.0),
        reach=backend.xp.where(unique, dual.reach, 0.0),
    )
    return inverse, unique
