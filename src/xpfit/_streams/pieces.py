"""A source of chunks as a table that a descent can read again and again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from xpfit._backend import adopt
from xpfit._features.design import Design
from xpfit._rows.moments import survey
from xpfit._rows.read import Data
from xpfit._rows.table import Table
from xpfit._streams.alignment import unite
from xpfit._streams.chunks import in_chunk, numbered
from xpfit._streams.moments import Moments, read_chunk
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
        self._chunks, self._missing, self._size = chunks, missing, size
        self._like, self._design = like, design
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
        dtype = self._like.dtype if backend.name == self._like.backend.name else backend.accum_dtype
        x, y, _ = table._replace(dtype=dtype, weights=None).block(start, count)
        weights = backend.full((count, 1), 1, backend.accum_dtype)
        if table.weights is not None:
            weights = (
                table._replace(X=table.weights, y=None, weights=None)
                .widened()
                .block(start, count)
                .x
            )
        copies = tuple(xp.astype(array, array.dtype, copy=True) for array in (x, y, weights))
        beside = self._like.mean_weight
        return copies if beside is None else adopt(self._like.backend, copies, beside)


def _present_rows(table: Table) -> Table:
    if not table.masked:
        return table
    return table.subset(table.backend.from_host(np.flatnonzero(table.present_rows())))._replace(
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
            with table.backend.full_precision():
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

    design = first.design if intercept else first.design.without_intercept()
    like = _blank(first.table, design, intercept, rows, weight / rows if weighted else None)
    size = batch_size * max(1, _PIECE_ELEMENTS // (design.inputs * batch_size))
    return Data(
        _with_first_piece(Pieces(chunks, like, design, missing, size), like), design, first.flat
    )


def read_again(chunks: Iterable[Any], total: Moments, stand_in: Table, missing: str) -> Table:
    """The rows of chunks that were reduced to `total`. Many rows are not read until they are used."""
    backend, design, rows = stand_in.backend, total._design, total.count
    like = _blank(stand_in, design, stand_in.intercept, rows, total.weight / rows).widened()
    like = like._replace(stored_eps=stand_in.stored_eps)
    if rows <= 2 * design.width + 2:  # no larger than their stand-in
        return _with_first_piece(Pieces(chunks, like, design, missing, rows), like)
    pieces = Pieces(chunks, like, design, missing, max(1, _PIECE_ELEMENTS // design.inputs))
    X, y = [
        backend.full((1, size), 0, backend.accum_dtype)
        for size in (design.inputs, stand_in.y.shape[-1])
    ]
    return like._replace(X=X, y=y, pieces=pieces)


def _blank(
    like: Table, design: Design, intercept: bool, rows: int, mean_weight: float | None
) -> Table:
    """A table without arrays, in the library and type of `like`."""
    backend, precision = like.backend, like.precision
    dtype = like.dtype if like.has_integer_targets else backend.working_dtype(precision)
    mean = None if mean_weight is None else backend.full((1, 1), mean_weight, backend.accum_dtype)
    return Table(
        backend,
        None,
        None,
        design.terms,
        design.width,
        precision,
        dtype,
        intercept,
        float(rows),
        mean,
        mean,
    )


def _with_first_piece(pieces: Pieces, like: Table) -> Table:
    X, y, weights = next(iter(pieces))
    return like._replace(
        X=X, y=y, weights=weights, pieces=pieces if pieces.rows > X.shape[0] else None
    )
