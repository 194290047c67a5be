"""Rows in memory: the caller's arrays, untouched, and the passes over their blocks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from xpfit._backend import NARROW, Backend, batch_shape, leaves
from xpfit._backend.shards import Shards
from xpfit._backend.sizes import PARTIAL_SUM_ROWS
from xpfit._data import source
from xpfit._data.coordinates import Coordinates
from xpfit._data.source import Block, Dims, Source
from xpfit._linalg.tolerances import Precision
from xpfit._matrix import Dense, DesignMatrix, RowRange, Rows, select_rows
from xpfit._matrix.centred import Centred, CentredIntegers
from xpfit._matrix.sparse import Sparse
from xpfit._matrix.subsets import RowSubset
from xpfit._types import Array, Merge, Operand, Shape, given

#: Fewest rows in a block: enough for BLAS to reuse a column, and in a batch for each small product.
_FEWEST_ROWS, _FEWEST_BATCHED_ROWS = 8, 256
#: Blocks for a Gram matrix may be this short, if that keeps them to a twelfth of the dataset.
_FEWEST_GRAM_ROWS, _FEWEST_GRAM_BLOCKS = 1024, 12
#: A block that is no copy may be longer, so that fewer d × d matrices are made and added up. Beyond
#: this many rows, a float32 sum would round by more than its error estimate allows.
_IN_PLACE_ROWS_PER_FEATURE, _LONGEST_GRAM_SUM = 8, 2**15
#: A sparse block has this many entries for each number that its products give.
_ENTRIES_PER_RESULT = 4


class Weights(NamedTuple):
    #: As they were given, (..., n, 1).
    values: Array
    #: The mean and the count of the positive ones.
    mean: Array
    n_positive: Operand
    #: Whether some may be zero. Such a row is absent, and may hold anything.
    has_zeros: bool


@dataclass(eq=False)
class Dataset(Source):
    precision: Precision
    X: DesignMatrix
    #: (..., n, k), or None for rows that are only predicted.
    y: DesignMatrix | None = None
    weights: Weights | None = None
    #: Whether to read all rows at once. The derivative of each slice is as large as the whole.
    in_one_block: bool = False

    def __post_init__(self) -> None:
        X, y = self.X, self.y
        weights = None if self.weights is None else self.weights.values
        *leading, n_rows, n_features = X.shape
        *y_leading, _, n_targets = (0, 0) if y is None else y.shape
        batches: tuple[Shape, Shape] = (), ()
        if leading or y_leading:
            batches = batch_shape(X, y, weights), batch_shape(X, weights)
        self.dims = Dims(
            n_rows, n_features, n_targets, *batches, X.is_computed, False, X.row_entries
        )

    @property
    def meta(self) -> Dataset:
        return self

    @property
    def backend(self) -> Backend:
        return self.precision.backend

    @property
    def shards(self) -> Shards:
        return Shards(self.backend)

    @property
    def n_samples(self) -> Operand:
        return float(self.dims.n_rows) if self.weights is None else self.weights.n_positive

    @property
    def has_absent_rows(self) -> bool:
        return self.weights is not None and self.weights.has_zeros

    @property
    def has_integer_targets(self) -> bool:
        return not self.backend.is_float(given(self.y).dtype)

    @property
    def target_eps(self) -> float:
        """The relative error that a target may carry once it is read."""
        return self.precision.working_eps if self.has_integer_targets else self.precision.eps

    @property
    def total_weight(self) -> Array:
        """The sum of the weights as they were given."""
        if self.weights is None:
            return self.backend.full((1, 1), self.dims.n_rows)
        return self.weights.mean * self.weights.n_positive

    def count(self) -> int:
        """`n_samples` of a single problem, on the host."""
        count = self.n_samples
        return int(count if isinstance(count, (int, float)) else count[0, 0])

    def mean_weight(self) -> float:
        """Of a single problem's positive weights, as they were given."""
        return 1.0 if self.weights is None else float(self.weights.mean[0, 0])

    def any_in_rows(self, mask: Array) -> bool:
        """`backend.any`, of a mask with a row for each row."""
        backend = self.backend
        if not self.dims.is_sharded:
            return backend.any(mask)
        return backend.any(self.shards.reduce(backend.count, mask) > 0)

    def present_rows(self) -> Any:
        """On the host, whether each row has a positive weight."""
        if self.weights is None or not self.weights.has_zeros:
            return np.ones(self.dims.n_rows, bool)
        return self.backend.to_host(self.backend.upcast(self.weights.values) != 0)[..., 0].ravel()

    # Other views of the same arrays

    def on_one_device(self, caller: str) -> Dataset:
        """For a `caller` that reads rows by their position. Raises if they are sharded."""
        return self

    def parts(self) -> Iterator[Dataset]:
        yield self

    def apply(self, change: Callable[[Dataset], Dataset]) -> Self:
        return change(self)  # type: ignore[return-value]

    def in_coordinates(self, coordinates: Coordinates) -> Dataset:
        x_scale, y_scale, x_shift, y_shift, _ = coordinates
        X, y = self.X, self.y
        if x_scale is not None or x_shift is not None:
            X = Centred(X, x_scale, x_shift)
        if y is not None and (y_scale is not None or y_shift is not None):
            is_long = y.dtype == self.backend.index_dtype and self.precision.is_widest
            y = (CentredIntegers if is_long else Centred)(y, y_scale, y_shift)
        return Dataset(self.precision, X, y, self.weights, self.in_one_block)

    def targets_alone(self) -> Dataset:
        """For a pass that need not read X: the targets are its matrix."""
        return Dataset(self.precision, given(self.y), None, self.weights, self.in_one_block)

    def inputs_alone(self) -> Dataset:
        """For a pass that needs neither terms nor targets."""
        return replace(self, X=self.X.without_terms(), y=None)

    def subset(self, rows: Rows) -> Dataset:
        """These rows, which all count as samples. Their weights keep their scale."""
        X, weights = RowSubset(self.X, rows), self.weights
        if weights is not None:
            values = select_rows(self.backend, weights.values, rows)
            weights = weights._replace(values=values, n_positive=float(X.shape[-2]))
        return replace(self, X=X, y=self.y and RowSubset(self.y, rows), weights=weights)

    def part(self, index: Any) -> Dataset:
        """The rows at a host `index`, which must all be present, as a problem of their own."""
        backend, n_rows = self.backend, len(index)
        is_range = n_rows == index[-1] - index[0] + 1 and (index[1:] > index[:-1]).all()
        as_view = is_range and backend.sizes.has_views
        part = self.subset(RowRange(int(index[0]), n_rows) if as_view else backend.from_host(index))
        if part.weights is not None:
            values, mean, *_ = part.weights
            share = backend.sum(backend.upcast(values) / mean) / n_rows
            part = replace(part, weights=Weights(values, mean * share, float(n_rows), False))
        return part

    def without_absent_rows(self) -> Dataset:
        if not self.has_absent_rows:
            return self
        present = self.subset(self.backend.from_host(np.flatnonzero(self.present_rows())))
        return replace(present, weights=given(present.weights)._replace(has_zeros=False))

    def subsample(self, n_rows: int) -> Dataset:
        if self.dims.n_rows <= n_rows:
            return self
        return self.subset(self.backend.arange(n_rows) * (self.dims.n_rows // n_rows))

    def materialised(self) -> Dataset:
        """With all its features in one matrix, for a solver that reads them often, or by columns."""
        if isinstance(self.X, Dense) or (isinstance(self.X, Sparse) and self.X.is_weighed):
            return self
        eps = self.X.input_eps(self.precision)
        if self.dims.is_sparse:
            X = self.without_targets().block().X
            assert isinstance(X, Sparse)
            return replace(self, X=replace(X, entries=X.entries.without_zeros(), stored_eps=eps))
        backend, everything = self.backend, RowRange(0, self.dims.n_rows)
        values = self.X.row_block(backend, everything, self.precision.working).to_dense(backend)
        return replace(self, X=Dense(values, eps))

    def first_rows(self, count: int) -> Array:
        """Of X, in the type of the results."""
        backend, dtype = self.backend, self.precision.result
        rows = RowRange(0, min(count, self.dims.n_rows))
        return backend.cast(self.X.row_block(backend, rows, dtype).to_dense(backend), dtype)

    # Passes

    def block(self, rows: Rows | None = None) -> Block:
        """These rows, or all."""
        backend, dtype = self.precision.backend, self.precision.working
        rows = RowRange(0, self.dims.n_rows) if rows is None else rows
        X = self.X.row_block(backend, rows, dtype).astype(backend, dtype)
        y, weights = None, None
        if self.y is not None:
            y = backend.cast(self.y.row_block(backend, rows, dtype).to_dense(backend), dtype)
        if self.weights is not None:
            weights = backend.upcast(select_rows(backend, self.weights.values, rows))
            weights = backend.cast(weights / self.weights.mean, dtype)
            if y is not None and self.weights.has_zeros:
                y = Dense(y).weighed(backend, weights, True).to_dense(backend)
        X = X.weighed(backend, weights, self.has_absent_rows)
        return Block(backend, X, y, weights)

    def reduce[T](
        self,
        measure: Callable[[Block], T],
        merge: Merge = operator.add,
        gram: bool = False,
        copies: int = 1,
    ) -> T:
        dims = self.dims
        if dims.n_rows * dims.row_elements * copies <= source.SMALL_DATASET:
            return measure(self.block())
        return self.backend.flow.reduce_blocks(
            lambda start, count: measure(self.block(RowRange(start, count))),
            dims.n_rows,
            self.block_rows(gram, copies),
            merge,
            self.repays_threads(gram, copies),
        )

    def carry[T](self, step: Callable[[T, Block], T], state: T, copies: int) -> T:
        return self.backend.flow.fold_blocks(
            lambda state, start, count: step(state, self.block(RowRange(start, count))),
            state,
            self.dims.n_rows,
            self.block_rows(gram=True, copies=copies),
        )

    def map(self, compute: Callable[[Block], Array], copies: int = 1) -> Array:
        """A result for each row. It may make `copies` of its block."""
        if self.dims.is_small:
            return compute(self.block())
        return self.backend.flow.map_blocks(
            lambda start, count: compute(self.block(RowRange(start, count))),
            self.dims.n_rows,
            self.block_rows(copies=copies),
            self.repays_threads(copies=copies),
        )

    @property
    def is_read_in_place(self) -> bool:
        """Whether a block of X is no copy, so that one product with all rows is the fastest."""
        is_plain = isinstance(self.X, Dense) and self.X.dtype == self.precision.working
        return is_plain and not self.has_absent_rows

    def repays_threads(self, gram: bool = False, copies: int = 1) -> bool:
        """Not where BLAS has threads on most of the work, nor where reading calls a user's function."""
        is_mostly_products = gram or (copies == 1 and not self.dims.is_computed)
        if self.X.columns_read > NARROW and is_mostly_products:
            return False
        if self.dims.is_sparse:  # its many short steps would wait for each other
            return False
        return not any(getattr(leaf, "opaque", False) for leaf in leaves(self.X))

    def block_rows(self, gram: bool = False, copies: int = 1) -> int:
        backend, n_rows = self.backend, self.dims.n_rows
        if self.in_one_block or not backend.can_stop:  # such a tracer would unroll the blocks
            return n_rows
        itemsize = 4 if self.precision.is_float32 else 8
        size = backend.sizes.block_bytes // (itemsize * copies * self.dims.row_elements)
        size = max(size, fewest_block_rows(backend, self.dims, gram))
        if entries := self.dims.row_entries:
            # A block's results are dense, so it needs enough entries to repay them.
            results = self.dims.n_features * (self.dims.n_features if gram else copies)
            is_whole = self.X.is_whole and copies == 1
            return n_rows if is_whole else max(size, _ENTRIES_PER_RESULT * results // entries)
        if gram and self.dims.n_features > NARROW:  # a short rest would cost a whole d × d matrix
            in_place = min(_IN_PLACE_ROWS_PER_FEATURE * self.dims.n_features, _LONGEST_GRAM_SUM)
            size = max(size, in_place) if self.is_read_in_place else size
            return math.ceil(n_rows / math.ceil(n_rows / size))
        if size < PARTIAL_SUM_ROWS or n_rows < 4 * PARTIAL_SUM_ROWS:
            return size
        # Equal blocks of whole partial sums, and a short rest.
        n_blocks = -(-n_rows // size)
        return max(1, n_rows // n_blocks // PARTIAL_SUM_ROWS) * PARTIAL_SUM_ROWS


def in_memory(data: Source | None) -> Dataset:
    assert isinstance(data, Dataset), "this route is selected only for rows in memory"
    return data


def fewest_block_rows(backend: Backend, dims: Dims, gram: bool) -> int:
    if not gram:
        count = _FEWEST_BATCHED_ROWS if dims.batch else _FEWEST_ROWS
        # With fewer rows than targets, a block's d × k products would be larger than it is.
        return max(count, min(dims.n_targets, dims.n_features))
    # Adding up d × d matrices must cost little beside making them.
    count = min(backend.sizes.gram_rows, max(_FEWEST_GRAM_ROWS, dims.n_rows // _FEWEST_GRAM_BLOCKS))
    return max(count, 2 * dims.n_features)
