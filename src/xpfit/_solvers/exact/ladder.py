"""Least squares and ridge, with as much care as the problem needs and no more.

1. Cholesky on the covariances, with an estimate of its error.
2. One step of refinement against the rows.
3. Blocked QR, and an SVD of its triangle for the rank.
4. Refinement with residuals in doubled precision.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._backend.batches import update_where
from xpfit._rows.accuracy import exposed_to_rounding
from xpfit._rows.doubled import doubled_intercept, precise_misfit
from xpfit._rows.residuals import Plane
from xpfit._rows.table import Table
from xpfit._rows.triangle import Triangle
from xpfit._solvers.exact.factor import MOST_STEPS, TRUSTED, Factor, by_cholesky, by_svd, directions
from xpfit._solvers.problem import Problem, Solution, intercept_of
from xpfit._types import Array


class Progress(NamedTuple):
    """The part of an estimate that refinement changes."""

    plane: Plane
    intercept: Array
    #: Whether another rung is called for.
    rough: Array


class Estimate(NamedTuple):
    plane: Plane
    intercept: Array
    rough: Array
    factor: Factor
    #: The means of the features, to the accuracy of the factor.
    mean_x: Array

    @property
    def progress(self) -> Progress:
        return Progress(*self[:3])

    def at(self, progress: Progress) -> Estimate:
        return Estimate(*progress, self.factor, self.mean_x)


def solve(problem: Problem) -> Solution:
    estimate = climb(problem, problem.determined)
    return Solution(estimate.plane, estimate.intercept, estimate.factor.rank)


def climb(problem: Problem, keep: Array) -> Estimate:
    """The minimum over the coefficients in `keep`, or over all if that is None."""
    first = _by_moments(problem, keep)
    return update_where(problem.backend, first.rough, _improve, (problem, keep, first), first)


def refined(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    """With the rough members refined against the rows. Its factor must be fit for that."""

    def refine(problem: Problem, keep: Array, estimate: Estimate) -> Progress:
        return _refine_hard(problem, keep, _refine_easy(problem, keep, estimate)).progress

    inputs = (problem, keep, estimate)
    return estimate.at(
        update_where(problem.backend, estimate.rough, refine, inputs, estimate.progress)
    )


def trusted_factor(problem: Problem, keep: Array) -> Factor:
    """The cheapest factor that is fit to refine with."""
    first = _by_moments(problem, keep)
    first = first._replace(rough=problem.backend.xp.ones_like(first.rough))
    return _with_trusted_factor(problem, keep, first).factor


def _with_trusted_factor(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    unfit = estimate.rough & ~(estimate.factor.slack < TRUSTED)
    return update_where(problem.backend, unfit, _by_rotations, (problem, keep), estimate)


def _improve(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    estimate = _with_trusted_factor(problem, keep, _refine_easy(problem, keep, estimate))
    return _refine_hard(problem, keep, estimate)


def _refine_easy(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    backend, table = problem.backend, problem.table
    if table.is_small or table.rounds_terms or not backend.can_stop:
        return estimate
    easy = _is_easy(problem, keep, estimate)
    return estimate.at(
        update_where(backend, easy, _refine_once, (problem, estimate), estimate.progress)
    )


def _refine_hard(problem: Problem, keep: Array, estimate: Estimate) -> Estimate:
    backend = problem.backend
    last = backend.flow.while_loop(
        lambda progress: _refine_precisely(problem, keep, estimate.at(progress)),
        estimate.progress,
        lambda progress: progress.rough,
        limit=MOST_STEPS if backend.can_stop else 2,
    )
    return estimate.at(last)


@kernel
def _by_moments(problem: Problem, keep: Array) -> Estimate:
    factor = by_cholesky(problem, keep)
    return judge_moments(problem, keep, factor, factor.solve(problem.backend, problem.moments.xy))


def judge_moments(problem: Problem, keep: Array, factor: Factor, coef: Array) -> Estimate:
    """The estimate for a solution of the normal equation."""
    backend, table, moments = problem.backend, problem.table, problem.moments
    plane = problem.through_means(coef)
    intercept = intercept_of(table, plane)
    # All is squared: errors, sizes, and how many times the error fits in the tolerance.
    parts = coef * coef * problem.curvature
    exposed = exposed_to_rounding(table, moments, backend.sum(parts))
    error = (factor.slack / table.tolerance) ** 2 * exposed
    accurate = error <= problem.error_scale(coef, keep, in_data=True)
    if table.is_small:
        # Care is cheap here. Each coefficient must be accurate by itself, or to its standard error.
        residual = moments.var_y - backend.sum(plane.coef * moments.xy)
        shorter = 25  # short sums round less
        certain = backend.all_per_problem(error * (table.rows / shorter) <= residual)
        accurate = accurate & backend.flow.cond(
            ~certain, lambda: _each_is_accurate(problem, parts, intercept, error / shorter), certain
        )
    return Estimate(plane, intercept, ~backend.all_per_problem(accurate), factor, moments.mean_x)


def _each_is_accurate(problem: Problem, parts: Array, intercept: Array, error: Array) -> Array:
    backend, centre = problem.backend, problem.table.centre
    accurate = error <= parts
    if centre is not None:
        reach = 1 + backend.sum(backend.safe_divide(centre.x.mT**2, problem.curvature))
        accurate = accurate & (error * reach <= intercept * intercept)
    return backend.all_per_problem(accurate)


@kernel
def _is_easy(problem: Problem, keep: Array, estimate: Estimate) -> Array:
    """Whether one step in the table's own arithmetic will reach the tolerance."""
    backend, coef, factor = problem.backend, estimate.plane.coef, estimate.factor
    size = backend.sum(coef * coef * problem.curvature) + problem.residual_square(coef)
    error = factor.slack**4 * size + problem.rounding_of_a_pass(coef, factor.gain)
    allowed = problem.table.tolerance**2 * problem.error_scale(coef, keep, in_data=True)
    return estimate.rough & backend.all_per_problem(error <= allowed)


@kernel
def _refine_once(problem: Problem, estimate: Estimate) -> Progress:
    plane = problem.newton_step(
        estimate.plane, lambda right: estimate.factor.solve(problem.backend, right)
    )
    rough = problem.backend.xp.zeros_like(estimate.rough)
    return Progress(plane, intercept_of(problem.table, plane), rough)


@kernel
def _by_rotations(problem: Problem, keep: Array) -> Estimate:
    triangle, mean_x, mean_y = problem.triangle()
    factor, coef = by_svd(problem, triangle, directions(problem, triangle, keep))
    return judge_rotations(problem, keep, factor, coef, (triangle, mean_x, mean_y))


def judge_rotations(
    problem: Problem, keep: Array, factor: Factor, coef: Array, rows: tuple[Triangle, Array, Array]
) -> Estimate:
    """The estimate for a solution from `rows`, which is `problem.triangle()`."""
    backend, table, (triangle, mean_x, mean_y) = problem.backend, problem.table, rows
    plane = Plane(coef, mean_y - mean_x @ coef)
    misses = backend.products.matmul(triangle.r, coef) - triangle.c
    residual = backend.sum(misses * misses) + triangle.rest**2
    size = backend.sum(coef * coef * problem.curvature) + mean_y**2
    error = factor.slack**2 * (size + factor.gain * residual)
    rough = backend.any_per_problem(error > _goal(table) ** 2 * problem.error_scale(coef, keep))
    return Estimate(plane, intercept_of(table, plane), rough, factor, mean_x)


def _goal(table: Table) -> float:
    """The relative error at which the last rungs stop. On small tables, every digit is cheap."""
    return table.backend.eps(table.precision) / 1000 if table.is_small else table.tolerance / 4


@kernel
def _refine_precisely(problem: Problem, keep: Array, estimate: Estimate) -> Progress:
    backend, table = problem.backend, problem.table
    plane, factor = estimate.plane, estimate.factor
    problem = problem._replace(moments=problem.moments._replace(mean_x=estimate.mean_x))
    found = precise_misfit(table, problem.moments, plane)
    gradient = problem.gradient(plane.coef, found)
    change = problem.move(-factor.solve(backend, gradient), found)
    intercept = doubled_intercept(table, plane, change)
    plane = Plane(plane.coef + change.coef, plane.level + change.level)

    # A share of the step is left as error, perhaps all of it in the flattest direction.
    left = factor.slack**2 * factor.gain * backend.xp.abs(backend.sum(gradient * change.coef))
    rough = backend.any_per_problem(
        left > _goal(table) ** 2 * problem.error_scale(plane.coef, keep)
    )
    return Progress(plane, intercept, rough)
