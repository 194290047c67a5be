"""Subspace search: the lowest point along a new direction and the last few together.

The cost is quadratic, so for directions pᵢ with pᵢᵀ·H·pⱼ = δᵢⱼ that point is θ − Σ (pᵢᵀ·∇J)·pᵢ, and a
new direction costs one product with H. With the gradient as each new direction, this is the method
of conjugate gradients, with its directions kept conjugate against rounding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._solvers.descent.gap import least_curvature
from xpfit._solvers.descent.objective import Objective, Point, with_intercept
from xpfit._types import Array

#: Directions that are kept, and the values that they may fill for each problem: 2 MB.
_MOST_DIRECTIONS, _DIRECTION_VALUES = 128, 2**18
#: A direction is only rounding if conjugating has left less than this share of its damping.
_LEAST_NEW_SHARE = 1 / 16


class Directions(NamedTuple):
    """Past directions, orthonormal under the Hessian, and its products with them: (m, ...)."""

    steps: Array
    products: Array


def no_directions(objective: Objective, theta: Array) -> Directions:
    count = min(_MOST_DIRECTIONS, theta.shape[-2], _DIRECTION_VALUES // math.prod(theta.shape[-2:]))
    blank = objective.backend.full((max(1, count), *theta.shape), 0)
    return Directions(blank, blank)


def minimise_along(
    objective: Objective, theta: Array, direction: Array, past: Directions
) -> tuple[Point, Point, Directions]:
    """The point at `theta`, the lowest that it can reach, and the directions to remember."""
    backend, xp, step = objective.backend, objective.backend.xp, direction
    for _ in range(2):  # the second time takes out the rounding of the first
        step = step - xp.sum(backend.sum(past.products * step) * past.steps, axis=0)
    point, product = objective.at_with_product(theta, step)

    # A little added curvature keeps the steps short where the true one is lost in rounding.
    share = least_curvature(objective) * math.sqrt(theta.shape[-2])
    damping = with_intercept(backend, objective.problem.diagonal, 1.0) * share
    product = product + damping * step
    curvature = backend.sum(step * product)
    sound = curvature > _LEAST_NEW_SHARE * backend.sum(damping * direction * direction)
    scale = xp.where(sound, 1 / xp.sqrt(xp.where(sound, curvature, 1.0)), 0.0)
    steps = xp.concat([past.steps, (scale * step)[None, ...]])
    products = xp.concat([past.products, (scale * product)[None, ...]])

    slopes = backend.sum(steps * point.gradient)
    step, product = xp.sum(slopes * steps, axis=0), xp.sum(slopes * products, axis=0)
    # This is one, but for rounding, which must not lead uphill.
    length = backend.safe_divide(
        backend.sum(step * point.gradient), xp.abs(backend.sum(step * product))
    )
    gradient = point.gradient - length * (product - damping * step)
    decrease = length * backend.sum(step * (point.gradient + gradient)) / 2
    lowest = Point(point.theta - length * step, point.cost - decrease, gradient)
    # After a failure, start afresh: the next direction then counts in full.
    kept = [xp.where(sound, one[1:, ...], 0.0) for one in (steps, products)]
    return point, lowest, Directions(*kept)
