"""`LinearRegression.singular_`."""

from __future__ import annotations

import math

from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._stats.sample import Sample
from xpfit._types import Array


def singular_values(sample: Sample, weight: float) -> Array:
    """Of the centred rows, each times the root of its weight, if the weights sum to `weight`."""
    backend, xp = sample.backend, sample.backend.xp
    with backend.full_precision():
        sample = backend.detach(sample)
        stats = sample.statistics(gram=False)
        root = Problem(sample.precision, stats, Penalty(), sample.data).operator.root()
        root = (root.mT * stats.coordinates.x_unit).mT
        size = backend.power_of_two(xp.max(xp.abs(root), keepdims=True))
        x = root / size
        # For wide rows the Gram matrix is far cheaper, and only the small values suffer.
        if sample.dims.is_wide and sample.data is not None:
            values = xp.flip(xp.sqrt(xp.abs(backend.linalg.eigh(x @ x.mT)[0])))
        else:
            values = backend.linalg.svd(x)[1]
        return backend.cast(values * size * math.sqrt(weight), sample.precision.result)[:, 0]
