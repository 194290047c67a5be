"""A step to the lowest point along a proposal, once that is made conjugate to the last step."""

from __future__ import annotations

from xpfit._linalg.conjugate import Direction, next_direction
from xpfit._solvers.descent.objective import Objective, Point
from xpfit._types import Array

#: A direction is flat if the least curvature is more than this share of its own.
_FLAT_SHARE = 1 / 2


def conjugate_step(
    objective: Objective, point: Point, proposal: Array, last: Direction
) -> tuple[Point, Direction, Array]:
    """The new point, its direction, and the multiple of the proposal that it has gone back by.

    `proposal` is for the coefficients. One product with the Hessian tells the new cost and gradient.
    """
    backend, precision = objective.backend, objective.problem.precision
    proposal = objective.with_intercept_step(proposal, point.gradient)
    direction = next_direction(
        backend, proposal, last, objective.hessian_product, objective.least_curvature
    )
    length = backend.sum(direction.step * point.gradient)
    # The gradient's rounding alone would seem to gain this much along a flat direction, and would
    # lead far along those that nothing determines.
    noise = precision.working_eps**2 / precision.eps * 2 * objective.anchor.cost
    is_flat = direction.hidden > _FLAT_SHARE
    length = backend.xp.where(is_flat & (length * length < noise), 0.0, length)
    lowest = Point(
        point.theta - length * direction.step,
        point.cost - length * length * (1 - direction.curvature / 2),
        point.gradient - length * direction.product,
    )
    return lowest, direction, length * direction.scale
