"""Rows reduced to a size that does not depend on their number, and that merges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._rows.accuracy import error_scale, exposed_to_rounding
from xpfit._rows.moments import (
    Covariances,
    in_units,
    measure,
    needs_units,
    real_share,
    rounding,
    survey,
)
from xpfit._rows.residuals import Plane, misfit, skip_centring
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle, balanced_rows, reduce_rows, triangulate
from xpfit._types import Array, DType

#: Up to this gain, QR would be at most four times as accurate as Cholesky.
_HARMLESS_GAIN = 16


class Summary(NamedTuple):
    """In the user's units and the widest float."""

    #: The sum of the weights as they were given, (1, 1).
    weight: Array
    #: The means, as a rounded part and the rest.
    centre: Pair
    mean: Pair
    #: Of the covariances.
    triangle: Triangle
    #: The relative rounding that each feature was stored with, as a row.
    stored_eps: Array
    #: A distance from its mean that each feature is known to reach, as a row.
    peak: Array = None
    #: The relative rounding of the coarsest sums that went into it, (1, 1).
    eps: Array = None


def summarise(table: Table, design: Design) -> Summary:
    """By Cholesky where that is accurate for these rows, and by QR where it is not."""
    backend = table.backend
    table, moments = survey(table._replace(intercept=True), design, square=table.rows > table.width)
    triangle, means = None, [moments.mean_x, moments.mean_y]
    if moments.xx is not None:
        triangle = _from_moments(table, moments)
        if triangle is None and table.dtype != backend.accum_dtype:
            table = table.widened()
            moments = measure(table, True)._replace(varies=moments.varies, peak=moments.peak)
            triangle, means = _from_moments(table, moments), [moments.mean_x, moments.mean_y]
    if triangle is None:
        table = table.widened()
        # Rows that are no larger than their triangle would be stay as they are.
        triangle, *means = (_as_they_are if moments.xx is None else triangulate)(table)
    assert triangle is not None
    return _in_users_units(table, Pair(*means), triangle, moments.peak)


@kernel
def _as_they_are(table: Table) -> tuple[Triangle, Array, Array]:
    x, y, _, mean_x, mean_y = balanced_rows(table)
    return Triangle(x, y, 0 * y[:1, :]), mean_x, mean_y


def _from_moments(table: Table, moments: Covariances) -> Triangle | None:
    backend = table.backend
    triangle, plane, trusted, blurred = _by_cholesky(table, moments)
    if not backend.all(trusted):
        return None
    if backend.any(blurred):  # so little is left of y that the subtraction lost it
        square = misfit(skip_centring(table, moments), plane).square
        triangle = triangle._replace(rest=backend.xp.sqrt(square))
    return triangle


@kernel
def _by_cholesky(table: Table, moments: Covariances) -> tuple[Triangle, Plane, Array, Array]:
    backend, xp = table.backend, table.backend.xp
    eps = backend.eps(table.dtype) if moments.eps is None else moments.eps
    r, c, coef, gain = _factorise(backend, moments.xx, moments.xy, moments.mean_x.mT**2)
    square = moments.var_y - backend.sum(c * c)
    size = backend.sum(coef * coef * moments.var_x)
    slack = eps * gain
    if table.rounds_terms:  # whose rounding is relative to their size, not to their spread
        slack = slack + xp.sqrt(
            gain * backend.sum(backend.safe_divide(moments.noise, moments.var_x))
        )

    def is_accurate() -> Array:
        scale = error_scale(table, moments.var_x, moments.var_x, coef, moments.var_x > 0)
        error = slack * slack * exposed_to_rounding(table, moments, size)
        return backend.all_per_problem(error <= table.tolerance**2 * scale)

    harmless = (gain <= _HARMLESS_GAIN) & (table.dtype == backend.accum_dtype)
    accurate = backend.flow.cond(~harmless, is_accurate, harmless)
    return (
        Triangle(r, c, xp.sqrt(backend.at_least(square, 0.0))),
        Plane(coef, moments.mean_y - moments.mean_x @ coef),
        accurate & (slack <= table.tolerance),
        eps * (moments.var_y + size) > 250 * table.tolerance * square,
    )


def _factorise(backend: Backend, xx: Array, xy: Array, excess: Array) -> tuple[Array, ...]:
    """r and c of the triangle, the solution, and how much the factor magnifies rounding."""
    empty = backend.diagonal(xx) == 0  # a column that is exactly constant needs no QR
    xx = backend.add_diagonal(xx, backend.cast(empty, xx.dtype))
    lower = backend.linalg.cholesky(xx)
    inverse = backend.linalg.invert_lower(lower)
    c = inverse @ xy
    gain = backend.sum(inverse * inverse) @ (backend.diagonal(xx) + excess) + (2 - xx.shape[-1])
    return backend.xp.where(empty, 0.0, lower.mT), c, inverse.mT @ c, gain


def _reduce(backend: Backend, x: Array, y: Array) -> Triangle:
    """`reduce_rows`, by Cholesky if that is as good."""
    scale = backend.power_of_two(backend.xp.max(backend.xp.abs(x), axis=-2, keepdims=True))
    scaled = x / scale
    r, c, coef, gain = _factorise(backend, scaled.mT @ scaled, scaled.mT @ y, 0.0)
    quick = Triangle(r * scale, c, backend.norm(y - scaled @ coef))
    return backend.flow.cond(
        ~(gain < backend.eps(x.dtype) ** (-1 / 6)), lambda: reduce_rows(backend, x, y), quick
    )


@kernel
def _in_users_units(table: Table, mean: Pair, triangle: Triangle, peak: Array) -> Summary:
    backend = table.backend
    centre = table.widened().centre
    assert centre is not None
    weight = backend.full((1, 1), 1, backend.accum_dtype) * table.present
    if table.weights is not None:
        weight = weight * table.mean_weight
    peak = 0 * mean.x if peak is None else peak.mT
    if table.unit is not None:
        x, y = [backend.upcast(unit) for unit in table.unit]
        centre, mean = [Pair(pair.x * x, pair.y * y) for pair in (centre, mean)]
        triangle = Triangle(triangle.r * x, triangle.c * y, triangle.rest * y)
        peak = peak * x
    eps = backend.full((1, 1), backend.eps(table.dtype), backend.accum_dtype)
    return Summary(weight, centre, mean, triangle, stored_eps(table), peak, eps)


def stored_eps(table: Table) -> Array:
    return (table.backend.full((table.width, 1), 1, table.backend.accum_dtype) * rounding(table)).mT


@kernel
def merge(backend: Backend, parts: tuple[Summary, ...]) -> Summary:
    """The summary of all the rows of the parts."""
    xp = backend.xp
    weights, centres, means = map_arrays(
        lambda *arrays: xp.concat(arrays), *[part[:3] for part in parts]
    )
    weight = backend.sum(weights)
    shares = weights / weight
    roots, sides = xp.sqrt(shares), []
    for side, (centre, mean) in enumerate(zip(centres, means, strict=True)):
        middle = xp.where(
            xp.all(centre == centre[:1, :], axis=0), centre[:1, :], shares.mT @ (centre + mean)
        )
        offsets = (centre - middle) + mean
        rest = shares.mT @ offsets
        within = [roots[at, 0] * part.triangle[side] for at, part in enumerate(parts)]
        apart = offsets - rest
        sides.append((middle, rest, apart, xp.concat([*within, roots * apart])))
    (centre_x, mean_x, apart, x), (centre_y, mean_y, _, y) = sides
    coarsest, peak, eps = map_arrays(
        lambda *rows: backend.max(xp.concat(rows)), *[part[4:] for part in parts]
    )
    peak = xp.maximum(peak, backend.max(xp.abs(apart)))
    r, c, rest = _reduce(backend, x, y) if x.shape[0] > x.shape[1] else Triangle(x, y, 0 * mean_y)
    rest = backend.norm(
        xp.concat([rest, roots * xp.concat([part.triangle.rest for part in parts])])
    )
    centre, mean = Pair(centre_x, centre_y), Pair(mean_x, mean_y)
    return Summary(weight, centre, mean, Triangle(r, c, rest), coarsest, peak, eps)


def merge_all(backend: Backend, parts: Sequence[Summary]) -> Summary:
    return parts[0] if len(parts) == 1 else merge(backend, tuple(parts))


@kernel
def stand_in(backend: Backend, summary: Summary, precision: DType, intercept: bool) -> Table:
    """A few made-up rows with the same means and covariances, and so with the same cost J."""
    xp, (r, c, rest) = backend.xp, summary.triangle
    x, y = xp.concat([r, 0 * r[..., :1, :]], axis=-2), xp.concat([c, rest], axis=-2)
    half, width = x.shape[-2:]
    X, y = [
        xp.concat([side, -side], axis=-2) * math.sqrt(half) + mean
        for side, mean in zip((x, y), summary.mean, strict=True)
    ]
    return Table(
        backend,
        X,
        y,
        (),
        width,
        precision,
        backend.accum_dtype,
        intercept,
        2 * half,
        offset=summary.centre,
        stored_eps=_eps_that_matters(backend, summary, precision),
    )


def _eps_that_matters(backend: Backend, summary: Summary, precision: DType) -> Array:
    """The relative rounding of each feature, less where a rare step makes its variance."""
    xp, eps = backend.xp, backend.at_least(summary.stored_eps, backend.eps(precision))
    size = xp.abs(summary.centre.x)
    spread, peak = [
        backend.safe_divide(row, size) for row in (backend.norm(summary.triangle.r), summary.peak)
    ]
    return eps * xp.sqrt(real_share(xp, spread * spread, eps * eps, peak))


def survey_from(summary: Summary, table: Table) -> tuple[Table, Covariances]:
    """`survey` without a pass, of a tall table whose summary is at hand."""
    backend, table = table.backend, table.widened()
    sizes = _sizes(backend, summary)
    if needs_units(table, sizes):
        table = in_units(table, sizes)
    table, moments = _moments_of(table, summary)
    return table, moments._replace(varies=None) if backend.all(moments.varies) else moments


@kernel
def _sizes(backend: Backend, summary: Summary) -> Pair:
    (r, c, rest), (x, y) = summary.triangle, summary.centre
    return Pair(*[backend.norm(backend.xp.concat(side)) for side in ([r, x], [c, rest, y])])


@kernel
def _moments_of(table: Table, summary: Summary) -> tuple[Table, Covariances]:
    backend, xp = table.backend, table.backend.xp
    (r, c, rest), centre, mean = summary.triangle, summary.centre, summary.mean
    if table.unit is not None:
        x, y = table.unit
        r, c, rest = r / x, c / y, rest / y
        centre, mean = [Pair(pair.x / x, pair.y / y) for pair in (centre, mean)]
    level = (centre.x + mean.x).mT
    if table.intercept:
        table = table._replace(centre=centre)
    else:  # the means are one more row
        r, c = xp.concat([r, level.mT]), xp.concat([c, centre.y + mean.y])
        level, mean = 0 * level, Pair(0 * mean.x, 0 * mean.y)
    xx, var_y = backend.products.crossprod(r, r), backend.sum(c * c) + rest * rest
    var_x = backend.diagonal(xx)
    noise = (var_x + level * level) * _eps_that_matters(backend, summary, table.precision).mT ** 2
    return table, Covariances(
        *mean,
        var_x,
        var_y,
        xx,
        backend.products.crossprod(r, c),
        noise,
        var_x > noise,
        None,
        Triangle(r, c, rest),
        summary.eps,
    )
