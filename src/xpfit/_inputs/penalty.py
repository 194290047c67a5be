"""The penalty terms of the cost."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend
from xpfit._inputs.arrays import broadcasts, read_array
from xpfit._inputs.options import check_flag, check_number
from xpfit._types import Array


class Penalty(NamedTuple):
    """Strengths are (..., d, 1), or (..., d, k) if they differ by target, or None for none."""

    l1: Array = None
    l2: Array = None
    positive: bool = False
    standardize: bool = False

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and not self.positive

    @property
    def is_shared(self) -> bool:
        """Whether one Hessian serves all targets."""
        return self.is_smooth and (self.l2 is None or self.l2.shape[-1] == 1)

    def times(self, factor: Array) -> Penalty:
        """This penalty, applied to coef times `factor`."""
        return self._replace(
            l1=None if self.l1 is None else self.l1 * factor,
            l2=None if self.l2 is None else self.l2 * factor * factor,
        )

    def cost(self, backend: Backend, coef: Array) -> Any:
        """The penalty on each target, (..., 1, k)."""
        cost: Any = 0.0
        if self.l1 is not None:
            cost = cost + backend.sum(self.l1 * backend.xp.abs(coef))
        if self.l2 is not None:
            cost = cost + backend.sum(self.l2 * coef * coef) / 2
        return cost

    def shrink(self, backend: Backend, coef: Array, stride: Array = None) -> Array:
        """The proximal step of length `stride`, or else one, for l1 and `positive`."""
        if self.l1 is None:
            return backend.at_least(coef, 0.0) if self.positive else coef
        reach = self.l1 if stride is None else stride * self.l1
        if self.positive:
            return backend.at_least(coef - reach, 0.0)
        return coef - backend.xp.maximum(backend.xp.minimum(coef, reach), -reach)

    def subgradient(self, backend: Backend, coef: Array, gradient: Array) -> Array:
        """The shortest one, given the gradient of the smooth part. It is zero at the minimum."""
        xp = backend.xp
        moving = gradient if self.l1 is None else gradient + self.l1 * backend.sign(coef)
        return xp.where(coef == 0, -self.shrink(backend, -gradient), moving)


class Layout(NamedTuple):
    """The shape of a problem, as far as its coefficients follow it."""

    batch: tuple[int, ...]
    width: int
    targets: int
    #: Whether y came without an axis for its targets.
    flat: bool

    def describe(self) -> tuple[int, ...]:
        return (*self.batch, self.width) + (() if self.flat else (self.targets,))


def read_penalty(
    backend: Backend, X: Array, layout: Layout, l1: Any, l2: Any, positive: Any, standardize: Any
) -> Penalty:
    return Penalty(
        _read_strength(backend, X, layout, l1, "l1"),
        _read_strength(backend, X, layout, l2, "l2"),
        check_flag("positive", positive),
        check_flag("standardize", standardize),
    )


def _read_strength(backend: Backend, X: Array, layout: Layout, value: Any, name: str) -> Array:
    xp = backend.xp
    if isinstance(value, (int, float)):
        if value is not False and value == 0:
            return None
        return backend.full((layout.width, 1), check_number(name, value), backend.accum_dtype)
    if any(label != at for at, label in enumerate(getattr(value, "keys", tuple)())):
        raise TypeError(
            f"{name} has labels, but penalties are matched by position. Pass a plain array."
        )
    strength = backend.upcast(read_array(backend, value, name, X))
    given = tuple(strength.shape)
    if strength.ndim < 2:
        strength = xp.reshape(strength, (-1, 1))
    elif layout.flat and strength.ndim == len(layout.batch) + 1:  # shaped like coef
        strength = strength[..., None]
    *batch, width, targets = strength.shape
    clash = not broadcasts(tuple(batch), layout.batch)
    if clash or width not in (1, layout.width) or targets not in (1, layout.targets):
        raise ValueError(
            f"{name} has shape {given}, but coef has shape {layout.describe()}. Give a number, one "
            f"value per feature ({layout.width},), or values per target (1, {layout.targets})."
        )
    strength = checked_strength(backend, strength, name, value)
    if (
        not backend.traced
        and not backend.may_differentiate(strength)
        and not backend.any(strength != 0)
    ):
        return None
    return xp.broadcast_to(strength, (*batch, layout.width, targets))


def checked_strength(backend: Backend, strength: Array, name: str, given: Any) -> Array:
    """Under a trace nothing can be raised, so a bad value becomes NaN."""
    bad = ~((strength >= 0) & (strength < math.inf))
    if backend.traced:
        return backend.xp.where(bad, math.nan, strength)
    if backend.any(bad):
        raise ValueError(f"{name} must be zero or positive and finite, but is {given}.")
    return strength
