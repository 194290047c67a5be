"""The keywords of the public functions, for their overloads.

Each function has two: arrays of a library give results of that library, and all else gives NumPy's.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from xpfit._data.spec import Features

type NumpyResult = NDArray[np.floating]
Missing = Literal["raise", "drop", "drop_per_target"]


class RowKeywords(TypedDict, total=False):
    features: Features
    sample_weight: Any
    fit_intercept: bool
    missing: Missing


class PenaltyKeywords(RowKeywords, total=False):
    l1: Any
    l2: Any
    positive: bool
    standardize: bool
    bounds: tuple[Any, Any] | None


class GridKeywords(PenaltyKeywords, total=False):
    l1_grid: Any
    l2_grid: Any
    progress: bool | None
