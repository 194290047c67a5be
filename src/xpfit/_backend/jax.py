"""JAX: kernels compiled and cached by shape, and control flow that a trace can hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from xpfit._backend.generic import Backend
from xpfit._backend.pytrees import register_with_imported
from xpfit._backend.trees import leaves, map_arrays
from xpfit._types import Array, DType, T

#: Each holds some 50 memory mappings, and Linux ends a process at 65,530. A fit needs about six.
_MOST_PROGRAMS = 256
#: Single operations between the kernels leave a few mappings for each program, in JAX's own caches.
#: Emptying those makes the caller's functions compile again too, so it is done this seldom.
_PROGRAMS_PER_CLEARING = 4096
_programs_made = itertools.count(1)

register_with_imported()

with jax.core.eval_context():
    _NO_TRACE = jax.extend.core.get_opaque_trace_state()


class JaxBackend(Backend):
    has_views = False
    run_rows = 1  # a compiled loop needs no help

    def __init__(self, x64: bool, on_cpu: bool) -> None:
        # Arrays made without a device follow the ones that they meet.
        super().__init__(jnp, None, "JAX", jnp.dtype("float64" if x64 else "float32"), on_cpu)

    @property
    def traced(self) -> bool:
        return bool(jax.extend.core.get_opaque_trace_state() != _NO_TRACE)

    def exact(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")  # type: ignore[no-any-return]

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        # A cache cannot tell whether a user's function or stream still gives what it gave.
        if any(getattr(leaf, "opaque", False) for leaf in leaves(arguments)):
            return function(*arguments)
        arrays, rest = _partition(arguments)
        shapes = tuple([getattr(array, "shape", None) for array in arrays])
        made, layout = _compiled(function, rest, shapes)(arrays)
        fresh = iter(made)
        results = [next(fresh) if at is None else arrays[at] for at in layout.passed_on]
        return _combine(results, layout.rest)  # type: ignore[no-any-return]

    def detach(self, tree: T) -> T:
        return map_arrays(lax.stop_gradient, tree) if self.traced else tree

    def may_differentiate(self, inputs: Any) -> bool:
        return self.traced  # `grad` may yet be applied to a function that is already compiled

    def with_derivative(self, value: T, model: Callable[[Any, T], T], inputs: Any) -> T:
        arrays, rest = _partition(inputs)

        # A rule keeps `model` out of programs that take no derivative.
        @jax.custom_jvp
        def attached(arrays: Any, value: T) -> T:
            return value

        @attached.defjvp
        def _(primals: Any, tangents: Any) -> tuple[T, T]:
            def live(arrays: Any) -> T:
                with self.exact():
                    return model(_combine(arrays, rest), lax.stop_gradient(primals[1]))

            return attached(*primals), jax.jvp(live, primals[:1], tangents[:1])[1]

        return attached(arrays, value)

    def any(self, mask: Array) -> bool:
        return bool(np.asarray(mask if mask.size < 4096 else mask.any()).any())

    def all(self, mask: Array) -> bool:
        return bool(np.asarray(mask if mask.size < 4096 else mask.all()).all())

    def branch(self, mask: Array, compute: Callable[[], T], otherwise: T) -> T:
        if not self.traced:
            return super().branch(mask, compute, otherwise)
        arrays, rest = _partition(_spread(mask, otherwise))
        chosen = lax.cond(
            mask.any(),
            lambda: _partition(self.choose(mask, compute(), otherwise))[0],
            lambda: arrays,
        )
        return _combine(chosen, rest)  # type: ignore[no-any-return]

    def repeat(
        self, step: Callable[[T], T], state: T, going: Callable[[T], Array], limit: int
    ) -> T:
        if not self.traced:
            return super().repeat(step, state, going, limit)
        return lax.while_loop(
            lambda carry: (carry[0] < limit) & going(carry[1]).any(),
            lambda carry: (carry[0] + 1, self.choose(going(carry[1]), step(carry[1]), carry[1])),
            (0, _spread(going(state), state)),
        )[1]

    def loop(self, step: Callable[[T, Any], T], state: T, count: int) -> T:
        if not self.traced or count <= 1:
            return super().loop(step, state, count)
        return lax.fori_loop(0, count, lambda index, state: step(state, index), state)  # type: ignore[no-any-return]

    def scan(
        self, step: Callable[..., tuple[T, Array]], state: T, *stacks: Array
    ) -> tuple[T, Array]:
        return lax.scan(lambda state, items: step(state, *items), state, stacks)

    def iterate(
        self,
        step: Callable[[T, Array], tuple[T, Array]],
        state: T,
        inputs: Iterable[Array],
        going: Callable[[T], Array],
    ) -> tuple[T, Array]:
        if not self.traced:
            return super().iterate(step, state, inputs, going)
        items = list(inputs)
        if items[0] is not None:  # given rates: a loop of fixed length, which has derivatives
            stack = np.stack if isinstance(items[0], np.ndarray) else jnp.stack
            state, outputs = lax.scan(step, state, stack(items))
        else:
            blank = jax.eval_shape(lambda: step(state, None)[1])

            def advance(carry: tuple[Array, T, Array]) -> tuple[Array, T, Array]:
                index, state, outputs = carry
                state, output = step(state, None)
                return index + 1, state, outputs.at[index].set(output)

            count, state, outputs = lax.while_loop(
                lambda carry: (carry[0] < len(items)) & going(carry[1]).any(),
                advance,
                (jnp.int32(0), state, jnp.full((len(items), *blank.shape), jnp.nan, blank.dtype)),
            )
            outputs = outputs[jnp.minimum(jnp.arange(len(items)), count - 1)]
        return state, lax.collapse(jnp.moveaxis(outputs, 0, -2), outputs.ndim - 2)

    def _end_to_end(self, outputs: list[Array]) -> Array:
        # Joining them on the device would compile a new program for every count.
        return jax.device_put(np.concatenate(jax.device_get(outputs), -1), _sharding(outputs[0]))

    def map_blocks(
        self, compute: Callable[[Any, int], Array], rows: int, size: int, parallel: bool = False
    ) -> Array:
        if not self.traced or rows <= size:
            return super().map_blocks(compute, rows, size)
        like = jax.eval_shape(lambda: compute(0, 1))
        return self.fold_blocks(
            lambda result, start, count: lax.dynamic_update_slice_in_dim(
                result, compute(start, count), start, -2
            ),
            jnp.zeros((*like.shape[:-2], rows, like.shape[-1]), like.dtype),
            rows,
            size,
        )

    @contextmanager
    def widest(self) -> Iterator[Backend]:
        if self.traced:  # a backward pass would run after the scope has ended
            yield self
            return
        with jax.enable_x64(True):
            yield _backend(True, self.on_cpu)

    def memory(self) -> int:
        stats = None if self.on_cpu else jax.local_devices()[0].memory_stats()
        return int(stats["bytes_limit"]) if stats else super().memory()

    def check_placement(self, X: Array) -> None:
        if not isinstance(X, jax.core.Tracer) and not X.is_fully_replicated:
            raise ValueError(
                "X is sharded over several devices. Take xpfit.moments of each shard, add them and "
                'fit the sum: see "Several devices" in docs/large-data.md.'
            )

    def locate(self, array: Array) -> str | None:
        if isinstance(array, jax.core.Tracer) or not array.committed:
            return None
        return ", ".join(sorted(str(device) for device in array.devices()))

    def is_float(self, dtype: DType) -> bool:
        return bool(jnp.issubdtype(dtype, jnp.floating))

    def place(self, values: Any, dtype: DType = None) -> Array:
        host = np.asarray(values, dtype)
        may_wrap = self.wide == jnp.float32 and host.dtype.kind in "iu"  # without x64
        if may_wrap and host.size and np.abs(host).max() >= 2**31:
            host = host.astype(self.wide)
        return jax.device_put(host.astype(host.dtype.newbyteorder("="), copy=False))

    def move(self, array: Array, beside: Array) -> Array:
        here, there = self.locate(array), self.locate(beside)
        return array if not here or not there or here == there else self.place(self.to_host(array))

    def pin(self, array: Array, beside: Array) -> Array:
        return array if self.traced else jax.device_put(array, beside.device)

    def to_host(self, array: Array) -> Any:
        return np.asarray(array)

    def bucket(self, size: int) -> int:
        return max(128, 1 << (size - 1).bit_length())

    def rows(self, matrix: Array, start: Any, count: int) -> Array:
        return lax.dynamic_slice_in_dim(matrix, start, count, -2, allow_negative_indices=False)

    def take_rows(self, matrix: Array, index: Array) -> Array:
        return jnp.take(matrix, index, axis=-2, mode="clip")

    def _strip_width(self, matrix: Array) -> int:
        return int(max(256, -(-matrix.shape[-1] // 4)))

    def cholesky(self, matrix: Array) -> Array:
        return lax.linalg.cholesky(matrix, symmetrize_input=False)

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        return jax.scipy.linalg.solve_triangular(lower, right, trans=int(transposed), lower=True)

    def solve_unit_lower(self, matrix: Array, right: Array) -> Array:
        return jax.scipy.linalg.solve_triangular(matrix, right, lower=True, unit_diagonal=True)

    def triangle(self, matrix: Array) -> Array:
        return jnp.linalg.qr(matrix, mode="r")


_backend = functools.cache(JaxBackend)


def backend_of(array: Array) -> JaxBackend:
    if isinstance(array, jax.core.Tracer):
        platform = jax.default_backend()
    else:
        platform = next(iter(array.devices())).platform
    return _backend(bool(jax.config.jax_enable_x64), platform == "cpu")  # type: ignore[attr-defined]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Rest:
    """A tree without its arrays and floats: the part that a compiled program depends on."""

    structure: Any
    leaves: tuple[Any, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    """Of a program's result. For each of its arrays, the argument that it is, if any."""

    rest: _Rest
    passed_on: tuple[int | None, ...]


def _partition(tree: Any) -> tuple[list[Any], _Rest]:
    flat, structure = jax.tree.flatten(tree)
    dynamic = [isinstance(leaf, (jax.Array, np.ndarray, float)) for leaf in flat]
    rest = tuple(None if moves else leaf for leaf, moves in zip(flat, dynamic, strict=True))
    return [leaf for leaf, moves in zip(flat, dynamic, strict=True) if moves], _Rest(
        structure, rest
    )


def _combine(arrays: list[Any], rest: _Rest) -> Any:
    remaining = iter(arrays)
    return rest.structure.unflatten(
        [next(remaining) if leaf is None else leaf for leaf in rest.leaves]
    )


def _sharding(array: Array) -> Any:
    return array.sharding if array.committed else None


def _spread(mask: Array, tree: T) -> T:
    """Give every member its own copy, as a branch or a loop on `mask` will."""
    return map_arrays(lambda array: jnp.broadcast_arrays(array, mask)[0], tree)


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _compiled(function: Callable[..., Any], rest: _Rest, shapes: tuple[Any, ...]) -> Any:
    """One jitted function for each program, because JAX frees programs only with their function."""
    if next(_programs_made) % _PROGRAMS_PER_CLEARING == 0:
        jax.clear_caches()

    def run(arrays: list[Any]) -> tuple[list[Any], _Layout]:
        results, structure = _partition(function(*_combine(arrays, rest)))
        # A program would copy each argument that it returns, and a table holds all of X.
        given = {id(array): at for at, array in enumerate(arrays) if shapes[at] is not None}
        passed_on = tuple(given.get(id(result)) for result in results)
        made = [result for result, at in zip(results, passed_on, strict=True) if at is None]
        return made, _Layout(structure, passed_on)

    run.__name__ = function.__name__
    return jax.jit(run)
