"""The columns of a model: their names, the levels of its factors, and its terms."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xpfit._data.dataset import Dataset
from xpfit._features.function import PROBE_ROWS, Function, name_of
from xpfit._features.simple import Interaction
from xpfit._features.term import Term
from xpfit._formula.design import NO_FEATURE, Formula
from xpfit._inputs.columns import MOST_PRODUCTS, NO_LEVEL, Schema, labels_of
from xpfit._inputs.factors import Factor

Feature = Term | Callable[[Any], Any]
Features = Feature | Sequence[Feature]


class _Names(list[str]):
    """Found without a search, since each level of an interaction looks up its own."""

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, name in reversed(list(enumerate(self)))}

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def index(self, name: str, *_: Any) -> int:
        return self._positions[name]


@dataclass(frozen=True)
class ModelSpec:
    """What it takes to build the same columns from new data."""

    inputs: int
    terms: tuple[Term, ...] = ()
    #: The columns of the frame that the inputs came from, if they did.
    schema: Schema | None = None
    #: The names of the targets, if they came in a frame or as a series.
    targets: tuple[str, ...] = ()
    absorbed: tuple[Factor, ...] = ()
    #: What makes the inputs from a frame, if they are not its own columns.
    formula: Formula | None = None

    @property
    def is_constant(self) -> bool:
        """Whether its one feature only fills the place, in a formula that has none."""
        return self.formula is not None and self.schema == (NO_FEATURE,)

    @property
    def n_features(self) -> int:
        return self.inputs + sum([term.width() for term in self.terms])

    @property
    def labels(self) -> list[str]:
        """The names of the inputs."""
        if self.schema is None:
            return [f"x{index}" for index in range(self.inputs)]
        return labels_of(self.schema)

    @property
    def names(self) -> list[str]:
        inputs = [] if self.is_constant else self.labels
        built = [term.names([inputs[at] for at in term.columns]) for term in self.terms]
        return inputs + [name for names in built for name in names]

    def with_schema(self, schema: Schema) -> ModelSpec:
        """The same terms, on inputs among which they find their columns by name."""
        old, new = self.labels, _Names(labels_of(schema))
        terms = [
            term.reading(old[at] for at in term.columns).bind(new, len(new)) for term in self.terms
        ]
        return ModelSpec(len(new), tuple(terms), schema, self.targets)

    def without_intercept(self) -> ModelSpec:
        """The first factor then needs an indicator for its reference level too."""
        fields = list(self.schema or ())
        for at, field in enumerate(fields):
            if field.levels is not None:
                fields[at] = field._replace(levels=(NO_LEVEL, *field.levels))
                return self.with_schema(tuple(fields))
        return self


def read_spec(features: Any, schema: Schema | None, inputs: Dataset) -> ModelSpec:
    """Bind the `features` option to the inputs. If it is an earlier spec, they must match it."""
    if isinstance(features, ModelSpec):
        _check_inputs(features, schema, inputs.dims.n_features)
        return features
    if features is None or callable(features):
        features = () if features is None else (features,)
    if not isinstance(features, (list, tuple)):
        raise TypeError(
            f"features must be a term, a function or a list of them, but is {features!r}."
        )
    bare = ModelSpec(inputs.dims.n_features, (), schema)
    labels = _Names(bare.labels) if features and schema is not None else None
    terms: list[Term] = []
    for feature in features:
        if isinstance(feature, Term):
            terms += [term.bind(labels, bare.inputs) for term in _by_label(feature, schema)]
        elif callable(feature) and not isinstance(feature, type):
            earlier = [name_of(term.function) for term in terms if isinstance(term, Function)]
            function = Function(feature, namesakes=earlier.count(name_of(feature)))
            function = function.bind(None, bare.inputs)
            terms.append(function.probed(inputs.backend, inputs.first_rows(PROBE_ROWS)))
        else:
            raise TypeError(
                f"features holds {feature!r}. Each must be a term, such as Polynomial(2), "
                "or a function of X."
            )
    if not terms:
        return bare
    return ModelSpec(bare.inputs, tuple([term for term in terms if term.width()]), schema)


def _check_inputs(spec: ModelSpec, schema: Schema | None, n_columns: int) -> None:
    if spec.schema is None and any(field.levels is not None for field in schema or ()):
        raise TypeError("X has text or categorical columns, but the fit was made on plain numbers.")
    if n_columns != spec.inputs:
        raise ValueError(
            f"X has {n_columns} columns, but the fit has {spec.inputs} inputs. "
            f"A single row needs the shape (1, {spec.inputs})."
        )


def _by_label(term: Term, schema: Schema | None) -> list[Term]:
    """Positions count the frame's columns. An interaction with a factor has one term per level."""
    if schema is None or all(field.levels is None for field in schema):
        return [term]
    fields = {field.name: field for field in schema}
    if not term.columns:  # all columns, of those that are numbers
        numeric = [field.name for field in schema if field.levels is None]
        return [term.reading(numeric)] if numeric else []
    choices = []
    for column in term.columns:
        name = (
            column
            if isinstance(column, str)
            else schema[term.position(column, list(fields), len(schema))].name
        )
        if name in fields and fields[name].levels is not None and not isinstance(term, Interaction):
            raise ValueError(f"{term} reads {name!r}, which is categorical. Only Interaction can.")
        choices.append(fields[name].labels if name in fields else [name])
    if (count := math.prod(map(len, choices))) > MOST_PRODUCTS:
        raise ValueError(
            f"{term} has {count:,} combinations of levels, above the limit of {MOST_PRODUCTS:,}. "
            "Merge rare levels, or fit each with xpfit.grouped."
        )
    return [term.reading(columns) for columns in itertools.product(*choices)]
