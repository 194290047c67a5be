"""From the `folds` that a caller gives to the rows of each training and test set."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._data.dataset import Dataset
from xpfit._inputs.labels import read_labels
from xpfit._types import given


def split_rows(
    data: Dataset, folds: Any, groups: Any, present: Any
) -> tuple[list[Any], list[Any] | None]:
    """The present rows of each test set, and of each training set unless it is all the others."""
    rows, trains = np.flatnonzero(present), None
    if isinstance(folds, (str, bool, float)) or folds is None:
        raise ValueError(
            f'folds must be a count, "loo", a label per row or a splitter, but is {folds!r}.'
        )
    if isinstance(folds, numbers.Integral):
        if not 2 <= int(folds) <= len(rows):
            raise ValueError(f"folds must be from 2 to the {len(rows)} rows, but is {folds}.")
        tests = np.array_split(rows, int(folds))
    elif hasattr(folds, "split") or is_list_of_splits(folds):
        pairs = folds
        if hasattr(folds, "split"):
            y = data.backend.to_host(data.backend.upcast(given(data.y).to_dense(data.backend)))
            labels = () if groups is None else (backend_of(groups).to_host(groups),)
            pairs = list(
                folds.split(
                    np.empty((data.dims.n_rows, 0)), y[:, 0] if y.shape[1] == 1 else y, *labels
                )
            )
        trains, tests = [[_present_among(pair[side], present) for pair in pairs] for side in (0, 1)]
        tiled = pairs and np.array_equal(np.sort(np.concatenate(tests)), rows)
        if tiled and all(
            np.array_equal(np.sort(np.append(*pair)), rows)
            for pair in zip(trains, tests, strict=True)
        ):
            trains = None
    else:
        _, codes = read_labels(folds, "folds", data.dims.n_rows, present)
        tests = np.split(
            rows[np.argsort(codes[rows], kind="stable")], np.cumsum(np.bincount(codes[rows]))[:-1]
        )
    kept = [at for at, test in enumerate(tests) if len(test)]
    if len(kept) < (2 if trains is None else 1) or not all(
        len(trains[at]) for at in kept if trains
    ):
        raise ValueError("folds leaves no rows to train on, or none to test on.")
    return [tests[at] for at in kept], trains and [trains[at] for at in kept]


def _present_among(side: Any, present: Any) -> Any:
    """Of one side of a caller's split: positions, a mask or a slice."""
    try:
        rows = np.arange(len(present))[list(side) if isinstance(side, tuple) else side]
    except IndexError as error:
        raise ValueError(f"folds has a split that does not fit the rows: {error}") from None
    return rows[present[rows]]


def is_list_of_splits(folds: Any) -> bool:
    return isinstance(folds, list) and all(
        isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in folds
    )
