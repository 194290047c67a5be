"""What a solver is given and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import Backend, batch_shape
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import Covariances
from xpfit._rows.residuals import Misfit, Plane, misfit
from xpfit._rows.table import Table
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

    def completed(self) -> Solution:
        """With a rank, steps and a flag for every member, so that exact solutions can be stacked."""
        zero = 0 * self.plane.level[..., :1]
        steps = zero if self.steps is None else self.steps
        converged = zero == 0 if self.converged is None else self.converged
        return self._replace(rank=self.rank + zero, steps=steps, converged=converged)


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
    x, y = [backend.widen(centre) for centre in table.centre]
    return y - x @ plane.coef + plane.level


class Solver(ABC):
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

    @property
    def rows_per_step(self) -> int | None:
        """None unless its steps depend on single rows, so that moments cannot stand in for them."""
        return None

    @abstractmethod
    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        """Minimise the cost."""
