"""Leave-one-out errors of ridge, without refitting: each is the residual over 1 − leverage."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._features.design import Design
from xpfit._model.scoring import mean_squares, model_of
from xpfit._rows.summary import merge_all, stand_in, summarise
from xpfit._rows.table import Block, Table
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


def leave_one_out(
    table: Table, design: Design, ridge: Ridge, grid: Grid, per_target: bool
) -> Errors:
    """`ridge` is the table's decomposition, or its stand-in's."""
    backend, problem = table.backend, ridge.problem
    strengths = backend.place(grid.l2[:, None, None], backend.wide)
    if table.rows <= table.width + 1:
        return _saturated(problem, ridge.spectrum, strengths, per_target)
    rows = table._replace(unit=problem.table.unit, centre=problem.table.centre).widened()
    errors, steep = _tall(rows, problem, ridge.spectrum, strengths, per_target)
    if not backend.any(steep):
        return errors

    # So near to leverage one, both parts of the ratio are rounding. Those few rows are refitted.
    flags = backend.to_host(_find_steep(rows, problem, ridge.spectrum, strengths))[:, 0]
    weights = np.ones(table.rows)
    if table.weights is not None:
        weights = backend.to_host(backend.cast(table.weights, backend.wide) / table.mean_weight)[
            :, 0
        ]
    special, bulk = np.flatnonzero(flags), np.flatnonzero(~flags & (weights > 0))
    common = [summarise(table.part(bulk), design)] if len(bulk) else []
    for row in special:
        rest, share = special[special != row], float(weights[row] / weights.sum())
        summary = merge_all(
            backend, [*common, summarise(table.part(rest), design)] if len(rest) else common
        )
        refit = Ridge(
            stand_in(backend, summary, table.precision, table.intercept), design, ridge.penalty
        )
        model = model_of(refit.outcome(grid._replace(l2=grid.l2 / (1 - share))), design)
        squares = backend.moveaxis(mean_squares(table.part(np.array([row])), model), 0, 1)
        shares = backend.full((1, 1), share, backend.wide)
        errors = map_arrays(
            lambda a, b: a + b, errors, _average(backend, squares, shares, per_target)
        )
    return errors


def _average(backend: Backend, squares: Array, shares: Array, per_target: bool) -> Errors:
    """`squares` is (rows, points, k)."""
    xp = backend.xp
    if not per_target and squares.shape[-1] > 1:
        squares = xp.mean(squares, axis=-1, keepdims=True)
    flat = xp.reshape(squares, (squares.shape[0], -1))
    return Errors(
        *[xp.reshape(shares.mT @ part, squares.shape[1:]) for part in (flat, flat * flat)]
    )


def _squared(problem: Problem, errors: Array) -> Array:
    unit = problem.table.unit
    errors = errors if unit is None else errors * problem.backend.cast(unit.y, errors.dtype)
    return errors * errors


def _slack(
    table: Table, problem: Problem, spectrum: Spectrum, strengths: Array, block: Block
) -> tuple[Array, ...]:
    """1 − leverage for each row and point, which rows come too near one, and the rows' shares."""
    backend, xp, values = table.backend, table.backend.xp, spectrum.values
    basis = spectrum.scale * spectrum.v
    along = block.x @ basis - problem.moments.mean_x @ basis
    inverse = xp.where(
        values > 0, backend.divide(1.0, values * values + strengths[:, :, 0].mT), 0.0
    )
    shares = block.weighted(xp.ones_like(along[:, :1])) / table.present
    slack = 1 - shares * ((along * along) @ inverse + float(table.intercept))
    return (
        slack,
        xp.min(slack, axis=-1, keepdims=True) < backend.eps(table.precision) ** 0.25,
        shares,
    )


@kernel
def _tall(
    table: Table, problem: Problem, spectrum: Spectrum, strengths: Array, per_target: bool
) -> tuple[Errors, Array]:
    backend, xp = table.backend, table.backend.xp
    planes = ridge_solutions(problem, spectrum, strengths).plane
    coef, level = [xp.reshape(backend.moveaxis(part, 0, 1), (part.shape[1], -1)) for part in planes]

    def sums(block: Block) -> tuple[Errors, Array]:
        slack, steep, shares = _slack(table, problem, spectrum, strengths, block)
        errors = xp.reshape(block.x @ coef, (*slack.shape, -1))
        errors += xp.reshape(level, errors.shape[1:])
        errors -= block.y[:, None, :]
        errors *= xp.where(steep, 0.0, 1 / slack)[:, :, None]
        return _average(backend, _squared(problem, errors), shares, per_target), backend.total(
            backend.cast(steep, slack.dtype)
        )

    size = max(256, 2**19 // (coef.shape[-1] + table.width))
    errors, steep = backend.reduce_blocks(
        lambda start, count: sums(table.block(start, count)), table.rows, size
    )
    return errors, steep > 0


@kernel
def _find_steep(table: Table, problem: Problem, spectrum: Spectrum, strengths: Array) -> Array:
    return table.map(lambda block: _slack(table, problem, spectrum, strengths, block)[1])


@kernel
def _saturated(problem: Problem, spectrum: Spectrum, strengths: Array, per_target: bool) -> Errors:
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
    return _average(
        backend, _squared(problem, backend.moveaxis(errors, 0, 1)), share * share, per_target
    )
