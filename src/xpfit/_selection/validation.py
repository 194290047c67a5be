"""`xpfit.cross_validate`."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from xpfit._backend import Backend, map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._data.chunks import is_stream
from xpfit._data.joining import joined_if_vast
from xpfit._data.spec import Features
from xpfit._errors import warn
from xpfit._formula.arguments import takes_formula
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_choice, check_count, check_flag
from xpfit._model.assembly import assemble
from xpfit._model.keywords import GridKeywords, Missing, NumpyResult
from xpfit._model.observations import Observations, RowOptions, is_in_memory, observe, summarised
from xpfit._model.result import Fit
from xpfit._objective.penalty import Grid
from xpfit._progress import track
from xpfit._selection.folds import Folds, RowFolds, StreamedFolds
from xpfit._selection.grid import grid_arrays, read_grid, require_grid
from xpfit._selection.held_out import held_out_errors
from xpfit._selection.loo import LeaveOneOut, for_leverages
from xpfit._selection.splits import is_list_of_splits
from xpfit._solvers.base import Outcome, across_targets
from xpfit._solvers.path import solve_path
from xpfit._solvers.pipeline import minimise
from xpfit._stats.moments import Moments, add_up
from xpfit._stats.sample import Sample
from xpfit._stats.streaming import moments_of_stream
from xpfit._types import Array, HostArray, Native, given

#: An automatic grid depends on the data, whose summary saves it a pass.
MakeGrid = Callable[[Sample], Grid]


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation[A: Native]:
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
def cross_validate[A: Native](  # type: ignore[overload-overlap]
    X: A, y: Any = None, **options: Unpack[_Keywords]
) -> CrossValidation[A]: ...
@overload
def cross_validate(
    X: object, y: Any = None, **options: Unpack[_Keywords]
) -> CrossValidation[NumpyResult]: ...
@takes_formula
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
    bounds: tuple[Any, Any] | None = None,
) -> CrossValidation[Any]:
    """Choose the penalty by its error on held-out rows.

    Parameters
    ----------
    X, y
        As for `fit`, without leading axes and not moments. Chunks and Dask blocks are read once.
    l1_grid, l2_grid, l1, l2
        As for `path`.
    folds
        A count of consecutive, unshuffled folds; a label per row; a scikit-learn splitter, or a
        list of its (train, test) pairs; or "loo" for exact leave-one-out of ridge, which keeps
        λ = l2·Σw fixed. Chunks and Dask blocks take only a count: chunk i goes to fold i % folds.
    groups
        A label per row, for a splitter that takes them.
    per_target
        Choose a penalty for each target.
    positive, standardize, features, sample_weight, fit_intercept, missing, progress, bounds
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
    require_grid(l1_grid, l2_grid)
    folds = list(folds) if isinstance(folds, Iterator) else folds
    per_target = check_flag("per_target", per_target)
    options = RowOptions(features, fit_intercept, missing, progress)
    with _observe(X, y, sample_weight, options, folds, groups) as (observed, folds):
        fixed = observed.read_penalty(l1, l2, positive, standardize, bounds)

        def make_grid(sample: Sample) -> Grid:
            grid = read_grid(sample, fixed, l1_grid, l2_grid)
            refuse_live(sample.backend, grid, "xpfit.cross_validate")
            return grid

        trials = try_grid(observed.sample, make_grid, folds, groups, per_target, progress)
        result = choose(
            observed, trials, per_target, grid_arrays(observed.sample, trials.grid, fixed, l1, l2)
        )
    if result.at_edge:
        warn("The best penalty lies at the edge of the grid. A wider grid may hold a better one.")
    return result


@contextmanager
def _observe(
    X: Any, y: Any, weights: Any, options: RowOptions, folds: Any, groups: Any
) -> Iterator[tuple[Observations, Any]]:
    """The observations, and the folds. Those of a stream must be made as it is read."""
    if (
        is_stream(X, y)
        and weights is None
        and groups is None
        and isinstance(folds, numbers.Integral)
    ):
        (X, y, weights), chunk_numbers = joined_if_vast(X)
        if chunk_numbers is not None:
            count = check_count("folds", folds, least=2)
            _check_filled(len(np.unique(folds := chunk_numbers % count)), count)
    if is_in_memory(X, y):
        labels = folds if groups is None and not is_list_of_splits(folds) else groups
        with observe("xpfit.cross_validate", X, y, weights, options, True, labels) as observed:
            yield observed, folds
        return
    intercept = check_flag("fit_intercept", options.intercept)
    parts = _moments_by_fold(X, y, weights, options, folds, groups)
    observed = summarised(add_up(parts), intercept, X, options.missing)
    with observed.sample.backend.full_precision():
        yield observed, StreamedFolds(observed.sample, parts)


def _moments_by_fold(
    X: Any, y: Any, weights: Any, options: RowOptions, folds: Any, groups: Any
) -> list[Moments]:
    features, _, missing, progress, _ = options
    if isinstance(X, Moments):
        raise TypeError("xpfit.cross_validate needs the rows or their chunks, not moments.")
    if groups is not None or not isinstance(folds, numbers.Integral):
        raise TypeError(
            "Chunks and Dask blocks are read once, so folds must be a count, without groups: "
            "chunk i goes to fold i % folds."
        )
    count = check_count("folds", folds, least=2)
    check_choice("missing", missing, ("raise", "drop"))
    parts = moments_of_stream(X, y, weights, features, missing, progress, count)
    _check_filled(sum(part.count > 0 for part in parts), count)
    return parts


def _check_filled(filled: int, count: int) -> None:
    if filled < count:
        raise ValueError(
            f"Only {filled} of the {count} folds have rows. Chunk i goes to fold i % folds, so take "
            "fewer folds or smaller chunks. A generator that was read before is empty."
        )


class Trials(NamedTuple):
    grid: Grid
    n_folds: int
    #: The mean and the variance over the folds, (points, k), and the error of each if it is kept.
    errors: Array
    variance: Array
    each: Array | None
    #: The fit on all rows, from a point for each target or one for all.
    refit: Callable[[HostArray], Outcome]


def try_grid(
    sample: Sample,
    make_grid: MakeGrid,
    folds: Any,
    groups: Any = None,
    per_target: bool = False,
    progress: bool | None = False,
) -> Trials:
    if groups is not None and (isinstance(folds, str) or not hasattr(folds, "split")):
        raise ValueError("groups is for a splitter. To make each group a fold, pass it as folds.")
    if isinstance(folds, str) and folds == "loo":
        return _leave_one_out(for_leverages(sample), make_grid, per_target)
    backend, xp = sample.backend, sample.backend.xp
    splits = folds if isinstance(folds, Folds) else RowFolds(sample, folds, groups)
    whole, parts = splits.whole(), []
    grid = make_grid(whole)
    # The many small steps of a lasso path are shared among the folds, as a batch.
    pairs = (
        track(splits, len(splits), "fold", backend, progress)
        if grid.is_smooth
        else splits.stacked()
    )
    for train, test in pairs:
        squares = held_out_errors(train, test, grid, progress)
        parts.append(xp.reshape(squares, (squares.shape[0], -1, squares.shape[-1])))
    each = backend.moveaxis(xp.concat(parts, axis=1), 1, 0)
    each = each if per_target else xp.mean(each, axis=-1, keepdims=True)
    moments = xp.mean(each, axis=0), xp.var(each, axis=0)

    def refit(chosen: HostArray) -> Outcome:
        if grid.is_smooth or grid.l1[chosen].all():
            return minimise(whole, grid.per_target(backend, chosen))
        # Targets without l1 need the solver that gives the shortest solution, which a path picks.
        return _by_points(backend, lambda points: solve_path(whole, grid.take(points)), chosen)

    return Trials(grid, len(splits), *moments, each, refit)


def _leave_one_out(sample: Sample, make_grid: MakeGrid, per_target: bool) -> Trials:
    grid, count = make_grid(sample), sample.dataset.count()
    if not grid.is_smooth or not sample.backend.all(given(grid.pattern.l2) == 1):
        raise ValueError(
            'folds="loo" takes l2_grid alone, with no l1 or bounds. Use a count of folds.'
        )
    if count < 2:
        raise ValueError('folds="loo" needs at least two rows, but there is 1 sample.')
    left_out = LeaveOneOut(sample, grid)
    mean, square = left_out.mean_errors(per_target)
    refit = functools.partial(_by_points, sample.backend, left_out.outcome)
    return Trials(grid, count, mean, square - mean * mean, None, refit)


def choose(
    observed: Observations, trials: Trials, per_target: bool, penalties: tuple[Any, Any]
) -> CrossValidation[Any]:
    """`penalties` are the l1 and the l2 to report."""
    backend, is_apart = observed.sample.backend, per_target and not observed.flat
    stderr = backend.xp.sqrt(backend.at_least(trials.variance, 0.0) / max(1, trials.n_folds - 1))
    best, simplest = _choose(trials.grid, backend.to_host(trials.errors), backend.to_host(stderr))

    def public(array: Array) -> Array:
        return backend.cast(array if is_apart else array[..., 0], observed.sample.precision.result)

    def fit_at(chosen: HostArray) -> tuple[Fit[Any], Any]:
        fit = assemble(observed, trials.refit(chosen))
        return fit, chosen if is_apart else int(chosen[0])

    first = fit_at(best)
    return CrossValidation(
        *penalties,
        public(trials.errors),
        public(stderr),
        None if trials.each is None else public(trials.each),
        *first,
        *(first if np.array_equal(best, simplest) else fit_at(simplest)),
        any(_is_at_edge(values, best) for values in trials.grid[:2]),
    )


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


def _by_points(
    backend: Backend, solve: Callable[[HostArray], Outcome], chosen: HostArray
) -> Outcome:
    """Each point that is chosen is solved once, for all targets, and each target takes its own."""
    points, slots = np.unique(chosen, return_inverse=True)
    solution, origin, penalty = solve(points)
    index = backend.from_host(slots[None, None, :])

    def pick(stack: Array) -> Array:
        return backend.gather(stack, index, 0)[0, ...]

    solution = map_arrays(pick, broadcast_batch(backend, solution, solution.params.coef.shape[:1]))
    return Outcome(across_targets(backend, solution, -1, True), origin, map_arrays(pick, penalty))
