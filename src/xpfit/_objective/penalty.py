"""The penalty Σ l1ⱼ·|coefⱼ| + ½ Σ l2ⱼ·coefⱼ², with or without the constraint coef ≥ 0."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._inputs.arrays import read_array
from xpfit._types import Array, HostArray, Operand, given


class Penalty(NamedTuple):
    """Strengths are (..., d, 1), or (..., d, k) if they differ by target, or None for none."""

    l1: Array | None = None
    l2: Array | None = None
    positive: bool = False
    #: Whether it is still to be scaled from columns of unit variance to the columns as they are.
    standardize: bool = False

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and not self.positive

    @property
    def is_shared(self) -> bool:
        """Whether one Hessian serves all targets."""
        return self.is_smooth and (self.l2 is None or self.l2.shape[-1] == 1)

    def times(self, factor: Operand) -> Penalty:
        """This penalty, applied to coef times `factor`."""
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

    def prox(self, backend: Backend, coef: Array, step_size: Array | None = None) -> Array:
        """The proximal step for l1 and `positive`, of this size or else of one: soft thresholding."""
        if self.l1 is None:
            return backend.at_least(coef, 0.0) if self.positive else coef
        threshold = self.l1 if step_size is None else step_size * self.l1
        if self.positive:
            return backend.at_least(coef - threshold, 0.0)
        return coef - backend.xp.maximum(backend.xp.minimum(coef, threshold), -threshold)

    def kkt_violation(self, backend: Backend, coef: Array, gradient: Array) -> Array:
        """The shortest subgradient, given the gradient of the smooth part. It is zero at the minimum."""
        moving = gradient if self.l1 is None else gradient + self.l1 * backend.sign(coef)
        return backend.xp.where(coef == 0, -self.prox(backend, -gradient), moving)

    def kkt_margin(self, backend: Backend, gradient: Array) -> Array:
        """For a coefficient at zero: above zero if the gradient moves it, and below if l1 holds it."""
        pull = self._pull(backend, gradient)
        return pull if self.l1 is None else pull - self.l1

    def l1_max(self, backend: Backend, gradient_at_zero: Array) -> Array:
        """The least multiple of l1 that holds all coefficients at zero, for each target."""
        return backend.max(self._pull(backend, gradient_at_zero) / given(self.l1))

    def _pull(self, backend: Backend, gradient: Array) -> Array:
        return -gradient if self.positive else backend.xp.abs(gradient)


class Grid(NamedTuple):
    """Penalties to try: at each point, the l1 and the l2 of `pattern` times a number each.

    The numbers are on the host, unless derivatives may be taken in them.
    """

    l1: HostArray
    l2: HostArray
    pattern: Penalty

    @property
    def is_smooth(self) -> bool:
        return not self.pattern.positive and _is_zero(self.l1)

    def take(self, points: HostArray) -> Grid:
        return Grid(self.l1[points], self.l2[points], self.pattern)

    def stacked(self, backend: Backend, n_leading_axes: int) -> Penalty:
        """With the points along a first axis, before those of a batch of problems."""
        shape = (-1, *(1,) * n_leading_axes, 1, 1)

        def multiples(values: HostArray, strength: Array | None) -> Array:
            values = backend.upcast(read_array(backend, values, "the grid"))
            return backend.xp.reshape(values, shape) * given(strength)

        l1 = None if _is_zero(self.l1) else multiples(self.l1, self.pattern.l1)
        needs_l2 = l1 is None or not _is_zero(self.l2)  # one of them must have the axis
        return self.pattern._replace(
            l1=l1, l2=multiples(self.l2, self.pattern.l2) if needs_l2 else None
        )


def _is_zero(values: HostArray) -> bool:
    return isinstance(values, np.ndarray) and not values.any()
