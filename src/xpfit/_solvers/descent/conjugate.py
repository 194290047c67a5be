"""A step to the lowest point along a proposal, once that is made conjugate to the last step."""

from __future__ import annotations

from xpfit._linalg.conjugate import Direction, next_direction
from xpfit._solvers.descent.gap import least_curvature
from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array

#: Steps go along directions this much flatter than the gap's estimate sees, so that it is satisfied.
_FLATTEST_SHARE = 1 / 16


def conjugate_step(
    objective: Objective, point: Point, proposal: Array, last: Direction
) -> tuple[Point, Direction, Array]:
    """The new point, its direction, and the multiple of the proposal that it has gone back by.

    `proposal` is for the coefficients. One product with the Hessian tells the new cost and gradient.
    """
    backend = objective.backend
    proposal = objective.with_intercept_step(proposal, point.gradient)
    flattest = _FLATTEST_SHARE * least_curvature(objective)
    direction = next_direction(backend, proposal, last, objective.hessian_product, flattest)
    length = backend.sum(direction.step * point.gradient)
    lowest = Point(
        point.theta - length * direction.step,
        point.cost - length * length / 2,
        point.gradient - length * direction.product,
    )
    return lowest, direction, length * direction.scale
