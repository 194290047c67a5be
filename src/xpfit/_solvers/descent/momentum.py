"""Stochastic steps with heavy-ball momentum β:  v ← β·v + gₜ,  θ ← θ − rateₜ·v.

The velocity is held scaled, like the gradients gₜ. Without l2, it and θ are after each step plain
combinations of the first velocity and the gradients so far. So the residuals of a run of batches solve
one triangular system, as in `runs.py`.
"""

from __future__ import annotations

from xpfit._backend import Backend, kernel
from xpfit._solvers.descent.epoch import per_row
from xpfit._solvers.descent.runs import Steps
from xpfit._types import Array

#: θ and the velocity.
Motion = tuple[Array, Array]


@kernel
def take_steps(
    backend: Backend, motion: Motion, steps: Steps, momentum: float
) -> tuple[Motion, Array | None]:
    """As `runs.take_steps`. Runs are of one step if there is l2, or an average."""
    runs = steps.runs
    # From each batch's residuals to its scaled gradient.
    to_gradient = (runs.x * runs.shares).mT * steps.scaling
    if runs.x.shape[-2] > steps.batch_size:
        return _in_runs(backend, motion, steps, momentum, to_gradient), None

    def step(
        motion: Motion,
        y: Array,
        x: Array,
        to_gradient: Array,
        rate: Array,
        live: Array,
        keeps: Array,
    ) -> tuple[Motion, Array | None]:
        theta, velocity = motion
        gradient = to_gradient @ (x @ theta - y)
        gradient = gradient if steps.l2_rate is None else gradient + live * steps.l2_rate * theta
        velocity = keeps * velocity + gradient
        theta = theta - rate * velocity
        return (theta, velocity), live * theta if steps.averages else None

    of_steps = [runs.each(backend, one) for one in (steps.rates, steps.live, momentum**steps.live)]
    motion, seen = runs.scan(backend, step, motion, (runs.y,), runs.x, to_gradient, *of_steps)
    return motion, None if seen is None else backend.xp.sum(backend.upcast(seen), axis=0)


def _in_runs(
    backend: Backend, motion: Motion, steps: Steps, momentum: float, to_gradient: Array
) -> Motion:
    xp, runs, size = backend.xp, steps.runs, steps.batch_size
    live = xp.broadcast_to(steps.live, (*steps.live.shape[:-2], runs.x.shape[-2] // size, 1))
    age = xp.cumulative_sum(live, axis=-2)
    # Row t holds the shares of the first velocity, and of each gradient, in the velocity after step t.
    shares = xp.concat([momentum**age, xp.tril(momentum ** xp.abs(age - age.mT))], axis=-1)
    moves = steps.rates * shares
    after = xp.cumulative_sum(moves, axis=-2)
    before = per_row(backend, after - moves, size)
    coupling = (runs.x @ to_gradient) * per_row(backend, before[..., 1:], size, -1)
    solve = backend.linalg.unit_lower_solver(motion[0])

    def at_end(matrix: Array) -> tuple[Array, Array]:
        """The share of the first velocity, and that of each row's gradient."""
        last = runs.each(backend, matrix[..., -1:, :].mT)
        return last[..., :1, :], per_row(backend, last[..., 1:, :], size)

    def run(
        motion: Motion, y: Array, x: Array, to_gradient: Array, coupling: Array, *shares: Array
    ) -> tuple[Motion, None]:
        (theta, velocity), (coasted, coasts, in_theta, keeps, in_velocity) = motion, shares
        residuals = solve(coupling, x @ theta - y - coasted * (x @ velocity))
        theta = theta - coasts * velocity - to_gradient @ (in_theta * residuals)
        return (theta, keeps * velocity + to_gradient @ (in_velocity * residuals)), None

    of_runs = runs.each(backend, before[..., :1]), *at_end(after), *at_end(shares)
    return runs.scan(backend, run, motion, (runs.y,), runs.x, to_gradient, coupling, *of_runs)[0]
