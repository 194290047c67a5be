"""`dual_gap_`: a bound on how far the cost is above its minimum, by Fenchel's duality.

With residuals r, u = Xᵀr / n, and h the penalty with its bounds, the dual point s·r gives

    gap = ½·(1 − s)²·mean(r²) + Σⱼ h(coefⱼ) + h*(s·uⱼ) − s·uⱼ·coefⱼ,

where s ≤ 1 is as large as leaves the conjugate h* finite.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xpfit._backend import adopt
from xpfit._data.source import Block
from xpfit._model.prediction import Model, anchored, prepare
from xpfit._model.result import Fit
from xpfit._stats.sample import Sample
from xpfit._types import Array, HostArray, given
from xpfit.sklearn._base import on_host


def dual_gap(fit: Fit[Any], sample: Sample, positive: bool, bounds: Any) -> Any:
    """A number, or one for each of several targets."""
    model = fit._model()
    with sample.backend.full_precision():
        square, pull = [on_host(one).astype(float) for one in _residual_stats(sample, model)]
    l1, l2 = [0.0 if one is None else float(on_host(one).max()) for one in model.penalty[:2]]
    ends = zip(bounds or (None, None), (-np.inf, np.inf), strict=True)
    low, high = [np.reshape(end if side is None else on_host(side), (-1, 1)) for side, end in ends]
    low = np.maximum(low, 0) if positive else low
    gaps = _gaps(on_host(model.coef).astype(float), square, pull, (l1, l2), (low, high))
    return gaps[0] if len(gaps) == 1 else gaps


def _gaps(
    coef: HostArray, square: HostArray, pull: HostArray, strengths: tuple[float, float], bounds: Any
) -> HostArray:
    """Without any penalty no dual point is at hand, and they are ‖u‖²."""
    (l1, l2), (low, high) = strengths, bounds
    if not l1 and not l2:
        is_blocked = np.where(pull > 0, coef >= high, coef <= low)
        return (np.where(is_blocked, 0.0, pull) ** 2).sum(axis=0)
    share: HostArray = 1.0
    if not l2:
        is_open = np.isinf(np.where(pull > 0, high, low))
        share = l1 / np.maximum(l1, np.abs(np.where(is_open, pull, 0.0)).max(axis=0))
    pull = share * pull
    excess = np.sign(pull) * (np.abs(pull) - l1).clip(min=0)
    if l2:
        best = (excess / l2).clip(low, high)
    else:
        ends = np.where(excess > 0, high, low)
        best = np.where((excess != 0) & np.isfinite(ends), ends, 0.0).clip(low, high)
    gains = [pull * at - l1 * np.abs(at) - l2 * at * at / 2 for at in (best, coef)]
    return ((1 - share) ** 2 * square[0] / 2 + (gains[0] - gains[1]).sum(axis=0)).clip(min=0)


def _residual_stats(sample: Sample, model: Model) -> tuple[Array, Array]:
    """mean(r²), and u."""
    backend, model = sample.backend, sample.backend.detach(model)
    if sample.data is None:
        stats = sample.statistics(gram=False)
        x_unit, y_unit = stats.coordinates.x_unit, stats.coordinates.y_unit
        coef = backend.upcast(adopt(backend, model.coef, stats.xy)) * x_unit / y_unit
        factor = given(stats.factor)
        pull = -factor.r.mT @ factor.misses(backend, coef) * x_unit * y_unit
        return factor.residual_square(backend, coef) * y_unit**2, pull
    rows, params = anchored(*prepare(backend.detach(sample.dataset), model))

    def sums(block: Block) -> tuple[Array, Array]:
        residuals = block.residuals(params)
        weighted = block.weighted(residuals)
        return backend.products.column_dots(weighted, residuals), -block.X.rmatvec(
            backend, weighted
        )

    square, pull = rows.reduce(sums)
    return square / rows.n_samples, pull / rows.n_samples
