"""`missing="drop_per_target"`: one call for each set of targets with the same gaps, and one result."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from xpfit._backend import Backend
from xpfit._data.coordinates import common_origin
from xpfit._data.patterns import OPTION, PER_TARGET, Patterns, read_patterns, take_last
from xpfit._inputs.arrays import read_array
from xpfit._inputs.factors import Factor, split_factors, with_gaps
from xpfit._inputs.keys import split_keys
from xpfit._model.observations import is_in_memory
from xpfit._model.result import Extras, Fit
from xpfit._model.target_stacks import fit_stack, plan_stacks
from xpfit._types import Array, HostArray, given

type Join = Callable[[Patterns, list[Any]], Any]


def drops_per_target[F: Callable[..., Any]](
    join: Join, may_stack: bool = False
) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        @functools.wraps(function)
        def per_target(*arguments: Any, **options: Any) -> Any:
            if not isinstance(missing := options.get("missing"), str) or missing != PER_TARGET:
                return function(*arguments, **options)
            call = inspect.signature(function).bind(*arguments, **options | {"missing": "drop"})
            call.apply_defaults()
            if (patterns := _patterns(call.arguments)) is None:
                return function(**call.arguments)
            sets, stacks = (
                plan_stacks(patterns, call.arguments) if may_stack else (patterns.sets, [])
            )
            of_targets = functools.partial(_of_targets, call.arguments, patterns)
            parts = [function(**of_targets(own)) for own in sets]
            parts += [fit_stack(of_targets(own)) for own in stacks]
            return join(patterns._replace(sets=sets + stacks), parts)

        return cast(F, per_target)

    return decorate


def _patterns(call: dict[str, Any]) -> Patterns | None:
    X, y, weights = call["X"], call["y"], call["sample_weight"]
    if not is_in_memory(X, y):
        raise TypeError(
            f"{OPTION} needs the rows in an array or a frame, not moments, chunks or Dask."
        )
    if call.get("init") is not None or getattr(call.get("solver"), "keep_iterates", False):
        raise ValueError(f"{OPTION} takes neither init nor keep_iterates.")
    labels = [
        column
        for name, split in (("absorb", split_factors), ("groups", split_keys))
        if call.get(name) is not None
        for column in split(call[name], X=X, y=y, sample_weight=weights).values()
    ]
    has_constant = call["fit_intercept"] or call.get("absorb") is not None
    gaps = with_gaps(labels) if labels else None
    return read_patterns(X, y, weights, call["features"], has_constant, gaps)


def _of_targets(call: dict[str, Any], patterns: Patterns, targets: HostArray) -> dict[str, Any]:
    own = {"X": patterns.X, "y": patterns.select(patterns.y, targets), "features": patterns.spec}
    for name in ("l1", "l2"):
        if np.ndim(call.get(name, 0)) >= 2:
            strength = read_array(patterns.backend, call[name], name, patterns.y)
            is_per_target = strength.shape[-1] == patterns.y.shape[-1]
            own[name] = patterns.select(strength, targets) if is_per_target else strength
    return call | own


def joined_fits(patterns: Patterns, fits: list[Fit[Any]]) -> Fit[Any]:
    """`nobs` gains an axis for the targets. What is said of a whole problem is the worst of any set."""
    backend, xp, first = patterns.backend, patterns.backend.xp, fits[0]
    extras = [fit._extras for fit in fits]

    def worst(merge: Callable[..., Array], arrays: list[Any]) -> Any:
        return None if any(one is None for one in arrays) else functools.reduce(merge, arrays)

    def like(arrays: list[Array], shapes: list[Array]) -> Array:
        return patterns.joined(list(map(xp.broadcast_to, arrays, [one.shape for one in shapes])))

    def strength(each: list[Array | None]) -> Array | None:
        if all(one is None for one in each):
            return None
        filled = [backend.full((1, 1), 0) if one is None else one for one in each]
        return like(filled, [own.coef for own in extras])

    origin, centred = _about_one_origin(backend, fits)
    factors, effects = _on_all_levels(backend, fits)
    return replace(
        first,
        coef=patterns.joined([fit.coef for fit in fits]),
        intercept=patterns.joined([fit.intercept for fit in fits]),
        rank=worst(xp.minimum, [fit.rank for fit in fits]),
        cost_history=_summed_history(backend, [fit.cost_history for fit in fits]),
        n_iter=worst(xp.maximum, [fit.n_iter for fit in fits]),
        converged=worst(xp.logical_and, [fit.converged for fit in fits]),
        nobs=like([_nobs(fit) for fit in fits], [fit.intercept for fit in fits]),
        _spec=replace(patterns.spec, absorbed=factors),
        _extras=Extras(
            origin,
            patterns.joined(centred),
            patterns.joined([own.coef for own in extras]),
            patterns.joined([own.intercept for own in extras]),
            strength([own.l1 for own in extras]),
            strength([own.l2 for own in extras]),
            worst(xp.maximum, [own.method for own in extras]),
            effects=patterns.joined(effects) if factors else None,
        ),
    )


def _nobs(fit: Fit[Any]) -> Array:
    """With an axis for the targets, which that of a stack has already."""
    nobs: Array = given(fit.nobs)
    return nobs if nobs.ndim == fit.intercept.ndim else nobs[..., None]


def _about_one_origin(backend: Backend, fits: list[Fit[Any]]) -> tuple[Array | None, list[Array]]:
    """One that suits all sets, and the predictions of each there."""
    if fits[0]._extras.origin is None:
        return None, [fit._extras.centred_intercept for fit in fits]
    xp = backend.xp
    # A window without rows has no middle.
    each = [
        xp.where(_nobs(fit)[..., :1, None] > 0, given(fit._extras.origin), math.nan) for fit in fits
    ]
    origin = common_origin(backend, xp.stack(each))
    return origin, [
        own.centred_intercept + (origin - given(own.origin)) @ backend.upcast(own.coef)
        for own in (fit._extras for fit in fits)
    ]


def _summed_history(backend: Backend, histories: list[Array]) -> Array:
    """A descent that has stopped keeps its last cost."""
    epochs = np.arange(max(one.shape[-1] for one in histories))
    padded = [
        take_last(backend, one, epochs.clip(max=one.shape[-1] - 1))
        for one in histories
        if one.shape[-1]
    ]
    return functools.reduce(backend.xp.add, padded) if padded else histories[0]


def _on_all_levels(
    backend: Backend, fits: list[Fit[Any]]
) -> tuple[tuple[Factor, ...], list[Array]]:
    """The absorbed factors with the levels of any set, and each set's effects. NaN marks the others'."""
    factors, starts = [], [0] * len(fits)
    sources: list[list[HostArray]] = [[] for _ in fits]
    for alike in zip(*[fit._spec.absorbed for fit in fits], strict=True):
        labels, positions = united([factor.labels for factor in alike])
        factors.append(Factor(alike[0].name, labels))
        for at, own in enumerate(positions):
            sources[at].append(np.where(own < 0, -1, own + starts[at]))
            starts[at] += len(alike[at].labels)
    if not factors:
        return (), []
    effects = [given(fit._extras.effects) for fit in fits]
    return tuple(factors), [
        taken_or(backend, table, np.concatenate(own), table.ndim - 2, math.nan)
        for table, own in zip(effects, sources, strict=True)
    ]


def united(each: list[HostArray]) -> tuple[HostArray, list[HostArray]]:
    """All labels of some sorted arrays, and where each array has them, or −1."""
    labels, found = np.unique(np.concatenate(each), return_inverse=True)
    positions = [np.full(len(labels), -1) for _ in each]
    for position, own in zip(
        positions, np.split(found, np.cumsum([*map(len, each)])), strict=False
    ):
        position[own] = np.arange(len(own))
    return labels, positions


def taken_or(backend: Backend, array: Array, index: HostArray, axis: int, filler: float) -> Array:
    """With the `filler` where the index is −1."""
    taken = backend.xp.take(array, backend.from_host(index.clip(0)), axis=axis)
    is_there = backend.from_host((index >= 0).reshape(-1, *[1] * (array.ndim - axis - 1)))
    return backend.xp.where(is_there, taken, backend.xp.full_like(taken, filler))
