"""Linear regression, written once for NumPy, PyTorch and JAX."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from xpfit._errors import ConvergenceWarning, DivergenceError
from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Interaction, Sinusoid, Sqrt
from xpfit._inference.infer import infer
from xpfit._inference.result import Inference
from xpfit._model.fitting import fit
from xpfit._model.loading import load
from xpfit._model.result import Fit
from xpfit._model.sources import moments
from xpfit._selection.path import Path, path
from xpfit._selection.validation import CrossValidation, cross_validate
from xpfit._solvers.descent.batch import BatchGD
from xpfit._solvers.descent.stochastic import SGD, MiniBatchGD
from xpfit._streams.moments import Moments
from xpfit._windows.grouped import grouped
from xpfit._windows.rolling import rolling

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "BatchGD",
    "ConvergenceWarning",
    "CrossValidation",
    "DivergenceError",
    "Fit",
    "Inference",
    "Interaction",
    "MiniBatchGD",
    "Moments",
    "Path",
    "Polynomial",
    "Sinusoid",
    "Sqrt",
    "cross_validate",
    "fit",
    "grouped",
    "infer",
    "load",
    "moments",
    "path",
    "rolling",
]


def __getattr__(name: str) -> ModuleType:
    """Load the submodules on first use, as some import heavy packages."""
    if name in ("plot", "sklearn", "textbook"):
        return import_module(f"xpfit.{name}")
    raise AttributeError(f"module 'xpfit' has no attribute {name!r}")
