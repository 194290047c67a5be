"""The exact solvers for a sparse X with many columns. They iterate, and factor only if that stalls."""

from __future__ import annotations

import math
import sys

from xpfit._backend import map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._errors import warn_unconverged
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import Solver, completed
from xpfit._solvers.exact import (
    ActiveSet,
    DualEquations,
    NormalEquations,
    iterative,
    lasso,
    lasso_path,
    sparse_lasso,
)
from xpfit._solvers.exact.working_set import Point
from xpfit._types import given

#: A matrix of this many values, 512 MB, is the largest that a stalled iteration is replaced by.
_MOST_FACTORED = 2**26
#: A product takes as long for each entry as this many multiplications of a dense factorisation.
_DENSE_WORK_PER_ENTRY = 100
#: Steps before the iteration counts as stalled. Well-scaled problems take a few dozen.
_FEWEST_STEPS, _MOST_STEPS = 1000, 20_000
#: About so many steps does each point of a path take.
_STEPS_PER_PENALTY = 100


class ConjugateGradients(Solver):
    """Least squares and ridge."""

    needs = "products"

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        problem = problem.materialised()
        solution = iterative.solve(problem, _limit(problem))
        if problem.backend.all(given(solution.converged)) or not _can_factor(problem):
            return _reported(problem, solution)
        solver, problem = _by_factoring(problem)
        return completed(problem.backend, solver.solve(problem, progress), problem.batch)

    def solve_batch(self, problem: Problem, progress: bool | None) -> Solution:
        """One decomposition serves all penalties, if that costs less than the steps of each."""
        problem, count = problem.materialised(), math.prod(problem.batch)
        if _can_factor(problem) and _cost_of_factoring(problem) <= _STEPS_PER_PENALTY * count:
            solver, problem = _by_factoring(problem)
            return solver.solve_batch(problem, progress)
        return super().solve_batch(problem, progress)

    def matrix_size(self, problem: Problem) -> int:
        return sys.maxsize  # together, all would take as many steps as the slowest


def _by_factoring(problem: Problem) -> tuple[Solver, Problem]:
    if problem.dims.is_wide:
        return DualEquations(), problem
    return NormalEquations(), problem.with_gram()


def _by_projected_newton(problem: Problem) -> tuple[Solution, Point]:
    """Of one problem, which may have leading axes of size 1."""
    backend, batch = problem.backend, problem.batch
    problem = problem.materialised()
    problem = map_arrays(
        lambda array: backend.xp.reshape(array, array.shape[-2:]) if array.ndim > 2 else array,
        problem,
    )
    solution, point = sparse_lasso.solve(problem, _limit(problem))
    if not backend.all(given(solution.converged)):
        working_set = 2 * int(given(solution.rank)[0, 0])
        if working_set**2 <= _MOST_FACTORED:
            solution, point = lasso.solve_prepared(problem.starting_at(point.coef))
        else:
            _reported(problem, solution)
    return broadcast_batch(backend, (solution, point), batch)


class ProjectedNewton(ActiveSet):
    """The lasso, the elastic net and least squares within bounds."""

    methods = lasso_path.Methods(_by_projected_newton, lambda *_: None, extrapolates=True)

    def matrix_size(self, problem: Problem) -> int:
        return sys.maxsize  # each problem has columns of its own, so they are solved one by one


def _can_factor(problem: Problem) -> bool:
    n_rows, n_features, *_ = problem.dims
    return min(n_rows, n_features) * n_features <= _MOST_FACTORED


def _cost_of_factoring(problem: Problem) -> int:
    """In steps."""
    n_rows, n_features, *_ = problem.dims
    step = _DENSE_WORK_PER_ENTRY * n_rows * given(problem.dims.row_entries)
    return min(n_rows, n_features) ** 2 * n_features // step


def _limit(problem: Problem) -> int:
    if not _can_factor(problem):
        return _MOST_STEPS
    return min(max(_FEWEST_STEPS, _cost_of_factoring(problem)), _MOST_STEPS)


def _reported(problem: Problem, solution: Solution) -> Solution:
    if not problem.backend.all(given(solution.converged)):
        warn_unconverged(
            "The fit has not reached the promised accuracy: the columns of this sparse X are too "
            "alike, and too many to factor. Leave out those that repeat others, or add some l2."
        )
    return solution
