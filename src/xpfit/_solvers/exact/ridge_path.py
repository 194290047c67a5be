"""Ridge for a batch of problems that share X and whose penalties are multiples of one pattern D.

Let W·Wᵀ be the inverse of the system at the weakest strength s₀, by the factorisation that a single
fit would use, and let Wᵀ·D·W = V·diag(μ)·Vᵀ. Then the inverse at strength s is

    W·V · diag(1 / (1 + (s − s₀)·μ)) · (W·V)ᵀ

Unlike an SVD of X, this does not mind the units of the columns: W takes them out. But the small μ
are only as accurate as the largest, so one eigendecomposition serves a band of strengths, and the
next band starts from its own factorisation. Ordinary data has one band.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel
from xpfit._backend.batches import in_order, take_problems
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, MAX_CONTRACTION
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import completed
from xpfit._solvers.exact import dual
from xpfit._solvers.exact.ridge_forms import DualForm, NormalForm, Shift
from xpfit._types import Array, HostArray

#: An eigendecomposition costs about as much as this many Cholesky factors and their inverses.
FEWEST_PROBLEMS = 6
#: A smaller filter factor could underflow in float32.
_LEAST_ENTRY = 1e-30


class Family(NamedTuple):
    """Problem i of the batch has the penalty strengths[i]·pattern."""

    problem: Problem
    strengths: HostArray
    pattern: Array
    is_dual: bool


class Band(NamedTuple):
    #: Positions in the family, and those problems with their factorisation.
    positions: HostArray
    form: NormalForm | DualForm


def as_family(problem: Problem, is_dual: bool) -> Family | None:
    """None unless it is one, and is large enough to repay its eigendecomposition."""
    backend, l2, batch = problem.backend, problem.penalty.l2, problem.batch
    if l2 is None or len(batch) != 1 or tuple(l2.shape[:-2]) != batch or batch[0] < FEWEST_PROBLEMS:
        return None
    if backend.traced or math.prod(problem.dims.x_batch) > 1:
        return None
    strengths, pattern, proportional = _as_multiples(backend, l2)
    if not backend.all(proportional) or (is_dual and backend.any(pattern == 0)):
        return None
    problem = problem.materialised() if is_dual else problem
    return Family(problem, backend.to_host(strengths).ravel().astype(float), pattern, is_dual)


@kernel
def _as_multiples(backend: Backend, l2: Array) -> tuple[Array, Array, Array]:
    """The strengths, the pattern, and where l2 is their product but for a few roundings."""
    pattern = backend.xp.max(l2, axis=0)
    strengths = backend.safe_divide(backend.max(l2), backend.max(pattern))
    miss = backend.xp.abs(l2 - strengths * pattern)
    return strengths, pattern, miss <= CLEAR_OF_ROUNDING * backend.accum_eps * l2


def solve(family: Family) -> Solution:
    # A correction squares the error that a band adds, and leaves it well under the rounding.
    found = bands(family, MAX_CONTRACTION, family.problem.backend.accum_eps**0.6)
    return solve_bands(family, found, np.arange(len(family.strengths)))


def bands(family: Family, max_error: float, max_added: float) -> Iterator[Band]:
    """Each starts from Cholesky if its error is below `max_error`, and else from QR.

    It serves the strengths for which its eigendecomposition adds an error of at most `max_added`.
    """
    (problem, strengths, pattern, is_dual), backend = family, family.problem.backend
    factorize = (DualForm if is_dual else NormalForm).factorizer(problem, pattern, max_error)
    left, eps = np.arange(len(strengths)), backend.accum_eps
    while len(left):
        weakest = float(strengths[left].min())
        anchor, weighted_root = factorize(weakest)
        shifts, vectors = strengths[left] - weakest, None
        filters = np.where(shifts == 0, 1.0, np.nan)[:, None]
        if weighted_root is not None and shifts.any():
            values, vectors, size = _decomposed(backend, weighted_root)
            filters = _filters(shifts, backend.to_host(values)[:, 0], float(size[0, 0]))
        conditions = filters.max(axis=1) / filters.min(axis=1)
        served = eps * conditions <= max_added
        on_host = strengths[left][served, None], filters[served], eps * conditions[served, None]
        shift = Shift(
            vectors, *[backend.from_host(one[..., None], backend.accum_dtype) for one in on_host]
        )
        problems = _take(backend, anchor.problem, len(strengths), left[served])
        yield Band(left[served], anchor.shifted(problems, shift))
        left = left[~served]


@kernel
def _decomposed(backend: Backend, root: Array) -> tuple[Array, Array, Array]:
    """The eigenvalues and eigenvectors of rootᵀ·root / size², and that size."""
    xp = backend.xp
    root = xp.reshape(root, root.shape[-2:])
    size = backend.power_of_two(xp.max(xp.abs(root), keepdims=True))
    scaled = xp.where(xp.isfinite(root), root / size, 0.0)
    return *backend.linalg.eigh(scaled.mT @ scaled), size


def _filters(shifts: HostArray, values: HostArray, size: float) -> HostArray:
    """1 / (1 + (s − s₀)·μ) for each problem and direction, or NaN where that is out of range."""
    with np.errstate(all="ignore"):
        filters = 1 / (1 + np.outer(shifts * size * size, values.astype(float).clip(min=0)))
    return np.where(filters > _LEAST_ENTRY, filters, np.nan)


def _take[T](backend: Backend, tree: T, count: int, positions: HostArray) -> T:
    if len(positions) == count:
        return tree
    return take_problems(backend, tree, (count,), backend.from_host(positions))


def solve_bands(
    family: Family, bands: Iterable[Band], wanted: HostArray, refine: bool = True
) -> Solution:
    """The solutions at the `wanted` positions, which are in rising order.

    Refining reads the rows. Without it, only problems that need none count as converged.
    """
    backend, count, parts = family.problem.backend, len(family.strengths), []
    is_wanted = np.bincount(wanted, minlength=count) > 0
    unpenalised = np.flatnonzero(is_wanted & (family.strengths == 0))
    if family.is_dual and len(unpenalised):
        # Without a penalty, the minimum norm is that in the user's units, not in the pattern's.
        parts.append((unpenalised, dual.solve(_take(backend, family.problem, count, unpenalised))))
        is_wanted[unpenalised] = False
    for positions, form in bands:
        if len(chosen := np.flatnonzero(is_wanted[positions])):
            parts.append(
                (positions[chosen], _take(backend, form, len(positions), chosen).solve(refine))
            )
    if len(parts) == 1:
        return completed(backend, parts[0][1], (len(wanted),))
    solutions = [completed(backend, solution, (len(own),)) for own, solution in parts]
    return in_order(backend, solutions, [own for own, _ in parts])
