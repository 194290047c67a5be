"""Chunks that take part in a derivative. It needs all their rows, so they are put together."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from xpfit._backend import HOST, Backend, backend_of, leaves
from xpfit._inputs.arrays import Live, is_live
from xpfit._rows.faults import NoRows, refuse_stack
from xpfit._rows.read import read_data
from xpfit._rows.table import Table
from xpfit._streams.chunks import in_chunk, is_stream, numbered
from xpfit._streams.moments import read_chunk
from xpfit._types import Array


def joined_if_live(X: Any, y: Any, weights: Any, features: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, as they are or as the rows of all chunks.

    Any chunk of a list counts. Of other sources the first with rows decides, and a later one that
    requires a derivative is refused.
    """
    if weights is not None or not is_stream(X, y):
        return X, y, weights
    source, seen = (X, X) if isinstance(X, (list, tuple)) else _peek(X)
    chunks = [chunk for _, chunk in numbered(seen)]
    if any(is_live(value) for value in leaves(tuple(chunks))) or _has_live_terms(chunks, features):
        return _joined(source)
    return source, None, None


def _peek(source: Iterable[Any]) -> tuple[Iterable[Any], list[Any]]:
    """A source that still gives all its chunks, and those up to the first that has rows."""
    rest, seen = iter(source), []
    for _, chunk in numbered(rest):
        seen.append(chunk)
        if not _is_empty(chunk[0]):
            break
    started = itertools.chain(seen, rest)
    return started if rest is source else _Peeked(started, source), seen


def _is_empty(X: Any) -> bool:
    return tuple(getattr(X, "shape", ()))[:1] == (0,)


class _Peeked:
    """A source that was started once, to see its first chunk, and goes on from there."""

    def __init__(self, started: Iterable[Any], source: Iterable[Any]) -> None:
        self._started: Iterable[Any] | None = started
        self._source = source

    def __iter__(self) -> Any:
        started, self._started = self._started, None
        return iter(self._source if started is None else started)


def _has_live_terms(chunks: list[Any], features: Any) -> bool:
    """Whether a feature function holds a parameter, which only calling it can show."""
    first = next((chunk for chunk in chunks if not _is_empty(chunk[0])), None)
    if first is None or not features or backend_of(first[0]) is HOST:
        return False
    X, y, weights = first
    try:
        read_chunk(X, y, weights, features, "drop")
    except (ValueError, TypeError) as error:  # any other is raised again, with its chunk's number
        return isinstance(error, Live)
    return False


def _joined(chunks: Iterable[Any]) -> tuple[Any, Any, Any]:
    """X, y and the weights of all chunks."""
    listed = [chunk for _, chunk in numbered(chunks)]
    backend = next(one for chunk in listed if (one := backend_of(*chunk)) is not HOST)
    parts, flat = _tables(backend, listed)
    X = backend.xp.concat([part.X for part in parts])
    y = backend.xp.concat([_targets(part) for part in parts])
    return X, y[:, 0] if flat else y, _weights(backend, parts)


def _tables(backend: Backend, chunks: list[Any]) -> tuple[list[Table], bool]:
    """The chunks that have rows, and whether y has no axis of targets."""
    parts: list[Table] = []
    flat = True
    for number, (X, y, weights) in enumerate(chunks):
        with in_chunk(number), contextlib.suppress(NoRows):
            table, _, flat = read_data(backend, X, y, weights, comparable=True)
            refuse_stack(table)
            if parts and (table.width, table.y.shape[1]) != (parts[0].width, parts[0].y.shape[1]):
                raise ValueError("Its columns or its targets are not those of the first chunk.")
            parts.append(table)
    if not parts:
        raise ValueError("The chunks hold no rows.")
    return parts, flat


def _targets(table: Table) -> Array:
    """Integers stay as they are, so that they can be centred before they are narrowed."""
    return table.y if table.has_integer_targets else table.backend.cast(table.y, table.precision)


def _weights(backend: Backend, parts: list[Table]) -> Array | None:
    if all(part.weights is None for part in parts):
        return None
    each = [
        backend.full((part.rows, 1), 1, backend.wide)
        if part.weights is None
        else backend.widen(part.weights)
        for part in parts
    ]
    return backend.xp.concat(each)[:, 0]
