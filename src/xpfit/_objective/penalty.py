"""The penalty Σ l1ⱼ·|coefⱼ| + ½ Σ l2ⱼ·coefⱼ², with or without bounds lowⱼ ≤ coefⱼ ≤ highⱼ.

A coefficient is *held* where it is zero or at a bound, and *free* elsewhere. On a *face*, each free
coefficient stays on its side of zero and within its bounds, so that the penalty is smooth there.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._inputs.arrays import read_array
from xpfit._types import Array, HostArray, Operand, given


class Penalty(NamedTuple):
    """Strengths are (..., d, 1), or (..., d, k) if they differ by target, or None for none."""

    l1: Array | None = None
    l2: Array | None = None
    #: (d, 1), and perhaps infinite; or None where no coefficient is bounded on that side.
    low: Array | None = None
    high: Array | None = None
    #: Whether it is still to be scaled from columns of unit variance to the columns as they are.
    standardize: bool = False

    @property
    def is_bounded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and self.low is None and self.high is None

    @property
    def unbounded(self) -> Penalty:
        return self._replace(low=None, high=None) if self.is_bounded else self

    @property
    def is_shared(self) -> bool:
        """Whether one Hessian serves all targets."""
        return self.is_smooth and (self.l2 is None or self.l2.shape[-1] == 1)

    def times(self, factor: Operand) -> Penalty:
        """These strengths, applied to coef times `factor`. The bounds stay as they are."""
        return self._replace(
            l1=None if self.l1 is None else self.l1 * factor,
            l2=None if self.l2 is None else self.l2 * factor * factor,
        )

    def value(self, backend: Backend, coef: Array) -> Operand:
        """For each target, (..., 1, k)."""
        value: Operand = 0.0
        if self.l1 is not None:
            value = value + backend.sum(self.l1 * backend.xp.abs(coef))
        if self.l2 is not None:
            value = value + backend.sum(self.l2 * coef * coef) / 2
        return value

    def plus_l2_gradient(self, gradient: Array, coef: Array) -> Array:
        return gradient if self.l2 is None else gradient + self.l2 * coef

    def project(self, backend: Backend, coef: Array) -> Array:
        """The nearest point within the bounds."""
        coef = coef if self.low is None else backend.xp.maximum(coef, self.low)
        return coef if self.high is None else backend.xp.minimum(coef, self.high)

    def prox(self, backend: Backend, coef: Array, step_size: Array) -> Array:
        """The proximal step for l1 and the bounds: soft thresholding, then projection."""
        if self.l1 is not None:
            coef = _soft_threshold(backend, coef, step_size * self.l1)
        return self.project(backend, coef)

    def is_free(self, coef: Array) -> Array:
        return self.within_bounds(coef, coef != 0)

    def within_bounds(self, coef: Array, among: Array) -> Array:
        """Those `among` the coefficients that touch neither bound."""
        among = among if self.low is None else among & (coef > self.low)
        return among if self.high is None else among & (coef < self.high)

    def project_to_face(self, backend: Backend, coef: Array, sign: Array) -> Array:
        """The nearest point of the face with these signs. Without l1, zero is no edge."""
        if self.l1 is not None:
            coef = backend.xp.where((coef * sign < 0) & (self.l1 > 0), 0.0, coef)
        return self.project(backend, coef)

    def extrapolated(self, backend: Backend, coef: Array, ahead: Array) -> Array:
        """The free coefficients go `ahead`, as far as their face does. The held ones stay."""
        return backend.xp.where(
            self.is_free(coef), self.project_to_face(backend, ahead, coef), coef
        )

    def room(self, backend: Backend, coef: Array, sign: Array) -> Array:
        """The distance to the nearest edge of the face with these signs. Beyond it, it is negative."""
        xp = backend.xp
        room = xp.full_like(coef, math.inf)
        room = room if self.l1 is None else xp.where(self.l1 > 0, coef * sign, room)
        room = room if self.low is None else xp.minimum(room, coef - self.low)
        return room if self.high is None else xp.minimum(room, self.high - coef)

    # The optimality (KKT) conditions. Each takes the gradient of the smooth part.

    def kkt_violation(self, backend: Backend, coef: Array, gradient: Array) -> Array:
        """The shortest subgradient. It is zero at the minimum."""
        xp, slope = backend.xp, gradient
        if self.l1 is not None:
            at_zero = _soft_threshold(backend, gradient, self.l1)
            slope = xp.where(coef == 0, at_zero, gradient + self.l1 * backend.sign(coef))
        if self.low is not None:
            slope = xp.where((coef <= self.low) & (slope > 0), 0.0, slope)
        if self.high is not None:
            slope = xp.where((coef >= self.high) & (slope < 0), 0.0, slope)
        return slope

    def kkt_margin(self, backend: Backend, coef: Array, gradient: Array) -> Array:
        """For a held coefficient: how fast the cost falls as it moves. Below zero, it stays."""
        xp, l1 = backend.xp, self.l1
        if not self.is_bounded:
            return xp.abs(gradient) if l1 is None else xp.abs(gradient) - l1
        upwards, downwards = -gradient, gradient
        if l1 is not None:
            upwards = upwards - xp.where(coef < 0, -l1, l1)
            downwards = downwards - xp.where(coef > 0, -l1, l1)
        if self.low is not None:
            downwards = xp.where(coef <= self.low, -math.inf, downwards)
        if self.high is not None:
            upwards = xp.where(coef >= self.high, -math.inf, upwards)
        return xp.maximum(upwards, downwards)

    def l1_max(self, backend: Backend, coef: Array, gradient: Array) -> Array:
        """The least multiple of l1 that holds `coef`, the projection of zero, for each target."""
        pull = self._replace(l1=None).kkt_margin(backend, coef, gradient)
        return backend.max(backend.safe_divide(pull, given(self.l1)))


def _soft_threshold(backend: Backend, values: Array, threshold: Array) -> Array:
    return values - backend.xp.maximum(backend.xp.minimum(values, threshold), -threshold)


class Grid(NamedTuple):
    """Penalties to try: at each point, the l1 and the l2 of `pattern` times a number each.

    The numbers are on the host, unless derivatives may be taken in them.
    """

    l1: HostArray
    l2: HostArray
    pattern: Penalty

    @property
    def is_smooth(self) -> bool:
        return not self.pattern.is_bounded and _is_zero(self.l1)

    def take(self, points: HostArray) -> Grid:
        return Grid(self.l1[points], self.l2[points], self.pattern)

    def at(self, point: int) -> Penalty:
        l1, l2, pattern = float(self.l1[point]), float(self.l2[point]), self.pattern
        return pattern._replace(
            l1=l1 * given(pattern.l1) if l1 else None, l2=l2 * given(pattern.l2) if l2 else None
        )

    def per_target(self, backend: Backend, points: HostArray) -> Penalty:
        """With each target at its own point."""
        if (points == points[0]).all():
            return self.at(points[0])
        l1, l2 = [
            _times(backend, backend.from_host(values[None, points], backend.accum_dtype), strength)
            if values[points].any()
            else None
            for values, strength in ((self.l1, self.pattern.l1), (self.l2, self.pattern.l2))
        ]
        return self.pattern._replace(l1=l1, l2=l2)

    def stacked(self, backend: Backend, n_leading_axes: int) -> Penalty:
        """With the points along a first axis, before those of a batch of problems."""
        new_axes = (slice(None), *(None,) * (n_leading_axes + 2))

        def multiples(numbers: HostArray, strength: Array | None) -> Array:
            values = backend.upcast(read_array(backend, numbers[new_axes], "the grid"))
            return _times(backend, values, strength)

        l1 = None if _is_zero(self.l1) else multiples(self.l1, self.pattern.l1)
        needs_l2 = l1 is None or not _is_zero(self.l2)  # one of them must have the axis
        return self.pattern._replace(
            l1=l1, l2=multiples(self.l2, self.pattern.l2) if needs_l2 else None
        )


def _times(backend: Backend, multiples: Array, strength: Array | None) -> Array:
    """A view, if all features have one strength. Written out, it would be as large as the results."""
    pattern = given(strength)
    can_view = (
        backend.sizes.has_views and not backend.traced and not backend.may_differentiate(pattern)
    )
    if not can_view or backend.any(pattern != pattern[..., :1, :]):
        return multiples * pattern
    row = multiples * pattern[..., :1, :]
    return backend.xp.broadcast_to(row, (*row.shape[:-2], pattern.shape[-2], row.shape[-1]))


def _is_zero(values: HostArray) -> bool:
    return isinstance(values, np.ndarray) and not values.any()
