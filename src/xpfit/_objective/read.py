"""A caller's penalties and starting point, checked against the shape of the coefficients."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend
from xpfit._data.coordinates import Params
from xpfit._inputs.arrays import broadcasts, read_array
from xpfit._inputs.options import check_flag, check_number
from xpfit._objective.penalty import Penalty
from xpfit._stats.sample import Sample
from xpfit._types import Array, Shape


class CoefLayout(NamedTuple):
    backend: Backend
    #: An array on the device that the arguments must be on.
    beside: Array
    batch: Shape
    n_features: int
    n_targets: int
    #: Whether y came without an axis for its targets.
    flat: bool

    @staticmethod
    def of(backend: Backend, sample: Sample, flat: bool) -> CoefLayout:
        _, n_features, n_targets, batch, *_ = sample.dims
        return CoefLayout(backend, sample.any_array, batch, n_features, n_targets, flat)

    @property
    def shape(self) -> Shape:
        """Of the public coef."""
        return (*self.batch, self.n_features) + (() if self.flat else (self.n_targets,))

    def read(self, value: Any, name: str) -> Array:
        return self.backend.upcast(read_array(self.backend, value, name, self.beside))


def read_penalty(
    layout: CoefLayout,
    l1: Any,
    l2: Any,
    positive: Any = False,
    standardize: Any = False,
    bounds: Any = None,
) -> Penalty:
    return Penalty(
        _read_strength(layout, l1, "l1"),
        _read_strength(layout, l2, "l2"),
        *_read_bounds(layout, bounds, check_flag("positive", positive)),
        check_flag("standardize", standardize),
    )


def _refuse_labels(value: Any, name: str) -> None:
    if any(label != at for at, label in enumerate(getattr(value, "keys", tuple)())):
        raise TypeError(
            f"{name} has labels, but features are matched by position. Pass a plain array."
        )


def _read_strength(layout: CoefLayout, value: Any, name: str) -> Array | None:
    backend, n_features, n_targets = layout.backend, layout.n_features, layout.n_targets
    if isinstance(value, (int, float)):
        if value is not False and value == 0:
            return None
        return backend.full((n_features, 1), check_number(name, value))
    _refuse_labels(value, name)
    strength = layout.read(value, name)
    shape = tuple(strength.shape)
    if strength.ndim < 2:
        strength = backend.xp.reshape(strength, (-1, 1))
    elif layout.flat and strength.ndim == len(layout.batch) + 1:  # shaped like coef
        strength = strength[..., None]
    *batch, rows, columns = strength.shape
    fits = rows in (1, n_features) and columns in (1, n_targets)
    if not fits or not broadcasts(tuple(batch), layout.batch):
        raise ValueError(
            f"{name} has shape {shape}, but coef has shape {layout.shape}. Give a number, one "
            f"value per feature ({n_features},), or values per target (1, {n_targets})."
        )
    strength = checked_strength(backend, strength, name, value)
    is_known = not backend.traced and not backend.may_differentiate(strength)
    if is_known and not backend.any(strength != 0):
        return None
    return backend.xp.broadcast_to(strength, (*batch, n_features, columns))


def checked_strength(backend: Backend, strength: Array, name: str, value: Any) -> Array:
    """Under a trace nothing can be raised, so a bad value becomes NaN."""
    bad = ~((strength >= 0) & (strength < math.inf))
    if backend.traced:
        return backend.xp.where(bad, math.nan, strength)
    if backend.any(bad):
        raise ValueError(f"{name} must be zero or positive and finite, but is {value}.")
    return strength


def sides(bounds: Any) -> Any:
    """Unread bounds as a tree, in which arrays that need derivatives can be found."""
    return tuple(bounds) if isinstance(bounds, list) else bounds


def _read_bounds(
    layout: CoefLayout, bounds: Any, positive: bool
) -> tuple[Array | None, Array | None]:
    """Under a trace nothing can be raised, so bounds that leave no value become NaN."""
    backend, xp = layout.backend, layout.backend.xp
    if bounds is None:
        return backend.full((layout.n_features, 1), 0) if positive else None, None
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(
            "bounds must be a pair (low, high), each a number or one value per feature, "
            f"but is {bounds!r}."
        )
    low = _read_bound(layout, bounds[0], "The low bound", -math.inf)
    high = _read_bound(layout, bounds[1], "The high bound", math.inf)
    low = backend.at_least(low, 0.0) if positive else low
    is_empty = ~((low <= high) & (low < math.inf) & (high > -math.inf))
    if backend.traced:
        return xp.where(is_empty, math.nan, low), high
    if backend.any(is_empty):
        at = int(backend.to_host(is_empty).argmax())
        start, end = [backend.to_host(side)[at, 0] for side in (low, high)]
        raise ValueError(
            f"bounds{' and positive=True' * positive} leave no value for coefficient {at}: it must be "
            f"at least {start:g} and at most {end:g}."
        )
    if backend.may_differentiate((low, high)):
        return low, high
    has_low, has_high = [backend.any(xp.isfinite(side)) for side in (low, high)]
    return low if has_low else None, high if has_high else None


def _read_bound(layout: CoefLayout, value: Any, name: str, unbounded: float) -> Array:
    xp, n_features = layout.backend.xp, layout.n_features
    _refuse_labels(value, name)
    bound = layout.read(unbounded if value is None else value, name)
    if (shape := tuple(bound.shape)) not in ((), (1,), (n_features,)):
        raise ValueError(
            f"{name} has shape {shape}. Give a number, or one value per feature ({n_features},)."
        )
    if not layout.backend.traced and layout.backend.any(xp.isnan(bound)):
        raise ValueError(f"{name} has a NaN or a None in it. Write an open side as {unbounded}.")
    return xp.broadcast_to(xp.reshape(bound, (-1, 1)), (n_features, 1))


def read_start(layout: CoefLayout, init: Any, has_intercept: bool) -> Params:
    """About the origin, so that its centred intercept is the intercept."""
    if not isinstance(init, (tuple, list)) or len(init) != 2:
        raise TypeError(f"init must be a Fit or a pair (coef, intercept), but is {init!r}.")
    xp, batch = layout.backend.xp, layout.batch
    own_shape = layout.shape[len(layout.batch) :]
    coef = _read_like(layout, init[0], "coef", own_shape, exact_axes=len(own_shape))
    intercept = _read_like(layout, init[1], "intercept", own_shape[1:], exact_axes=0)
    coef = xp.reshape(coef, (*batch, layout.n_features, layout.n_targets))
    intercept = xp.reshape(intercept, (*batch, 1, layout.n_targets))
    return Params(coef, intercept if has_intercept else 0 * intercept)


def _read_like(layout: CoefLayout, value: Any, name: str, own: Shape, exact_axes: int) -> Array:
    """One number fills it, but an array that is short in its last `exact_axes` is a mistake."""
    backend, array, full = layout.backend, layout.read(value, "init"), (*layout.batch, *own)
    shape = tuple(array.shape)
    fits = all(size in (1, want) for size, want in zip(shape[::-1], full[::-1], strict=False))
    if not fits or len(shape) > len(full) or (shape and exact_axes and shape[-exact_axes:] != own):
        raise ValueError(f"The {name} in init has shape {shape}, but the fit's has {full}.")
    if not backend.traced and backend.any(~backend.xp.isfinite(array)):
        raise ValueError(f"The {name} in init has a NaN or an infinity. It must be finite.")
    return backend.xp.broadcast_to(array, full)
