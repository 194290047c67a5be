"""Least squares and ridge, with as much care as the problem needs and no more.

1. Cholesky on the covariances, with an estimate of its error.
2. One step of refinement against the rows.
3. Blocked QR, and an SVD of its triangle for the rank.
4. Refinement with residuals in doubled precision.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._rows.doubled import column_grid, doubled_intercept, doubled_misfit
from xpfit._rows.moments import recentre
from xpfit._rows.residuals import Plane, misfit
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import triangulate
from xpfit._solvers.exact.factor import TRUSTED, Factor, by_cholesky, by_svd, directions
from xpfit._solvers.problem import Problem, Solution, intercept_of
from xpfit._types import Array


class Estimate(NamedTuple):
    plane: Plane
    intercept: Array
    factor: Factor
    #: The means of the features, to the accuracy of the factor.
    mean_x: Array
    #: Whether another rung is called for.
    rough: Array


def solve(problem: Problem) -> Solution:
    estimate = climb(problem, problem.determined)
    return Solution(estimate.plane, estimate.intercept, estimate.factor.rank)


def climb(problem: Problem, keep: Array) -> Estimate:
    """The minimum over the coefficients in `keep`, or over all if that is None."""
    first = _by_moments(problem, keep)
    return problem.backend.redo(first.rough, _improve, (problem, keep, first), first)


def trusted_factor(problem: Problem, keep: Array) -> Factor:
    """The cheapest factor that is fit to refine with."""
    first = _by_moments(problem, keep)
    first = first._replace(rough=problem.backend.xp.ones_like(first.rough))
    return _with_trusted_factor(problem, keep, first).factor


def _with_trusted_factor(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    unfit = estimate.rough & ~(estimate.factor.slack < TRUSTED)
    return problem.backend.redo(unfit, _by_rotations, (problem, keep), estimate)


def _improve(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    backend = problem.backend
    if not problem.table.is_small and backend.can_stop:
        easy = _is_easy(problem, estimate)
        estimate = backend.redo(easy, _refine_once, (problem, estimate), estimate)
    estimate = _with_trusted_factor(problem, keep, estimate)
    return backend.repeat(
        lambda estimate: _refine_precisely(problem, estimate),
        estimate,
        lambda estimate: estimate.rough,
        limit=6 if backend.can_stop else 2,
    )


@kernel
def _by_moments(problem: Problem, keep: Array) -> Estimate:
    backend, table, moments = problem.backend, problem.table, problem.moments
    factor = by_cholesky(problem, keep)
    plane = problem.through_means(factor.solve(backend, moments.xy))
    intercept = intercept_of(table, plane)
    # All is squared: errors, sizes, and how many times the error fits in the tolerance.
    parts = plane.coef * plane.coef * problem.curvature
    size = backend.total(parts)
    error = (factor.slack / table.tolerance) ** 2 * (
        size + moments.var_y * min(1, 256 / table.rows)
    )
    accurate = error <= size
    if table.is_small:
        # Care is cheap here. Each coefficient must be accurate by itself, or to its standard error.
        residual = moments.var_y - backend.total(plane.coef * moments.xy)
        error = error / 25  # short sums round less
        certain = backend.every(error * table.rows <= residual)
        accurate = accurate & backend.branch(
            ~certain, lambda: _each_is_accurate(problem, parts, intercept, error), certain
        )
    return Estimate(plane, intercept, factor, moments.mean_x, ~backend.every(accurate))


def _each_is_accurate(problem: Problem, parts: Array, intercept: Array, error: Array) -> Array:
    backend, centre = problem.backend, problem.table.centre
    accurate = error <= parts
    if centre is not None:
        reach = 1 + backend.total(backend.divide(centre.x.mT**2, problem.curvature))
        accurate = accurate & (error * reach <= intercept * intercept)
    return backend.every(accurate)


@kernel
def _is_easy(problem: Problem, estimate: Estimate) -> Array:
    """Whether one step in the table's own arithmetic will reach the tolerance."""
    backend, table, moments = problem.backend, problem.table, problem.moments
    coef, factor = estimate.plane.coef, estimate.factor
    size = backend.total(coef * coef * problem.curvature)
    residual = backend.xp.abs(moments.var_y - backend.total(coef * moments.xy))
    # Rounding in the residuals, and in their products with the features, averages out over rows.
    floor = backend.eps(table.dtype) ** 2 * factor.gain * (4 * size + 64 * factor.gain * residual)
    error = factor.slack**4 * (size + residual) + floor / table.rows
    return estimate.rough & backend.every(error <= table.tolerance**2 * size)


@kernel
def _refine_once(problem: Problem, estimate: Estimate) -> Estimate:
    plane = problem.newton_step(
        estimate.plane, lambda right: estimate.factor.solve(problem.backend, right)
    )
    rough = problem.backend.xp.zeros_like(estimate.rough)
    return estimate._replace(plane=plane, intercept=intercept_of(problem.table, plane), rough=rough)


@kernel
def _by_rotations(problem: Problem, keep: Array) -> Estimate:
    backend, table = problem.backend, problem.table
    triangle, mean_x, mean_y = triangulate(table)
    factor, coef = by_svd(problem, triangle, directions(problem, triangle, keep))
    plane = Plane(coef, mean_y - mean_x @ coef)
    size = backend.total(coef * coef * problem.curvature)
    error = factor.slack**2 * (size + factor.gain * triangle.rest**2)
    rough = ~backend.every(~(error > _goal(table) ** 2 * size))
    return Estimate(plane, intercept_of(table, plane), factor, mean_x, rough)


def _goal(table: Table) -> float:
    """The relative error at which the last rungs stop. On small tables, every digit is cheap."""
    return table.backend.eps(table.precision) / 1000 if table.is_small else table.tolerance / 4


@kernel
def _refine_precisely(problem: Problem, estimate: Estimate) -> Estimate:
    backend, xp = problem.backend, problem.backend.xp
    table, moments = problem.table.widened(), problem.moments._replace(mean_x=estimate.mean_x)
    plane, factor = estimate.plane, estimate.factor
    shift = 0 * moments.mean_x  # of the centre, which doubled precision needs on a grid
    if table.precision != backend.wide or table.offset is not None:
        found = misfit(table, plane)
    else:
        grid = column_grid(table, xp.maximum(moments.var_x, moments.noise).mT)
        if table.centre is not None:
            centre = Pair(xp.round(table.centre.x / grid) * grid, table.centre.y)
            shift = centre.x - table.centre.x
            plane = Plane(plane.coef, plane.level + shift @ plane.coef)
            table, moments = recentre(table, moments, centre)
        square = xp.abs(moments.var_y - backend.total(plane.coef * moments.xy))
        found = doubled_misfit(
            table, plane, grid, square + backend.eps(backend.wide) * moments.var_y
        )

    moved = problem._replace(table=table, moments=moments)
    whitened = backend.matmul(factor.root.mT, moved.gradient(plane.coef, found))
    change = moved.move(-backend.matmul(factor.root, whitened), found)
    intercept = doubled_intercept(table, plane, change)
    coef = plane.coef + change.coef
    level = plane.level + change.level - shift @ coef

    left = factor.slack**2 * factor.gain * backend.total(whitened * whitened)
    rough = ~backend.every(
        ~(left > _goal(table) ** 2 * backend.total(coef * coef * problem.curvature))
    )
    return estimate._replace(plane=Plane(coef, level), intercept=intercept, rough=rough)
