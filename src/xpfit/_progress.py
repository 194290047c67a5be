"""A progress bar for long loops, which short ones never pay for."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator

from xpfit._backend import Backend

#: Seconds before a bar appears unasked: about when a person starts to wonder.
_PATIENCE = 2.0


def track[T](
    items: Iterable[T], total: int | None, unit: str, backend: Backend, progress: bool | None
) -> Iterable[T]:
    """`items`, with a bar: at once if `progress`, or by default when someone has been waiting."""
    if progress is False or backend.traced or not (progress or _is_watched()):
        return items
    return _with_bar(iter(items), total, unit, 0.0 if progress else _PATIENCE)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _with_bar[T](items: Iterator[T], total: int | None, unit: str, delay: float) -> Iterator[T]:
    done, deadline = 0, time.monotonic() + delay
    while time.monotonic() < deadline:
        try:
            yield next(items)
        except StopIteration:
            return
        done += 1
    from tqdm.auto import tqdm  # noqa: PLC0415 (slow to import)

    yield from tqdm(items, total=total, initial=done, unit=unit, leave=False)
