"""Linear functions of the parameters: their covariance, and Wald's test of them.

In whitened coordinates m functions are the rows of U, with covariance U·M·Uᵀ / n. With Uᵀ = Q·T, the
statistic for a miss δ is

    F = n·zᵀ·(Qᵀ·M·Q)⁻¹·z / m,    z = T⁻ᵀ·δ,

so the condition of the features enters only once, through T.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, backend_of
from xpfit._data.coordinates import Coordinates
from xpfit._inference.covariance import Covariance
from xpfit._inference.whitening import NULL_ROUNDINGS, Whitening
from xpfit._linalg.tolerances import surely_rounding
from xpfit._types import Array, Native

_WHY_NAN = (
    "\nnan means that the data does not identify what is tested, or that its covariance is not "
    "positive definite, as with more equations than clusters."
)


@dataclass(frozen=True, eq=False, repr=False)
class WaldTest[A: Native]:
    """The result of `Inference.test`. Its arrays have a last axis for several targets.

    Attributes
    ----------
    statistic, pvalue
        Wald's F, and its p-value. They are NaN if the data does not determine what is tested.
    df
        The degrees of freedom of F: the independent equations, and those of the errors. The latter are
        an array where each target has its own rows.
    estimate, stderr
        For each equation: its left side less its right, and the standard error of that.

    Examples
    --------
    >>> import xpfit
    >>> found = xpfit.infer([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0]).test("x0 = 1")
    >>> found.estimate.round(6), found.df
    (array([-0.2]), (1, 2))
    """

    statistic: A
    pvalue: A
    df: tuple[int, Any]
    estimate: A
    stderr: A

    def __repr__(self) -> str:
        f, p = [backend_of(one).to_host(one) for one in (self.statistic, self.pvalue)]
        f_text, p_text = [
            np.array2string(one, formatter={"all": "{:.4g}".format})
            for one in map(np.asarray, (f, p))
        ]
        text = f"WaldTest: F({self.df[0]}, {self.df[1]}) = {f_text}, p = {p_text}"
        return text + _WHY_NAN * bool(np.isnan(f).any())


class Functions(NamedTuple):
    """Each is its `scale` times a whitened row, in the scaled units of y."""

    u: Array
    scale: Array
    #: Whether all solutions agree on it.
    known: Array

    def sizes(self, backend: Backend) -> Array:
        """In proportion to their classical standard errors."""
        return backend.norm(self.u.mT).mT * self.scale

    def stderr(self, backend: Backend, covariance: Covariance) -> Array:
        deviation = backend.xp.sqrt(covariance.of(backend, self.u)) * self.scale
        return backend.xp.where(self.known, deviation, math.nan)

    def covariance(self, backend: Backend, covariance: Covariance) -> Array:
        """(m, m, k)."""
        xp, u = backend.xp, self.u
        if covariance.meat is None:
            products = (u @ u.mT)[..., None] * covariance.variance
        else:
            products = backend.moveaxis(u @ covariance.meat @ u.mT, 0, -1)
        is_known = self.known & ~covariance.is_unknown(backend, u)
        scale = xp.where(is_known, self.scale, math.nan)
        return products * (scale * scale.mT)[..., None] / covariance.n_samples


def parameter_rows(backend: Backend, coordinates: Coordinates, size: int) -> tuple[Array, ...]:
    """Each parameter as (ones·intercept + x·coef) / units: x, ones and units."""
    xp, x = backend.xp, backend.eye(size)
    ones = 0 * x[:, :1]
    units = ones + coordinates.x_unit
    if coordinates.x_shift is None:
        return x, ones, units
    one = 1 + ones[:1, :]  # the intercept is the prediction at zero
    return xp.concat([-coordinates.x_shift, x]), xp.concat([one, ones]), xp.concat([one, units])


def functions_of(
    backend: Backend, whitening: Whitening, coordinates: Coordinates, matrix: Array | None = None
) -> Functions:
    """The rows of `matrix` times the parameters, or else each parameter."""
    x, ones, units = parameter_rows(backend, coordinates, whitening.root.shape[-2])
    scale = 1 / units
    if matrix is not None:
        matrix = matrix * scale.mT
        scale = backend.power_of_two(backend.max(backend.xp.abs(matrix), -1))
        x, ones = (matrix / scale) @ x, (matrix / scale) @ ones
    u = whitening.rows(backend, x, ones)
    return Functions(u, scale, whitening.identifies(backend, x, ones, u, NULL_ROUNDINGS * ones**2))


def f_value(backend: Backend, covariance: Covariance, functions: Functions, miss: Array) -> Array:
    """Of independent functions, as a row. The `miss` is in the scaled units of y."""
    xp, count = backend.xp, miss.shape[-2]
    q, t = backend.linalg.qr(functions.u.mT)
    z = backend.linalg.solve_lower(t.mT, miss / functions.scale) / xp.sqrt(covariance.variance)
    wald = backend.sum(z * z)
    if covariance.meat is not None:
        wald = whitened_square(backend, q.mT @ covariance.relative_meat @ q, z)
    is_known = xp.all(functions.known) & ~xp.any(covariance.is_unknown(backend, q.mT))
    return xp.where(is_known, wald * (covariance.n_samples / count), math.nan)


def whitened_square(backend: Backend, matrices: Array, z: Array) -> Array:
    """zᵀ·matrix⁻¹·z for each target. With fewer clusters than equations, say, it does not exist."""
    xp = backend.xp
    inverse = backend.linalg.invert_lower(backend.linalg.cholesky(matrices))
    square = xp.sum((inverse @ z.mT[:, :, None]) ** 2, axis=-2).mT
    condition = xp.sum(inverse * inverse, axis=(-2, -1))[None, :]
    return xp.where(condition * surely_rounding(backend.accum_eps) < 1, square, math.nan)
