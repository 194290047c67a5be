"""A descent's iterates as one matrix for each problem, which batches and files can hold."""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._types import Array


def flattened(backend: Backend, thetas: Array) -> Array:
    """From (epochs, ..., m, k) to (..., k·m, epochs): a column for each epoch, target after target."""
    rows = backend.xp.reshape(thetas.mT, (*thetas.shape[:-2], -1))
    return backend.moveaxis(rows, 0, -1)


def stacked(backend: Backend, columns: Array, n_targets: int) -> Array:
    """The way back."""
    rows = backend.moveaxis(columns, -1, 0)
    return backend.xp.reshape(rows, (*rows.shape[:-1], n_targets, -1)).mT
