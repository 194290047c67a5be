"""The cost as a descent sees it: a value, a gradient, and curvature along a direction."""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._rows.residuals import Misfit, Plane, misfits
from xpfit._solvers.problem import Problem
from xpfit._types import Array


class Point(NamedTuple):
    """`cost` is (..., 1, k). Both it and `gradient` leave out the l1 penalty."""

    theta: Array
    cost: Array
    gradient: Array


class Objective(NamedTuple):
    """Works on the rows, or on the Hessian and one known point if the moments are complete."""

    problem: Problem
    hessian: Array
    anchor: Point
    #: A step of −rate·metric·gradient is a plain gradient step in the descent's coordinates.
    metric: Array

    @property
    def backend(self) -> Backend:
        return self.problem.backend

    def at(self, theta: Array) -> Point:
        if self.hessian is None:
            return self.on_rows(theta)
        anchor = self.anchor
        offset = theta - anchor.theta
        gradient = anchor.gradient + self.backend.products.matmul(self.hessian, offset)
        rise = self.backend.sum(offset * (anchor.gradient + gradient)) / 2
        return Point(theta, anchor.cost + rise, gradient)

    def on_rows(self, theta: Array) -> Point:
        return self._passes((theta, True))[0]

    def curve(self, direction: Array) -> Array:
        """The Hessian times `direction`."""
        if self.hessian is not None:
            return self.backend.products.matmul(self.hessian, direction)
        return self._passes((direction, False))[0].gradient

    def at_and_curve(self, theta: Array, direction: Array) -> tuple[Point, Array]:
        """Both from one read of the rows."""
        if self.hessian is not None:
            return self.at(theta), self.curve(direction)
        here, along = self._passes((theta, True), (direction, False))
        return here, along.gradient

    def anchored(self, point: Point) -> tuple[Objective, Point]:
        """Read the rows again if the cost is so small beside its terms that their rounding shows."""
        if self.hessian is None:
            return self, point
        backend = self.backend
        share = backend.eps(self.problem.table.dtype) ** (1 / 3) / 8
        offset = (point.theta - self.anchor.theta)[..., :-1, :]
        terms = self.anchor.cost + backend.sum(self.problem.curvature * offset * offset) / 2
        stale = backend.any_per_problem(point.cost < share * terms)
        anchor, point = backend.flow.cond(
            stale, lambda: (self.on_rows(point.theta),) * 2, (self.anchor, point)
        )
        return self._replace(anchor=anchor), point

    def full_cost(self, point: Point) -> Array:
        l1_only = self.problem.penalty._replace(l2=None)
        return self.backend.at_least(point.cost, 0.0) + l1_only.cost(
            self.backend, point.theta[..., :-1, :]
        )

    def _passes(self, *asked: tuple[Array, bool]) -> list[Point]:
        """The point at each θ, with the targets or with zeros for them, from one read."""
        found = misfits(self.problem.table, *[(as_plane(theta), aimed) for theta, aimed in asked])
        return [self._point(theta, one) for (theta, _), one in zip(asked, found, strict=True)]

    def _point(self, theta: Array, found: Misfit) -> Point:
        backend, l2 = self.backend, self.problem.penalty.l2
        cost, slope = found.square / 2, found.slope
        if l2 is not None:
            pull = l2 * theta[..., :-1, :]
            cost, slope = cost + backend.sum(pull * theta[..., :-1, :]) / 2, slope + pull
        mean = found.mean if self.problem.table.intercept else 0 * found.mean
        return Point(theta, cost, backend.concat([slope, mean], -2))


@kernel
def objective_of(problem: Problem, metric: Array) -> Objective:
    """Anchored at the flat fit through the mean of y, which the moments describe."""
    backend, xp, moments = problem.backend, problem.backend.xp, problem.moments
    targets = moments.xy.shape[-1]
    theta = backend.concat([0 * moments.xy, moments.mean_y], -2)
    gradient = backend.concat([-moments.xy, 0 * moments.mean_y], -2)
    shape = (*problem.batch, problem.table.width + 1, targets)
    anchor = Point(
        xp.broadcast_to(theta, shape),
        xp.broadcast_to(moments.var_y / 2, (*problem.batch, 1, targets)),
        xp.broadcast_to(gradient, shape),
    )
    if moments.xx is None:
        return Objective(problem, None, anchor, metric)
    mean, l2 = moments.mean_x, problem.penalty.l2
    corner = moments.xx + mean.mT * mean
    if l2 is not None:
        corner = backend.add_diagonal(corner, l2)
    last = with_level(backend, mean.mT, float(problem.table.intercept))
    hessian = backend.concat([backend.concat([corner, mean], -2), last], -1)
    return Objective(problem, hessian, anchor, metric)


def as_plane(theta: Array) -> Plane:
    return Plane(theta[..., :-1, :], theta[..., -1:, :])


def with_level(backend: Backend, column: Array, value: float) -> Array:
    """One value per coefficient, and `value` for the level."""
    return backend.concat([column, backend.full((1, 1), value, column.dtype)], -2)


def top_curvature(objective: Objective, steps: int) -> Array:
    """The largest eigenvalue of metric·Hessian, from below, by power iteration."""
    backend, xp = objective.backend, objective.backend.xp
    metric = objective.metric
    root = xp.sqrt(metric)
    # Any start serves that is not orthogonal to the answer.
    start = 1.5 + xp.sin(backend.arange(metric.shape[-2], metric.dtype)[:, None] ** 2)
    start = xp.broadcast_to(start, (*objective.problem.batch, *start.shape))

    def multiply(vector: Array, _: int) -> Array:
        unit = backend.safe_divide(vector, xp.sqrt(backend.sum(vector * vector)))
        return root * objective.curve(root * unit)

    vector = backend.flow.fori_loop(multiply, start, steps)
    return xp.sqrt(backend.sum(vector * vector))
