"""The within transformation: what the effects of some factors leave of each column.

By the theorem of Frisch, Waugh and Lovell, a fit of those remainders has the slopes and the residuals
of a fit with every level's indicator. An error in the effects is orthogonal to the true remainders, so
it reaches the slopes only as its square. Two thirds of the digits are therefore more than enough.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, map_arrays
from xpfit._backend.batches import count_per_block
from xpfit._data.dataset import Dataset
from xpfit._inputs.limits import check_size
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, MAX_REFINEMENTS
from xpfit._matrix import Dense
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, HostArray, given

_DIGITS = 2 / 3
#: A round is repeated if its error is this many times too large for what it has left of a column.
_LENIENCY = 4


class Within(NamedTuple):
    data: Dataset
    #: For each factor: the effects of its levels on [x y], in the user's units, and their weights.
    effects: list[Array]
    totals: list[Array]
    #: Which features the factors explain. They are zero in `data`.
    is_explained: HostArray
    converged: bool


class _Sweeper:
    """Takes effects out of some columns, and keeps their sum."""

    def __init__(self, backend: Backend, codes: list[HostArray], weights: Array | None) -> None:
        self.backend, self.weights = backend, weights
        self.codes = [backend.from_host(own) for own in codes]
        on_host = None if weights is None else backend.to_host(weights)[:, 0].astype(float)
        totals = [np.bincount(own, on_host).astype(float) for own in codes]
        self.totals = [backend.from_host(one[:, None], backend.accum_dtype) for one in totals]
        self.effects: list[Array] = [0 * one for one in self.totals]
        self.first, *self.others = order = sorted(
            range(len(codes)), key=lambda at: -len(totals[at])
        )
        if self.others:
            from xpfit._linalg.schur import Schur  # noqa: PLC0415 (slow to import)

            each = np.ones(len(codes[0])) if on_host is None else on_host
            self.schur = Schur([codes[at] for at in order], [totals[at] for at in order], each)

    def weighted(self, columns: Array) -> Array:
        return columns if self.weights is None else self.weights * columns

    def squares(self, columns: Array) -> HostArray:
        backend, (n_rows, width) = self.backend, columns.shape

        def of_block(start: int, count: int) -> Array:
            own, weights = map_arrays(
                lambda whole: backend.slice_rows(whole, start, count), (columns, self.weights)
            )
            return Dense(own).column_moments(backend, weights, 2)

        sums = backend.flow.reduce_blocks(of_block, n_rows, count_per_block(backend, 4 * width))
        return backend.to_host(sums).astype(float)

    def sums(self, weighted: Array, factor: int) -> Array:
        return self.backend.add_at(weighted, self.codes[factor], self.totals[factor].shape[0])

    def subtract(self, columns: Array, factor: int, effects: Array) -> Array:
        self.effects[factor] = self.effects[factor] + effects
        columns -= self.backend.take_rows(effects, self.codes[factor])
        return columns

    def without_first(self, columns: Array) -> Array:
        means = self.sums(self.weighted(columns), self.first) / self.totals[self.first]
        return self.subtract(columns, self.first, means)

    def round(
        self, columns: Array, squares: HostArray, tolerance: float
    ) -> tuple[Array, HostArray, HostArray, bool]:
        """What is left; the squares of its error, and of the effects; and whether it converged."""
        backend, columns = self.backend, self.without_first(columns)
        if not self.others:
            return columns, 0 * squares, 0 * squares, True
        weighted = self.weighted(columns)
        right = np.concatenate([backend.to_host(self.sums(weighted, at)) for at in self.others])
        left = self.squares(columns)
        effects, error, converged = self.schur.solve(
            right, left, squares, backend.accum_eps, tolerance
        )
        size = 0.0
        for at in self.others:
            own, effects = np.split(effects, [self.totals[at].shape[0]])
            size = size + backend.to_host(self.totals[at]).T @ own**2
            columns = self.subtract(columns, at, backend.from_host(own, backend.accum_dtype))
        return self.without_first(columns), error, size, bool(converged.all())


def within(data: Dataset, stats: Statistics, codes: list[HostArray]) -> Within:
    """`stats` are those of the data, with an intercept. Each level must have a row that is present."""
    backend, xp, n_features = data.backend, data.backend.xp, data.dims.n_features
    request = "To absorb factors from {:,} rows of {:,} columns".format(*data.dims[:2])
    check_size(backend, data.dims.n_rows * (n_features + 1), request, "Use fewer columns")
    rows = data.upcast().densely().in_coordinates(stats.coordinates)
    columns = rows.map(lambda block: xp.concat([block.x, block.y], axis=-1))
    weights = data.weights and backend.upcast(data.weights.values) / data.weights.mean
    sweeper, tolerance = _Sweeper(backend, codes, weights), backend.accum_eps**_DIGITS

    stored = backend.to_host(xp.concat([stats.noise.mT, 0 * stats.var_y], axis=-1)) * data.count()
    squares = backend.to_host(xp.concat([stats.var_x.mT, stats.var_y], axis=-1)) * data.count()
    noise = stored.astype(float)
    for _ in range(MAX_REFINEMENTS):
        columns, error, size, converged = sweeper.round(columns, squares, tolerance)
        rounding = (CLEAR_OF_ROUNDING * backend.accum_eps) ** 2 * (squares + size)
        squares, noise = sweeper.squares(columns), noise + rounding
        is_explained = squares <= noise
        is_done = is_explained | (error + rounding <= (_LENIENCY * tolerance) ** 2 * squares)
        if is_done.all() or not converged:
            break
    converged = converged and bool(is_done.all())

    x_scale, y_scale, *_ = stats.coordinates
    units = 1.0 if x_scale is None else xp.concat([x_scale, given(y_scale)], axis=-1)
    if is_explained.any() or x_scale is not None:
        columns = columns * (units * backend.from_host(~is_explained, backend.accum_dtype))
    relative = np.sqrt((noise + error) / np.where(is_explained, np.inf, squares))[:, :n_features]
    stored_eps = backend.from_host(np.maximum(relative.T, data.precision.eps), backend.accum_dtype)
    X, y = Dense(columns[:, :n_features], stored_eps), Dense(columns[:, n_features:])
    left = Dataset(data.precision.upcast(), X, y, data.weights)
    effects = [one * units for one in sweeper.effects]
    return Within(left, effects, sweeper.totals, is_explained[0, :n_features], converged)
