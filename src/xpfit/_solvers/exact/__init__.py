"""The default solver: the exact minimum, by the method that the problem calls for."""

from xpfit._inputs.penalty import Penalty
from xpfit._rows.table import Table
from xpfit._solvers.exact import ladder, wide
from xpfit._solvers.problem import Problem, Solution, Solver


class NormalEquation(Solver):
    def stops_on_values(self, penalty: Penalty) -> str | None:
        return None

    def needs_square(self, table: Table) -> bool:
        return table.width <= table.rows

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        return wide.solve(problem) if problem.moments.xx is None else ladder.solve(problem)
