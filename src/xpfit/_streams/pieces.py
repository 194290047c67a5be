"""A source of chunks as a table that a descent can read again and again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xpfit._features.design import Design
from xpfit._rows.moments import survey
from xpfit._rows.read import Data
from xpfit._rows.table import Table
from xpfit._streams.alignment import unite
from xpfit._streams.chunks import in_chunk, numbered
from xpfit._streams.moments import read_chunk
from xpfit._types import Array

_PIECE_ELEMENTS = 2**21


def check_reiterable(chunks: Iterable[Any]) -> None:
    if isinstance(chunks, Iterator):
        raise TypeError(
            "A descent reads the chunks many times, but a generator is spent after once. Pass a list, "
            'or an object whose __iter__ starts again; or use solver="normal", which reads them once.'
        )


class Pieces:
    """The present rows, cut anew into equal pieces, so that batches do not depend on the chunks."""

    #: A compiled program cannot hold it.
    opaque = True

    def __init__(
        self, chunks: Iterable[Any], like: Table, design: Design, missing: str, size: int
    ) -> None:
        self._chunks, self._like, self._design, self._missing, self._size = (
            chunks,
            like,
            design,
            missing,
            size,
        )
        self.rows = int(like.present)

    def __iter__(self) -> Iterator[tuple[Array, Array, Array]]:
        backend, held, seen = self._like.backend, [], 0
        for number, chunk in numbered(self._chunks):
            with in_chunk(number):
                data = read_chunk(
                    *chunk, Design(self._design.inputs, (), self._design.schema), self._missing
                )
            start = 0
            table = data and _present_rows(data.table)
            while table is not None and start < table.rows:
                count = min(table.rows - start, self._size - seen % self._size)
                held.append(self._copy(table, start, count))
                start, seen = start + count, seen + count
                if seen % self._size == 0 or seen == self.rows:
                    x, y, weights = [
                        side[0] if len(side) == 1 else backend.xp.concat(side)
                        for side in zip(*held, strict=True)
                    ]
                    held = []
                    yield x, y, None if self._like.weights is None else weights
        if seen != self.rows:
            raise ValueError(
                f"The chunks gave {self.rows} rows at first, and {seen} when they were read again."
            )

    def _copy(self, table: Table, start: int, count: int) -> tuple[Array, ...]:
        """A source may fill the same buffer with its next chunk."""
        backend, xp = table.backend, table.backend.xp
        x, y, _ = table._replace(dtype=self._like.dtype, weights=None).block(start, count)
        weights = backend.full((count, 1), 1, backend.wide)
        if table.weights is not None:
            weights = (
                table._replace(X=table.weights, y=None, weights=None)
                .widened()
                .block(start, count)
                .x
            )
        return tuple(xp.astype(array, array.dtype, copy=True) for array in (x, y, weights))


def _present_rows(table: Table) -> Table:
    if not table.masked:
        return table
    return table.subset(table.backend.place(np.flatnonzero(table.present_rows())))._replace(
        masked=False
    )


def table_of_chunks(
    chunks: Iterable[Any], features: Any, intercept: bool, missing: str, batch_size: int
) -> Data:
    """Reads them once, to check and to count them."""
    first, rows, weight, weighted = None, 0, 0.0, False
    for number, chunk in numbered(chunks):
        with in_chunk(number):
            if (data := read_chunk(*chunk, features, missing)) is None:
                continue
            table = data.table
            with table.backend.exact():
                survey(table, data.design, square=False)
            first = first or data
            if (table.backend.name, table.y.shape[-1]) != (
                first.table.backend.name,
                first.table.y.shape[-1],
            ):
                raise ValueError(
                    "Its library, or its number of targets, is not that of the first chunk."
                )
            widest = table if table.precision_name == "float64" else first.table
            first = Data(widest, unite(first.design, data.design), first.flat)
        rows, weighted = rows + table.count, weighted or table.weights is not None
        weight += table.count * (1.0 if table.weights is None else float(table.mean_weight[0, 0]))
    if first is None:
        raise ValueError("The chunks hold no rows.")

    first = first if intercept else first._replace(design=first.design.without_intercept())
    backend, design, precision = first.table.backend, first.design, first.table.precision
    like = Table(
        backend,
        None,
        None,
        design.terms,
        design.width,
        precision,
        backend.working(precision),
        intercept,
        float(rows),
    )
    if weighted:
        mean = backend.full((1, 1), weight / rows, backend.wide)
        like = like._replace(weights=mean, mean_weight=mean)
    size = batch_size * max(1, _PIECE_ELEMENTS // (design.inputs * batch_size))
    pieces = Pieces(chunks, like, design, missing, size)
    X, y, weights = next(iter(pieces))
    return first._replace(
        table=like._replace(X=X, y=y, weights=weights, pieces=pieces if rows > size else None)
    )
