"""The memory that a fit needs, beyond its data."""

from __future__ import annotations

import itertools
import math

from xpfit._backend import Backend, batch_shape
from xpfit._data.dataset import fewest_block_rows
from xpfit._data.source import Dims
from xpfit._inputs.limits import COPIES, check_size
from xpfit._types import Array

#: Rows of terms that are built at once, unless a wide solver builds them all.
_BUILT_ROWS = 256
#: With fewer features and targets than this, one problem fits on any device.
_FEW_COLUMNS = 512


def check_memory(backend: Backend, dims: Dims, gram: bool, *penalties: Array | None) -> None:
    """`gram` says that the solver holds d × d matrices."""
    n_rows, n_features, n_targets, batch, x_batch, is_computed, *_ = dims
    stacked = batch_shape(*penalties) if penalties else ()
    if max(n_features, n_targets) < _FEW_COLUMNS and not batch and not stacked:
        return
    if gram or (is_computed and not dims.is_sparse):
        height = n_features if gram else n_rows if dims.is_wide else _BUILT_ROWS
        remedy = "Use fewer columns or a lower degree"
        if gram:
            remedy += (
                ', absorb= for a large factor, or fit(solver="minibatch"), which needs no d × d'
            )
        elements = n_features * height * math.prod(x_batch)
        check_size(backend, elements, f"A fit of {n_features:,} features", remedy)
    aligned = itertools.zip_longest(batch[::-1], stacked[::-1], fillvalue=1)
    if (count := math.prod([max(sizes) for sizes in aligned]) * n_targets) > 1:
        # Each has a few copies of its coefficients, and one of its part of a block.
        block = min(n_rows, fewest_block_rows(backend, dims, gram))
        request = f"A fit of {count:,} targets or problems"
        elements = count * (n_features + block // COPIES)
        check_size(backend, elements, request, "Fit some of them at a time")


def check_results(backend: Backend, dims: Dims, count: int, request: str, remedy: str) -> None:
    """For `count` fits that are returned together."""
    check_size(backend, count * (dims.n_features + 1) * dims.n_targets, request, remedy)
