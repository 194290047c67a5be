"""A polynomial or an interaction must not lose a term to rounding without a word.

The powers of a column with m distinct values span m − 1 directions beside the constant, or as many
as the degree. A power is lost if fewer than that stand clear of rounding, over all rows that count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._errors import warn_unconverged
from xpfit._features.design import Design
from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Interaction
from xpfit._inputs.penalty import Penalty
from xpfit._rows.distinct import count_values, least_values
from xpfit._rows.moments import Covariances, centre_and_measure, survey
from xpfit._rows.table import Block, Table
from xpfit._solvers.exact.factor import direction_noise
from xpfit._solvers.problem import Problem, Solution
from xpfit._types import Array

#: A product stands clear of its factors if what it adds to them is this many of its roundings.
_CLEAR_PRODUCT = 16

#: For a polynomial: the count of distinct values in each of its inputs, as a row.
Counts = Callable[[Polynomial], Array]


class Doubts(NamedTuple):
    """For each member, whether a term is lost, and whether the solver may have missed one."""

    lost: Array
    missed: Array
    warning: str | None = None

    def applied_to(self, backend: Backend, solution: Solution) -> Solution:
        if self.warning:
            warn_unconverged(self.warning)
        plane, intercept = map_arrays(
            lambda part: backend.xp.where(self.lost, math.nan, part), solution[:2]
        )
        sure = ~self.missed if solution.converged is None else solution.converged & ~self.missed
        return solution._replace(plane=plane, intercept=intercept, converged=sure)


def check_terms(
    problem: Problem, design: Design, descent: bool = False, counts: Counts | None = None
) -> Doubts | None:
    """Raise if a term is lost, unless traced. There, and if it is too flat for a `descent`, say so.

    A stand-in has no values to count, so it is checked only if the `counts` are given.
    """
    if not design.terms or (problem.table.is_stand_in and counts is None):
        return None
    backend, doubts, first = problem.backend, [], design.inputs
    table, moments = backend.detach((problem.table._replace(whole=False), problem.moments))
    for term in design.terms:
        if isinstance(term, Interaction):
            doubts.append(_check_product(table, moments, term))
        elif isinstance(term, Polynomial) and term.degree > 1:
            columns = [
                [at, *[first + one for one in powers]]
                for at, powers in zip(term.columns, term.powers(), strict=True)
            ]
            doubts.append(
                _check_powers(
                    table, moments, design, term, backend.from_host(columns), descent, counts
                )
            )
        first += term.width()
    found = [one for one in doubts if one is not None]
    return map_arrays(_either, *found) if found else None


def check_stand_in(table: Table, design: Design, counts: Counts) -> None:
    """For a table that stands in for rows, whose values `counts` knows."""
    if design.terms and table.is_stand_in:
        problem = Problem(*survey(table, design, table.width <= table.rows), Penalty())
        check_terms(problem, design, counts=counts)


def counts_in(table: Table, index: Any) -> Counts:
    """Among the rows at a host `index`. They are read only if they are asked for."""
    return lambda term: count_values(table.backend, least_values(table.part(index), term))


def _either(*masks: Array) -> Array:
    return masks[0] if len(masks) == 1 else masks[0] | _either(*masks[1:])


def _check_product(table: Table, moments: Covariances, term: Interaction) -> Doubts | None:
    backend = table.backend
    swamped = _is_swamped(table, moments, backend.from_host(term.columns))
    if backend.traced:
        return Doubts(swamped, swamped)
    if backend.any(swamped):
        raise ValueError(
            f"The columns of {term} vary so little beside their means that {table.precision_name} "
            "cannot tell their product from a sum of them. Subtract their means first."
        )
    return None


@kernel
def _is_swamped(table: Table, moments: Covariances, columns: Array) -> Array:
    backend, xp = table.backend, table.backend.xp
    mean, variance = _means_and_variances(table, moments)
    shares = backend.take_rows(backend.safe_divide(variance, variance + mean * mean), columns)
    floor = (_CLEAR_PRODUCT * backend.eps(table.precision)) ** 2
    return backend.all_per_problem(shares > floor) & (
        xp.prod(shares, axis=-2, keepdims=True) < floor
    )


def _means_and_variances(table: Table, moments: Covariances) -> tuple[Array, Array]:
    """As columns, in the table's units, whether or not the model has an intercept."""
    if not table.intercept:
        table, moments, _ = centre_and_measure(table._replace(intercept=True), False)
    return (table.origin + moments.mean_x).mT, moments.var_x


def _check_powers(
    table: Table,
    moments: Covariances,
    design: Design,
    term: Polynomial,
    columns: Array,
    descent: bool,
    counts: Counts | None,
) -> Doubts | None:
    """`columns` has a row for each input: the positions of its first, second and further powers."""
    backend = table.backend
    unclear = _may_be_alike(table, moments, columns)

    def examine() -> tuple[Array, Array]:
        count = counts(term) if counts else count_values(backend, least_values(table, term))
        return _examine(table, moments, columns, count)

    nothing = unclear & backend.full((len(term.columns), 1), False, backend.xp.bool)
    lost, flat = backend.flow.cond(unclear, examine, (nothing, nothing))
    missed, warning = flat if descent else lost, None
    if not backend.traced:
        if backend.any(lost):
            raise ValueError(_explain(table, moments, design, term, lost, table.precision_name))
        if not backend.any(missed):
            return None
        warning = _explain(table, moments, design, term, missed, "a descent")
    return Doubts(backend.any_per_problem(lost), backend.any_per_problem(missed), warning)


@kernel
def _may_be_alike(table: Table, moments: Covariances, columns: Array) -> Array:
    """False where the covariances show the powers of every input to be far from alike."""
    backend, xp = table.backend, table.backend.xp
    if moments.xx is None:
        return backend.full((*moments.var_x.shape[:-2], 1, 1), True, xp.bool)
    index = columns[..., None]
    rows = backend.gather(moments.xx[..., None, :, :], index, -2)
    inverse = backend.linalg.invert_lower(
        backend.linalg.cholesky(backend.gather(rows, index.mT, -1))
    )
    variance, noise = [
        backend.gather(one[..., None, :, :], index, -2) for one in (moments.var_x, moments.noise)
    ]
    blur = backend.sum(inverse * inverse) @ (noise + backend.eps(table.precision) * variance)
    # Flat directions begin where this is a quarter. The rest is room for the rounding of the sums.
    return ~xp.all(blur < 1 / 64, axis=-3)


@kernel
def _examine(
    table: Table, moments: Covariances, columns: Array, count: Array
) -> tuple[Array, Array]:
    """For each input, whether a power is lost, and whether one is too flat to descend."""
    backend, xp, table = table.backend, table.backend.xp, table.widened()
    lead, degree = int(table.intercept), columns.shape[-1]

    def triangle(*parts: Array) -> Array:
        return backend.linalg.qr_r(backend.concat(list(parts), -2))

    def of_block(block: Block) -> Array:
        picked = backend.take_rows(block.x.mT, xp.reshape(columns, (-1,)))
        powers = xp.reshape(picked, (*picked.shape[:-2], *columns.shape, picked.shape[-1])).mT
        if lead:  # a first column of ones takes the means out of the others
            powers = xp.concat([xp.ones_like(powers[..., :1]), powers], axis=-1)
        if block.weights is not None:
            powers = xp.sqrt(block.weights)[..., None, :, :] * powers
        return triangle(powers, 0 * backend.eye(lead + degree, powers.dtype))

    r = table._replace(y=None).reduce(of_block, triangle, copies=2)[..., lead:, lead:]
    _, values, v = backend.linalg.svd(backend.safe_divide(r, backend.norm(r)))
    variance, noise = [
        backend.gather(one[..., None, :, :], columns[..., None], -2)
        for one in (moments.var_x, moments.noise)
    ]
    noise, varies = backend.safe_divide(noise, xp.abs(variance)), (variance > noise)[..., :1, :]
    limit = 2 * direction_noise(table, noise, v)
    # Without an intercept one value more counts, unless it is zero. Here it is left to the solver.
    needed = varies & (backend.arange(degree, count.dtype)[:, None] < count.mT[..., None] - 1)
    flat = limit + math.sqrt(4 * backend.eps(table.precision))
    return xp.any(needed & (values <= limit), axis=-2), xp.any(needed & (values <= flat), axis=-2)


def _explain(
    table: Table, moments: Covariances, design: Design, term: Polynomial, faulty: Array, who: str
) -> str:
    backend, count = table.backend, len(term.columns)
    middle = _means_and_variances(table, moments)[0]
    if table.unit is not None:
        middle = middle * backend.upcast(table.unit.x).mT
    middle = backend.xp.broadcast_to(
        backend.take_rows(middle, backend.from_host(term.columns)), faulty.shape
    )
    flags, means = [backend.to_host(array).reshape(-1, count) for array in (faulty, middle)]
    member, column = divmod(int(flags.argmax()), count)
    centers = [float(f"{mean:.7g}") for mean in means[member]]
    given = term.center[column % len(term.center)]
    name = design.labels[term.columns[column]]
    remedy = (
        f"Pass center={centers[0] if count == 1 else centers} to Polynomial, or lower the degree."
    )
    if math.isclose(given, centers[column], rel_tol=1e-3):
        remedy = "Lower the degree" + ", or use float64" * (table.precision_name == "float32") + "."
    return (
        f"The powers of {name} up to degree {term.degree} are so alike that {who} cannot tell them "
        f"apart, and the curve would lose a term. {remedy}"
    )
