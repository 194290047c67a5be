"""An iterable of chunks as a source of rows that can be read again and again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from xpfit._backend import adopt
from xpfit._data.chunks import in_chunk, numbered, read_chunk
from xpfit._data.dataset import Dataset, Weights
from xpfit._data.source import Source
from xpfit._data.spec import ModelSpec
from xpfit._linalg.tolerances import Precision
from xpfit._matrix import Dense, RowRange
from xpfit._matrix.terms import with_terms
from xpfit._types import Array, Operand, given

#: 16 MB of float64: long enough to repay its calls, and small beside the memory of any device.
_PIECE_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class Pieces:
    """The present rows, cut anew into equal pieces, so that batches do not depend on the chunks."""

    chunks: Iterable[Any]
    missing: str
    spec: ModelSpec
    precision: Precision
    #: What an earlier pass has found. The mean weight is (1, 1), or None if no chunk has any.
    n_rows: int
    n_targets: int
    mean_weight: Array | None
    stored_eps: Array | None = None
    #: A piece holds a whole number of batches of this many rows.
    batch_size: int = 1

    #: A compiled program cannot hold it.
    opaque = True

    def source(self) -> Source:
        """All rows in memory, if they are no more than a piece."""
        return self.first if self.n_rows <= self._size else self.unread()

    def unread(self) -> Chunks:
        backend = self.precision.backend
        sizes = (self.spec.inputs, self.n_targets, 1)
        return Chunks(self._dataset(*[backend.full((0, size), 0) for size in sizes]), self)

    @functools.cached_property
    def first(self) -> Dataset:
        return next(iter(self))

    @property
    def _size(self) -> int:
        return self.batch_size * max(1, _PIECE_ELEMENTS // (self.spec.inputs * self.batch_size))

    def __iter__(self) -> Iterator[Dataset]:
        xp = self.precision.backend.xp
        inputs = ModelSpec(self.spec.inputs, (), self.spec.schema)
        held, seen = [], 0
        for number, chunk in numbered(self.chunks):
            with in_chunk(number):
                read = read_chunk(*chunk, inputs, self.missing)
            data = read and read.data.without_absent_rows()
            start = 0
            while data is not None and start < data.dims.n_rows:
                count = min(data.dims.n_rows - start, self._size - seen % self._size)
                held.append(self._copy(data.subset(RowRange(start, count))))
                start, seen = start + count, seen + count
                if seen % self._size == 0 or seen == self.n_rows:
                    sides, held = zip(*held, strict=True), []
                    yield self._dataset(
                        *[xp.concat(side) if side[1:] else side[0] for side in sides]
                    )
        if seen != self.n_rows:
            raise ValueError(
                f"The chunks gave {self.n_rows} rows at first, and {seen} when they were read again."
            )

    def _copy(self, data: Dataset) -> tuple[Array, ...]:
        """X, y and the weights. A source may fill the same buffer with its next chunk."""
        backend, own = data.backend, self.precision.backend
        working = self.precision.working if backend.name == own.name else backend.accum_dtype
        block = Dataset(data.precision._replace(working=working), data.X, data.y).block()
        weights = backend.full((data.dims.n_rows, 1), 1)
        if data.weights is not None:
            weights = backend.upcast(data.weights.values)
        arrays = (block.x, block.y, weights)
        copies = tuple(backend.xp.astype(array, array.dtype, copy=True) for array in arrays)
        return copies if self.mean_weight is None else adopt(own, copies, self.mean_weight)

    def _dataset(self, x: Array, y: Array, weights: Array) -> Dataset:
        data = Dataset(
            self.precision, with_terms(Dense(x, self.stored_eps), self.spec.terms), Dense(y)
        )
        if self.mean_weight is None:
            return data
        return replace(data, weights=Weights(weights, self.mean_weight, float(x.shape[0]), False))


@dataclass(eq=False)
class Chunks(Source):
    #: Without rows, and with the changes made.
    template: Dataset
    pieces: Pieces
    changes: tuple[Callable[[Dataset], Dataset], ...] = ()
    #: If its targets are a batch of problems, the column of y that each one reads, (..., 1, 1).
    target_index: Array | None = None

    def __post_init__(self) -> None:
        self.dims = self.template.dims._replace(n_rows=self.pieces.n_rows)

    @property
    def meta(self) -> Dataset:
        return self.template

    @property
    def n_samples(self) -> Operand:
        return float(self.pieces.n_rows)

    def parts(self) -> Iterator[Dataset]:
        return map(self._changed, self.pieces)

    def subsample(self, n_rows: int) -> Dataset:
        return self._changed(self.pieces.first).subsample(n_rows)

    def apply(self, change: Callable[[Dataset], Dataset]) -> Self:
        return replace(self, template=change(self.template), changes=(*self.changes, change))

    def _changed(self, part: Dataset) -> Dataset:
        if self.target_index is not None:
            part = replace(part, y=given(part.y).take_columns(self.backend, self.target_index))
        return functools.reduce(lambda part, change: change(part), self.changes, part)
