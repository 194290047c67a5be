"""The rows of a problem, and the one way to read them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import NARROW, Backend, batch_shape, map_arrays
from xpfit._features.term import Term
from xpfit._inputs.columns import Columns
from xpfit._types import Array, DType, T

#: Up to this many values, a pass costs little more than its calls, so extra care is cheap.
SMALL_TABLE = 2**16
#: Without these bits, any integer fits the float of its own size.
_LOW_BITS = 2**12 - 1
#: Far finer than any choice among penalties turns on.
_SCORING_TOLERANCE = 1e-9


class Pair(NamedTuple):
    """One number per column, as a row: `x` is (..., 1, d) and `y` is (..., 1, k)."""

    x: Array
    y: Array


class Block(NamedTuple):
    """Some rows: features (..., m, d), targets (..., m, k), and weights (..., m, 1) or None."""

    x: Array
    y: Array
    weights: Array

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * values


class Table(NamedTuple):
    """The caller's arrays, untouched, and what is done to each block as it is read."""

    backend: Backend
    X: Array
    y: Array
    terms: tuple[Term, ...]
    #: Features in all, with the terms.
    width: int
    #: The type of the results.
    precision: DType
    #: The type of the arithmetic, which may be wider.
    dtype: DType
    intercept: bool
    #: Rows of positive weight. Weights are read so that this is their sum too.
    present: Any
    weights: Array = None
    mean_weight: Array = None
    #: Whether some weights may be zero.
    masked: bool = False
    #: Powers of two that the columns are divided by, and what is then subtracted.
    unit: Pair | None = None
    centre: Pair | None = None
    #: The rows and the columns to read, if not all.
    selection: Array = None
    columns: Array = None
    #: The number, in the caller's arrays, of the first row of these.
    first_row: int = 0
    #: Whether to read all rows at once. The derivative of each slice is as large as the table.
    whole: bool = False
    #: What the stored rows have had subtracted already, in the user's units.
    offset: Pair | None = None
    #: The relative rounding of each feature, as a row, if the arrays above no longer show it.
    stored_eps: Array = None
    #: Whether the columns are so near zero that residuals need no centred copy of each block.
    near_zero: bool = False
    #: For a stream: yields X, y and weights, piece by piece. The arrays above are then the first.
    pieces: Any = None
    #: If its targets are members, the column of a piece's y that each one reads, (..., 1, 1).
    targets: Array = None
    #: Whether its fit only serves for an error on other rows, which needs fewer digits.
    only_scored: bool = False

    @property
    def rows(self) -> int:
        if self.pieces is not None:
            return int(self.pieces.rows)
        return int(self.X.shape[-2] if self.selection is None else self.selection.shape[0])

    @property
    def count(self) -> int:  # type: ignore[override]
        """`present`, of a single problem, on the host."""
        return int(self.present if isinstance(self.present, (int, float)) else self.present[0, 0])

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(self.X, self.y, self.weights)

    @property
    def is_small(self) -> bool:
        """Whether extra care costs next to nothing."""
        return self.rows * self._row_elements() <= SMALL_TABLE

    @property
    def is_tall(self) -> bool:
        """Whether it has more rows than its stand-in would have."""
        return self.rows > 2 * self.width + 2

    @property
    def is_stand_in(self) -> bool:
        """Whether its rows are made up, to have the moments of others."""
        return self.offset is not None

    @property
    def has_integer_targets(self) -> bool:
        return not self.backend.is_float(self.y.dtype)

    @property
    def rounds_terms(self) -> bool:
        """Whether its terms would come out more accurately in the widest float."""
        return bool(self.terms) and self.dtype != self.backend.accum_dtype

    @property
    def precision_name(self) -> str:
        return "float32" if self.backend.eps(self.precision) > 1e-10 else "float64"

    @property
    def tolerance(self) -> float:
        """The relative error to stay under: 2e-13 in float64 and 3e-6 in float32."""
        eps = self.backend.eps(self.precision)
        return float(max(eps ** (5 / 6) * 2, _SCORING_TOLERANCE if self.only_scored else 0.0))

    @property
    def origin(self) -> Array:
        """The centre of the features, in the widest float. The table must have one."""
        assert self.centre is not None
        return self.backend.upcast(self.centre.x)

    def widened(self) -> Table:
        backend = self.backend
        centre = map_arrays(lambda row: backend.upcast(row), self.centre)
        return self._replace(dtype=backend.accum_dtype, centre=centre)

    def present_rows(self) -> Any:
        """On the host, whether each row has a positive weight."""
        if not self.masked:
            return np.ones(self.rows, bool)
        return self.backend.to_host(self.backend.upcast(self.weights) != 0)[:, 0]

    def subset(self, index: Array) -> Table:
        """The rows at `index`, which must all be present."""
        if self.selection is not None:
            index = self.backend.xp.take(self.selection, index)
        return self._replace(selection=index, present=float(index.shape[0]))

    def part(self, index: Any) -> Table:
        """The present rows at a host `index`, as a problem of their own."""
        backend, rows = self.backend, len(index)
        part = self._replace(present=float(rows), masked=False)
        if (
            backend.sizes.has_views
            and rows == index[-1] - index[0] + 1
            and (index[1:] > index[:-1]).all()
        ):
            X, y, weights = map_arrays(
                lambda array: backend.slice_rows(array, int(index[0]), rows),
                (self.X, self.y, self.weights),
            )
            part = part._replace(X=X, y=y, weights=weights, first_row=int(index[0]))
        else:
            part = part.subset(backend.from_host(index))
        if self.weights is None:
            return part
        weights = (
            part.weights
            if part.selection is None
            else backend.take_rows(self.weights, part.selection)
        )
        share = backend.sum(backend.upcast(weights) / self.mean_weight) / rows
        return part._replace(mean_weight=self.mean_weight * share)

    def sample(self, rows: int) -> Table:
        """At most `rows` rows from all over the table."""
        if self.pieces is not None:
            return self._replace(pieces=None, present=float(self.X.shape[-2])).sample(rows)
        if self.rows <= rows:
            return self
        return self.subset(self.backend.arange(rows) * (self.rows // rows))

    def each_piece(self) -> Iterator[Table]:
        """Tables in memory that together hold the rows, in order."""
        if self.pieces is None:
            yield self
            return
        leading = (None,) * (self.X.ndim - 2) + (...,)
        for X, y, weights in self.pieces:
            if self.targets is not None:
                X, weights = map_arrays(lambda shared: shared[leading], (X, weights))
                y = self.backend.gather(y, self.targets, -1)
            y = None if self.y is None else y
            yield self._replace(X=X, y=y, weights=weights, pieces=None, targets=None)

    def block(self, start: Any, count: int) -> Block:
        backend = self.backend
        if self.selection is not None:
            return self.take(start + backend.arange(count))
        if count == self.rows:
            return self._prepare(self.X, self.y, self.weights)
        return self._read(lambda array: backend.slice_rows(array, start, count))

    def take(self, index: Array) -> Block:
        if self.selection is not None:
            index = self.backend.xp.take(self.selection, index)
        return self._read(lambda array: self.backend.take_rows(array, index))

    def materialised(self) -> Table:
        """The same table with all its features in one array."""
        if not self.terms and self.selection is None:
            return self
        raw = self._replace(unit=None, centre=None, offset=None, masked=False, mean_weight=1.0)
        x, y, weights = raw.block(0, self.rows)
        return self._replace(X=x, y=y, weights=weights, terms=(), selection=None)

    def with_columns(self, index: Array) -> Table:
        """The features at `index`, (..., 1, m), of a table without terms."""
        unit, centre, offset = [
            pair and pair._replace(x=self.backend.gather(pair.x, index, -1))
            for pair in (self.unit, self.centre, self.offset)
        ]
        return self._replace(
            columns=index,
            width=index.shape[-1],
            stored_eps=None,
            unit=unit,
            centre=centre,
            offset=offset,
        )

    def reduce(
        self,
        measure: Callable[[Block], T],
        combine: Callable[[Array, Array], Array] = operator.add,
        square: bool = False,
        copies: int = 1,
    ) -> T:
        """Combine `measure` of every block, which may build a d × d matrix or `copies` of it."""
        if self.pieces is not None:
            totals = (piece.reduce(measure, combine, square, copies) for piece in self.each_piece())
            return functools.reduce(functools.partial(map_arrays, combine), totals)
        if self.rows * self._row_elements() * copies <= SMALL_TABLE:
            return measure(self.block(0, self.rows))
        parallel = self._is_parallel() and not (square and self.width > NARROW)
        return self.backend.flow.reduce_blocks(
            lambda start, count: measure(self.block(start, count)),
            self.rows,
            self.block_size(square, copies),
            combine,
            parallel,
        )

    def fold(self, step: Callable[[T, Block], T], state: T) -> T:
        """Carry a d × d state through the blocks, in order."""
        if self.pieces is not None:
            for piece in self.each_piece():
                state = piece.fold(step, state)
            return state
        return self.backend.flow.fold_blocks(
            lambda state, start, count: step(state, self.block(start, count)),
            state,
            self.rows,
            self.block_size(square=True),
        )

    def map(self, compute: Callable[[Block], Array]) -> Array:
        """A result for each row."""
        return self.backend.flow.map_blocks(
            lambda start, count: compute(self.block(start, count)),
            self.rows,
            self.block_size(),
            self._is_parallel(),
        )

    def block_size(self, square: bool = False, copies: int = 1) -> int:
        if self.whole or not self.backend.can_stop:  # such a tracer would unroll the blocks
            return self.rows
        least = 8 if self.X.ndim == 2 else 256
        if square:  # adding up d × d matrices must cost little beside making them
            least = min(self.backend.sizes.gram_rows, max(1024, self.rows // 12))
        itemsize = 8 if self.dtype == self.backend.xp.float64 else 4
        size = max(
            self.backend.sizes.block_bytes // (itemsize * copies * self._row_elements()), least
        )
        if size < 512 or self.rows < 2048:
            return size
        # Equal blocks of whole stacks, and a short rest.
        return max(1, self.rows // -(-self.rows // size) // 512) * 512

    def _row_elements(self) -> int:
        width = 2 * self.width if self.terms else self.width  # their parts are held too
        if self.X.ndim == 2 and self.columns is None:
            return width + (0 if self.y is None else int(self.y.shape[-1]))
        targets = 0 if self.y is None else math.prod(self.batch) * self.y.shape[-1]
        return int(math.prod(batch_shape(self.X, self.weights, self.columns)) * width + targets)

    def _is_parallel(self) -> bool:
        return not any(getattr(term, "opaque", False) for term in self.terms)

    def _read(self, read: Callable[[Array], Array]) -> Block:
        y, weights = [None if array is None else read(array) for array in (self.y, self.weights)]
        return self._prepare(read(self.X), y, weights)

    def _prepare(self, x: Array, y: Array, weights: Array) -> Block:
        backend, dtype = self.backend, self.dtype
        if self.columns is not None:
            x = backend.gather(x, self.columns, -1)
        if self.terms:
            x = backend.cast(x, dtype)
            x = backend.xp.concat(
                [x.mT, *[term.build(backend, x).mT for term in self.terms]], axis=-2
            ).mT
        if weights is not None:
            weights = backend.cast(backend.upcast(weights) / self.mean_weight, dtype)
        if y is not None:
            whole = (
                self.centre is not None
                and y.dtype == backend.index_dtype
                and dtype == backend.accum_dtype
            )
            y = self._adjust_integers(y, weights) if whole else self._adjust(y, weights, 1)
        return Block(self._adjust(x, weights, 0), y, weights)

    def _adjust_integers(self, y: Array, weights: Array) -> Array:
        """Long targets are centred before they lose their last bits."""
        low = y & _LOW_BITS
        high = self._adjust(y - low, weights, 1)
        return high + self._replace(centre=None)._adjust(low, weights, 1)

    def _adjust(self, values: Array, weights: Array, side: int) -> Array:
        backend, xp = self.backend, self.backend.xp
        values = backend.cast(values, self.dtype)
        unit, centre = self.unit and self.unit[side], self.centre and self.centre[side]
        offset = self.offset and self.offset[side]
        if unit is not None:
            values = values / backend.cast(unit, self.dtype)
        if offset is not None:
            centre = (0.0 if centre is None else centre) - (
                offset if unit is None else offset / unit
            )
        if centre is not None:
            built = side == 0 and (bool(self.terms) or isinstance(self.X, Columns))
            values = backend.minus_row(values, centre, overwrite=built)
        if self.masked:
            # An absent row may hold anything. Harmless values stay, for the weight's derivative.
            harmless = xp.abs(values) < 1 / backend.eps(self.dtype)
            values = xp.where((weights != 0) | harmless, values, 0.0)
        return values
