"""PyTorch: factorisations that never wait on the device, autograd, `vmap` and `compile`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp

from xpfit._backend import sizes
from xpfit._backend.base import Backend, exponent_bits, safe_range
from xpfit._backend.flow import Flow
from xpfit._backend.linalg import Linalg
from xpfit._backend.products import AddProduct, Products
from xpfit._backend.pytrees import register_with_imported
from xpfit._backend.shards import Shards
from xpfit._backend.sparse import SparseArray
from xpfit._backend.torch_transforms import is_batched, is_live, is_transforming
from xpfit._backend.transfers import packed, unpacked
from xpfit._backend.trees import batch_shape, is_array, leaves, map_arrays, replace_leaf
from xpfit._types import DType

#: A call costs several times what NumPy's does, so blocks and runs are about twice as long.
_CPU_BLOCK_BYTES, _CPU_RUN_ROWS = 2**23, 224
#: A tracer would unroll any loop over blocks, so there one block holds everything.
_TRACED_BLOCK_BYTES = 2**44
#: Up to this many values, a matrix of 700 rows, the host is expected to factor sooner than a GPU.
_MOST_MOVED = 2**19
#: CUDA factors the matrices of a stack one by one, with many launches for each. So the host takes a
#: stack of at least this many, of at most this many columns.
_LONG_STACK, _FEW_COLUMNS = 8, 64

register_with_imported()


class TorchBackend(Backend):
    def __init__(self, device: torch.device, inputs: tuple[Any, ...], on_cpu: bool = False) -> None:
        self.can_stop = not (
            torch.compiler.is_compiling()
            or device.type == "meta"
            or (is_transforming() and any(is_batched(value) for value in leaves(inputs)))
        )
        widest = torch.float32 if device.type == "mps" else torch.float64
        super().__init__(xp, device, "PyTorch", widest, on_cpu or sizes.is_cpu(device.type))
        self.flow, self.products, self.linalg = _Flow(self), _Products(self), _Linalg(self)
        if self.on_cpu:
            self.sizes.block_bytes, self.sizes.run_rows = _CPU_BLOCK_BYTES, _CPU_RUN_ROWS
        if self.traced:
            self.sizes.block_bytes = _TRACED_BLOCK_BYTES

    @property
    def traced(self) -> bool:
        return not self.can_stop

    def detach[T](self, tree: T) -> T:
        return map_arrays(torch.Tensor.detach, tree)

    def may_differentiate(self, inputs: Any) -> bool:
        return any(is_live(leaf) for leaf in leaves(inputs))

    def full_precision(self) -> AbstractContextManager[Any]:
        kind = self.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return nullcontext()

    def working_dtype(self, dtype: DType) -> DType:
        # The switch to TF32 or bfloat16 products is process-wide, and float64 ignores it.
        if torch.compiler.is_compiling():
            from xpfit._backend.dynamo import constant  # noqa: PLC0415

            return self.accum_dtype if constant(_rounds_products, self.device.type) else dtype
        return self.accum_dtype if _rounds_products(self.device.type) else dtype

    def eps(self, dtype: DType) -> float:
        return torch.finfo(dtype).eps

    def is_float(self, dtype: DType) -> bool:
        return bool(dtype.is_floating_point)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array if array.dtype == dtype else array.to(dtype)

    def memory(self) -> int:
        if self.traced:
            return sys.maxsize
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return super().memory()

    def shards_of(self, X: Any, y: Any = None) -> Shards | None:
        if _is_distributed(X):
            from xpfit._backend import torch_shards  # noqa: PLC0415

            return torch_shards.shards_of(self, X)
        return None

    def whole(self, array: Any, name: str, beside: Any = None) -> Any:
        if _is_distributed(array) and not _is_distributed(beside):
            raise ValueError(
                f"{name} is a DTensor, which only the rows of a fit may be, and then X must be one. "
                "Pass its full_tensor()."
            )
        return array

    def read_sparse(self, X: Any) -> SparseArray:
        from xpfit._backend import torch_sparse  # noqa: PLC0415

        return torch_sparse.read(self, X)

    def from_host(self, values: Any, dtype: DType = None) -> Any:
        if isinstance(values, np.ndarray) and not torch.compiler.is_compiling():
            values = np.asarray(values, values.dtype.newbyteorder("="), order="C")
            if dtype is None and values.dtype == float:
                dtype = self.accum_dtype
        return torch.tensor(values, dtype=dtype, device=self.device)

    def to_host(self, array: Any) -> Any:
        array = self.whole(array, "An array")
        array = array.detach().float() if array.dtype == torch.bfloat16 else array.detach()
        if is_transforming():  # its tensors have no memory to view
            return np.array(array.tolist())
        return array.cpu().numpy()

    def move(self, array: Any, beside: Any) -> Any:
        if array.device == self.device:
            return array
        is_double = array.dtype == torch.float64
        return array.to(self.device, self.accum_dtype if is_double else array.dtype)

    def sum(self, array: Any, axis: int = -2) -> Any:
        return array.sum(axis, keepdim=True)

    def add_at(self, values: Any, positions: Any, size: int) -> Any:
        return values.new_zeros((size, *values.shape[1:])).index_add_(0, positions, values)

    # The standard's wrappers take several times as long as these small operations do.

    def any(self, mask: Any) -> bool:
        if self._prefetched:
            return super().any(mask)
        return bool(mask if mask.numel() == 1 else mask.any())

    def all(self, mask: Any) -> bool:
        if self._prefetched:
            return super().all(mask)
        return bool(mask if mask.numel() == 1 else mask.all())

    def any_per_problem(self, mask: Any) -> Any:
        return (mask if mask.shape[-1] == 1 else mask.any(-1, keepdim=True)).any(-2, keepdim=True)

    def all_per_problem(self, mask: Any) -> Any:
        return (mask if mask.shape[-1] == 1 else mask.all(-1, keepdim=True)).all(-2, keepdim=True)

    def max(self, matrix: Any, axis: int = -2) -> Any:
        return matrix.amax(axis, keepdim=True)

    def gather(self, array: Any, index: Any, axis: int) -> Any:
        if array.ndim != 2 or index.ndim != 2 or index.numel() != index.shape[axis]:
            return super().gather(array, index, axis)
        if axis in (0, -2):
            return array.index_select(0, index.reshape(-1))
        return array.gather(1, index.expand(array.shape[0], -1))

    def positions(self, mask: Any) -> Any:
        return mask[:, 0].nonzero()

    def sign(self, array: Any) -> Any:
        return array.sign()  # the wrapper assigns through a mask, which `vmap` refuses

    def power_of_two(self, size: Any) -> Any:
        whole, exponent = exponent_bits(size.dtype.itemsize)
        usable = torch.where(size > 0, size.detach(), 1.0).clamp(
            *safe_range(torch.finfo(size.dtype))
        )
        return (usable.view(getattr(torch, whole)) & exponent).view(size.dtype)

    def at_least(self, array: Any, floor: float) -> Any:
        return array.clamp(min=floor)

    def take_rows(self, matrix: Any, index: Any) -> Any:
        return matrix.index_select(-2, index)

    def scatter(self, matrix: Any, index: Any, rows: Any) -> Any:
        if matrix.ndim == 2 == rows.ndim and matrix.shape[1] == rows.shape[1]:
            return matrix.index_copy(0, index[:, 0], rows)
        batch, (count, width) = batch_shape(matrix, rows), rows.shape[-2:]
        index, rows = [one.expand(*batch, count, width) for one in (index, rows)]
        return matrix.expand(*batch, matrix.shape[-2], width).scatter(-2, index, rows)

    def top_k(self, column: Any, count: int) -> Any:
        return column.topk(count, -2, sorted=False).indices

    def unstack(self, stack: Any) -> Any:
        return stack.unbind()

    def moveaxis(self, array: Any, source: int, destination: int) -> Any:
        return array.movedim(source, destination)  # `vmap` has no rule for the other name


def _is_distributed(array: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def _rounds_products(kind: str) -> bool:
    library: Any = torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("none", "ieee")


class _Flow(Flow):
    def sequentially[T](self, function: Callable[..., T], *arguments: Any) -> T:
        backend = self.backend
        if backend.on_cpu or backend.traced:
            return function(*arguments)
        if sum(leaf.numel() for leaf in leaves(arguments) if is_array(leaf)) > _MOST_MOVED:
            return function(*arguments)
        host = TorchBackend(torch.device("cpu"), (), on_cpu=True)
        host.accum_dtype, host.index_dtype = backend.accum_dtype, backend.index_dtype
        moved = unpacked(host, packed(backend, arguments).cpu(), arguments)  # type: ignore[attr-defined]
        results = function(*replace_leaf(moved, backend, host))
        return unpacked(backend, packed(host, results).to(backend.device), results)  # type: ignore[attr-defined]

    def untraced[T](self, function: Callable[[], T], instead: str) -> T:
        if torch.compiler.is_compiling():
            from xpfit._backend.dynamo import run_eagerly  # noqa: PLC0415

            return run_eagerly(function)  # type: ignore[no-any-return]
        return super().untraced(function, instead)

    def scan[T](self, step: Callable[..., tuple[T, Any]], state: T, *stacks: Any) -> tuple[T, Any]:
        plain = not self.backend.traced and not is_transforming()
        # A trial step also shows live tensors that `step` has captured.
        if not plain or self.backend.may_differentiate(
            step(state, *map_arrays(lambda stack: stack[0], stacks))
        ):
            return super().scan(step, state, *stacks)
        with torch.inference_mode():  # each small operation takes a quarter less
            result = super().scan(step, state, *stacks)
        return map_arrays(torch.clone, result)


class _Products(Products):
    def add_product(self, like: Any) -> AddProduct:
        def add(c: Any, a: Any, b: Any, sign: int) -> Any:
            return torch.addmm(c, a, b, alpha=sign)

        return add if like.ndim == 2 else super().add_product(like)


class _Linalg(Linalg):
    def cholesky(self, matrix: Any) -> Any:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        is_known = self.backend.on_cpu and not self.backend.traced and not is_transforming()
        if is_known and not self.backend.any(failed):  # to ask costs nothing there
            return lower
        return torch.where(failed[..., None, None] == 0, lower, math.nan)

    def solve_lower(self, lower: Any, right: Any, transposed: bool = False) -> Any:
        triangle = lower.mT if transposed else lower
        return torch.linalg.solve_triangular(triangle, right, upper=transposed)

    def unit_lower_solver(self, like: Any) -> Callable[[Any, Any], Any]:
        return lambda matrix, right: torch.linalg.solve_triangular(
            matrix, right, upper=False, unitriangular=True
        )

    def qr_r(self, matrix: Any) -> Any:
        return self._factorize("qr", matrix, mode="r")[1]

    def _svd(self, matrix: Any) -> Any:
        is_by_cuda = matrix.device.type == "cuda" and not self._is_for_the_host(matrix)
        driver = "gesvd" if is_by_cuda else None  # the default is less accurate
        return self._factorize("svd", matrix, full_matrices=False, driver=driver)

    def _factorize(self, name: str, matrix: Any, **options: Any) -> Any:
        function = getattr(torch.linalg, name)
        is_batched_by_cuda = options.get("mode") == "r" and matrix.device.type != "mps"
        if is_batched_by_cuda or not self._is_for_the_host(matrix):
            return function(matrix, **options)
        return [factor.to(matrix.device) for factor in function(matrix.cpu(), **options)]

    def _is_for_the_host(self, matrix: Any) -> bool:
        if matrix.device.type == "mps":  # which has no SVD, and QR only in recent versions
            return True
        is_eager_gpu = not self.backend.on_cpu and not self.backend.traced
        is_long = math.prod(matrix.shape[:-2]) >= _LONG_STACK
        return is_eager_gpu and is_long and matrix.shape[-1] <= _FEW_COLUMNS
