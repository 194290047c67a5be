"""JAX's BCOO and BCSR arrays."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from xpfit._backend.base import Backend
from xpfit._backend.sparse import SparseArray, matrix_shape


def read(backend: Backend, X: Any) -> SparseArray:
    shape, listed = matrix_shape(X.shape), X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if listed.n_batch or listed.n_dense:
        listed = listed.update_layout(n_batch=0, n_dense=0)
    listed = listed.reshape(shape).astype(backend.accum_dtype)
    if not listed.unique_indices:
        listed = listed.sum_duplicates()
    if not listed.indices_sorted:
        listed = listed.sort_indices()
    rows, columns = listed.indices.astype(backend.index_dtype).T
    entries = JaxSparse(backend, listed.data, rows, columns, shape)
    is_inside = (rows < shape[0]) & (columns < shape[1])  # the others only fill up its arrays
    return entries if is_inside.all() else entries.zeroed(~is_inside).without_zeros()


class JaxSparse(SparseArray):
    def max_at(self, values: Any, positions: Any, size: int) -> Any:
        return jnp.zeros(size, values.dtype).at[positions].max(values)

    def _product(self, right: Any, source: Any, target: Any, size: int) -> Any:
        return _product(self.values, right, source, target, size)


@functools.partial(jax.jit, static_argnums=4)
def _product(values: Any, right: Any, source: Any, target: Any, size: int) -> Any:
    """A column at a time, since the terms of all would take many times the matrix."""
    add_at = functools.partial(jax.ops.segment_sum, segment_ids=target, num_segments=size)
    return jax.lax.map(lambda column: add_at(values * column[source]), right.T).T
