"""Many stochastic steps in one triangular solve.

A step on batch t is θ ← Dₜ·θ + Vₜᵀ·rₜ, where D is the decay from l2, V is the batch's rows times
rate, scaling and weight, and rₜ is its residuals at that moment. Each residual is linear in the
earlier ones, so those of a run of batches solve (I + L)·r = y − U·θ₀, with L the part of U·Vᵀ
below its diagonal blocks. The steps are exactly the sequential ones.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._solvers.descent import epoch
from xpfit._solvers.descent.epoch import Runs
from xpfit._types import Array


class Steps(NamedTuple):
    """Of the textbook recurrence, in the working dtype."""

    #: Their features end in a column of ones.
    runs: Runs
    batch_size: int
    #: For each step: its rate, and one unless it has no rows.
    rates: Array
    live: Array
    #: Columns: the objective's scaling, and that times l2.
    scaling: Array
    l2_rate: Array | None
    averages: bool


@kernel
def take_steps(backend: Backend, theta: Array, steps: Steps) -> tuple[Array, Array | None]:
    """θ after all runs, and if it `averages`, the sum of its values on the way."""
    xp, (runs, size, rates, live, scaling, l2_rate, averaging) = backend.xp, steps
    u, count = runs.x, runs.x.shape[-2] // size

    def per_row(values: Array) -> Array:
        return epoch.per_row(backend, values, size, -1)

    # All but u is transposed from here on: one column per row or step.
    scale = scaling
    factor = runs.shares.mT * per_row(rates.mT)
    decay: Array | None = None
    after: Array | None = None
    if l2_rate is not None:
        decay = 1 - l2_rate * rates.mT
        if count > 1:
            after = xp.cumulative_prod(xp.broadcast_to(decay, (*decay.shape[:-1], count)), axis=-1)
            u, scale = u * per_row(after / decay).mT, scaling / per_row(after)
            decay = after[..., -1:]
    is_even = factor.shape[-1] == 1
    scale = scale * factor if is_even else scale
    v = backend.products.transposed_times(runs.x, scale) if count > 1 else runs.x.mT * scale
    v = v if is_even else v * factor
    coupling = epoch.among_batches(backend, u @ v, size) if count > 1 else None

    add_product = backend.products.add_product(u if runs.in_segments else theta)
    solve = backend.linalg.unit_lower_solver(theta)

    def run(
        theta: Array, y: Array, u: Array, v: Array, coupling: Array | None, decay: Array | None
    ) -> tuple[Array, tuple[Array, Array] | None]:
        residual = add_product(y, u, theta, -1)
        if coupling is None:
            new = add_product(theta if decay is None else decay * theta, v, residual, 1)
        else:
            residual = solve(coupling, residual)
            new = add_product(theta, v, residual, 1)
            new = new if decay is None else decay * new
        return new, (theta, residual) if averaging else None

    decays = None if decay is None else runs.each(backend, decay)
    end, seen = runs.scan(backend, run, theta, (runs.y,), u, v, coupling, decays)
    if not averaging:
        return end, None

    # A row's push stays in every later result of its run.
    starts, residuals = seen
    weights = xp.broadcast_to(live.mT, (*live.shape[:-2], 1, count))
    weights = weights if after is None else weights * after
    later = xp.flip(xp.cumulative_sum(xp.flip(weights, axis=-1), axis=-1), axis=-1)
    pushed = (
        v @ (per_row(later).mT * residuals) if after is None else (per_row(later) * v) @ residuals
    )
    if count == 1 and decay is not None:
        starts = decay * starts
    return end, xp.sum(backend.upcast(later[..., :1] * starts + pushed), axis=0)
