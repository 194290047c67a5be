"""PyTorch: the rows of a DTensor. Every rank runs the fit, and has the same result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard

from xpfit._backend.base import Backend
from xpfit._backend.shards import Shards, refuse_layout
from xpfit._backend.transfers import packed, unpacked


def shards_of(backend: Backend, X: DTensor) -> Shards:
    mesh = X.device_mesh
    dims = tuple(at for at, placement in enumerate(X.placements) if placement != Replicate())
    if X.ndim > 2 or any(X.placements[at] != Shard(0) for at in dims):
        raise refuse_layout(X.placements)
    count, fewest = math.prod(mesh.size(at) for at in dims), X.shape[0]
    for at in dims:  # as `torch.chunk` cuts them, which leaves the last one short
        fewest -= (mesh.size(at) - 1) * math.ceil(fewest / mesh.size(at))
        fewest = max(0, fewest)
    if X.shape[0] and not fewest:
        raise ValueError(f"X has {X.shape[0]} rows, which leave one of its {count} shards empty.")
    return _Ranks(backend, count, True, mesh, dims, fewest, [X.shape[0]])


@dataclass(frozen=True)
class _Ranks(Shards):
    mesh: Any = None
    #: The dimensions of the mesh that the rows are split along.
    dims: tuple[int, ...] = ()
    fewest: int = 0
    #: The row count that this rank's DTensor claims, until a first collective has compared them all.
    unconfirmed: list[int] = field(default_factory=list, compare=False)

    def fewest_rows(self, n_rows: int) -> int:
        return self.fewest

    def hold(self, array: Any) -> Any:
        if not isinstance(array, DTensor):  # every rank has all of it
            array = DTensor.from_local(array, self.mesh, [Replicate()] * self.mesh.ndim)
        if array.device_mesh != self.mesh:
            raise ValueError("X is on one device mesh, and y or sample_weight on another.")
        return array.redistribute(placements=self._placements(0)).to_local()

    def release(self, held: Any, n_rows: int) -> Any:
        shape = torch.Size((*held.shape[:-2], n_rows, held.shape[-1]))
        stride = torch.empty(shape, device="meta").stride()
        placements = self._placements(held.ndim - 2)
        return DTensor.from_local(
            held.contiguous(), self.mesh, placements, shape=shape, stride=stride
        )

    def refuse_derivatives(self, inputs: Any) -> None:
        if self.backend.may_differentiate(inputs):
            raise ValueError(
                "X is a DTensor, through which xpfit takes no derivatives, but an input requires "
                "them. Call .detach() on it, or use torch.no_grad()."
            )

    def to_host(self, held: Any, n_rows: int) -> Any:
        return self.backend.to_host(self.release(held, n_rows).full_tensor())

    def _summed[T](self, function: Callable[..., T], *rows: Any) -> T:
        position = 0
        for at in self.dims:
            position = position * self.mesh.size(at) + self.mesh.get_local_rank(at)
        results, claims = function(position, *rows), self.backend.full((self.count,), 0)
        if is_first := bool(self.unconfirmed):
            claims[position] = self.unconfirmed.pop()  # type: ignore[index]
        results, claims = self._all_reduce((results, claims))
        if is_first and self.backend.any(claims != claims[0]):
            raise ValueError(
                "The ranks disagree on how many rows X has. For shards of unequal lengths, give "
                "DTensor.from_local the shape and the stride of the whole."
            )
        return results

    def _all_reduce[T](self, tree: T) -> T:
        """As one message."""
        message = packed(self.backend, tree)
        for at in self.dims:
            distributed.all_reduce(message, group=self.mesh.get_group(at))
        return unpacked(self.backend, message, tree)

    def _placements(self, axis: int) -> list[Any]:
        return [Shard(axis) if at in self.dims else Replicate() for at in range(self.mesh.ndim)]
