"""`xpfit.cross_validate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Unpack, overload

import numpy as np

from xpfit._backend import map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._errors import warn
from xpfit._features.design import Features
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_flag
from xpfit._model.assembly import assemble
from xpfit._model.keywords import GridKeywords, HostArray, Missing
from xpfit._model.result import Fit
from xpfit._model.scoring import mean_squares, model_of
from xpfit._model.sources import Source, open_source, read_shared_penalty
from xpfit._progress import track
from xpfit._rows.summary import Summary
from xpfit._rows.table import Table
from xpfit._selection.folds import Folds, is_list_of_splits
from xpfit._selection.grid import Grid, read_grid
from xpfit._selection.loo import LeaveOneOut, precise_summary
from xpfit._selection.path import grid_arrays
from xpfit._selection.sweep import sweep
from xpfit._solvers.problem import Outcome
from xpfit._types import A, Array

#: An automatic grid depends on the data, whose summary saves it a pass.
MakeGrid = Callable[[Summary | None], Grid]


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Generic[A]):
    """The error at each point of a grid, and the fits chosen by it, refitted on all rows.

    Attributes
    ----------
    l1, l2
        The penalties of each point.
    errors, stderr
        The mean over folds of the mean squared error, and its standard error: (points,), or
        (points, k) with `per_target`.
    fold_errors
        (folds, *errors.shape), or None for leave-one-out.
    best, best_index
        The fit with the least error, and its point. With `per_target`, one point per target.
    one_se, one_se_index
        The most heavily penalised fit whose error is within one standard error of the least.
    at_edge
        Whether a best point lies at an end of the grid, so that a better one may lie beyond.

    Examples
    --------
    >>> X, y = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [0.0, 2.0, 1.0, 4.0, 3.0, 6.0]
    >>> search = cross_validate(X, y, l2_grid=[100.0, 1.0, 0.0], folds="loo")
    >>> search.best_index, search.at_edge
    (2, False)
    """

    l1: A
    l2: A
    errors: A
    stderr: A
    fold_errors: A | None
    best: Fit[A]
    best_index: Any
    one_se: Fit[A]
    one_se_index: Any
    at_edge: bool

    def __repr__(self) -> str:
        edge = ", at the edge of the grid" * self.at_edge
        return f"CrossValidation({self.errors.shape[0]} points, best_index={self.best_index}{edge})"


class _Keywords(GridKeywords, total=False):
    folds: Any
    groups: Any
    per_target: bool


@overload
def cross_validate(X: A, y: Any = None, **options: Unpack[_Keywords]) -> CrossValidation[A]: ...  # type: ignore[overload-overlap]
@overload
def cross_validate(
    X: object, y: Any = None, **options: Unpack[_Keywords]
) -> CrossValidation[HostArray]: ...
def cross_validate(
    X: Any,
    y: Any = None,
    *,
    l1_grid: Any = None,
    l2_grid: Any = None,
    folds: Any = 5,
    groups: Any = None,
    per_target: bool = False,
    l1: Any = 0,
    l2: Any = 0,
    positive: bool = False,
    standardize: bool = False,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
    progress: bool | None = None,
) -> CrossValidation[Any]:
    """Choose the penalty by its error on held-out rows.

    Parameters
    ----------
    X, y
        Arrays or frames, without leading axes.
    l1_grid, l2_grid, l1, l2
        As for `path`.
    folds
        A count of consecutive, unshuffled folds; a label per row; a scikit-learn splitter, or a
        list of its (train, test) pairs; or "loo" for exact leave-one-out of ridge, which keeps
        λ = l2·Σw fixed.
    groups
        A label per row, for a splitter that takes them.
    per_target
        Choose a penalty for each target.
    positive, standardize, features, sample_weight, fit_intercept, missing, progress
        As for `fit`.

    Returns
    -------
    CrossValidation

    Raises
    ------
    ValueError
        As `path` does; and if an input requires derivatives.

    Warns
    -----
    UserWarning
        If the best point lies at an edge of the grid.

    Examples
    --------
    >>> X, y = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [0.0, 2.0, 1.0, 4.0, 3.0, 6.0]
    >>> search = cross_validate(X, y, l2_grid=[100.0, 1.0, 0.0], folds="loo")
    >>> search.best.coef.round(3)
    array([1.029])
    """
    folds = list(folds) if isinstance(folds, Iterator) else folds
    labels = folds if groups is None and not is_list_of_splits(folds) else groups
    data = (X, y, sample_weight, features, fit_intercept, missing, progress)
    with open_source(*data, "cross_validate", rows=True, labels=labels) as source:
        base = read_shared_penalty(source, l1, l2, positive, standardize)

        def make_grid(summary: Summary | None) -> Grid:
            grid = read_grid(source.table, source.design, summary, base, l1_grid, l2_grid)
            refuse_live(source.table.backend, grid, "xpfit.cross_validate")
            return grid

        result = validate(
            source, make_grid, folds, groups, check_flag("per_target", per_target), progress, l1, l2
        )
    if result.at_edge:
        warn("The best penalty lies at the edge of the grid. A wider grid may hold a better one.")
    return result


def validate(
    source: Source,
    make_grid: MakeGrid,
    folds: Any,
    groups: Any,
    per_target: bool,
    progress: bool | None,
    l1: Any = 0,
    l2: Any = 0,
) -> CrossValidation[Any]:
    table, flat, backend = source.table, source.flat, source.table.backend
    if isinstance(folds, str) and folds == "loo":
        trials = _leave_one_out(source, make_grid, per_target)
    else:
        splits = Folds(table, source.design, folds, groups)
        trials = _by_folds(source, make_grid, splits, per_target, progress)
    grid, errors, each = trials.grid, trials.errors, trials.each
    stderr = backend.xp.sqrt(backend.at_least(trials.variance, 0.0) / max(1, trials.folds - 1))
    best, simplest = _choose(grid, backend.to_host(errors), backend.to_host(stderr))
    best_fit, simplest_fit = _refit(source, trials, best, simplest)

    def public(array: Array) -> Array:
        return backend.cast(array if per_target and not flat else array[..., 0], table.precision)

    def index(chosen: Any) -> Any:
        return chosen if per_target and not flat else int(chosen[0])

    return CrossValidation(
        *grid_arrays(table, grid, l1, l2),
        public(errors),
        public(stderr),
        None if each is None else public(each),
        best_fit,
        index(best),
        simplest_fit,
        index(simplest),
        any(_is_at_edge(values, best) for values in (grid.l1, grid.l2)),
    )


class _Trials(NamedTuple):
    grid: Grid
    folds: int
    #: The mean and the variance over the folds, (points, k), and the error of each if it is kept.
    errors: Array
    variance: Array
    each: Array
    #: The fits on all rows at some points, which are in rising order.
    refit: Callable[[Any], Outcome]


def _leave_one_out(source: Source, make_grid: MakeGrid, per_target: bool) -> _Trials:
    table, design = source.table, source.design
    summary = precise_summary(table, design)
    grid = make_grid(summary)
    if not grid.is_plain_ridge:
        raise ValueError('folds="loo" takes l2_grid alone. Use a count of folds.')
    if table.count < 2:
        raise ValueError('folds="loo" needs at least two rows, but there is 1 sample.')
    left_out = LeaveOneOut(table, design, summary, grid)
    mean, square = left_out.mean_errors(per_target)
    return _Trials(grid, table.count, mean, square - mean * mean, None, left_out.outcome)


def _by_folds(
    source: Source, make_grid: MakeGrid, splits: Folds, per_target: bool, progress: bool | None
) -> _Trials:
    table, design = source.table, source.design
    backend, xp = table.backend, table.backend.xp
    summary, count = splits.summary(), len(splits)
    grid = make_grid(summary)
    # The many small steps of a lasso path are shared among the folds, as a stack.
    pairs = track(splits, count, "fold", backend, progress) if grid.is_smooth else splits.stacked()
    parts = []
    for train, test in pairs:
        outcome = sweep(train._replace(only_scored=True), design, None, grid, progress)
        squares = mean_squares(test, model_of(outcome, design))
        parts.append(xp.reshape(squares, (squares.shape[0], -1, squares.shape[-1])))
    each = backend.moveaxis(xp.concat(parts, axis=1), 1, 0)
    each = each if per_target else xp.mean(each, axis=-1, keepdims=True)

    def refit(points: Any) -> Outcome:
        return sweep(table, design, summary, grid.select(points))

    return _Trials(grid, count, xp.mean(each, axis=0), xp.var(each, axis=0), each, refit)


def _refit(source: Source, trials: _Trials, best: Any, simplest: Any) -> tuple[Fit[Any], Fit[Any]]:
    """The fits on all rows for two choices of points. Each point is solved once."""
    points = np.flatnonzero(np.bincount(np.concatenate([best, simplest])))
    outcome = trials.refit(points)

    def fit_at(chosen: Any) -> Fit[Any]:
        picked = _pick(source.table, outcome, np.searchsorted(points, chosen))
        return assemble(source.table, source.design, source.flat, picked, source.nobs())

    first = fit_at(best)
    return first, first if np.array_equal(best, simplest) else fit_at(simplest)


def _choose(grid: Grid, errors: Any, stderr: Any) -> tuple[Any, Any]:
    """For each column of `errors`, its best point and its one-standard-error point."""
    if not np.isfinite(errors).all():
        raise ValueError("The squared errors are beyond the range of the type. Rescale y.")
    best, columns = errors.argmin(axis=0), np.arange(errors.shape[1])
    heaviness = np.argsort(np.lexsort((grid.l2, grid.l1)))[:, None]
    within = errors <= errors[best, columns] + stderr[best, columns]
    return best, np.where(within, heaviness, -1).argmax(axis=0)


def _is_at_edge(values: Any, best: Any) -> bool:
    ends = [end for end in (values.min(), values.max()) if end > 0]  # nothing lies beyond zero
    return bool(values.min() < values.max() and any((values[best] == end).any() for end in ends))


def _pick(table: Table, outcome: Outcome, slots: Any) -> Outcome:
    """For each target, the grid point in its slot."""
    backend, xp, (solution, origin, penalty) = table.backend, table.backend.xp, outcome
    index = backend.from_host(slots[None, None, :])

    def pick(stack: Array) -> Array:
        return backend.gather(stack, index, 0)[0, ...]

    solution = map_arrays(pick, broadcast_batch(backend, solution, solution.plane.coef.shape[:1]))
    flags = solution._replace(
        rank=xp.min(solution.rank, axis=-1, keepdims=True),
        steps=None if solution.steps is None else xp.max(solution.steps, axis=-1, keepdims=True),
        converged=None
        if solution.converged is None
        else backend.all_per_problem(solution.converged),
    )
    return Outcome(flags, origin, map_arrays(pick, penalty))
