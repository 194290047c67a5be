"""What a solver is, and what becomes of its solutions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._backend.batches import broadcast_batch, count_per_block, map_problems
from xpfit._inputs.options import check_choice
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem, Solution
from xpfit._types import Array, Shape, given

#: The exact methods. Their codes are arrays, since values decide which one runs, even under a trace.
_EXACT = (
    *("cholesky", "qr", "dual cholesky", "dual qr", "active set"),
    *("conjugate gradients", "projected newton"),
)
METHODS = tuple(name + suffix for name in _EXACT for suffix in ("", " + refinement"))
#: The code of a problem that was not solved.
NO_METHOD = -1.0


def method_code(backend: Backend, name: str) -> Array:
    return backend.full((1, 1), METHODS.index(name))


def with_refinement(code: Array) -> Array:
    return code + (1 - code % 2)


class Solver(ABC):
    """A base for a way to minimise the cost, which `fit` then takes as its `solver`.

    A subclass has `solve(problem, progress)`, which finds coef of shape (..., d, k) and returns
    `problem.solution(coef)`. `progress` is that argument of `fit`. Weights, terms, the intercept,
    units, chunks and derivatives are taken care of, so the cost that is left for each target is

        ½·coefᵀ·hessian·coef − coefᵀ·xy

    Arrays are of the library `problem.backend.xp`, in coordinates of xpfit's choice.

    Attributes
    ----------
    needs
        What `solve` reads:

        - "statistics": `problem.hessian`, (..., d, d), which is the covariances of the features plus
          l2 on the diagonal, and `problem.stats.xy`, their covariances with the targets.
        - "products", which build no d × d matrix: `problem.operator.matvec(coef)` and `rmatvec(values)`
          of a matrix Z with hessian = ZᵀZ + diag(`problem.penalty.l2`). That l2 is (..., d, 1) or None.
        - "rows": `problem.rows`, whose `reduce` and `parts` give blocks of x, y and weights. They are
          near their means, which are `problem.stats.mean_x` and `mean_y`. `Moments` have none.

    Examples
    --------
    >>> import xpfit
    >>> class ByElimination(Solver):
    ...     def solve(self, problem, progress):
    ...         solve = problem.backend.xp.linalg.solve
    ...         return problem.solution(solve(problem.hessian, problem.stats.xy))
    >>> xpfit.fit([0.0, 1.0, 2.0], [0.0, 2.0, 4.0], solver=ByElimination()).coef
    array([2.])
    """

    needs: ClassVar[Literal["statistics", "products", "rows"]] = "statistics"
    #: Whether it stops near the minimum, and so cannot see the flattest directions.
    is_descent: ClassVar[bool] = False
    #: Whether it takes l1 and bounds. Any solver must take l2.
    takes_l1: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        check_choice(f"{cls.__name__}.needs", cls.needs, ("statistics", "products", "rows"))

    @abstractmethod
    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        """Minimise the cost."""

    def solve_batch(self, problem: Problem, progress: bool | None) -> Solution:
        """`solve`, for problems that share X. Only a few at a time hold matrices of their own."""
        backend, batch = problem.backend, problem.batch
        at_once = count_per_block(backend, self.matrix_size(problem))
        if backend.traced or math.prod(batch) <= at_once:
            return self.solve(problem, progress)
        each = backend.arange(math.prod(batch))
        groups = map_problems(backend, self.solve, (problem, progress), batch, each, at_once)
        return _joined(backend, groups, batch)

    def matrix_size(self, problem: Problem) -> int:
        """About how many numbers the largest matrix has that it makes for each problem."""
        return int(problem.dims.n_features ** (2 if problem.has_gram else 1))

    @property
    def needs_only_sums(self) -> bool:
        """Whether it asks only for sums over the rows, which may then be sharded, or padded."""
        return self.needs == "statistics"

    @property
    def is_unrolled(self) -> bool:
        """Whether derivatives follow its steps. If not, they are those of the minimum."""
        return False

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Settings that may be arrays."""
        return ()

    @property
    def rows_per_step(self) -> int | None:
        """If its steps follow batches of rows, their size, so that chunks can be cut to match."""
        return None

    @property
    def traceable_alternative(self) -> str | None:
        """If it loops until a test on values holds: what to pass where that cannot be traced."""
        return None


class Outcome(NamedTuple):
    """A solution in the user's units, whose centred intercept refers to `origin`."""

    solution: Solution
    origin: Array | None
    #: On coef as it is, also if it was given for standardised columns.
    penalty: Penalty


def completed(backend: Backend, solution: Solution, batch: Shape) -> Solution:
    """An exact solution with every part, for every problem, so that it can be joined to others."""
    zero = 0 * solution.params.centred_intercept[..., :1]
    solution = solution._replace(
        rank=given(solution.rank) + zero,
        n_iter=zero if solution.n_iter is None else solution.n_iter,
        converged=zero == 0 if solution.converged is None else solution.converged,
    )
    return broadcast_batch(backend, solution, batch)


def across_targets(backend: Backend, solution: Solution, axis: int, keepdims: bool) -> Solution:
    """With one of each count and flag, where each target along `axis` has had its own."""
    xp = backend.xp

    def reduced(reduce: Any, value: Any) -> Any:
        has_axis = getattr(value, "ndim", 0) >= -axis
        return reduce(value, axis=axis, keepdims=keepdims) if has_axis else value

    reductions = xp.min, xp.sum, xp.max, xp.all, xp.max  # rank, history, n_iter, converged, method
    counts = map(reduced, reductions, solution[2:])
    return Solution(solution.params, solution.intercept, *counts)


def _joined(backend: Backend, groups: list[Solution], batch: Shape) -> Solution:
    """Solutions of consecutive problems as one. A short history is padded with its last cost."""
    xp = backend.xp

    def join(*parts: Array) -> Array:
        length = max(part.shape[-1] for part in parts)
        whole = xp.concat([padded(part, length) for part in parts])
        return xp.reshape(whole, (*batch, *whole.shape[-2:]))

    def padded(part: Array, length: int) -> Array:
        if part.shape[-1] == length:
            return part
        last = xp.broadcast_to(part[..., -1:], (*part.shape[:-1], length - part.shape[-1]))
        return xp.concat([part, last], axis=-1)

    return map_arrays(join, *groups)
