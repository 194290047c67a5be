"""Factors' indicators on the host, as each row's column. Products are look-ups and counts by position.

All else is done by the general sparse matrix that they stand for, which is built only if it is needed.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array

from xpfit._backend.base import Backend
from xpfit._backend.scipy_sparse import ScipySparse, unchecked


class Indicators(ScipySparse):
    def __init__(self, backend: Backend, picks: list[Any], n_columns: int) -> None:
        """For each factor, a vector of columns. A row that has none there picks `n_columns`."""
        self.backend, self.picks, self.shape = backend, picks, (len(picks[0]), n_columns)

    @functools.cached_property
    def native(self) -> Any:
        columns = np.stack(self.picks, axis=1)
        is_entry = columns < self.shape[1]
        starts = np.append(0, is_entry.sum(axis=1).cumsum())
        return csr_array((np.ones(starts[-1]), columns[is_entry], starts), self.shape)

    @property
    def n_entries(self) -> int:
        return len(self.picks) * self.shape[0]

    @property
    def is_binary(self) -> bool:
        return True

    def matmul(self, right: Any) -> Any:
        padded = np.concatenate([right, np.zeros_like(right[:1])])
        total = padded.take(self.picks[0], axis=0)
        for picks in self.picks[1:]:
            total += padded.take(picks, axis=0)
        return total

    def rmatmul(self, right: Any) -> Any:
        n_rows, size = self.shape[0], self.shape[1] + 1
        if right.shape[1] == 1:
            return self._summed(lambda picks: np.bincount(picks, right[:, 0], size))[:, None]
        ones, starts, rows = np.ones(n_rows), np.arange(n_rows + 1), np.ascontiguousarray(right)
        native = unchecked(csc_array, (size, n_rows), ones, self.picks[0], starts)

        def sums(picks: Any) -> Any:
            native.indices = picks
            return native @ rows

        return self._summed(sums)

    def _summed(self, by_column: Callable[[Any], Any]) -> Any:
        """Over the factors, without the column that stands for none."""
        return functools.reduce(operator.iadd, map(by_column, self.picks))[:-1]

    def gram(self, weights: Any) -> Any:
        size, each = self.shape[1] + 1, 1.0 if weights is None else weights[:, 0]
        half = np.zeros(size * size)
        for first, second in itertools.combinations(self.picks, 2):
            np.add.at(half, first * size + second, each)
        pairs = half.reshape(size, size)[:-1, :-1]
        gram = pairs + pairs.T
        gram.ravel()[::size] += np.asarray(self.column_sums(weights))[:, 0]
        return gram

    def column_weights(self, weights: Any) -> Any:
        return self.column_sums(weights)

    @functools.cached_property
    def _plain_sums(self) -> Any:
        counts = self._summed(lambda picks: np.bincount(picks, minlength=self.shape[1] + 1))
        return counts[:, None].astype(float)

    def split_columns(self, is_taken: Any) -> tuple[Any, Indicators]:
        n_columns, positions = self.shape[1], np.flatnonzero(is_taken)
        taken = np.stack([sum(own == at for own in self.picks) for at in positions], dtype=float).T
        moved = np.append(np.where(is_taken[:, 0], n_columns, np.arange(n_columns)), n_columns)
        return taken, Indicators(self.backend, [moved.take(own) for own in self.picks], n_columns)
