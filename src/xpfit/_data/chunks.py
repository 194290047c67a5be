"""Iterables of (X, y) or (X, y, weights)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from xpfit._backend import HOST, backend_of, is_array
from xpfit._data.faults import NoRows, refuse_stack
from xpfit._data.read import Read, read_data
from xpfit._inputs.arrays import Live, refuse_live
from xpfit._inputs.frames import is_frame
from xpfit._progress import track


def is_stream(X: Any, y: Any) -> bool:
    if (
        y is not None
        or is_array(X)
        or is_frame(X)
        or not isinstance(X, Iterable)
        or isinstance(X, (str, dict))
    ):
        return False
    # A list of rows has numbers where a list of chunks has arrays.
    return (
        not isinstance(X, (list, tuple))
        or not X
        or (isinstance(X[0], (list, tuple)) and any(map(_has_rows, X[0])))
    )


def _has_rows(value: Any) -> bool:
    return (isinstance(value, Sized) and not isinstance(value, str)) or bool(
        getattr(value, "ndim", 0)
    )


def numbered(
    chunks: Iterable[Any], progress: bool | None = False
) -> Iterator[tuple[int, tuple[Any, Any, Any]]]:
    total = len(chunks) if isinstance(chunks, (list, tuple)) else None
    for number, chunk in enumerate(track(chunks, total, "chunk", HOST, progress)):
        if not isinstance(chunk, (tuple, list)) or len(chunk) not in (2, 3):
            raise TypeError(
                f"In chunk {number}: expected (X, y) or (X, y, weights), not {type(chunk).__name__}."
            )
        yield number, (chunk[0], chunk[1], chunk[2] if len(chunk) == 3 else None)


@contextmanager
def in_chunk(number: int) -> Iterator[None]:
    """Say in any error which chunk it is about, counting from 0."""
    try:
        yield
    except Live as error:
        raise ValueError(
            f"In chunk {number}: an input requires derivatives. Chunks have them only in xpfit.fit "
            "and xpfit.path, and only if they are a list or the first one requires them too. "
            "Otherwise call .detach() on it, or use torch.no_grad()."
        ) from error
    except (ValueError, TypeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"In chunk {number}: {error}") from error


def read_chunk(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Read | None:
    """The data of one problem, or None if no row is present."""
    backend = backend_of(X, y, weights)
    refuse_live(backend, (), "xpfit.moments")
    try:
        with backend.full_precision():
            read = read_data(backend, X, y, weights, features, True, missing, comparable=True)
    except NoRows:
        return None
    refuse_stack(read.data, "xpfit.moments")
    refuse_live(backend, read.data, "xpfit.moments")
    read.data.on_one_device("xpfit.moments, or a chunk,")
    return read._replace(data=backend.detach(read.data))


def refuse_weights(weights: Any) -> None:
    if weights is not None:
        raise ValueError(
            "With chunks, give the weights as the third item of each, not as sample_weight."
        )


def check_reiterable(chunks: Iterable[Any]) -> None:
    if isinstance(chunks, Iterator):
        raise TypeError(
            "A descent reads the chunks many times, but a generator is spent after once. Pass a list, "
            'or an object whose __iter__ starts again; or use solver="normal", which reads them once.'
        )
