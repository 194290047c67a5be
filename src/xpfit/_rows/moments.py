"""The first pass: means, variances and covariances."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._features.design import Design
from xpfit._inputs.columns import Columns
from xpfit._rows.faults import raise_on_bad_value
from xpfit._rows.table import Block, Pair, Table
from xpfit._rows.triangle import Triangle
from xpfit._types import Array

#: The mean of this many rows is usually within a sixteenth of a deviation of that of all rows.
_PILOT_ROWS = 256
#: A value this many roundings from its column's mean is no rounding, however rare it is.
CLEAR_OF_ROUNDING = 8
#: A product adds up 512 terms in a row. If all round alike, they lose about this many eps.
_DWARFED_ROUNDINGS = 64


class Covariances(NamedTuple):
    """Weighted averages over a table's rows as they are read, in the widest float.

    Without an intercept the means are zero, and the rest is taken about zero.
    """

    #: What the table's centre leaves of the means: (..., 1, d) and (..., 1, k).
    mean_x: Array
    mean_y: Array
    #: Variances: (..., d, 1) and (..., 1, k).
    var_x: Array
    var_y: Array
    #: Covariances: (..., d, d), if it was asked for, and (..., d, k).
    xx: Array
    xy: Array
    #: The variance that rounding alone could give each feature, (..., d, 1).
    noise: Array
    #: Which features vary by more than that, or None if all do.
    varies: Array = None
    #: How far each feature strays from its mean, (..., d, 1), if any varies faintly enough to ask.
    peak: Array = None
    #: If they come from a summary, its triangle.
    triangle: Triangle | None = None
    #: The relative rounding of their sums, if that is not simply that of the table's type.
    eps: Array = None


def survey(table: Table, design: Design, square: bool) -> tuple[Table, Covariances]:
    """Centre the table and take its moments, in units where no square overflows or vanishes."""
    backend = table.backend
    if backend.traced:
        centred, moments = _survey_under_trace(table, square)
    else:
        centred, moments, unusual = centre_and_measure(table, square, True)
        if not backend.any(unusual):
            return centred, moments
        if backend.any(_is_out_of_range(centred, moments)):
            sizes = _sizes(backend.detach(table))
            if any(backend.any(backend.xp.isinf(size)) for size in sizes):
                raise_on_bad_value(table, design)
            if needs_units(table, sizes):
                table = in_units(table, sizes)
                centred, moments, _ = centre_and_measure(table, square, True)
        if not table.is_small and backend.any(_is_off_centre(centred, moments)):
            centred, moments, _ = centre_and_measure(table, square)
    if not table.is_stand_in:
        moments = _with_rare_steps(centred, moments)
    return centred, moments._replace(varies=moments.var_x > moments.noise)


def _survey_under_trace(table: Table, square: bool) -> tuple[Table, Covariances]:
    """Always in units, since the division costs nothing once it is compiled."""
    backend, fixed = table.backend, table.backend.detach(table)

    def attempt(guess: bool) -> tuple[Pair | None, Pair | None, Covariances]:
        sizes = _sizes(fixed.sample(_PILOT_ROWS) if guess else fixed)
        centred, moments, _ = centre_and_measure(in_units(table, sizes), square, guess)
        return centred.unit, centred.centre, moments

    guess = backend.can_stop and not table.is_small  # or else a second attempt could not be skipped
    unit, centre, moments = attempt(guess)
    if guess:
        first = backend.detach((table._replace(unit=unit, centre=centre), moments))
        missed = _is_out_of_range(*first) | _is_off_centre(*first)
        # Members that share X share its centre, so they all try again.
        missed = backend.xp.reshape(backend.xp.any(missed), (1, 1))
        unit, centre, moments = backend.flow.cond(
            missed, lambda: attempt(False), (unit, centre, moments)
        )
    return table._replace(unit=unit, centre=centre), moments


def needs_units(table: Table, sizes: Pair) -> bool:
    """Whether columns of these magnitudes have squares near the ends of the type's range."""
    low, high = [math.sqrt(limit) for limit in _safe_range(table)]
    return any(
        table.backend.any((size > high / 2) | ((size > 0) & (size < low * 2))) for size in sizes
    )


@kernel
def _is_off_centre(table: Table, moments: Covariances) -> Array:
    """Whether the pilot rows missed a mean by so much that the sums about their guess cancel."""
    backend, centre = table.backend, table.widened().centre
    if centre is None:
        return backend.full((1, 1), False, backend.xp.bool)
    # No centre comes nearer to the mean than its own rounding, nor a whole one nearer than a half.
    rounding = CLEAR_OF_ROUNDING * backend.eps(table.dtype)
    near_x = moments.mean_x**2 <= moments.var_x.mT + (rounding * centre.x) ** 2
    near_y = moments.mean_y**2 <= 4 * moments.var_y + (rounding * centre.y) ** 2
    return ~(backend.all_per_problem(near_x) & backend.all_per_problem(near_y))


def _with_rare_steps(table: Table, moments: Covariances) -> Covariances:
    """A variance below that of rounding may come from a few large steps, which only rows show."""
    backend, xp = table.backend, table.backend.xp
    variance, noise = backend.detach((moments.var_x, moments.noise))
    faint = (variance > 0) & (variance < CLEAR_OF_ROUNDING**2 * noise)
    peak = backend.flow.cond(
        backend.any_per_problem(faint),
        lambda: _peaks(*backend.detach((table, moments))),
        0 * variance,
    )
    return moments._replace(noise=noise * real_share(xp, variance, noise, peak), peak=peak)


def real_share(xp: Any, variance: Array, noise: Array, peak: Array) -> Array:
    """The share of `noise` that matters: where few rows hold a column's variance, only theirs."""
    limit = CLEAR_OF_ROUNDING**2 * noise
    rare = (variance > 0) & (variance < limit) & (peak * peak > limit)
    return xp.where(rare, variance / xp.where(rare, peak * peak, 1.0), 1.0)


@kernel
def _peaks(table: Table, moments: Covariances) -> Array:
    backend, mean = table.backend, table.backend.cast(moments.mean_x, table.dtype)
    largest = table._replace(y=None).reduce(
        lambda block: largest_present(backend, block.x - mean, block.weights), backend.xp.maximum
    )
    return backend.upcast(largest).mT


def largest_present(backend: Backend, values: Array, weights: Array) -> Array:
    """The largest magnitude in each column, among the rows that count. NaN counts as infinite."""
    xp = backend.xp
    values = xp.abs(values) if weights is None else xp.where(weights != 0, xp.abs(values), 0.0)
    largest = xp.max(values, axis=-2, keepdims=True)
    return xp.where(xp.isnan(largest), xp.inf, largest)


class Scaling(NamedTuple):
    """Coordinates (x − mean) / deviation. Both are rows, in the user's units."""

    mean: Array
    deviation: Array


def column_moments(table: Table, design: Design) -> tuple[Array, Array, Array]:
    """The mean, variance and `deviation` of each feature, as rows, in the user's units."""
    table, moments = survey(table, design, square=False)
    unit = 1.0 if table.unit is None else table.backend.upcast(table.unit.x)
    mean = moments.mean_x if table.centre is None else table.origin + moments.mean_x
    return mean * unit, moments.var_x.mT * unit * unit, deviation(table, moments).mT * unit


def deviation(table: Table, moments: Covariances) -> Array:
    """The population deviation of each feature, or one of the user's units if it is constant."""
    backend, xp, varies = table.backend, table.backend.xp, moments.var_x > moments.noise
    one = 1.0 if table.unit is None else 1 / backend.upcast(table.unit.x).mT
    return xp.where(varies, xp.sqrt(xp.where(varies, moments.var_x, 1.0)), one)


def in_units(table: Table, sizes: Pair) -> Table:
    return table._replace(unit=Pair(*[table.backend.power_of_two(size) for size in sizes]))


class _Sums(NamedTuple):
    xx: Array
    xy: Array
    yy: Array
    #: With an intercept.
    x: Array
    y: Array
    #: In float32, the largest square of y in each block.
    peaks: Array


@kernel
def measure(table: Table, square: bool) -> Covariances:
    """The moments of a table that is centred near its means, so that nothing cancels."""
    backend = table.backend
    xx, xy, yy, mean_x, mean_y, peaks = _averages(table, square)
    eps = None
    if peaks is not None:
        # Rounding averages out, except where one row dwarfs the many that are added after it.
        dominance = backend.xp.max(backend.safe_divide(peaks, yy), axis=-1, keepdims=True)
        eps = backend.eps(table.dtype) * (1 + _DWARFED_ROUNDINGS * backend.detach(dominance))
    if table.intercept:
        xx = xx - (mean_x.mT if square else mean_x) * mean_x
        xy, yy = xy - mean_x.mT * mean_y, yy - mean_y * mean_y
    else:
        mean_x, mean_y = [backend.xp.zeros_like(part[..., :1, :]) for part in (xx, yy)]
    var_x = backend.diagonal(xx) if square else xx.mT
    size = var_x
    if table.centre is not None:
        centre = (backend.upcast(table.centre.x) + mean_x).mT
        size = size + centre * centre
    noise = size * rounding(table) ** 2
    return Covariances(mean_x, mean_y, var_x, yy, xx if square else None, xy, noise, eps=eps)


def _averages(table: Table, square: bool) -> _Sums:
    """The pass itself. Without `square`, xx is only the diagonal, as a row."""
    backend, in_strips = table.backend, square and not table.is_small
    coarse = table.dtype == backend.xp.float32

    def sums(block: Block) -> _Sums:
        x, y, weights = block
        weighted_y = block.weighted(y)
        if in_strips:
            xx = backend.products.upper_gram(x, weights)
        else:
            xx = (backend.products.crossprod if square else backend.products.column_dots)(
                block.weighted(x), x
            )
        return _Sums(
            xx,
            backend.products.crossprod(x, weighted_y),
            backend.products.column_dots(weighted_y, y),
            backend.products.column_sums(x, weights) if table.intercept else None,
            backend.products.column_sums(y, weights) if table.intercept else None,
            backend.upcast(backend.max(weighted_y * y)) if coarse else None,
        )

    totals = table.reduce(sums, square=square)
    xx, *others = [None if total is None else total / table.present for total in totals]
    return _Sums(backend.products.mirror(xx) if in_strips else xx, *others)


def rounding(table: Table) -> Any:
    """The relative error that a stored input may carry."""
    backend, stored = table.backend, table.X.dtype
    eps = backend.eps(table.precision)
    if table.stored_eps is not None:
        return table.stored_eps.mT
    if isinstance(table.X, Columns) and not table.terms and table.columns is None:
        return backend.at_least(table.X.stored_eps, eps)  # a frame may mix types
    # Terms follow their rounded inputs exactly, so that rounding hides nothing among them.
    if stored == table.precision or table.terms or not backend.is_float(stored):
        return eps
    # Half types are rounded once, for storage. Wider ones may be the result of some arithmetic.
    return max(eps, backend.eps(stored) / (2 if backend.eps(stored) > 1e-4 else 1))


def target_rounding(table: Table) -> float:
    """The relative error that a target may carry once it is read."""
    return table.backend.eps(table.dtype if table.has_integer_targets else table.precision)


def recentre(table: Table, moments: Covariances, centre: Pair) -> tuple[Table, Covariances]:
    """The same table and moments about another centre."""
    backend = table.backend
    assert table.centre is not None
    x, y = [
        mean + (backend.upcast(old) - backend.upcast(new))
        for mean, old, new in zip(
            (moments.mean_x, moments.mean_y), table.centre, centre, strict=True
        )
    ]
    return table._replace(centre=centre), moments._replace(mean_x=x, mean_y=y)


@kernel
def centre_and_measure(
    table: Table, square: bool, guess: bool = False
) -> tuple[Table, Covariances, Array]:
    """The centred table, its moments, and whether they need a closer look. It may `guess` the means."""
    backend = table.backend
    # The weights could all lie outside the pilot rows.
    guess = guess and table.weights is None and not table.is_small
    if table.intercept:
        pilot = table.sample(min(_PILOT_ROWS, table.block_size())) if guess else table
        table = table._replace(centre=_means(backend.detach(pilot)))
    moments = measure(table, square)
    low, high = _safe_range(table)
    var_x, var_y = moments.var_x, moments.var_y
    floor_x, floor_y = CLEAR_OF_ROUNDING**2 * moments.noise + low, low
    if guess:
        floor_x, floor_y = floor_x + moments.mean_x.mT**2, floor_y + moments.mean_y**2
    usual = backend.all_per_problem((var_x > floor_x) & (var_x < high))
    return table, moments, ~(usual & backend.all_per_problem((var_y > floor_y) & (var_y < high)))


def _means(table: Table) -> Pair:
    backend = table.backend

    def sums(block: Block) -> tuple[Array, Array]:
        x, y, weights = block
        return backend.products.column_sums(x, weights), backend.products.column_sums(y, weights)

    x, y = table.reduce(sums)
    x, y = x / table.present, y / table.present
    # That of integer targets is whole, so that subtracting it is exact.
    if table.has_integer_targets:
        unit = 1.0 if table.unit is None else backend.upcast(table.unit.y)
        y = backend.xp.round(y * unit) / unit
    return Pair(backend.cast(x, table.dtype), backend.cast(y, table.dtype))


def _safe_range(table: Table) -> tuple[float, float]:
    """Variances whose products and ratios all stay far from the ends of the type's range."""
    high = 1e18 if table.backend.eps(table.dtype) > 1e-10 else 1e120
    return 1 / high, high


@kernel
def _is_out_of_range(table: Table, moments: Covariances) -> Array:
    """False where every variance is safe, or small only because its column is constant."""
    backend, (low, high) = table.backend, _safe_range(table)
    size_y = moments.var_y + (0 if table.centre is None else backend.upcast(table.centre.y) ** 2)
    sizes = (moments.noise / rounding(table) ** 2, size_y)
    x, y = [backend.all_per_problem((size > low) & (size < high)) for size in sizes]
    return ~(x & y)


@kernel
def _sizes(table: Table) -> Pair:
    """The largest magnitude in each column."""
    backend = table.backend
    return table.reduce(
        lambda block: Pair(*[largest_present(backend, side, block.weights) for side in block[:2]]),
        backend.xp.maximum,
    )
