"""The held-out errors of a fold at every point of a grid.

For ridge, each point's coefficients are one basis times that point's filtered targets. So the test
rows are taken into that basis once, and no coefficient is formed. With many targets, or many more
features than rows, those would be most of the work.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel
from xpfit._backend.batches import count_per_block, in_order
from xpfit._data.dataset import Dataset
from xpfit._linalg.tolerances import MAX_CONTRACTION
from xpfit._model import tally
from xpfit._model.prediction import Model, about_anchor, model_of
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import ridge_path
from xpfit._solvers.exact.ridge_forms import DualForm, NormalForm
from xpfit._solvers.lost_terms import check_terms
from xpfit._solvers.path import solve_path
from xpfit._solvers.pipeline import scale_problem
from xpfit._solvers.select import iterates
from xpfit._stats.row_operator import centred_rows
from xpfit._stats.sample import Sample
from xpfit._types import Array, given


def held_out_errors(train: Sample, test: Sample, grid: Grid, progress: bool | None) -> Array:
    """The mean squared errors, with the points along a first axis."""
    errors = _without_coefficients(train, test, grid) if grid.is_smooth else None
    if errors is not None:
        return errors
    model = model_of(solve_path(train, grid, progress), train.spec)
    if test.data is None:
        return _from_summary(test, model)
    return tally.of_errors(test.dataset, model).squares


@kernel
def _from_summary(test: Sample, model: Model) -> Array:
    """The variance of the errors, and the square of their mean."""
    backend, summary = test.backend, given(test.summary)
    origin, params = about_anchor(test.precision, model)
    (x_shift, y_shift), (mean_x, mean_y) = summary.sides(summary.shift), summary.sides(summary.mean)
    coef, offset = backend.upcast(params.coef), x_shift if origin is None else x_shift - origin
    mean = (offset + mean_x) @ coef + (backend.upcast(params.centred_intercept) - y_shift) - mean_y
    return summary.factor.residual_square(backend, coef) + mean * mean


def _without_coefficients(train: Sample, test: Sample, grid: Grid) -> Array | None:
    """None unless one factorisation serves many points, and is accurate without refinement."""
    backend, is_dual = train.backend, train.dims.is_wide
    has_minimum_norm = is_dual and not grid.l2.all()
    if len(grid.l2) < ridge_path.FEWEST_PROBLEMS or has_minimum_norm or iterates(train.dims):
        return None
    train = train.upcast()
    if train.data and is_dual:
        train = train._replace(data=train.data.apply(Dataset.materialised))
    pattern = grid.pattern._replace(l1=None)
    problem, _ = scale_problem(train, train.statistics(gram=not is_dual), pattern)
    check_terms(problem, train.spec)
    penalties = grid._replace(pattern=problem.penalty).stacked(backend, 0)
    family = ridge_path.as_family(problem._replace(penalty=penalties), is_dual)
    if family is None or problem.coordinates.x_scale is not None:
        return None

    tolerance = train.precision.tolerance
    rows, parts, positions = _test_rows(problem, test), [], []
    for band in ridge_path.bands(family, MAX_CONTRACTION, tolerance / 2):
        if band.form.is_qr or not backend.all(band.form.factorization.error < tolerance):
            return None
        parts.append(_of_band(band.form, rows))
        positions.append(band.positions)
    return in_order(backend, parts, positions)


class _TestRows(NamedTuple):
    """About the training means, and weighted so that ‖x·coef − y‖² + rest² is the mean square."""

    x: Array
    y: Array
    rest: Array


@kernel
def _test_rows(problem: Problem, test: Sample) -> _TestRows:
    backend, stats, coordinates = problem.backend, problem.stats, problem.coordinates
    if test.summary is None:
        rows = centred_rows(test.dataset.in_coordinates(coordinates), intercept=False)
        roots = backend.xp.sqrt(rows.weights)
        x, y = rows.x - stats.mean_x, rows.y - stats.mean_y
        return _TestRows(roots * x, roots * y, 0 * stats.mean_y)
    summary, (r, c, rest) = test.summary, test.summary.factor
    (x_shift, y_shift), (mean_x, mean_y) = summary.sides(summary.shift), summary.sides(summary.mean)
    # The distance between the means is one more row.
    x = (x_shift - coordinates.x_origin) + (mean_x - stats.mean_x)
    y = (y_shift - coordinates.y_origin) + (mean_y - stats.mean_y)
    return _TestRows(backend.concat([r, x], -2), backend.concat([c, y], -2), rest)


def _of_band(form: NormalForm | DualForm, rows: _TestRows) -> Array:
    backend, filters = form.problem.backend, given(form.factorization.filters)
    x, targets = _in_basis(form.problem, form, rows.x)
    at_once = count_per_block(backend, max(x.shape) * targets.shape[-1])
    rows, count = rows._replace(x=x), filters.shape[0]
    groups = [filters[at : min(at + at_once, count), ...] for at in range(0, count, at_once)]
    parts = [_mean_squares(backend, rows, targets, group) for group in groups]
    return backend.xp.concat(parts)


@kernel
def _in_basis(problem: Problem, form: NormalForm | DualForm, x: Array) -> tuple[Array, Array]:
    """The test rows and the training targets."""
    root = form.factorization.root
    if isinstance(form, NormalForm):
        return x @ root, root.mT @ problem.stats.xy
    kernel_rows = problem.operator.matvec(form.system.scale**2 * x.mT).mT
    return kernel_rows @ root, root.mT @ problem.operator.targets()


@kernel
def _mean_squares(backend: Backend, rows: _TestRows, targets: Array, filters: Array) -> Array:
    misses = backend.products.matmul(rows.x, filters * targets) - rows.y
    return backend.sum(misses * misses) + rows.rest**2
