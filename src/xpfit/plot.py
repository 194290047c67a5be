"""Plots on matplotlib. Each takes `ax=`, or makes a new figure, and returns the axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._extras import needs
from xpfit._features.design import Design
from xpfit._features.term import locate_integer
from xpfit._inputs.arrays import read_array, read_matrix
from xpfit._inputs.columns import Schema
from xpfit._inputs.frames import check_indexes
from xpfit._inputs.options import check_number
from xpfit._model.result import Fit
from xpfit._rows.read import read_data
from xpfit._selection.path import Path
from xpfit._selection.validation import CrossValidation

with needs("matplotlib", "xpfit.plot"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

__all__ = ["costs", "data", "line", "path", "qq", "residuals", "validation"]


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
    """Scatter y against one column of X, for the training rows and any test rows."""
    ax, schema = _axes(ax), None
    sets = {"train": (X, y)} | ({} if X_test is None else {"test": (X_test, y_test)})
    for label, (inputs, targets) in sets.items():
        suffix = "_test" * (label == "test")
        check_indexes(X=inputs, y=targets)
        rows, schema = _inputs(inputs, schema)
        at, name = _column(rows, schema, column)
        _scatter(ax, rows[:, at], _host(targets, "y" + suffix), label)
    return _finish(ax, xlabel or name, ylabel or _name(y))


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

    With `y`, the rows are drawn too.
    """
    check_indexes(X=X, y=y)
    fit = getattr(fit, "fit", fit)  # an Inference serves too
    ax, (rows, schema) = _axes(ax), _inputs(X, fit._design.schema)
    column, name = _column(rows, schema or fit._design.schema, column)
    values = rows[:, column]
    if y is not None:
        _scatter(ax, values, _host(y, "y"), "data")
    grid = np.tile(np.nanmean(rows, axis=0, dtype=float), (400, 1))
    grid[:, column] = np.linspace(np.nanmin(values), np.nanmax(values), len(grid))
    curve = _host(fit.predict(backend_of(fit.coef).place(grid)), "the predictions")
    drawn = len(ax.lines)  # lines often coincide, so each has its own dashes
    style = ("-", "--", ":", "-.")[drawn % 4]
    ax.plot(
        grid[:, column], curve, style, color=f"C{(3, 9, 2, 4)[drawn % 4]}", linewidth=2, label=label
    )
    return _finish(ax, xlabel or name, ylabel or _name(y))


def costs(
    fits: Fit[Any] | Mapping[str, Any] | list[Any] | tuple[Any, ...],
    *,
    minimum: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The cost after each epoch, of one fit, a list of them or a dict by name.

    A bare `cost_history` serves as a fit. Given the `minimum` cost, the relative gap is drawn.
    """
    ax = _axes(ax)
    if not isinstance(fits, Mapping):
        listed = (
            fits
            if isinstance(fits, (list, tuple)) and fits and not np.isscalar(fits[0])
            else [fits]
        )
        fits = {f"fit {number}": one for number, one in enumerate(listed, 1)}
    for label, one in fits.items():
        history = _host(getattr(one, "cost_history", one), "cost_history").astype(float)
        if history.ndim != 1 or not history.size:
            raise ValueError(
                f"{label} has a cost_history of shape {history.shape}. Plot single fits by descent; "
                "the cost of an exact fit can be the `minimum`."
            )
        if minimum is not None:
            history = np.maximum(
                history / check_number("minimum", float(minimum), zero=False) - 1,
                np.finfo(float).eps,
            )
        marker = "o" if len(history) <= 40 else None
        ax.plot(np.arange(1, len(history) + 1), history, marker=marker, markersize=3, label=label)
    drawn = np.concatenate([np.asarray(curve.get_ydata()) for curve in ax.lines])
    if drawn.min() > 0 and drawn.max() > 20 * drawn.min():
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _finish(ax, "epoch", "cost J" if minimum is None else "J / minimum − 1")


def residuals(
    fit: Fit[Any],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Residuals against fitted values. A curve or a funnel shows where the model falls short."""
    ax = _axes(ax)
    _scatter(ax, *_residuals(fit, X, y, sample_weight, target), None)
    ax.axhline(0, color="black", linewidth=0.8)
    return _finish(ax, "fitted value", "residual")


def qq(
    fit: Fit[Any],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The sorted residuals, over their deviation, against the quantiles of a normal distribution."""
    from scipy.special import ndtri  # noqa: PLC0415 (slow to import)

    ax, errors = _axes(ax), np.sort(_residuals(fit, X, y, sample_weight, target)[1])
    _scatter(
        ax, ndtri((np.arange(len(errors)) + 0.5) / len(errors)), errors / (errors.std() or 1), None
    )
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
    return _finish(ax, "normal quantile", "standardised residual")


def _residuals(fit: Fit[Any], X: Any, y: Any, weights: Any, target: int) -> tuple[Any, Any]:
    """Fitted values and residuals of the complete rows, each times the root of its weight."""
    fit, backend = getattr(fit, "fit", fit), backend_of(X)
    with backend.exact():
        table = read_data(backend, X, y, weights, fit._design, missing="drop").table
        table = table.subset(backend.place(np.flatnonzero(table.present_rows())))._replace(terms=())
        inputs, targets, weights = table.block(0, table.rows)
    values = _host(fit.predict(inputs[:, : fit._design.inputs]), "X").reshape(table.rows, -1)[
        :, target
    ]
    scale = 1 if weights is None else np.sqrt(_host(weights, "sample_weight")[:, 0])
    return values, scale * (_host(targets, "y")[:, target] - values)


def path(path: Path[Any], *, target: int = 0, ax: Axes | None = None) -> Axes:
    """Each coefficient against the penalty. The legend names the ten that grow largest.

    With `standardize=True` they are those of the standardised columns, which the penalty acts on.
    """
    ax, coef = _axes(ax), _host(path.coef, "coef")
    coef = coef if coef.ndim == 2 else coef[..., target]
    name, strengths, series = _series(path)
    if len(series) > 1:
        raise ValueError(
            "This path crosses l1 with l2. To plot one, give a grid for only one of them."
        )
    (points,) = series.values()
    standardized = path._standardized and strengths.any()
    if standardized:
        coef = coef * _deviations(path, name, int(strengths.argmax()), strengths.max())
    largest = np.argsort(-np.abs(coef).max(axis=0))
    moving = [at for at in largest if coef[:, at].any()]
    if moving[10:]:
        ax.plot(strengths[points], coef[points][:, moving[10:]], color="0.75", linewidth=0.7)
    names = path.fits.feature_names
    for at in moving[:10]:
        ax.plot(strengths[points], coef[points, at], label=names[at])
    _log_x(ax, strengths)
    label = "standardised coefficient" if standardized else "coefficient"
    return _finish(ax, name, label, loc="center left", bbox_to_anchor=(1, 0.5))


def _deviations(path: Path[Any], name: str, point: int, strength: float) -> Any:
    """A fit's own penalty is on coef: the grid's times the deviations, or for l2 their squares."""
    on_coef = _host(getattr(path[point]._extras, name), name)[:, 0]
    return (on_coef / strength) ** (1 if name == "l1" else 0.5)


def validation(result: CrossValidation[Any], *, target: int = 0, ax: Axes | None = None) -> Axes:
    """The held-out error against the penalty, with one standard error, and the two choices."""
    ax = _axes(ax)
    errors, stderr = [_host(array, "errors") for array in (result.errors, result.stderr)]
    chosen = {"best": result.best_index, "one standard error": result.one_se_index}
    if errors.ndim == 2:
        errors, stderr = errors[:, target], stderr[:, target]
        chosen = {label: index[target] for label, index in chosen.items()}
    name, strengths, series = _series(result)
    for label, points in series.items():
        (curve,) = ax.plot(
            strengths[points], errors[points], label=label if len(series) <= 10 else None
        )
        band = errors[points] - stderr[points], errors[points] + stderr[points]
        ax.fill_between(
            strengths[points], *band, color=curve.get_color(), alpha=0.2 / len(series), linewidth=0
        )
    for (label, index), marker in zip(chosen.items(), "os", strict=True):
        ax.plot(
            strengths[index], errors[index], marker, color="black", fillstyle="none", label=label
        )
    _log_x(ax, strengths)
    return _finish(ax, name, "mean squared error")


def _series(grid: Any) -> tuple[str, Any, dict[str, Any]]:
    """The penalty that varies most, its values, and its points for each value of the other."""
    axes = {name: _host(getattr(grid, name), name) for name in ("l1", "l2")}
    axes = {name: values if values.ndim == 1 else values[:, 0] for name, values in axes.items()}
    other, name = sorted(axes, key=lambda name: len(set(axes[name])))
    order, levels = np.argsort(axes[name]), np.unique(axes[other])
    series = {
        f"{other} = {level:.3g}" if len(levels) > 1 else "mean": order[axes[other][order] == level]
        for level in levels
    }
    return name, axes[name], series


def _log_x(ax: Axes, strengths: Any) -> None:
    if strengths.all():
        ax.set_xscale("log")
    elif strengths.any():
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0].min())


def _host(value: Any, name: str) -> Any:
    backend = backend_of(value)
    array = read_array(backend, value, name)
    return backend.to_host(backend.widen(array))


def _inputs(X: Any, schema: Schema | None) -> tuple[Any, Schema | None]:
    backend = backend_of(X)
    rows, schema = read_matrix(backend, X, schema)
    return backend.to_host(backend.widen(rows)), schema


def _column(rows: Any, schema: Schema | None, column: int | str) -> tuple[int, str]:
    labels = Design(rows.shape[-1], (), schema).labels
    at = labels.index(column) if column in labels else column
    if not isinstance(column, str) and str(column) in labels:
        at = locate_integer(column, labels, len(labels), "The plot takes")
    if rows.ndim != 2 or isinstance(at, str) or not -len(labels) <= at < len(labels):
        raise ValueError(
            f"Cannot plot column {column!r} of an X of shape {rows.shape}, with columns {labels}."
        )
    return at, labels[at]


def _name(y: Any) -> str:
    name = getattr(y, "name", None)
    return name if isinstance(name, str) and name else "y"


def _axes(ax: Axes | None) -> Axes:
    return ax or pyplot.subplots(layout="constrained")[1]


def _scatter(ax: Axes, x: Any, y: Any, label: str | None) -> None:
    if y.size != x.size:
        raise ValueError(f"X has {x.size} rows but y has shape {y.shape}. Plot one target.")
    crowded = x.size > 2000
    ax.scatter(
        x, y, s=4 if crowded else 16, alpha=0.3 if crowded else 0.7, linewidths=0, label=label
    )


def _finish(ax: Axes, xlabel: str, ylabel: str, **placement: Any) -> Axes:
    """Users' text stays text: `$` starts no formula, and a leading `_` hides no label."""
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.grid(alpha=0.25)
    artists = [*ax.collections, *ax.lines]
    named = [one for one in artists if not str(one.get_label()).startswith("_child")]
    if len(named) > 1:
        legend = ax.legend(named, ["entry"] * len(named), ncols=1 + len(named) // 12, **placement)
        for text, artist in zip(legend.get_texts(), named, strict=True):
            text.set(text=artist.get_label(), parse_math=False)
    return ax
