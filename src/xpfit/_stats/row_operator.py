"""What solvers may ask of the rows: products with the weighted, centred features.

With weights w that sum to one, let Z = √w·(X − mean of X) and z = √w·(y − mean of y), in the
coordinates of the statistics. Then ZᵀZ is the Gram matrix, and the cost is ½·‖Z·coef − z‖².
Neither is ever formed, except by `centred_rows`. `FactorOperator` gives the same without the rows.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import count_per_block
from xpfit._data.coordinates import Params
from xpfit._data.dataset import Dataset, in_memory
from xpfit._data.source import Block, Source
from xpfit._data.weights import effective_rows
from xpfit._matrix import Dense, RowRange
from xpfit._matrix.centred import Centred
from xpfit._matrix.sparse import Sparse
from xpfit._stats import precise
from xpfit._stats.residuals import CentredRows, ResidualStats, copies_for
from xpfit._stats.row_qr import blocked_qr, by_deflation
from xpfit._stats.statistics import Statistics, centre_and_measure
from xpfit._types import Array, Index, Operand, given

#: Each block of columns adds an n × n matrix, so it has at least this many, or 1/32 of them all.
_FEWEST_COLUMNS, _MOST_COLUMN_BLOCKS = 2048, 32


class RowOperator(NamedTuple):
    data: Source
    stats: Statistics

    @property
    def backend(self) -> Backend:
        return self.data.backend

    @property
    def effective_rows(self) -> Operand:
        """How many rows their rounding averages over."""
        return effective_rows(self.data)

    @property
    def precise_eps(self) -> float:
        return precise.precise_eps(self.data)

    def _features(self, columns: Array | None) -> Source:
        """All of them, or those at `columns`, (..., 1, m), in the statistics' coordinates."""
        data, coordinates = self.data.without_targets(), self.stats.coordinates
        if columns is not None:
            data = data.take_columns(columns)
            coordinates = coordinates.take_columns(self.backend, columns)
        return data.in_coordinates(coordinates)

    # One pass over any source

    def residual_stats(self, params: Params, with_targets: bool = True) -> ResidualStats:
        """Without the targets, they give the Hessian times `params`."""
        return _residual_stats(self, params, with_targets)

    def precise_residual_stats(self, params: Params) -> ResidualStats:
        """To `precise_eps`."""
        if precise.needs_splitting(self.data):
            return precise.residual_stats(self.data, self.stats, params)
        return self._replace(data=self.data.upcast()).residual_stats(params)

    def gram(self, columns: Array | None = None) -> Array:
        backend, mean = self.backend, self.stats.mean_x
        mean = mean if columns is None else backend.gather(mean, columns, -1)
        upper = self._features(columns).reduce(
            lambda block: block.X.gram(backend, block.weights), gram=True
        )
        sums = backend.products.mirror(upper, self.data.dims.n_rows)
        mean_or_none = mean if self.stats.intercept else None
        return backend.products.covariances(sums, self.data.n_samples, mean_or_none)

    def with_qr(self) -> Statistics:
        """The statistics with their d × d QR factor, and with means that are as accurate."""
        rows = self.data.in_coordinates(self.stats.coordinates)
        if rows.dims.is_sparse and self.stats.gram is not None and self.stats.xy.ndim == 2:
            return self.stats._replace(factor=by_deflation(rows, self.stats))
        factor, mean_x, mean_y = blocked_qr(rows, self.stats.intercept)
        return self.stats._replace(factor=factor, mean_x=mean_x, mean_y=mean_y)

    def root(self, columns: Array | None = None) -> Array:
        """A matrix with as few rows as can be had, whose Gram matrix is that of these columns."""
        if self.stats.factor is not None:
            r = self.stats.factor.r
            return r if columns is None else self.backend.gather(r, columns, -1)
        features = self._features(columns)
        if not features.dims.is_wide:
            return blocked_qr(features, self.stats.intercept)[0].r
        rows = centred_rows(in_memory(features), self.stats.intercept)
        return self.backend.xp.sqrt(rows.weights) * rows.x

    def centred_statistics(self) -> Statistics:
        """About the means, with or without an intercept, and with the rows' derivatives."""
        return centre_and_measure(self.data, self.stats.coordinates, True, False)[0]

    # Products with one entry for each row, which must be in memory

    @property
    def root_weights(self) -> Array:
        """√w, (..., n, 1)."""
        backend, weights, n_rows = self.backend, self.data.meta.weights, self.data.dims.n_rows
        if weights is None:
            return backend.full((n_rows, 1), n_rows**-0.5)
        return backend.xp.sqrt(backend.upcast(weights.values) / (weights.mean * weights.n_positive))

    @property
    def is_centred(self) -> bool:
        """Whether √w is a null vector of Z·Zᵀ, because the means are subtracted."""
        return self.stats.intercept

    def centred_rows(self) -> CentredRows:
        rows = in_memory(self.data).in_coordinates(self.stats.coordinates)
        return centred_rows(rows, self.stats.intercept)

    def targets(self) -> Array:
        """z."""
        rows = in_memory(self.data).in_coordinates(self.stats.coordinates)
        y = self.backend.upcast(rows.targets_alone().block().x)
        return self.root_weights * (y - self.stats.mean_y)

    def matvec(self, coef: Array) -> Array:
        """Z·coef."""
        params = Params(coef, -self.stats.mean_x @ coef)
        values = in_memory(self._features(None)).map(lambda block: block.predict(params))
        return self.root_weights * self.backend.upcast(values)

    def residuals(self, coef: Array, precisely: bool = False) -> Array:
        """Z·coef − z."""
        data, stats, roots = in_memory(self.data), self.stats, self.root_weights
        params = Params(coef, stats.mean_y - stats.mean_x @ coef)
        if precisely and precise.needs_splitting(data):
            values = roots * precise.residuals(data, stats, params)
        else:
            rows = (data.upcast() if precisely else data).in_coordinates(stats.coordinates)
            values = roots * self.backend.upcast(rows.map(lambda block: block.residuals(params)))
        # The intercept was only as accurate as the means.
        return values - roots * (roots.mT @ values) if precisely and stats.intercept else values

    def rmatvec(self, values: Array, precisely: bool = False) -> Array:
        """Zᵀ·values."""
        backend, roots = self.backend, self.root_weights
        values = roots * values
        if precisely and precise.needs_splitting(self.data):
            return precise.rmatvec(in_memory(self.data), self.stats, values)
        coordinates = self.stats.coordinates
        if self.is_centred:  # to centre the values is to centre the features
            values = values - roots * roots * backend.sum(values)
        if coordinates.shifts_afterwards and not precisely:
            coordinates = coordinates._replace(x_shift=None)
        rows = in_memory(self.data).without_targets().in_coordinates(coordinates)
        rows = rows.upcast() if precisely else rows

        def of_block(start: Index, count: int) -> Array:
            part = backend.cast(backend.slice_rows(values, start, count), rows.precision.working)
            return rows.block(RowRange(start, count)).X.rmatvec(backend, part)

        # Each block of wide rows would give a product about as large as itself.
        size = (
            rows.dims.n_rows if rows.dims.is_wide and rows.is_read_in_place else rows.block_rows()
        )
        size = max(size, math.prod(values.shape) // values.shape[-2])  # and no product outgrows it
        return backend.flow.reduce_blocks(
            of_block, rows.dims.n_rows, size, parallel=rows.repays_threads()
        )

    def outer_gram(self, scale: Array) -> Array:
        """Z·diag(scale²)·Zᵀ, added up over blocks of columns."""
        backend, data = self.backend, in_memory(self.data)
        n_rows, n_features, *_ = data.dims
        scale, coordinates = backend.cast(scale, data.precision.working), self.stats.coordinates
        if data.dims.is_sparse:
            X = in_memory(self._features(None)).materialised().X
            assert isinstance(X, Sparse)
            return self._weighted_and_centred(X.outer_gram(backend, scale))
        whole = data.materialised().X.to_dense(backend), coordinates.x_scale, coordinates.x_shift

        def of_columns(start: Index, count: int) -> Array:
            part, x_scale, x_shift = map_arrays(
                lambda matrix: backend.slice_columns(matrix, start, count), whole
            )
            rows = replace(data, X=Centred(Dense(part), x_scale, x_shift), y=None)
            columns = rows.block().x.mT
            return backend.products.lone_gram(columns * backend.slice_rows(scale, start, count))

        size = max(_FEWEST_COLUMNS, min(n_rows, n_features // _MOST_COLUMN_BLOCKS))
        size = n_features if data.in_one_block else max(size, count_per_block(backend, n_rows))
        upper = backend.flow.reduce_blocks(of_columns, n_features, size)
        return self._weighted_and_centred(backend.products.mirror(upper, n_features))

    def _weighted_and_centred(self, outer_gram: Array) -> Array:
        backend = self.backend
        roots = self.root_weights
        gram = roots * outer_gram * roots.mT
        if not self.is_centred:
            return gram
        # The shifts were near the means, and projecting √w out on both sides takes out the rest.
        along = gram @ roots
        along = along - roots * (roots.mT @ along / 2)
        return gram - backend.concat([along, roots], -1) @ backend.concat([roots, along], -1).mT


@kernel
def _residual_stats(operator: RowOperator, params: Params, with_targets: bool) -> ResidualStats:
    backend, data, coordinates = operator.backend, operator.data, operator.stats.coordinates
    shift = coordinates.x_shift if coordinates.shifts_afterwards else None
    if shift is not None:
        coordinates = coordinates._replace(x_shift=None)
        params = Params(params.coef, params.centred_intercept - shift @ params.coef)

    def sums(block: Block) -> ResidualStats:
        residual = (block.residuals if with_targets else block.predict)(params)
        weighted = block.weighted(residual)
        square = backend.products.column_dots(weighted, residual)
        product = block.X.rmatvec(backend, weighted)
        return ResidualStats(square, product, backend.products.column_sums(weighted))

    totals = data.in_coordinates(coordinates).reduce(sums, copies=copies_for(data, params))
    square, product, mean = [total / data.n_samples for total in totals]
    return ResidualStats(square, product if shift is None else product - shift.mT * mean, mean)


def centred_rows(rows: Dataset, intercept: bool) -> CentredRows:
    block = rows.upcast().block()
    x = block.x
    y = block.x[..., :0] if block.targets is None else block.y
    weights = block.weighted(rows.backend.xp.ones_like(x[..., :1])) / rows.n_samples
    mean_x, mean_y = [weights.mT @ side * float(intercept) for side in (x, y)]
    return CentredRows(x - mean_x, y - mean_y, weights, mean_x, mean_y)


def shifting_afterwards(data: Source, stats: Statistics, digits: float | None = None) -> Statistics:
    """Marked so, if the features' distance from zero costs only `digits`, or a sixth of them all."""
    backend = data.backend
    if backend.traced or data.dims.is_small or not stats.intercept:
        return stats
    limit = data.meta.precision.working_eps ** (-1 / 6) if digits is None else 10.0**digits
    is_near = not backend.any(
        _is_far(backend, given(stats.coordinates.x_shift), stats.var_x, limit)
    )
    return stats._replace(coordinates=stats.coordinates._replace(shifts_afterwards=is_near))


@kernel
def _is_far(backend: Backend, shift: Array, variance: Array, limit: float) -> Array:
    return (shift.mT / limit) ** 2 > variance
