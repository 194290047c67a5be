"""The training and the test sample of each fold, from rows in memory or from a stream."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from xpfit._backend import adopt, map_arrays
from xpfit._backend.batches import count_per_block
from xpfit._data.dataset import Dataset
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._selection.splits import split_rows
from xpfit._solvers.exact import factorize
from xpfit._solvers.lost_terms import Counts, check_summarised_terms, counts_in
from xpfit._solvers.select import folds_keep_rows, repays_summary, summary_is_smaller
from xpfit._stats.faint import is_faint
from xpfit._stats.moments import Moments, add_up
from xpfit._stats.sample import Sample
from xpfit._stats.summarise import scatter_of, statistics_from_scatter, stored_eps, summarise
from xpfit._stats.summary import Summary, merge_all
from xpfit._types import HostArray, given

#: So many folds are merged directly, or solved as one batch. More would only repeat work or wait.
_FEW_FOLDS = 8
#: The covariances of all rows have been factored and multiplied out this often, which rounds them.
_FACTORINGS = 2


class Folds(ABC):
    #: The model, in the precision of fits that are only scored.
    _sample: Sample
    #: The summaries of the test sets, if those tile the rows and are kept as QR factors.
    _factors: list[Summary]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def whole(self) -> Sample:
        """All rows, with their statistics."""

    @abstractmethod
    def _counts(self, number: int) -> Counts:
        """Of the distinct values among a fold's training rows."""

    def __iter__(self) -> Iterator[tuple[Sample, Sample]]:
        """The training and the test sample of each fold."""
        for number, (train, test) in enumerate(self._pairs()):
            if self._sample.spec.terms:
                check_summarised_terms(train, self._counts(number))
            yield train, test

    def stacked(self) -> Iterator[tuple[Sample, Sample]]:
        """The same with a few folds along a leading axis, where they are alike. That saves calls."""
        backend, dims, pairs = self._sample.backend, self._sample.dims, iter(self)
        heights = {part.factor.r.shape[0] for part in self._factors}
        if heights != {dims.n_features} or dims.n_targets > 1:
            yield from pairs
            return
        at_once = min(_FEW_FOLDS, count_per_block(backend, dims.n_features**2))
        while group := list(itertools.islice(pairs, at_once)):
            yield map_arrays(lambda *arrays: backend.xp.stack(arrays), *group)

    def _pairs(self) -> Iterator[tuple[Sample, Sample]]:
        sample = self._sample
        for part, others in zip(self._factors, self._others(self._factors, []), strict=True):
            train = merge_all(sample.backend, others, "score")
            yield sample.summarised_as(train), sample.summarised_as(part)

    def _others(self, parts: list[Summary], outside: list[Summary]) -> Iterator[list[Summary]]:
        """For each part, summaries of all other rows. Halving keeps the merges to k·log k."""
        if len(parts) <= _FEW_FOLDS:
            yield from (outside + parts[:at] + parts[at + 1 :] for at in range(len(parts)))
            return
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        for own, other in (halves, halves[::-1]):
            yield from self._others(
                own, [merge_all(self._sample.backend, outside + other, "score")]
            )


class StreamedFolds(Folds):
    """The rows are gone. `parts` are the moments of each test set, and `whole` is their sum."""

    def __init__(self, whole: Sample, parts: list[Moments]) -> None:
        backend, beside = whole.backend, whole.any_array
        self._whole, self._parts = whole, parts
        self._sample = whole._replace(precision=whole.precision._replace(goal="score"))
        summaries = [given(part._in_columns(whole.spec)._summary) for part in parts]
        self._factors = [adopt(backend, summary, beside) for summary in summaries]

    def __len__(self) -> int:
        return len(self._parts)

    def whole(self) -> Sample:
        return self._whole.measured()

    def _counts(self, number: int) -> Counts:
        others = self._parts[:number] + self._parts[number + 1 :]
        return lambda term: add_up(others)._in_columns(self._sample.spec)._count_values(term)


class RowFolds(Folds):
    """The folds of a tall dataset are summaries. If the test sets tile it, one pass makes them all.

    With many features they stay rows, and the summaries only save their first pass.
    """

    def __init__(self, sample: Sample, folds: Any, groups: Any) -> None:
        # The folds' fits are only scored.
        precision = sample.precision._replace(goal="score")
        self._whole, self._data = sample, sample.dataset.with_precision(precision)
        self._sample = sample._replace(precision=precision, data=self._data)
        self._present = self._data.present_rows()
        self._tests, self._trains = split_rows(self._data, folds, groups, self._present)
        self._factors = []
        #: In place of the factors, the sums of products of the test sets.
        self._sums: list[Summary] = []
        if self._trains is None and summary_is_smaller(*sample.dims[:2]) and sample.dims.suits_gram:
            tests = [self._data.part(test) for test in self._tests]
            if folds_keep_rows(sample.dims, len(tests)):
                self._sum_up(tests)
            if not self._sums:
                self._factors = [summarise(test, sample.spec) for test in tests]

    def _sum_up(self, tests: list[Dataset]) -> None:
        """Unless the sums are too coarse, since each fold would then need a QR of its own rows."""
        sums = []
        for test in tests:
            if (part := scatter_of(test, self._sample.spec)) is None:
                return
            sums.append(part)
        whole = _with_sums(self._whole, sums)
        if whole.stats is None:
            return
        problem = Problem(self._sample.precision.upcast(), whole.stats, Penalty(), whole.data)
        error = factorize.by_triangle(problem, problem.determined).error
        if problem.backend.all(error < problem.precision.tolerance):
            self._sums, self._whole = sums, whole

    def __len__(self) -> int:
        return len(self._tests)

    def _counts(self, number: int) -> Counts:
        return counts_in(self._data, self._train(number))

    def whole(self) -> Sample:
        if not self._factors:
            return self._whole.measured()
        # Their summary is as good as a Gram matrix, but not as a QR factor.
        sample = self._whole.with_summary(merge_all(self._data.backend, self._factors, "score"))
        stats = sample.statistics(gram=True)
        eps = given(stats.eps) + _FACTORINGS * self._data.backend.accum_eps
        return sample._replace(summary=None, stats=stats._replace(factor=None, eps=eps))

    def _pairs(self) -> Iterator[tuple[Sample, Sample]]:
        sample = self._sample
        if self._factors:
            yield from super()._pairs()
            return
        if self._sums:
            for number, others in enumerate(self._others(self._sums, [])):
                train, test = self._rows(number)
                yield _with_sums(train, others), test.upcast()
            return
        for train, test in map(self._rows, range(len(self))):
            summary = summarise(train.dataset, sample.spec) if repays_summary(train.dims) else None
            yield train if summary is None else train.summarised_as(summary), test.upcast()

    def _rows(self, number: int) -> tuple[Sample, Sample]:
        sides = self._train(number), self._tests[number]
        parts = [self._data.part(side) for side in sides]
        if self._data.X.is_whole:  # or each pass would pick its rows anew
            parts = [part.materialised() for part in parts]
        train, test = [self._sample._replace(data=part) for part in parts]
        return train, test

    def _train(self, number: int) -> HostArray:
        if self._trains:
            return self._trains[number]
        others = self._present.copy()
        others[self._tests[number]] = False
        return np.flatnonzero(others)


def _with_sums(sample: Sample, parts: list[Summary]) -> Sample:
    """With the statistics of its rows, which these parts hold, unless only rows can tell what varies."""
    backend, sample = sample.backend, sample.upcast()
    total = merge_all(backend, parts)
    stats = statistics_from_scatter(backend, total, sample.intercept, stored_eps(sample.dataset))
    return (
        sample if backend.any(is_faint(stats.var_x, stats.noise)) else sample._replace(stats=stats)
    )
