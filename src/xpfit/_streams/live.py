"""Chunks that take part in a derivative. It needs all their rows, so they are put together."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from xpfit._backend import HOST, backend_of, leaves
from xpfit._inputs.arrays import Live, is_live
from xpfit._rows.faults import NoRows
from xpfit._rows.read import read_data
from xpfit._rows.table import Table
from xpfit._streams.chunks import in_chunk, is_stream, numbered
from xpfit._streams.moments import read_chunk


def joined_if_live(X: Any, y: Any, weights: Any, features: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, as they are or as the rows of all chunks.

    Any chunk of a list counts. Of other sources the first decides, and a later one is refused.
    """
    if weights is not None or not is_stream(X, y):
        return X, y, weights
    known = X
    if not isinstance(X, (list, tuple)):
        rest = iter(X)
        known = list(itertools.islice(rest, 1))
        X = (
            _Peeked(itertools.chain(known, rest), X)
            if rest is not X
            else itertools.chain(known, rest)
        )
    chunks = [chunk for _, chunk in numbered(known)]
    if any(is_live(value) for value in leaves(tuple(chunks))) or _has_live_terms(chunks, features):
        return _joined(X)
    return X, None, None


class _Peeked:
    """A source that was started once, to see its first chunk, and goes on from there."""

    def __init__(self, started: Iterable[Any], source: Iterable[Any]) -> None:
        self._started: Iterable[Any] | None = started
        self._source = source

    def __iter__(self) -> Any:
        started, self._started = self._started, None
        return iter(self._source if started is None else started)


def _has_live_terms(chunks: list[Any], features: Any) -> bool:
    if not chunks or not features or backend_of(chunks[0][0]) is HOST:
        return False
    try:
        X, y, weights = chunks[0]
        read_chunk(X, y, weights, features, "drop")
    except (ValueError, TypeError) as error:  # any other is raised again, with its chunk's number
        return isinstance(error, Live)
    return False


def _joined(chunks: Iterable[Any]) -> tuple[Any, Any, Any]:
    listed = list(numbered(chunks))
    backend = next(
        one for _, chunk in listed if (one := backend_of(chunk[0], *chunk[1:])) is not HOST
    )
    parts: list[Table] = []
    for number, chunk in listed:
        with in_chunk(number), contextlib.suppress(NoRows):
            table, _, flat = read_data(backend, *chunk, comparable=True)
            if table.batch:
                raise ValueError(
                    f"X must be (n,) or (n, d) here, but has shape {tuple(table.X.shape)}."
                )
            if parts and (table.width, table.y.shape[1]) != (parts[0].width, parts[0].y.shape[1]):
                raise ValueError("Its columns or its targets are not those of the first chunk.")
            parts.append(table)
    if not parts:
        raise ValueError("The chunks hold no rows.")
    xp, weights = backend.xp, None
    if any(part.weights is not None for part in parts):
        each = [
            backend.full((part.rows, 1), 1, backend.wide)
            if part.weights is None
            else backend.widen(part.weights)
            for part in parts
        ]
        weights = xp.concat(each)[:, 0]
    X = xp.concat([part.X for part in parts])
    y = xp.concat(
        [
            backend.cast(part.y, part.precision) if not part.has_integer_targets else part.y
            for part in parts
        ]
    )
    return X, y[:, 0] if flat else y, weights
