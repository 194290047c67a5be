"""Flexible conjugate gradients, on a quadratic with Hessian H. Vectors are (..., m, k).

A proposal z, such as a preconditioned gradient, is made conjugate to the last direction p:

    s = z − (zᵀ·H·p)·p,    scaled so that sᵀ·H·s = 1.

The lowest point along s is then (sᵀ·gradient)·s back from here. So no proposal can lead uphill, and
the preconditioner may change from step to step. Where rounding hides the curvature along s, it is
scaled by the most that could be hidden instead, and the step falls short of the lowest point.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array, Operand


class Direction(NamedTuple):
    """All zero if there is none."""

    step: Array
    #: H times the step.
    product: Array
    #: What the conjugated proposal was multiplied by.
    scale: Array
    #: The curvature along the step, and the most that rounding could hide. The larger is one.
    curvature: Array
    hidden: Array


def no_direction(backend: Backend, like: Array) -> Direction:
    zeros = backend.xp.zeros_like(like)
    return Direction(zeros, zeros, *[zeros[..., :1, :]] * 3)


def next_direction(
    backend: Backend,
    proposal: Array,
    last: Direction,
    multiply: Callable[[Array], Array],
    flattest: Operand = 0.0,
) -> Direction:
    """`multiply` gives products with H, whose rounding may hide a curvature up to diag(flattest).

    A step without curvature, or that is not finite, gives no direction.
    """
    xp = backend.xp
    step = proposal - backend.sum(last.product * proposal) * last.step
    product = multiply(step)
    curvature, hidden = backend.sum(step * product), backend.sum(flattest * step * step)
    larger = xp.maximum(curvature, hidden)
    sound = (larger > 0) & (larger < math.inf)
    larger = xp.where(sound, larger, 1.0)
    scale = larger**-0.5
    found = Direction(scale * step, scale * product, scale, curvature / larger, hidden / larger)
    return backend.flow.cheap_cond(~sound, lambda: no_direction(backend, found.step), found)


class Progress(NamedTuple):
    """Towards H·x = right."""

    x: Array
    residual: Array
    #: The trace of (diag(scaling)·H)⁻¹ within the directions so far. It is at least
    #: one over the least eigenvalue that they have met, and grows without limit if H is singular.
    trace: Array
    #: The same of diag(noise)·H⁻¹. From one on, some direction may be nothing but that noise.
    noise_share: Array
    direction: Direction
    n_steps: int


def solve(
    backend: Backend,
    multiply: Callable[[Array], Array],
    right: Array,
    scaling: Array,
    going: Callable[[Progress], Array],
    limit: int,
    precondition: Callable[[Array], Array] | None = None,
    noise: Array | None = None,
) -> Progress:
    """From zero, for as long as a column is `going`, and by default preconditioned by `scaling`.

    It cannot be traced.
    """
    xp, metric = backend.xp, backend.safe_divide(1.0, scaling)
    none = no_direction(backend, scaling * right)
    state, mask = Progress(none.step, right, none.scale, none.scale, none, 0), none.scale == 0
    while state.n_steps < limit and backend.any(mask := mask & going(state)):
        x, residual, trace, share, last, n_steps = state
        proposal = scaling * residual if precondition is None else precondition(residual)
        direction = next_direction(backend, proposal, last, multiply)
        step, product, scale, *_ = direction
        length = xp.where(mask, backend.sum(step * residual), 0.0)
        squares = step * step
        trace = trace + xp.where(mask, backend.sum(metric * squares), 0.0)
        share = share if noise is None else share + xp.where(mask, noise.mT @ squares, 0.0)
        direction = direction if backend.all(mask) else backend.flow.select(mask, direction, last)
        state = Progress(
            x + length * step, residual - length * product, trace, share, direction, n_steps + 1
        )
        mask = mask & (scale > 0)
    return state
