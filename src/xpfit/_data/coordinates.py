"""The coordinates that a problem is solved in, and a linear model in them."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array, Operand


class Params(NamedTuple):
    """`coef` is (..., d, k). `centred_intercept`, (..., 1, k), is the model's value at the origin."""

    coef: Array
    centred_intercept: Array

    def plus(self, change: Params) -> Params:
        return Params(self.coef + change.coef, self.centred_intercept + change.centred_intercept)


class Coordinates(NamedTuple):
    """A column is read as value / scale − shift. All four are rows in the accumulation dtype.

    The scales are powers of two, and are there only if squares would leave the type's range. The
    shifts are near the means, so that sums do not cancel, and are there if the model has an intercept.
    """

    x_scale: Array | None = None
    y_scale: Array | None = None
    x_shift: Array | None = None
    y_shift: Array | None = None
    #: Whether X is so near zero that a pass may shift its sums, and spare a copy of each block.
    shifts_afterwards: bool = False

    @property
    def x_unit(self) -> Operand:
        """The scale of each feature, as a column, like coef."""
        return 1.0 if self.x_scale is None else self.x_scale.mT

    @property
    def y_unit(self) -> Operand:
        return 1.0 if self.y_scale is None else self.y_scale

    @property
    def x_origin(self) -> Operand:
        return 0.0 if self.x_shift is None else self.x_shift

    @property
    def y_origin(self) -> Operand:
        return 0.0 if self.y_shift is None else self.y_shift

    def coef_units(self, backend: Backend) -> Operand:
        """What takes each coefficient to the user's units, up to one factor for all, as a column."""
        scale = self.x_scale
        return 1.0 if scale is None else (backend.xp.min(scale, axis=-1, keepdims=True) / scale).mT

    def intercept(self, params: Params) -> Array:
        """The model's value where every feature is zero, in scaled units."""
        if self.x_shift is None:
            return params.centred_intercept
        return self.y_origin - self.x_shift @ params.coef + params.centred_intercept

    def take_columns(self, backend: Backend, index: Array) -> Coordinates:
        scale, shift = [
            None if row is None else backend.gather(row, index, -1)
            for row in (self.x_scale, self.x_shift)
        ]
        return self._replace(x_scale=scale, x_shift=shift)


def common_origin(backend: Backend, origins: Array) -> Array:
    """Among these, stacked along a first axis, or between them. NaN counts for nothing.

    It is the point nearest to zero, so that it is no further from any of them than zero is. Then an
    outlier among one's rows costs the others no digits.
    """
    xp = backend.xp
    least = xp.min(xp.where(xp.isnan(origins), math.inf, origins), axis=0)
    most = xp.max(xp.where(xp.isnan(origins), -math.inf, origins), axis=0)
    return xp.where(least > most, 0.0, xp.minimum(backend.at_least(least, 0.0), most))
