"""`xpfit.rolling`."""

from __future__ import annotations

import math
from typing import Any, Unpack, overload

import numpy as np

from xpfit._backend import map_arrays
from xpfit._data.coordinates import Coordinates, Params
from xpfit._data.dataset import Dataset
from xpfit._data.limits import check_results
from xpfit._data.spec import Features
from xpfit._formula.arguments import takes_formula
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_count
from xpfit._model.assembly import assemble
from xpfit._model.keywords import Missing, NumpyResult, RowKeywords
from xpfit._model.observations import RowOptions, observe
from xpfit._model.per_target import drops_per_target, joined_fits
from xpfit._model.result import Fit
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import NO_METHOD
from xpfit._solvers.pipeline import in_users_units
from xpfit._types import Array, HostArray, Native, given
from xpfit._windows.decay import Decay
from xpfit._windows.solve import WindowFits, WindowSolver


class _Keywords(RowKeywords, total=False):
    min_rows: int | None
    l2: Any
    halflife: float | None


@overload
def rolling[A: Native](
    X: A, y: Any, window: int | None = None, **options: Unpack[_Keywords]
) -> Fit[A]: ...
@overload
def rolling(
    X: object, y: Any, window: int | None = None, **options: Unpack[_Keywords]
) -> Fit[NumpyResult]: ...
@takes_formula
@drops_per_target(joined_fits)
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
    halflife: float | None = None,
) -> Fit[Any]:
    """The exact fit of each moving or growing window of rows.

    Parameters
    ----------
    X, y
        Arrays, frames, or a formula and its frame; without leading axes, in time order.
    window
        How many rows, up to and including its last. By default, all rows so far. Those that are
        dropped or have no weight keep their place, and `nobs` counts the others.
    min_rows
        With fewer usable rows, a window is NaN and not converged. By default it needs one for each
        parameter, and must lie wholly within the table.
    l2
        A number, or one per feature.
    features, sample_weight, fit_intercept, missing
        As for `fit`.
    halflife
        A row's weight halves with each so many rows that follow it, present or not. It is forgotten
        once that is below rounding: after 52 half-lives, or 23 on a device without float64.

    Returns
    -------
    Fit
        Batched. Entry i is the fit of the window that ends at row i.

    Raises
    ------
    ValueError
        As `fit` does; and if an input requires derivatives.

    Examples
    --------
    >>> rolling([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 4.0, 9.0], window=2).coef[:, 0].round(6)
    array([nan,  1.,  3.,  5.])
    """
    options = RowOptions(features, fit_intercept, missing)
    with observe("xpfit.rolling", X, y, sample_weight, options, needs_rows=True) as observed:
        sample = observed.sample
        data = observed.sample.dataset.densely().upcast()
        n_rows = observed.sample.dims.n_rows
        backend, xp = data.backend, data.backend.xp
        window = None if window is None else check_count("window", window)
        n_parameters = len(sample.spec.names) + sample.intercept
        decay = None if halflife is None else Decay.read(backend, halflife, n_parameters)
        nobs, is_full = _count_rows(data, n_parameters, window, min_rows)
        if decay is not None:
            is_full &= _in_last(data, decay.memory) >= np.minimum(nobs, n_parameters).clip(1)
        penalty = observed.read_penalty(0, l2)
        refuse_live(backend, penalty, "xpfit.rolling")
        if not penalty.is_shared:
            raise ValueError("xpfit.rolling takes one l2 for all targets.")
        check_results(
            backend, data.dims, n_rows, f"Fits of {n_rows:,} windows", "Take fewer targets"
        )
        stats = sample.statistics(gram=False)  # which finds bad values

        base = _nearest_target(data) if sample.intercept else None
        rows = data.in_coordinates(Coordinates(y_shift=base))
        window = window and min(window, n_rows)
        solver = WindowSolver(sample, rows, penalty, window, decay, nobs * is_full)
        fits = map_arrays(
            lambda *parts: xp.concat(parts)[:n_rows, ...], *solver.spans.map(solver.solve)
        )
        if decay is not None and window is None and data.has_absent_rows:
            fits, is_full = _carried_over_gaps(data, fits, is_full)
        params, origin, rank, method = fits
        full = backend.from_host(is_full[:, None, None])
        params = Params(*[xp.where(full, part, math.nan) for part in params])
        coordinates = (
            Coordinates(x_shift=origin, y_shift=base) if sample.intercept else Coordinates()
        )
        rank, method = xp.where(full, rank, 0.0), xp.where(full, method, NO_METHOD)
        solution = Solution(
            params, coordinates.intercept(params), rank, converged=full, method=method
        )
        problem = Problem(data.precision, stats._replace(coordinates=coordinates), penalty)
        outcome = in_users_units(problem, solution, penalty)
        return assemble(observed, outcome, backend.from_host(nobs[:, None, None]), has_gaps=True)


def _carried_over_gaps(
    data: Dataset, fits: WindowFits, is_full: HostArray
) -> tuple[WindowFits, HostArray]:
    """An absent row changes no ratio of weights, so the last fit stands, however long the gap."""
    last = np.maximum.accumulate(np.arange(data.dims.n_rows) * data.present_rows())
    index, take = data.backend.from_host(last), data.backend.xp.take
    return map_arrays(lambda array: take(array, index, axis=0), fits), is_full[last]


def _nearest_target(data: Dataset) -> Array | None:
    """Of integer targets, the one nearest to zero. Measured from it, long ones keep their last bits."""
    backend, xp = data.backend, data.backend.xp
    y = given(data.y).to_dense(data.backend)
    if y.dtype != backend.index_dtype:
        return None
    least = xp.min(y, axis=0, keepdims=True)
    return backend.upcast(xp.minimum(xp.maximum(xp.zeros_like(least), least), backend.max(y)))


def _in_last(data: Dataset, count: int | None) -> HostArray:
    """At each row, how many are present among the last `count`, or among all so far."""
    total = np.cumsum(data.present_rows())
    if count is not None:
        total[count:] -= total[:-count].copy()
    return total


def _count_rows(
    data: Dataset, n_parameters: int, window: int | None, min_rows: int | None
) -> tuple[HostArray, HostArray]:
    """The usable rows of the window that ends at each row, and whether they suffice."""
    nobs = _in_last(data, window)
    if min_rows is None:
        is_full = nobs >= min(n_parameters, window or math.inf)
        is_full[: (window or 1) - 1] = False
        return nobs, is_full
    if check_count("min_rows", min_rows) > (window or math.inf):
        raise ValueError(f"min_rows must be at most the window, {window}, but is {min_rows}.")
    return nobs, nobs >= min_rows
