"""A step to the lowest point along a proposal, once that is made conjugate to the last step."""

from __future__ import annotations

import math

from xpfit._linalg.conjugate import Direction, next_direction
from xpfit._solvers.descent.gap import least_curvature
from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array


def conjugate_step(
    objective: Objective, point: Point, proposal: Array, last: Direction
) -> tuple[Point, Direction, Array]:
    """The new point, its direction, and the multiple of the proposal that it has gone back by.

    `proposal` is for the coefficients. One product with the Hessian tells the new cost and gradient.
    """
    backend = objective.backend
    # A little added curvature keeps the steps short where the true one is lost in rounding.
    damping = least_curvature(objective) * math.sqrt(point.theta.shape[-2])
    direction = next_direction(
        backend,
        objective.with_intercept_step(proposal, point.gradient),
        last,
        lambda step: objective.hessian_product(step) + damping * step,
    )
    step, length = direction.step, backend.sum(direction.step * point.gradient)
    gradient = point.gradient - length * (direction.product - damping * step)
    decrease = length * backend.sum(step * (point.gradient + gradient)) / 2
    lowest = Point(point.theta - length * step, point.cost - decrease, gradient)
    return lowest, direction, length * direction.scale
