"""Errors are estimated among columns of unit variance, but promised for coef in the user's units.

Rounding leaves about the same error in every standardised coefficient, in proportion to the largest
of them. In the user's units that error is greatest for the narrowest column.
"""

from __future__ import annotations

from xpfit._rows.moments import Covariances
from xpfit._rows.table import Table
from xpfit._types import Array

#: Over more rows than this, the rounding of products with noise starts to average out.
_AVERAGING_ROWS = 256


def user_lengths(table: Table) -> Array:
    """What takes each coefficient to the user's units, up to one factor for all, as a column."""
    if table.unit is None:
        return 1.0
    unit = table.backend.upcast(table.unit.x)
    return (table.backend.xp.min(unit, axis=-1, keepdims=True) / unit).mT


def error_scale(table: Table, variance: Array, curvature: Array, coef: Array, free: Array) -> Array:
    """What to compare the squared error of the standardised coefficients with, for each target.

    A share of this is at most that share of them, and of coef in the user's units. Only the
    coefficients that are `free` can err; None stands for all.
    """
    backend, xp, squares = table.backend, table.backend.xp, coef * coef
    # The squared error of each coefficient, for a unit error among the standardised ones.
    exposure = 1 / curvature if variance is curvature else variance / curvature / curvature
    exposure = exposure if free is None else xp.where(free, exposure, 0.0)
    if table.unit is not None:
        lengths = user_lengths(table) ** 2
        exposure, squares = exposure * lengths, squares * lengths
    worst, size = backend.max(exposure), backend.sum(squares)
    if variance is curvature and free is None:  # then the first is never the larger
        return size / worst
    standardised = curvature.mT @ (coef * coef)
    return xp.where(size < standardised * worst, size / worst, standardised)


def exposed_to_rounding(table: Table, moments: Covariances, standardised: Array) -> Array:
    """The squared size of the terms that round in the normal equation, given that of the fit."""
    if table.rows <= _AVERAGING_ROWS:
        return standardised + moments.var_y
    return standardised + (moments.var_y + moments.mean_y * moments.mean_y) * min(
        1, _AVERAGING_ROWS / table.rows
    )
