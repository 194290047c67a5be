"""`xpfit.grouped`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from xpfit._backend.batches import broadcast_batch, count_per_block, in_order
from xpfit._data.dataset import Dataset
from xpfit._data.limits import check_results
from xpfit._data.patterns import Patterns
from xpfit._data.spec import Features
from xpfit._data.weights import checked_weights
from xpfit._formula.arguments import takes_formula
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.keys import Combinations, split_keys
from xpfit._inputs.labels import missing_labels, read_labels
from xpfit._matrix import Dense, DesignMatrix
from xpfit._matrix.terms import WithTerms
from xpfit._model.assembly import assemble
from xpfit._model.keywords import Missing, NumpyResult, PenaltyKeywords
from xpfit._model.observations import RowOptions, observe
from xpfit._model.per_target import drops_per_target, joined_fits, taken_or, united
from xpfit._model.result import Fit
from xpfit._objective.read import sides
from xpfit._solvers.base import completed
from xpfit._solvers.pipeline import minimise
from xpfit._types import Array, HostArray, Native, given

#: The ratio between the heights of stacks: few stacks, and about an eighth of the rows is filling.
_HEIGHT_STEP = 1.3


def _joined(patterns: Patterns, parts: list[tuple[Any, Fit[Any]]]) -> tuple[Any, Fit[Any]]:
    """A target is NaN, and has no rows, in a group that only others have."""
    backend, (labels, positions) = patterns.backend, united([own for own, _ in parts])

    def on_all_groups(fit: Fit[Any], index: HostArray) -> Fit[Any]:
        def spread(array: Array) -> Array:
            filler = math.nan if backend.is_float(array.dtype) else False
            return taken_or(backend, array, index, 0, filler)

        return fit._map(spread)

    return labels, joined_fits(
        patterns, list(map(on_all_groups, [fit for _, fit in parts], positions))
    )


@overload
def grouped[A: Native](
    X: A, y: Any, groups: Any, **options: Unpack[PenaltyKeywords]
) -> tuple[NDArray[Any], Fit[A]]: ...
@overload
def grouped(
    X: object, y: Any, groups: Any, **options: Unpack[PenaltyKeywords]
) -> tuple[NDArray[Any], Fit[NumpyResult]]: ...
@takes_formula
@drops_per_target(_joined)
def grouped(
    X: Any,
    y: Any,
    groups: Any,
    *,
    l1: Any = 0,
    l2: Any = 0,
    positive: bool = False,
    standardize: bool = False,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
    bounds: tuple[Any, Any] | None = None,
) -> tuple[Any, Fit[Any]]:
    """The exact fit of each group of rows.

    Parameters
    ----------
    X, y
        Arrays, frames, or a formula and its frame; without leading axes.
    groups
        A label per row; or several such keys, as a frame, a list, a dict or a 2-D array.
    l1, l2, positive, standardize, features, sample_weight, fit_intercept, missing, bounds
        As for `fit`, within each group.

    Returns
    -------
    labels : numpy.ndarray
        Sorted. One whose rows are all absent is left out. Several keys give a structured array, with
        a field for each.
    fits : Fit
        Batched, in the order of the labels.

    Examples
    --------
    >>> labels, fits = grouped([0.0, 1.0, 0.0, 1.0], [0.0, 3.0, 1.0, 2.0], ["b", "b", "a", "a"])
    >>> labels.tolist(), fits.coef.round(6).tolist()
    (['a', 'b'], [[1.0], [3.0]])
    """
    options = RowOptions(features, fit_intercept, missing)
    live, keys = (l1, l2, sides(bounds)), split_keys(groups, X=X, y=y, sample_weight=sample_weight)
    combinations = Combinations(keys) if len(keys) > 1 else None
    groups = next(iter(keys.values())) if combinations is None else combinations.labels
    with observe("xpfit.grouped", X, y, sample_weight, options, True, groups, live) as observed:
        sample, data, backend = observed.sample, observed.sample.dataset, observed.sample.backend
        refuse_live(backend, (), "xpfit.grouped")  # under a trace
        penalty = observed.read_penalty(l1, l2, positive, standardize, bounds)
        present = data.present_rows()
        labels, codes = read_labels(groups, "groups", data.dims.n_rows, present)
        nobs = backend.from_host(np.bincount(codes[present])[:, None, None])
        if _keeps_absent_rows(data):
            codes, present = _with_absent_rows(groups, codes, present)
        request = f"Fits of {len(labels):,} groups"
        check_results(backend, data.dims, len(labels), request, "Fit fewer at a time")
        backend.detach(sample).statistics(
            gram=False
        )  # so that an error gives the row's number in X

        sizes = np.bincount(codes[present])
        rows = np.flatnonzero(present)[_stable_order(codes[present])]
        starts, stacks, outcomes = np.cumsum(sizes) - sizes, list(_stacks(data, sizes)), []
        for chosen, height in stacks:
            stack = _stack(data, rows, starts[chosen], sizes[chosen], height)
            outcome = minimise(sample._replace(data=stack), penalty)
            outcome = outcome._replace(
                solution=completed(backend, outcome.solution, (len(chosen),))
            )
            outcomes.append(broadcast_batch(backend, outcome, (len(chosen),)))
        outcome = in_order(backend, outcomes, [chosen for chosen, _ in stacks])
        labels = labels if combinations is None else combinations.records(labels)
        return labels, assemble(observed, outcome, nobs)


def _keeps_absent_rows(data: Dataset) -> bool:
    """A zero weight has a derivative."""
    return data.has_absent_rows and data.backend.may_differentiate(data.weights)


def _with_absent_rows(groups: Any, codes: Any, present: Any) -> tuple[Any, Any]:
    """The codes of all rows that have a group, and which those are."""
    labelled = ~missing_labels(groups)
    _, among_all = read_labels(groups, "groups", len(codes), labelled)
    code_of = np.full(among_all.max() + 1, -1)
    code_of[among_all[present]] = codes[present]
    return code_of[among_all], labelled & (code_of[among_all] >= 0)


def _stacks(data: Dataset, sizes: HostArray) -> Iterator[tuple[HostArray, int]]:
    """Groups of about one size, as many as fill a block, and the height they are filled up to."""
    heights, (_, n_features, n_targets, *_) = sizes, data.dims
    if sizes.min() < sizes.max():
        steps = np.ceil(np.log(sizes) / np.log(_HEIGHT_STEP))
        heights = np.maximum(sizes, np.ceil(_HEIGHT_STEP**steps).astype(int))
    for height in np.unique(heights):
        alike = np.flatnonzero(heights == height)
        count = count_per_block(data.backend, max(height, n_features) * (n_features + n_targets))
        for at in range(0, len(alike), count):
            yield alike[at : at + count], height


def _stable_order(codes: Any) -> Any:
    """NumPy sorts 16-bit numbers in linear time."""
    return np.argsort(
        codes.astype(np.uint16) if codes.max() <= np.iinfo(np.uint16).max else codes, kind="stable"
    )


def _stack(
    data: Dataset, rows: HostArray, starts: HostArray, sizes: HostArray, height: int
) -> Dataset:
    """A batch of groups. Each is filled up with repeats of its last row, which have no weight."""
    backend, within = data.backend, np.arange(height)
    index = backend.from_host(
        rows[starts[:, None] + np.minimum(within, sizes[:, None] - 1)].ravel()
    )

    def stacked(matrix: DesignMatrix) -> DesignMatrix:
        if isinstance(matrix, WithTerms):
            return replace(matrix, inputs=stacked(matrix.inputs))
        values = matrix.row_block(backend, index, backend.accum_dtype).to_dense(backend)
        return Dense(
            backend.xp.reshape(values, (len(sizes), height, -1)), matrix.input_eps(data.precision)
        )

    stack = Dataset(data.precision, stacked(data.X), stacked(given(data.y)))
    if data.weights is None and sizes.min() == height:
        return stack
    values = backend.from_host((within < sizes[:, None])[..., None], backend.accum_dtype)
    if data.weights is not None:
        values = values * backend.upcast(stacked(Dense(data.weights.values)).to_dense(backend))
    return replace(
        stack, weights=checked_weights(stack, values)._replace(has_zeros=_keeps_absent_rows(data))
    )
