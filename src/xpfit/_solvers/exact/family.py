"""Ridge for members that share X and whose penalties are multiples of one: paths and targets.

Let W·Wᵀ be the inverse of the system at the weakest strength s₀, by the factor that a single fit
would use, and let Wᵀ·D·W = V·diag(μ)·Vᵀ, where D is the penalty of strength one. Then the inverse
at strength s is

    W·V · diag(1 / (1 + (s − s₀)·μ)) · (W·V)ᵀ

Unlike an SVD of X, this does not mind the units of the columns: W takes them out. But the small μ
are only as accurate as the largest, so one decomposition serves a band of strengths, and the next
band starts from its own factor. Ordinary data has one band.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, batch_shape, kernel, map_arrays
from xpfit._backend.batches import broadcast_batch, take_problems
from xpfit._rows.triangle import Triangle
from xpfit._solvers.exact import dual as duals
from xpfit._solvers.exact import ladder, wide
from xpfit._solvers.exact.dual import Dual
from xpfit._solvers.exact.factor import (
    TRUSTED,
    Factor,
    by_cholesky,
    by_svd,
    directions,
    rated,
    slack_of_rotations,
)
from xpfit._solvers.problem import Problem, Solution, joined
from xpfit._types import Array

#: An eigendecomposition costs about as much as this many Cholesky factors and their inverses.
LEAST_MEMBERS = 6
#: A smaller scale could underflow in float32.
_LEAST_SCALE = 1e-30


class Family(NamedTuple):
    """Member i of `problem` has the penalty strengths[i]·pattern. The strengths are on the host."""

    problem: Problem
    strengths: Any
    pattern: Array


class Band(NamedTuple):
    """Some members, by their positions on the host, and their factor."""

    members: Any
    factor: Any
    #: `problem.triangle()`, if the factor comes from it.
    rows: tuple[Triangle, Array, Array] | None = None


class _Shift(NamedTuple):
    """From a band's weakest member to the others: V, their diagonals, and the error this adds."""

    vectors: Array
    scales: Array
    error: Array


def as_family(problem: Problem) -> Family | None:
    backend, table, l2 = problem.backend, problem.table, problem.penalty.l2
    if l2 is None or len(problem.batch) != 1 or l2.ndim != 3 or l2.shape[0] == 1:
        return None
    if batch_shape(table.X, table.weights) not in ((), (1,)):
        return None
    strengths, pattern, proportional = _as_multiples(backend, l2)
    if not backend.all(proportional) or (problem.moments.xx is None and backend.any(pattern == 0)):
        return None
    if problem.moments.xx is None:
        problem = problem._replace(table=table.materialised())
    return Family(problem, backend.to_host(strengths).ravel().astype(float), pattern)


@kernel
def _as_multiples(backend: Backend, l2: Array) -> tuple[Array, Array, Array]:
    """The strengths, the pattern, and where l2 is their product but for a few roundings."""
    xp = backend.xp
    pattern = xp.max(l2, axis=0)
    strengths = backend.safe_divide(backend.max(l2), backend.max(pattern))
    return strengths, pattern, xp.abs(l2 - strengths * pattern) <= 8 * backend.eps(l2.dtype) * l2


def solve(family: Family) -> Solution:
    return solve_bands(family, bands(family, TRUSTED), np.arange(len(family.strengths)))


def bands(family: Family, most_slack: float) -> Iterator[Band]:
    """Factors come from Cholesky if its slack is below `most_slack`, and else from QR."""
    backend, strengths = family.problem.backend, family.strengths
    eps = backend.accum_eps
    anchors = _wide_anchors if family.problem.moments.xx is None else _tall_anchors
    anchor_at, left = anchors(family, most_slack), np.arange(len(strengths))
    while len(left):
        weakest = int(left[strengths[left].argmin()])
        factor, weighted_root, rows = anchor_at(weakest)
        shifts, vectors = strengths[left] - strengths[weakest], None
        scales = np.where(shifts == 0, 1.0, np.nan)[:, None]
        if weighted_root is not None and shifts.any():
            values, vectors, size = _decomposed(backend, weighted_root)
            scales = _scales(shifts, backend.to_host(values)[:, 0], float(size[0, 0]))
        conditions = scales.max(axis=1) / scales.min(axis=1)
        served = conditions <= eps**-0.25  # so that a band costs a quarter of the digits at most
        shift = _Shift(
            vectors,
            backend.from_host(scales[served, :, None], backend.accum_dtype),
            backend.from_host(eps * conditions[served, None, None], backend.accum_dtype),
        )
        yield Band(left[served], _shifted(family, left[served], factor, shift, rows), rows)
        left = left[~served]


def _scales(shifts: Any, values: Any, size: float) -> Any:
    """1 / (1 + (s − s₀)·μ) for each member and direction, or NaN where that is out of range."""
    with np.errstate(all="ignore"):
        scales = 1 / (1 + np.outer(shifts * size * size, values.astype(float).clip(min=0)))
    return np.where(scales > _LEAST_SCALE, scales, np.nan)


@kernel
def _decomposed(backend: Backend, root: Array) -> tuple[Array, Array, Array]:
    """The eigenvalues and eigenvectors of rootᵀ·root / size², and that size."""
    xp = backend.xp
    root = xp.reshape(root, root.shape[-2:])
    size = backend.power_of_two(xp.max(xp.abs(root), keepdims=True))
    scaled = xp.where(xp.isfinite(root), root / size, 0.0)
    return *backend.linalg.eigh(scaled.mT @ scaled), size


class _Anchor(NamedTuple):
    """The weakest member of a band."""

    factor: Any
    #: D^½·W, or None if the factor serves no other strength.
    weighted_root: Array
    #: `problem.triangle()`, if the factor comes from it.
    rows: tuple[Triangle, Array, Array] | None = None


Anchors = Callable[[int], _Anchor]


def _tall_anchors(family: Family, most_slack: float) -> Anchors:
    problem, backend = family.problem, family.problem.backend
    triangle = functools.cache(problem.triangle)

    def anchor_at(member: int) -> _Anchor:
        l2 = float(family.strengths[member]) * family.pattern
        alone = problem._replace(penalty=problem.penalty._replace(l2=l2))
        factor, used = _by_cholesky(alone), None
        if not backend.all(factor.slack < most_slack):
            used = triangle()
            factor = _by_svd(alone, used[0])
        # A stronger penalty would bring back the directions that a singular factor has dropped.
        regular = backend.all(factor.rank == problem.table.width)
        weighted_root = backend.xp.sqrt(family.pattern) * factor.root if regular else None
        return _Anchor(factor, weighted_root, used)

    return anchor_at


@kernel
def _by_cholesky(problem: Problem) -> Factor:
    return by_cholesky(problem, problem.determined)


@kernel
def _by_svd(problem: Problem, triangle: Triangle) -> Factor:
    return by_svd(problem, triangle, directions(problem, triangle, problem.determined))[0]


def _wide_anchors(family: Family, most_slack: float) -> Anchors:
    problem, backend = family.problem, family.problem.backend
    reach = 1 / backend.xp.sqrt(family.pattern)
    gram = duals.gram(problem, reach)

    def anchor_at(member: int) -> _Anchor:
        ridge = backend.full((1, 1), float(family.strengths[member]), backend.accum_dtype)
        dual = duals.by_cholesky(problem, gram, reach, ridge)
        if not backend.all(dual.slack < most_slack):
            dual = duals.by_rotations(problem, duals.row_space(problem, reach, ridge), reach, ridge)
        return _Anchor(dual, dual.root)

    return anchor_at


def _shifted(family: Family, members: Any, anchor: Any, shift: _Shift, rows: Any) -> Any:
    """The factor of these members, from that of the weakest."""
    if isinstance(anchor, Dual):
        backend = family.problem.backend
        strengths = backend.from_host(family.strengths[members, None, None], backend.accum_dtype)
        return _shifted_dual(backend, anchor, strengths, shift)
    return _shifted_factor(_members(family, members), anchor, rows is not None, shift)


@kernel
def _shifted_dual(backend: Backend, dual: Dual, strengths: Array, shift: _Shift) -> Dual:
    vectors, scales, error = shift
    if vectors is not None:
        root, basis = map_arrays(lambda matrix: matrix @ vectors, (dual.root, dual.basis))
        dual = dual._replace(root=root, basis=basis)
    rank = backend.xp.where(strengths > 0, float(dual.reach.shape[-2]), dual.rank)
    return dual._replace(ridge=strengths, scales=scales, slack=dual.slack + error, rank=rank)


@kernel
def _shifted_factor(problem: Problem, anchor: Factor, rotated: bool, shift: _Shift) -> Factor:
    vectors, scales, error = shift
    if vectors is None:
        return anchor._replace(scales=scales, slack=anchor.slack + error)
    root = anchor.root @ vectors
    factor = rated(problem, root, anchor.rank, problem.backend.products.matmul(root * root, scales))
    slack = slack_of_rotations(problem, factor.gain) if rotated else factor.slack
    return Factor(root, anchor.rank, factor.gain, slack + error, scales)


def _members(family: Family, members: Any) -> Problem:
    problem, count = family.problem, len(family.strengths)
    if len(members) == count:
        return problem
    return take_problems(problem.backend, problem, (count,), problem.backend.from_host(members))


def solve_bands(
    family: Family, bands: Iterable[Band], wanted: Any, refine: bool = True
) -> Solution:
    """The solutions of the `wanted` members, which are in rising order.

    Refining reads the rows. Without it, only members that need none count as converged.
    """
    backend, order, solutions = family.problem.backend, [], []

    def add(members: Any, solve: Callable[[Problem], Solution]) -> None:
        problem = _members(family, members)
        order.append(members)
        solutions.append(
            broadcast_batch(backend, solve(problem).completed(problem.table), (len(members),))
        )

    if family.problem.moments.xx is None and not family.strengths[wanted].all():
        # Without a penalty, the shortest solution is that in the user's units, not in its metric.
        free, wanted = wanted[family.strengths[wanted] == 0], wanted[family.strengths[wanted] > 0]
        add(free, wide.solve)
    is_wanted = np.bincount(wanted, minlength=len(family.strengths)) > 0
    for members, factor, rows in bands:
        chosen = is_wanted[members]
        if not chosen.any():
            continue
        if not chosen.all():
            index = backend.from_host(np.flatnonzero(chosen))
            factor = take_problems(backend, factor, (len(members),), index)
        if rows is not None and chosen.sum() < len(family.strengths):
            rows = take_problems(
                backend, rows, family.problem.batch, backend.from_host(members[chosen])
            )
        add(members[chosen], functools.partial(_solve_band, factor, rows, refine))
    if len(solutions) == 1:
        return solutions[0]
    places = np.argsort(np.concatenate(order))
    stacked = joined(backend, solutions, (len(places),))
    return take_problems(backend, stacked, (len(places),), backend.from_host(places))


def _solve_band(factor: Any, rows: Any, refine: bool, problem: Problem) -> Solution:
    if isinstance(factor, Dual):
        return wide.solve_with(problem, factor)
    estimate = _estimate(problem, factor, rows)
    if refine:
        estimate = ladder.refined(problem, problem.determined, estimate)
    return Solution(
        estimate.plane,
        estimate.intercept,
        factor.rank,
        converged=None if refine else ~estimate.rough,
    )


@kernel
def _estimate(problem: Problem, factor: Factor, rows: Any) -> ladder.Estimate:
    """Steps against the covariances, or the triangle, take out the error of the decomposition."""
    backend, moments, l2 = problem.backend, problem.moments, problem.penalty.l2
    coef = factor.solve(backend, moments.xy)
    if rows is None:
        coef = coef - factor.solve(
            backend, backend.products.matmul(moments.xx, coef) - moments.xy + l2 * coef
        )
        own = factor._replace(slack=factor.gain * (2 * problem.eps))
        return ladder.judge_moments(problem, problem.determined, own, coef)._replace(factor=factor)
    r, c, _ = rows[0]
    for _ in range(2):  # the first solution came from the covariances
        coef = coef - factor.solve(
            backend, backend.products.crossprod(r, backend.products.matmul(r, coef) - c) + l2 * coef
        )
    return ladder.judge_rotations(problem, problem.determined, factor, coef, rows)
