"""A formula's columns, on the rows that it is fitted to and on new ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpfit._formula.evaluation import Labelled, Scope, Table, evaluate
from xpfit._formula.products import multiplied
from xpfit._formula.syntax import Expression, Product, Syntax, Term, full_rank_products
from xpfit._formula.variables import Learned, Numbers, Variable, as_series, read_variable
from xpfit._inputs.columns import Columns, Field, Schema
from xpfit._inputs.factors import as_text
from xpfit._inputs.keys import Combinations
from xpfit._types import HostArray

Variables = dict[Expression, Variable]

#: Solvers need a feature. A formula without any, as "y ~ 1", has one of zeros that results do not show.
NO_FEATURE = Field("\0")


@dataclass(frozen=True, eq=False)
class Formula:
    """With all that it takes to build the same columns from another frame."""

    syntax: Syntax
    scope: Scope
    products: tuple[Product, ...]
    learned: dict[Expression, Learned]

    def columns(self, frame: Any) -> Columns:
        table = Table(frame)
        variables = self._read(self.syntax.inputs, table)
        return Columns(*_columns(self.products, variables, table.n_rows), table.n_rows)

    def targets(self, frame: Any) -> HostArray:
        return _targets(self._read(list(self.syntax.targets), Table(frame)))[1]

    def labels(self, frame: Any) -> dict[str, Any]:
        """Of the factors that it absorbs."""
        table = Table(frame)
        return {_name(term): self._labels(term, table) for term in self.syntax.absorbed}

    def _read(self, expressions: list[Expression], table: Table) -> Variables:
        return {
            one: read_variable(one, table, self.scope, self.learned[one]) for one in expressions
        }

    def _labels(self, term: Term, table: Table) -> Any:
        keys: dict[Any, Any] = {}
        for one in term:
            value = evaluate(one, table, self.scope, {})
            value = value.data if isinstance(value, Labelled) else value
            keys[one.text] = value if one.source is None else as_series(value, one.text, table)
        return keys[term[0].text] if len(term) == 1 else _joined(keys, table)


class Design(Columns):
    """The columns of a formula, whose levels and knots are learned from this table."""

    def __init__(self, syntax: Syntax, scope: Scope, table: Table, variables: Variables) -> None:
        self._table, self._variables, self.index = table, variables, table.index
        factors = frozenset(one for one in syntax.inputs if variables[one].spans_constant)
        has_constant = syntax.has_intercept or bool(syntax.absorbed)
        products = full_rank_products(syntax.terms, factors, has_constant) if syntax.terms else ()
        learned = {one: variable.learned for one, variable in variables.items()}
        self.formula = Formula(syntax, scope, products, learned)
        self.target_names, self.y = _targets({one: variables[one] for one in syntax.targets})
        super().__init__(*_columns(products, variables, table.n_rows), table.n_rows)

    @staticmethod
    def of(syntax: Syntax, scope: Scope, table: Table) -> Design:
        variables = {
            one: read_variable(one, table, scope) for one in (*syntax.targets, *syntax.inputs)
        }
        return Design(syntax, scope, table, variables)

    def observed(self, present: HostArray) -> Design:
        """As learned from the `present` rows alone."""
        syntax, scope, variables = self.formula.syntax, self.formula.scope, {}
        for one, variable in self._variables.items():
            if variable.learned.state:
                variable = read_variable(one, self._table, scope, present=present)
            variables[one] = variable.among(present)
        return Design(syntax, scope, self._table, variables)


def _name(term: Term) -> str:
    return ":".join(one.text for one in term)


def _columns(
    products: tuple[Product, ...], variables: Variables, n_rows: int
) -> tuple[Schema, list[HostArray]]:
    columns = []
    for product in products:
        parts = [variables[one].columns(is_reduced) for one, is_reduced in product]
        columns += multiplied(parts, _name(tuple(one for one, _ in product)), n_rows)
    if not products:
        columns = [(NO_FEATURE, np.zeros(n_rows))]
    return tuple(field for field, _ in columns), [array for _, array in columns]


def _targets(variables: Variables) -> tuple[tuple[str, ...], HostArray]:
    """Their names, and y. One target alone has no axis."""
    found: dict[str, HostArray] = {}
    for one, variable in variables.items():
        if not isinstance(variable, Numbers):
            raise TypeError(f"The target {one.text} must hold numbers, not text or categories.")
        found |= {name: values[:] for name, values in variable.by_name.items()}
    arrays = list(found.values())
    return tuple(found), arrays[0] if len(arrays) == 1 else np.column_stack(arrays)


def _joined(keys: dict[Any, Any], table: Table) -> Any:
    """A label such as "Acme:2001" for each combination."""
    import pandas  # noqa: PLC0415

    combinations = Combinations(keys)
    codes, distinct = pandas.factorize(combinations.labels)
    records = combinations.records(distinct)
    texts = zip(*[as_text(records[name]) for name in records.dtype.names], strict=True)
    names = [":".join(text.replace(":", "\\:") for text in each) for each in texts]
    return pandas.Series(pandas.Categorical.from_codes(codes, names), table.index)
