"""One more epoch, on rows that are only a part of the data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xpfit._backend import Backend, backend_of
from xpfit._data.coordinates import Coordinates
from xpfit._inputs.arrays import refuse_live
from xpfit._model.fitting import fit
from xpfit._model.observations import Observations, RowOptions, read_rows
from xpfit._model.result import Fit
from xpfit._objective.read import CoefLayout, read_penalty
from xpfit._solvers.descent.scaling import Scaling
from xpfit._solvers.descent.stochastic import longest_row
from xpfit._stats.statistics import feature_moments
from xpfit._stats.summary import Scatter, Summary, merge
from xpfit._types import Array

#: A column that varies by less than a rounding of float32 is not scaled up.
_LEAST_VARIATION = 1e-7
#: A chosen rate falls as one over the root of the steps, in units of this many.
_STEPS_PER_DECAY = 20


class Seen(NamedTuple):
    """The columns of all rows so far. A part's own would make poor coordinates: one row has none."""

    weight: float
    mean: Array
    variance: Array
    steps: int = 0

    @property
    def scaling(self) -> Scaling:
        xp = backend_of(self.mean).xp
        varies = self.variance > (_LEAST_VARIATION * self.mean) ** 2
        return Scaling(self.mean, xp.sqrt(xp.where(varies, self.variance, 1.0)))

    def summary(self, backend: Backend) -> Summary:
        scatter = Scatter(None, self.weight * self.variance)
        return Summary(backend.full((1, 1), self.weight), self.mean, 0 * self.mean, scatter)


def take_in(
    X: Any, y: Any, weights: Any, options: RowOptions, before: Seen | None
) -> tuple[Observations, Seen]:
    backend = backend_of(X)
    with backend.full_precision():
        observed = read_rows(backend, X, y, weights, options).on_one_device("partial_fit")
        data = backend.detach(observed.sample.dataset)
        mean, variance, _ = feature_moments(data, observed.sample.spec)
    seen = Seen(data.count() * data.mean_weight(), mean, variance)
    if before is None:
        return observed, seen
    weight = before.weight + seen.weight
    both = merge(backend, before.summary(backend), seen.summary(backend))
    return observed, Seen(weight, both.shift + both.mean, both.spread[-1] / weight, before.steps)


def one_more_epoch(
    X: Any, y: Any, solver: Any, start: Fit[Any] | None, before: Seen | None, **options: Any
) -> tuple[Fit[Any], Seen]:
    """`options` are those of `fit`. A schedule carries on from the steps so far."""
    features: Any = () if start is None else start._spec
    reading = RowOptions(features, options["fit_intercept"])
    observed, seen = take_in(X, y, options["sample_weight"], reading, before)
    # The coordinates and the rate depend on the rows, and are kept from one call to the next.
    refuse_live(observed.sample.backend, observed.sample.dataset, "partial_fit")
    scaling = seen.scaling if solver.precondition else Scaling(0 * seen.mean, 0 * seen.mean + 1)
    given = solver.learning_rate
    safe = _safe_rate(observed, scaling, options["l2"]) if given is None else 0.0

    def rate(step: int) -> Any:
        if given is None:  # falling, so that the parts' noise averages out
            return safe / math.sqrt(1 + (seen.steps + step) / _STEPS_PER_DECAY)
        return given(seen.steps + step) if callable(given) else given

    solver = replace(solver, learning_rate=rate, epochs=1, tol=None, precondition=scaling)
    result = fit(X, y, solver=solver, init=start, features=features, **options)
    return result, seen._replace(steps=seen.steps + steps_per_epoch(observed, solver))


def steps_per_epoch(observed: Observations, solver: Any) -> int:
    count = observed.sample.dataset.count()
    return int(-(-count // (solver.rows_per_step or count)))


def _safe_rate(observed: Observations, scaling: Scaling, l2: Any) -> float:
    """One over the curvature of the longest row, or of a typical one if that is more."""
    backend, preconditioner = observed.sample.backend, scaling.deviation.mT**-2
    l2 = read_penalty(CoefLayout.of(backend, observed.sample, observed.flat), 0, l2).l2
    rows = (
        backend.detach(observed.sample.dataset)
        .upcast()
        .in_coordinates(Coordinates(x_shift=scaling.mean))
    )
    with backend.full_precision():
        longest = float(longest_row(rows, preconditioner, intercept=True)[0, 0])
    fastest_decay = 0.0 if l2 is None else float(backend.xp.max(l2 * preconditioner))
    return 1 / (max(longest, rows.dims.n_features + 1) + fastest_decay)
