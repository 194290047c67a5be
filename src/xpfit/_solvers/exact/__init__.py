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
    """The lasso, the elastic net and least squares within bounds."""

    needs = "products"
    takes_l1 = True
    needs_only_sums = True
    methods: ClassVar[lasso_path.Methods] = lasso_path.DIRECT

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        return self.methods.point(lasso.prepared(problem))[0]

    def matrix_size(self, problem: Problem) -> int:
        return working_set.matrix_size(problem)

    @property
    def traceable_alternative(self) -> str:
        return "solver=BatchGD(learning_rate, epochs)"


class Screening(ActiveSet):
    """The same with more features than rows, on the few columns that can matter."""

    methods = lasso_path.Methods(screening.solve, screening.by_window)
