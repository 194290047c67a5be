"""One more epoch, on rows that are only a part of the data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from xpfit._backend import backend_of
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.penalty import Layout, read_penalty
from xpfit._model.fitting import fit
from xpfit._model.result import Fit
from xpfit._rows.moments import Scaling, column_moments
from xpfit._rows.read import Data, read_data
from xpfit._rows.table import Pair
from xpfit._solvers.descent.stochastic import longest_row
from xpfit._types import Array


class Seen(NamedTuple):
    """The columns of all rows so far. A part's own would make poor coordinates: one row has none."""

    weight: float
    mean: Array
    variance: Array
    steps: int = 0

    @property
    def scaling(self) -> Scaling:
        xp = backend_of(self.mean).xp
        varies = self.variance > (1e-7 * self.mean) ** 2
        return Scaling(self.mean, xp.sqrt(xp.where(varies, self.variance, 1.0)))


def observe(
    X: Any, y: Any, weights: Any, features: Any, intercept: bool, before: Seen | None
) -> tuple[Data, Seen]:
    backend = backend_of(X)
    with backend.full_precision():
        data = read_data(backend, X, y, weights, features, intercept)
        table = backend.detach(data.table)
        mean, variance, _ = column_moments(table, data.design)
    weight = table.count * (1.0 if table.weights is None else float(table.mean_weight[0, 0]))
    if before is None:
        return data, Seen(weight, mean, variance)
    share, gap = weight / (before.weight + weight), mean - before.mean
    variance = (1 - share) * (before.variance + share * gap * gap) + share * variance
    return data, Seen(before.weight + weight, before.mean + share * gap, variance, before.steps)


def one_more_epoch(
    X: Any, y: Any, solver: Any, start: Fit[Any] | None, before: Seen | None, **options: Any
) -> tuple[Fit[Any], Seen]:
    """`options` are those of `fit`. A schedule carries on from the steps so far."""
    features: Any = () if start is None else start._design
    data, seen = observe(X, y, options["sample_weight"], features, options["fit_intercept"], before)
    # The coordinates and the rate depend on the rows, and are kept from one call to the next.
    refuse_live(data.table.backend, data.table, "partial_fit")
    scaling = seen.scaling if solver.precondition else Scaling(0 * seen.mean, 0 * seen.mean + 1)
    given = solver.learning_rate
    safe = _safe_rate(data, scaling, options["l2"]) if given is None else 0.0

    def rate(step: int) -> Any:
        if given is None:  # falling, so that the parts' noise averages out
            return safe / math.sqrt(1 + (seen.steps + step) / 20)
        return given(seen.steps + step) if callable(given) else given

    solver = replace(solver, learning_rate=rate, epochs=1, tol=None, precondition=scaling)
    result = fit(X, y, solver=solver, init=start, features=features, **options)
    return result, seen._replace(steps=seen.steps + steps_per_epoch(data, solver))


def steps_per_epoch(data: Data, solver: Any) -> int:
    return int(-(-data.table.count // (solver.rows_per_step or data.table.count)))


def _safe_rate(data: Data, scaling: Scaling, l2: Any) -> float:
    table, backend, metric = data.table.widened(), data.table.backend, scaling.deviation.mT**-2
    layout = Layout((), table.width, table.y.shape[-1], data.flat)
    l2 = read_penalty(backend, table.X, layout, 0, l2, False, False).l2
    with backend.full_precision():
        longest = longest_row(
            backend.detach(table)._replace(centre=Pair(scaling.mean, None)), metric, 1.0
        )
    stiffest = 0.0 if l2 is None else float(backend.xp.max(l2 * metric))
    return 1 / (max(float(longest[0, 0]), table.width + 1) + stiffest)
