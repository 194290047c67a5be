"""Coordinates in which the features and the intercept are uncorrelated and of unit size.

There the covariance of the estimates is a well-conditioned "meat" M over n. A linear function of
the parameters, such as a coefficient or a prediction, is a row u there, with variance u·M·uᵀ / n.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._linalg.factorization import Factorization
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import factorize
from xpfit._types import Array, Operand, given

#: A function may lean on a null direction by this many of its roundings, squared, and still be known.
NULL_ROUNDINGS = 4.0**2
#: Standard errors are promised a little less than coef. Cholesky serves them within this many
#: tolerances, and under a condition at which leverages keep their digits.
_LENIENCY, _MOST_CONDITION = 4, 1e4
#: What that condition makes of the rounding of float64.
_MOST_ROUNDING = _MOST_CONDITION * 2.0**-52


class Whitening(NamedTuple):
    """In the problem's coordinates."""

    root: Array
    mean_x: Array
    #: With full rank these are None. If not, the null directions over their rounding, in columns.
    null: Array | None = None
    #: For each constant feature, one over its rounding.
    fixed: Array | None = None

    def rows(self, backend: Backend, x: Array, ones: Operand) -> Array:
        """The function ones·intercept + x·coef, for rows x, as u. `ones` is a column, or one number."""
        offsets = x - ones * self.mean_x
        return backend.xp.concat([offsets @ self.root, ones + 0 * offsets[:, :1]], axis=-1)

    def identifies(
        self, backend: Backend, x: Array, ones: Operand, u: Array, allowed: Operand
    ) -> Array:
        """Whether all solutions agree on that function, as a column. `allowed` excuses rounding in x."""
        if self.null is None:
            return backend.xp.all(backend.xp.isfinite(u), axis=-1, keepdims=True)
        offsets = x - ones * self.mean_x
        along_null = backend.sum((offsets @ self.null) ** 2, -1)
        along_constants = backend.sum((offsets * given(self.fixed).mT) ** 2, -1)
        is_in_span = along_null <= NULL_ROUNDINGS * backend.sum(u * u, -1)
        return is_in_span & (along_constants <= allowed)


def whiten(problem: Problem, factorization: Factorization) -> Whitening:
    """The solver's `factorization` serves if it is of full rank and accurate by itself."""
    backend, (root, rank, condition, error, _) = problem.backend, factorization
    is_accurate = (error <= _LENIENCY * problem.precision.tolerance) & (condition < _MOST_CONDITION)
    if backend.all(is_accurate & (rank == root.shape[-2])):
        return Whitening(root, problem.stats.mean_x)
    whitening, is_singular = _by_qr(problem)
    return whitening if backend.any(is_singular) else whitening._replace(null=None, fixed=None)


def is_well_conditioned(problem: Problem, whitening: Whitening) -> bool:
    """By the sum of the variance inflation factors."""
    backend, stats = problem.backend, problem.stats
    inflation = backend.sum(whitening.root**2, -1) * (stats.var_x + stats.mean_x.mT**2)
    return backend.all(backend.sum(inflation) * backend.accum_eps < _MOST_ROUNDING)


@kernel
def _by_qr(problem: Problem) -> tuple[Whitening, Array]:
    backend, xp, problem = problem.backend, problem.backend.xp, problem.with_qr()
    (root, rank, *_), svd = factorize.by_qr(problem, problem.determined)
    threshold = backend.max(xp.where(svd.significant, 0.0, svd.threshold))
    null = backend.safe_divide(svd.scale * xp.where(svd.significant.mT, 0.0, svd.v), threshold)
    noise = backend.at_least(xp.sqrt(problem.stats.noise), backend.accum_eps**2)
    fixed = xp.where(svd.scale == 0, 1 / noise, 0.0)
    return Whitening(root, problem.stats.mean_x, null, fixed), rank < root.shape[-2]
