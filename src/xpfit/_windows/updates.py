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

from xpfit._backend import Backend, kernel
from xpfit._data.coordinates import Params
from xpfit._linalg.factorization import Factorization, Rounding, cholesky
from xpfit._linalg.tolerances import MAX_CONTRACTION, Precision
from xpfit._stats.accuracy import refinement_floor
from xpfit._types import Array

#: The rows that each window adds. A run has one window more, and more would make its own solve dear.
_ADDED = 16
#: With fewer features, a factorisation for each window is as quick.
_FEWEST_FEATURES = 20
#: Rows per feature: a core with fewer is ill-conditioned, and running sums beat passes over more.
_SHORTEST, _LONGEST = 1.25, 24


def repays_updates(n_features: int, window: int) -> bool:
    is_in_range = _SHORTEST * n_features <= window - _ADDED <= _LONGEST * n_features
    return n_features >= _FEWEST_FEATURES and is_in_range


class Model(NamedTuple):
    precision: Precision
    intercept: bool
    #: A column, if all windows have the same sum of weights.
    l2: Array | None
    #: The relative rounding of each stored feature, as a row.
    stored_eps: Array

    @property
    def backend(self) -> Backend:
        return self.precision.backend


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
def solve(model: Model, rows: Array, weights: Array) -> Updated:
    """For the blocks of a span, of which the first only lends its rows."""
    backend, xp, window = model.backend, model.backend.xp, rows.shape[1]
    runs, n_features = _runs(model, rows, weights), model.stored_eps.shape[-1]
    ridge = _ridge(model, window)
    core, diagonal = _factorize_core(model, runs, ridge)
    inverse = _inverse_of_windows(backend, runs, core.root)
    ahead = backend.arange(window + _ADDED)[:, None] - backend.arange(_ADDED + 1)
    is_inside = (ahead >= 0) & (ahead < window)

    right = runs.x.mT @ xp.where(is_inside, runs.weights * runs.y, 0.0)
    theta = inverse.times(backend, right)
    residuals = xp.where(is_inside, runs.x @ theta - runs.y, 0.0)
    gradient = runs.x.mT @ (runs.weights * residuals) + ridge * theta
    step = inverse.times(backend, gradient)
    theta = theta - step

    contraction = core.error * inverse.growth
    size, variance = diagonal.mT @ (theta * theta), runs.weights.mT @ (residuals * residuals)
    count = runs.weights.mT @ backend.upcast(is_inside)
    count = count * count / ((runs.weights**2).mT @ backend.upcast(is_inside))  # the effective one
    floor = refinement_floor(
        backend.accum_eps, size, variance, core.condition * inverse.growth, count, n_features
    )
    error = contraction**2 * (diagonal.mT @ (step * step)) + floor
    is_sound = (contraction < MAX_CONTRACTION) & _is_in_range(model, diagonal, size + variance)
    coef = theta[..., :n_features, :]
    narrowest = xp.min(diagonal[..., :n_features, :], axis=-2, keepdims=True)
    scale = backend.sum(coef * coef) * narrowest + variance / window
    centred = runs.origin_y + (theta[..., n_features:, :] if model.intercept else 0 * size)

    def by_window(array: Array) -> Array:
        whole = xp.permute_dims(array, (0, 3, 2, 1))
        return xp.reshape(whole, (-1, *whole.shape[2:]))[: (rows.shape[0] - 1) * window, ...]

    origin = xp.broadcast_to(runs.origin_x, (*diagonal.shape[:2], _ADDED + 1, n_features))
    origin = xp.reshape(origin, (-1, 1, n_features))[: (rows.shape[0] - 1) * window, ...]
    error = xp.where(is_sound, error, math.inf)
    return Updated(
        Params(by_window(coef), by_window(centred)), origin, by_window(error), by_window(scale)
    )


def _runs(model: Model, rows: Array, weights: Array) -> _Runs:
    backend, xp, (n_blocks, window, _) = model.backend, model.backend.xp, rows.shape
    n_runs, n_features = -(-(n_blocks - 1) * window // (_ADDED + 1)), model.stored_eps.shape[-1]
    index = (_ADDED + 1) * backend.arange(n_runs)[:, None] + backend.arange(window + _ADDED) + 1
    index = xp.reshape(
        xp.clip(index, max=n_blocks * window - 1), (-1,)
    )  # windows past the end are cut off

    def of_runs(blocks: Array) -> Array:
        taken = backend.take_rows(xp.reshape(blocks, (n_blocks * window, -1)), index)
        return xp.reshape(taken, (n_runs, 1, window + _ADDED, -1))

    rows, weights = of_runs(rows), of_runs(weights)
    weights = backend.safe_divide(weights, backend.sum(_core(weights)))
    origin = _core(weights).mT @ _core(rows) * float(model.intercept)
    origin_x, origin_y = origin[..., :n_features], origin[..., n_features:]
    x, y = rows[..., :n_features] - origin_x, rows[..., n_features:] - origin_y
    x = xp.concat([x, xp.ones_like(weights)], axis=-1) if model.intercept else x
    y, origin_y = [xp.permute_dims(one, (0, 3, 2, 1)) for one in (y, origin_y)]
    return _Runs(x, y, weights, origin_x, origin_y)


def _core(rows: Array) -> Array:
    return rows[..., _ADDED:-_ADDED, :]


def _ridge(model: Model, window: int) -> Array:
    """On the scale of the core's weights, and with none for the intercept."""
    backend = model.backend
    l2 = 0 * model.stored_eps.mT if model.l2 is None else model.l2 * (window / (window - _ADDED))
    return backend.concat([l2, backend.full((1, 1), 0)], -2) if model.intercept else l2


def _factorize_core(model: Model, runs: _Runs, ridge: Array) -> tuple[Factorization, Array]:
    """And the diagonal of its Hessian."""
    backend, n_features = model.backend, model.stored_eps.shape[-1]
    rows = backend.xp.sqrt(_core(runs.weights)) * _core(runs.x)
    gram = rows.mT @ rows
    squares = backend.diagonal(gram)
    noise = (squares[..., :n_features, :] + runs.origin_x.mT**2) * model.stored_eps.mT**2
    noise = backend.concat([noise, 0 * squares[..., n_features:, :]], -2)
    hessian, diagonal = (
        gram if model.l2 is None else backend.add_diagonal(gram, ridge),
        squares + ridge,
    )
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
        is_own = (places >= 0) & (places < _ADDED)
        spread = xp.where(is_own, backend.gather(solved, xp.where(is_own, places, 0), -2), 0.0)
        return self.root @ (along - self.ends.mT @ spread)


def _inverse_of_windows(backend: Backend, runs: _Runs, root: Array) -> _Inverse:
    xp = backend.xp
    x, weights = [
        xp.concat([one[..., :_ADDED, :], one[..., -_ADDED:, :]], axis=-2)
        for one in (runs.x, runs.weights)
    ]
    ends = (xp.sqrt(weights) * x) @ root
    own = backend.arange(_ADDED + 1)[:, None] + backend.arange(_ADDED)
    entries = xp.reshape(own[:, :, None] * (2 * _ADDED) + own[:, None, :], (-1,))
    products = xp.reshape(backend.add_diagonal(ends @ ends.mT, 1.0), (root.shape[0], -1))
    matrices = xp.reshape(xp.take(products, entries, axis=1), (-1, 1, _ADDED + 1, _ADDED, _ADDED))
    capacitance = backend.linalg.invert_lower(backend.linalg.cholesky(matrices))
    return _Inverse(
        root, ends, own, capacitance, backend.max(backend.diagonal(matrices)[..., 0].mT)
    )


def _is_in_range(model: Model, diagonal: Array, size: Array) -> Array:
    """False where squares may have left the type's range."""
    low, high = model.precision.safe_variances
    is_safe = model.backend.all_per_problem((diagonal > low) & (diagonal < high))
    return is_safe & (size > low) & (size < high)
