"""One step of flexible conjugate gradients, on a quadratic with Hessian H. Vectors are (..., m, k).

A proposal z, such as a preconditioned gradient, is made conjugate to the last direction p:

    s = z − (zᵀ·H·p)·p,    scaled so that sᵀ·H·s = 1.

The lowest point along s is then (sᵀ·gradient)·s back from here. As the step length is exact, no
proposal can lead uphill, and the preconditioner may change from step to step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array, Operand


class Direction(NamedTuple):
    """Of unit curvature, or less if it is flat. Zero if there is none."""

    step: Array
    #: H times the step.
    product: Array
    #: What the conjugated proposal was multiplied by.
    scale: Array


def no_direction(backend: Backend, like: Array) -> Direction:
    zeros = backend.xp.zeros_like(like)
    return Direction(zeros, zeros, zeros[..., :1, :])


def next_direction(
    backend: Backend,
    proposal: Array,
    last: Direction,
    multiply: Callable[[Array], Array],
    flattest: Operand = 0.0,
) -> Direction:
    """`multiply` gives products with H, whose rounding may hide a curvature up to diag(flattest).

    A flatter step is taken to have that much, so that it falls short and does not overshoot.
    A step without curvature, or that is not finite, gives no direction.
    """
    xp = backend.xp
    step = proposal - backend.sum(last.product * proposal) * last.step
    product = multiply(step)
    curvature = xp.maximum(backend.sum(step * product), backend.sum(flattest * step * step))
    sound = (curvature > 0) & (curvature < math.inf)
    scale = xp.where(sound, xp.where(sound, curvature, 1.0) ** -0.5, 0.0)
    return Direction(
        xp.where(sound, scale * step, 0.0), xp.where(sound, scale * product, 0.0), scale
    )
