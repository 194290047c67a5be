"""An active-set method: the exact minimum of a strictly convex quadratic plus l1, in a few solves.

    minimise  gᵀ·(x − x₀) + ½·(x − x₀)ᵀ·H·(x − x₀) + Σ l1ⱼ·|xⱼ|,    within bounds, for x (..., m, 1).

On a face, where each coefficient is held or keeps its sign, the cost is a plain quadratic. A step
either reaches the face's minimum, or moves downhill to a smaller face. Coefficients are admitted
only at a face's minimum, and each such minimum is lower than the last, so nothing can cycle.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._linalg.factorization import lower_factor, restrict
from xpfit._objective.penalty import Penalty
from xpfit._types import Array, given

#: Shares of a step that leaves its face. The longer ones drop many coefficients at once.
_TRIAL_STEPS = (1.0, 0.6, 0.3, 0.1, 0.0)
#: Far more steps than any problem has needed. The limit only ends one that rounding keeps going.
_STEPS_PER_COEFFICIENT, _SPARE_STEPS = 20, 100
#: To cut the faces out of a batch of Hessians this small costs more than it saves.
_FEW = 64


class FaceFactor(NamedTuple):
    """The triangular factor of a Hessian's `active` part.

    That part is cut out at `positions`. Where problems or steps share a shape, the identity fills it up.
    """

    lower: Array
    active: Array
    positions: Array | None = None

    def solve(self, backend: Backend, right: Array) -> Array:
        """Zero where a coefficient is not active."""
        if self.positions is None or self.positions.ndim > 2:
            right = backend.xp.where(self.active, right, 0.0)
        if self.positions is None:
            return backend.linalg.cholesky_solve(self.lower, right)
        solved = backend.linalg.cholesky_solve(
            self.lower, backend.gather(right, self.positions, -2)
        )
        return backend.scatter(backend.full(right.shape, 0), self.positions, solved)


class Hessian(NamedTuple):
    """H itself, or else a root with H = rootᵀ·root, whose QR does not square the condition."""

    matrix: Array
    is_root: bool = False

    def diagonal(self, backend: Backend) -> Array:
        return backend.sum(self.matrix**2).mT if self.is_root else backend.diagonal(self.matrix)

    def times(self, vectors: Array) -> Array:
        product = self.matrix @ vectors
        return self.matrix.mT @ product if self.is_root else product

    def factor(self, backend: Backend, active: Array) -> FaceFactor:
        if self.is_root:
            outside = backend.eye(active.shape[-2]) * backend.upcast(~active)
            inside = backend.xp.where(active.mT, self.matrix, 0.0)
            upper = backend.linalg.qr_r(backend.concat([inside, outside], -2))
            return FaceFactor(restrict(backend, upper.mT, active), active)
        if (
            backend.traced
            or (active.ndim > 2 and active.shape[-2] <= _FEW)
            or not backend.any(active)
        ):
            return FaceFactor(lower_factor(backend, self.matrix, active), active)
        if active.ndim == 2:
            index, keep = backend.positions(active), None
        else:  # as many as the largest face has
            count = int(backend.xp.max(backend.count(active)))
            index = backend.top_k(backend.upcast(active), count)
            keep = backend.gather(active, index, -2)
        matrix = backend.submatrix(self.matrix, index)
        return FaceFactor(lower_factor(backend, matrix, keep), active, index)


class Quadratic(NamedTuple):
    """The smooth cost about `coef`, which is within the bounds."""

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
    #: The last factorisation, under a trace.
    factor: FaceFactor | None
    going: Array


@kernel
def minimise(
    backend: Backend, quadratic: Quadratic, penalty: Penalty, most_rank: Array | None
) -> tuple[Array, FaceFactor]:
    """The minimiser, and the factor of its face. `most_rank` bounds the rank of the Hessian."""
    return backend.flow.sequentially(_minimise, backend, quadratic, penalty, most_rank)


def _minimise(
    backend: Backend, quadratic: Quadratic, penalty: Penalty, most_rank: Array | None
) -> tuple[Array, FaceFactor]:
    xp, (hessian, gradient, coef, noise) = backend.xp, quadratic
    # The last factor. Its shape changes from step to step, so a loop's state can carry it only under
    # a trace, where it is fixed, and where nothing else leaves the loop.
    latest: FaceFactor | None = None

    def admit(coef: Array, gradient: Array, active: Array, sign: Array, factor: Any) -> _Face:
        margin = penalty.kkt_margin(backend, coef, gradient)
        wanted = (margin > noise) & ~active
        going = backend.any_per_problem(wanted)

        def enlarged() -> tuple[Array, Array]:
            entering = wanted
            if most_rank is not None:
                entering = _within_rank(backend, hessian, margin, wanted, active, most_rank)
            side = backend.sign(xp.where(coef == 0, -gradient, coef))
            return active | entering, xp.where(entering, side, sign)

        return _Face(
            coef, gradient, *backend.flow.cond(going, enlarged, (active, sign)), factor, going
        )

    def step(face: _Face) -> _Face:
        slope = face.gradient if penalty.l1 is None else face.gradient + penalty.l1 * face.sign
        nonlocal latest
        latest = hessian.factor(backend, face.active)
        move = -latest.solve(backend, slope)
        factor = latest if backend.traced else None
        target = face.coef + move
        edge = penalty.project_to_face(backend, target, face.sign)
        crossing = xp.abs(edge - target) > 0  # a NaN crosses nothing, and so ends the search
        return backend.flow.either(
            backend.any_per_problem(crossing),
            lambda: _to_smaller_face(backend, hessian, face, factor, slope, move, edge, crossing),
            lambda: admit(
                target, face.gradient + hessian.times(move), face.active, face.sign, factor
            ),
        )

    size, active = coef.shape[-2], penalty.is_free(coef)
    if backend.traced:
        latest = FaceFactor(backend.full((*coef.shape[:-1], size), 0), active)
    first = admit(coef, gradient, active, backend.sign(coef), latest)
    first = first._replace(going=xp.ones_like(first.going))  # it is not yet at its face's minimum
    limit = _STEPS_PER_COEFFICIENT * size + _SPARE_STEPS
    last = backend.flow.while_loop(step, first, lambda face: face.going, limit)
    return penalty.project(backend, last.coef), given(last.factor or latest)


def _within_rank(
    backend: Backend, hessian: Hessian, margin: Array, wanted: Array, active: Array, rank: Array
) -> Array:
    """The most promising of the `wanted`: a singular face could shrink only one at a time."""
    xp, room = backend.xp, backend.at_least((rank - backend.count(active)) / 2, 1.0)

    def best() -> Array:
        change = xp.where(wanted, -margin * margin / hessian.diagonal(backend), 0.0)
        place = xp.argsort(xp.argsort(change, axis=-2, stable=False), axis=-2, stable=False)
        return wanted & (backend.upcast(place) < room)

    return backend.flow.cond(backend.count(wanted) > room, best, wanted)


def _to_smaller_face(
    backend: Backend,
    hessian: Hessian,
    face: _Face,
    factor: FaceFactor | None,
    slope: Array,
    move: Array,
    edge: Array,
    crossing: Array,
) -> _Face:
    """The best of a few steps along `move`, each clipped to the face. The shortest just meets it."""
    xp, to_edge = backend.xp, edge - face.coef
    shares = xp.where(crossing, to_edge / move, math.inf)
    lengths = xp.maximum(backend.from_host(_TRIAL_STEPS, move.dtype), -backend.max(-shares))
    stopped = shares <= lengths
    trials = xp.where(stopped, to_edge, lengths * move)
    products = hessian.times(trials)
    best = xp.argmin(backend.sum(trials * (slope + products / 2)), axis=-1, keepdims=True)
    trial, product, stopped = [
        backend.gather(array, best, -1) for array in (trials, products, stopped)
    ]
    coef = xp.where(stopped, edge, face.coef + trial)
    return _Face(
        coef, face.gradient + product, face.active & ~stopped, face.sign, factor, face.going
    )
