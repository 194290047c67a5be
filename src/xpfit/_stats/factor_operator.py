"""The products of `RowOperator`, where the rows are gone and only their QR factor is left.

Since Z = Q·r for orthonormal Q, the factor's r and c can take the place of Z and z in every cost and
gradient. They were rounded when they were made, so no precise product can recover more digits.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._data.coordinates import Params
from xpfit._linalg.qr import QRFactor
from xpfit._stats.residuals import CentredRows, ResidualStats
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, Operand, given


class FactorOperator(NamedTuple):
    backend: Backend
    stats: Statistics

    @property
    def is_centred(self) -> bool:
        """The rows of r are not tied to one another, as centred rows are."""
        return False

    @property
    def _factor(self) -> QRFactor:
        return given(self.stats.factor)

    @property
    def effective_rows(self) -> Operand:
        return self._factor.r.shape[-2]

    @property
    def precise_eps(self) -> float:
        return self.backend.accum_eps

    def precise_residual_stats(self, params: Params) -> ResidualStats:
        return self.residual_stats(params)

    def residual_stats(self, params: Params, with_targets: bool = True) -> ResidualStats:
        backend, stats = self.backend, self.stats
        r, c, rest = self._factor
        misses = self.matvec(params.coef)
        mean = stats.mean_x @ params.coef + params.centred_intercept
        unexplained = 0 * rest
        if with_targets:
            misses, mean, unexplained = misses - c, mean - stats.mean_y, rest * rest
        square = backend.sum(misses * misses) + unexplained + mean * mean
        product = backend.products.crossprod(r, misses) + stats.mean_x.mT * mean
        return ResidualStats(square, product, mean)

    def gram(self, columns: Array | None = None) -> Array:
        root = self.root(columns)
        return self.backend.products.crossprod(root, root)

    def root(self, columns: Array | None = None) -> Array:
        if columns is None:
            return self._factor.r
        return self.backend.gather(self._factor.r, columns, -1)

    def centred_statistics(self) -> Statistics:
        """Without an intercept, the last row of the factor holds the means."""
        if self.stats.intercept:
            return self.stats
        backend, (r, c, rest) = self.backend, self._factor
        coordinates = self.stats.coordinates._replace(
            x_shift=r[..., -1:, :], y_shift=c[..., -1:, :]
        )
        r, c = r[..., :-1, :], c[..., :-1, :]
        var_x, var_y, xy = backend.sum(r * r).mT, backend.sum(c * c) + rest * rest, r.mT @ c
        mean_x, mean_y = self.stats.mean_x, self.stats.mean_y
        return Statistics(coordinates, mean_x, mean_y, var_x, var_y, xy, self.stats.noise)

    @property
    def root_weights(self) -> Array:
        return self.backend.full((self._factor.r.shape[-2], 1), 1)

    def centred_rows(self) -> CentredRows:
        r, c, _ = self._factor
        return CentredRows(r, c, self.root_weights, self.stats.mean_x, self.stats.mean_y)

    def targets(self) -> Array:
        return self._factor.c

    def matvec(self, coef: Array) -> Array:
        return self.backend.products.matmul(self._factor.r, coef)

    def residuals(self, coef: Array, precisely: bool = False) -> Array:
        return self._factor.misses(self.backend, coef)

    def rmatvec(self, values: Array, precisely: bool = False) -> Array:
        return self.backend.products.crossprod(self._factor.r, values)

    def outer_gram(self, scale: Array) -> Array:
        scaled = self._factor.r * scale.mT
        return scaled @ scaled.mT
