"""The size of a dataset without its rows, for work on d × d matrices alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from xpfit._data.dataset import Dataset
from xpfit._data.source import Dims, Source
from xpfit._types import Operand

_NO_ROWS = "an outline has no rows to read"


@dataclass(eq=False)
class Outline(Source):
    dims: Dims
    count: Operand

    @staticmethod
    def of(data: Source) -> Outline:
        """Where shapes are compiled, tables of about the same length have the same dimensions."""
        dims = data.dims
        if not dims.is_small and not dims.is_wide:
            dims = dims._replace(n_rows=data.backend.sizes.padded(dims.n_rows))
        return Outline(dims, data.n_samples)

    @property
    def n_samples(self) -> Operand:
        return self.count

    @property
    def meta(self) -> Dataset:
        raise AssertionError(_NO_ROWS)

    def parts(self) -> Iterator[Dataset]:
        raise AssertionError(_NO_ROWS)

    def apply(self, change: Callable[[Dataset], Dataset]) -> Self:
        raise AssertionError(_NO_ROWS)

    def subsample(self, n_rows: int) -> Dataset:
        raise AssertionError(_NO_ROWS)
