"""The only layer that knows one array library from another. It holds no regression maths."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from xpfit._backend import sizes
from xpfit._backend.base import Backend
from xpfit._backend.numpy import NumpyBackend
from xpfit._backend.sizes import NARROW
from xpfit._backend.trees import Node, batch_shape, is_array, is_shared, leaves, map_arrays
from xpfit._types import Array

__all__ = [
    "HOST",
    "NARROW",
    "Backend",
    "Node",
    "adopt",
    "backend_of",
    "batch_shape",
    "installed_libraries",
    "is_array",
    "is_shared",
    "is_sparse",
    "kernel",
    "leaves",
    "map_arrays",
]

HOST = NumpyBackend()


def backend_of(array: object, *companions: Any) -> Backend:
    """The backend that holds `array`. Anything that is no array of a library is host data."""
    if array is None or isinstance(array, (np.ndarray, np.generic, float)):
        return HOST
    if isinstance(array, Node):
        return backend_of(next(filter(is_array, leaves(array)), None), array, *companions)
    # A library that is not imported yet cannot have made the array.
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        from xpfit._backend.torch import TorchBackend  # noqa: PLC0415

        return TorchBackend(array.device, (array, *companions))
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        from xpfit._backend import jax  # noqa: PLC0415

        return jax.backend_of(array)
    if _is_sparse_of_jax(array):
        return backend_of(array.data)  # type: ignore[attr-defined]
    return _conforming(array)


def is_sparse(value: object) -> bool:
    """Whether it is a sparse array of SciPy, PyTorch or JAX."""
    scipy, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return "sparse" in str(value.layout)
    return bool(scipy and scipy.issparse(value)) or _is_sparse_of_jax(value)


def _is_sparse_of_jax(value: object) -> bool:
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(value, (module.BCOO, module.BCSR))


def _conforming(array: Any) -> Backend:
    import array_api_compat  # noqa: PLC0415

    if not array_api_compat.is_array_api_obj(array) or not hasattr(array, "device"):
        return HOST
    is_cupy = array_api_compat.is_cupy_array(array)
    if is_cupy and not hasattr(type(array), "mT"):
        raise TypeError("xpfit needs CuPy 14 or later, whose arrays have .mT. Upgrade CuPy.")
    xp = array_api_compat.array_namespace(array)
    floats = xp.__array_namespace_info__().dtypes(device=array.device, kind="real floating")
    name = type(array).__module__.partition(".")[0]
    widest = floats.get("float64", xp.float32)
    return Backend(xp, array.device, name, widest, sizes.is_cpu("gpu" if is_cupy else "cpu"))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a function for compiling. Its first argument is a backend, or has one.

    Arrays and floats may change between calls. Any other change compiles it again.
    """

    @functools.wraps(function)
    def run(holder: Any, *arguments: Any) -> Any:
        backend = holder.backend
        if not backend.sizes.compiles:
            return function(holder, *arguments)
        return backend.flow.call(function, holder, *arguments)

    return cast("Function", run)


def installed_libraries() -> dict[str, Callable[[Any], Any]]:
    """For each of NumPy, PyTorch and JAX that is installed, its conversion from a NumPy array."""
    modules = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}
    return {
        name: importlib.import_module(module).asarray
        for name, module in modules.items()
        if importlib.util.find_spec(name)
    }


def adopt[T](backend: Backend, tree: T, beside: Any) -> T:
    """Arrays of any library and device, in those of `beside`."""

    def convert(array: Array) -> Array:
        if backend is not HOST and type(array) is type(beside):
            return backend.move(array, beside)
        source = backend_of(array)
        if source is HOST is backend:
            return array
        if source.name == backend.name:
            return backend.move(array, beside)
        return backend.from_host(source.to_host(array))

    return map_arrays(convert, tree)
