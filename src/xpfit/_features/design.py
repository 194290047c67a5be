"""All columns of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xpfit._backend import Backend
from xpfit._features.function import PROBE_ROWS, Function
from xpfit._features.term import Term
from xpfit._types import Array, DType


@dataclass(frozen=True)
class Design:
    """What it takes to build the same columns from new data."""

    inputs: int
    terms: tuple[Term, ...] = ()
    #: The names of the inputs, if they came with any.
    labels: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return self.inputs + sum([term.width() for term in self.terms])

    @property
    def names(self) -> list[str]:
        inputs = list(self.labels or [f"x{index}" for index in range(self.inputs)])
        built = [term.names([inputs[at] for at in term.columns]) for term in self.terms]
        return inputs + [name for names in built for name in names]


def bind_terms(
    features: Any, labels: tuple[str, ...] | None, backend: Backend, X: Array, dtype: DType
) -> tuple[Term, ...]:
    """The `features` option as terms that know their columns and their width."""
    if features is None or callable(features):
        features = () if features is None else (features,)
    if not isinstance(features, (list, tuple)):
        raise TypeError(
            f"features must be a term, a function or a list of them, but is {features!r}."
        )
    terms: list[Term] = []
    for feature in features:
        if isinstance(feature, Term):
            terms.append(feature.bind(labels, X.shape[-1]))
        elif callable(feature) and not isinstance(feature, type):
            first = backend.cast(backend.rows(X, 0, min(PROBE_ROWS, X.shape[-2])), dtype)
            terms.append(Function(feature).bind(None, X.shape[-1]).probed(backend, first))
        else:
            raise TypeError(
                f"features holds {feature!r}. Each must be a term, such as Polynomial(2), "
                "or a function of X."
            )
    return tuple([term for term in terms if term.width()])
