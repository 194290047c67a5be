"""The solvers. Each minimises the same cost, given a table and its moments."""

from __future__ import annotations

from typing import Literal

from xpfit._solvers.descent.batch import BatchGD
from xpfit._solvers.descent.stochastic import SGD, MiniBatchGD
from xpfit._solvers.exact import NormalEquation
from xpfit._solvers.problem import Solver

SolverName = Literal["normal", "batch", "sgd", "minibatch"]

SOLVERS: dict[str, Solver] = {
    "normal": NormalEquation(),
    "batch": BatchGD(),
    "sgd": SGD(),
    "minibatch": MiniBatchGD(),
}


def choose_solver(solver: object) -> Solver:
    if isinstance(solver, Solver):
        return solver
    if isinstance(solver, str) and solver in SOLVERS:
        return SOLVERS[solver]
    raise ValueError(
        f"solver must be one of {', '.join(map(repr, SOLVERS))}, or a solver with its settings, "
        f"such as BatchGD(learning_rate=0.1), but is {solver!r}."
    )
