"""From a table and a penalty in the user's units to a solution in them, by any solver."""

from __future__ import annotations

import math
from typing import Any

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import Covariances, centre_and_measure, deviation, measure, survey
from xpfit._rows.residuals import Plane
from xpfit._rows.summary import Summary, survey_from
from xpfit._rows.table import Table
from xpfit._solvers.derivative import follow_minimum
from xpfit._solvers.problem import Outcome, Problem, Solution, Solver, intercept_of
from xpfit._solvers.targets import (
    apart,
    columns_apart,
    columns_together,
    differ_by_target,
    solve_targets,
)
from xpfit._solvers.terms import check_terms
from xpfit._types import Array


def minimise(
    table: Table,
    design: Design,
    penalty: Penalty,
    solver: Solver,
    start: Plane | None = None,
    progress: bool | None = None,
    summary: Summary | None = None,
) -> Outcome:
    """`start` refers to the origin: its level is the intercept. A `summary` saves the first pass."""
    backend, square = table.backend, solver.needs_square(table, penalty)
    differentiable = backend.may_differentiate((table, penalty, start, solver.inputs))
    implicit = differentiable and not solver.is_unrolled
    given = (
        backend.detach((table, penalty, start))
        if implicit
        else (table._replace(whole=differentiable), penalty, start)
    )
    problem, users = pose(*surveyed(given[0], design, square, summary), *given[1:])
    # A given recurrence is right as it is, whatever its terms.
    doubts = None if solver.is_unrolled else check_terms(problem, design, solver.is_descent)
    solution = solve_targets(solver, problem, progress)
    if implicit:
        table = table._replace(unit=problem.table.unit, centre=problem.table.centre, whole=True)
        live, users = pose(table, problem.moments, penalty, None)
        intercept = (
            intercept_of(table, solution.plane)
            if solution.intercept is None
            else solution.intercept
        )
        plane, intercept = backend.flow.with_derivative((solution.plane, intercept), _follow, live)
        solution = solution._replace(plane=plane, intercept=intercept)
    if doubts is not None:
        solution = doubts.applied_to(backend, solution)
    return Outcome(*in_users_units(problem, solution), users)


def surveyed(
    table: Table, design: Design, square: bool, summary: Summary | None
) -> tuple[Table, Covariances]:
    return survey(table, design, square) if summary is None else survey_from(summary, table)


def _follow(live: Problem, value: tuple[Plane, Array]) -> tuple[Plane, Array]:
    if differ_by_target(live):
        return columns_together(_follow(apart(live), columns_apart(value)))
    fixed = live.backend.detach(live)
    plane = follow_minimum(fixed._replace(table=fixed.table._replace(whole=False)), live, value[0])
    return plane, intercept_of(live.table, plane)


def pose(
    table: Table, moments: Covariances, penalty: Penalty, start: Plane | None
) -> tuple[Problem, Penalty]:
    """The problem in the table's units, and its penalty on coef in the user's."""
    backend = table.backend
    unit_x, unit_y = (1.0, 1.0) if table.unit is None else _wide_units(table)
    inner = penalty
    if penalty.standardize:
        spread = _deviations(table, moments)
        inner = penalty.times(spread)._replace(standardize=False)
        penalty = inner.times(unit_x)
    elif table.unit is not None:
        inner = penalty.times(1 / unit_x)
    if table.unit is not None:
        inner = inner._replace(l1=None if inner.l1 is None else inner.l1 / unit_y)
        # Past this, a coefficient is zero to all digits either way.
        limit = float(backend.xp.finfo(backend.accum_dtype).max) ** 0.5
        inner = map_arrays(lambda strength: backend.xp.clip(strength, max=limit), inner)
    if start is not None:
        coef, level = start.coef * unit_x / unit_y, start.level / unit_y
        start = Plane(coef, level - intercept_of(table, Plane(coef, 0 * level)))
    return Problem(table, moments, inner, start), penalty


def _wide_units(table: Table) -> tuple[Array, Array]:
    assert table.unit is not None
    x, y = [table.backend.upcast(unit) for unit in table.unit]
    return x.mT, y


def _deviations(table: Table, moments: Covariances) -> Array:
    if not table.intercept:
        moments = centre_and_measure(table._replace(intercept=True), False)[1]
    elif table.whole:  # `moments` may be detached
        moments = measure(table, False)
    return deviation(table, moments)


@kernel
def in_users_units(problem: Problem, solution: Solution) -> tuple[Solution, Array]:
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    (coef, level), intercept, origin = solution.plane, solution.intercept, None
    if intercept is None:
        intercept = intercept_of(table, solution.plane)
    if table.centre is not None:
        origin, level = table.centre.x, level + backend.upcast(table.centre.y)
    converged = solution.converged
    if table.unit is not None or table.dtype != table.precision:
        squares = coef * coef * problem.moments.var_x
        matters = squares > backend.eps(table.precision) ** 2 * backend.sum(squares)
        if table.unit is not None:
            unit_x, unit_y = _wide_units(table)
            coef, level, intercept = coef * unit_y / unit_x, level * unit_y, intercept * unit_y
            origin = None if origin is None else origin * table.unit.x
        # Under a trace nothing was raised on bad values, and a result may be out of range.
        results = [backend.cast(part, table.precision) for part in (coef, intercept)]
        sound = _is_finite(
            backend, problem.moments.var_x, problem.moments.var_y, *problem.penalty[:2], *results
        )
        vanished = matters & (xp.abs(results[0]) < xp.finfo(table.precision).smallest_normal)
        sound = sound & backend.all_per_problem(~vanished)
        coef, level, intercept = [
            xp.where(sound, part, math.nan) for part in (coef, level, intercept)
        ]
        converged = sound if converged is None else converged & sound
    return solution._replace(
        plane=Plane(coef, level), intercept=intercept, converged=converged
    ), origin


def _is_finite(backend: Backend, *arrays: Array) -> Array:
    finite: Any = True
    for array in arrays:
        if array is not None:
            finite = backend.all_per_problem(backend.xp.isfinite(array)) & finite
    return finite
