"""`xpfit.grouped`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from xpfit._backend import map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._features.design import Features
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.labels import missing_labels, read_labels
from xpfit._inputs.penalty import Penalty
from xpfit._model.assembly import assemble
from xpfit._model.keywords import HostArray, Missing, PenaltyKeywords
from xpfit._model.result import Fit
from xpfit._model.sources import Source, open_source, read_shared_penalty
from xpfit._rows.limits import check_results
from xpfit._rows.moments import survey
from xpfit._rows.table import Table
from xpfit._rows.weights import with_weights
from xpfit._solvers import SOLVERS
from xpfit._solvers.pipeline import minimise
from xpfit._solvers.problem import Outcome
from xpfit._types import A, Array

#: The ratio between the heights of stacks: few stacks, and about an eighth of the rows is filling.
_HEIGHT_STEP = 1.3


@overload
def grouped(
    X: A, y: Any, groups: Any, **options: Unpack[PenaltyKeywords]
) -> tuple[NDArray[Any], Fit[A]]: ...
@overload
def grouped(
    X: object, y: Any, groups: Any, **options: Unpack[PenaltyKeywords]
) -> tuple[NDArray[Any], Fit[HostArray]]: ...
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
) -> tuple[Any, Fit[Any]]:
    """The exact fit of each group of rows.

    Parameters
    ----------
    X, y
        Arrays or frames, without leading axes.
    groups
        A label per row.
    l1, l2, positive, standardize, features, sample_weight, fit_intercept, missing
        As for `fit`, within each group.

    Returns
    -------
    labels : numpy.ndarray
        Sorted. One whose rows are all absent is left out.
    fits : Fit
        Batched, in the order of the labels.

    Examples
    --------
    >>> labels, fits = grouped([0.0, 1.0, 0.0, 1.0], [0.0, 3.0, 1.0, 2.0], ["b", "b", "a", "a"])
    >>> labels.tolist(), fits.coef.round(6).tolist()
    (['a', 'b'], [[1.0], [3.0]])
    """
    data = (X, y, sample_weight, features, fit_intercept, missing, None)
    with open_source(*data, "grouped", rows=True, labels=groups, live=(l1, l2)) as source:
        table, design, backend = source.table, source.design, source.table.backend
        refuse_live(backend, (), "xpfit.grouped")  # under a trace
        penalty = read_shared_penalty(source, l1, l2, positive, standardize)
        present = table.present_rows()
        labels, codes = read_labels(groups, "groups", table.rows, present)
        nobs = backend.from_host(np.bincount(codes[present])[:, None, None])
        if table.masked and backend.may_differentiate(table.weights):
            codes, present = _with_absent_rows(groups, codes, present)
        check_results(table, len(labels), f"Fits of {len(labels):,} groups", "Fit fewer at a time")
        # So that an error gives the row's number in X.
        survey(backend.detach(table), design, square=False)

        sizes = np.bincount(codes[present])
        rows = np.flatnonzero(present)[_stable_order(codes[present])]
        starts = np.cumsum(sizes) - sizes
        stacks = list(_stacks(table, sizes))
        outcomes = [
            _fit_stack(source, penalty, rows, starts[members], sizes[members], height)
            for members, height in stacks
        ]
        place = backend.from_host(np.argsort(np.concatenate([members for members, _ in stacks])))
        joined = map_arrays(
            lambda *parts: backend.xp.take(backend.xp.concat(parts), place, axis=0), *outcomes
        )
        return labels, assemble(table, design, source.flat, joined, nobs)


def _with_absent_rows(groups: Any, codes: Any, present: Any) -> tuple[Any, Any]:
    """The codes of all rows that have a group, and which those are. A zero weight has a derivative."""
    labelled = ~missing_labels(groups)
    _, among_all = read_labels(groups, "groups", len(codes), labelled)
    code_of = np.full(among_all.max() + 1, -1)
    code_of[among_all[present]] = codes[present]
    return code_of[among_all], labelled & (code_of[among_all] >= 0)


def _stacks(table: Table, sizes: Any) -> Iterator[tuple[Any, int]]:
    """Groups of about one size, as many as fill a block, and the height they are filled up to."""
    heights = sizes
    if sizes.min() < sizes.max():
        steps = np.ceil(np.log(sizes) / np.log(_HEIGHT_STEP) + 1e-9)  # never rounded down
        heights = np.ceil(_HEIGHT_STEP**steps).astype(int)
    for height in np.unique(heights):
        alike = np.flatnonzero(heights == height)
        bytes_each = 8 * max(height, table.width) * (table.width + table.y.shape[-1])
        count = max(1, table.backend.sizes.block_bytes // bytes_each)
        for at in range(0, len(alike), count):
            yield alike[at : at + count], height


def _stable_order(codes: Any) -> Any:
    """NumPy sorts 16-bit numbers in linear time."""
    return np.argsort(codes.astype(np.uint16) if codes.max() < 2**16 else codes, kind="stable")


def _fit_stack(
    source: Source, penalty: Penalty, rows: Any, starts: Any, sizes: Any, height: int
) -> Outcome:
    table, backend, xp = source.table, source.table.backend, source.table.backend.xp
    within = np.arange(height)
    index = backend.from_host(
        rows[starts[:, None] + np.minimum(within, sizes[:, None] - 1)].ravel()
    )

    def stack(array: Array) -> Array:
        return xp.reshape(backend.take_rows(array, index), (len(sizes), height, -1))

    members = table._replace(
        X=stack(table.X), y=stack(table.y), weights=None, masked=False, present=float(height)
    )
    if table.weights is not None or sizes.min() < height:
        weights = backend.from_host((within < sizes[:, None])[..., None], backend.accum_dtype)
        weights = (
            weights if table.weights is None else weights * backend.upcast(stack(table.weights))
        )
        # The filling repeats a row of the group, so only absent rows need masking.
        masked = table.masked and backend.may_differentiate(table.weights)
        members = with_weights(members, weights)._replace(masked=masked)
    return _complete(members, minimise(members, source.design, penalty, SOLVERS["normal"]))


def _complete(table: Table, outcome: Outcome) -> Outcome:
    """With every array given for every member, so that outcomes can be joined."""
    backend, members = table.backend, table.X.shape[0]
    origin = map_arrays(backend.upcast, outcome.origin)
    completed = Outcome(outcome.solution.completed(table), origin, outcome.penalty)
    return broadcast_batch(backend, completed, (members,))
