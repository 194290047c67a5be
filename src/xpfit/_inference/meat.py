"""Robust covariances: sums of outer products of the scores, weight × residual × row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel
from xpfit._inference.whitening import Whitening
from xpfit._rows.residuals import Plane, fitted
from xpfit._rows.table import Block, Table
from xpfit._types import Array, T


class Fitted(NamedTuple):
    """A table with its solution. The sums here are (k, d + 1, d + 1), one matrix per target."""

    table: Table
    plane: Plane
    whitening: Whitening

    @property
    def backend(self) -> Backend:
        return self.table.backend

    def read(self, block: Block) -> tuple[Array, Array, Array]:
        """The whitened rows, the weighted residuals, and the leverages."""
        backend, table = self.backend, self.table
        root, mean = [backend.cast(array, table.dtype) for array in self.whitening[:2]]
        u = Whitening(root, mean).rows(backend, block.x, float(table.intercept))
        leverage = block.weighted(backend.xp.vecdot(u, u)[:, None]) / backend.cast(
            table.present + 0 * mean[:, :1], table.dtype
        )
        return u, block.weighted(block.y - fitted(table, block, self.plane)), leverage

    def is_alone(self, leverage: Array) -> Array:
        """Rows that the fit passes through whatever their target, so their residual tells nothing."""
        return 1 - leverage < self.backend.eps(self.table.precision) ** 0.75


def _outer(backend: Backend, scores: Array) -> Array:
    return backend.products.mirror(backend.products.upper_gram(scores))


@kernel
def heteroskedastic(model: Fitted, power: int) -> tuple[Array, Array]:
    """With squared residuals over (1 − leverage)^power. Also how many rows that left out."""
    backend, xp = model.backend, model.backend.xp

    def sums(block: Block) -> tuple[Array, Array]:
        u, residual, leverage = model.read(block)
        alone = model.is_alone(leverage) & (power > 0)
        if power:
            residual = residual * xp.where(alone, 0.0, xp.abs(1 - leverage) ** (-power / 2))
        each = [_outer(backend, residual[:, at : at + 1] * u) for at in range(residual.shape[-1])]
        return xp.stack(each), backend.sum(backend.upcast(alone))

    return _in_order(model.table, sums)


@kernel
def lone_rows(model: Fitted) -> Array:
    """The projection on the directions that rows of leverage one decide by themselves."""
    backend = model.backend

    def sums(block: Block) -> Array:
        u, _, leverage = model.read(block)
        u = backend.xp.where(model.is_alone(leverage), u, 0.0)
        return backend.products.crossprod(block.weighted(u), u)

    return _in_order(model.table, sums) / model.table.present


def _in_order(table: Table, sums: Callable[[Block], T]) -> T:
    """These products are large enough for BLAS's threads, so ours stay out of it."""
    return table.backend.flow.reduce_blocks(
        lambda start, count: sums(table.block(start, count)), table.rows, table.block_size(True, 2)
    )


def _scores(model: Fitted, start: Any, count: int) -> Array:
    """(k, rows, d + 1), in the widest float."""
    u, residual, _ = model.read(model.table.block(start, count))
    return model.backend.upcast(residual.mT[:, :, None] * u)


def _blank(model: Fitted, rows: int) -> Array:
    return model.backend.full(
        (model.table.y.shape[-1], rows, model.table.width + 1), 0, model.backend.accum_dtype
    )


def clustered(model: Fitted, codes: Any) -> Array:
    """With the scores summed in each cluster. `codes` is sorted, like the table's rows."""
    backend = model.backend
    ends = np.append(codes[1:] != codes[:-1], True)
    firsts = np.flatnonzero(np.append(True, ends[:-1]))[codes]
    return _clustered(
        model,
        backend.from_host(firsts[:, None]),
        backend.from_host(ends[:, None], backend.accum_dtype),
    )


@kernel
def _clustered(model: Fitted, firsts: Array, ends: Array) -> Array:
    backend, xp, table = model.backend, model.backend.xp, model.table

    def step(state: tuple[Array, Array], start: Any, count: int) -> tuple[Array, Array]:
        total, unfinished = state
        # With the open cluster's sum in front, each row's cluster sums to a difference of two.
        running = xp.cumulative_sum(
            xp.concat([unfinished, _scores(model, start, count)], axis=1),
            axis=1,
            include_initial=True,
        )
        first, end = (
            backend.slice_rows(firsts, start, count)[:, 0] - start,
            backend.slice_rows(ends, start, count),
        )
        sums = running[:, 2:, :] - xp.take(running, xp.where(first < 0, 0, first + 1), axis=1)
        return total + _outer(backend, sums * end), sums[:, -1:, :] * (1 - end[-1:, :])

    start = (_blank(model, table.width + 1), _blank(model, 1))
    return backend.flow.fold_blocks(
        step, start, table.rows, table.block_size(True, 4 * table.y.shape[-1])
    )[0]


@kernel
def autocorrelated(model: Fitted, lags: int) -> Array:
    """Newey and West's. Bartlett's weights are the overlaps of windows of lags + 1 rows."""
    backend, xp, table = model.backend, model.backend.xp, model.table

    def absorb(state: tuple[Array, Array], scores: Array) -> tuple[Array, Array]:
        total, recent = state
        joined, count = xp.concat([recent, scores], axis=1), scores.shape[1]
        running = xp.cumulative_sum(joined, axis=1, include_initial=True)
        windows = running[:, lags + 1 :, :] - running[:, :count, :]
        return total + _outer(backend, windows), xp.concat([joined, joined[:, :1, :]], axis=1)[
            :, count:-1, :
        ]

    state = backend.flow.fold_blocks(
        lambda state, start, count: absorb(state, _scores(model, start, count)),
        (_blank(model, table.width + 1), _blank(model, lags)),
        table.rows,
        max(lags, table.block_size(True, 4 * table.y.shape[-1])),
    )
    return (absorb(state, _blank(model, lags)) if lags else state)[0] / (lags + 1)


@kernel
def influence(model: Fitted, variance: Array, parameters: float) -> Array:
    """Each row's leverage, then its Cook's distance for each target."""
    backend, xp = model.backend, model.backend.xp

    def compute(block: Block) -> Array:
        _, residual, leverage = model.read(block)
        squares = (
            residual**2
            if block.weights is None
            else backend.safe_divide(residual**2, block.weights)
        )
        cook = (
            squares
            * leverage
            / ((1 - leverage) ** 2 * backend.cast(variance * parameters, leverage.dtype))
        )
        return xp.concat([leverage, xp.where(model.is_alone(leverage), xp.nan, cook)], axis=-1)

    return model.table.map(compute)
