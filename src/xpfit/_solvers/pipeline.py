"""From a table and a penalty in the user's units to a solution in them, by any solver."""

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import Moments, centre_and_measure, deviation, measure, survey
from xpfit._rows.residuals import Plane
from xpfit._rows.table import Table
from xpfit._solvers.derivative import follow_minimum
from xpfit._solvers.problem import Problem, Solution, Solver, intercept_of
from xpfit._types import Array


class Outcome(NamedTuple):
    """A solution in the user's units, whose plane refers to `origin`."""

    solution: Solution
    origin: Array
    #: On coef as it is, also if it was given for standardised columns.
    penalty: Penalty


def minimise(
    table: Table,
    design: Design,
    penalty: Penalty,
    solver: Solver,
    start: Plane | None = None,
    progress: bool | None = None,
) -> Outcome:
    """`start` refers to the origin: its level is the intercept."""
    backend = table.backend
    if penalty.l2 is not None and penalty.l2.shape[-1] > 1:
        return _target_by_target(table, design, penalty, solver, start, progress)
    differentiable = backend.may_differentiate((table, penalty, start, solver.inputs))
    if solver.is_unrolled or not differentiable:
        table = table._replace(whole=differentiable)
        problem, penalty = pose(*survey(table, design, solver.needs_square(table)), penalty, start)
        return Outcome(*_in_users_units(problem, solver.solve(problem, progress)), penalty)

    fixed = backend.detach(table)
    problem, _ = pose(
        *survey(fixed, design, solver.needs_square(table)), *backend.detach((penalty, start))
    )
    solution = solver.solve(problem, progress)
    table = table._replace(unit=problem.table.unit, centre=problem.table.centre, whole=True)
    live, penalty = pose(table, problem.moments, penalty, None)
    intercept = (
        intercept_of(table, solution.plane) if solution.intercept is None else solution.intercept
    )
    plane, intercept = backend.with_derivative((solution.plane, intercept), _follow, live)
    solution = solution._replace(plane=plane, intercept=intercept)
    return Outcome(*_in_users_units(problem, solution), penalty)


def _follow(live: Problem, value: tuple[Plane, Array]) -> tuple[Plane, Array]:
    fixed = live.backend.detach(live)
    plane = follow_minimum(fixed._replace(table=fixed.table._replace(whole=False)), live, value[0])
    return plane, intercept_of(live.table, plane)


def pose(
    table: Table, moments: Moments, penalty: Penalty, start: Plane | None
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
        limit = float(backend.xp.finfo(backend.wide).max) ** 0.5
        inner = map_arrays(lambda strength: backend.xp.clip(strength, max=limit), inner)
    if start is not None:
        coef, level = start.coef * unit_x / unit_y, start.level / unit_y
        start = Plane(coef, level - intercept_of(table, Plane(coef, 0 * level)))
    return Problem(table, moments, inner, start), penalty


def _wide_units(table: Table) -> tuple[Array, Array]:
    assert table.unit is not None
    x, y = [table.backend.cast(unit, table.backend.wide) for unit in table.unit]
    return x.mT, y


def _deviations(table: Table, moments: Moments) -> Array:
    if not table.intercept:
        moments = centre_and_measure(table._replace(intercept=True), False)[1]
    elif table.whole:  # `moments` may be detached
        moments = measure(table, False)
    return deviation(table, moments)


@kernel
def _in_users_units(problem: Problem, solution: Solution) -> tuple[Solution, Array]:
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    (coef, level), intercept, origin = solution.plane, solution.intercept, None
    if intercept is None:
        intercept = intercept_of(table, solution.plane)
    if table.centre is not None:
        origin, level = table.centre.x, level + backend.cast(table.centre.y, backend.wide)
    converged = solution.converged
    if table.unit is not None:
        unit_x, unit_y = _wide_units(table)
        coef, level, intercept = coef * unit_y / unit_x, level * unit_y, intercept * unit_y
        origin = None if origin is None else origin * table.unit.x
        # Here nothing was raised on bad values, or the result may be out of range.
        sound = _is_finite(
            backend, problem.moments.var_x, problem.moments.var_y, *problem.penalty[:2]
        )
        sound = sound & _is_finite(backend, backend.cast(coef, table.precision), intercept)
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
            finite = backend.every(backend.xp.isfinite(array)) & finite
    return finite


def _target_by_target(
    table: Table,
    design: Design,
    penalty: Penalty,
    solver: Solver,
    start: Plane | None,
    progress: bool | None,
) -> Outcome:
    """Make each target a member that shares X, since it has a Hessian of its own."""
    xp = table.backend.xp

    def apart(array: Array) -> Array:
        return array.mT[..., None]

    def together(array: Array) -> Array:
        return array[..., 0].mT if array.ndim > 2 else array

    shared = map_arrays(lambda array: array[..., None, :, :] if array.ndim >= 2 else array, table)
    members = shared._replace(y=apart(table.y))
    solution, origin, penalty = minimise(
        members, design, map_arrays(apart, penalty), solver, map_arrays(apart, start), progress
    )

    def over_targets(reduce: Any, array: Array) -> Array:
        return None if array is None else reduce(array, axis=-3)

    joined = Solution(
        map_arrays(together, solution.plane),
        together(solution.intercept),
        over_targets(xp.min, solution.rank),
        over_targets(xp.sum, solution.history),
        over_targets(xp.max, solution.steps),
        over_targets(xp.all, solution.converged),
    )
    return Outcome(
        joined, None if origin is None else origin[..., 0, :, :], map_arrays(together, penalty)
    )
