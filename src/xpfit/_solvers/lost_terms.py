"""A polynomial or an interaction must not lose a term to rounding without a word.

The powers of a column with m distinct values span m − 1 directions beside the constant, or as many
as the degree. A power is lost if fewer than that stand clear of rounding, over all rows that count.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._data.dataset import Dataset
from xpfit._data.spec import ModelSpec
from xpfit._errors import warn_unconverged
from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Interaction
from xpfit._linalg.rank import scaled_svd
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem, Solution
from xpfit._stats.distinct import count_values, least_values
from xpfit._stats.sample import Sample
from xpfit._types import Array, HostArray, given

#: A power or a product must clear its rounding by this much more than the rank asks, so that no
#: solver can drop what has passed here.
_MARGIN = 2
#: Directions too flat for a descent begin where rounding is a quarter of their variance. The
#: covariances are asked for sixteen times less, as room for the rounding of their sums.
_FLAT_SHARE, _SURELY_CLEAR = 1 / 4, 1 / 64
#: The digits of a center that an error suggests, and the share within which it is the one given.
_CENTER_DIGITS, _SAME_CENTER = 7, 1e-3

#: For a polynomial: the count of distinct values in each of its inputs, as a row.
Counts = Callable[[Polynomial], Array]


class Doubts(NamedTuple):
    """For each problem, whether a term is lost, and whether the solver may have missed one."""

    lost: Array
    missed: Array
    warning: str | None = None

    def applied_to(self, backend: Backend, solution: Solution) -> Solution:
        if self.warning:
            warn_unconverged(self.warning)
        params, intercept = map_arrays(
            lambda part: backend.xp.where(self.lost, math.nan, part), solution[:2]
        )
        sure = ~self.missed if solution.converged is None else solution.converged & ~self.missed
        return solution._replace(params=params, intercept=intercept, converged=sure)


def check_terms(
    problem: Problem, spec: ModelSpec, descent: bool = False, counts: Counts | None = None
) -> Doubts | None:
    """Raise if a term is lost, unless traced. There, and if it is too flat for a `descent`, say so.

    A summary has no values to count, so without rows it is checked only if the `counts` are given.
    """
    if not spec.terms or (problem.data is None and counts is None):
        return None
    backend, doubts, first = problem.backend, [], spec.inputs
    problem = backend.detach(problem).with_data(lambda part: replace(part, in_one_block=False))
    products = [term for term in spec.terms if isinstance(term, Interaction)]
    for _, alike in itertools.groupby(products, lambda term: len(term.columns)):
        doubts.append(_check_products(problem, list(alike)))
    for term in spec.terms:
        if isinstance(term, Polynomial) and term.degree > 1:
            each = zip(term.columns, term.powers(), strict=True)
            columns = backend.from_host(
                [[at, *[first + one for one in powers]] for at, powers in each]
            )
            doubts.append(_check_powers(problem, spec, term, columns, descent, counts))
        first += term.width()
    found = [one for one in doubts if one is not None]
    if found:
        return map_arrays(lambda *masks: functools.reduce(operator.or_, masks), *found)
    return None


def check_summarised_terms(sample: Sample, counts: Counts) -> None:
    """For a sample without rows, whose values `counts` knows."""
    if sample.spec.terms and sample.data is None:
        stats = sample.statistics(gram=not sample.dims.is_wide)
        check_terms(Problem(sample.precision, stats, Penalty()), sample.spec, counts=counts)


def counts_in(data: Dataset, index: HostArray) -> Counts:
    """Among the rows at a host `index`. They are read only if they are asked for."""
    return lambda term: count_values(data.backend, least_values(data.part(index), term))


def _check_products(problem: Problem, terms: list[Interaction]) -> Doubts | None:
    """Of equally many columns each."""
    backend = problem.backend
    swamped = _is_swamped(problem, backend.from_host([term.columns for term in terms]))
    if backend.traced:
        return Doubts(backend.any_per_problem(swamped), backend.any_per_problem(swamped))
    if backend.any(swamped):
        term = terms[int(backend.to_host(swamped).argmax()) % len(terms)]
        raise ValueError(
            f"The columns of {term} vary so little beside their means that {problem.precision.name} "
            "cannot tell their product from a sum of them. Subtract their means first."
        )
    return None


@kernel
def _is_swamped(problem: Problem, columns: Array) -> Array:
    """What a product adds to its factors is the product of their relative variations."""
    backend, (mean, variance) = problem.backend, _means_and_variances(problem)
    shares = backend.safe_divide(variance, variance + mean * mean)
    shares = backend.take_rows(shares, backend.xp.reshape(columns, (-1,)))
    shares = backend.xp.reshape(shares, (*shares.shape[:-2], *columns.shape))
    floor = (_MARGIN * CLEAR_OF_ROUNDING * problem.precision.eps) ** 2
    added = backend.xp.prod(shares, axis=-1, keepdims=True)
    return backend.xp.all(shares > floor, axis=-1, keepdims=True) & (added < floor)


def _means_and_variances(problem: Problem) -> tuple[Array, Array]:
    """As columns, in scaled units, whether or not the model has an intercept."""
    stats = problem.stats if problem.stats.intercept else problem.operator.centred_statistics()
    return (stats.mean_x + stats.coordinates.x_origin).mT, stats.var_x


def _check_powers(
    problem: Problem,
    spec: ModelSpec,
    term: Polynomial,
    columns: Array,
    descent: bool,
    counts: Counts | None,
) -> Doubts | None:
    """`columns` has a row for each input: the positions of its first, second and further powers."""
    backend, unclear = problem.backend, _may_be_alike(problem, columns)

    def examine() -> tuple[Array, Array]:
        if counts is not None:
            return _examine(problem, columns, counts(term))
        return _examine(
            problem, columns, count_values(backend, least_values(given(problem.data), term))
        )

    nothing = unclear & backend.full((len(term.columns), 1), False, backend.xp.bool)
    lost, flat = backend.flow.cond(unclear, examine, (nothing, nothing))
    missed, warning = flat if descent else lost, None
    if not backend.traced:
        if backend.any(lost):
            raise ValueError(_explain(problem, spec, term, lost, problem.precision.name))
        if not backend.any(missed):
            return None
        warning = _explain(problem, spec, term, missed, "a descent")
    return Doubts(backend.any_per_problem(lost), backend.any_per_problem(missed), warning)


def _of_powers(problem: Problem, columns: Array) -> list[Array]:
    """The variances and the noise of each input's powers, (..., inputs, degree, 1)."""
    return [
        problem.backend.gather(one[..., None, :, :], columns[..., None], -2)
        for one in (problem.stats.var_x, problem.stats.noise)
    ]


@kernel
def _may_be_alike(problem: Problem, columns: Array) -> Array:
    """False where the covariances show the powers of every input to be far from alike."""
    backend, gram, index = problem.backend, problem.stats.gram, columns[..., None]
    if gram is None:
        return backend.full((*problem.stats.var_x.shape[:-2], 1, 1), True, backend.xp.bool)
    blocks = backend.gather(backend.gather(gram[..., None, :, :], index, -2), index.mT, -1)
    inverse = backend.linalg.invert_lower(backend.linalg.cholesky(blocks))
    variance, noise = _of_powers(problem, columns)
    share = backend.sum(inverse * inverse) @ (noise + problem.precision.eps * variance)
    return ~backend.xp.all(share < _SURELY_CLEAR, axis=-3)


@kernel
def _examine(problem: Problem, columns: Array, count: Array) -> tuple[Array, Array]:
    """For each input, whether a power is lost, and whether one is too flat to descend."""
    backend, xp, degree = problem.backend, problem.backend.xp, columns.shape[-1]
    root = problem.upcast().operator.root(xp.reshape(columns, (1, -1)))
    root = backend.concat([root, backend.full((degree, root.shape[-1]), 0)], -2)  # if it is short
    powers = xp.reshape(root.mT, (*root.shape[:-2], *columns.shape, root.shape[-2])).mT
    variance, noise = _of_powers(problem, columns)
    scale = backend.safe_divide(1.0, backend.norm(powers))
    svd = scaled_svd(problem.precision, powers, scale.mT, noise, problem.dims[:2])
    # Without an intercept one value more counts, unless it is zero. Here it is left to the solver.
    varies = (variance > noise)[..., :1, :]
    needed = varies & (backend.arange(degree, count.dtype)[:, None] < count.mT[..., None] - 1)
    lost = _MARGIN * svd.threshold
    flat = lost + math.sqrt(problem.precision.eps / _FLAT_SHARE)
    is_lost, is_flat = needed & (svd.values <= lost), needed & (svd.values <= flat)
    return xp.any(is_lost, axis=-2), xp.any(is_flat, axis=-2)


def _explain(problem: Problem, spec: ModelSpec, term: Polynomial, faulty: Array, who: str) -> str:
    backend, count = problem.backend, len(term.columns)
    means = _means_and_variances(problem)[0] * problem.coordinates.x_unit
    means = backend.take_rows(means, backend.from_host(term.columns))
    flags, each = [
        backend.to_host(backend.xp.broadcast_to(array, faulty.shape)).reshape(-1, count)
        for array in (faulty, means)
    ]
    first, column = divmod(int(flags.argmax()), count)
    centers = [float(f"{mean:.{_CENTER_DIGITS}g}") for mean in each[first]]
    remedy = (
        f"Pass center={centers[0] if count == 1 else centers} to Polynomial, or lower the degree."
    )
    if math.isclose(term.center[column % len(term.center)], centers[column], rel_tol=_SAME_CENTER):
        can_widen = problem.precision.name == "float32"
        remedy = "Lower the degree, or use float64." if can_widen else "Lower the degree."
    return (
        f"The powers of {spec.labels[term.columns[column]]} up to degree {term.degree} are so alike "
        f"that {who} cannot tell them apart, and the curve would lose a term. {remedy}"
    )
