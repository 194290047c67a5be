"""What a pass that compares a model with the rows gives."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._data.coordinates import Params
from xpfit._data.source import Source
from xpfit._types import Array


class ResidualStats(NamedTuple):
    """Weighted means of the residual r, which is the prediction less the target."""

    #: Of r², (..., 1, k); of r times each feature, (..., d, k); and of r, (..., 1, k).
    square: Array
    product: Array
    mean: Array


class CentredRows(NamedTuple):
    """All rows at once, in the accumulation dtype, less their means. The weights sum to one."""

    x: Array
    y: Array
    weights: Array
    mean_x: Array
    mean_y: Array


def copies_for(data: Source, params: Params) -> int:
    """How many times as large a block gets by the residuals of a batch of models."""
    if params.coef.ndim - 2 <= len(data.dims.batch):
        return 1
    return 1 + math.prod(params.centred_intercept.shape) // (
        data.dims.row_entries or data.dims.n_features
    )
