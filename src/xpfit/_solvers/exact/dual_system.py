"""Factorisations of the dual system of a wide problem, whose matrices are n × n.

With Z and z the weighted, centred rows, and S = diag(scale),

    (Z·S²·Zᵀ + ridge·I)·α = z,    coef = S²·Zᵀ·α.

Under l2, scale is 1 / √l2 and ridge is one. Without, ridge is zero and scale gives the user's units,
so that coef is the solution of minimum norm in those. Below, Z stands for Z·S.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._linalg.factorization import (
    ORTHOGONAL,
    Factorization,
    Rounding,
    cholesky,
    factor_dtype,
    restrict,
)
from xpfit._linalg.rank import scaled_svd
from xpfit._linalg.tolerances import qr_error
from xpfit._objective.problem import Problem
from xpfit._types import Array


class DualSystem(NamedTuple):
    #: Its rank is that of the problem: the directions of coef that are determined.
    factorization: Factorization
    scale: Array
    ridge: Array
    #: The mean diagonal of Z·Zᵀ. Directions that centring or an absent row leaves empty are given it.
    filler: Array
    #: From QR: Zᵀ·root, which cancels if it is multiplied out, and an orthonormal basis of Z's span.
    basis: Array | None = None
    span: Array | None = None
    #: The system of the coefficients without a penalty, beside others that have one.
    unpenalised: DualSystem | None = None


def _users_scale(problem: Problem) -> Array:
    backend, scale = problem.backend, problem.coordinates.x_scale
    if scale is None:
        return backend.xp.ones_like(problem.stats.var_x)
    return (scale / backend.max(scale, -1)).mT


def _scale_and_ridge(problem: Problem) -> tuple[Array, Array]:
    """The scale is infinite where free coefficients stand beside penalised ones, which only QR takes."""
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    if l2 is None:
        return _users_scale(problem), backend.full((1, 1), 0)
    penalised = backend.any_per_problem(l2 != 0)
    return xp.where(penalised, 1 / xp.sqrt(l2), _users_scale(problem)), backend.upcast(penalised)


@kernel
def by_cholesky_of(
    problem: Problem, keep: Array | None, damping: float | None = None
) -> DualSystem:
    """`damping` is a least penalty, relative to each feature's variance."""
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    if damping is None:
        scale, ridge = _scale_and_ridge(problem)
    else:
        floor = damping * problem.stats.var_x
        scale = backend.safe_divide(1.0, xp.sqrt(floor if l2 is None else xp.maximum(l2, floor)))
        ridge = backend.full((1, 1), 1)
    scale = scale if keep is None else xp.where(keep, scale, 0.0)
    return by_cholesky(problem, outer_gram(problem, scale), scale, ridge)


@kernel
def outer_gram(problem: Problem, scale: Array) -> Array:
    """As a kernel of its own, since a path keeps it for all its strengths."""
    return problem.operator.outer_gram(scale)


@kernel
def by_cholesky(problem: Problem, gram: Array, scale: Array, ridge: Array) -> DualSystem:
    backend, xp, operator = problem.backend, problem.backend.xp, problem.operator
    roots = operator.root_weights
    filler = backend.sum(backend.diagonal(gram)) / gram.shape[-1]
    filler = xp.where(filler > 0, filler, 1.0)
    if operator.is_centred:
        gram = gram + filler * roots * roots.mT
    gram = backend.add_diagonal(gram, ridge + xp.where(roots == 0, filler, 0.0))
    squares = backend.diagonal(gram)
    noise = backend.max(problem.stats.noise * scale * scale) + 0 * squares
    dtype = factor_dtype(problem.precision, gram.shape[-1])
    rounding = Rounding(problem.precision.working_eps, squares.mT, noise)
    factorization = cholesky(backend, backend.cast(gram, dtype), rounding)
    rank = xp.where(ridge > 0, backend.count(scale > 0), most_rank(problem))
    return DualSystem(factorization._replace(rank=rank), scale, ridge, filler)


def most_rank(problem: Problem) -> Array:
    """That of the rows, if they are independent."""
    operator = problem.operator
    return problem.backend.count(operator.root_weights > 0) - float(operator.is_centred)


class RowSpace(NamedTuple):
    """Rows as span·loadingsᵀ, without the directions that are only rounding, which come last."""

    span: Array
    loadings: Array
    significant: Array
    condition: Array


@kernel
def row_space(
    problem: Problem, scale: Array, ridge: Array, outside: Array | None = None
) -> RowSpace:
    """Of the columns that `scale` lets move, less their part in the span `outside`.

    As in a tall problem, a direction that the penalty determines stays, though the data has it only
    as rounding.
    """
    backend, xp, stats = problem.backend, problem.backend.xp, problem.stats
    rows = problem.operator.centred_rows()
    x = xp.sqrt(rows.weights) * rows.x
    x = x if outside is None else x - outside @ (outside.mT @ x)
    moving = scale > 0 if stats.varies is None else (scale > 0) & stats.varies
    length = xp.where(moving, xp.sqrt(backend.at_least(stats.var_x, 0.0)), 0.0)
    svd = scaled_svd(
        problem.precision, x, backend.safe_divide(1.0, length), stats.noise, problem.dims[:2]
    )
    penalty = ridge * ((svd.v * svd.v).mT @ backend.safe_divide(svd.scale, scale) ** 2)
    kept = svd.significant | (svd.faint & (svd.values**2 + penalty > svd.threshold**2))
    values = xp.where(kept, svd.values, 0.0)
    condition = backend.sum(backend.safe_divide(1.0, values * values)) + ORTHOGONAL
    kept_first = xp.argsort(backend.upcast(~kept), axis=-2, stable=True).mT
    parts = xp.where(kept.mT, svd.u, 0.0), length * svd.v * values.mT, kept.mT
    span, loadings, kept = [backend.gather(matrix, kept_first, -1) for matrix in parts]
    return RowSpace(span, loadings, kept.mT, condition)


@kernel
def by_qr(problem: Problem, rows: RowSpace, scale: Array, ridge: Array) -> DualSystem:
    """By QR of Zᵀ above the root of the ridge, which keeps small columns beside large ones."""
    backend, xp, n_features = problem.backend, problem.backend.xp, scale.shape[-2]
    kept = backend.upcast(rows.significant)
    damping = backend.eye(kept.shape[-2]) * (kept * xp.sqrt(ridge))
    stacked = backend.concat([scale * rows.loadings, damping], -2)
    # Householder's QR is accurate in every row if the rows come in order of size.
    sizes = backend.max(xp.abs(stacked), -1)
    order = xp.argsort(-sizes, axis=-2)
    q, r = backend.linalg.qr(backend.gather(stacked, order, -2))
    basis = backend.gather(q, xp.argsort(order, axis=-2)[..., :n_features, :], -2)
    basis = xp.where(rows.significant.mT & (sizes[..., :n_features, :] > 0), basis, 0.0)
    root = rows.span @ backend.linalg.invert_lower(restrict(backend, r.mT, rows.significant)).mT
    rank = xp.where(ridge > 0, backend.count(scale > 0), backend.sum(kept))
    error = qr_error(backend, rows.condition, n_features)
    factorization = Factorization(root, rank, rows.condition, error)
    return DualSystem(factorization, scale, ridge, 0 * error, basis, rows.span)


def by_qr_of(problem: Problem) -> DualSystem:
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    scale, ridge = _scale_and_ridge(problem)
    is_free = None if l2 is None else (l2 == 0) & (ridge > 0)
    if is_free is None or not (backend.traced or backend.any(is_free)):
        return by_qr(problem, row_space(problem, scale, ridge), scale, ridge)
    # The penalised coefficients explain what the free ones cannot.
    free_scale, scale = xp.where(is_free, _users_scale(problem), 0.0), xp.where(is_free, 0.0, scale)
    free = by_qr(problem, row_space(problem, free_scale, 0 * ridge), free_scale, 0 * ridge)
    system = by_qr(problem, row_space(problem, scale, ridge, free.span), scale, ridge)
    own, other = system.factorization, free.factorization
    both = own._replace(rank=own.rank + other.rank, error=own.error + other.error)
    return system._replace(factorization=both, unpenalised=free)
