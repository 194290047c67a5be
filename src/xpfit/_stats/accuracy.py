"""How rounding in the statistics reaches the coefficients, and what to compare it with.

Errors are estimated among columns of unit variance, but promised for coef in the user's units.
Rounding leaves about the same error in every standardised coefficient, in proportion to the largest
of them. In the user's units that error is greatest for the narrowest column.

All sizes and errors here are squared, and are rows with one entry for each target.
"""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._linalg.factorization import LARGE, Rounding
from xpfit._linalg.tolerances import Precision
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, Operand

#: Over more rows than this, the rounding of products with noise starts to average out.
_AVERAGING_ROWS = 256
#: The residual variance enters only standard errors, so it may err by this many tolerances: 5e-12
#: in float64. Asking for one would cost a pass for any fit whose R² is above 0.998.
_RESIDUAL_LENIENCY = 25
#: In eps², the rounding of each residual, and of its products with the features. The first is two
#: subtractions. The second is a partial sum, whose 512 terms are a random walk of about 8 eps.
_RESIDUAL_ROUNDING, _PRODUCT_ROUNDING = 2**2, 8**2


def sums_eps(precision: Precision, stats: Statistics) -> Operand:
    return precision.working_eps if stats.eps is None else stats.eps


def gram_rounding(
    precision: Precision, stats: Statistics, diagonal: Array, is_computed: bool
) -> Rounding:
    """Of the Gram matrix plus a penalty, with this diagonal."""
    squares = diagonal.mT + stats.mean_x * stats.mean_x
    rounds_features = is_computed and not precision.is_widest
    return Rounding(sums_eps(precision, stats), squares, stats.noise, rounds_features)


def error_scale(
    backend: Backend,
    stats: Statistics,
    variance: Array,
    diagonal: Array,
    coef: Array,
    free: Array | None,
) -> Array:
    """The size s for which error ≤ tolerance²·s keeps the tolerance, in both kinds of units:

        s = min(Σⱼ Hⱼⱼ·coefⱼ², ‖coef‖² / maxⱼ exposureⱼ),    with coef in the user's units.

    `diagonal` is the Hessian's, and `variance` the part of it that has rounded. Only the
    coefficients that are `free` can err; None stands for all.
    """
    xp, squares, is_all_data = backend.xp, coef * coef, variance is diagonal
    # The error of each coefficient, for a unit error among the standardised ones.
    exposure = 1 / diagonal if is_all_data else variance / diagonal / diagonal
    exposure = exposure if free is None else xp.where(free, exposure, 0.0)
    if stats.coordinates.x_scale is not None:
        units = stats.coordinates.coef_units(backend) ** 2
        exposure, squares = exposure * units, squares * units
    worst, size = backend.max(exposure), backend.sum(squares)
    if is_all_data and free is None:  # then the first is never the larger
        return size / worst
    standardised = diagonal.mT @ (coef * coef)
    return xp.where(size < standardised * worst, size / worst, standardised)


def rounded_terms(backend: Backend, stats: Statistics, n_rows: Operand, explained: Array) -> Array:
    """The size of the terms that round in the normal equations, given that of Σ Hⱼⱼ·coefⱼ²."""
    if isinstance(n_rows, float) and n_rows <= _AVERAGING_ROWS:
        return explained + stats.var_y
    averaged = (stats.var_y + stats.mean_y * stats.mean_y) * (_AVERAGING_ROWS / n_rows)
    if not isinstance(n_rows, float):
        averaged = backend.xp.where(n_rows <= _AVERAGING_ROWS, stats.var_y, averaged)
    return explained + averaged


def refinement_floor(
    eps: float, size: Array, variance: Array, condition: Array, n_rows: Operand, n_features: int
) -> Array:
    """The error that refinement at this eps cannot get below. `variance` is that of the residuals."""
    # Their rounding goes by the trace of the inverse, which a large matrix's condition understates.
    spread = n_features**0.5 if n_features > LARGE else 1.0
    roundings = _RESIDUAL_ROUNDING * spread * size + _PRODUCT_ROUNDING * condition * variance
    # They mostly average out. Half an eps does not, because equal rows round alike.
    return eps**2 * (size / 2**2 + condition * roundings / n_rows)


def residual_variance(backend: Backend, stats: Statistics, coef: Array) -> Array:
    """At the minimum `coef`, without a pass. It is a difference, so it may be all rounding."""
    return backend.xp.abs(stats.var_y - backend.sum(coef * stats.xy))


def has_cancelled(precision: Precision, stats: Statistics, coef: Array, residual: Array) -> Array:
    """Whether so little is left of y that only a pass can tell the `residual_variance`."""
    terms = stats.var_y + precision.backend.sum(coef * coef * stats.var_x)
    return ~(
        sums_eps(precision, stats) * terms < _RESIDUAL_LENIENCY * precision.tolerance * residual
    )
