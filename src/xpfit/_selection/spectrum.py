"""Ridge for any number of penalties from one singular value decomposition."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._rows.residuals import Plane
from xpfit._rows.table import Table
from xpfit._rows.triangle import balanced_rows
from xpfit._solvers.problem import Problem, Solution
from xpfit._types import Array


class Spectrum(NamedTuple):
    """Of the centred and weighted rows, with columns scaled so that the penalty is ½·l2·‖φ‖²."""

    x: Array
    y: Array
    #: The square roots of weights that sum to one, and the scale that takes φ to coef.
    share: Array
    scale: Array
    u: Array
    #: Zero for the directions that are only rounding.
    values: Array
    v: Array


def decompose(problem: Problem) -> Spectrum:
    """`problem` has the l2 that the grid's values multiply. Its rows are read all at once."""
    backend = problem.backend
    x, y, share, scale = _rows(problem)
    u, values, v, blurred = _by_gram(backend, x, problem.table.intercept)
    if backend.any(blurred):
        u, values, v = _by_svd(backend, x)
    return Spectrum(x, y, share, scale, u, _without_noise(problem, scale, values, v), v)


@kernel
def _rows(problem: Problem) -> tuple[Array, ...]:
    xp, (x, y, share, *_) = problem.backend.xp, balanced_rows(problem.table)
    scale = 1 / xp.sqrt(problem.penalty.l2)
    if problem.moments.varies is not None:
        scale = xp.where(problem.moments.varies, scale, 0.0)
    return x * scale.mT, y, share, scale


@kernel
def _by_gram(backend: Backend, x: Array, intercept: bool) -> tuple[Array, ...]:
    """From the smaller of xᵀx and x·xᵀ, and whether squaring has cost too many digits."""
    xp, tall = backend.xp, x.shape[-2] > x.shape[-1]
    long = x if tall else x.mT
    squares, short = backend.eigh(long.mT @ long)
    empty = int(intercept and not tall and x.shape[-2] > 1)  # centring took one direction
    values = xp.where(
        backend.arange(squares.shape[-2])[:, None] < empty, 0.0, xp.sqrt(xp.abs(squares))
    )
    other = long @ (short * backend.divide(1.0, values).mT)
    sharp = squares[empty, :] > squares[-1, :] * backend.eps(x.dtype) ** 0.25
    return (other, values, short, ~sharp) if tall else (short, values, other, ~sharp)


@kernel
def _by_svd(backend: Backend, x: Array) -> tuple[Array, ...]:
    """With the columns in order of size, small singular values keep their digits."""
    xp = backend.xp
    order = xp.argsort(-backend.length(x)[0, :])
    u, values, v = backend.svd(xp.take(x, order, axis=-1))
    return u, values, xp.take(v, xp.argsort(order), axis=-2)


@kernel
def _without_noise(problem: Problem, scale: Array, values: Array, v: Array) -> Array:
    backend, moments, table = problem.backend, problem.moments, problem.table
    arithmetic = backend.eps(table.precision) * (4 * math.sqrt(table.width) + 8)
    noise = (v * v).mT @ ((moments.noise + arithmetic**2 * moments.var_x) * scale * scale)
    return backend.xp.where(values * values > noise, values, 0.0)


@kernel
def ridge_solutions(problem: Problem, spectrum: Spectrum, strengths: Array) -> Solution:
    """Stacked like `strengths`, which is (points, 1, 1)."""
    backend, xp, (x, y, _, scale, u, values, v) = problem.backend, problem.backend.xp, spectrum
    inverse = xp.where(values > 0, backend.divide(1.0, values * values + strengths), 0.0)
    along = inverse * values * (u.mT @ y)
    phi = backend.matmul(v, along)
    # One step of refinement mends the directions that columns of unequal units have blurred.
    gradient = backend.cross(x, backend.matmul(x, phi) - y) + strengths * phi
    coef = scale * (phi - backend.matmul(v, inverse * backend.matmul(v.mT, gradient)))
    rank = xp.where(
        strengths > 0, float(problem.table.width), backend.total(backend.cast(values > 0, x.dtype))
    )
    return Solution(Plane(*problem.through_means(coef)), rank=rank)


def singular_values(table: Table, weight: float) -> Array:
    """Of the centred rows, each times the root of its weight, if the weights sum to `weight`."""
    backend, xp = table.backend, table.backend.xp
    with backend.exact():
        x = balanced_rows(backend.detach(table))[0]
        size = backend.power_of_two(xp.max(xp.abs(x), keepdims=True))
        x = x / size
        # For a wide table the Gram matrix is far cheaper, and only the small values suffer.
        values = (
            backend.svd(x)[1]
            if x.shape[0] > x.shape[1]
            else xp.flip(xp.sqrt(xp.abs(backend.eigh(x @ x.mT)[0])))
        )
        return backend.cast(values * size * math.sqrt(weight), table.precision)[:, 0]
