"""Rows reduced to a size that does not depend on their number, and that merges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._rows.moments import Covariances, measure, rounding, survey
from xpfit._rows.residuals import Plane, misfit, skip_centring
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle, balanced_rows, reduce_rows, triangulate
from xpfit._types import Array, DType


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


def summarise(table: Table, design: Design) -> Summary:
    """By Cholesky where that is accurate for these rows, and by QR where it is not."""
    backend = table.backend
    table, moments = survey(table._replace(intercept=True), design, square=table.rows > table.width)
    triangle, means = None, [moments.mean_x, moments.mean_y]
    if moments.xx is not None:
        triangle = _from_moments(table, moments)
        if triangle is None and table.dtype != backend.wide:
            table = table.widened()
            moments = measure(table, True)._replace(varies=moments.varies)
            triangle, means = _from_moments(table, moments), [moments.mean_x, moments.mean_y]
    if moments.xx is None:  # the rows are no larger than their triangle would be
        triangle, *means = _as_they_are(table)
    elif triangle is None:
        triangle, *means = triangulate(table)
    assert triangle is not None
    return _in_users_units(table, Pair(*means), triangle)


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
    backend, xp, eps = table.backend, table.backend.xp, table.backend.eps(table.dtype)
    r, c, coef, gain = _factorise(backend, moments.xx, moments.xy, moments.mean_x.mT**2)
    square = moments.var_y - backend.total(c * c)
    terms = moments.var_y + backend.total(coef * coef * moments.var_x)
    return (
        Triangle(r, c, xp.sqrt(backend.at_least(square, 0.0))),
        Plane(coef, moments.mean_y - moments.mean_x @ coef),
        eps * gain <= table.tolerance,
        eps * terms > 250 * table.tolerance * square,
    )


def _factorise(backend: Backend, xx: Array, xy: Array, excess: Array) -> tuple[Array, ...]:
    """r and c of the triangle, the solution, and how much the factor magnifies rounding."""
    empty = backend.diagonal(xx) == 0  # a column that is exactly constant needs no QR
    xx = backend.add_diagonal(xx, backend.cast(empty, xx.dtype))
    lower = backend.cholesky(xx)
    inverse = backend.invert_lower(lower)
    c = inverse @ xy
    gain = backend.total(inverse * inverse) @ (backend.diagonal(xx) + excess) + (2 - xx.shape[-1])
    return backend.xp.where(empty, 0.0, lower.mT), c, inverse.mT @ c, gain


def _reduce(backend: Backend, x: Array, y: Array) -> Triangle:
    """`reduce_rows`, by Cholesky if that is as good."""
    scale = backend.power_of_two(backend.xp.max(backend.xp.abs(x), axis=-2, keepdims=True))
    scaled = x / scale
    r, c, coef, gain = _factorise(backend, scaled.mT @ scaled, scaled.mT @ y, 0.0)
    quick = Triangle(r * scale, c, backend.length(y - scaled @ coef))
    return backend.branch(
        ~(gain < backend.eps(x.dtype) ** (-1 / 6)), lambda: reduce_rows(backend, x, y), quick
    )


@kernel
def _in_users_units(table: Table, mean: Pair, triangle: Triangle) -> Summary:
    backend = table.backend
    centre = table.widened().centre
    assert centre is not None
    weight = backend.full((1, 1), 1, backend.wide) * table.present
    if table.weights is not None:
        weight = weight * table.mean_weight
    if table.unit is not None:
        x, y = [backend.widen(unit) for unit in table.unit]
        centre, mean = [Pair(pair.x * x, pair.y * y) for pair in (centre, mean)]
        triangle = Triangle(triangle.r * x, triangle.c * y, triangle.rest * y)
    return Summary(weight, centre, mean, triangle, stored_eps(table))


def stored_eps(table: Table) -> Array:
    return (table.backend.full((table.width, 1), 1, table.backend.wide) * rounding(table)).mT


@kernel
def merge(backend: Backend, parts: tuple[Summary, ...]) -> Summary:
    """The summary of all the rows of the parts."""
    xp = backend.xp
    weights, centres, means = map_arrays(
        lambda *arrays: xp.concat(arrays), *[part[:3] for part in parts]
    )
    weight = backend.total(weights)
    shares = weights / weight
    roots, sides = xp.sqrt(shares), []
    for side, (centre, mean) in enumerate(zip(centres, means, strict=True)):
        middle = xp.where(
            xp.all(centre == centre[:1, :], axis=0), centre[:1, :], shares.mT @ (centre + mean)
        )
        offsets = (centre - middle) + mean
        rest = shares.mT @ offsets
        within = [roots[at, 0] * part.triangle[side] for at, part in enumerate(parts)]
        sides.append((middle, rest, xp.concat([*within, roots * (offsets - rest)])))
    coarsest = xp.max(xp.concat([part.stored_eps for part in parts]), axis=0, keepdims=True)
    (centre_x, mean_x, x), (centre_y, mean_y, y) = sides
    r, c, rest = _reduce(backend, x, y) if x.shape[0] > x.shape[1] else Triangle(x, y, 0 * mean_y)
    rest = backend.length(
        xp.concat([rest, roots * xp.concat([part.triangle.rest for part in parts])])
    )
    return Summary(
        weight, Pair(centre_x, centre_y), Pair(mean_x, mean_y), Triangle(r, c, rest), coarsest
    )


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
        backend.wide,
        intercept,
        2 * half,
        offset=summary.centre,
        stored_eps=summary.stored_eps,
    )
