"""JAX: kernels compiled and cached by shape, and control flow that a trace can hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xpfit._backend.flow import Flow
from xpfit._backend.jax_shards import (
    made_varying,
    tracks_varying_axes,
    varying_axes,
    with_auto_axes,
)
from xpfit._backend.trees import leaves, map_arrays

#: Each holds some 50 memory mappings, and Linux ends a process at 65,530. A fit needs about six.
_MOST_PROGRAMS = 256
#: Single operations between the kernels leave a few mappings for each program, in JAX's own caches.
#: Emptying those makes the caller's functions compile again too, so it is done this seldom.
_PROGRAMS_PER_CLEARING = 4096
#: These halve the time to compile a kernel, and were measured to leave its speed as it is.
_QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
_programs_made = itertools.count(1)


class JaxFlow(Flow):
    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        # A cache cannot tell whether a user's function or stream still gives what it gave.
        if any(getattr(leaf, "opaque", False) for leaf in leaves(arguments)):
            return function(*arguments)
        arrays, static = _partition(arguments)
        shapes = tuple([getattr(array, "shape", None) for array in arrays])
        is_own_program = self.backend.on_cpu and not self.backend.traced
        made, layout = _compiled(function, static, shapes, is_own_program)(arrays)
        fresh = iter(made)
        results = [next(fresh) if at is None else arrays[at] for at in layout.passed_on]
        return _combine(results, layout.static)  # type: ignore[no-any-return]

    def with_derivative[T](self, value: T, model: Callable[..., T], inputs: Any, *fixed: Any) -> T:
        (arrays, static), (constants, settings) = _partition(inputs), _partition(fixed)

        # A rule keeps `model` out of programs that take no derivative.
        @jax.custom_jvp
        def attached(arrays: Any, value: T, constants: Any) -> T:
            return value

        @attached.defjvp
        def _(primals: Any, tangents: Any) -> tuple[T, T]:
            value, constants = lax.stop_gradient(primals[1:])

            def live(arrays: Any) -> T:
                with self.backend.full_precision():
                    return model(_combine(arrays, static), value, *_combine(constants, settings))

            return attached(*primals), jax.jvp(live, primals[:1], tangents[:1])[1]

        return attached(arrays, value, constants)

    def cond[T](self, mask: Any, compute: Callable[[], T], otherwise: T) -> T:
        if not self.backend.traced:
            return super().cond(mask, compute, otherwise)
        arrays, static = _partition(_broadcast(mask, otherwise))
        update, arrays = _of_one_type(
            lambda _: _partition(self.select(mask, compute(), otherwise))[0], arrays
        )
        chosen = lax.cond(mask.any(), lambda: update(arrays), lambda: arrays)
        return _combine(chosen, static)  # type: ignore[no-any-return]

    def while_loop[T](
        self, step: Callable[[T], T], state: T, going: Callable[[T], Any], limit: int
    ) -> T:
        if not self.backend.traced:
            return super().while_loop(step, state, going, limit)
        return _while_loop(
            lambda carry: (carry[0] < limit) & going(carry[1]).any(),
            lambda carry: (carry[0] + 1, self.select(going(carry[1]), step(carry[1]), carry[1])),
            (0, _broadcast(going(state), state)),
        )[1]

    def fori_loop[T](self, step: Callable[[T, Any], T], state: T, count: int) -> T:
        if not self.backend.traced or count <= 1:
            return super().fori_loop(step, state, count)
        step, state = _of_one_type(step, state, 0)
        return lax.fori_loop(0, count, lambda index, state: step(state, index), state)  # type: ignore[no-any-return]

    def scan[T](self, step: Callable[..., tuple[T, Any]], state: T, *stacks: Any) -> tuple[T, Any]:
        return _scan(lambda state, items: step(state, *items), state, stacks)

    def scan_while[T](
        self,
        step: Callable[[T, Any], tuple[T, Any]],
        state: T,
        inputs: Iterable[Any],
        going: Callable[[T], Any],
    ) -> tuple[T, Any]:
        if not self.backend.traced:
            return super().scan_while(step, state, inputs, going)
        items = list(inputs)
        if items[0] is not None:  # given rates: a loop of fixed length, which has derivatives
            stack: Any = np.stack if isinstance(items[0], np.ndarray) else jnp.stack
            state, outputs = _scan(step, state, stack(items))
        else:
            blank = jax.eval_shape(lambda: step(state, None)[1])

            def advance(carry: tuple[Any, T, Any]) -> tuple[Any, T, Any]:
                index, state, outputs = carry
                state, output = step(state, None)
                return index + 1, state, outputs.at[index].set(output)

            count, state, outputs = _while_loop(
                lambda carry: (carry[0] < len(items)) & going(carry[1]).any(),
                advance,
                (jnp.int32(0), state, jnp.full((len(items), *blank.shape), jnp.nan, blank.dtype)),
            )
            outputs = outputs[jnp.minimum(jnp.arange(len(items)), count - 1)]
        return state, lax.collapse(jnp.moveaxis(outputs, 0, -2), outputs.ndim - 2)

    def _end_to_end(self, outputs: list[Any]) -> Any:
        # Joining them on the device would compile a new program for every count.
        sharding = outputs[0].sharding if outputs[0].committed else None
        return jax.device_put(np.concatenate(jax.device_get(outputs), -1), sharding)

    def map_blocks(
        self, compute: Callable[[Any, int], Any], rows: int, size: int, parallel: bool = False
    ) -> Any:
        if not self.backend.traced or rows <= size:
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


def _while_loop[T](going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    return lax.while_loop(going, *_of_one_type(step, state))


def _scan[T](step: Callable[[T, Any], tuple[T, Any]], state: T, stacks: Any) -> tuple[T, Any]:
    if not tracks_varying_axes():
        return lax.scan(step, state, stacks)
    return lax.scan(*_of_one_type(step, state, jax.tree.map(lambda one: one[0], stacks)), stacks)


def _of_one_type[T](
    step: Callable[..., Any], state: T, *sample: Any
) -> tuple[Callable[..., Any], T]:
    """Within `shard_map`, a state must differ among devices from the start if a step makes it so."""
    if not tracks_varying_axes():
        return step, state
    results = jax.make_jaxpr(step)(state, *sample).out_avals
    axes = varying_axes(state).union(*[one.manual_axis_type.varying for one in results])
    return lambda *arguments: made_varying(step(*arguments), axes), made_varying(state, axes)


def _broadcast[T](mask: Any, tree: T) -> T:
    """Give every problem its own copy, as a branch or a loop on `mask` will."""
    return map_arrays(lambda array: jnp.broadcast_arrays(array, mask)[0], tree)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A tree without its arrays and floats: the part that a compiled program depends on."""

    structure: Any
    leaves: tuple[Any, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    """Of a program's result. For each of its arrays, the argument that it is, if any."""

    static: _Static
    passed_on: tuple[int | None, ...]


def _partition(tree: Any) -> tuple[list[Any], _Static]:
    flat, structure = jax.tree.flatten(tree)
    dynamic = [isinstance(leaf, (jax.Array, np.ndarray, float)) for leaf in flat]
    static = tuple(None if moves else leaf for leaf, moves in zip(flat, dynamic, strict=True))
    return list(itertools.compress(flat, dynamic)), _Static(structure, static)


def _combine(arrays: list[Any], static: _Static) -> Any:
    remaining = iter(arrays)
    return static.structure.unflatten(
        [next(remaining) if leaf is None else leaf for leaf in static.leaves]
    )


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _compiled(
    function: Callable[..., Any], static: _Static, shapes: tuple[Any, ...], is_own_program: bool
) -> Any:
    """One jitted function for each program, because JAX frees programs only with their function."""
    if next(_programs_made) % _PROGRAMS_PER_CLEARING == 0:
        jax.clear_caches()
    traceable = with_auto_axes(function, static.leaves)

    def run(arrays: list[Any]) -> tuple[list[Any], _Layout]:
        results, structure = _partition(traceable(*_combine(arrays, static)))
        # A program would copy each argument that it returns, and that may be all of X.
        given = {id(array): at for at, array in enumerate(arrays) if shapes[at] is not None}
        passed_on = tuple(given.get(id(result)) for result in results)
        made = [result for result, at in zip(results, passed_on, strict=True) if at is None]
        return made, _Layout(structure, passed_on)

    run.__name__ = function.__name__
    return jax.jit(run, compiler_options=_quick_options() if is_own_program else None)


@functools.cache
def _quick_options() -> dict[str, Any]:
    """For the CPU: those of `_QUICK_TO_COMPILE` that this version of XLA knows."""
    options = dict(_QUICK_TO_COMPILE)
    if jax.config.values.get("jax_disable_most_optimizations"):  # which is quicker still
        del options["xla_backend_optimization_level"]
    for name, value in list(options.items()):
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except jax.errors.JaxRuntimeError:
            del options[name]
    return options
