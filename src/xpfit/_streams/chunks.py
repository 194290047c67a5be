"""Iterables of (X, y) or (X, y, weights)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from xpfit._backend import HOST, is_array
from xpfit._inputs.arrays import Live
from xpfit._inputs.frames import is_frame
from xpfit._progress import track
from xpfit._streams.moments import Moments, add_up, check_alike, moments_of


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


def moments_of_chunks(
    chunks: Iterable[Any], features: Any, missing: str, progress: bool | None
) -> Moments:
    pending: list[Moments] = []
    for number, chunk in numbered(chunks, progress):
        with in_chunk(number):
            part = moments_of(*chunk, features, missing)
            if part.count and pending:
                check_alike(pending[0], part)
        if not part.count:
            continue
        pending.append(part)
        # A merge costs d³, so short chunks wait for each other.
        width = part._design.width
        if sum(min(one.count, width) + 1 for one in pending) > 3 * width + 16:
            pending = [add_up(pending)]
    return add_up(pending)
