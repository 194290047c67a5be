"""A lasso path of many more features than rows, solved on the few columns that can matter.

For each window of penalties, the columns that are in use or foretold to enter become a problem of
their own. One product of its residuals with all columns then shows how many of its solutions leave
every other coefficient clearly at zero. Those are kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from xpfit._backend import kernel, map_arrays
from xpfit._data.dataset import Dataset
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import lasso_path, working_set
from xpfit._solvers.exact.lasso_path import Trail
from xpfit._solvers.exact.working_set import Point, WorkingSet
from xpfit._stats.statistics import measure
from xpfit._types import Array, given

#: There is room for this many times the columns that are foretold to enter, and for these.
_ROOM, _SPARE = 2, 192
#: Screening is repaid while it leaves out at least this share of the columns.
_LEAST_SAVING = 0.5


def solutions(problem: Problem, grid: Grid) -> Iterator[Solution]:
    """As `lasso_path.solutions`, from the start."""
    backend, (n_rows, n_features, *_) = problem.backend, problem.dims
    trail, done, most, least = lasso_path.first_trail(problem), 0, len(grid.l1), 0
    while done < len(grid.l1) and problem.dims.is_wide:
        window = grid.take(lasso_path.next_points(backend, grid, done, most))
        count, last = len(window.l1), problem._replace(penalty=window.at(-1))
        scores, n_used, n_entering = _foretell(last, trail, trail.reach(window.l1))
        n_entering = np.minimum(backend.to_host(n_entering), n_rows / _ROOM)
        size = int((backend.to_host(n_used) + _ROOM * n_entering).max()) + _SPARE
        size = backend.sizes.padded(max(size, least))
        if size > (1 - _LEAST_SAVING) * n_features:
            break
        chosen = WorkingSet(backend.top_k(scores, size))
        part = _restricted(problem, chosen)
        stacks = lasso_path.solutions(
            part, window._replace(pattern=part.penalty), chosen.take(backend, trail)
        )
        solution = map_arrays(lambda *arrays: backend.xp.concat(arrays), *stacks)
        penalties = window.stacked(backend, len(problem.batch))
        coef, gradient, passed = _check(problem._replace(penalty=penalties), part, chosen, solution)
        kept = lasso_path.count_leading(backend, passed)
        if kept:
            trail, least = trail.extended(coef, gradient, window.l1[:kept]), 0
            yield lasso_path.first(
                solution._replace(params=solution.params._replace(coef=coef)), kept
            )
        else:  # its gradient shows what is missing, and growing sets cannot cycle
            trail = trail.extended(coef, gradient, np.full(1, math.nan))
            least = size + size // 2
        done, most = done + kept, 2 * most if kept == count else max(1, 2 * kept)
    yield from lasso_path.solutions(problem, grid.take(np.arange(done, len(grid.l1))), trail)


@kernel
def _foretell(problem: Problem, trail: Trail, reach: float) -> tuple[Array, Array, Array]:
    """A score for each column, and counts of those that are in use and that will enter."""
    backend, coef = problem.backend, trail.coef
    noise = working_set.gradient_noise(problem, coef, problem.precision.working_eps)
    urge = working_set.urge(problem, Point(coef, trail.foretold(reach)[1], noise))
    is_used = coef != 0
    scores = backend.xp.where(is_used, math.inf, urge)
    return scores, backend.count(is_used), backend.count((urge > 0) & ~is_used)


@kernel
def _restricted(problem: Problem, chosen: WorkingSet) -> Problem:
    """To these columns alone. They are so few that the widest float costs little."""
    part = problem.take_columns(given(chosen.index)).with_data(Dataset.materialised)
    if part.data is None or part.precision.is_widest:
        return part
    part = part.upcast()
    stats = measure(given(part.data), part.coordinates, False)
    return part._replace(stats=stats._replace(noise=part.stats.noise, varies=part.stats.varies))


@kernel
def _check(
    problems: Problem, part: Problem, chosen: WorkingSet, solution: Solution
) -> tuple[Array, Array, Array]:
    """All coefficients and gradients, and whether no column that was left out is near to entering."""
    backend, xp, values = problems.backend, problems.backend.xp, solution.params.coef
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
