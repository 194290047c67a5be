"""The exact solvers. `select` picks the one that a problem calls for."""

from __future__ import annotations

from typing import ClassVar

from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import Solver
from xpfit._solvers.exact import dual, lasso, lasso_path, normal, ridge_path, screening, working_set


class NormalEquations(Solver):
    """Least squares and ridge through d × d matrices."""

    is_dual: ClassVar[bool] = False

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        return normal.solve(problem)

    def solve_batch(self, problem: Problem, progress: bool | None) -> Solution:
        family = ridge_path.as_family(problem, self.is_dual)
        if family is None:
            return super().solve_batch(problem, progress)
        return ridge_path.solve(family)


class DualEquations(NormalEquations):
    """Least squares and ridge through n × n matrices."""

    needs = "products"
    is_dual = True

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        return dual.solve(problem)

    def matrix_size(self, problem: Problem) -> int:
        return problem.dims.n_features * problem.dims.n_rows  # its QR holds all the rows


class ActiveSet(Solver):
    """The lasso, the elastic net and non-negative least squares."""

    needs = "products"
    takes_l1 = True

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        problem = lasso.prepared(problem)
        return self.methods(problem).point(problem)[0]

    @staticmethod
    def methods(problem: Problem) -> lasso_path.Methods:
        """Screening chooses columns by their values, which a trace cannot."""
        if problem.dims.is_wide and not problem.backend.traced:
            return lasso_path.Methods(screening.solve, screening.by_window)
        return lasso_path.DIRECT

    def matrix_size(self, problem: Problem) -> int:
        return working_set.matrix_size(problem)

    @property
    def traceable_alternative(self) -> str:
        return "solver=BatchGD(learning_rate, epochs)"
