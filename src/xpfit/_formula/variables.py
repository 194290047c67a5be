"""What an expression gives: columns of numbers, or a factor."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from xpfit._formula.evaluation import Labelled, Scope, Table, evaluate
from xpfit._formula.syntax import Expression
from xpfit._inputs.columns import NO_LEVEL, Field, recode, with_levels_present
from xpfit._inputs.frames import read_column
from xpfit._inputs.series import is_boolean, level_name
from xpfit._types import HostArray

#: A column of numbers, or the codes of a factor whose levels but the first are indicators.
Column = tuple[Field, HostArray]


class Learned(NamedTuple):
    """What the fitted rows have fixed: a factor's levels, and the state of its transforms."""

    field: Field
    state: dict[str, Any]
    is_flag: bool = False


class Numbers(NamedTuple):
    learned: Learned
    by_name: dict[str, HostArray]
    #: If they add up to a constant, the one to leave out beside an intercept.
    redundant: str | None = None

    @property
    def spans_constant(self) -> bool:
        return self.redundant is not None or self.learned.is_flag

    def among(self, present: HostArray) -> Numbers:
        return self

    def columns(self, is_reduced: bool) -> list[Column]:
        if (
            self.learned.is_flag and not is_reduced
        ):  # a factor of two levels, as in statsmodels and R
            ((name, flags),) = self.by_name.items()
            return [(Field(f"{name}[False]"), 1.0 - flags[:]), (Field(f"{name}[True]"), flags)]
        left_out = self.redundant if is_reduced else None
        return [(Field(name), one) for name, one in self.by_name.items() if name != left_out]


class Levels(NamedTuple):
    learned: Learned
    codes: HostArray
    #: Of formulaic, or None for indicators against the first level.
    contrasts: Any

    @property
    def spans_constant(self) -> bool:
        return True

    def among(self, present: HostArray) -> Levels:
        """With only the levels that these rows have."""
        field = with_levels_present(self.learned.field, self.codes, present)
        return Levels(self.learned._replace(field=field), self._recoded(field), self.contrasts)

    def columns(self, is_reduced: bool) -> list[Column]:
        from formulaic.transforms.contrasts import TreatmentContrasts  # noqa: PLC0415

        field, contrasts = self.learned.field, self.contrasts
        levels = list(field.levels or ())
        if is_reduced and contrasts is None:
            return [(field, self.codes)]
        if is_reduced and not isinstance(contrasts, TreatmentContrasts):
            matrix = contrasts.get_coding_matrix(levels, reduced_rank=True)
            pattern = contrasts.get_factor_format(levels, reduced_rank=True)
            gaps = [np.nan, np.nan]  # for the negative codes
            return [
                (
                    Field(pattern.format(name=field.name, field=name)),
                    np.append(one, gaps)[self.codes],
                )
                for name, one in matrix.items()
            ]
        reference = self._reference(levels) if is_reduced else NO_LEVEL
        field = field._replace(levels=(reference, *[one for one in levels if one != reference]))
        return [(field, self._recoded(field))]

    def _reference(self, levels: list[str]) -> str:
        contrasts = self.contrasts
        if contrasts.base is not type(contrasts).base:
            contrasts = dataclasses.replace(contrasts, base=level_name(contrasts.base))
            if contrasts.base not in levels:
                name = self.learned.field.name
                raise ValueError(f"In {name}, no fitted row has the level {contrasts.base!r}.")
        (reference,) = set(levels) - set(contrasts.get_coding_column_names(levels))
        return reference

    def _recoded(self, field: Field) -> HostArray:
        old = self.learned.field.levels or ()
        return self.codes if old == field.levels else recode(self.codes, old, field.levels or ())


Variable = Numbers | Levels


def read_variable(
    expression: Expression,
    table: Table,
    scope: Scope,
    learned: Learned | None = None,
    present: HostArray | None = None,
) -> Variable:
    """As it was `learned`, or else learning from the rows that are `present`."""
    from formulaic import FactorValues  # noqa: PLC0415
    from formulaic.utils.cast import as_columns  # noqa: PLC0415

    name, (known, state, is_flag) = expression.text, learned or (None, {}, False)
    value, contrasts = evaluate(expression, table, scope, state, present), None
    if isinstance(value, Labelled):
        value, contrasts = _categorical(value, name, table), _contrasts(value.contrasts)
    elif expression.source is not None:
        value = as_columns(value)
        about = FactorValues(value).__formulaic_metadata__
        if isinstance(value, dict):
            by_name = {
                f"{name}[{key}]": as_series(value[key], name, table).to_numpy(float)
                for key in value
            }
            redundant = f"{name}[{about.drop_field}]" if about.spans_intercept else None
            return Numbers(Learned(Field(name), state), by_name, redundant)
        value = as_series(value, name, table)
        value = value.astype("category") if about.kind.value == "categorical" else value
    field, values = read_column(value, name, "the frame", known)
    if field.levels is None:
        is_flag = is_flag if learned else is_boolean(value)
        return Numbers(Learned(field, state, is_flag), {name: values})
    return Levels(Learned(field, state), values, contrasts)


def as_series(value: Any, name: str, table: Table) -> Any:
    import pandas  # noqa: PLC0415

    if np.shape(value := getattr(value, "__wrapped__", value)) != (table.n_rows,):
        raise ValueError(
            f"{name} must give a value for each of the {table.n_rows:,} rows, but gives the shape "
            f"{np.shape(value)}."
        )
    return pandas.Series(value, copy=False)


def _categorical(value: Labelled, name: str, table: Table) -> Any:
    series = as_series(value.data, name, table).astype("category")
    if value.levels is None:
        return series
    series = series.cat.remove_unused_categories()
    if others := [one for one in series.cat.categories if one not in value.levels]:
        raise ValueError(f"{name} has the value {level_name(others[0])!r}, which it does not list.")
    return series.cat.set_categories(list(value.levels))


def _contrasts(given: Any) -> Any:
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts  # noqa: PLC0415

    given = given() if isinstance(given, type) else given
    return given if given is None or isinstance(given, Contrasts) else CustomContrasts(given)
