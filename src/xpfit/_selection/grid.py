"""The penalties to try, as a caller gives them or as the data suggests."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._data.limits import check_results
from xpfit._inputs.arrays import is_live, read_array, read_host
from xpfit._objective.penalty import Grid, Penalty
from xpfit._objective.problem import Problem
from xpfit._objective.read import checked_strength
from xpfit._solvers.exact import lasso
from xpfit._solvers.pipeline import scale_problem
from xpfit._stats.sample import Sample
from xpfit._types import Array, HostArray, given

#: As in glmnet and scikit-learn: a hundred values of l1, down to a thousandth of the largest.
_AUTO_POINTS, _L1_RANGE = 100, 1e3
#: Targets of very different sizes share a grid, but no more than the digits of a float can use.
_WIDEST_L1_RANGE = 1e12
#: l2 runs from shrinking every direction a hundredfold to barely touching the narrowest column.
_HEAVY_L2, _LIGHT_L2 = 100, 1e-6
#: Ten thousand times the usual grid. Even its smallest fits would take minutes.
MOST_POINTS = 1_000_000


def require_grid(l1_grid: Any, l2_grid: Any) -> None:
    if l1_grid is None and l2_grid is None:
        raise ValueError('Give the penalties to try: l1_grid or l2_grid, as "auto" or a sequence.')


def read_grid(sample: Sample, fixed: Penalty, l1_grid: Any, l2_grid: Any) -> Grid:
    """Every l1 with every l2. A `fixed` strength takes the place of the grid of its kind."""
    axes = [_read_axis(sample, fixed, "l1", l1_grid), _read_axis(sample, fixed, "l2", l2_grid)]
    counts = [axis.shape[0] for axis in axes]
    check_points(sample, math.prod(counts))
    l1, l2 = [
        backend_of(axis).xp.take(axis, backend_of(axis).from_host(index.ravel()))
        for axis, index in zip(axes, np.indices(counts), strict=True)
    ]
    return Grid(l1, l2, pattern_of(sample, fixed))


def pattern_of(sample: Sample, fixed: Penalty) -> Penalty:
    """With ones for the strengths that are not fixed."""
    ones = sample.backend.full((sample.dims.n_features, 1), 1)
    return fixed._replace(
        l1=ones if fixed.l1 is None else fixed.l1, l2=ones if fixed.l2 is None else fixed.l2
    )


def check_points(sample: Sample, count: int) -> None:
    request = f"A grid of {count:,} points"
    if count > MOST_POINTS:
        raise ValueError(f"{request} is above the limit of {MOST_POINTS:,}. Use a coarser one.")
    check_results(
        sample.backend, sample.dims, count, request, "Use a coarser one, or fewer targets"
    )


def _read_axis(sample: Sample, fixed: Penalty, kind: str, value: Any) -> HostArray:
    backend, strength, name = sample.backend, getattr(fixed, kind), f"{kind}_grid"
    if strength is not None and value is not None:
        raise ValueError(f"Both {kind} and {name} are given. Leave one of them out.")
    if strength is not None and (strength.ndim > 2 or strength.shape[-1] > 1):
        raise ValueError(f"Beside a grid, {kind} must be a number or one value per feature.")
    if value is None:
        return np.full(1, float(strength is not None))
    if isinstance(value, str) and value == "auto":
        if backend.may_differentiate(sample) or backend.traced:
            raise ValueError(
                f'{name}="auto" depends on the data in a way that has no derivative here. '
                f"Give the values, such as the .{kind} of a path on detached data."
            )
        return (_automatic_l1 if kind == "l1" else _automatic_l2)(sample, fixed)
    is_list = isinstance(value, (list, tuple))
    if not any(is_live(one) for one in (value if is_list else (value,))):
        return read_values(value, name)

    def read(one: Any) -> Array:
        return backend.upcast(read_array(backend, one, name, sample.any_array))

    axis = backend.xp.stack([read(one) for one in value]) if is_list else read(value)
    if axis.ndim != 1 or not axis.shape[0]:
        raise ValueError(
            f"{name} must be a sequence of numbers, but has shape {tuple(axis.shape)}."
        )
    return checked_strength(backend, axis, name, value)


def read_values(value: Any, name: str) -> HostArray:
    if isinstance(value, str):
        raise ValueError(f'{name} must be "auto" or a sequence of numbers, but is {value!r}.')
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 and len(value) > MOST_POINTS:
        raise ValueError(f"{name} has {len(value):,} values, above the limit of {MOST_POINTS:,}.")
    values = read_host(backend_of(value).to_host(value), name).astype(float)
    if values.ndim != 1 or not values.size or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"{name} must be a sequence of finite numbers, none negative, but is {value}."
        )
    return values


def _at_strength_one(sample: Sample, fixed: Penalty) -> Problem:
    pattern = pattern_of(sample, fixed._replace(l1=None, l2=None))
    return scale_problem(sample, sample.statistics(gram=False), pattern)[0]


def l1_max(sample: Sample, fixed: Penalty) -> HostArray:
    """The least l1 that moves no coefficient from zero, for each target that needs any."""
    _, multiples = lasso.path_start(_at_strength_one(sample, fixed))
    each = sample.backend.to_host(multiples).astype(float)
    return each[each > 0]


def _automatic_l1(sample: Sample, fixed: Penalty) -> HostArray:
    each = each if len(each := l1_max(sample, fixed)) else np.ones(1)
    least = max(each.min() / _L1_RANGE, each.max() / _WIDEST_L1_RANGE)
    return np.geomspace(each.max(), least, _AUTO_POINTS)


def _automatic_l2(sample: Sample, fixed: Penalty) -> HostArray:
    to_host, (_, stats, penalty, *_) = sample.backend.to_host, _at_strength_one(sample, fixed)
    variances = to_host(stats.var_x / given(penalty.l2))[to_host(stats.var_x > stats.noise)]
    variances = variances.astype(float) if variances.size else np.ones(1)
    return np.geomspace(_HEAVY_L2 * variances.sum(), _LIGHT_L2 * variances.min(), _AUTO_POINTS)


def grid_arrays(sample: Sample, grid: Grid, fixed: Penalty, *arguments: Any) -> tuple[Any, Any]:
    """The l1 and l2 of each point. A fixed one, if its argument is per feature, keeps that axis."""
    backend, arrays = sample.backend, []
    for values, strength, argument in zip(grid[:2], (fixed.l1, fixed.l2), arguments, strict=True):
        values = backend.upcast(read_array(backend, values, "the grid"))
        if strength is not None:
            per_feature = len(argument.shape if hasattr(argument, "shape") else np.shape(argument))
            values = values[:, None] * strength.mT if per_feature else values * strength[0, 0]
        arrays.append(backend.cast(values, sample.precision.result))
    return arrays[0], arrays[1]
