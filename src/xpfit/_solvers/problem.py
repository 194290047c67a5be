"""What a solver is given and what it returns."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from xpfit._backend import Backend, batch_shape, map_arrays
from xpfit._backend.batches import map_problems
from xpfit._inputs.penalty import Penalty
from xpfit._rows.accuracy import error_scale
from xpfit._rows.moments import Covariances
from xpfit._rows.residuals import Misfit, Plane, misfit
from xpfit._rows.table import Table
from xpfit._rows.triangle import Triangle, triangulate
from xpfit._rows.weights import effective_rows
from xpfit._types import Array


class Problem(NamedTuple):
    """A cost to minimise, all in the table's units. Several targets share one Hessian."""

    table: Table
    moments: Covariances
    penalty: Penalty
    start: Plane | None = None

    @property
    def backend(self) -> Backend:
        return self.table.backend

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(self.moments.xy, self.penalty.l1, self.penalty.l2, *(self.start or ()))

    @property
    def curvature(self) -> Array:
        """The second derivative of the cost in each coefficient, (..., d, 1)."""
        l2 = self.penalty.l2
        return self.moments.var_x if l2 is None else self.moments.var_x + l2

    @property
    def determined(self) -> Array:
        """Which coefficients the data or the penalty says anything about, or None if all."""
        varies, l2 = self.moments.varies, self.penalty.l2
        return varies if varies is None or l2 is None else varies | (l2 > 0)

    @property
    def eps(self) -> Any:
        """The relative rounding of the sums in its moments."""
        known = self.moments.eps
        return self.backend.eps(self.table.dtype) if known is None else known

    def triangle(self) -> tuple[Triangle, Array, Array]:
        """The triangle and the means of features and targets. They take a pass unless known."""
        moments = self.moments
        if moments.triangle is None:
            return triangulate(self.table)
        return moments.triangle, moments.mean_x, moments.mean_y

    def error_scale(self, coef: Array, free: Array, in_data: bool = False) -> Array:
        """`in_data` says that only the data's sums have rounded, whose errors a penalty damps."""
        curvature = self.curvature
        variance = self.moments.var_x if in_data else curvature
        return error_scale(self.table, variance, curvature, coef, free)

    def residual_square(self, coef: Array) -> Array:
        """About the mean squared residual at the minimum `coef`, from the moments."""
        backend, moments = self.backend, self.moments
        return backend.xp.abs(moments.var_y - backend.sum(coef * moments.xy))

    def rounding_of_a_pass(self, coef: Array, gain: Array) -> Array:
        """The squared error that refinement in the table's own arithmetic cannot get below."""
        backend, table, moments = self.backend, self.table, self.moments
        size = backend.sum(coef * coef * self.curvature) + moments.mean_y**2
        # Rounding in the residuals, and in their products with the features, mostly averages out.
        # A part does not, because equal rows round alike.
        averaged = gain * (4 * size + 64 * gain * self.residual_square(coef))
        return backend.eps(table.dtype) ** 2 * (size / 4 + averaged / effective_rows(table))

    def through_means(self, coef: Array) -> Plane:
        """`coef` with the level that is best for it."""
        return Plane(coef, self.moments.mean_y - self.moments.mean_x @ coef)

    def gradient(self, coef: Array, found: Misfit) -> Array:
        """Of the smooth part of the cost, with the level following `coef`."""
        gradient = found.slope - self.moments.mean_x.mT * found.mean
        return gradient if self.penalty.l2 is None else gradient + self.penalty.l2 * coef

    def move(self, step: Array, found: Misfit) -> Plane:
        """The change of a plane with this misfit, when its coefficients change by `step`."""
        level = -found.mean - self.moments.mean_x @ step
        return Plane(step, level if self.table.intercept else 0 * level)

    def newton_step(self, plane: Plane, inverse: Callable[[Array], Array]) -> Plane:
        """A step against the rows, with the signs of the coefficients held."""
        found = misfit(self.table, plane)
        gradient = self.gradient(plane.coef, found)
        if self.penalty.l1 is not None:
            gradient = gradient + self.penalty.l1 * self.backend.sign(
                self.backend.detach(plane.coef)
            )
        change = self.move(-inverse(gradient), found)
        return Plane(plane.coef + change.coef, plane.level + change.level)


class Solution(NamedTuple):
    """Counts and flags are (..., 1, 1). None stands for what a solver has nothing to say on."""

    plane: Plane
    #: Given if it is more accurate than the one that follows from the plane.
    intercept: Array = None
    rank: Array = None
    #: (..., 1, epochs)
    history: Array = None
    steps: Array = None
    converged: Array = None

    def completed(self, table: Table) -> Solution:
        """With all that any exact solution has, for every member, so that they can be stacked."""
        zero = 0 * self.plane.level[..., :1]
        steps = zero if self.steps is None else self.steps
        converged = zero == 0 if self.converged is None else self.converged
        intercept = intercept_of(table, self.plane) if self.intercept is None else self.intercept
        return Solution(self.plane, intercept, self.rank + zero, None, steps, converged)


def members_at_once(backend: Backend, matrix_size: int) -> int:
    """As many as fill a block with their matrices."""
    return max(1, backend.sizes.block_bytes // (8 * matrix_size))


def joined(backend: Backend, groups: list[Solution], batch: tuple[int, ...]) -> Solution:
    """Solutions of consecutive members as one. A short history is padded with its last cost."""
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


class Outcome(NamedTuple):
    """A solution in the user's units, whose plane refers to `origin`."""

    solution: Solution
    origin: Array
    #: On coef as it is, also if it was given for standardised columns.
    penalty: Penalty


def intercept_of(table: Table, plane: Plane) -> Array:
    if table.centre is None:
        return plane.level
    backend = table.backend
    x, y = [backend.upcast(centre) for centre in table.centre]
    return y - x @ plane.coef + plane.level


class Solver(ABC):
    #: Whether it stops near the minimum, and so cannot see the flattest directions.
    is_descent: ClassVar[bool] = False

    @property
    def is_unrolled(self) -> bool:
        """Whether derivatives follow its steps. If not, they are those of the minimum."""
        return False

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Settings that may be arrays."""
        return ()

    def check(self, penalty: Penalty) -> None:
        """Raise unless it can take `penalty`. Any solver must take l2."""
        if not penalty.is_smooth:
            raise ValueError(
                f"{type(self).__name__} takes neither l1 nor positive=True. "
                'Use solver="normal" or solver="batch".'
            )

    def traceable_alternative(self, penalty: Penalty) -> str | None:
        """If it loops until a test on values holds: what to pass where that cannot be traced."""
        return None

    def needs_square(self, table: Table, penalty: Penalty) -> bool:
        """Whether it works on the d × d covariances, `moments.xx`."""
        return True

    def matrix_size(self, problem: Problem) -> int:
        """About how many numbers the largest matrix has that it makes for each member."""
        return problem.table.width ** (1 if problem.moments.xx is None else 2)

    def solve_members(self, problem: Problem, progress: bool | None) -> Solution:
        """`solve`, for members that share X. Only a few at a time hold matrices of their own."""
        backend, batch = problem.backend, problem.batch
        most = members_at_once(backend, self.matrix_size(problem))
        if backend.traced or math.prod(batch) <= most:
            return self.solve(problem, progress)
        members = backend.arange(math.prod(batch))
        groups = map_problems(backend, self.solve, (problem, progress), batch, members, most)
        return joined(backend, groups, batch)

    @property
    def rows_per_step(self) -> int | None:
        """None unless its steps depend on single rows, so that moments cannot stand in for them."""
        return None

    @abstractmethod
    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        """Minimise the cost."""
