"""Optional dependencies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(package: str, user: str) -> Iterator[None]:
    """Around the imports of `package`: if it is absent, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{user} needs {package}. Install it with: pip install {package}"
        ) from error
