"""The smooth cost as a descent sees it: a value, a gradient, and products with the Hessian.

With the Gram matrix, all three follow from one known point θ₀, since the cost is quadratic:

    ∇J(θ) = ∇J(θ₀) + H·(θ − θ₀),    J(θ) = J(θ₀) + ½·(θ − θ₀)ᵀ·(∇J(θ₀) + ∇J(θ)).

Without it, each takes a pass over the rows.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._data.coordinates import Params
from xpfit._linalg.tolerances import start_vector
from xpfit._objective.problem import Problem
from xpfit._stats.residuals import Probe, ResidualStats
from xpfit._types import Array, Index

#: Power iteration starts near the vector of ones, which correlated columns lean towards.
_LEAN = 1.5


class Point(NamedTuple):
    """`cost` is (..., 1, k). Both it and `gradient` leave out the l1 penalty."""

    theta: Array
    cost: Array
    gradient: Array


class Objective(NamedTuple):
    problem: Problem
    #: Of θ, if the problem has a Gram matrix, and the known point.
    hessian: Array | None
    anchor: Point
    #: Diagonal. A step of −rate·preconditioner·gradient is a plain one on the scaled columns.
    preconditioner: Array

    @property
    def backend(self) -> Backend:
        return self.problem.backend

    def at(self, theta: Array) -> Point:
        if self.hessian is None:
            return self._by_pass((theta, True))[0]
        anchor, offset = self.anchor, theta - self.anchor.theta
        gradient = anchor.gradient + self.backend.products.matmul(self.hessian, offset)
        rise = self.backend.sum(offset * (anchor.gradient + gradient)) / 2
        return Point(theta, anchor.cost + rise, gradient)

    def hessian_product(self, direction: Array) -> Array:
        if self.hessian is None:
            return self._by_pass((direction, False))[0].gradient
        return self.backend.products.matmul(self.hessian, direction)

    def at_with_product(self, theta: Array, direction: Array) -> tuple[Point, Array]:
        """Both from one pass."""
        if self.hessian is not None:
            return self.at(theta), self.hessian_product(direction)
        here, along = self._by_pass((theta, True), (direction, False))
        return here, along.gradient

    def anchored(self, point: Point) -> tuple[Objective, Point]:
        """Read the rows again if the cost is so small beside its terms that their rounding shows."""
        if self.hessian is None:
            return self, point
        backend = self.backend
        offset = (point.theta - self.anchor.theta)[..., :-1, :]
        terms = self.anchor.cost + self.problem.size(offset) / 2
        share = self.problem.precision.working_eps ** (1 / 3) / 8  # about a third of the digits
        anchor, point = backend.flow.cond(
            backend.any_per_problem(point.cost < share * terms),
            lambda: (self._by_pass((point.theta, True))[0],) * 2,
            (self.anchor, point),
        )
        return self._replace(anchor=anchor), point

    def full_cost(self, point: Point) -> Array:
        l1 = self.problem.penalty._replace(l2=None).value(self.backend, point.theta[..., :-1, :])
        return self.backend.at_least(point.cost, 0.0) + l1

    def _by_pass(self, *asked: tuple[Array, bool]) -> list[Point]:
        """The point at each θ, with the targets or with zeros for them."""
        probes = [Probe(as_params(theta), with_targets) for theta, with_targets in asked]
        found = self.problem.operator.residual_stats(*probes)
        return [self._point(theta, one) for (theta, _), one in zip(asked, found, strict=True)]

    def _point(self, theta: Array, found: ResidualStats) -> Point:
        backend = self.backend
        l2_only = self.problem.penalty._replace(l1=None)
        coef = theta[..., :-1, :]
        mean = found.mean if self.problem.stats.intercept else 0 * found.mean
        gradient = backend.concat([l2_only.plus_l2_gradient(found.product, coef), mean], -2)
        return Point(theta, found.square / 2 + l2_only.value(backend, coef), gradient)


@kernel
def objective_of(problem: Problem, preconditioner: Array) -> Objective:
    """Anchored at the flat fit through the mean of y, which the statistics describe."""
    backend, xp, stats = problem.backend, problem.backend.xp, problem.stats
    n_features, n_targets = stats.xy.shape[-2:]
    shape = (*problem.batch, n_features + 1, n_targets)
    anchor = Point(
        xp.broadcast_to(backend.concat([0 * stats.xy, stats.mean_y], -2), shape),
        xp.broadcast_to(stats.var_y / 2, (*problem.batch, 1, n_targets)),
        xp.broadcast_to(backend.concat([-stats.xy, 0 * stats.mean_y], -2), shape),
    )
    if not problem.has_gram:
        return Objective(problem, None, anchor, preconditioner)
    columns = backend.concat([problem.hessian + stats.mean_x.mT * stats.mean_x, stats.mean_x], -2)
    last = with_intercept(backend, stats.mean_x.mT, float(stats.intercept))
    return Objective(problem, backend.concat([columns, last], -1), anchor, preconditioner)


def as_params(theta: Array) -> Params:
    return Params(theta[..., :-1, :], theta[..., -1:, :])


def with_intercept(backend: Backend, column: Array, value: float) -> Array:
    """One value per coefficient, and `value` for the intercept."""
    return backend.concat([column, backend.full((1, 1), value, column.dtype)], -2)


def top_eigenvalue(objective: Objective, n_steps: int) -> Array:
    """Of the preconditioned Hessian, from below, by power iteration."""
    backend, xp = objective.backend, objective.backend.xp
    root = xp.sqrt(objective.preconditioner)
    start = _LEAN + start_vector(backend, root.shape[-2])
    start = xp.broadcast_to(start, (*objective.problem.batch, *start.shape))

    def multiply(vector: Array, _: Index) -> Array:
        unit = backend.safe_divide(vector, xp.sqrt(backend.sum(vector * vector)))
        return root * objective.hessian_product(root * unit)

    vector = backend.flow.fori_loop(multiply, start, n_steps)
    return xp.sqrt(backend.sum(vector * vector))
