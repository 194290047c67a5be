"""Moving windows of many features, by low-rank updates of a factorisation that neighbours share.

A run of windows has a core of rows in common, and each window adds a few rows E to it. With
root·rootᵀ the inverse of the core's Hessian, and U = E·root, Woodbury's identity gives that of a window:

    root·(I − Uᵀ·(I + U·Uᵀ)⁻¹·U)·rootᵀ.

Rows are only ever added, so an outlier touches no window that does not hold it. Each window takes two
Newton steps against its own rows: one to solve, and one to refine. Arrays are (runs, targets, ·, ·),
with a column for each window of the run.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._data.coordinates import Params
from xpfit._linalg.factorization import Factorization, Rounding, cholesky
from xpfit._linalg.tolerances import MAX_CONTRACTION, Precision
from xpfit._objective.penalty import Penalty
from xpfit._stats.accuracy import refinement_floor
from xpfit._types import Array

#: The rows that each window adds. A run has one window more, and more would make its own solve dear.
_ADDED = 16
#: With fewer features, a factorisation for each window is as quick.
_FEWEST_FEATURES = 20
#: Rows per feature: a core with fewer is ill-conditioned, and running sums beat passes over more.
_SHORTEST, _LONGEST = 1.25, 24
#: A target's solves cost about as much as passes over this many rows.
_ROWS_PER_SOLVE = 100


def repays_updates(n_features: int, n_targets: int, window: int) -> bool:
    """Each target takes passes over the window's rows, in place of d × d sums that all share."""
    is_in_range = _SHORTEST * n_features <= window - _ADDED <= _LONGEST * n_features
    is_cheaper = n_targets * (window + _ROWS_PER_SOLVE) <= n_features**2
    return n_features >= _FEWEST_FEATURES and is_in_range and is_cheaper


class Shared(NamedTuple):
    """What all windows have in common."""

    precision: Precision
    penalty: Penalty
    intercept: bool
    #: The relative rounding of each stored feature, as a row.
    stored_eps: Array

    @property
    def backend(self) -> Backend:
        return self.precision.backend

    @property
    def n_features(self) -> int:
        return self.stored_eps.shape[-1]


class Updated(NamedTuple):
    """With the windows along a first axis."""

    params: Params
    origin: Array
    #: Squared, among columns of unit variance: its estimate, and the size to compare that with.
    error: Array
    scale: Array


class _Runs(NamedTuple):
    """All rows of each run, about the means of its core. With an intercept, x ends in ones."""

    x: Array
    y: Array
    #: Over the sum of the core's.
    weights: Array
    origin_x: Array
    origin_y: Array


@kernel
def solve(shared: Shared, rows: Array, weights: Array) -> Updated:
    """For the blocks of a span, of which the first only lends its rows.

    With l2, all windows must have the same sum of weights.
    """
    backend, xp, (n_blocks, window, _) = shared.backend, shared.backend.xp, rows.shape
    runs, ridge = _runs(shared, rows, weights), _ridge(shared, window)
    core, diagonal = _factorize_core(shared, runs, ridge)
    inverse = _inverse_of_windows(backend, runs, core.root)
    is_inside = _band(backend, window)

    crossprod, matmul = backend.products.crossprod, backend.products.matmul
    targets = xp.where(is_inside, runs.weights * runs.y, 0.0)
    theta = inverse.times(backend, crossprod(runs.x, targets))
    residuals = xp.where(is_inside, matmul(runs.x, theta) - runs.y, 0.0)
    step = inverse.times(backend, crossprod(runs.x, runs.weights * residuals) + ridge * theta)
    theta = theta - step

    n_features, inside = shared.n_features, backend.upcast(is_inside)
    size, variance = diagonal.mT @ (theta * theta), runs.weights.mT @ (residuals * residuals)
    effective_rows = (runs.weights.mT @ inside) ** 2 / ((runs.weights**2).mT @ inside)
    contraction, condition = core.error * inverse.growth, core.condition * inverse.growth
    floor = refinement_floor(
        backend.accum_eps, size, variance, condition, effective_rows, n_features
    )
    error = contraction**2 * (diagonal.mT @ (step * step)) + floor
    is_sound = (contraction < MAX_CONTRACTION) & _is_in_range(shared, diagonal, size + variance)

    coef = theta[..., :n_features, :]
    centred = runs.origin_y + (theta[..., n_features:, :] if shared.intercept else 0 * size)
    origin = xp.broadcast_to(runs.origin_x.mT, (coef.shape[0], 1, *coef.shape[2:]))
    narrowest = xp.min(diagonal[..., :n_features, :], axis=-2, keepdims=True)
    scale = backend.sum(coef * coef) * narrowest + variance / window
    found = Updated(Params(coef, centred), origin, xp.where(is_sound, error, math.inf), scale)

    def by_window(array: Array) -> Array:
        swapped = xp.permute_dims(array, (0, 3, 2, 1))
        return xp.reshape(swapped, (-1, *swapped.shape[2:]))[: (n_blocks - 1) * window, ...]

    found = map_arrays(by_window, found)
    return found._replace(origin=found.origin.mT)


def _band(backend: Backend, length: int) -> Array:
    """A column for each window of a run, true in so many rows. Each starts one row further down."""
    places = backend.arange(length + _ADDED)[:, None] - backend.arange(_ADDED + 1)
    return (places >= 0) & (places < length)


def _runs(shared: Shared, rows: Array, weights: Array) -> _Runs:
    backend, xp, (n_blocks, window, _) = shared.backend, shared.backend.xp, rows.shape
    n_runs, n_features = -(-(n_blocks - 1) * window // (_ADDED + 1)), shared.n_features
    index = (_ADDED + 1) * backend.arange(n_runs)[:, None] + backend.arange(window + _ADDED) + 1
    # The last run may go past the span. Those windows are cut off afterwards.
    index = xp.reshape(xp.clip(index, max=n_blocks * window - 1), (-1,))

    def of_runs(blocks: Array) -> Array:
        taken = backend.take_rows(xp.reshape(blocks, (n_blocks * window, -1)), index)
        return xp.reshape(taken, (n_runs, 1, window + _ADDED, -1))

    rows, weights = of_runs(rows), of_runs(weights)
    weights = backend.safe_divide(weights, backend.sum(_core(weights)))
    origin = _core(weights).mT @ _core(rows) * float(shared.intercept)
    origin_x, origin_y = origin[..., :n_features], origin[..., n_features:]
    x, y = rows[..., :n_features] - origin_x, rows[..., n_features:] - origin_y
    x = xp.concat([x, xp.ones_like(weights)], axis=-1) if shared.intercept else x
    y, origin_y = [xp.permute_dims(one, (0, 3, 2, 1)) for one in (y, origin_y)]
    return _Runs(x, y, weights, origin_x, origin_y)


def _core(rows: Array) -> Array:
    return rows[..., _ADDED:-_ADDED, :]


def _ridge(shared: Shared, window: int) -> Array:
    """On the scale of the core's weights, and with none for the intercept."""
    backend, l2 = shared.backend, shared.penalty.l2
    l2 = 0 * shared.stored_eps.mT if l2 is None else l2 * (window / (window - _ADDED))
    return backend.concat([l2, backend.full((1, 1), 0)], -2) if shared.intercept else l2


def _factorize_core(shared: Shared, runs: _Runs, ridge: Array) -> tuple[Factorization, Array]:
    """And the diagonal of its Hessian."""
    backend, n_features = shared.backend, shared.n_features
    gram = backend.products.gram(_core(runs.x), _core(runs.weights))
    squares = backend.diagonal(gram)
    noise = (squares[..., :n_features, :] + runs.origin_x.mT**2) * shared.stored_eps.mT**2
    noise = backend.concat([noise, 0 * squares[..., n_features:, :]], -2)
    hessian = gram if shared.penalty.l2 is None else backend.add_diagonal(gram, ridge)
    diagonal = squares + ridge
    return cholesky(backend, hessian, Rounding(backend.accum_eps, diagonal.mT, noise)), diagonal


class _Inverse(NamedTuple):
    """Of each window's Hessian."""

    root: Array
    #: U, for all the rows at both ends of a run, and the positions of each window's among them.
    ends: Array
    own: Array
    #: The inverse of the Cholesky factor of each window's I + U·Uᵀ.
    capacitance: Array
    #: How much its rows of high leverage multiply the core's error.
    growth: Array

    def times(self, backend: Backend, right: Array) -> Array:
        xp, along = backend.xp, self.root.mT @ right
        own = backend.gather(self.ends @ along, self.own.mT, -2).mT[..., None]
        solved = (self.capacitance.mT @ (self.capacitance @ own))[..., 0].mT
        # Back among all the ends, with zeros for those of other windows.
        places = backend.arange(2 * _ADDED)[:, None] - backend.arange(_ADDED + 1)
        is_own = _band(backend, _ADDED)
        spread = xp.where(is_own, backend.gather(solved, xp.where(is_own, places, 0), -2), 0.0)
        return self.root @ (along - self.ends.mT @ spread)


def _inverse_of_windows(backend: Backend, runs: _Runs, root: Array) -> _Inverse:
    xp = backend.xp
    x, weights = [
        xp.concat([one[..., :_ADDED, :], one[..., -_ADDED:, :]], axis=-2)
        for one in (runs.x, runs.weights)
    ]
    ends = backend.products.matmul(xp.sqrt(weights) * x, root)
    own = backend.arange(_ADDED + 1)[:, None] + backend.arange(_ADDED)
    entries = xp.reshape(own[:, :, None] * (2 * _ADDED) + own[:, None, :], (-1,))
    products = xp.reshape(backend.add_diagonal(ends @ ends.mT, 1.0), (root.shape[0], -1))
    matrices = xp.reshape(xp.take(products, entries, axis=1), (-1, 1, _ADDED + 1, _ADDED, _ADDED))
    capacitance = backend.linalg.invert_lower(backend.linalg.cholesky(matrices))
    return _Inverse(
        root, ends, own, capacitance, backend.max(backend.diagonal(matrices)[..., 0].mT)
    )


def _is_in_range(shared: Shared, diagonal: Array, size: Array) -> Array:
    """False where squares may have left the type's range."""
    low, high = shared.precision.safe_variances
    is_safe = shared.backend.all_per_problem((diagonal > low) & (diagonal < high))
    return is_safe & (size > low) & (size < high)
