"""Splitting a table into training and test rows."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from xpfit._backend import backend_of, map_arrays
from xpfit._features.design import Design
from xpfit._inputs.labels import read_labels
from xpfit._rows.summary import Summary, merge_all, stand_in, summarise
from xpfit._rows.table import Table
from xpfit._solvers.terms import check_stand_in, counts_in


class Folds:
    """A tall table's parts are stand-ins. If the test sets tile it, one pass makes them all."""

    def __init__(self, table: Table, design: Design, folds: Any, groups: Any) -> None:
        self._table, self._design = table, design
        self._present = table.present_rows()
        self._tests, self._trains = _split(table, folds, groups, self._present)
        self._parts: list[Summary] = []
        if self._trains is None and table.width < table.rows / 2:
            self._parts = [summarise(self._rows(test), design) for test in self._tests]

    def __len__(self) -> int:
        return len(self._tests)

    def __iter__(self) -> Iterator[tuple[Table, Table]]:
        """The training and the test table of each fold."""
        for number, (train, test) in enumerate(self._pairs()):
            if self._design.terms:
                check_stand_in(train, self._design, counts_in(self._table, self._train(number)))
            yield train, test

    def _pairs(self) -> Iterator[tuple[Table, Table]]:
        if self._parts:
            for part, others in zip(self._parts, self._others(self._parts, []), strict=True):
                yield self._stand_in(others), self._stand_in([part])
            return
        for number, test in enumerate(self._tests):
            yield _condensed(self._rows(self._train(number)), self._design), self._rows(test)

    def _train(self, number: int) -> Any:
        if self._trains:
            return self._trains[number]
        others = self._present.copy()
        others[self._tests[number]] = False
        return np.flatnonzero(others)

    def stacked(self) -> Iterator[tuple[Table, Table]]:
        """The same with a few folds along a leading axis, where they are alike. That saves calls."""
        backend, pairs = self._table.backend, iter(self)
        heights = {part.triangle.r.shape[0] for part in self._parts}
        if len(heights) != 1 or self._table.y.shape[-1] > 1:
            yield from pairs
            return
        while group := list(itertools.islice(pairs, max(1, min(8, 2**19 // self._table.width**2)))):
            yield map_arrays(lambda *arrays: backend.xp.stack(arrays), *group)

    def summary(self) -> Summary | None:
        """Of the whole table, if it is tall."""
        if self._parts and self._table.is_tall:
            return merge_all(self._table.backend, self._parts)
        return summary_if_tall(self._table, self._design)

    def _others(self, parts: list[Summary], outside: list[Summary]) -> Iterator[list[Summary]]:
        """For each part, summaries of all other rows. Halving keeps the merges to k·log k."""
        if len(parts) <= 8:
            yield from (outside + parts[:at] + parts[at + 1 :] for at in range(len(parts)))
            return
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        for own, other in (halves, halves[::-1]):
            yield from self._others(own, [merge_all(self._table.backend, outside + other)])

    def _rows(self, index: Any) -> Table:
        return self._table.part(index)

    def _stand_in(self, parts: list[Summary]) -> Table:
        table = self._table
        return stand_in(
            table.backend, merge_all(table.backend, parts), table.precision, table.intercept
        )


def summary_if_tall(table: Table, design: Design) -> Summary | None:
    """None too for a small table, which is read again more quickly than it is summarised."""
    return summarise(table, design) if table.is_tall and not table.is_small else None


def _condensed(table: Table, design: Design) -> Table:
    """A stand-in for the table, if that is smaller."""
    summary = summary_if_tall(table, design)
    return (
        table
        if summary is None
        else stand_in(table.backend, summary, table.precision, table.intercept)
    )


def _split(
    table: Table, folds: Any, groups: Any, present: Any
) -> tuple[list[Any], list[Any] | None]:
    """The present rows of each test set, and of each training set unless it is all the others."""
    rows, trains = np.flatnonzero(present), None
    if groups is not None and not hasattr(folds, "split"):
        raise ValueError("groups is for a splitter. To make each group a fold, pass it as folds.")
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
            y = table.backend.to_host(table.backend.upcast(table.y))
            labels = () if groups is None else (backend_of(groups).to_host(groups),)
            pairs = list(
                folds.split(np.empty((table.rows, 0)), y[:, 0] if y.shape[1] == 1 else y, *labels)
            )
        every = np.arange(table.rows)
        trains, tests = [
            [every[pair[side]][present[pair[side]]] for pair in pairs] for side in (0, 1)
        ]
        tiled = pairs and np.array_equal(np.sort(np.concatenate(tests)), rows)
        if tiled and all(
            np.array_equal(np.sort(np.append(*pair)), rows)
            for pair in zip(trains, tests, strict=True)
        ):
            trains = None
    else:
        _, codes = read_labels(folds, "folds", table.rows, present)
        tests = np.split(
            rows[np.argsort(codes[rows], kind="stable")], np.cumsum(np.bincount(codes[rows]))[:-1]
        )
    kept = [at for at, test in enumerate(tests) if len(test)]
    if len(kept) < (2 if trains is None else 1) or not all(
        len(trains[at]) for at in kept if trains
    ):
        raise ValueError("folds leaves no rows to train on, or none to test on.")
    return [tests[at] for at in kept], trains and [trains[at] for at in kept]


def is_list_of_splits(folds: Any) -> bool:
    return isinstance(folds, list) and all(
        isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in folds
    )
