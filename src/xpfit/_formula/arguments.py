"""A formula and a frame in the places of X and y."""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable
from typing import Any, cast

from xpfit._errors import outside_caller
from xpfit._formula.design import Design
from xpfit._formula.evaluation import Scope, Table
from xpfit._formula.syntax import Expression, Syntax, names_in, parse
from xpfit._inputs.options import check_flag

#: Beside a formula, these may be given as the names of columns.
_BY_NAME = ("sample_weight", "groups", "absorb")


def takes_formula[F: Callable[..., Any]](function: F) -> F:
    @functools.wraps(function)
    def with_formula(X: Any, *others: Any, **options: Any) -> Any:
        if not isinstance(X, str):
            return function(X, *others, **options)
        call = inspect.signature(function).bind(X, *others, **options)
        call.apply_defaults()
        return function(**_read(f"xpfit.{function.__name__}", call.arguments))

    return cast(F, with_formula)


def _read(caller: str, given: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, with the formula's columns, targets, intercept and absorbed factors."""
    table = Table(given["y"])
    named = {option: _names(given.get(option), table) for option in _BY_NAME}
    syntax = parse(given["X"], tuple(table.columns), sum(named.values(), ()))
    has_intercept = check_flag("fit_intercept", given["fit_intercept"]) and syntax.has_intercept
    syntax = syntax._replace(has_intercept=has_intercept)
    _check(caller, syntax, given)
    if named["absorb"]:
        syntax = syntax._replace(
            absorbed=tuple((Expression(name, (name,)),) for name in named["absorb"])
        )

    frame, _ = outside_caller()
    visible = ChainMap(frame.f_locals, frame.f_globals) if frame else ChainMap()
    design = Design.of(syntax, Scope.of(syntax.expressions, visible, table.n_rows), table)
    read = {name: by_name(given[name], table) for name in _BY_NAME if name in given}
    read |= {"X": design, "y": design.y, "fit_intercept": has_intercept}
    if syntax.absorbed:
        read["absorb"] = design.formula.labels(given["y"])
    return given | read


def _check(caller: str, syntax: Syntax, given: dict[str, Any]) -> None:
    if not syntax.terms and not (syntax.has_intercept or syntax.absorbed):
        raise ValueError(f"The formula {syntax.text!r} has neither a term nor an intercept.")
    if not syntax.terms and (given["features"] or "l1_grid" in given):
        raise ValueError(f"The formula {syntax.text!r} has no term to build on or to penalise.")
    if syntax.absorbed and "absorb" not in given:
        raise ValueError(
            f"{caller} absorbs no factors. In place of the part after |, add them as in + C(firm)."
        )
    if syntax.absorbed and given["absorb"] is not None:
        raise ValueError("Give the factors to absorb after | or as absorb=, but not both.")
    is_panel = syntax.absorbed or any(given.get(name) is not None for name in ("groups", "absorb"))
    if is_panel and any("lag" in names_in(one) for one in syntax.expressions):
        raise ValueError(
            "lag takes the row above, which in a panel may be another firm's. Write "
            "I(x.groupby(firm).shift(1)), or I(x.shift(1)) if the rows are one series."
        )


def by_name(value: Any, table: Table) -> Any:
    """A column for its name, and several for a list of names. All else stays as it is."""
    if isinstance(value, str):
        return table[value]
    return {name: table[name] for name in _names(value, table)} or value


def _names(value: Any, table: Table) -> tuple[str, ...]:
    """Empty if it is anything but a name or a list of names. Labels would be as many as the rows."""
    if isinstance(value, str):
        return (value,)
    if not isinstance(value, (list, tuple)) or not all(isinstance(one, str) for one in value):
        return ()
    return tuple(value) if len(value) != table.n_rows or set(value) <= set(table.columns) else ()
