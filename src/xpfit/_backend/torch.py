"""PyTorch: factorisations that never wait on the device, autograd, `vmap` and `compile`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp
from torch._C import _functorch

from xpfit._backend.generic import Backend
from xpfit._backend.pytrees import register_with_imported
from xpfit._backend.trees import leaves, map_arrays
from xpfit._types import Array, DType, T

register_with_imported()


class TorchBackend(Backend):
    block_bytes = 2**23
    run_rows = 224

    def __init__(self, device: torch.device, inputs: tuple[Any, ...]) -> None:
        wide = torch.float32 if device.type == "mps" else torch.float64
        super().__init__(xp, device, "PyTorch", wide, on_cpu=device.type == "cpu")
        self._traced = (
            torch.compiler.is_compiling()
            or device.type == "meta"
            or any(_is_batched(value) for value in leaves(inputs))
        )
        self.can_stop = not self._traced
        if self._traced:  # a tracer would unroll any loop over blocks
            self.block_bytes = 2**44

    @property
    def traced(self) -> bool:
        return self._traced

    def exact(self) -> AbstractContextManager[Any]:
        kind = self.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return nullcontext()

    def untraced(self, function: Callable[[], T], instead: str) -> T:
        if torch.compiler.is_compiling():
            from xpfit._backend.dynamo import run_eagerly  # noqa: PLC0415

            return run_eagerly(function)  # type: ignore[no-any-return]
        return super().untraced(function, instead)

    def detach(self, tree: T) -> T:
        return map_arrays(torch.Tensor.detach, tree)

    def may_differentiate(self, inputs: Any) -> bool:
        return any(_is_live(leaf) for leaf in leaves(inputs))

    def scan(
        self, step: Callable[..., tuple[T, Array]], state: T, *stacks: Array
    ) -> tuple[T, Array]:
        plain = not self._traced and not torch._C._are_functorch_transforms_active()
        # A trial step also shows live tensors that `step` has captured.
        if not plain or self.may_differentiate(
            step(state, *map_arrays(lambda stack: stack[0], stacks))
        ):
            return super().scan(step, state, *stacks)
        with torch.inference_mode():  # each small operation takes a quarter less
            result = super().scan(step, state, *stacks)
        return map_arrays(torch.clone, result)

    def memory(self) -> int:
        if self.device.type == "cuda" and not self._traced:
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return 2**62 if self._traced else super().memory()

    def is_float(self, dtype: DType) -> bool:
        return bool(dtype.is_floating_point)

    def eps(self, dtype: DType) -> float:
        return torch.finfo(dtype).eps

    def working(self, dtype: DType) -> DType:
        # The switch to TF32 or bfloat16 products is process-wide, and float64 ignores it.
        if torch.compiler.is_compiling():
            from xpfit._backend.dynamo import constant  # noqa: PLC0415

            return self.wide if constant(_rounds_products, self.device.type) else dtype
        return self.wide if _rounds_products(self.device.type) else dtype

    def place(self, values: Any, dtype: DType = None) -> Array:
        if isinstance(values, np.ndarray) and not torch.compiler.is_compiling():
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(
                values.shape
            )
            if dtype is None and values.dtype == float:
                dtype = self.wide
        return torch.tensor(values, dtype=dtype, device=self.device)

    def move(self, array: Array, beside: Array) -> Array:
        return array.to(self.device, self.wide if array.dtype == torch.float64 else array.dtype)

    def to_host(self, array: Array) -> Any:
        array = array.detach().float() if array.dtype == torch.bfloat16 else array.detach()
        if torch._C._are_functorch_transforms_active():  # its tensors have no memory to view
            return np.array(array.tolist())
        return array.cpu().numpy()

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(dtype)

    def total(self, array: Array, axis: int = -2) -> Array:
        return array.sum(axis, keepdim=True)

    def unstack(self, stack: Array) -> Iterable[Array]:
        return stack.unbind()  # type: ignore[no-any-return]

    def moveaxis(self, array: Array, source: int, destination: int) -> Array:
        return array.movedim(source, destination)  # `vmap` has no rule for the other name

    def sign(self, array: Array) -> Array:
        return array.sign()  # the wrapper assigns through a mask, which `vmap` refuses

    def at_least(self, array: Array, floor: float) -> Array:
        return array.clamp(min=floor)

    def take_rows(self, matrix: Array, index: Array) -> Array:
        return matrix.index_select(-2, index)

    def small_product(self, like: Array) -> Callable[[Array, Array, Array, int], Array]:
        if like.ndim > 2:
            return super().small_product(like)
        return lambda c, a, b, sign: torch.addmm(c, a, b, alpha=sign)

    def cholesky(self, matrix: Array) -> Array:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        return torch.where(failed[..., None, None] == 0, lower, math.nan)

    def solve_lower(self, lower: Array, right: Array, transposed: bool = False) -> Array:
        return torch.linalg.solve_triangular(
            lower.mT if transposed else lower, right, upper=transposed
        )

    def solve_unit_lower(self, matrix: Array, right: Array) -> Array:
        return torch.linalg.solve_triangular(matrix, right, upper=False, unitriangular=True)

    def triangle(self, matrix: Array) -> Array:
        return self._factorise(torch.linalg.qr, matrix, mode="r")[1]

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        q, r = self._factorise(torch.linalg.qr, matrix)
        return q, r

    def _eigh(self, matrix: Array) -> Any:
        return self._factorise(torch.linalg.eigh, matrix)

    def _svd(self, matrix: Array) -> Any:
        driver = "gesvd" if self.device.type == "cuda" else None  # the default is less accurate
        return self._factorise(torch.linalg.svd, matrix, full_matrices=False, driver=driver)

    def _factorise(self, function: Callable[..., Any], matrix: Array, **options: Any) -> Any:
        if self.device.type != "mps":
            return function(matrix, **options)
        # Apple's GPUs have no SVD, and QR only in recent versions.
        return [factor.to(self.device) for factor in function(matrix.cpu(), **options)]


def _is_batched(value: Any) -> bool:
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            return True
        value = _functorch.get_unwrapped(value)
    return False


def _is_live(value: Any) -> bool:
    """Whether a derivative may be asked for, in either mode and at any level of nesting."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    if torch.compiler.is_compiling():
        return value.requires_grad or torch._C._are_functorch_transforms_active()
    while _functorch.is_functorch_wrapped_tensor(value):
        if (value.requires_grad and torch.is_grad_enabled()) or _is_in_forward_mode():
            return True
        value = _functorch.get_unwrapped(value)
    return (value.requires_grad and torch.is_grad_enabled()) or (
        torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def _is_in_forward_mode() -> bool:
    """A tangent of an outer level cannot be seen from within, so any tensor may have one."""
    return any(
        one.key() == _functorch.TransformType.Jvp
        for one in _functorch.get_interpreter_stack() or ()
    )


def _rounds_products(kind: str) -> bool:
    library: Any = torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("none", "ieee")
