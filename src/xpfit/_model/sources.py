"""The one problem that an eager function works on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xpfit._backend import backend_of
from xpfit._inputs.options import check_flag
from xpfit._model.polynomials import check_terms
from xpfit._rows.read import Data as Source
from xpfit._rows.read import read_data

__all__ = ["Source", "open_source"]


@contextmanager
def open_source(
    X: Any,
    y: Any,
    weights: Any,
    features: Any,
    intercept: bool,
    missing: str,
    progress: bool | None,
    caller: str,
    rows: bool = False,
) -> Iterator[Source]:
    """The checked data, detached from any derivative, in a scope of full precision."""
    backend = backend_of(X, y, weights)
    if progress is not None:
        check_flag("progress", progress)
    if backend.traced:
        raise TypeError(
            f"xpfit.{caller} reads values as it goes, so it cannot be traced. Only fit can."
        )
    with backend.exact():
        source = read_data(backend, X, y, weights, features, intercept, missing)
        if source.table.batch:
            raise ValueError(
                f"xpfit.{caller} takes one problem, but X has shape {tuple(source.table.X.shape)}. "
                "Only fit takes leading axes."
            )
        source = source._replace(table=backend.detach(source.table))
        check_terms(source.table, source.design)
        yield source
