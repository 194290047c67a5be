"""A polynomial must not lose a term to rounding without a word."""

from __future__ import annotations

import math

from xpfit._backend import kernel, map_arrays
from xpfit._errors import warn_unconverged
from xpfit._features.design import Design
from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Interaction
from xpfit._features.term import Term
from xpfit._rows.table import Block, Table
from xpfit._solvers.problem import Outcome, Solver
from xpfit._types import Array

_SAMPLE_ROWS = 512


def check_terms(table: Table, design: Design) -> None:
    """Raise if the powers of a column are independent, but too alike for the type to tell apart."""
    _check_interactions(table, design)
    for term in design.terms:
        if isinstance(term, Polynomial):
            lost, _, middle = _examine(table, term, True)
            if table.backend.any(lost):
                raise ValueError(_explain(table, design, term, lost, middle, table.precision_name))


def check_polynomials(table: Table, design: Design, solver: Solver, outcome: Outcome) -> Outcome:
    """`check_terms` after a fit. A descent that cannot resolve a power warns; a trace gives NaN."""
    if not design.terms or solver.is_unrolled:  # a given recurrence is right as it is
        return outcome
    backend, xp, solution = table.backend, table.backend.xp, outcome.solution
    if not backend.traced:
        _check_interactions(backend.detach(table), design)
    for term in design.terms:
        if not isinstance(term, Polynomial):
            continue
        # A rare outlier can make the powers alike too, and only matters if the rank fell.
        thorough = (
            backend.traced or solution.rank is None or backend.any(solution.rank < table.width)
        )
        lost, flat, middle = _examine(backend.detach(table), term, thorough)
        doubtful = lost if solution.history is None else flat
        if not backend.traced:
            if backend.any(lost):
                raise ValueError(_explain(table, design, term, lost, middle, table.precision_name))
            if not backend.any(doubtful):
                continue
            warn_unconverged(_explain(table, design, term, flat, middle, "a descent"))
        kept, sure = backend.every(~lost), backend.every(~doubtful)
        plane, intercept = map_arrays(lambda part: xp.where(kept, part, math.nan), solution[:2])  # noqa: B023
        converged = sure if solution.converged is None else solution.converged & sure
        solution = solution._replace(plane=plane, intercept=intercept, converged=converged)
    return outcome._replace(solution=solution)


def _check_interactions(table: Table, design: Design) -> None:
    for term in design.terms:
        if isinstance(term, Interaction) and table.backend.any(_is_swamped(table, term)):
            raise ValueError(
                f"The columns of {term} vary so little beside their means that {table.precision_name} "
                "cannot tell their product from a sum of them. Subtract their means first."
            )


@kernel
def _is_swamped(table: Table, term: Interaction) -> Array:
    backend, xp = table.backend, table.backend.xp
    values, present = _sample(table, term, extremes=False)
    middle = backend.total(values) / backend.at_least(backend.total(present), 1.0)
    shares = backend.divide(backend.length(present * (values - middle)), backend.length(values))
    floor = 16 * backend.eps(table.precision)
    return xp.all(shares > floor, axis=-3) & (xp.prod(shares, axis=-3) < floor)


@kernel
def _examine(table: Table, term: Polynomial, thorough: bool) -> tuple[Array, Array, Array]:
    """For each column: whether a power is lost, whether it is too flat to descend, and its mean."""
    backend, xp = table.backend, table.backend.xp
    values, present = _sample(table, term, thorough)
    count = backend.at_least(backend.total(present), 1.0)
    middle = backend.total(present * values) / count

    # Powers of x − center and of x − mean span the same curves; the second are far from alike.
    shifted = values - backend.place(term.center, values.dtype)[:, None, None]
    shifted = backend.divide(shifted, xp.max(present * xp.abs(shifted), axis=-2, keepdims=True))
    powers = xp.cumulative_prod(
        xp.broadcast_to(present * shifted, (*shifted.shape[:-1], term.degree)), axis=-1
    )
    sizes = xp.sqrt(backend.total(powers * powers))
    if table.intercept:
        powers = present * (powers - backend.total(powers) / count)
    spreads = xp.sqrt(backend.total(powers * powers))
    _, singular, v = backend.svd(backend.divide(powers, spreads))
    eps = backend.eps(table.precision)
    noise = eps * (
        xp.sqrt((v * v).mT @ backend.divide(sizes, spreads).mT ** 2)
        + 4 * math.sqrt(table.width)
        + 8
    )

    # Distinct values set the true rank. A 0/1 column is its own square, and that is no loss.
    ordered = xp.sort(
        xp.where((present > 0) & (table.intercept | (shifted != 0)), values, math.inf), axis=-2
    )
    steps = ordered[..., 1:, :] - ordered[..., :-1, :]
    apart = (steps > 16 * eps * xp.abs(ordered[..., 1:, :])) & xp.isfinite(steps)
    rank = backend.total(backend.cast(apart, values.dtype)) + (0 if table.intercept else 1)
    needed = (backend.arange(singular.shape[-2], values.dtype)[:, None] < rank) & (
        spreads[..., :1] > 0
    )
    lost, flat = [
        xp.any(needed & (singular <= limit), axis=-2)
        for limit in (2 * noise, 2 * noise + math.sqrt(4 * eps))
    ]
    return lost, flat, middle[..., 0]


def _sample(table: Table, term: Term, extremes: bool) -> tuple[Array, Array]:
    """Values of each of the term's columns, (..., columns, rows, 1), and which are present."""
    backend, xp = table.backend, table.backend.xp

    table = table._replace(terms=(), y=None, width=table.X.shape[-1]).widened()

    def picked(block: Block) -> Array:
        values = backend.take_rows(block.x.mT, backend.place(term.columns))[..., None]
        return (
            values
            if block.weights is None
            else xp.where(block.weights[..., None, :, :] != 0, values, math.nan)
        )

    def ends(block: Block) -> Array:
        both = xp.concat([picked(block), -picked(block)], axis=-1)
        return xp.max(xp.where(xp.isnan(both), -math.inf, both), axis=-2, keepdims=True)

    sample = table.sample(_SAMPLE_ROWS)
    values = picked(sample.block(0, sample.rows))
    if extremes and sample.rows < table.rows:
        reach = table.reduce(ends, xp.maximum)
        values = xp.concat([values, reach[..., :1], -reach[..., 1:]], axis=-2)
    present = xp.isfinite(values)
    return xp.where(present, values, 0.0), backend.cast(present, values.dtype)


def _explain(
    table: Table, design: Design, term: Polynomial, faulty: Array, middle: Array, who: str
) -> str:
    backend, columns = table.backend, len(term.columns)
    flags, means = [backend.to_host(array).reshape(-1, columns) for array in (faulty, middle)]
    member, column = divmod(int(flags.argmax()), columns)
    centers = [float(f"{mean:.7g}") for mean in means[member]]
    given = term.center[column % len(term.center)]
    name = design.labels[term.columns[column]]
    remedy = (
        f"Pass center={centers[0] if columns == 1 else centers} to Polynomial, or lower the degree."
    )
    if math.isclose(given, centers[column], rel_tol=1e-3):
        remedy = (
            "Lower the degree" + ", or use float64" * (backend.eps(table.precision) > 1e-10) + "."
        )
    return (
        f"The powers of {name} up to degree {term.degree} are so alike that {who} cannot tell them "
        f"apart, and the curve would lose a term. {remedy}"
    )
