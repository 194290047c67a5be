"""An active-set method: the exact minimum of a strictly convex quadratic plus l1, in a few solves.

    minimise  gᵀ·(x − x₀) + ½·(x − x₀)ᵀ·H·(x − x₀) + Σ l1ⱼ·|xⱼ|,    for vectors (..., m, 1).

On a face, where each coefficient is zero or keeps its sign, the cost is a plain quadratic. A step
either reaches the face's minimum, or moves downhill to a smaller face. Coefficients are admitted
only at a face's minimum, and each such minimum is lower than the last, so nothing can cycle.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._linalg.factorization import condition_bound, lower_factor, restrict
from xpfit._objective.penalty import Penalty
from xpfit._types import Array, given

#: Shares of a step that leaves its face. The longer ones drop many coefficients at once.
_TRIAL_STEPS = (1.0, 0.6, 0.3, 0.1, 0.0)
#: Far more steps than any problem has needed. The limit only ends one that rounding keeps going.
_STEPS_PER_COEFFICIENT, _SPARE_STEPS = 20, 100


class Hessian(NamedTuple):
    """H itself, or else a root with H = rootᵀ·root, whose QR does not square the condition."""

    matrix: Array
    is_root: bool = False

    def diagonal(self, backend: Backend) -> Array:
        return backend.sum(self.matrix**2).mT if self.is_root else backend.diagonal(self.matrix)

    def times(self, vectors: Array) -> Array:
        product = self.matrix @ vectors
        return self.matrix.mT @ product if self.is_root else product

    def lower(self, backend: Backend, active: Array) -> Array:
        """The triangular factor of the `active` part, with the identity elsewhere."""
        if not self.is_root:
            return lower_factor(backend, self.matrix, active)
        outside = backend.eye(active.shape[-2]) * backend.upcast(~active)
        inside = backend.xp.where(active.mT, self.matrix, 0.0)
        return restrict(
            backend, backend.linalg.qr_r(backend.concat([inside, outside], -2)).mT, active
        )


class Quadratic(NamedTuple):
    """The smooth cost about `coef`."""

    hessian: Hessian
    gradient: Array
    coef: Array
    #: The size up to which a gradient is rounding. It is infinite for an absent feature.
    noise: Array


class _Face(NamedTuple):
    coef: Array
    gradient: Array
    active: Array
    sign: Array
    #: The last factorisation.
    lower: Array | None
    going: Array


@kernel
def minimise(
    backend: Backend, quadratic: Quadratic, penalty: Penalty, most_rank: Array | None
) -> tuple[Array, Array]:
    """The minimiser, and the condition of its face. `most_rank` bounds that of the Hessian."""
    xp, (hessian, gradient, coef, noise) = backend.xp, quadratic
    l1 = xp.zeros_like(coef) if penalty.l1 is None else penalty.l1
    keeps_sign = (l1 > 0) | penalty.positive
    diagonal, size = hessian.diagonal(backend), coef.shape[-2]

    def admit(face: _Face) -> _Face:
        descent = penalty.prox(backend, -face.gradient)
        wanted = ~face.active & (xp.abs(descent) > noise)
        if most_rank is not None:  # a singular face could only shrink by one coefficient at a time
            room = backend.at_least((most_rank - backend.count(face.active)) / 2, 1.0)
            change = xp.where(wanted, -descent * descent / diagonal, 0.0)
            place = xp.argsort(xp.argsort(change, axis=-2, stable=False), axis=-2, stable=False)
            wanted = wanted & (backend.upcast(place) < room)
        sign = xp.where(wanted, backend.sign(descent), face.sign)
        going = backend.any_per_problem(wanted)
        return _Face(face.coef, face.gradient, face.active | wanted, sign, face.lower, going)

    def step(face: _Face) -> _Face:
        slope = xp.where(face.active, face.gradient + l1 * face.sign, 0.0)
        lower = hessian.lower(backend, face.active)
        move = -backend.linalg.cholesky_solve(lower, slope)
        crossing = keeps_sign & ((face.coef + move) * face.sign < 0)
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
    has_fixed_shapes = backend.traced or coef.ndim > 2
    blank = backend.full((*coef.shape[:-1], size), 0) if has_fixed_shapes else None
    first = admit(_Face(coef, gradient, coef != 0, backend.sign(coef), blank, going))
    limit = _STEPS_PER_COEFFICIENT * size + _SPARE_STEPS
    last = backend.flow.while_loop(
        step, first._replace(going=going), lambda face: face.going, limit
    )
    return last.coef, condition_bound(backend, given(last.lower), diagonal, last.active)


def _to_smaller_face(
    backend: Backend, hessian: Hessian, face: _Face, slope: Array, move: Array, crossing: Array
) -> _Face:
    """The best of a few steps along `move`, each clipped to the face. The shortest just meets it."""
    xp = backend.xp
    to_zero = xp.where(crossing, -face.coef / xp.where(crossing, move, 1.0), math.inf)
    first = xp.clip(xp.min(to_zero, axis=-2, keepdims=True), max=1.0)
    lengths = xp.maximum(backend.from_host(_TRIAL_STEPS, move.dtype), first)
    stopped = to_zero <= lengths
    trials = xp.where(stopped, -face.coef, lengths * move)
    products = hessian.times(trials)
    best = xp.argmin(backend.sum(trials * (slope + products / 2)), axis=-1, keepdims=True)
    trial, product, stopped = [
        backend.gather(array, best, -1) for array in (trials, products, stopped)
    ]
    return face._replace(
        coef=face.coef + trial, gradient=face.gradient + product, active=face.active & ~stopped
    )
