"""What the array API standard lacks, for any library that follows it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xpfit._backend.flow import Flow
from xpfit._backend.trees import map_arrays
from xpfit._types import Array, DType, T

_TYPICAL_MEMORY = 2**34


class Backend(Flow):
    """One library on one device. Matrices are the last two axes; the others are members."""

    #: The size of a block of rows: it should stay in the cache.
    block_bytes = 2**22
    #: Fewest rows in a block, so that a wide product still runs at full speed.
    block_rows = 4096
    #: Rows that stochastic descent takes in one triangular solve, at up to 16 features.
    run_rows = 96
    #: Whether aᵀ·b is faster with the narrower matrix on the left.
    narrow_first = True
    #: Whether a slice shares memory.
    has_views = True

    def __init__(self, xp: Any, device: Any, name: str, wide: DType, on_cpu: bool = True) -> None:
        self.xp = xp
        self.device = device
        self.name = name
        #: The widest float that the device has.
        self.wide = wide
        self.integer = xp.int64 if wide == xp.float64 else xp.int32
        self.on_cpu = on_cpu
        if not on_cpu:
            self.block_bytes, self.block_rows, self.run_rows = 2**29, 8192, 2048

    @property
    def backend(self) -> Backend:
        return self

    def memory(self) -> int:
        """Bytes that the device holds."""
        if not hasattr(os, "sysconf"):
            return _TYPICAL_MEMORY
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def run_length(self, width: int) -> int:
        """Wider rows cost more to couple, so their runs are shorter, unless calls cost more."""
        share = min(1, math.sqrt(16 / width)) if self.on_cpu else 1
        return max(1, int(self.run_rows * share) // 8 * 8)

    def check_placement(self, X: Array) -> None:
        """Raise if blocks of rows cannot be read from X where it is."""

    def locate(self, array: Array) -> str | None:
        """The name of the device that `array` is bound to."""
        return str(array.device)

    # Numbers and arrays

    def eps(self, dtype: DType) -> float:
        return float(self.xp.finfo(dtype).eps)

    def is_float(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "real floating"))

    @contextmanager
    def widest(self) -> Iterator[Backend]:
        """A scope with this backend's twin that has float64, if one can be had, or else with itself."""
        yield self

    def working(self, dtype: DType) -> DType:
        """The type to multiply in for results that are accurate in `dtype`."""
        return dtype

    def place(self, values: Any, dtype: DType = None) -> Array:
        """Host data as an array on the device."""
        if dtype is None and self.wide != self.xp.float64:
            host = np.asarray(values)
            if host.dtype.itemsize > 4:
                small = host.dtype.kind in "iu" and np.abs(host).max(initial=0) < 2**31
                dtype = self.integer if small else self.wide
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def move(self, array: Array, beside: Array) -> Array:
        """An array of this library, on the device of `beside`."""
        if self.locate(array) == self.locate(beside):
            return array
        return self.place(self.to_host(array))

    def to_host(self, array: Array) -> Any:
        return np.from_dlpack(array, device="cpu")

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, size: int, dtype: DType = None) -> Array:
        return self.xp.arange(size, dtype=dtype, device=self.device)

    def total(self, array: Array, axis: int = -2) -> Array:
        """The sum along an axis, which stays."""
        return self.xp.sum(array, axis=axis, keepdims=True)

    def moveaxis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)

    def sign(self, array: Array) -> Array:
        return self.xp.sign(array)

    def at_least(self, array: Array, floor: float) -> Array:
        return self.xp.where(array < floor, floor, array)

    def every(self, mask: Array) -> Array:
        """Whether all of a matrix is true, with both axes kept."""
        return self.xp.all(mask, axis=(-2, -1), keepdims=True)

    def divide(self, top: Array | float, bottom: Array) -> Array:
        """top / bottom, and zero where `bottom` is zero."""
        zero = bottom == 0
        return self.xp.where(zero, 0.0, top / self.xp.where(zero, 1.0, bottom))

    def length(self, matrix: Array) -> Array:
        """The Euclidean length of each column, even if its squares are out of range."""
        largest = self.xp.max(self.xp.abs(matrix), axis=-2, keepdims=True)
        return largest * self.xp.sqrt(self.total(self.divide(matrix, largest) ** 2))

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

    def bucket(self, size: int) -> int:
        """A size of at least `size`, among few enough that each can be compiled."""
        return size

    def power_of_two(self, size: Array) -> Array:
        """A power of two just under `size`, or near one for zero: dividing by it is exact."""
        xp = self.xp
        exponent = xp.floor(xp.log2(xp.where(size > 0, size, 1.0)))
        # `pow` may round on a GPU; products of powers of two cannot.
        limit = -round(math.log2(xp.finfo(size.dtype).smallest_normal))
        bits = 2 ** self.arange(limit.bit_length())
        count = self.cast(xp.clip(xp.abs(exponent), 0, limit - 1), bits.dtype)
        factors = self.place([2.0**2**bit for bit in range(limit.bit_length())], size.dtype)
        power = xp.prod(xp.where(count[..., None] & bits != 0, factors, 1.0), axis=-1)
        return xp.where(exponent < 0, 1 / power, power)

    def diagonal(self, matrix: Array) -> Array:
        """The diagonal, as a column."""
        return self.xp.linalg.diagonal(matrix)[..., None]

    def add_diagonal(self, matrix: Array, column: Array) -> Array:
        return matrix + self.eye(matrix.shape[-1], matrix.dtype) * column

    def join(self, parts: list[Array], axis: int) -> Array:
        """Concatenate matrices whose leading axes broadcast."""
        xp = self.xp
        if any(part.shape[:-2] != parts[0].shape[:-2] for part in parts):
            batch = batch_shape(*parts)
            parts = [xp.broadcast_to(part, (*batch, *part.shape[-2:])) for part in parts]
        return xp.concat(parts, axis=axis)

    # Members

    def redo(self, mask: Array, function: Callable[..., T], inputs: Any, current: T) -> T:
        """`function(*inputs)` for the members in `mask`, at no cost to the others."""
        xp, batch = self.xp, tuple(mask.shape[:-2])
        if self.traced or math.prod(batch) == 1:
            return self.branch(mask, lambda: function(*inputs), current)
        flat = xp.reshape(mask, (-1,))
        members = xp.nonzero(flat)[0]
        if members.shape[0] in (0, flat.shape[0]):
            return function(*inputs) if members.shape[0] else current
        slots = xp.cumulative_sum(self.cast(flat, members.dtype)) - 1

        def pick(array: Array) -> Array:
            if array.ndim < 3:
                return array
            stack = xp.reshape(array, (-1, *array.shape[-2:]))
            if stack.shape[0] == 1:
                return stack
            owner = xp.broadcast_to(
                xp.reshape(self.arange(stack.shape[0]), array.shape[:-2]), batch
            )
            return xp.take(stack, xp.take(xp.reshape(owner, (-1,)), members), axis=0)

        def put(old: Array, new: Array) -> Array:
            new = xp.broadcast_to(new, (members.shape[0], *new.shape[-2:]))
            new = xp.take(new, xp.where(flat, slots, 0), axis=0)
            return xp.where(mask, xp.reshape(new, (*batch, *new.shape[-2:])), old)

        return map_arrays(put, current, function(*map_arrays(pick, inputs)))

    # Blocks of rows

    def rows(self, matrix: Array, start: Any, count: int) -> Array:
        return matrix[..., start : start + count, :]

    def take_rows(self, matrix: Array, index: Array) -> Array:
        return self.xp.take(matrix, index, axis=-2)

    def minus_row(self, matrix: Array, row: Array, scratch: bool = False) -> Array:
        """`scratch` says that `matrix` may be overwritten."""
        return matrix - row

    def with_ones(self, matrix: Array) -> Array:
        """`matrix` with a last column of ones."""
        return self.xp.concat([matrix, self.xp.ones_like(matrix[..., :1])], axis=-1)

    def transposed(self, matrix: Array) -> Array:
        """`matrix.mT`, in the layout that is best as the right side of a product."""
        return matrix.mT

    def times_row(self, matrix: Array, row: Array) -> Array:
        return matrix * row

    def column_sums(self, matrix: Array, weights: Array = None) -> Array:
        if weights is None:
            return self.cast(self.total(matrix), self.wide)
        return self.cross(matrix, weights).mT

    def column_dots(self, left: Array, right: Array) -> Array:
        return self.column_sums(left * right)

    # Products

    def share(self, function: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
        """`function(left, right)`, done once where all members of `right` share `left`."""
        xp, batch = self.xp, tuple(right.shape[:-2])
        if math.prod(batch) == 1 or math.prod(left.shape[:-2]) > 1 or left.ndim > right.ndim:
            return function(left, right)
        columns = xp.reshape(self.moveaxis(right, -2, 0), (right.shape[-2], -1))
        result = function(xp.reshape(left, left.shape[-2:]), columns)
        return self.moveaxis(xp.reshape(result, (result.shape[0], *batch, right.shape[-1])), 0, -2)

    def matmul(self, left: Array, right: Array) -> Array:
        return (
            self._matmul(left, right) if right.ndim == 2 else self.share(self._matmul, left, right)
        )

    def _matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def small_product(self, like: Array) -> Callable[[Array, Array, Array, int], Array]:
        """(c, a, b, sign) ↦ c + sign·a·b with the least overhead, where b is like `like`."""
        return lambda c, a, b, sign: c + a @ b if sign > 0 else c - a @ b

    def cross(self, left: Array, right: Array) -> Array:
        """leftᵀ right, in the widest float."""
        return self._cross(left, right) if right.ndim == 2 else self.share(self._cross, left, right)

    def _cross(self, left: Array, right: Array) -> Array:
        xp, rows = self.xp, left.shape[-2]
        if right.shape[-1] < left.shape[-1] and self.narrow_first:
            return self._cross(right, left).mT
        tiny = rows <= 256 and left.shape[-1] * right.shape[-1] <= 1024
        height = rows if tiny else self._stack_height(rows, left.shape[-1], right.shape[-1])
        if height >= rows:
            return self.cast(left.mT @ right, self.wide)
        if rest := rows % height:
            parts = [
                (self.rows(left, *cut), self.rows(right, *cut))
                for cut in ((0, rows - rest), (rows - rest, rest))
            ]
            return self._cross(*parts[0]) + self._cross(*parts[1])
        left, right = [
            xp.reshape(side, (*side.shape[:-2], rows // height, height, side.shape[-1]))
            for side in (left, right)
        ]
        return self.cast(self.total(left.mT @ right, -3)[..., 0, :, :], self.wide)

    def _stack_height(self, rows: int, left: int, right: int) -> int:
        """Rows per partial product. Short sums round less, and a stack runs in parallel."""
        height = 512 if max(left, right) <= 128 else 4096
        return rows if rows % height and rows < 4 * height else height

    def _strip_width(self, matrix: Array) -> int:
        return int(max(128, -(-matrix.shape[-1] // 8)))

    def upper_gram(self, matrix: Array, weights: Array = None) -> Array:
        """The upper triangle of matrixᵀ·weights·matrix. What lies below it is undefined."""
        weighted = matrix if weights is None else weights * matrix
        columns = matrix.shape[-1]
        width = self._strip_width(matrix)
        if width >= columns:
            return self.cross(matrix, weighted)
        strips = []
        for low in range(0, columns, width):
            high = min(low + width, columns)
            strip = self.cross(weighted[..., low:high], matrix[..., low:])
            blank = self.full((*strip.shape[:-1], low), 0, strip.dtype)
            strips.append(self.xp.concat([blank, strip], axis=-1))
        return self.xp.concat(strips, axis=-2)

    def mirror(self, upper: Array) -> Array:
        """The symmetric matrix of an `upper_gram`."""
        size = upper.shape[-1]
        if self._strip_width(upper) >= size:
            return upper
        index = self.arange(size)
        return self.xp.where(index[:, None] <= index[None, :], upper, upper.mT)

    # Factorisations. None raises on a value: a member that fails is NaN.

    def _per_member(self, function: Callable[..., Array], *stacks: Array) -> Array:
        """Apply a function of plain matrices to every member."""
        if all(stack.ndim == 2 for stack in stacks):
            return function(*stacks)
        xp, batch = self.xp, batch_shape(*stacks)
        flat = [
            xp.reshape(xp.broadcast_to(one, (*batch, *one.shape[-2:])), (-1, *one.shape[-2:]))
            for one in stacks
        ]
        result = self.stack(
            [function(*member) for member in zip(*map(self.unstack, flat), strict=True)]
        )
        return xp.reshape(result, (*batch, *result.shape[1:]))

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor."""
        try:
            return self.xp.linalg.cholesky(matrix)
        except ValueError:
            return (
                matrix * math.nan if matrix.ndim == 2 else self._per_member(self.cholesky, matrix)
            )

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        return self.xp.linalg.solve(lower.mT if transposed else lower, right)

    def small_solve(self, like: Array) -> Callable[[Array, Array], Array]:
        """`solve_unit_lower` with the least overhead, for right sides like `like`."""
        return self.solve_unit_lower

    def solve_unit_lower(self, matrix: Array, right: Array) -> Array:
        """Solve with the part of `matrix` below the diagonal, and ones on it."""
        return self.solve_lower(self.add_diagonal(self.xp.tril(matrix, k=-1), 1.0), right)

    def invert_lower(self, lower: Array) -> Array:
        identity = self.eye(lower.shape[-1], lower.dtype)
        return self.solve_lower(lower, self.xp.broadcast_to(identity, lower.shape))

    def triangle(self, matrix: Array) -> Array:
        """R of the reduced QR factorisation."""
        return self.qr(matrix)[1]

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = self.xp.linalg.qr(matrix, mode="reduced")
        return q, r

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """The eigenvalues as a rising column, and the eigenvectors."""
        values, vectors = self._eigh(matrix)
        return values[..., None], vectors

    def _eigh(self, matrix: Array) -> Any:
        return self.xp.linalg.eigh(matrix)

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        """U, the singular values as a column, and V. Non-finite entries count as zero."""
        u, values, vh = self._svd(self.xp.where(self.xp.isfinite(matrix), matrix, 0.0))
        return u, values[..., None], vh.mT

    def _svd(self, matrix: Array) -> Any:
        return self.xp.linalg.svd(matrix, full_matrices=False)


def batch_shape(*matrices: Array) -> tuple[int, ...]:
    """The leading axes that the matrices broadcast to."""
    shapes = [tuple(matrix.shape[:-2]) for matrix in matrices if matrix is not None]
    rank = max([len(shape) for shape in shapes])
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([max(sizes) for sizes in zip(*padded, strict=True)])
