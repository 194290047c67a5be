"""Leave-one-out errors of ridge, without refitting: each is the residual over 1 − leverage."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import take_problems
from xpfit._features.design import Design
from xpfit._inputs.limits import check_size
from xpfit._inputs.penalty import Penalty
from xpfit._rows.summary import Summary, merge_all, stand_in, stored_eps, summarise
from xpfit._rows.table import Block, Table
from xpfit._selection.folds import summary_if_tall
from xpfit._selection.grid import Grid, unit_penalty
from xpfit._solvers import SOLVERS
from xpfit._solvers.exact import family, wide
from xpfit._solvers.exact.dual import Dual
from xpfit._solvers.exact.factor import Factor
from xpfit._solvers.pipeline import in_users_units, minimise, pose, surveyed
from xpfit._solvers.problem import Outcome, Problem
from xpfit._solvers.terms import check_stand_in, check_terms, counts_in
from xpfit._types import Array

#: Fewer rows at a time would make slow products, unless the columns are fewer still.
_LEAST_ROWS = 64


class Errors(NamedTuple):
    """Weighted means over the rows, (points, k), of the squared errors and of their squares.

    Unless the targets are kept apart, they are averaged before the second is taken.
    """

    mean: Array
    square: Array


class _Part(NamedTuple):
    """Some rows, by their numbers on the host. A row may be in two parts, and zero in one."""

    rows: Any
    #: (rows, points, k): the prediction without that row, less its target.
    errors: Array
    #: The rows' shares of the weight.
    shares: Array


def precise_summary(table: Table, design: Design) -> Summary | None:
    """Leverages near one need all the digits that the device has."""
    precise = table.widened()._replace(
        precision=table.backend.accum_dtype, stored_eps=stored_eps(table)
    )
    return summary_if_tall(precise, design)


class LeaveOneOut:
    """A table that is decomposed once, for a grid of l2. `summary` is its `precise_summary`."""

    def __init__(self, table: Table, design: Design, summary: Summary | None, grid: Grid) -> None:
        table = table.widened()
        self._table, self._design = table, design
        # With as many parameters as rows, all leverages are near one. The dual form does not mind.
        self._saturated = table.rows <= table.width + table.intercept
        self._family, self._penalty = _pose(table, design, summary, grid, self._saturated)

        # No refinement mends a leverage, so the factors must be accurate by themselves.
        most_slack = table.backend.accum_eps ** (2 / 3)
        self._bands = list(family.bands(self._family, most_slack))
        in_band_order = np.concatenate([band.members for band in self._bands])
        self._places = table.backend.from_host(np.argsort(in_band_order))
        self._unrefined = None
        if not self._saturated:
            points = np.arange(len(grid.l2))
            self._unrefined = family.solve_bands(self._family, self._bands, points, refine=False)

    def outcome(self, points: Any) -> Outcome:
        """The fits on all rows at these points, which are in rising order."""
        problem, backend = self._family.problem, self._table.backend
        penalty, solution = take_problems(
            backend, (self._penalty, self._unrefined), problem.batch, backend.from_host(points)
        )
        if solution is None or not backend.all(solution.converged):
            solution = family.solve_bands(self._family, self._bands, points)
        return Outcome(*in_users_units(problem._replace(penalty=penalty), solution), penalty)

    def mean_errors(self, per_target: bool) -> Errors:
        each = (_average(self._table.backend, *part[1:], per_target) for part in self._parts())
        return functools.reduce(functools.partial(map_arrays, operator.add), each)

    def errors(self) -> Any:
        """On the host, the errors of all rows: (n, points, k)."""
        table = self._table
        shape = (table.rows, len(self._family.strengths), table.y.shape[-1])
        request = "An error for each row, penalty and target"
        check_size(table.backend, math.prod(shape), request, "Use fewer penalties")
        errors = np.zeros(shape)
        for part in self._parts():
            errors[part.rows] += table.backend.to_host(part.errors)
        return errors

    def _parts(self) -> Iterator[_Part]:
        problem, backend, table = self._family.problem, self._table.backend, self._table
        factors = tuple(band.factor for band in self._bands)
        if self._saturated:
            yield _Part(np.arange(table.rows), *_from_duals(problem, factors, self._places))
            return
        assert self._unrefined is not None
        coef, level = _side_by_side(backend, *self._unrefined.plane)
        size = backend.sizes.block_bytes // (8 * (coef.shape[-1] + table.width))
        size = max(size, min(_LEAST_ROWS, table.width))
        flags_of_blocks = []
        for start in range(0, table.rows, size):
            rows = np.arange(start, min(start + size, table.rows))
            block = (
                problem.table.block(start, len(rows))
                if backend.sizes.has_views
                else backend.from_host(rows)
            )
            errors, shares, unsure = _ratios(problem, block, factors, self._places, coef, level)
            flags_of_blocks.append(unsure)
            yield _Part(rows, errors, shares)
        steep = np.flatnonzero(
            np.concatenate([backend.to_host(flags) for flags in flags_of_blocks])
        )
        if len(steep):
            yield from self._refitted(steep)

    def _refitted(self, steep: Any) -> Iterator[_Part]:
        """Near leverage one, both parts of the ratio are rounding. At most d + 1 rows can be there."""
        table, design, backend = self._table, self._design, self._table.backend
        bulk = np.setdiff1d(np.flatnonzero(table.present_rows()), steep)
        common = [summarise(table.part(bulk), design)] if len(bulk) else []
        for row in steep:
            rest = steep[steep != row]
            parts = [*common, summarise(table.part(rest), design)] if len(rest) else common
            others = stand_in(backend, merge_all(backend, parts), table.precision, table.intercept)
            check_stand_in(others, design, counts_in(table, np.union1d(bulk, rest)))
            x, y, weight = table.take(backend.from_host(np.array([row])))
            share = (1.0 if weight is None else float(weight[0, 0])) / table.count
            penalty = self._penalty._replace(l2=self._penalty.l2 / (1 - share))
            solution, origin, _ = minimise(others, design, penalty, SOLVERS["normal"])
            coef, level = solution.plane
            errors = (x if origin is None else x - origin) @ coef + (level - y)
            yield _Part(
                [row],
                backend.moveaxis(errors, 0, 1),
                backend.full((1, 1), share, backend.accum_dtype),
            )


def _pose(
    table: Table, design: Design, summary: Summary | None, grid: Grid, saturated: bool
) -> tuple[family.Family, Penalty]:
    """The problem at every point of the grid, and its penalties in the user's units."""
    backend, rows = table.backend, table.materialised() if saturated else table
    ones = unit_penalty(table, grid.base)._replace(l1=None)
    problem, users = pose(*surveyed(rows, design, not saturated, summary), ones, None)
    check_terms(problem, design)
    strengths, pattern = (
        backend.from_host(grid.l2[:, None, None], backend.accum_dtype),
        problem.penalty.l2,
    )
    problem = problem._replace(penalty=problem.penalty._replace(l2=strengths * pattern))
    return family.Family(problem, grid.l2, pattern), users._replace(l2=strengths * users.l2)


@kernel
def _side_by_side(backend: Backend, coef: Array, level: Array) -> tuple[Array, Array]:
    """The points' coefficients as the columns of one matrix, and their levels as (points, k)."""
    return backend.xp.reshape(backend.moveaxis(coef, 0, 1), (coef.shape[1], -1)), level[:, 0, :]


@kernel
def _ratios(
    problem: Problem,
    rows: Any,
    factors: tuple[Factor, ...],
    places: Array,
    coef: Array,
    level: Array,
) -> tuple[Array, Array, Array]:
    """The errors and shares of a block, or of the rows at an index; and which are too steep to tell."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    block = rows if isinstance(rows, Block) else table.take(rows)

    def distances(factor: Factor) -> Array:
        along = block.x @ factor.root
        along -= problem.moments.mean_x @ factor.root
        along *= along
        return along @ _scales(xp, factor)

    each = [distances(factor) for factor in factors]
    room = each[0] if len(each) == 1 else xp.take(xp.concat(each, axis=-1), places, axis=-1)
    shares = block.weighted(xp.ones_like(room[:, :1])) / table.present
    # The squared distances become 1 − leverage, in place, since there is one for every point.
    room += float(table.intercept)
    room *= -shares
    room += 1
    # There the rounding of a leverage would cost more than half of its digits.
    limit = xp.sqrt(functools.reduce(xp.maximum, [xp.max(factor.slack) for factor in factors]))
    steep = xp.min(room, axis=-1) < limit
    errors = xp.reshape(block.x @ coef, (*room.shape, -1))
    errors += level
    errors -= block.y[:, None, :]
    errors *= (backend.upcast(~steep)[:, None] / xp.where(steep[:, None], 1.0, room))[:, :, None]
    return _in_users_units(table, errors), shares, steep


def _scales(xp: Any, factor: Factor | Dual) -> Array:
    """With a row for each column of the root, and a column for each point."""
    scales = factor.scales[:, :, 0].mT
    shape = (factor.root.shape[-1], scales.shape[-1])
    return scales if scales.shape[0] > 1 else xp.broadcast_to(scales, shape)


@kernel
def _from_duals(problem: Problem, duals: tuple[Dual, ...], places: Array) -> tuple[Array, Array]:
    """The residual is λ·α, and 1 − leverage is λ times the diagonal of the system's inverse."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    y, share = wide.weighted_targets(problem, duals[0]), duals[0].share
    centring = share * float(table.intercept)  # the direction that the intercept takes

    def of_band(dual: Dual) -> Array:
        root = dual.root - centring @ (centring.mT @ dual.root)
        top = backend.products.matmul(root, dual.scales * (root.mT @ y))
        bottom = ((root * root) @ _scales(xp, dual)).mT[:, :, None]
        if dual.span is not None:  # outside its span, as between equal rows, the inverse is 1 / λ
            outside = 1 - backend.sum(dual.span * dual.span, -1) - centring * centring
            matters = outside > backend.accum_eps**0.75  # or it is only rounding
            top = xp.where(matters, dual.ridge * top + (y - dual.span @ (dual.span.mT @ y)), top)
            bottom = xp.where(matters, dual.ridge * bottom + outside, bottom)
        return -backend.safe_divide(top, share * bottom)

    errors = xp.take(xp.concat([of_band(dual) for dual in duals]), places, axis=0)
    return _in_users_units(table, backend.moveaxis(errors, 0, 1)), share * share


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
