"""An expression's values on a frame, and the names that it may use."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from xpfit._formula.syntax import Expression, names_in, watching_comparisons
from xpfit._inputs.frames import as_frame, columns_by_name, is_frame, row_index
from xpfit._inputs.series import as_pandas
from xpfit._types import HostArray


class Table:
    """A frame of any library."""

    def __init__(self, frame: Any) -> None:
        if not is_frame(frame) or not hasattr(frame := as_frame(frame), "columns"):
            raise TypeError(
                f"A formula reads a data frame, as in fit('y ~ x', frame), but was given "
                f"{type(frame).__name__}."
            )
        self.columns, self.n_rows = columns_by_name(frame, "The frame")
        self.index = row_index(frame)

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            raise ValueError(f"The frame has no column {name!r}.{self.hint(name)}")
        return self.columns[name]

    def hint(self, name: str) -> str:
        if name.partition(".")[0] in self.columns:
            return f" For Python, write I({name})."
        nearest = difflib.get_close_matches(name, self.columns, n=1)
        return f" The nearest that it has is {nearest[0]!r}." if nearest else ""


class Scope(NamedTuple):
    """What a formula takes from the code that wrote it. Modules go by name, so that it pickles."""

    values: dict[str, Any]
    modules: dict[str, str]

    @staticmethod
    def of(expressions: Iterable[Expression], visible: Mapping[str, Any], n_rows: int) -> Scope:
        """The transforms keep their names, since a namesake would not remember its state."""
        from formulaic.transforms import TRANSFORMS  # noqa: PLC0415

        scope = Scope({}, {})
        for name in set().union(*map(names_in, expressions)) - set(TRANSFORMS):
            if isinstance(value := visible.get(name), ModuleType):
                scope.modules[name] = value.__name__
            elif tuple(getattr(value, "shape", ()))[:1] == (n_rows,):
                raise ValueError(
                    f"The formula reads {name!r}, which is no column of the frame, so that new rows "
                    "would lack it. Add it to the frame."
                )
            elif name in visible:
                scope.values[name] = value
        return scope


class Labelled(NamedTuple):
    """What `C` gives: values that are labels, whatever their type."""

    data: Any
    contrasts: Any = None
    levels: Any = None


def evaluate(
    expression: Expression, table: Table, scope: Scope, state: Any, present: HostArray | None = None
) -> Any:
    """Transforms fill an empty `state`, such as a spline's knots, from the rows that are `present`."""
    import pandas  # noqa: PLC0415
    from formulaic.transforms import TRANSFORMS  # noqa: PLC0415
    from formulaic.utils.stateful_transforms import stateful_eval  # noqa: PLC0415

    if expression.source is None:
        return table[expression.text]
    columns = {f"_{at}": as_pandas(table[name]) for at, name in enumerate(expression.reads)}
    names: dict[str, Any] = {
        name: importlib.import_module(module) for name, module in scope.modules.items()
    }
    for name in names_in(expression) & set(TRANSFORMS):
        transform = TRANSFORMS[name]
        has_state = hasattr(transform, "__is_stateful_transform__")
        names[name] = _on_usable_rows(transform, present) if has_state else transform
    gaps = np.zeros(table.n_rows, bool)

    def compared(operand: Any) -> Any:
        """To Python, NaN > 0 is false, which would make a value of a gap."""
        if getattr(operand, "shape", None) == gaps.shape:
            gaps[pandas.isna(operand)] = True
        return operand

    names |= scope.values | columns | {"C": Labelled, "_compared": compared}
    source = watching_comparisons(expression.source, "_compared")
    try:
        with np.errstate(all="ignore"):  # a later error names the row of a value that is not finite
            value = stateful_eval(source, names, None, state, None)
    except Exception as error:  # it is the user's code
        hint = table.hint(error.name or "") if isinstance(error, NameError) else ""
        reason = str(error).removesuffix(".")
        raise ValueError(f"Cannot evaluate {expression.text}: {reason}.{hint}") from error
    if not gaps.any():
        return value

    def masked(data: Any) -> Any:
        return pandas.Series(data).mask(gaps) if np.shape(data) == gaps.shape else data

    return value._replace(data=masked(value.data)) if isinstance(value, Labelled) else masked(value)


def _on_usable_rows(transform: Callable[..., Any], present: HostArray | None) -> Any:
    """So that a row which is absent, or not finite, has no say in the state. It comes back as NaN."""
    from formulaic import FactorValues  # noqa: PLC0415
    from formulaic.transforms import stateful_transform  # noqa: PLC0415
    from formulaic.utils.cast import as_columns  # noqa: PLC0415

    def on_rows(data: Any, *arguments: Any, _state: Any, **options: Any) -> Any:
        if data.dtype.kind in "mM":
            raise TypeError("convert dates and times to a number first, such as days since a start")
        values = np.asarray(data, float)
        is_usable = np.isfinite(values) if present is None else np.isfinite(values) & present
        if is_usable.all():
            return transform(values, *arguments, _state=_state, **options)
        found = as_columns(transform(values[is_usable], *arguments, _state=_state, **options))

        def on_all_rows(column: HostArray) -> HostArray:
            whole = np.where(np.isinf(values), values, np.nan)
            whole[is_usable] = column
            return whole

        if not isinstance(found, dict):
            return on_all_rows(found)
        whole = {key: on_all_rows(column) for key, column in found.items()}
        return FactorValues(whole, FactorValues(found).__formulaic_metadata__)

    return stateful_transform(on_rows)
