"""The meat of sandwich covariances: sums of outer products of the scores, weight × residual × row.

The rows are whitened, so the bread is the identity. The sums are (k, d + 1, d + 1), one per target.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel
from xpfit._data.coordinates import Params
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block
from xpfit._inference.whitening import Whitening
from xpfit._linalg.tolerances import surely_rounding
from xpfit._matrix import RowRange
from xpfit._types import Array, HostArray, Index

#: Running sums hold a block's scores about this many times over.
_SCORE_COPIES = 4


class Fitted(NamedTuple):
    #: In the problem's coordinates, and in the accumulation dtype. They may be sparse.
    data: Dataset
    params: Params
    whitening: Whitening
    intercept: bool
    #: Whether products of the rows are summed first and whitened after, which squares the condition.
    by_gram: bool

    @property
    def rows(self) -> Dataset:
        return self.data.densely()

    @property
    def backend(self) -> Backend:
        return self.data.backend

    def read(self, block: Block) -> tuple[Array, Array, Array]:
        """The whitened rows, the weighted residuals, and the leverages."""
        u = self.whitening.rows(self.backend, block.x, float(self.intercept))
        leverage = block.weighted(self.backend.xp.vecdot(u, u)[:, None]) / self.rows.n_samples
        return u, block.weighted(block.residuals(self.params)), leverage

    def scores(self, start: Index, count: int) -> Array:
        """(k, count, d + 1)."""
        u, residual, _ = self.read(self.rows.block(RowRange(start, count)))
        return residual.mT[:, :, None] * u

    def whitened(self, sums: Array) -> Array:
        """From sums of rows [x 1]."""
        return self.whitening.rows(self.backend, sums[:, :-1], sums[:, -1:] * float(self.intercept))

    def zeros(self, count: int) -> Array:
        return self.backend.full(
            (self.rows.dims.n_targets, count, self.rows.dims.n_features + 1), 0
        )

    def is_alone(self, leverage: Array) -> Array:
        """Rows that the fit passes through whatever their target, so their residual tells nothing."""
        return 1 - leverage < surely_rounding(self.rows.precision.eps)


def _outer(backend: Backend, scores: Array) -> Array:
    return backend.products.gram(scores)


def _reduce[T](rows: Dataset, sums: Callable[[Block], T]) -> T:
    """These products are large enough for BLAS's threads, so ours stay out of it."""
    return rows.backend.flow.reduce_blocks(
        lambda start, count: sums(rows.block(RowRange(start, count))),
        rows.dims.n_rows,
        rows.block_rows(gram=True, copies=2),
    )


@kernel
def heteroskedastic(model: Fitted, power: int) -> tuple[Array, Array]:
    """White's, with squared residuals over (1 − leverage)^power. Also how many rows that left out."""
    backend, xp = model.backend, model.backend.xp

    def sums(block: Block) -> tuple[Array, Array]:
        u, residual, leverage = model.read(block)
        alone = model.is_alone(leverage) & (power > 0)
        if power:
            residual = residual * xp.where(alone, 0.0, xp.abs(1 - leverage) ** (-power / 2))
        each = [_outer(backend, residual[:, at : at + 1] * u) for at in range(residual.shape[-1])]
        return xp.stack(each), backend.count(alone)

    return _reduce(model.rows, sums)


@kernel
def heteroskedastic_by_gram(model: Fitted) -> Array:
    """White's without leverages, from the Gram matrix of [x 1] with squared residuals as weights."""
    backend, xp, data = model.backend, model.backend.xp, model.data

    def sums(block: Block) -> tuple[Array, Array, Array]:
        squares = block.weighted(block.residuals(model.params)) ** 2
        grams = [block.X.gram(backend, squares[:, at : at + 1]) for at in range(squares.shape[-1])]
        return xp.stack(grams), block.X.rmatvec(backend, squares), backend.sum(squares)

    grams, crossed, totals = data.reduce(sums, gram=True)
    each = []
    for at in range(data.dims.n_targets):
        gram, edge = (
            backend.products.mirror(grams[at, ...], data.dims.n_rows),
            crossed[:, at : at + 1],
        )
        whole = xp.concat(
            [xp.concat([gram, edge], axis=1), xp.concat([edge, totals[:, at : at + 1]]).mT]
        )
        each.append(model.whitened(model.whitened(whole).mT))
    return xp.stack(each)


@kernel
def lone_rows(model: Fitted) -> Array:
    """The projection on the directions that rows of leverage one decide by themselves."""

    def sums(block: Block) -> Array:
        u, _, leverage = model.read(block)
        u = model.backend.xp.where(model.is_alone(leverage), u, 0.0)
        return model.backend.products.crossprod(block.weighted(u), u)

    return _reduce(model.rows, sums) / model.rows.n_samples


def clustered(model: Fitted, codes: HostArray) -> Array:
    """With the scores summed in each cluster. `codes` is sorted, like the model's rows."""
    backend, dims = model.backend, model.data.dims
    size = min(dims.n_rows, model.rows.block_rows(copies=_SCORE_COPIES * dims.n_targets))
    most = int((codes[size - 1 :] - codes[: len(codes) - size + 1]).max()) + 1
    # Clusters beyond the last are empty.
    ends = np.cumsum(np.bincount(codes, minlength=codes[-1] + most))
    return _clustered(model, backend.from_host(codes[:, None]), backend.from_host(ends), size, most)


@kernel
def _clustered(model: Fitted, codes: Array, ends: Array, size: int, most: int) -> Array:
    """A block has `size` rows, of at `most` so many clusters. Only their sums are whitened."""
    backend, xp, rows = model.backend, model.backend.xp, model.rows
    width = rows.dims.n_features + 1

    def step(state: tuple[Array, Array], start: Index, count: int) -> tuple[Array, Array]:
        total, unfinished = state
        block = rows.block(RowRange(start, count))
        residuals = block.weighted(block.residuals(model.params)).mT[:, :, None]
        scores = xp.concat([residuals * block.x, residuals], axis=-1)
        stops = (
            xp.take(ends, backend.slice_rows(codes, start, 1)[0, :] + backend.arange(most)) - start
        )
        running = backend.take_rows(
            xp.cumulative_sum(scores, axis=1), xp.clip(stops, max=count) - 1
        )
        sums = running - xp.concat([-unfinished, running[:, :-1, :]], axis=1)
        is_finished = backend.upcast(stops <= count)[:, None]
        u = xp.reshape(model.whitened(xp.reshape(sums * is_finished, (-1, width))), sums.shape)
        return total + _outer(backend, u), backend.sum(sums * (1 - is_finished))

    first = model.zeros(width), model.zeros(1)
    return backend.flow.fold_blocks(step, first, rows.dims.n_rows, size)[0]


@kernel
def autocorrelated(model: Fitted, lags: int) -> Array:
    """Newey and West's. Bartlett's weights are the overlaps of windows of lags + 1 rows."""
    backend, xp, dims = model.backend, model.backend.xp, model.rows.dims

    def absorb(state: tuple[Array, Array], scores: Array) -> tuple[Array, Array]:
        total, recent = state
        joined = xp.concat([recent, scores], axis=1)
        count = scores.shape[1]
        running = xp.cumulative_sum(joined, axis=1, include_initial=True)
        windows = running[:, lags + 1 :, :] - running[:, :count, :]
        return total + _outer(backend, windows), joined[:, count:, :] if lags else recent

    state = backend.flow.fold_blocks(
        lambda state, start, count: absorb(state, model.scores(start, count)),
        (model.zeros(dims.n_features + 1), model.zeros(lags)),
        dims.n_rows,
        max(lags, model.rows.block_rows(gram=True, copies=_SCORE_COPIES * dims.n_targets)),
    )
    return (absorb(state, model.zeros(lags)) if lags else state)[0] / (lags + 1)


@kernel
def influence(model: Fitted, variance: Array, n_parameters: float) -> Array:
    """Each row's leverage, then its Cook's distance for each target."""
    backend, xp = model.backend, model.backend.xp

    def compute(block: Block) -> Array:
        _, residual, leverage = model.read(block)
        squares = (
            residual**2
            if block.weights is None
            else backend.safe_divide(residual**2, block.weights)
        )
        cook = squares * leverage / ((1 - leverage) ** 2 * (variance * n_parameters))
        return xp.concat([leverage, xp.where(model.is_alone(leverage), math.nan, cook)], axis=-1)

    return model.rows.map(compute)
