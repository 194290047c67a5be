"""The exact minimum of a strictly convex quadratic plus l1, in a few Cholesky solves.

On a face, where each coefficient is zero or keeps its sign, the cost is a plain quadratic. A step
either reaches the face's minimum, or moves downhill to a smaller face. Coefficients are admitted
only at a face's minimum, and each such minimum is lower than the last, so nothing can cycle.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._inputs.penalty import Penalty
from xpfit._solvers.exact.factor import restrict
from xpfit._types import Array

_TRIAL_STEPS = (1.0, 0.6, 0.3, 0.1, 0.0)


class Quadratic(NamedTuple):
    """The smooth cost about `coef`. Vectors are (..., m, 1)."""

    hessian: Array
    gradient: Array
    coef: Array
    #: The size up to which a gradient is rounding. It is infinite for an absent feature.
    noise: Array


class _Face(NamedTuple):
    coef: Array
    gradient: Array
    inside: Array
    sign: Array
    #: The squared pivots of the last factorisation.
    pivots: Array
    going: Array


@kernel
def minimise(
    backend: Backend, quadratic: Quadratic, penalty: Penalty, rank: Array
) -> tuple[Array, Array]:
    """The minimiser, and how much its face magnifies rounding. `rank` bounds the Hessian's."""
    xp, (hessian, gradient, coef, noise) = backend.xp, quadratic
    l1 = xp.zeros_like(coef) if penalty.l1 is None else penalty.l1
    signed = (l1 > 0) | penalty.positive
    diagonal, size = backend.diagonal(hessian), coef.shape[-2]

    def admit(face: _Face) -> _Face:
        pressure = -penalty.subgradient(backend, 0 * face.coef, face.gradient)
        wanted = ~face.inside & (xp.abs(pressure) > noise)
        if rank is not None:  # a singular face could only shrink by one coefficient at a time
            room = backend.at_least(
                (rank - backend.total(backend.cast(face.inside, coef.dtype))) / 2, 1.0
            )
            urgency = xp.where(wanted, -pressure * pressure / diagonal, 0.0)
            place = xp.argsort(xp.argsort(urgency, axis=-2, stable=False), axis=-2, stable=False)
            wanted = wanted & (backend.cast(place, coef.dtype) < room)
        sign = xp.where(wanted, backend.sign(pressure), face.sign)
        return face._replace(inside=face.inside | wanted, sign=sign, going=~backend.every(~wanted))

    def step(face: _Face) -> _Face:
        slope = xp.where(face.inside, face.gradient + l1 * face.sign, 0.0)
        lower = backend.cholesky(restrict(backend, hessian, face.inside))
        move = -backend.solve_lower(lower, backend.solve_lower(lower, slope), transposed=True)
        crossing = signed & ((face.coef + move) * face.sign < 0)
        face = face._replace(pivots=backend.diagonal(lower) ** 2)
        reached = admit(
            face._replace(coef=face.coef + move, gradient=face.gradient + hessian @ move)
        )
        return backend.branch(
            ~backend.every(~crossing),
            lambda: _to_smaller_face(backend, hessian, face, slope, move, crossing),
            reached,
        )

    going = backend.every(coef == coef)
    first = admit(_Face(coef, gradient, coef != 0, backend.sign(coef), diagonal + 0 * coef, going))
    last = backend.repeat(
        step, first._replace(going=going), lambda face: face.going, 20 * size + 100
    )
    # Pivots understate the variance inflation factors.
    return last.coef, 2 + 8 * backend.total(xp.where(last.inside, diagonal / last.pivots - 1, 0.0))


def _to_smaller_face(
    backend: Backend, hessian: Array, face: _Face, slope: Array, move: Array, crossing: Array
) -> _Face:
    """The best of a few steps along `move`, each clipped to the face. The shortest just meets it."""
    xp = backend.xp
    reach = xp.where(crossing, -face.coef / xp.where(crossing, move, 1.0), math.inf)
    first = xp.clip(xp.min(reach, axis=-2, keepdims=True), max=1.0)
    lengths = xp.maximum(backend.place(_TRIAL_STEPS, move.dtype), first)
    stopped = reach <= lengths
    trials = xp.where(stopped, -face.coef, lengths * move)
    curves = hessian @ trials
    best = xp.argmin(backend.total(trials * (slope + curves / 2)), axis=-1, keepdims=True)
    trial, curve, stopped = [backend.gather(array, best, -1) for array in (trials, curves, stopped)]
    return face._replace(
        coef=face.coef + trial, gradient=face.gradient + curve, inside=face.inside & ~stopped
    )
