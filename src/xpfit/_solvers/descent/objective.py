"""The smooth cost as a descent sees it: a value, a gradient, and products with the Hessian.

With the Gram matrix, all three follow from one known point θ₀, since the cost is quadratic:

    ∇J(θ) = ∇J(θ₀) + H·(θ − θ₀),    J(θ) = J(θ₀) + ½·(θ − θ₀)ᵀ·(∇J(θ₀) + ∇J(θ)).

Without it, each takes a pass over the rows.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._data.coordinates import Params
from xpfit._linalg.preconditioner import Preconditioner
from xpfit._linalg.tolerances import start_vector
from xpfit._objective.problem import Problem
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
    #: Whether points are inferred from the anchor, and not read from the rows.
    infers: bool
    #: A column. A step of −rate·scaling·gradient is a plain one on the scaled columns.
    scaling: Array
    #: Of the centred coefficients, for the methods without a rate and for the estimate of the gap.
    preconditioner: Preconditioner
    #: For each parameter, the least curvature that a few roundings do not hide.
    least_curvature: Array

    @property
    def backend(self) -> Backend:
        return self.problem.backend

    def at(self, theta: Array) -> Point:
        if self.hessian is None:
            return self._by_pass(theta)
        anchor, offset = self.anchor, theta - self.anchor.theta
        gradient = anchor.gradient + self.backend.products.matmul(self.hessian, offset)
        rise = self.backend.sum(offset * (anchor.gradient + gradient)) / 2
        return Point(theta, anchor.cost + rise, gradient)

    def hessian_product(self, direction: Array) -> Array:
        if self.hessian is None:
            return self._by_pass(direction, with_targets=False).gradient
        return self.backend.products.matmul(self.hessian, direction)

    def centred(self, gradient: Array) -> Array:
        """That of the coefficients, if the intercept were to follow them."""
        return gradient[..., :-1, :] - self.problem.stats.mean_x.mT * gradient[..., -1:, :]

    def with_intercept_step(self, step: Array, gradient: Array) -> Array:
        """A step back in the coefficients as one in θ, which takes the intercept to its best."""
        intercept = gradient[..., -1:, :] - self.problem.stats.mean_x @ step
        return self.backend.concat([step, intercept], -2)

    def guess_gap(self, point: Point) -> Array:
        """½·gᵀ·P·g, which is the gap if the preconditioner P is the Hessian's inverse."""
        gradient = self.centred(point.gradient)
        return self.backend.sum(gradient * self.preconditioner.times(gradient)) / 2

    def is_stale(self, point: Point) -> Array:
        """Whether an inferred cost is so small beside its terms that their rounding shows."""
        offset = (point.theta - self.anchor.theta)[..., :-1, :]
        terms = self.anchor.cost + self.problem.size(offset) / 2
        share = self.problem.precision.working_eps ** (1 / 3) / 8  # about a third of the digits
        return self.backend.any_per_problem(point.cost < share * terms)

    def anchored(self, point: Point, is_stale: Array) -> tuple[Point, Point]:
        """The anchor and the point, both read from the rows again where that `is_stale`."""
        return self.backend.flow.cond(
            is_stale, lambda: (self._by_pass(point.theta),) * 2, (self.anchor, point)
        )

    def full_cost(self, point: Point) -> Array:
        l1 = self.problem.penalty._replace(l2=None).value(self.backend, point.theta[..., :-1, :])
        return self.backend.at_least(point.cost, 0.0) + l1

    def _by_pass(self, theta: Array, with_targets: bool = True) -> Point:
        backend = self.backend
        found = self.problem.operator.residual_stats(as_params(theta), with_targets)
        l2_only = self.problem.penalty._replace(l1=None)
        coef = theta[..., :-1, :]
        mean = found.mean if self.problem.stats.intercept else 0 * found.mean
        gradient = backend.concat([l2_only.plus_l2_gradient(found.product, coef), mean], -2)
        return Point(theta, found.square / 2 + l2_only.value(backend, coef), gradient)


@kernel
def objective_of(problem: Problem, scaling: Array) -> Objective:
    """Anchored at the flat fit through the mean of y, which the statistics describe."""
    backend, xp, stats = problem.backend, problem.backend.xp, problem.stats
    n_features, n_targets = stats.xy.shape[-2:]
    shape = (*problem.batch, n_features + 1, n_targets)
    anchor = Point(
        xp.broadcast_to(backend.concat([0 * stats.xy, stats.mean_y], -2), shape),
        xp.broadcast_to(stats.var_y / 2, (*problem.batch, 1, n_targets)),
        xp.broadcast_to(backend.concat([-stats.xy, 0 * stats.mean_y], -2), shape),
    )
    least = (4 * problem.precision.eps) * with_intercept(backend, problem.diagonal, 1.0)
    plain = Objective(
        problem, None, anchor, False, scaling, Preconditioner(problem.jacobi()), least
    )
    if not problem.has_gram:
        return plain
    columns = backend.concat([problem.hessian + stats.mean_x.mT * stats.mean_x, stats.mean_x], -2)
    last = with_intercept(backend, stats.mean_x.mT, float(stats.intercept))
    return plain._replace(hessian=backend.concat([columns, last], -1), infers=True)


def as_params(theta: Array) -> Params:
    return Params(theta[..., :-1, :], theta[..., -1:, :])


def with_intercept(backend: Backend, column: Array, value: float) -> Array:
    """One value per coefficient, and `value` for the intercept."""
    return backend.concat([column, backend.full((1, 1), value, column.dtype)], -2)


def top_eigenvalue(objective: Objective, n_steps: int) -> Array:
    """Of the scaled Hessian, from below, by power iteration."""
    backend, xp = objective.backend, objective.backend.xp
    root = xp.sqrt(objective.scaling)
    start = _LEAN + start_vector(backend, root.shape[-2])
    start = xp.broadcast_to(start, (*objective.problem.batch, *start.shape))

    def multiply(vector: Array, _: Index) -> Array:
        unit = backend.safe_divide(vector, xp.sqrt(backend.sum(vector * vector)))
        return root * objective.hessian_product(root * unit)

    vector = backend.flow.fori_loop(multiply, start, n_steps)
    return xp.sqrt(backend.sum(vector * vector))
