"""One array library on one device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from xpfit._backend.flow import Flow
from xpfit._backend.linalg import Linalg
from xpfit._backend.products import Products
from xpfit._backend.shards import Shards
from xpfit._backend.sizes import Sizes, gpu_sizes, host_memory
from xpfit._backend.sparse import SparseArray
from xpfit._backend.transfers import Prefetched
from xpfit._backend.trees import batch_shape
from xpfit._types import Array, DType, Index, Namespace, Operand, Shape


class Backend:
    """Makes, moves and reduces arrays. Its four parts do the rest.

    As it stands it serves any library that follows the standard. An adapter overrides what its
    library does faster or cannot trace, here or in a part of its own.

    A matrix is the last two axes of an array. Any axes before them hold a batch of problems, and
    reductions keep their axis, so that results broadcast against their inputs.
    """

    #: False where a loop cannot end on the value of an array.
    can_stop = True
    _prefetched: Prefetched | None = None

    def __init__(
        self, xp: Any, device: Any, name: str, accum_dtype: DType, on_cpu: bool = True
    ) -> None:
        self.xp: Namespace = xp
        self.device = device
        self.name = name
        self.on_cpu = on_cpu
        #: The accumulation dtype: the widest float that the device has.
        self.accum_dtype = accum_dtype
        self.index_dtype = xp.int64 if accum_dtype == xp.float64 else xp.int32
        self.flow = Flow(self)
        self.products = Products(self)
        self.linalg = Linalg(self)
        self.sizes = Sizes() if on_cpu else gpu_sizes(self.memory())

    @property
    def backend(self) -> Backend:
        """So that a `kernel` can take it as its first argument."""
        return self

    # Tracing and derivatives

    @property
    def traced(self) -> bool:
        """Whether values are out of reach, so that nothing can be raised on them."""
        return False

    def detach[T](self, tree: T) -> T:
        return tree

    def may_differentiate(self, inputs: Any) -> bool:
        return False

    # Reading values, for which the host waits

    def prefetch(self, *arrays: Array | None) -> None:
        """Wait once for these flags and counts. `any`, `all` and `largest` then have them at hand."""
        if not self.on_cpu and not self.traced:
            self._prefetched = Prefetched(self, tuple([one for one in arrays if one is not None]))

    def any(self, mask: Array) -> bool:
        copy = self._at_hand(mask)
        return bool(self.xp.any(mask) if copy is None else copy.any())

    def all(self, mask: Array) -> bool:
        copy = self._at_hand(mask)
        return bool(self.xp.all(mask) if copy is None else copy.all())

    def largest(self, counts: Array) -> int:
        copy = self._at_hand(counts)
        return int((self.to_host(counts) if copy is None else copy).max())

    def _at_hand(self, array: Array) -> Any:
        return None if self._prefetched is None else self._prefetched.get(array)

    # Precision

    def full_precision(self) -> AbstractContextManager[Any]:
        """A scope with full-precision products and no floating-point warnings."""
        return np.errstate(all="ignore")

    @contextmanager
    def with_float64(self) -> Iterator[Backend]:
        """A scope with a twin that has float64, if one can be had, or else with itself."""
        yield self

    def working_dtype(self, dtype: DType) -> DType:
        """The type to multiply in for results that are accurate in `dtype`."""
        return dtype

    def eps(self, dtype: DType) -> float:
        return float(self.xp.finfo(dtype).eps)

    @property
    def accum_eps(self) -> float:
        return self.eps(self.accum_dtype)

    def is_float(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "real floating"))

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def upcast(self, array: Array) -> Array:
        return self.cast(array, self.accum_dtype)

    # Placement

    def memory(self) -> int:
        """Bytes that the device holds."""
        free_and_total = getattr(self.device, "mem_info", None)  # as CuPy has it
        return host_memory() if free_and_total is None else int(free_and_total[1])

    def locate(self, array: Array) -> str | None:
        """The name of the device that `array` is bound to."""
        return str(array.device)

    def shards_of(self, X: Array, y: Array | None = None) -> Shards | None:
        """How the rows of X are split among devices, if they are. Raises for any other split."""
        return None

    def unlabelled(self, array: Array) -> Array:
        """Without a mark that it is sharded, if all its shards are on one device."""
        return array

    def whole(self, array: Array, name: str, beside: Array | None = None) -> Array:
        """Not sharded, or refused, unless it stands `beside` one that is."""
        return array

    def read_sparse(self, X: Any) -> SparseArray:
        """From one of this library's, as `is_sparse` tells them."""
        raise NotImplementedError

    def from_host(self, values: Any, dtype: DType = None) -> Array:
        if dtype is None and self.accum_dtype != self.xp.float64:
            host = np.asarray(values)
            if host.dtype.itemsize > 4:
                dtype = self.index_dtype if fits_int32(host) else self.accum_dtype
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def to_host(self, array: Any) -> Any:
        return np.from_dlpack(array, device="cpu")

    def move(self, array: Array, beside: Array) -> Array:
        """An array of this library, on the device of `beside`."""
        if self.locate(array) == self.locate(beside):
            return array
        return self.from_host(self.to_host(array))

    def pin(self, array: Array, beside: Array) -> Array:
        """A moved array that stays on the device of `beside`. JAX's would follow their use."""
        return array

    def as_result(self, array: Array) -> Array:
        """As the library's own functions give it: NumPy makes a scalar of what has no axes."""
        return array

    # Making arrays

    def full(self, shape: Shape, value: float, dtype: DType = None) -> Array:
        """In the accumulation dtype, unless another is named. So is `eye`."""
        dtype = self.accum_dtype if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def full_result(self, shape: Shape, value: int, dtype: DType) -> Array:
        return self.full(shape, value, dtype)

    def eye(self, size: int, dtype: DType = None) -> Array:
        dtype = self.accum_dtype if dtype is None else dtype
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, size: int, dtype: DType = None) -> Array:
        return self.xp.arange(size, dtype=dtype, device=self.device)

    # Reductions

    def sum(self, array: Array, axis: int = -2) -> Array:
        """Of each column, unless another axis is named."""
        return self.xp.sum(array, axis=axis, keepdims=True)

    def max(self, matrix: Array, axis: int = -2) -> Array:
        return self.xp.max(matrix, axis=axis, keepdims=True)

    def count(self, mask: Array) -> Array:
        """The true entries of each column, as floats."""
        return self.sum(self.upcast(mask))

    def norm(self, matrix: Array) -> Array:
        """The Euclidean length of each column, even if its squares are out of range."""
        largest = self.max(self.xp.abs(matrix))
        scaled = matrix / self.xp.where(largest > 0, largest, 1.0)
        return largest * self.xp.sqrt(self.sum(scaled * scaled))

    def add_at(self, values: Array, positions: Array, size: int) -> Array:
        """For each of `size` positions, the sum of the floats or the rows that are at it.

        The standard has nothing for it, so a library without an adapter leaves it to the host.
        """
        sums = np.zeros((size, *values.shape[1:]))
        np.add.at(sums, self.to_host(positions), self.to_host(values))
        return self.from_host(sums, values.dtype)

    def any_per_problem(self, mask: Array) -> Array:
        return self.xp.any(mask, axis=(-2, -1), keepdims=True)

    def all_per_problem(self, mask: Array) -> Array:
        return self.xp.all(mask, axis=(-2, -1), keepdims=True)

    # Entry by entry

    def sign(self, array: Array) -> Array:
        return self.xp.sign(array)

    def at_least(self, array: Array, floor: float) -> Array:
        return self.xp.where(array < floor, floor, array)

    def safe_divide(self, top: Operand, bottom: Array) -> Array:
        """top / bottom, and zero where `bottom` is zero."""
        zero = bottom == 0
        return self.xp.where(zero, 0.0, top / self.xp.where(zero, 1.0, bottom))

    def power_of_two(self, size: Array) -> Array:
        """A power of two just under `size`, or near one for zero: dividing by it is exact."""
        xp = self.xp
        exponent = xp.floor(xp.log2(xp.where(size > 0, size, 1.0)))
        # `pow` may round on a GPU; products of powers of two cannot.
        limit = -round(math.log2(xp.finfo(size.dtype).smallest_normal))
        bits = 2 ** self.arange(limit.bit_length())
        count = self.cast(xp.clip(xp.abs(exponent), 0, limit - 1), bits.dtype)
        factors = self.from_host([2.0**2**bit for bit in range(limit.bit_length())], size.dtype)
        power = xp.prod(xp.where(count[..., None] & bits != 0, factors, 1.0), axis=-1)
        return xp.where(exponent < 0, 1 / power, power)

    def minus_row(self, matrix: Array, row: Array) -> Array:
        return matrix - row

    # Parts of arrays

    def diagonal(self, matrix: Array) -> Array:
        """As a column."""
        return self.xp.linalg.diagonal(matrix)[..., None]

    def add_diagonal(self, matrix: Array, column: Operand, dtype: DType = None) -> Array:
        total = matrix + self.eye(matrix.shape[-1], matrix.dtype) * column
        return total if dtype is None else self.cast(total, dtype)

    def slice_rows(self, matrix: Array, start: Index, count: int) -> Array:
        return matrix[..., start : start + count, :]

    def slice_columns(self, matrix: Array, start: Index, count: int) -> Array:
        return matrix[..., start : start + count]

    def take_rows(self, matrix: Array, index: Array) -> Array:
        return self.xp.take(matrix, index, axis=-2)

    def gather(self, array: Array, index: Array, axis: int) -> Array:
        """`take_along_axis`, with broadcasting."""
        xp, rank = self.xp, max(array.ndim, index.ndim)
        axis %= rank
        array, index = [one[(None,) * (rank - one.ndim) + (...,)] for one in (array, index)]
        if math.prod(index.shape) == index.shape[axis]:
            return xp.take(array, xp.reshape(index, (-1,)), axis=axis)
        shape = [max(pair) for pair in zip(array.shape, index.shape, strict=True)]
        array, index = [
            xp.broadcast_to(one, (*shape[:axis], one.shape[axis], *shape[axis + 1 :]))
            for one in (array, index)
        ]
        return xp.take_along_axis(array, index, axis=axis)

    def submatrix(self, matrix: Array, index: Array) -> Array:
        """The rows and the columns at `index`, (..., m, 1)."""
        return self.gather(self.gather(matrix, index, -2), index.mT, -1)

    def scatter(self, matrix: Array, index: Array, rows: Array) -> Array:
        """A copy of `matrix` with `rows` at the distinct positions `index`, (..., m, 1)."""
        xp, n_rows, count = self.xp, matrix.shape[-2], index.shape[-2]
        # The standard cannot assign at positions, so each position looks itself up among them.
        offsets = xp.reshape(self.arange(math.prod(index.shape[:-2])), (*index.shape[:-2], 1, 1))
        keys = xp.reshape(index + n_rows * offsets, (-1,))
        order, wanted = xp.argsort(keys), n_rows * offsets + self.arange(n_rows)[:, None]
        slots = xp.searchsorted(xp.take(keys, order), xp.reshape(wanted, (-1,)))
        source = xp.take(order, xp.clip(slots, max=keys.shape[0] - 1))
        is_given = xp.reshape(xp.take(keys, source), wanted.shape) == wanted
        found = self.gather(rows, xp.reshape(source % count, wanted.shape), -2)
        return xp.where(is_given, found, matrix)

    def positions(self, mask: Array) -> Array:
        """Of the true entries of a single column, as a column. Its length depends on the values."""
        return self.xp.nonzero(mask[:, 0])[0][:, None]

    def top_k(self, column: Array, count: int) -> Array:
        """The positions of the `count` largest entries, in any order. Float32 may judge them."""
        return self.xp.argsort(-column, axis=-2, stable=False)[..., :count, :]

    def concat(self, parts: list[Array], axis: int) -> Array:
        """Of matrices whose leading axes broadcast."""
        xp = self.xp
        if any(part.shape[:-2] != parts[0].shape[:-2] for part in parts):
            batch = batch_shape(*parts)
            parts = [xp.broadcast_to(part, (*batch, *part.shape[-2:])) for part in parts]
        return xp.concat(parts, axis=axis)

    def batch_innermost(self, array: Array) -> Array:
        """The same array, laid out so that work entry by entry loops over its leading axes."""
        return array

    def unstack(self, stack: Array) -> Any:
        return self.xp.unstack(stack)

    def moveaxis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)


def exponent_bits(itemsize: int) -> tuple[str, int]:
    """The integer type of a float's size, and the bits that hold its exponent."""
    return ("int32", 0xFF << 23) if itemsize == 4 else ("int64", 0x7FF << 52)


def safe_range(info: Any) -> tuple[float, float]:
    """Where a power of two and its inverse are both normal floats."""
    return 2 * float(info.smallest_normal), 1 / (2 * float(info.smallest_normal))


def fits_int32(host: Any) -> bool:
    """Whether a NumPy array holds integers that a device without 64-bit types keeps."""
    return bool(host.dtype.kind in "iu" and np.abs(host).max(initial=0) < 2**31)
