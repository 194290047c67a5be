"""Coordinates in which the features and the intercept are uncorrelated and of unit size.

There the covariance of the estimates is a well-conditioned "meat" M over n. A linear function of
the parameters, such as a coefficient or a prediction, is a row u there, with variance u·M·uᵀ / n.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._solvers.exact.factor import Factor, by_svd, directions
from xpfit._solvers.problem import Problem
from xpfit._types import Array


class Whitening(NamedTuple):
    """In the table's units, about its centre."""

    root: Array
    mean_x: Array
    #: With full rank these are None. If not, the null directions over their rounding, in columns.
    null: Array = None
    #: For each constant feature, one over its rounding.
    fixed: Array = None

    def rows(self, backend: Backend, x: Array, level: Array) -> Array:
        """The function level·θ₀ + x·θ, for rows x, as u. `level` is a column, or one number."""
        offsets = x - level * self.mean_x
        return backend.xp.concat([offsets @ self.root, level + 0 * offsets[:, :1]], axis=-1)

    def identifies(self, backend: Backend, x: Array, level: Array, u: Array, slack: Array) -> Array:
        """Whether all solutions agree on that function, as a column. `slack` excuses rounding in x."""
        if self.null is None:
            return backend.all_per_problem(backend.xp.isfinite(u[:, None, :]))[:, 0, :]
        offsets = x - level * self.mean_x
        along = backend.sum((offsets @ self.null) ** 2, -1)
        return (along <= 16 * backend.sum(u * u, -1)) & (
            backend.sum((offsets * self.fixed.mT) ** 2, -1) <= slack
        )


def whiten(problem: Problem, factor: Factor) -> Whitening:
    """`factor` is the solver's, which serves if it is of full rank and accurate by itself."""
    backend, table = problem.backend, problem.table
    if backend.all(
        (factor.slack <= 4 * table.tolerance) & (factor.rank == table.width) & (factor.gain < 1e4)
    ):
        return Whitening(factor.root, problem.moments.mean_x)
    whitening, singular = _by_rotations(problem)
    return whitening if backend.any(singular) else whitening._replace(null=None, fixed=None)


@kernel
def _by_rotations(problem: Problem) -> tuple[Whitening, Array]:
    backend, xp = problem.backend, problem.backend.xp
    triangle, mean_x, _ = problem.triangle()
    found = directions(problem, triangle, problem.determined)
    factor, _ = by_svd(problem, triangle, found)
    level = xp.max(xp.where(found.present, 0.0, found.noise), axis=-2, keepdims=True)
    null = backend.safe_divide(found.scale * xp.where(found.present.mT, 0.0, found.v), level)
    noise = backend.at_least(xp.sqrt(problem.moments.noise), backend.accum_eps**2)
    fixed = xp.where(found.scale == 0, 1 / noise, 0.0)
    return Whitening(factor.root, mean_x, null, fixed), factor.rank < problem.table.width
