"""The rows, and a fit's curve through them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from xpfit._backend import backend_of
from xpfit._data.spec import ModelSpec
from xpfit._features.term import locate_integer
from xpfit._formula.design import Formula
from xpfit._formula.evaluation import Table
from xpfit._inputs.arrays import as_matrix, read_array
from xpfit._inputs.columns import Schema
from xpfit._inputs.factors import name_of
from xpfit._inputs.frames import check_indexes, is_frame, read_frame
from xpfit._inputs.series import as_pandas
from xpfit._model.prediction import predict
from xpfit._model.result import Fit
from xpfit.plot._axes import axes_or_new, finish, on_host, scatter

#: About one for each pixel of the default axes.
_CURVE_POINTS = 400


def data(
    X: Any,
    y: Any,
    X_test: Any = None,
    y_test: Any = None,
    *,
    column: int | str = 0,
    xlabel: str | None = None,
    ylabel: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Scatter y against one column of X.

    Parameters
    ----------
    X, y
        The training rows.
    X_test, y_test
        Test rows, in another colour.
    column
        A position, or a name in a frame.
    xlabel, ylabel
        In place of the names that the data has.
    ax
        Where to draw. By default, on new axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import xpfit
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> ax = data(X, y)
    """
    ax, schema = axes_or_new(ax), None
    sets = {"train": (X, y)} | ({} if X_test is None else {"test": (X_test, y_test)})
    for label, (inputs, targets) in sets.items():
        suffix = "_test" * (label == "test")
        check_indexes(X=inputs, y=targets)
        rows, schema = _inputs(inputs, schema)
        at, name = _column(rows, schema, column)
        scatter(ax, rows[:, at], on_host(targets, "y" + suffix), label)
    return finish(ax, xlabel or name, ylabel or str(name_of(y, "y")))


def line(
    fit: Fit[Any],
    X: Any,
    y: Any = None,
    *,
    column: int | str = 0,
    label: str = "fit",
    xlabel: str | None = None,
    ylabel: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fitted line or curve over one column of X, with the others held at their means.

    Parameters
    ----------
    fit
        Of one problem.
    X
        Rows that give the range and the means. A formula's other columns are held at their medians,
        or at their most common label.
    y
        Their targets, to draw the rows too.
    column
        A position, or a name in a frame.
    label
        For the legend.
    xlabel, ylabel
        In place of the names that the data has.
    ax
        Where to draw. By default, on new axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import xpfit
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> ax = line(xpfit.fit(X, y), X, y)
    """
    check_indexes(X=X, y=y)
    fit = getattr(fit, "fit", fit)  # an Inference serves too
    model = fit._model()  # whose absorbed effects have a mean of zero
    model, ax = model._replace(spec=replace(model.spec, absorbed=())), axes_or_new(ax)
    if model.spec.formula is None:
        name, values, grid = _along_input(model.spec, X, column)
        grid = backend_of(fit.coef).from_host(grid)
    else:
        name, values, grid = _along_column(model.spec.formula, X, column)
    if y is not None:
        scatter(ax, values, on_host(y, "y"), "data")
    curve = on_host(predict(model, grid), "the predictions")
    drawn = len(ax.lines)  # lines often coincide, so each has its own dashes
    style = ("-", "--", ":", "-.")[drawn % 4]
    ax.plot(
        _span(values), curve, style, color=f"C{(3, 9, 2, 4)[drawn % 4]}", linewidth=2, label=label
    )
    return finish(ax, xlabel or name, ylabel or str(name_of(y, "y")))


def _span(values: Any) -> Any:
    return np.linspace(np.nanmin(values), np.nanmax(values), _CURVE_POINTS)


def _along_input(spec: ModelSpec, X: Any, column: int | str) -> tuple[str, Any, Any]:
    """The column's name and values, and rows in which it alone varies."""
    rows, schema = _inputs(X, spec.schema)
    at, name = _column(rows, schema or spec.schema, column)
    grid = np.tile(np.nanmean(rows, axis=0, dtype=float), (_CURVE_POINTS, 1))
    grid[:, at] = _span(rows[:, at])
    return name, rows[:, at], grid


def _along_column(formula: Formula, X: Any, column: int | str) -> tuple[str, Any, Any]:
    """The same for a frame. A mean may be no level of a factor, so the others take a value of theirs."""
    import pandas  # noqa: PLC0415 (optional)

    table, names = Table(X), [name for one in formula.syntax.inputs for name in one.reads]
    name = column if isinstance(column, str) else list(dict.fromkeys(names))[column]
    values = as_pandas(table[name]).to_numpy(float)
    known = {one: as_pandas(table[one]).dropna() for one in names}
    typical = {
        one: own.quantile(interpolation="lower") if own.dtype == float else own.mode().iloc[0]
        for one, own in known.items()
    }
    return name, values, pandas.DataFrame(typical | {name: _span(values)})


def _inputs(X: Any, schema: Schema | None) -> tuple[Any, Schema | None]:
    if is_frame(X):
        columns = read_frame(X, "X", schema)
        return columns.to_array().astype(float), columns.schema
    backend = backend_of(X)
    return backend.to_host(backend.upcast(as_matrix(read_array(backend, X, "X")))), None


def _column(rows: Any, schema: Schema | None, column: int | str) -> tuple[int, str]:
    labels = ModelSpec(rows.shape[-1], (), schema).labels
    at = labels.index(column) if column in labels else column
    if not isinstance(column, str) and str(column) in labels:
        at = locate_integer(column, labels, len(labels), "The plot takes")
    if rows.ndim != 2 or isinstance(at, str) or not -len(labels) <= at < len(labels):
        raise ValueError(
            f"Cannot plot column {column!r} of an X of shape {rows.shape}, with columns {labels}."
        )
    return at, labels[at]
