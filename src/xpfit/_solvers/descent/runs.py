"""Many stochastic steps in one triangular solve.

A step on batch t is θ ← Dₜ·θ + Vₜᵀ·rₜ, where D is the decay from l2, V is the batch's rows times
rate, preconditioner and weight, and rₜ is its residuals at that moment. Each residual is linear in the
earlier ones, so those of a run of batches solve (I + L)·r = y − U·θ₀, with L the part of U·Vᵀ
below its diagonal blocks. The steps are exactly the sequential ones.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._types import Array


class Steps(NamedTuple):
    """Arrays are (runs, ..., rows or steps of a run, columns), with size 1 where nothing varies."""

    #: The features, with a last column of ones.
    x: Array
    y: Array
    #: Each row's share in its batch's gradient.
    shares: Array
    rates: Array
    #: The weight of each step's result in the average, or None for no average.
    emphasis: Array | None


@kernel
def take_steps(
    backend: Backend,
    theta: Array,
    steps: Steps,
    size: int,
    preconditioner: Array,
    l2_rate: Array | None,
) -> tuple[Array, Array | None]:
    """θ after all runs of batches of `size` rows, and the weighted sum of its values on the way.

    `preconditioner` and `l2_rate`, which is preconditioner times l2 or None, are columns.
    """
    xp, u = backend.xp, steps.x
    count = u.shape[-2] // size

    def per_row(values: Array) -> Array:
        """From one value per step along the last axis."""
        return values if 1 in (size, values.shape[-1]) else xp.repeat(values, size, axis=-1)

    # All but u is transposed from here on: one column per row or step.
    scale = preconditioner
    factor = steps.shares.mT * per_row(steps.rates.mT)
    decay: Array | None = None
    after: Array | None = None
    if l2_rate is not None:
        decay = 1 - l2_rate * steps.rates.mT
        if count > 1:
            after = xp.cumulative_prod(xp.broadcast_to(decay, (*decay.shape[:-1], count)), axis=-1)
            u, scale = u * per_row(after / decay).mT, preconditioner / per_row(after)
            decay = after[..., -1:]
    v = backend.products.transposed(steps.x) if count > 1 else steps.x.mT
    v = v * (scale * factor) if factor.shape[-1] == 1 else v * scale * factor

    coupling = None
    if count > 1:
        coupling = u @ v
        if size > 1:
            batch = backend.arange(count * size) // size
            coupling = coupling * backend.cast(batch[:, None] > batch[None, :], coupling.dtype)

    averaging = steps.emphasis is not None
    add_product = backend.products.add_product(theta)
    solve = backend.linalg.unit_lower_solver(theta)

    def run(
        theta: Array, u: Array, y: Array, v: Array, coupling: Array | None, decay: Array | None
    ) -> tuple[Array, tuple[Array, Array] | None]:
        residual = add_product(y, u, theta, -1)
        if coupling is None:
            new = add_product(theta if decay is None else decay * theta, v, residual, 1)
        else:
            residual = solve(coupling, residual)
            new = add_product(theta, v, residual, 1)
            new = new if decay is None else decay * new
        return new, (theta, residual) if averaging else None

    decays = None if decay is None else xp.broadcast_to(decay, (u.shape[0], *decay.shape[1:]))
    end, seen = backend.flow.scan(run, theta, u, steps.y, v, coupling, decays)
    if steps.emphasis is None:
        return end, None

    # A row's push stays in every later result of its run.
    starts, residuals = seen
    weights = steps.emphasis.mT if after is None else steps.emphasis.mT * after
    later = xp.flip(xp.cumulative_sum(xp.flip(weights, axis=-1), axis=-1), axis=-1)
    pushed = (
        v @ (per_row(later).mT * residuals) if after is None else (per_row(later) * v) @ residuals
    )
    if count == 1 and decay is not None:
        starts = decay * starts
    return end, xp.sum(backend.upcast(later[..., :1] * starts + pushed), axis=0)
