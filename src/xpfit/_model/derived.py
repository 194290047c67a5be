"""What is made from a fit: its iterates, its effects, and itself in another place or type."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, adopt, backend_of, is_array
from xpfit._inputs.arrays import result_dtype
from xpfit._objective.iterates import stacked
from xpfit._types import Array, given

if TYPE_CHECKING:
    from xpfit._model.result import Fit


class Effects(NamedTuple):
    """Of one absorbed factor."""

    #: Its levels, sorted, as a NumPy array.
    labels: Any
    #: (levels,), or (levels, k) for k targets.
    values: Any


def effects_by_factor(fit: Fit[Any]) -> dict[str | int, Effects]:
    backend, found, start = backend_of(fit.coef), {}, 0
    for factor in fit._spec.absorbed:
        values = backend.slice_rows(given(fit._extras.effects), start, len(factor.labels))
        values = backend.cast(values[..., 0] if fit._flat else values, fit.coef.dtype)
        found[factor.name], start = Effects(factor.labels, values), start + len(factor.labels)
    return found


def of_iterates(fit: Fit[Any]) -> Fit[Any]:
    backend, extras = backend_of(fit.coef, fit._model()), fit._extras
    xp, thetas = backend.xp, stacked(backend, given(extras.iterates), extras.coef.shape[-1])
    coef, centred, batch = thetas[..., :-1, :], thetas[..., -1:, :], tuple(thetas.shape[:-2])
    intercept = centred if extras.origin is None else centred - extras.origin @ coef
    coef, intercept = [backend.cast(part, fit.coef.dtype) for part in (coef, intercept)]
    epochs = xp.reshape(backend.arange(batch[0], fit.n_iter.dtype), (-1, *(1,) * len(batch[1:])))
    is_last = epochs >= fit.n_iter  # a problem that has stopped before the others stays put
    return replace(
        fit,
        coef=coef[..., 0] if fit._flat else coef,
        intercept=intercept[..., 0, 0] if fit._flat else intercept[..., 0, :],
        cost_history=backend.full((*batch, 0), 0, coef.dtype),
        n_iter=xp.where(is_last, fit.n_iter, epochs),
        converged=is_last & fit.converged,
        nobs=None if fit.nobs is None else xp.broadcast_to(fit.nobs, batch),
        _extras=extras._replace(
            centred_intercept=centred, coef=coef, intercept=intercept, method=None, iterates=None
        ),
    )


def converted(fit: Fit[Any], like: Any) -> Fit[Any]:
    if not is_array(like):
        raise TypeError(f"like must be an array, but is {type(like).__name__}.")
    source, backend = backend_of(fit.coef, fit._model()), backend_of(like, fit._model())
    dtype = result_dtype(backend, like)
    narrows = backend.eps(dtype) > source.eps(fit.coef.dtype)
    if narrows and not source.traced:
        _check_range(source, fit.coef, fit.intercept)

    fit = fit._map(lambda array: backend.pin(adopt(backend, array, like), like))
    types = dict.fromkeys(("coef", "intercept", "cost_history"), dtype)
    types |= dict.fromkeys(("rank", "n_iter", "nobs"), backend.index_dtype)
    types["converged"] = backend.xp.bool
    public: dict[str, Any] = {
        name: backend.as_result(backend.cast(array, kind))
        for name, kind in types.items()
        if (array := getattr(fit, name)) is not None
    }
    extras = fit._extras
    if narrows:  # their type tells how far the anchor's value may differ from them
        extras = extras._replace(
            coef=backend.cast(extras.coef, dtype), intercept=backend.cast(extras.intercept, dtype)
        )
    return replace(fit, **public, _extras=extras, _narrowed=fit._narrowed or narrows)


def _check_range(backend: Backend, *parameters: Array) -> None:
    largest = float(np.finfo(np.float32).max)
    if any(backend.any(backend.xp.abs(array) > largest) for array in parameters):
        raise ValueError("The coefficients are beyond the range of float32. Rescale X or y.")
