"""Acceleration: the lowest point along a new direction and the last few together.

The cost is quadratic, so that point follows from the gradient and one product with the Hessian.
With the gradient as each new direction, this is the method of conjugate gradients.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._solvers.descent.gap import flattest
from xpfit._solvers.descent.objective import Objective, Point, with_level
from xpfit._types import Array


class Directions(NamedTuple):
    """Past directions, orthonormal under the Hessian, and its products with them: (m, ...)."""

    steps: Array
    curves: Array


def no_directions(objective: Objective, theta: Array) -> Directions:
    count = max(1, min(128, theta.shape[-2], 2**18 // math.prod(theta.shape[-2:])))
    blank = objective.backend.full((count, *theta.shape), 0, theta.dtype)
    return Directions(blank, blank)


def minimise_along(
    objective: Objective, theta: Array, direction: Array, past: Directions
) -> tuple[Point, Point, Directions]:
    """The point at `theta`, the lowest that it can reach, and the directions to remember."""
    backend, xp = objective.backend, objective.backend.xp
    step = direction
    for _ in range(2):  # the second time takes out the rounding of the first
        step = step - xp.sum(backend.sum(past.curves * step) * past.steps, axis=0)
    point, curve = objective.at_and_curve(theta, step)

    # A little added curvature keeps the steps short where the true one is lost in rounding.
    damping = with_level(backend, objective.problem.curvature, 1.0) * (
        flattest(objective) * math.sqrt(theta.shape[-2])
    )
    curve = curve + damping * step
    curvature = backend.sum(step * curve)
    sound = curvature > backend.sum(damping * direction * direction) / 16
    scale = xp.where(sound, 1 / xp.sqrt(xp.where(sound, curvature, 1.0)), 0.0)
    both = [
        xp.concat([old, (scale * new)[None, ...]])
        for old, new in zip(past, (step, curve), strict=True)
    ]

    slopes = backend.sum(both[0] * point.gradient)
    step, curve = [xp.sum(slopes * stack, axis=0) for stack in both]
    # This is one, but for rounding, which must not lead uphill.
    length = backend.safe_divide(
        backend.sum(step * point.gradient), xp.abs(backend.sum(step * curve))
    )
    gradient = point.gradient - length * (curve - damping * step)
    gain = length * backend.sum(step * (point.gradient + gradient)) / 2
    lowest = Point(point.theta - length * step, point.cost - gain, gradient)
    # After a failure, start afresh: the next direction then counts in full.
    return point, lowest, Directions(*[xp.where(sound, stack[1:, ...], 0.0) for stack in both])
