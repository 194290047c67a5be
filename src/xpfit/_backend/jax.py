"""JAX: placement, precision and factorisations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from xpfit._backend import jax_shards, sizes
from xpfit._backend.base import Backend, exponent_bits, fits_int32, safe_range
from xpfit._backend.jax_flow import JaxFlow
from xpfit._backend.linalg import Linalg
from xpfit._backend.products import Products
from xpfit._backend.pytrees import register_with_imported
from xpfit._backend.shards import Shards
from xpfit._backend.sizes import NARROW
from xpfit._backend.sparse import SparseArray
from xpfit._backend.trees import batch_shape, map_arrays
from xpfit._types import DType

#: Fetching this many flags is quicker than a program that reduces them.
_FEW_FLAGS = 4096
#: XLA sums more columns than this some ten times as slowly as it multiplies them by ones.
_SLOWLY_SUMMED = 4096

register_with_imported()

with jax.core.eval_context():
    _NO_TRACE = jax.extend.core.get_opaque_trace_state()


class JaxBackend(Backend):
    def __init__(self, x64: bool, on_cpu: bool) -> None:
        # Arrays made without a device follow the ones that they meet.
        super().__init__(jnp, None, "JAX", jnp.dtype("float64" if x64 else "float32"), on_cpu)
        self.flow, self.products, self.linalg = JaxFlow(self), _Products(self), _Linalg(self)
        self.sizes.has_views, self.sizes.compiles = False, True
        if on_cpu:
            self.sizes.run_rows = 1  # a compiled loop needs no help

    @property
    def traced(self) -> bool:
        return bool(jax.extend.core.get_opaque_trace_state() != _NO_TRACE)

    def detach[T](self, tree: T) -> T:
        return map_arrays(lax.stop_gradient, tree) if self.traced else tree

    def may_differentiate(self, inputs: Any) -> bool:
        return self.traced  # `grad` may yet be applied to a function that is already compiled

    def prefetch(self, *arrays: Any) -> None:
        if not self.on_cpu and not self.traced:
            jax.device_get(arrays)  # each array keeps its copy

    def any(self, mask: Any) -> bool:
        return bool(np.asarray(mask if mask.size < _FEW_FLAGS else mask.any()).any())

    def all(self, mask: Any) -> bool:
        return bool(np.asarray(mask if mask.size < _FEW_FLAGS else mask.all()).all())

    def full_precision(self) -> Any:
        return jax.default_matmul_precision("highest")

    @contextmanager
    def with_float64(self) -> Iterator[Backend]:
        if self.traced:  # a backward pass would run after the scope has ended
            yield self
            return
        with jax.enable_x64(True):
            yield _backend(True, self.on_cpu)

    def is_float(self, dtype: DType) -> bool:
        return bool(jnp.issubdtype(dtype, jnp.floating))

    def memory(self) -> int:
        stats = None if self.on_cpu else jax.local_devices()[0].memory_stats()
        return int(stats["bytes_limit"]) if stats else super().memory()

    def locate(self, array: Any) -> str | None:
        if isinstance(array, jax.core.Tracer) or not array.committed:
            return None
        return ", ".join(sorted(str(device) for device in array.devices()))

    def shards_of(self, X: Any, y: Any = None) -> Shards | None:
        return jax_shards.shards_of(self, X, y)

    def positions(self, mask: Any) -> Any:
        # The host must wait for their number anyway. JAX's `nonzero` would compile for each, and fails
        # on an Explicit mesh if there is none.
        return self.from_host(np.flatnonzero(self.to_host(mask))[:, None])

    def unlabelled(self, array: Any) -> Any:
        is_on_one = isinstance(array, jax.Array) and jax.typeof(array).sharding.mesh.size == 1
        return jax_shards.replicated(array) if is_on_one else array

    def whole(self, array: Any, name: str, beside: Any = None) -> Any:
        is_beside_shards = beside is not None and any(jax.typeof(beside).sharding.spec)
        return array if is_beside_shards else jax_shards.replicated(array)

    def read_sparse(self, X: Any) -> SparseArray:
        from xpfit._backend import jax_sparse  # noqa: PLC0415

        return jax_sparse.read(self, X)

    def from_host(self, values: Any, dtype: DType = None) -> Any:
        host = np.asarray(values, dtype)
        may_wrap = self.accum_dtype == jnp.float32 and host.dtype.kind in "iu"  # without x64
        if may_wrap and not fits_int32(host):
            host = host.astype(self.accum_dtype)
        return jax.device_put(host.astype(host.dtype.newbyteorder("="), copy=False))

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def move(self, array: Any, beside: Any) -> Any:
        here, there = self.locate(array), self.locate(beside)
        stays = not here or not there or here == there
        return array if stays else self.from_host(self.to_host(array))

    def pin(self, array: Any, beside: Any) -> Any:
        if self.traced:
            return array
        is_on_mesh = isinstance(place := beside.device, jax.NamedSharding)
        return jax.device_put(array, place.update(spec=jax.P()) if is_on_mesh else place)

    def add_at(self, values: Any, positions: Any, size: int) -> Any:
        return jax.ops.segment_sum(values, positions, size)

    def power_of_two(self, size: Any) -> Any:
        whole, exponent = exponent_bits(size.dtype.itemsize)
        usable = jnp.clip(jnp.where(size > 0, size, 1.0), *safe_range(self.xp.finfo(size.dtype)))
        return (lax.stop_gradient(usable).view(whole) & exponent).view(size.dtype)

    def slice_rows(self, matrix: Any, start: Any, count: int) -> Any:
        return lax.dynamic_slice_in_dim(matrix, start, count, -2, allow_negative_indices=False)

    def slice_columns(self, matrix: Any, start: Any, count: int) -> Any:
        return lax.dynamic_slice_in_dim(matrix, start, count, -1, allow_negative_indices=False)

    def take_rows(self, matrix: Any, index: Any) -> Any:
        return jnp.take(matrix, index, axis=-2, mode="clip")

    def scatter(self, matrix: Any, index: Any, rows: Any) -> Any:
        batch, (count, width) = batch_shape(matrix, rows), rows.shape[-2:]
        index, rows = [jnp.broadcast_to(one, (*batch, count, width)) for one in (index, rows)]
        matrix = jnp.broadcast_to(matrix, (*batch, matrix.shape[-2], width))
        return jnp.put_along_axis(matrix, index, rows, -2, inplace=False)

    def top_k(self, column: Any, count: int) -> Any:
        return lax.top_k(column[..., 0].astype(jnp.float32), count)[1][..., None]  # the fast kernel


class _Products(Products):
    def column_sums(self, matrix: Any, weights: Any = None) -> Any:
        if weights is None and matrix.shape[-1] > _SLOWLY_SUMMED:
            weights = jnp.ones((matrix.shape[-2], 1), matrix.dtype)
        return super().column_sums(matrix, weights)

    def _strip_width(self, matrix: Any) -> int:
        """Each strip is compiled and copied, so there are at most four."""
        return int(max(2 * NARROW, -(-matrix.shape[-1] // 4)))


class _Linalg(Linalg):
    def cholesky(self, matrix: Any) -> Any:
        return lax.linalg.cholesky(matrix, symmetrize_input=False)

    def solve_lower(self, lower: Any, right: Any, transposed: bool = False) -> Any:
        return solve_triangular(lower, right, trans=int(transposed), lower=True)

    def unit_lower_solver(self, like: Any) -> Callable[[Any, Any], Any]:
        return functools.partial(solve_triangular, lower=True, unit_diagonal=True)

    def qr_r(self, matrix: Any) -> Any:
        return jnp.linalg.qr(_without_layout(matrix), mode="r")

    def qr(self, matrix: Any) -> tuple[Any, Any]:
        return super().qr(_without_layout(matrix))


def _without_layout(matrix: Any) -> Any:
    """QR wants its columns contiguous, and XLA would pass that wish back to a copy of all of X."""
    return lax.optimization_barrier(matrix.reshape(-1)).reshape(matrix.shape)


_backend = functools.cache(JaxBackend)


def backend_of(array: Any) -> JaxBackend:
    if isinstance(array, jax.core.Tracer):
        platform = jax.default_backend()
    else:
        platform = next(iter(array.devices())).platform
    return _backend(bool(jax.config.jax_enable_x64), sizes.is_cpu(platform))
