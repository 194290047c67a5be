"""The default solver: the exact minimum, by the method that the problem calls for."""

from __future__ import annotations

import math

from xpfit._inputs.penalty import Penalty
from xpfit._rows.table import Table
from xpfit._solvers.exact import family, ladder, lasso, wide, working_set
from xpfit._solvers.problem import Problem, Solution, Solver


class NormalEquation(Solver):
    def check(self, penalty: Penalty) -> None:
        """It takes every penalty."""

    def traceable_alternative(self, penalty: Penalty) -> str | None:
        return None if penalty.is_smooth else "solver=BatchGD(learning_rate, epochs)"

    def needs_square(self, table: Table, penalty: Penalty) -> bool:
        return (
            table.width <= table.rows if penalty.is_smooth else lasso.needs_square(table, penalty)
        )

    def matrix_size(self, problem: Problem) -> int:
        if not problem.penalty.is_smooth:
            return working_set.matrix_size(problem)
        width, rows = problem.table.width, problem.table.rows
        return width * min(width, rows)  # QR of a wide table holds all its rows

    def solve_members(self, problem: Problem, progress: bool | None) -> Solution:
        many = math.prod(problem.batch) >= family.LEAST_MEMBERS
        if many and problem.penalty.is_smooth and not problem.backend.traced:
            related = family.as_family(problem)
            if related is not None:
                return family.solve(related)
        return super().solve_members(problem, progress)

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        if not problem.penalty.is_smooth:
            return lasso.solve(problem)
        return wide.solve(problem) if problem.moments.xx is None else ladder.solve(problem)
