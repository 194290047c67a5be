"""Results along a grid of penalties."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from xpfit._selection.path import Path
from xpfit._selection.validation import CrossValidation
from xpfit.plot._axes import axes_or_new, finish, on_host

#: Matplotlib's cycle has this many, so no more curves can be told apart in a legend.
_COLOURS = 10


def path(path: Path[Any], *, target: int = 0, ax: Axes | None = None) -> Axes:
    """Each coefficient against the penalty. The legend names the ten that grow largest.

    With `standardize=True` they are those of the standardised columns, which the penalty acts on.

    Parameters
    ----------
    path
        From `xpfit.path`, with one grid.
    target
        Which of several targets.
    ax
        Where to draw. By default, on new axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import xpfit
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> ax = path(xpfit.path(X, y, l1_grid="auto"))
    """
    ax, coef = axes_or_new(ax), on_host(path.coef, "coef")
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
    if moving[_COLOURS:]:
        ax.plot(strengths[points], coef[points][:, moving[_COLOURS:]], color="0.75", linewidth=0.7)
    names = path.fits.feature_names
    for at in moving[:_COLOURS]:
        ax.plot(strengths[points], coef[points, at], label=names[at])
    _log_x(ax, strengths)
    label = "standardised coefficient" if standardized else "coefficient"
    return finish(ax, name, label, loc="center left", bbox_to_anchor=(1, 0.5))


def _deviations(path: Path[Any], name: str, point: int, strength: float) -> Any:
    """A fit's own penalty is on coef: the grid's times the deviations, or for l2 their squares."""
    on_coef = on_host(getattr(path[point]._extras, name), name)[:, 0]
    return (on_coef / strength) ** (1 if name == "l1" else 0.5)


def validation(result: CrossValidation[Any], *, target: int = 0, ax: Axes | None = None) -> Axes:
    """The held-out error against the penalty, with one standard error, and the two choices.

    Parameters
    ----------
    result
        From `xpfit.cross_validate`.
    target
        Which of several targets, if each has its own penalty.
    ax
        Where to draw. By default, on new axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import xpfit
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> ax = validation(xpfit.cross_validate(X, y, l2_grid=[10, 1, 0], folds="loo"))
    """
    ax = axes_or_new(ax)
    errors, stderr = [on_host(array, "errors") for array in (result.errors, result.stderr)]
    chosen = {"best": result.best_index, "one standard error": result.one_se_index}
    if errors.ndim == 2:
        errors, stderr = errors[:, target], stderr[:, target]
        chosen = {label: index[target] for label, index in chosen.items()}
    name, strengths, series = _series(result)
    for label, points in series.items():
        (curve,) = ax.plot(
            strengths[points], errors[points], label=label if len(series) <= _COLOURS else None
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
    return finish(ax, name, "mean squared error")


def _series(grid: Any) -> tuple[str, Any, dict[str, Any]]:
    """The penalty that varies most, its values, and its points for each value of the other."""
    axes = {name: on_host(getattr(grid, name), name) for name in ("l1", "l2")}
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
