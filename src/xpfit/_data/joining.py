"""Chunks that are put together: for a derivative, and if their moments would dwarf them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, is_sparse, leaves, map_arrays
from xpfit._data.chunks import in_chunk, is_stream, numbered, read_chunk
from xpfit._data.faults import NoRows, refuse_stack
from xpfit._data.read import read_data, row_weights
from xpfit._inputs.arrays import Live, is_live, read_sparse
from xpfit._matrix.sparse import Sparse, stacked
from xpfit._types import Array, HostArray, given

#: The moments of this many columns take 32 MB, and each merge of two a second. Sparse chunks of more
#: are joined, which takes the memory of their entries.
_MOST_SPARSE_COLUMNS = 2048


def joined_if_needed(X: Any, y: Any, weights: Any, features: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights, as they are or as the rows of all chunks.

    Any chunk of a list counts. Of other sources the first with rows decides, and a later one that
    requires a derivative is refused.
    """
    if weights is not None or not is_stream(X, y):
        return X, y, weights
    source, chunks = _peek(X)
    is_needed = any(is_live(value) for value in leaves(tuple(chunks))) or _are_vast(chunks)
    if is_needed or _has_live_terms(chunks, features):
        return _joined(source, chunks)[0]
    return source, None, None


def joined_if_vast(chunks: Iterable[Any]) -> tuple[tuple[Any, Any, Any], HostArray]:
    """The same for sparse chunks alone, and then the number of each row's chunk, or else None."""
    source, seen = _peek(chunks)
    return _joined(source, seen) if _are_vast(seen) else ((source, None, None), None)


def _are_vast(chunks: list[Any]) -> bool:
    return any(is_sparse(X) and math.prod(X.shape[1:]) > _MOST_SPARSE_COLUMNS for X, *_ in chunks)


def _peek(source: Iterable[Any]) -> tuple[Iterable[Any], list[Any]]:
    """A source that still gives all its chunks; and all of a list, or else up to the first with rows."""
    if isinstance(source, (list, tuple)):
        return source, [chunk for _, chunk in numbered(source)]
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


class _Chunk(NamedTuple):
    x: Any
    y: Array
    weights: Array | None
    #: Whether y came without an axis for its targets.
    flat: bool


def _joined(source: Iterable[Any], seen: list[Any]) -> tuple[tuple[Any, Any, Any], HostArray]:
    """X, y and the weights of all chunks, in the library of those `seen`; and each row's chunk."""
    numbers, is_vast = [], _are_vast(seen)
    backends = (backend_of(*chunk) for chunk in seen)
    backend = next((one for one in backends if one is not HOST), HOST)
    parts: list[_Chunk] = []
    for number, chunk in numbered(source):
        with in_chunk(number), contextlib.suppress(NoRows):
            parts.append(_copied(backend, *chunk, is_vast))
            numbers.append(number)
            if len({(part.x.shape[1], part.y.shape[1]) for part in (parts[0], parts[-1])}) > 1:
                raise ValueError("Its columns or its targets are not those of the first chunk.")
    if not parts:
        raise ValueError("The chunks hold no rows.")
    each = [part.x for part in parts]
    X = stacked(backend, each) if is_vast else backend.xp.concat(each)
    y = backend.xp.concat([part.y for part in parts])
    rows = X, y[:, 0] if parts[0].flat else y, _weights(backend, parts)
    return rows, np.repeat(numbers, [part.y.shape[0] for part in parts])


def _copied(backend: Backend, X: Any, y: Any, weights: Any, is_vast: bool) -> _Chunk:
    """A source may fill the same buffer with its next chunk."""
    data, _, flat = read_data(backend, X, y)
    refuse_stack(data.on_one_device("A chunk"), "A chunk")
    # Integers stay as they are, so that they can be centred before they are narrowed.
    y = given(data.y).to_dense(backend)
    y = y if data.has_integer_targets else backend.cast(y, data.precision.result)
    # Weights are checked once they are joined. Those of a whole chunk may be zero, yet have derivatives.
    if weights is not None:
        weights = row_weights(backend, data.X, y.shape, weights, comparable=True)
    if is_vast and not is_sparse(X):
        raise TypeError("Its X is dense, but that of other chunks is sparse. Make them all sparse.")
    x = Sparse(read_sparse(backend, X).copy(), X.dtype) if is_vast else data.X.to_dense(backend)
    chunk = _Chunk(x, y, weights, flat)
    return map_arrays(lambda array: backend.xp.astype(array, array.dtype, copy=True), chunk)


def _weights(backend: Backend, parts: list[_Chunk]) -> Array | None:
    if all(part.weights is None for part in parts):
        return None
    each = [
        backend.full((x.shape[0], 1), 1) if weights is None else backend.upcast(weights)
        for x, _, weights, _ in parts
    ]
    return backend.xp.concat(each)[:, 0]
