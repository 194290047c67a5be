"""Linear regression, written once for NumPy, PyTorch and JAX."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xpfit._pickles import answer_to_former_names as _answer_to_former_names

if TYPE_CHECKING:
    from xpfit import plot as plot
    from xpfit import sklearn as sklearn
    from xpfit import textbook as textbook
    from xpfit._errors import ConvergenceWarning, DivergenceError
    from xpfit._features.polynomial import Polynomial
    from xpfit._features.simple import Interaction, Sinusoid, Sqrt
    from xpfit._features.term import Term
    from xpfit._inference.infer import infer
    from xpfit._inference.result import Inference
    from xpfit._inference.wald import WaldTest
    from xpfit._model.fitting import fit
    from xpfit._model.loading import load
    from xpfit._model.observations import moments
    from xpfit._model.result import Fit
    from xpfit._selection.path import Path, path
    from xpfit._selection.validation import CrossValidation, cross_validate
    from xpfit._solvers.base import Solver
    from xpfit._solvers.descent.batch import BatchGD
    from xpfit._solvers.descent.stochastic import SGD, MiniBatchGD
    from xpfit._stats.moments import Moments
    from xpfit._windows.grouped import grouped
    from xpfit._windows.rolling import rolling

__version__ = "0.1.0"

_answer_to_former_names()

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
    "Solver",
    "Sqrt",
    "Term",
    "WaldTest",
    "cross_validate",
    "fit",
    "grouped",
    "infer",
    "load",
    "moments",
    "path",
    "rolling",
]

#: Each is loaded when one of its names is first used.
_MODULES = {
    "_errors": ["ConvergenceWarning", "DivergenceError"],
    "_features.polynomial": ["Polynomial"],
    "_features.simple": ["Interaction", "Sinusoid", "Sqrt"],
    "_features.term": ["Term"],
    "_inference.infer": ["infer"],
    "_inference.result": ["Inference"],
    "_inference.wald": ["WaldTest"],
    "_model.fitting": ["fit"],
    "_model.loading": ["load"],
    "_model.result": ["Fit"],
    "_model.observations": ["moments"],
    "_selection.path": ["Path", "path"],
    "_selection.validation": ["CrossValidation", "cross_validate"],
    "_solvers.base": ["Solver"],
    "_solvers.descent.batch": ["BatchGD"],
    "_solvers.descent.stochastic": ["SGD", "MiniBatchGD"],
    "_stats.moments": ["Moments"],
    "_windows.grouped": ["grouped"],
    "_windows.rolling": ["rolling"],
}


def _load(name: str) -> Any:
    if name in ("plot", "sklearn", "textbook"):
        return import_module(f"xpfit.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"xpfit.{module}"), name))
    raise AttributeError(f"module 'xpfit' has no attribute {name!r}")


if not TYPE_CHECKING:  # or else a checker would accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "plot", "sklearn", "textbook"]
