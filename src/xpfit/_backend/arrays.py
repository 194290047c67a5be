"""Making, moving and reshaping arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpfit._backend.flow import Flow
from xpfit._backend.trees import map_arrays
from xpfit._types import Array, DType, T

Shape = tuple[int, ...]


class Arrays(Flow):
    """Matrices are the last two axes. Any before them are the members of a batch."""

    device: Any
    #: The widest float and integer that the device has.
    wide: DType
    integer: DType

    def locate(self, array: Array) -> str | None:
        """The name of the device that `array` is bound to."""
        return str(array.device)

    def eps(self, dtype: DType) -> float:
        return float(self.xp.finfo(dtype).eps)

    def is_float(self, dtype: DType) -> bool:
        return bool(self.xp.isdtype(dtype, "real floating"))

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

    def pin(self, array: Array, beside: Array) -> Array:
        """A moved array that stays on the device of `beside`. JAX's would follow their use."""
        return array

    def to_host(self, array: Array) -> Any:
        return np.from_dlpack(array, device="cpu")

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def widen(self, array: Array) -> Array:
        return self.cast(array, self.wide)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, size: int, dtype: DType = None) -> Array:
        return self.xp.arange(size, dtype=dtype, device=self.device)

    def total(self, array: Array, axis: int = -2) -> Array:
        """The sum along an axis, which stays."""
        return self.xp.sum(array, axis=axis, keepdims=True)

    def largest(self, matrix: Array) -> Array:
        """The maximum of each column, as a row."""
        return self.xp.max(matrix, axis=-2, keepdims=True)

    def moveaxis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)

    def sign(self, array: Array) -> Array:
        return self.xp.sign(array)

    def at_least(self, array: Array, floor: float) -> Array:
        return self.xp.where(array < floor, floor, array)

    def some(self, mask: Array) -> Array:
        """Whether any of a matrix is true, with both axes kept."""
        return self.xp.any(mask, axis=(-2, -1), keepdims=True)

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

    def redo(
        self, mask: Array, function: Callable[..., T], inputs: Any, current: T, most: int = 2**62
    ) -> T:
        """`function(*inputs)` for the members in `mask`, `most` at a time, at no cost to others."""
        xp, batch = self.xp, tuple(mask.shape[:-2])
        if not batch or self.traced or math.prod(batch) == 1:
            return self.branch(mask, lambda: function(*inputs), current)
        flat = xp.reshape(mask, (-1,))
        members = xp.nonzero(flat)[0]
        if members.shape[0] == 0:
            return current
        if members.shape[0] == flat.shape[0] <= most:
            return function(*inputs)
        slots = xp.where(flat, xp.cumulative_sum(self.cast(flat, members.dtype)) - 1, 0)

        def put(old: Array, *groups: Array) -> Array:
            new = xp.take(xp.concat(groups), slots, axis=0)
            return xp.where(mask, xp.reshape(new, (*batch, *new.shape[-2:])), old)

        return map_arrays(put, current, *self.map_members(function, inputs, batch, members, most))

    def map_members(
        self, function: Callable[..., T], inputs: Any, batch: Shape, members: Array, most: int
    ) -> list[T]:
        """`function(*inputs)` for each group of `most` of these members, with one leading axis."""
        results = []
        for start in range(0, members.shape[0], most):
            group = members[start : min(start + most, members.shape[0])]
            result = function(*self.take_members(inputs, batch, group))
            results.append(self.for_each_member(result, (group.shape[0],)))
        return results

    def take_members(self, tree: T, batch: Shape, members: Array) -> T:
        """The members at these positions in the flattened batch. What all share is not repeated."""
        xp = self.xp

        def take(array: Array) -> Array:
            count = math.prod(array.shape[:-2])
            if count == 1:
                return xp.reshape(array, (1, *array.shape[-2:])) if array.ndim > 3 else array
            index = members
            if count < math.prod(batch):
                owner = xp.broadcast_to(xp.reshape(self.arange(count), array.shape[:-2]), batch)
                index = xp.take(xp.reshape(owner, (-1,)), members)
            taken = self.take_rows(xp.reshape(array, (count, -1)), index)
            return xp.reshape(taken, (members.shape[0], *array.shape[-2:]))

        return map_arrays(take, tree)

    def for_each_member(self, tree: T, batch: Shape) -> T:
        """With all the leading axes on every array, so that such trees can be joined."""

        def spread(array: Array) -> Array:
            shape = (*batch, *array.shape[-2:])
            return array if tuple(array.shape) == shape else self.xp.broadcast_to(array, shape)

        return map_arrays(spread, tree)

    def filled(self, batch: Shape, value: int, dtype: DType) -> Array:
        """A `public` result with one value for all members."""
        return self.full(batch, value, dtype)

    def public(self, array: Array) -> Array:
        """A result as the library's own functions give it."""
        return array

    def rows(self, matrix: Array, start: Any, count: int) -> Array:
        return matrix[..., start : start + count, :]

    def take_rows(self, matrix: Array, index: Array) -> Array:
        return self.xp.take(matrix, index, axis=-2)

    def minus_row(self, matrix: Array, row: Array, scratch: bool = False) -> Array:
        """`scratch` says that `matrix` may be overwritten."""
        return matrix - row

    def add_into(self, scratch: Array, row: Array) -> Array:
        """The sum, for which `scratch` may be overwritten."""
        return scratch + row

    def with_ones(self, matrix: Array) -> Array:
        """`matrix` with a last column of ones."""
        return self.xp.concat([matrix, self.xp.ones_like(matrix[..., :1])], axis=-1)

    def transposed(self, matrix: Array) -> Array:
        """`matrix.mT`, in the layout that is best as the right side of a product."""
        return matrix.mT

    def times_row(self, matrix: Array, row: Array) -> Array:
        return matrix * row


def batch_shape(*matrices: Array) -> tuple[int, ...]:
    """The leading axes that the matrices broadcast to."""
    shapes = [tuple(one.shape[:-2]) for one in matrices if one is not None and one.ndim > 2]
    if len(shapes) < 2:
        return shapes[0] if shapes else ()
    rank = max([len(shape) for shape in shapes])
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([max(sizes) for sizes in zip(*padded, strict=True)])
