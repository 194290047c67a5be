"""Arguments as arrays of one backend. Nothing is copied that is an array there already."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, is_sparse
from xpfit._backend.sparse import SparseArray
from xpfit._inputs.frames import is_frame, read_numbers
from xpfit._types import Array, DType, HostArray

_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def read_array(backend: Backend, value: Any, name: str, beside: Array | None = None) -> Array:
    """`value` on `backend`. Host data moves there; arrays of other libraries are refused."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and backend is HOST:
        return cast("Array", value)
    source = backend_of(value)
    if source is HOST:
        host = read_host(value, name)
        return host if backend is HOST else backend.from_host(host)
    if source.name != backend.name:
        raise TypeError(
            f"X is {backend.name} data but {name} is {source.name} data. "
            "Convert one of them, so that both are in one library."
        )
    if beside is not None:
        here, there = backend.locate(beside), backend.locate(value)
        if here and there and here != there:
            raise ValueError(f"X is on {here} but {name} is on {there}. Move both to one device.")
        value = backend.whole(value, name, beside)
    if is_sparse(value):
        raise _sparse(name)
    if not backend.is_float(value.dtype) and "complex" in str(value.dtype):
        raise _not_real(name, value.dtype)
    return backend.unlabelled(value)


def read_host(value: Any, name: str) -> HostArray:
    """A plain NumPy array of real numbers, with NaN for whatever is missing."""
    if value is None:
        raise TypeError(f"{name} is None. Pass an array of numbers.")
    if is_frame(value):
        return read_numbers(value, name)
    if is_sparse(value):
        raise _sparse(name)
    try:
        array = np.asarray(value)
        if array.dtype == object and not array.ndim and isinstance(value, Iterable):
            raise TypeError("its items come one by one. Join them, or make a call for each.")
        if array.dtype == object:
            array = _as_floats(array)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:  # the last is PyTorch's
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, "
            f"but this {type(value).__name__} is not: {error}"
        ) from None
    if array.dtype.kind not in "fiub":
        raise _not_real(name, array.dtype)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, array)
    return array


def _as_floats(objects: HostArray) -> HostArray:
    try:
        return objects.astype(float)
    except TypeError:
        gaps = is_missing(objects.ravel())
        return np.where(gaps.reshape(objects.shape), np.nan, objects).astype(float)


def is_missing(values: HostArray) -> HostArray:
    """Whether each of a vector of any type, on the host, is a NaN or a null."""
    if values.dtype != object:
        return values != values
    # pandas' NA is neither equal nor unequal to itself.
    return np.array(
        [
            one is None or not isinstance(same := one == one, (bool, np.bool_)) or not same
            for one in values
        ],
        bool,
    )


class Live(ValueError):
    """An input takes part in a derivative that the result could not carry."""


def is_live(value: Any) -> bool:
    """Whether it is an array that a derivative may be taken in, or that is being traced."""
    backend = backend_of(value)
    return backend.traced or backend.may_differentiate(value)


def refuse_live(backend: Backend, inputs: Any, caller: str) -> None:
    """For a `caller` that has no derivatives. To detach its inputs would make others wrong."""
    if backend.traced:
        raise TypeError(
            f"{caller} reads values as it goes, so it cannot be traced or differentiated. Call it "
            "outside the transformation, on detached arrays."
        )
    if backend.may_differentiate(inputs):
        raise Live(
            f"{caller} has no derivatives, but an input requires them. Call .detach() on it, or "
            "use torch.no_grad(). A plain xpfit.fit of dense arrays has derivatives."
        )


def result_dtype(backend: Backend, *arrays: Any) -> DType:
    """float32 if no array needs more, or else the widest float that the device has."""
    for array in arrays:
        if not backend.is_float(array.dtype) or backend.eps(array.dtype) < _FLOAT32_EPS:
            return backend.accum_dtype
    return backend.xp.float32


def as_matrix(X: Array, name: str = "X") -> Array:
    """A 1-D array is one column."""
    if X.ndim == 0:
        raise ValueError(f"{name} is a single number. It needs one row per sample: (n,) or (n, d).")
    return X[..., None] if X.ndim == 1 else X


def broadcasts(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    return not any(1 != a != b != 1 for a, b in zip(left[::-1], right[::-1], strict=False))


def read_sparse(backend: Backend, X: Any) -> SparseArray:
    if "complex" in str(X.dtype):
        raise _not_real("X", X.dtype)
    refuse_live(backend, X, "A sparse X")
    return backend.read_sparse(X)


def _sparse(name: str) -> TypeError:
    return TypeError(f"{name} is sparse, but here it must be dense. Convert it first.")


def _not_real(name: str, dtype: DType) -> TypeError:
    kind = {"U": " (text)", "S": " (text)", "M": " (dates)"}.get(getattr(dtype, "kind", ""), "")
    return TypeError(f"{name} has dtype {dtype}{kind}. Convert it to real numbers first.")
