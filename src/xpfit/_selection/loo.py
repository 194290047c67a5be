"""Leave-one-out errors of ridge, without refitting.

With hᵢ the leverage of row i and rᵢ its residual in the fit on all rows, the error of the fit
without it is rᵢ / (1 − hᵢ). One set of factorisations gives the leverages at every penalty.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import count_per_block, take_problems
from xpfit._data.dataset import Dataset, in_memory
from xpfit._inputs.limits import check_size
from xpfit._linalg.factorization import Factorization
from xpfit._linalg.tolerances import surely_rounding
from xpfit._matrix import RowRange, Rows
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem
from xpfit._solvers.base import Outcome
from xpfit._solvers.exact import ridge_path
from xpfit._solvers.exact.dual_system import DualSystem
from xpfit._solvers.exact.ridge_forms import DualForm
from xpfit._solvers.lost_terms import check_summarised_terms, check_terms, counts_in
from xpfit._solvers.pipeline import in_users_units, minimise, scale_problem
from xpfit._solvers.select import leverages_need_dual
from xpfit._stats.sample import Sample
from xpfit._stats.summarise import summarise
from xpfit._stats.summary import merge_all
from xpfit._types import Array, HostArray, given

#: Fewer rows at a time would make slow products, unless the columns are fewer still.
_FEWEST_ROWS = 64


class Errors(NamedTuple):
    """Weighted means over the rows, (points, k), of the squared errors and of their squares.

    Unless the targets are kept apart, they are averaged before the second is taken.
    """

    mean: Array
    square: Array


class _Part(NamedTuple):
    """Some rows, by their numbers. A row may be in two parts, and zero in one."""

    rows: HostArray
    #: (rows, points, k): the prediction without that row, less its target.
    errors: Array
    #: The rows' shares of the weight.
    shares: Array


def for_leverages(sample: Sample) -> Sample:
    """Leverages near one need all the digits that the device has."""
    side = min(sample.dims.n_rows, sample.dims.n_features)
    check_size(sample.backend, side**2, "Leave-one-out", "Use a count of folds")
    wider = Sample.of(sample.dataset.upcast(), sample.spec, sample.intercept)
    return wider._replace(stats=wider.statistics(gram=not leverages_need_dual(wider)))


class LeaveOneOut:
    """A sample from `for_leverages` that is factored once, for a grid of l2."""

    def __init__(self, sample: Sample, grid: Grid) -> None:
        backend, is_dual = sample.backend, leverages_need_dual(sample)
        data = sample.dataset
        self._data: Dataset = data.materialised() if is_dual else data
        self._sample = sample = sample._replace(data=self._data)
        pattern = grid.pattern._replace(l1=None)
        problem, users_pattern = scale_problem(sample, sample.statistics(gram=not is_dual), pattern)
        check_terms(problem, sample.spec)
        self._penalty = grid._replace(pattern=users_pattern).stacked(backend, 0)
        problems = problem._replace(
            penalty=grid._replace(pattern=problem.penalty).stacked(backend, 0)
        )
        self._family = ridge_path.Family(problems, grid.l2, given(problem.penalty.l2), is_dual)

        # No refinement mends a leverage, so each factorisation must have two thirds of the digits.
        max_error = backend.accum_eps ** (2 / 3)
        self._bands = list(ridge_path.bands(self._family, max_error, max_error))
        in_band_order = np.concatenate([band.positions for band in self._bands])
        self._places = backend.from_host(np.argsort(in_band_order))
        self._unrefined = None
        if not is_dual:
            points = np.arange(len(grid.l2))
            self._unrefined = ridge_path.solve_bands(
                self._family, self._bands, points, refine=False
            )

    def outcome(self, points: HostArray) -> Outcome:
        """The fits on all rows at these points, which are in rising order."""
        problem, backend = self._family.problem, self._data.backend
        parts = self._penalty, problem.penalty, self._unrefined
        users, scaled, solution = take_problems(
            backend, parts, problem.batch, backend.from_host(points)
        )
        if solution is None or not backend.all(given(solution.converged)):
            solution = ridge_path.solve_bands(self._family, self._bands, points)
        return in_users_units(problem._replace(penalty=scaled), solution, users)

    def mean_errors(self, per_target: bool) -> Errors:
        each = (_average(self._data.backend, *part[1:], per_target) for part in self._parts())
        return functools.reduce(functools.partial(map_arrays, operator.add), each)

    def errors(self) -> HostArray:
        """Of all rows: (n, points, k)."""
        backend, dims = self._data.backend, self._data.dims
        shape = (dims.n_rows, len(self._family.strengths), dims.n_targets)
        request = "An error for each row, penalty and target"
        check_size(backend, math.prod(shape), request, "Use fewer penalties")
        errors = np.zeros(shape)
        for part in self._parts():
            errors[part.rows] += backend.to_host(part.errors)
        return errors

    def _parts(self) -> Iterator[_Part]:
        problem, backend = self._family.problem, self._data.backend
        n_rows, n_features, *_ = self._data.dims
        if self._unrefined is None:
            systems = tuple(form.system for _, form in self._bands if isinstance(form, DualForm))
            yield _Part(np.arange(n_rows), *_from_duals(problem, systems, self._places))
            return
        factorizations = tuple(form.factorization for _, form in self._bands)
        coef, centred = _side_by_side(backend, *self._unrefined.params)
        size = count_per_block(backend, coef.shape[-1] + n_features)
        size = max(size, min(_FEWEST_ROWS, n_features))
        flags = []
        for start in range(0, n_rows, size):
            numbers = np.arange(start, min(start + size, n_rows))
            rows = (
                RowRange(start, len(numbers))
                if backend.sizes.has_views
                else backend.from_host(numbers)
            )
            errors, shares, is_steep = _ratios(
                problem, rows, factorizations, self._places, coef, centred
            )
            flags.append(is_steep)
            yield _Part(numbers, errors, shares)
        if len(steep := np.flatnonzero(np.concatenate([backend.to_host(one) for one in flags]))):
            yield from self._refitted(steep)

    def _refitted(self, steep: HostArray) -> Iterator[_Part]:
        """Near leverage one, both parts of the ratio are rounding. At most d + 1 rows can be there."""
        data, spec, backend = self._data, self._sample.spec, self._data.backend
        bulk = np.setdiff1d(np.flatnonzero(data.present_rows()), steep)
        common = [summarise(data.part(bulk), spec)] if len(bulk) else []
        for row in steep:
            rest = steep[steep != row]
            parts = [*common, summarise(data.part(rest), spec)] if len(rest) else common
            others = self._sample.summarised_as(merge_all(backend, parts))
            check_summarised_terms(others, counts_in(data, np.union1d(bulk, rest)))
            block = data.block(backend.from_host(np.array([row])))
            share = (1.0 if block.weights is None else float(block.weights[0, 0])) / data.count()
            penalty = self._penalty._replace(l2=given(self._penalty.l2) / (1 - share))
            ((coef, centred), *_), origin, _ = minimise(others, penalty)
            errors = (block.x if origin is None else block.x - origin) @ coef + (centred - block.y)
            yield _Part([row], backend.moveaxis(errors, 0, 1), backend.full((1, 1), share))


@kernel
def _side_by_side(backend: Backend, coef: Array, centred: Array) -> tuple[Array, Array]:
    """The points' coefficients as the columns of one matrix, and their intercepts as (points, k)."""
    return backend.xp.reshape(backend.moveaxis(coef, 0, 1), (coef.shape[1], -1)), centred[:, 0, :]


@kernel
def _ratios(
    problem: Problem,
    rows: Rows,
    factorizations: tuple[Factorization, ...],
    places: Array,
    coef: Array,
    centred: Array,
) -> tuple[Array, Array, Array]:
    """The errors and the shares of some rows, and which are too near leverage one to tell."""
    backend, xp, data = problem.backend, problem.backend.xp, in_memory(problem.rows)
    block = data.block(rows)

    def distances(factorization: Factorization) -> Array:
        along = block.X.matvec(backend, factorization.root)
        along -= problem.stats.mean_x @ factorization.root
        along *= along
        return along @ _filters(backend, factorization)

    each = [distances(one) for one in factorizations]
    room = each[0] if len(each) == 1 else xp.take(xp.concat(each, axis=-1), places, axis=-1)
    shares = block.weighted(xp.ones_like(room[:, :1])) / data.n_samples
    # The squared distances become 1 − leverage, in place, since there is one for every point.
    room += float(problem.stats.intercept)
    room *= -shares
    room += 1
    # There the rounding of a leverage would cost more than half of its digits.
    limit = xp.sqrt(functools.reduce(xp.maximum, [xp.max(one.error) for one in factorizations]))
    is_steep = xp.min(room, axis=-1) < limit
    errors = xp.reshape(block.X.matvec(backend, coef), (*room.shape, -1))
    errors += centred
    errors -= block.y[:, None, :]
    errors *= (backend.upcast(~is_steep)[:, None] / xp.where(is_steep[:, None], 1.0, room))[
        :, :, None
    ]
    return _in_users_units(problem, errors), shares, is_steep


def _filters(backend: Backend, factorization: Factorization) -> Array:
    """With a row for each column of the root, and a column for each point."""
    filters = given(factorization.filters)[:, :, 0].mT
    shape = (factorization.root.shape[-1], filters.shape[-1])
    return filters if filters.shape[0] > 1 else backend.xp.broadcast_to(filters, shape)


@kernel
def _from_duals(
    problem: Problem, systems: tuple[DualSystem, ...], places: Array
) -> tuple[Array, Array]:
    """The residual is λ·α, and 1 − leverage is λ times the diagonal of the system's inverse."""
    backend, xp = problem.backend, problem.backend.xp
    z, roots = problem.operator.targets(), problem.operator.root_weights
    centring = roots * float(problem.stats.intercept)  # the direction that the intercept takes

    def of_band(system: DualSystem) -> Array:
        root, span = system.factorization.root, system.span
        factorization = system.factorization._replace(root=root - centring @ (centring.mT @ root))
        top = factorization.solve(backend, z)
        bottom = (factorization.root**2 @ _filters(backend, factorization)).mT[:, :, None]
        if span is not None:  # outside its span, as between equal rows, the inverse is 1 / λ
            outside = 1 - backend.sum(span * span, -1) - centring * centring
            matters = outside > surely_rounding(backend.accum_eps)
            top = xp.where(matters, system.ridge * top + (z - span @ (span.mT @ z)), top)
            bottom = xp.where(matters, system.ridge * bottom + outside, bottom)
        return -backend.safe_divide(top, roots * bottom)

    errors = xp.take(xp.concat([of_band(system) for system in systems]), places, axis=0)
    return _in_users_units(problem, backend.moveaxis(errors, 0, 1)), roots * roots


@kernel
def _average(backend: Backend, errors: Array, shares: Array, per_target: bool) -> Errors:
    xp, squares = backend.xp, errors * errors
    if not per_target and squares.shape[-1] > 1:
        squares = xp.mean(squares, axis=-1, keepdims=True)
    flat = xp.reshape(squares, (squares.shape[0], -1))
    return Errors(
        *[xp.reshape(shares.mT @ part, squares.shape[1:]) for part in (flat, flat * flat)]
    )


def _in_users_units(problem: Problem, errors: Array) -> Array:
    scale = problem.coordinates.y_scale
    return errors if scale is None else errors * scale
