"""Rows that can be read again and again, a block at a time, whether or not they are in memory."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from xpfit._backend import Backend, Node, map_arrays
from xpfit._data.coordinates import Coordinates, Params
from xpfit._linalg.tolerances import Precision
from xpfit._matrix import Dense, DesignMatrix
from xpfit._matrix.subsets import ColumnSubset, Densified
from xpfit._types import Array, Merge, Operand, Shape, given

if TYPE_CHECKING:
    from xpfit._data.dataset import Dataset

#: Up to this many values, a pass costs little more than its calls, so extra care is cheap.
SMALL_DATASET = 2**16
#: To factor a matrix of this size takes no longer than the calls of a hundred conjugate gradients.
FEW_SPARSE_FEATURES = 1024
#: A larger Gram matrix may have this many values for each of the sparse entries.
_GRAM_PER_ENTRY = 1


class Dims(NamedTuple):
    """All that the choice of a route, of a block size or of a refusal may depend on."""

    n_rows: int
    n_features: int
    n_targets: int
    #: The leading axes of the problems, and those in which the features or the weights differ.
    batch: Shape = ()
    x_batch: Shape = ()
    #: Whether the features are computed as they are read.
    is_computed: bool = False
    #: Whether the rows are split among devices.
    is_sharded: bool = False
    #: If its blocks are sparse, the values that a row holds on average.
    row_entries: int | None = None

    @property
    def is_sparse(self) -> bool:
        return self.row_entries is not None

    @property
    def row_elements(self) -> int:
        """The values in one row of a block. What features are computed from is held too."""
        features = self.row_entries or self.n_features
        features = 2 * features if self.is_computed else features
        if not self.batch:
            return features + self.n_targets
        return math.prod(self.x_batch) * features + math.prod(self.batch) * self.n_targets

    @property
    def is_small(self) -> bool:
        return self.n_rows * self.row_elements <= SMALL_DATASET and not self.is_sparse

    @property
    def is_wide(self) -> bool:
        """Whether n × n matrices serve better than d × d ones. They need all rows in one place."""
        return self.n_features > self.n_rows and not self.is_sharded

    @property
    def suits_gram(self) -> bool:
        """Whether an exact fit is best served by d × d matrices."""
        if self.is_wide or self.row_entries is None:
            return not self.is_wide
        n_entries = self.n_rows * self.row_entries * self.n_targets
        return (
            self.n_features <= FEW_SPARSE_FEATURES
            or self.n_features**2 <= _GRAM_PER_ENTRY * n_entries
        )


class Block(NamedTuple):
    """Some rows, in the working dtype. The weights, (..., m, 1), average one over all samples."""

    backend: Backend
    X: DesignMatrix
    targets: Array | None
    weights: Array | None

    @property
    def x(self) -> Array:
        """The features as an array, for what products cannot do."""
        return self.X.to_dense(self.backend)

    @property
    def y(self) -> Array:
        return given(self.targets)

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * values

    def predict(self, params: Params) -> Array:
        backend, dtype = self.backend, self.X.dtype
        values = self.X.matvec(backend, backend.cast(params.coef, dtype))
        return values + backend.cast(params.centred_intercept, dtype)

    def residuals(self, params: Params) -> Array:
        """The predictions less the targets."""
        return self.predict(params) - self.y

    def any_in_row(self, test: Callable[[Array], Array]) -> Array:
        """Whether a feature or a target passes a test that zero fails, as a column."""
        flags = self.X.any_in_row(self.backend, test)
        return (
            flags if self.targets is None else flags | Dense(self.y).any_in_row(self.backend, test)
        )

    def largest(self, values: Array) -> Array:
        return Dense(values).largest(self.backend, self.weights)


class Fold[T](NamedTuple):
    """A state without rows, how a block enters it, and how those of several devices become one."""

    empty: Callable[[], T]
    step: Callable[[T, Block], T]
    join: Callable[[list[T]], T]


class Source(Node, ABC):
    """A `Dataset`, or `Chunks` that yield one at a time. Methods that give a source copy no rows."""

    dims: Dims

    @property
    @abstractmethod
    def meta(self) -> Dataset:
        """A dataset with the columns and the types of every part."""

    @property
    @abstractmethod
    def n_samples(self) -> Operand:
        """The rows of positive weight, in each problem."""

    @abstractmethod
    def parts(self) -> Iterator[Dataset]:
        """Datasets in memory that together hold the rows, in order."""

    @abstractmethod
    def apply(self, change: Callable[[Dataset], Dataset]) -> Self:
        """With `change` applied to each part."""

    @property
    def backend(self) -> Backend:
        return self.meta.precision.backend

    def combine[T](self, measure: Callable[[Dataset], T], merge: Merge = operator.add) -> T:
        """Merge `measure` of all parts."""
        return functools.reduce(functools.partial(map_arrays, merge), map(measure, self.parts()))

    def reduce[T](
        self,
        measure: Callable[[Block], T],
        merge: Merge = operator.add,
        gram: bool = False,
        copies: int = 1,
    ) -> T:
        """Merge `measure` of all blocks. It may build a `gram` matrix, or `copies` of its block."""
        return self.combine(lambda part: part.reduce(measure, merge, gram, copies), merge)

    def fold[T](self, fold: Fold[T], copies: int = 1) -> T:
        """Carry a d × d state through the blocks, in order."""
        state = fold.empty()
        for part in self.parts():
            state = part.carry(fold.step, state, copies)
        return state

    @abstractmethod
    def subsample(self, n_rows: int) -> Dataset:
        """At most so many rows, from all over the first part. They may guess, but never decide."""

    def in_coordinates(self, coordinates: Coordinates) -> Self:
        return self.apply(lambda part: part.in_coordinates(coordinates))

    def with_precision(self, precision: Precision) -> Self:
        return self.apply(lambda part: replace(part, precision=precision))

    def upcast(self) -> Self:
        precision = self.meta.precision
        return self if precision.is_widest else self.with_precision(precision.upcast())

    def densely(self) -> Self:
        """For passes that read `block.x`."""
        if not self.dims.is_sparse:
            return self
        return self.apply(lambda part: replace(part, X=Densified(part.X)))

    def without_targets(self) -> Self:
        return self.apply(lambda part: replace(part, y=None))

    def take_columns(self, index: Array) -> Self:
        """The features at `index`, (..., 1, m)."""
        return self.apply(lambda part: replace(part, X=ColumnSubset(part.X, index)))
