"""Leave-one-out errors of ridge, without refitting: each is the residual over 1 − leverage."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._rows.summary import merge_all, stand_in, stored_eps, summarise
from xpfit._rows.table import Table
from xpfit._selection.folds import condensed
from xpfit._selection.grid import Grid
from xpfit._selection.spectrum import Spectrum, ridge_solutions
from xpfit._selection.sweep import Ridge
from xpfit._solvers.problem import Problem
from xpfit._types import Array


class Errors(NamedTuple):
    """Weighted means over the rows, (points, k), of the squared errors and of their squares.

    Unless the targets are kept apart, they are averaged before the second is taken.
    """

    mean: Array
    square: Array


def decomposed(table: Table, design: Design) -> Table:
    """The table to decompose. Leverages near one need all the digits that the device has."""
    precise = table.widened()._replace(precision=table.backend.wide, stored_eps=stored_eps(table))
    return condensed(precise, design)._replace(precision=table.precision)


def leave_one_out(
    table: Table, design: Design, ridge: Ridge, grid: Grid, per_target: bool
) -> Errors:
    """`ridge` is that of the `decomposed` table."""
    parts = (
        _average(table.backend, *block, per_target) for block in _blocks(table, design, ridge, grid)
    )
    total = next(parts)
    for part in parts:
        total = map_arrays(operator.add, total, part)
    return total


def held_out_errors(table: Table, design: Design, grid: Grid) -> Array:
    """For each row, point and target, the prediction without that row less its target."""
    ridge = Ridge(decomposed(table, design), design, grid.base)
    return table.backend.xp.concat([errors for errors, _ in _blocks(table, design, ridge, grid)])


def _blocks(
    table: Table, design: Design, ridge: Ridge, grid: Grid
) -> Iterator[tuple[Array, Array]]:
    """The errors (rows, points, k) of consecutive rows, and the rows' shares of the weight."""
    backend, problem = table.backend, ridge.problem
    strengths = backend.place(grid.l2[:, None, None], backend.wide)
    if table.rows <= table.width + 1:
        yield _saturated(problem, ridge.spectrum, strengths)
        return
    rows = table._replace(unit=problem.table.unit, centre=problem.table.centre).widened()
    coef, level, slack = _prepare(rows, problem, ridge.spectrum, strengths)
    refitted = _refit_steep_rows(table.widened(), design, ridge, grid, slack)
    size = max(256, backend.block_bytes // (8 * (coef.shape[-1] + table.width)))
    for start in range(0, table.rows, size):
        index = backend.place(np.arange(start, min(start + size, table.rows)))
        errors, shares = _ratio(rows, coef, level, slack, index)
        for row in [row for row in refitted if start <= row < start + size]:
            errors = backend.xp.where((index == row)[:, None, None], refitted[row], errors)
        yield errors, shares


@kernel
def _prepare(
    table: Table, problem: Problem, spectrum: Spectrum, strengths: Array
) -> tuple[Array, ...]:
    """The solutions side by side, and 1 − leverage for each row and point."""
    backend, xp, values = table.backend, table.backend.xp, spectrum.values
    planes = ridge_solutions(problem, spectrum, strengths).plane
    coef, level = [xp.reshape(backend.moveaxis(part, 0, 1), (part.shape[1], -1)) for part in planes]
    basis = spectrum.scale * spectrum.v
    inverse = xp.where(
        values > 0, backend.divide(1.0, values * values + strengths[:, :, 0].mT), 0.0
    )

    def slack(start: int, count: int) -> Array:
        block = table.block(start, count)
        along = block.x @ basis
        along -= problem.moments.mean_x @ basis
        along *= along
        return 1 - block.weighted(along @ inverse + float(table.intercept)) / table.present

    return coef, level, backend.map_blocks(slack, table.rows, table.block_size())


@kernel
def _ratio(
    table: Table, coef: Array, level: Array, slack: Array, index: Array
) -> tuple[Array, Array]:
    backend, xp = table.backend, table.backend.xp
    block, slack = table.take(index), backend.take_rows(slack, index)
    errors = xp.reshape(block.x @ coef, (*slack.shape, -1))
    errors += xp.reshape(level, errors.shape[1:])
    errors -= block.y[:, None, :]
    errors *= (1 / slack)[:, :, None]
    return _in_users_units(table, errors), block.weighted(
        xp.ones_like(slack[:, :1])
    ) / table.present


def _refit_steep_rows(
    table: Table, design: Design, ridge: Ridge, grid: Grid, slack: Array
) -> dict[int, Array]:
    """Near leverage one, both parts of the ratio are rounding. At most d + 1 rows can be there."""
    backend, xp = table.backend, table.backend.xp
    steep = backend.to_host(xp.min(slack, axis=-1) < backend.eps(backend.wide) ** 0.45)
    if not steep.any():
        return {}
    special, bulk = np.flatnonzero(steep), np.flatnonzero(~steep & table.present_rows())
    common = [summarise(table.part(bulk), design)] if len(bulk) else []
    errors = {}
    for row in special:
        rest = special[special != row]
        summary = merge_all(
            backend, [*common, summarise(table.part(rest), design)] if len(rest) else common
        )
        refit = Ridge(
            stand_in(backend, summary, table.precision, table.intercept), design, ridge.penalty
        )
        x, y, weight = table.take(backend.place(np.array([row])))
        share = (1.0 if weight is None else float(weight[0, 0])) / table.count
        ((coef, level), *_), origin, _ = refit.outcome(grid._replace(l2=grid.l2 / (1 - share)))
        errors[int(row)] = ((x if origin is None else x - origin) @ coef + (level - y))[:, 0, :]
    return errors


@kernel
def _average(backend: Backend, errors: Array, shares: Array, per_target: bool) -> Errors:
    xp, squares = backend.xp, errors * errors
    if not per_target and squares.shape[-1] > 1:
        squares = xp.mean(squares, axis=-1, keepdims=True)
    flat = xp.reshape(squares, (squares.shape[0], -1))
    return Errors(
        *[xp.reshape(shares.mT @ part, squares.shape[1:]) for part in (flat, flat * flat)]
    )


def _in_users_units(table: Table, errors: Array) -> Array:
    return errors if table.unit is None else errors * table.backend.cast(table.unit.y, errors.dtype)


@kernel
def _saturated(problem: Problem, spectrum: Spectrum, strengths: Array) -> tuple[Array, Array]:
    """U spans all rows here, so both parts of the ratio are sums in which nothing cancels."""
    backend, xp, (_, y, share, _, u, values, _) = problem.backend, problem.backend.xp, spectrum
    if u.shape[-1] < u.shape[-2]:  # with one row more than features, one direction is left
        last = backend.svd(backend.eye(u.shape[-2], u.dtype) - u @ u.mT)[0][:, :1]
        u, values = xp.concat([u, last], axis=-1), xp.concat([values, 0 * values[:1, :]])
    if problem.table.intercept:
        u = u - share @ (share.mT @ u)
    squares = values * values
    least = xp.min(xp.where(values > 0, squares, xp.inf)) * backend.eps(u.dtype) ** 0.75
    strengths = xp.maximum(strengths, xp.where(xp.isfinite(least), least, 1.0))
    kept = strengths / (squares + strengths)
    errors = backend.divide(
        backend.matmul(u, kept * (u.mT @ y)), share * backend.matmul(u * u, kept)
    )
    return _in_users_units(problem.table, -backend.moveaxis(errors, 0, 1)), share * share
