"""How a descent went: its cost by epoch, and its path over the contours of the cost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

import xpfit
from xpfit._backend import backend_of
from xpfit._data.read import read_data
from xpfit._inputs.options import check_number
from xpfit._model.result import Fit
from xpfit._stats.statistics import compute_statistics
from xpfit._types import given
from xpfit.plot._axes import axes_or_new, finish, on_host

#: More markers would merge into a thick line.
_MOST_MARKERS = 40
#: Over a wider ratio, a linear axis flattens the end of a descent.
_LINEAR_RANGE = 20
#: Above the curves that fall, one that rises is shown up to this factor.
_HEADROOM = 100
#: Around the paths, as a share of their extent.
_MARGIN = 0.2
#: Enough for smooth curves, and as many contours as stay apart.
_GRID_POINTS, _CONTOURS = 200, 12
#: Squares would space them evenly. Cubes keep some near the minimum.
_CROWDING = 3


def costs(
    fits: Fit[Any] | Mapping[str, Any] | list[Any] | tuple[Any, ...],
    *,
    minimum: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The cost after each epoch of a descent.

    Parameters
    ----------
    fits
        One, a list, or a dict by name. A `DivergenceError` or a bare history serves as a fit.
    minimum
        The least cost. Given that, the relative gap to it is drawn.
    ax
        Where to draw. By default, on new axes.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import xpfit
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> ax = costs(xpfit.fit(X, y, solver="sgd"))
    """
    ax = axes_or_new(ax)
    for label, one in _by_label(fits).items():
        history = on_host(getattr(one, "cost_history", one), "cost_history").astype(float)
        if history.ndim != 1 or not (history.size or isinstance(one, xpfit.DivergenceError)):
            raise ValueError(
                f"{label} has a cost_history of shape {history.shape}. Plot single fits by descent; "
                "the cost of an exact fit can be the `minimum`."
            )
        if minimum is not None:
            history = np.maximum(
                history / check_number("minimum", float(minimum), zero=False) - 1,
                np.finfo(float).eps,
            )
        marker = "o" if len(history) <= _MOST_MARKERS else None
        ax.plot(np.arange(1, len(history) + 1), history, marker=marker, markersize=3, label=label)
    _scale_to_curves(ax)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(ax, "epoch", "cost J" if minimum is None else "J / minimum − 1")


def _scale_to_curves(ax: Axes) -> None:
    """One that has diverged leaves through the top, so that it does not flatten the others."""
    curves = [values for line in ax.lines if len(values := np.asarray(line.get_ydata()))]
    if not curves:
        return
    least, largest = min(map(np.min, curves)), max(map(np.max, curves))
    if least > 0 and largest > _LINEAR_RANGE * least:
        ax.set_yscale("log")
    falling = [values.max() for values in curves if values[-1] <= values[0]]
    if least > 0 and falling and largest > (top := _HEADROOM * max(falling)):
        ax.set_ylim(least / 2, top)


def _by_label(fits: Any) -> Mapping[str, Any]:
    if isinstance(fits, Mapping):
        return fits
    is_list = isinstance(fits, (list, tuple)) and fits and not np.isscalar(fits[0])
    return {f"fit {number}": one for number, one in enumerate(fits if is_list else [fits], 1)}


def contours(
    fits: Fit[Any] | Mapping[str, Any] | list[Any] | tuple[Any, ...],
    X: Any,
    y: Any,
    ax: Axes | None = None,
    sample_weight: Any = None,
) -> Axes:
    """The cost J over two parameters, with the path of each descent.

    The parameters are the intercept and the slope of one feature, or else the coefficients of two,
    with the intercept at its best. J has the penalties of the first fit.

    Parameters
    ----------
    fits
        One, a list, or a dict by name. A descent needs `keep_iterates=True`. An exact fit is a point.
    X, y
        The rows, with one target.
    ax
        Where to draw. By default, on new axes.
    sample_weight
        As for `xpfit.fit`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> X, y = [0.0, 1.0, 2.0, 3.0], [1.0, 2.0, 5.0, 7.0]
    >>> solver = xpfit.BatchGD(0.1, 30, keep_iterates=True)
    >>> ax = contours(xpfit.fit(X, y, solver=solver), X, y)
    """
    fits = _by_label(fits)
    if not fits:
        raise ValueError("There is no fit to draw.")
    paths = {label: _path(label, fit) for label, fit in fits.items()}
    first = next(iter(fits.values()))
    cost = _Cost.of(first, X, y, sample_weight)
    lowest = _path("the minimum", cost.minimum)

    points = np.vstack([lowest, *paths.values()])
    least, highest = cost(*lowest[0]), cost(*points.T).max()
    # Each side is at least a share of the way that it alone would take to raise J as far.
    reach = np.sqrt((highest - least or cost.var_y or 1) / cost.curvatures())
    margin = _MARGIN * np.maximum(np.ptp(points, axis=0), reach)
    sides = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, _GRID_POINTS)
    heights = cost(*np.meshgrid(*sides.T))
    levels = least + (heights.max() - least) * np.linspace(0, 1, _CONTOURS + 1)[1:] ** _CROWDING

    ax = axes_or_new(ax)
    lines = ax.contour(*sides.T, heights, np.unique(levels), colors="0.7", linewidths=0.8)
    lines.set_label("_child")  # as matplotlib names what a legend leaves out
    ax.clabel(lines, fmt="%.3g", fontsize="x-small", colors="0.4")
    for label, path in paths.items():
        ax.plot(*path.T, marker="o", markersize=3 if len(path) > 1 else 8, label=label)
    ax.plot(*lowest.T, "k+", markersize=12, label="minimum")
    names = ["intercept", *first.feature_names][-2:]
    finish(ax, *names).grid(visible=False)
    return ax


def _path(label: str, fit: Fit[Any]) -> Any:
    """A row of the two parameters for each iterate."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{label} must be a Fit, but is {type(fit).__name__}.")
    n_features, coef = len(fit.feature_names), fit._model().coef
    if coef.shape not in ((2, 1), (1, 1)) or (n_features == 1 and fit._extras.origin is None):
        raise ValueError(
            f"{label} has coef of shape {tuple(fit.coef.shape)}. Contours need two parameters and one "
            "target: one feature and an intercept, or two features."
        )
    if fit.rank is None and fit.iterates is None:
        raise ValueError(f"{label} has no iterates. Give its solver keep_iterates=True.")
    shown = fit if fit.iterates is None else fit.iterates
    intercept, coef = on_host(shown.intercept, "intercept"), on_host(shown.coef, "coef")
    return np.hstack([intercept.reshape(-1, 1), coef.reshape(-1, n_features)])[:, -2:]


class _Cost(NamedTuple):
    """J from the means and the covariances, on the host."""

    mean_x: Any
    mean_y: float
    gram: Any
    xy: Any
    var_y: float
    l1: Any
    l2: Any
    minimum: Fit[Any]

    @staticmethod
    def of(fit: Fit[Any], X: Any, y: Any, weights: Any) -> _Cost:
        backend, extras, spec = backend_of(X), fit._extras, fit._spec
        has_intercept, zeros = extras.origin is not None, np.zeros(spec.n_features)
        l1, l2 = [
            zeros if one is None else on_host(one, "penalty")[:, 0]
            for one in (extras.l1, extras.l2)
        ]
        rows: dict[str, Any] = {"features": spec, "sample_weight": weights, "missing": "drop"}
        minimum = xpfit.fit(X, y, l1=l1, l2=l2, fit_intercept=has_intercept, **rows)
        with backend.full_precision():
            data = read_data(backend, X, y, weights, spec, missing="drop").data
            stats = compute_statistics(
                backend.detach(data).upcast(), spec, has_intercept, gram=True
            )
        at, x_unit, y_unit = stats.coordinates, stats.coordinates.x_unit, stats.coordinates.y_unit
        in_users_units = (
            (stats.mean_x + at.x_origin).mT * x_unit,
            (stats.mean_y + at.y_origin) * y_unit,
            (given(stats.gram) * x_unit).mT * x_unit,
            stats.xy * x_unit * y_unit,
            stats.var_y * y_unit * y_unit,
        )
        mean_x, mean_y, gram, xy, var_y = [on_host(one, "X") for one in in_users_units]
        return _Cost(mean_x[:, 0], mean_y.item(), gram, xy[:, 0], var_y.item(), l1, l2, minimum)

    def __call__(self, first: Any, second: Any) -> Any:
        has_one_feature = len(self.xy) == 1
        coef = np.stack([second] if has_one_feature else [first, second], axis=-1)
        bias = first + coef @ self.mean_x - self.mean_y if has_one_feature else 0.0
        squares = ((coef @ self.gram - 2 * self.xy) * coef).sum(axis=-1) + self.var_y + bias**2
        return (squares + coef**2 @ self.l2) / 2 + np.abs(coef) @ self.l1

    def curvatures(self) -> Any:
        """Along each of the two parameters, or one where there is none."""
        each = np.diag(self.gram) + self.l2
        each = np.array([1, each[0] + self.mean_x[0] ** 2]) if len(each) == 1 else each
        return np.where(each > 0, each, 1)
