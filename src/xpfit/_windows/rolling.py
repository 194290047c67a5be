"""`xpfit.rolling`.

The rows are cut into blocks as long as the window. Each window is then the end of one block and
the start of the next, so two running sums per block give all windows at a fixed cost per row.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Features
from xpfit._inputs.options import check_count
from xpfit._model.result import Fit, assemble
from xpfit._model.sources import Missing, Source, open_source, read_shared_penalty
from xpfit._rows.limits import check_size
from xpfit._rows.moments import Covariances, rounding, survey
from xpfit._rows.residuals import Plane
from xpfit._rows.summary import Summary, stand_in, stored_eps
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle
from xpfit._solvers import SOLVERS
from xpfit._solvers.exact.factor import by_cholesky
from xpfit._solvers.pipeline import in_users_units, minimise
from xpfit._solvers.problem import Outcome, Problem, Solution
from xpfit._types import Array
from xpfit._windows.prefixes import Part, join, prefixes, shifted


def rolling(
    X: Any,
    y: Any,
    window: int | None = None,
    *,
    min_rows: int | None = None,
    l2: Any = 0,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
) -> Fit[Any]:
    """A batched `Fit` whose member i is the exact fit of the `window` rows that end at row i.

    Without a `window`, it is the fit of all rows up to row i. Members are NaN, and not converged,
    until `min_rows` rows have passed: by default a full window, or else one row per parameter.
    Absent rows keep their place in a window.

    Examples
    --------
    >>> rolling([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 4.0, 9.0], window=2).coef[:, 0].round(6)
    array([nan,  1.,  3.,  5.])
    """
    with open_source(
        X, y, sample_weight, features, fit_intercept, missing, None, "rolling", rows=True
    ) as source:
        table, xp = source.table, source.table.backend.xp
        least = table.width + table.intercept if window is None else check_count("window", window)
        least = least if min_rows is None else check_count("min_rows", min_rows)
        if window is not None and least > window:
            raise ValueError(f"min_rows must be at most the window, {window}, but is {least}.")
        penalty = read_shared_penalty(source, 0, l2, False, False)
        if not penalty.is_shared:
            raise ValueError("xpfit.rolling takes one l2 for all targets.")
        _, moments = survey(table, source.design, square=False)  # which finds bad values
        problem = Problem(table.widened(), moments, penalty)

        pieces = _spans(source, problem, window and min(int(window), table.rows), least)
        coef, level, origin, rank, full = map_arrays(
            lambda *parts: xp.concat(parts)[: table.rows, ...], *pieces
        )
        centre = Pair(origin, 0 * level) if table.intercept else None
        solution = Solution(
            Plane(xp.where(full, coef, math.nan), xp.where(full, level, math.nan)),
            rank=rank,
            converged=full,
        )
        outcome = Outcome(
            *in_users_units(
                problem._replace(table=problem.table._replace(centre=centre)), solution
            ),
            penalty,
        )
        return assemble(table, source.design, source.flat, outcome, gaps=True)


def _spans(
    source: Source, problem: Problem, window: int | None, least: int
) -> list[tuple[Array, ...]]:
    """Solve the windows of some blocks at a time, so that their moments stay in the cache."""
    backend, table = problem.backend, problem.table
    columns = table.width + table.y.shape[-1]
    budget = min(table.rows, max(1, backend.block_bytes // (8 * columns**2)))
    length = window or budget
    blocks = -(-budget // length)
    check_size(
        backend,
        3 * blocks * length * columns**2,
        f"A window of {length:,} rows and {columns:,} columns",
        "Shorten it",
    )
    pieces, before = [], None
    for start in range(0, table.rows, blocks * length):
        index = backend.place(np.arange(start - (window or 0), start + blocks * length))
        span = (table, index, length, least, window is not None, before)
        parts, full = _windows(*span, False)
        found, rough = _by_cholesky(problem, parts, full)
        if backend.any(rough):
            rooted = _windows(*span, True)[0]
            found = backend.redo(
                rough, lambda parts: _by_ladder(source, problem, parts), (rooted,), found
            )
        pieces.append((*found, full))
        if window is None:
            before = _extended(table, index, before)
    return pieces


def _read(table: Table, index: Array) -> tuple[Array, Array]:
    """[x y] and weights. Rows outside the table, like absent ones, are zeros of no weight."""
    backend, xp = table.backend, table.backend.xp
    inside = (index >= 0) & (index < table.rows)
    block = table.take(xp.where(inside, index, 0))
    weights = block.weighted(backend.widen(inside[:, None]))
    return xp.where(weights > 0, xp.concat([block.x, block.y], axis=-1), 0.0), weights


@kernel
def _windows(
    table: Table,
    index: Array,
    length: int,
    least: int,
    fixed: bool,
    before: Part | None,
    rooted: bool,
) -> tuple[Part, Array]:
    """The moments of the window that ends at each row, and whether it is full."""
    backend, xp = table.backend, table.backend.xp
    rows, weights = [
        xp.reshape(array, (-1, length, array.shape[-1])) for array in _read(table, index)
    ]
    if fixed:
        backward = prefixes(
            backend, xp.flip(rows[:-1, ...], axis=1), xp.flip(weights[:-1, ...], axis=1), rooted
        )
        before = map_arrays(lambda array: xp.flip(array, axis=1), shifted(backend, backward))
        rows, weights, index = rows[1:, ...], weights[1:, ...], index[length:]
    elif before is not None and not rooted:
        before = before._replace(spread=before.spread.mT @ before.spread)
    parts = prefixes(backend, rows, weights, rooted)
    parts = parts if before is None else join(backend, before, parts, rooted)
    parts = map_arrays(lambda array: xp.reshape(array, (-1, *array.shape[2:])), parts)
    return parts, ((index >= least - 1) & (index < table.rows))[:, None, None] & (parts.weight > 0)


@kernel
def _extended(table: Table, index: Array, before: Part | None) -> Part:
    """`before` with the rows at `index`, in the rooted form."""
    backend, xp = table.backend, table.backend.xp
    rows, weights = _read(table, index)
    weight = backend.total(weights)
    centre = backend.divide(weights, weight).mT @ rows
    mean = backend.divide(weights, weight).mT @ (rows - centre)
    spread = xp.concat(
        [xp.sqrt(weights) * (rows - centre - mean), 0 * backend.eye(rows.shape[-1], rows.dtype)]
    )
    part = Part(weight, centre, mean, backend.triangle(spread))
    return part if before is None else join(backend, before, part, rooted=True)


@kernel
def _by_cholesky(problem: Problem, parts: Part, full: Array) -> tuple[tuple[Array, ...], Array]:
    """coef, level, origin and rank of each window, and where they are not accurate enough."""
    backend, xp, table, width = (
        problem.backend,
        problem.backend.xp,
        problem.table,
        problem.table.width,
    )
    middle = parts.centre + parts.mean
    covariance = parts.spread * backend.divide(1.0, parts.weight)
    if not table.intercept:
        covariance = covariance + middle.mT * middle
    xx, xy = covariance[:, :width, :width], covariance[:, :width, width:]
    var_x, origin = backend.diagonal(xx), middle[..., :width]
    noise = (var_x + origin.mT**2) * rounding(table) ** 2
    varies = var_x > noise
    moments = Covariances(0 * origin, None, var_x, None, xx, xy, noise, varies)
    members = problem._replace(moments=moments)
    factor = by_cholesky(members, members.determined)
    coef = factor.root @ (factor.root.mT @ xy)
    rest = (parts.centre - middle) + parts.mean
    level = (
        middle[..., width:] + (rest[..., width:] - rest[..., :width] @ coef)
        if table.intercept
        else 0 * coef[:, :1, :]
    )
    accurate = (factor.slack < backend.eps(table.precision) ** (2 / 3) / 4) & backend.every(
        xp.isfinite(coef)
    )
    # Squares may have left the type's range. The ladder rescales each window by itself.
    limit, sizes = (
        float(xp.finfo(backend.wide).max) ** 0.25,
        xp.abs(parts.centre) + xp.abs(parts.mean),
    )
    in_range = backend.every((sizes == 0) | (sizes > 1 / limit)) & backend.every(
        xp.isfinite(var_x + noise)
    )
    return (coef, level, origin, xp.where(full, factor.rank, 0.0)), full & ~(accurate & in_range)


def _by_ladder(source: Source, problem: Problem, parts: Part) -> tuple[Array, ...]:
    backend, table = problem.backend, problem.table
    members = stand_in(
        backend,
        _summary(backend, parts, stored_eps(source.table)),
        table.precision,
        table.intercept,
    )
    solution, origin, _ = minimise(members, source.design, problem.penalty, SOLVERS["normal"])
    return (
        *solution.plane,
        parts.centre[..., : table.width] if origin is None else origin,
        solution.rank,
    )


@kernel
def _summary(backend: Backend, parts: Part, eps: Array) -> Summary:
    width = eps.shape[-1]
    root = parts.spread / backend.xp.sqrt(parts.weight)
    centre, mean = [Pair(row[..., :width], row[..., width:]) for row in (parts.centre, parts.mean)]
    triangle = Triangle(
        root[..., :width, :width],
        root[..., :width, width:],
        backend.length(root[..., width:, width:]),
    )
    return Summary(parts.weight, centre, mean, triangle, eps)
