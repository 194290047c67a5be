"""A dataset whose rows are split among devices. A pass reads each shard in place, and then merges."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xpfit._backend import map_arrays
from xpfit._backend.shards import Shards
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset
from xpfit._data.source import Block, Fold, Source
from xpfit._matrix import Dense, DesignMatrix, Rows
from xpfit._types import Array, Merge, given


def sharded(data: Dataset, shards: Shards) -> ShardedDataset:
    """From arrays as the caller gave them, and without weights yet."""
    n_rows = shards.n_rows(data.X.any_array)
    held = _refilled(data, *map_arrays(shards.hold, _stored(data)))
    return ShardedDataset(held.precision, held.X, held.y, None, False, shards, n_rows)


@dataclass(eq=False)
class ShardedDataset(Dataset):
    """Its X, y and weights are as the shards hold them. Its dimensions are those of all rows."""

    split: Shards = None  # type: ignore[assignment]
    n_rows: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dims = self.dims._replace(n_rows=self.n_rows, is_sharded=True)

    @property
    def shards(self) -> Shards:
        return self.split

    def on_one_device(self, caller: str) -> Dataset:
        if self.shards.is_certain:
            raise _refusal(caller)
        return self._plain()

    def _plain(self) -> Dataset:
        return Dataset(self.precision, self.X, self.y, self.weights, self.in_one_block)

    def _on_shard[T](self, function: Callable[[Dataset], T]) -> Callable[..., T]:
        """As a function of one shard's arrays."""
        return lambda *arrays: function(_refilled(self._plain(), *arrays))

    # Other views of the same arrays

    def in_coordinates(self, coordinates: Coordinates) -> ShardedDataset:
        plain = super().in_coordinates(coordinates)
        return replace(self, X=plain.X, y=plain.y)

    def targets_alone(self) -> Dataset:
        return replace(self, X=given(self.y), y=None)

    def subsample(self, n_rows: int) -> Dataset:
        """Equally many from each shard, where they stay."""
        count = max(1, n_rows // self.shards.count)
        if self.shards.fewest_rows(self.n_rows) <= count:
            return self

        def sample(*arrays: Any) -> tuple[Any, ...]:
            index = self.backend.arange(count) * (arrays[0].shape[-2] // count)
            return map_arrays(lambda array: self.backend.take_rows(array, index), arrays)

        total = count * self.shards.count
        few = _refilled(self, *self.shards.map(sample, *_stored(self)))
        weights = few.weights and few.weights._replace(n_positive=float(total))
        return replace(few, weights=weights, n_rows=total)

    def materialised(self) -> Dataset:
        if isinstance(self.X, Dense):
            return self
        values = replace(self, y=None, weights=None).map(lambda block: block.x)
        return replace(self, X=Dense(values, self.X.input_eps(self.precision)))

    def first_rows(self, count: int) -> Array:
        count = min(count, self.shards.fewest_rows(self.n_rows))
        first = self._on_shard(lambda part: part.first_rows(count))
        return self.shards.gather(first, *_stored(self))[0]

    # Passes

    def combine[T](self, measure: Callable[[Dataset], T], merge: Merge = operator.add) -> T:
        return self.shards.reduce(self._on_shard(measure), *_stored(self), merge=merge)

    reduce = Source.reduce  # by `combine`, and not by blocks as in memory

    def fold[T](self, fold: Fold[T], copies: int = 1) -> T:
        of_shard = self._on_shard(lambda part: part.fold(fold, copies))
        return fold.join(self.shards.gather(of_shard, *_stored(self)))

    def map(self, compute: Callable[[Block], Array], copies: int = 1) -> Array:
        of_shard = self._on_shard(lambda part: part.map(compute, copies))
        return self.shards.map(of_shard, *_stored(self))

    @property
    def is_read_in_place(self) -> bool:
        return False

    # What would gather the rows

    def block(self, rows: Rows | None = None) -> Block:
        raise _refusal("This call")

    def subset(self, rows: Rows) -> Dataset:
        raise _refusal("This call")


def _refusal(caller: str) -> ValueError:
    return ValueError(
        f"{caller} needs the rows on one device, but X is sharded. Sharded rows go to fit with an "
        "exact solver or batch descent, path, infer with classical errors, predict, score and cost."
    )


def _stored(data: Dataset) -> tuple[Any, ...]:
    """The arrays with an entry for each row."""
    return data.X.any_array, data.y and data.y.any_array, data.weights and data.weights.values


def _refilled[T](data: T, x: Array, y: Array, weights: Array) -> T:
    """With these in the place of its `_stored` arrays."""
    assert isinstance(data, Dataset)

    def around(matrix: DesignMatrix, values: Array) -> DesignMatrix:
        return map_arrays(lambda array: values if array is matrix.any_array else array, matrix)

    own = data.weights and data.weights._replace(values=weights)
    return replace(data, X=around(data.X, x), y=data.y and around(data.y, y), weights=own)
