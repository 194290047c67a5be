"""PyTorch's sparse tensors."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from xpfit._backend.base import Backend
from xpfit._backend.sparse import SparseArray, matrix_shape

#: To sort the entries takes as long as this many products lose without that.
_USES_PER_SORT = 12


def read(backend: Backend, X: Any) -> TorchSparse:
    """Of any layout."""
    shape = matrix_shape(tuple(X.shape))
    if X.dense_dim():
        raise ValueError("X has a dense axis beside a sparse one. Make both sparse, or both dense.")
    listed = X.detach().to_sparse_coo()
    # Only this layout knows whether its entries are sorted and distinct.
    if X.layout != torch.sparse_coo and not _is_rising(listed._indices(), shape[1]):
        listed = torch.sparse_coo_tensor(
            listed._indices(), listed._values(), X.shape, check_invariants=False
        )
    listed = listed.coalesce()
    rows, *others = listed.indices()
    columns: Any = others[0] if others else torch.zeros_like(rows)
    return TorchSparse(backend, backend.upcast(listed.values()), rows, columns, shape)


def _is_rising(indices: Any, n_columns: int) -> bool:
    return bool(((indices[0] * n_columns + indices[1]).diff() > 0).all())


class TorchSparse(SparseArray):
    _uses = 0

    def max_at(self, values: Any, positions: Any, size: int) -> Any:
        return values.new_zeros(size).scatter_reduce_(0, positions, values, "amax")

    def matmul(self, right: Any) -> Any:
        if self.backend.device.type not in ("cpu", "cuda") or not self.n_entries:
            return super().matmul(right)
        if right.shape[1] == 1:
            return (self._compressed @ right[:, 0].contiguous())[:, None]
        return self._compressed @ right

    def rmatmul(self, right: Any) -> Any:
        """The entries are sorted by column once they have been asked for this often."""
        self._uses += right.shape[1]
        if self._uses < _USES_PER_SORT:
            return super().rmatmul(right)
        return self.transposed.matmul(right)

    @functools.cached_property
    def _compressed(self) -> Any:
        arrays: Any = self.starts, self.columns, self.values, self.shape
        with warnings.catch_warnings(action="ignore"):  # that this layout is in its beta
            return torch.sparse_csr_tensor(*arrays, check_invariants=False)
