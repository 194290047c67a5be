"""JAX: rows over the axes of a mesh, seen from outside `shard_map` or from within it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard

from xpfit._backend.base import Backend
from xpfit._backend.shards import Shards, refuse_layout
from xpfit._backend.trees import leaves, map_arrays

#: What `map` has made within a kernel. Those of its results stay sharded, and the others are replicated.
_row_results: ContextVar[list[Any]] = ContextVar("row_results")


def shards_of(backend: Backend, X: Any, y: Any) -> Shards | None:
    if isinstance(X, jax.core.Tracer):
        if jax.sharding.get_abstract_mesh().manual_axes:
            return _within_shard_map(backend, X, y)
        sharding = jax.typeof(X).sharding
    elif X.is_fully_replicated:
        return None
    elif not isinstance(sharding := X.sharding, NamedSharding):
        raise refuse_layout(sharding)
    mesh, (first, *others) = sharding.mesh, tuple(sharding.spec) or (None,)
    if any(others) or (first and X.ndim > 2):
        raise refuse_layout(sharding.spec)
    # A tracer does not show its Auto axes. The rows are taken to span them, if they can.
    axes = first or tuple(mesh.auto_axes)
    axes = axes if isinstance(axes, tuple) else (axes,)
    count = math.prod(mesh.shape[axis] for axis in axes)
    is_tall_table = X.ndim == 2 and X.shape[0] > X.shape[1] and not X.shape[0] % count
    is_among_many = hasattr(X, "batch_dim")  # under `vmap`, the problems are what may be split
    if count == 1 or not (first or (is_tall_table and not is_among_many)):
        return None
    return _OverMesh(backend, count, bool(first), mesh, axes)


def replicated(array: Any) -> Any:
    """On Explicit axes, a sharded array cannot be sliced."""
    sharding = jax.typeof(array).sharding
    return reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


@dataclass(frozen=True)
class _OverMesh(Shards):
    mesh: Any = None
    axes: tuple[Any, ...] = ()

    def hold(self, array: Any) -> Any:
        if not self.backend.traced:
            return jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(self.axes)))
        explicit = tuple(axis for axis in self.axes if axis in self.mesh.explicit_axes)
        if not explicit:
            return array
        return reshard(array, NamedSharding(self.mesh, PartitionSpec(explicit)))

    def map[T](self, function: Callable[..., T], *rows: Any) -> T:
        def rows_first(*own: Any) -> T:
            return map_arrays(lambda array: jnp.moveaxis(array, -2, 0), function(*own))

        results = self._on_each(rows_first, rows, PartitionSpec(self.axes))
        results = map_arrays(lambda array: jnp.moveaxis(array, 0, -2), results)
        _row_results.get([]).extend(leaves(results))
        return results

    def _summed[T](self, function: Callable[..., T], *rows: Any) -> T:
        return self._on_each(lambda *own: _psum(self.axes, function, own), rows, PartitionSpec())

    def _on_each[T](self, function: Callable[..., T], rows: Any, out_specs: Any) -> T:
        context = jax.sharding.get_abstract_mesh()
        each = jax.shard_map(
            function,
            mesh=self.mesh if context.empty else context,
            in_specs=PartitionSpec(self.axes),
            out_specs=out_specs,
            check_vma=False,
        )
        return jax.jit(each)(*rows)  # type: ignore[no-any-return]


def with_auto_axes[T](function: Callable[..., T], settings: tuple[Any, ...]) -> Callable[..., T]:
    """A kernel, if it reads rows on Explicit axes, under which `shard_map` takes no closures."""
    shards = next((one for one in settings if isinstance(one, _OverMesh)), None)
    if shards is None or not shards.mesh.explicit_axes:
        return function
    mesh = shards.mesh.abstract_mesh
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    row_axes = tuple(axis for axis in shards.axes if axis in mesh.explicit_axes) or None

    def run(*arguments: Any) -> T:
        if jax.sharding.get_abstract_mesh() == auto:  # within another kernel
            return function(*arguments)
        rows: list[Any] = []
        token = _row_results.set(rows)
        try:
            with jax.sharding.use_abstract_mesh(auto):
                cast = map_arrays(lambda array: reshard(array, PartitionSpec()), arguments)
                results = function(*cast)
        finally:
            _row_results.reset(token)
        given = dict(zip(map(id, leaves(cast)), leaves(arguments), strict=True))

        def restored(array: Any) -> Any:
            if id(array) in given:
                return given[id(array)]
            is_rows = any(array is one for one in rows)
            spec = [*[None] * (array.ndim - 2), row_axes] if is_rows else []
            return reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))

        return map_arrays(restored, results)

    return run


def _psum[T](axes: tuple[Any, ...], function: Callable[..., T], rows: Any) -> T:
    results = function(lax.axis_index(axes), *rows)
    return lax.psum(made_varying(results, frozenset(axes)), axes)  # type: ignore[no-any-return]


def _within_shard_map(backend: Backend, X: Any, y: Any) -> Shards | None:
    """The rows span the axes along which both X and y differ. A stack holds a device's own problems."""
    if y is None or X.ndim > 2 or not tracks_varying_axes():  # as under `pmap`
        return None
    mesh, varying = jax.sharding.get_abstract_mesh(), varying_axes([X]) & varying_axes([y])
    axes = tuple(axis for axis in mesh.axis_names if axis in varying)
    count = math.prod(mesh.shape[axis] for axis in axes)
    return None if count == 1 else _WithinShardMap(backend, count, True, axes)


@dataclass(frozen=True)
class _WithinShardMap(Shards):
    axes: tuple[Any, ...] = ()

    def n_rows(self, X: Any) -> int:
        return int(self.count * X.shape[-2])

    def hold(self, array: Any) -> Any:
        # The result must depend on the guard, or a derivative would drop it as dead code.
        return jnp.where(_is_unbatched(lax.stop_gradient(array[:1, :1])), array, array)

    def _summed[T](self, function: Callable[..., T], *rows: Any) -> T:
        return _psum(self.axes, function, rows)


@custom_vmap
def _is_unbatched(array: Any) -> Any:
    return array == array


@_is_unbatched.def_vmap
def _refuse_vmap(*_: Any) -> Any:
    raise ValueError(
        "Under vmap within shard_map, either the problems or their rows may be split among the "
        "devices. For a fit on each device, give X and y a leading axis, as in X[None] and y[None]."
    )


def tracks_varying_axes() -> bool:
    """Whether this is within a `shard_map` whose types say which values differ among devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and varying_axes([lax.axis_index(axes[0])]))


def varying_axes(tree: Any) -> frozenset[Any]:
    each = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)]
    return frozenset().union(*each)


def made_varying[T](tree: T, axes: frozenset[Any]) -> T:
    """The same values, of a type that may differ along these axes."""
    if not axes or not tracks_varying_axes():
        return tree
    return jax.tree.map(  # type: ignore[no-any-return]
        lambda leaf: lax.pcast(leaf, tuple(axes - varying_axes([leaf])), to="varying"), tree
    )
