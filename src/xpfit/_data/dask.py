"""Dask arrays and frames: each block is read once, on the worker that holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._data.chunks import in_chunk
from xpfit._inputs.arrays import read_array, read_host

#: Results that one task merges: few enough to hold at once, and enough for a shallow tree.
_FAN_IN = 8


def is_dask(value: Any) -> bool:
    kind = type(_unwrapped(value))
    return hasattr(kind, "__dask_graph__") and kind.__name__ != "Dataset"  # xarray's is a frame


def _unwrapped(value: Any) -> Any:
    """xarray's arrays have Dask's methods whether or not Dask holds their data."""
    return value.data if type(value).__name__ in ("DataArray", "Variable") else value


class Blocks:
    """The aligned blocks of rows. Iterating fetches them one at a time, as chunks."""

    def __init__(self, X: Any, y: Any, weights: Any) -> None:
        if y is None:
            raise TypeError("y is None. Pass the targets as a Dask array or series.")
        X, y, weights = map(_unwrapped, (X, y, weights))
        sides = [_row_blocks(X), _row_blocks(_like(X, y, "y"))]
        if weights is not None:
            sides.append(_row_blocks(_like(X, weights, "sample_weight")))
        if len({len(side) for side in sides}) > 1:
            raise ValueError(
                f"X, y and any weights have {[len(side) for side in sides]} blocks of unknown "
                "lengths, so they cannot be aligned. Take them from one collection."
            )
        self.delayed = list(zip(*sides, strict=True))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        import dask  # noqa: PLC0415

        return (_joined(dask.compute(block)[0]) for block in self.delayed)

    def reduce[T](
        self, measure: Callable[[Any, Any, Any], T], merge: Callable[[list[T]], T], groups: int = 1
    ) -> list[T]:
        """Merge `measure(X, y, weights)` on the workers. Block i counts in group i % groups."""
        import dask  # noqa: PLC0415

        def leaf(number: int, block: Any) -> T:
            X, y, *weights = _joined(block)
            with in_chunk(number):
                return measure(X, y, weights[0] if weights else None)

        def tree(parts: list[Any]) -> Any:
            while len(parts) > 1:
                starts = range(0, len(parts), _FAN_IN)
                parts = [dask.delayed(merge)(parts[at : at + _FAN_IN]) for at in starts]
            return parts[0]

        parts = [dask.delayed(leaf)(number, block) for number, block in enumerate(self.delayed)]
        roots = [tree(parts[group::groups]) for group in range(min(groups, len(parts)))]
        return list(dask.compute(*roots))


def map_rows(X: Any, function: Callable[[Any], Any], tail: tuple[int, ...], dtype: Any) -> Any:
    """A lazy array of `function` of each block of rows."""
    import dask.array  # noqa: PLC0415

    X = _unwrapped(X)
    blocks = _row_blocks(X)
    lengths = X.chunks[0] if hasattr(X, "chunks") else [math.nan] * len(blocks)
    compute = dask.delayed(lambda parts: function(_joined([parts])[0]))
    return dask.array.concatenate(
        [
            dask.array.from_delayed(compute(parts), (rows, *tail), dtype)
            for parts, rows in zip(blocks, lengths, strict=True)
        ]
    )


def _joined(block: Any) -> tuple[Any, ...]:
    """Each side with its blocks of columns put together."""
    return tuple(parts[0] if len(parts) == 1 else _side_by_side(parts) for parts in block)


def _side_by_side(parts: list[Any]) -> Any:
    backend = backend_of(parts[0])
    return backend.xp.concat([read_array(backend, part, "X") for part in parts], axis=1)


def _row_blocks(collection: Any) -> list[list[Any]]:
    if getattr(collection, "ndim", 2) not in (1, 2):
        raise ValueError(f"A Dask array must be (n,) or (n, d), but has shape {collection.shape}.")
    # Optimising each collection apart would read a source that they share once for each.
    blocks = collection.to_delayed(optimize_graph=False)
    if isinstance(blocks, np.ndarray):
        return blocks.reshape(len(blocks), -1).tolist()
    return [[one] for one in blocks]


def _like(X: Any, other: Any, name: str) -> Any:
    """`other` in the blocks of X, where the lengths of those are known."""
    import dask.array  # noqa: PLC0415

    if not is_dask(other):
        other = read_host(other, name)
    known = [hasattr(one, "dtype") and isinstance(one.shape[0], int) for one in (X, other)]
    if not all(known):
        if not is_dask(other):
            raise TypeError(
                f"The blocks of X have unknown lengths, so {name} must be in the same Dask blocks."
            )
        return other
    if X.shape[0] != other.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows but {name} has {other.shape[0]}.")
    if is_dask(other):
        return other.rechunk({0: X.chunks[0]})
    return dask.array.from_array(other, {0: X.chunks[0]}, name=False)
