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


class Hessian(NamedTuple):
    """A matrix, or else rows whose products it holds. QR of those does not square its condition."""

    matrix: Array
    rows: Array = None

    def diagonal(self, backend: Backend) -> Array:
        if self.rows is None:
            return backend.diagonal(self.matrix)
        return backend.sum(self.rows * self.rows).mT

    def times(self, vectors: Array) -> Array:
        return self.matrix @ vectors if self.rows is None else self.rows.mT @ (self.rows @ vectors)

    def lower(self, backend: Backend, inside: Array) -> Array:
        """The triangular factor of the part that is `inside`, with the identity elsewhere."""
        if self.rows is None:
            return backend.linalg.cholesky(restrict(backend, self.matrix, inside))
        dtype = self.rows.dtype
        outside = backend.eye(inside.shape[-2], dtype) * backend.cast(~inside, dtype)
        rows = backend.xp.where(inside.mT, self.rows, 0.0)
        r = backend.linalg.qr_r(backend.concat([rows, outside], -2))
        return restrict(backend, r.mT, inside)


class Quadratic(NamedTuple):
    """The smooth cost about `coef`. Vectors are (..., m, 1)."""

    hessian: Hessian
    gradient: Array
    coef: Array
    #: The size up to which a gradient is rounding. It is infinite for an absent feature.
    noise: Array


class _Face(NamedTuple):
    coef: Array
    gradient: Array
    inside: Array
    sign: Array
    #: The last factorisation.
    lower: Array
    going: Array


@kernel
def minimise(
    backend: Backend, quadratic: Quadratic, penalty: Penalty, rank: Array
) -> tuple[Array, Array]:
    """The minimiser, and how much its face magnifies rounding. `rank` bounds the Hessian's."""
    xp, (hessian, gradient, coef, noise) = backend.xp, quadratic
    l1 = xp.zeros_like(coef) if penalty.l1 is None else penalty.l1
    signed = (l1 > 0) | penalty.positive
    diagonal, size = hessian.diagonal(backend), coef.shape[-2]

    def admit(face: _Face) -> _Face:
        pressure = penalty.shrink(backend, -face.gradient)
        wanted = ~face.inside & (xp.abs(pressure) > noise)
        if rank is not None:  # a singular face could only shrink by one coefficient at a time
            room = backend.at_least(
                (rank - backend.sum(backend.cast(face.inside, coef.dtype))) / 2, 1.0
            )
            urgency = xp.where(wanted, -pressure * pressure / diagonal, 0.0)
            place = xp.argsort(xp.argsort(urgency, axis=-2, stable=False), axis=-2, stable=False)
            wanted = wanted & (backend.cast(place, coef.dtype) < room)
        sign = xp.where(wanted, backend.sign(pressure), face.sign)
        return face._replace(
            inside=face.inside | wanted, sign=sign, going=backend.any_per_problem(wanted)
        )

    def step(face: _Face) -> _Face:
        slope = xp.where(face.inside, face.gradient + l1 * face.sign, 0.0)
        lower = hessian.lower(backend, face.inside)
        move = -_solve(backend, lower, slope)
        crossing = signed & ((face.coef + move) * face.sign < 0)
        face = face._replace(lower=lower)
        reached = admit(
            face._replace(coef=face.coef + move, gradient=face.gradient + hessian.times(move))
        )
        return backend.flow.cond(
            backend.any_per_problem(crossing),
            lambda: _to_smaller_face(backend, hessian, face, slope, move, crossing),
            reached,
        )

    going = backend.all_per_problem(coef == coef)
    blank = (
        backend.full((*coef.shape[:-1], size), 0, coef.dtype)
        if backend.traced or coef.ndim > 2
        else None
    )
    first = admit(_Face(coef, gradient, coef != 0, backend.sign(coef), blank, going))
    last = backend.flow.while_loop(
        step, first._replace(going=going), lambda face: face.going, 20 * size + 100
    )
    return last.coef, _gain(backend, last, diagonal)


def _gain(backend: Backend, face: _Face, diagonal: Array) -> Array:
    """A cautious estimate of the sum of the variance inflation factors, which costs no inverse.

    The pivots miss a dependence in which its last column has a small part. So where they show any
    sign of one, inverse iteration looks for it too.
    """
    xp = backend.xp
    inflation = xp.where(face.inside, diagonal / backend.diagonal(face.lower) ** 2 - 1, 0.0)
    gain = 2 + 8 * backend.sum(inflation)

    def with_largest() -> Array:
        # Any start serves that is not orthogonal to the answer.
        start = xp.sin(backend.arange(diagonal.shape[-2], diagonal.dtype)[:, None] ** 2 + 1)
        lengths = xp.where(face.inside, xp.sqrt(diagonal), 0.0)
        vector = lengths * _solve(backend, face.lower, lengths * start)
        again = backend.linalg.solve_lower(face.lower, lengths * vector)
        return xp.maximum(gain, 4 * backend.sum(again * again) / backend.sum(vector * vector))

    return backend.flow.cond(backend.max(inflation) > 1, with_largest, gain)


def _solve(backend: Backend, lower: Array, right: Array) -> Array:
    return backend.linalg.solve_lower(
        lower, backend.linalg.solve_lower(lower, right), transposed=True
    )


def _to_smaller_face(
    backend: Backend, hessian: Hessian, face: _Face, slope: Array, move: Array, crossing: Array
) -> _Face:
    """The best of a few steps along `move`, each clipped to the face. The shortest just meets it."""
    xp = backend.xp
    reach = xp.where(crossing, -face.coef / xp.where(crossing, move, 1.0), math.inf)
    first = xp.clip(xp.min(reach, axis=-2, keepdims=True), max=1.0)
    lengths = xp.maximum(backend.from_host(_TRIAL_STEPS, move.dtype), first)
    stopped = reach <= lengths
    trials = xp.where(stopped, -face.coef, lengths * move)
    curves = hessian.times(trials)
    best = xp.argmin(backend.sum(trials * (slope + curves / 2)), axis=-1, keepdims=True)
    trial, curve, stopped = [backend.gather(array, best, -1) for array in (trials, curves, stopped)]
    return face._replace(
        coef=face.coef + trial, gradient=face.gradient + curve, inside=face.inside & ~stopped
    )
