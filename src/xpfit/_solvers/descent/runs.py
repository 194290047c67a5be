"""Many stochastic steps in one triangular solve.

A step on batch t is θ ← Dₜ·θ − Vₜᵀ·rₜ, where D is the decay from l2, V is the batch's rows times
rate, metric and weight, and rₜ is its residuals at that moment. Each residual is linear in the
earlier ones, so those of a run of batches solve (I + L)·r = U·θ₀ − y, with L the part of U·Vᵀ
below its diagonal blocks. The steps are exactly the sequential ones.
"""

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array


class Steps(NamedTuple):
    """Rows are (runs, ..., rows of a run, columns); rates and emphasis (runs, ..., steps, 1)."""

    #: The features, with a last column of ones.
    x: Array
    y: Array
    #: Each row's share in its batch's gradient.
    shares: Array
    rates: Array
    #: The weight of each step's result in the average, or None for no average.
    emphasis: Array


def take_steps(
    backend: Backend, theta: Array, steps: Steps, metric: Array, stiffness: Array
) -> tuple[Array, Array]:
    """θ after all runs, and the weighted sum of its values on the way.

    `metric` and `stiffness`, which is metric times l2 or None, are rows.
    """
    xp, count = backend.xp, steps.rates.shape[-2]
    size = steps.x.shape[-2] // count

    def per_row(values: Array) -> Array:
        return values if size == 1 or count == 1 else xp.repeat(values, size, axis=-2)

    u = steps.x
    pushes = backend.times_row(u, metric) * (steps.shares * per_row(steps.rates))
    v, decay, lag = pushes, None, None
    if stiffness is not None:
        decay = 1 - steps.rates * stiffness
        if count > 1:
            after = xp.cumulative_prod(decay, axis=-2)
            u, pushes = u * per_row(after / decay), pushes / per_row(after)
            decay = after[..., -1:, :]
            v, lag = pushes * decay, decay / after

    coupling = None
    if count > 1:
        coupling = u @ pushes.mT
        if size > 1:
            batch = backend.arange(count * size) // size
            coupling = coupling * backend.cast(batch[:, None] > batch[None, :], coupling.dtype)

    averaging = steps.emphasis is not None
    solve = backend.solve_unit_lower

    def run(
        theta: Array, u: Array, y: Array, v: Array, coupling: Array, decay: Array
    ) -> tuple[Array, Array]:
        residual = u @ theta - y
        if coupling is not None:
            residual = solve(coupling, residual)
        if decay is not None:
            theta = decay * theta
        return theta - v @ residual, (theta, residual) if averaging else None

    end, seen = backend.scan(
        run, theta, u, steps.y, v.mT, coupling, None if decay is None else decay.mT
    )
    if not averaging:
        return end, None

    # A push stays in every later result of its run.
    starts, residuals = seen
    weights = steps.emphasis if lag is None else steps.emphasis / lag
    later = xp.flip(xp.cumulative_sum(xp.flip(weights, axis=-2), axis=-2), axis=-2)
    pushed = (
        v.mT @ (per_row(later) * residuals) if lag is None else (per_row(later) * v).mT @ residuals
    )
    return end, xp.sum(backend.cast(later[..., :1, :].mT * starts - pushed, backend.wide), axis=0)
