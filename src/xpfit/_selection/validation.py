"""`xpfit.cross_validate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from xpfit._backend import map_arrays
from xpfit._errors import warn
from xpfit._features.design import Features
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_flag
from xpfit._model.result import Fit, assemble
from xpfit._model.scoring import mean_squares, model_of
from xpfit._model.sources import Missing, Source, open_source, read_shared_penalty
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
    """Choose the penalty by its error on held-out rows. Warns if the best is at the grid's edge.

    Parameters
    ----------
    l1_grid, l2_grid
        As for `path`.
    folds
        A count of consecutive, unshuffled folds; a label per row; a scikit-learn splitter, or a list
        of its (train, test) pairs; or
        "loo" for exact leave-one-out of ridge, which keeps λ = l2·Σw fixed.
    groups
        A label per row, for a splitter that takes them.
    per_target
        Choose a penalty for each target.

    The other options are those of `fit`.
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
    make_grid: Callable[[Summary | None], Grid],
    folds: Any,
    groups: Any,
    per_target: bool,
    progress: bool | None,
    l1: Any = 0,
    l2: Any = 0,
) -> CrossValidation[Any]:
    table, design, flat = source.table, source.design, source.flat
    backend, xp = table.backend, table.backend.xp
    each = None
    if isinstance(folds, str) and folds == "loo":
        summary = precise_summary(table, design)
        grid = make_grid(summary)
        count = table.count
        if not grid.is_plain_ridge:
            raise ValueError('folds="loo" takes l2_grid alone. Use a count of folds.')
        if count < 2:
            raise ValueError('folds="loo" needs at least two rows, but there is 1 sample.')
        left_out = LeaveOneOut(table, design, summary, grid)
        errors, square = left_out.mean_errors(per_target)
        spread, refit = square - errors * errors, left_out.outcome
    else:
        splits = Folds(table, design, folds, groups)
        summary, count = splits.summary(), len(splits)
        grid = make_grid(summary)
        parts = []
        for train, test in (
            track(splits, count, "fold", backend, progress) if grid.is_smooth else splits.stacked()
        ):
            train = train._replace(only_scored=True)
            squares = mean_squares(
                test, model_of(sweep(train, design, None, grid, progress), design)
            )
            parts.append(xp.reshape(squares, (squares.shape[0], -1, squares.shape[-1])))
        each = backend.moveaxis(xp.concat(parts, axis=1), 1, 0)
        each = each if per_target else xp.mean(each, axis=-1, keepdims=True)
        errors, spread = xp.mean(each, axis=0), xp.var(each, axis=0)

        def refit(points: Any) -> Outcome:
            return sweep(table, design, summary, grid.select(points))

    stderr = xp.sqrt(backend.at_least(spread, 0.0) / max(1, count - 1))
    best, simplest = _choose(grid, backend.to_host(errors), backend.to_host(stderr))
    points = np.flatnonzero(np.bincount(np.concatenate([best, simplest])))
    slots = np.searchsorted(points, [best, simplest])
    outcome = refit(points)
    choices = slots[: 1 if np.array_equal(best, simplest) else 2]
    fits = [
        assemble(table, design, flat, _pick(table, outcome, slot), source.nobs())
        for slot in choices
    ]

    def public(array: Array) -> Array:
        return backend.cast(array if per_target and not flat else array[..., 0], table.precision)

    def index(chosen: Any) -> Any:
        return chosen if per_target and not flat else int(chosen[0])

    return CrossValidation(
        *grid_arrays(table, grid, l1, l2),
        public(errors),
        public(stderr),
        None if each is None else public(each),
        fits[0],
        index(best),
        fits[-1],
        index(simplest),
        any(_is_at_edge(values, best) for values in (grid.l1, grid.l2)),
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


def _pick(table: Table, outcome: Outcome, slots: Any) -> Outcome:
    """For each target, the grid point in its slot."""
    backend, xp, (solution, origin, penalty) = table.backend, table.backend.xp, outcome
    index = backend.place(slots[None, None, :])

    def pick(stack: Array) -> Array:
        return backend.gather(stack, index, 0)[0, ...]

    solution = map_arrays(pick, backend.for_each_member(solution, solution.plane.coef.shape[:1]))
    flags = solution._replace(
        rank=xp.min(solution.rank, axis=-1, keepdims=True),
        steps=None if solution.steps is None else xp.max(solution.steps, axis=-1, keepdims=True),
        converged=None if solution.converged is None else backend.every(solution.converged),
    )
    return Outcome(flags, origin, map_arrays(pick, penalty))
