"""A lasso path of many more features than rows, solved on the few columns that can matter.

For each window of penalties, the columns that are in use or foretold to enter become a problem of
their own. One product of its residuals with all columns then shows how many of its solutions leave
every other coefficient clearly at zero. Those are kept.
"""

from __future__ import annotations

import math

from xpfit._backend import kernel, map_arrays
from xpfit._data.dataset import Dataset
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import lasso_path, working_set
from xpfit._solvers.exact.trail import Trail, plan
from xpfit._solvers.exact.working_set import WorkingSet
from xpfit._types import Array, given


def by_screening(problem: Problem, grid: Grid, trail: Trail) -> tuple[Solution, Trail] | None:
    """An `Attempt`, as `lasso_path.by_window` is."""
    backend, (chosen, grid) = problem.backend, plan(problem, grid, trail, trail.coef != 0)
    if chosen.index is None:
        return lasso_path.by_window(problem, grid, trail)
    count, (part, own_trail) = len(grid.l1), _restricted(problem, trail, chosen)
    own_grid = grid._replace(pattern=part.penalty)
    stacks = lasso_path.solutions(part, own_grid, own_trail, lasso_path.by_window)
    solution = map_arrays(lambda *arrays: backend.xp.concat(arrays), *stacks)

    values, points = solution.params.coef, lasso_path.padded(backend, count)
    values = (
        values
        if len(points) == count
        else backend.xp.take(values, backend.from_host(points), axis=0)
    )
    problems = problem._replace(penalty=grid.take(points).stacked(backend, len(problem.batch)))
    coef, gradient, passed = _check(problems, part, chosen, values)
    kept = min(count, lasso_path.count_leading(backend, passed))
    if not kept:
        return None
    solution = solution._replace(params=solution.params._replace(coef=coef))
    return lasso_path.first(solution, kept), trail.extended(coef, gradient, grid.l1[:kept])


@kernel
def _restricted(problem: Problem, trail: Trail, chosen: WorkingSet) -> tuple[Problem, Trail]:
    """To these columns alone. They are so few that the widest float costs little."""
    part = problem.take_columns(given(chosen.index)).with_data(Dataset.materialised)
    trail = chosen.take(problem.backend, trail)
    if part.data is None or part.precision.is_widest:
        return part, trail
    part = part.remeasured()
    bare = part._replace(penalty=part.penalty._replace(l2=None))
    return part, trail._replace(gradient=bare.gradient_at(trail.coef))


@kernel
def _check(
    problems: Problem, part: Problem, chosen: WorkingSet, values: Array
) -> tuple[Array, Array, Array]:
    """All coefficients and gradients, and whether no column that was left out is near to entering."""
    backend, xp = problems.backend, problems.backend.xp
    gradient = problems.operator.rmatvec(part.operator.residuals(values))
    zero = backend.full((problems.dims.n_features, 1), 0)
    # One bound on the noise serves the whole window.
    bare = problems._replace(penalty=problems.penalty._replace(l2=None))
    largest = chosen.put(backend, zero, xp.max(xp.abs(values), axis=0))
    noise = working_set.gradient_noise(bare, largest, problems.eps)
    limit = xp.where(noise < math.inf, -noise, math.inf)
    limit = chosen.put(backend, limit, xp.full_like(values[0, ...], math.inf))
    passed = backend.all_per_problem(problems.penalty.kkt_margin(backend, zero, gradient) <= limit)
    return chosen.put(backend, zero, values), gradient, passed
