"""What a solver reports when it does not reach the minimum."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any


class ConvergenceWarning(UserWarning):
    """A solver that was to stop by itself ended before its stopping rule was met."""


class DivergenceError(ValueError):
    """The learning rate is too large: the cost grows instead of falling.

    Attributes
    ----------
    cost_history
        As that of a `Fit`, for as long as it is finite. `xpfit.plot.costs` takes the error itself.
    """

    def __init__(self, message: str = "", cost_history: Any = None) -> None:
        super().__init__(message)
        self.cost_history = cost_history


def warn_unconverged(message: str) -> None:
    warn(message, ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line of the call stack that lies outside this package."""
    warnings.warn(message, category, stacklevel=outside_caller()[1])


def outside_caller() -> tuple[FrameType | None, int]:
    """The nearest frame outside this package, and its depth, where that of the caller is one."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("xpfit."):
        frame, level = frame.f_back, level + 1
    return frame, level
