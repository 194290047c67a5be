"""How well a fit went: its residuals."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from xpfit._backend import backend_of
from xpfit._data.read import read_data
from xpfit._model.result import Fit
from xpfit.plot._axes import axes_or_new, finish, on_host, scatter


def residuals(
    fit: Fit[Any],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Residuals against fitted values. A curve or a funnel shows where the model falls short.

    Parameters
    ----------
    fit
        Of one problem.
    X, y, sample_weight
        The rows, as for `xpfit.fit`.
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
    >>> ax = residuals(xpfit.fit(X, y), X, y)
    """
    ax = axes_or_new(ax)
    scatter(ax, *_residuals(fit, X, y, sample_weight, target), None)
    ax.axhline(0, color="black", linewidth=0.8)
    return finish(ax, "fitted value", "residual")


def qq(
    fit: Fit[Any],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The sorted residuals, over their deviation, against the quantiles of a normal distribution.

    Parameters
    ----------
    fit
        Of one problem.
    X, y, sample_weight
        The rows, as for `xpfit.fit`.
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
    >>> ax = qq(xpfit.fit(X, y), X, y)
    """
    from scipy.special import ndtri  # noqa: PLC0415 (slow to import)

    ax = axes_or_new(ax)
    errors = np.sort(_residuals(fit, X, y, sample_weight, target)[1])
    scatter(
        ax, ndtri((np.arange(len(errors)) + 0.5) / len(errors)), errors / (errors.std() or 1), None
    )
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
    return finish(ax, "normal quantile", "standardised residual")


def _residuals(fit: Fit[Any], X: Any, y: Any, weights: Any, target: int) -> tuple[Any, Any]:
    """Fitted values and residuals of the complete rows, each times the root of its weight."""
    fit, backend = getattr(fit, "fit", fit), backend_of(X)
    with backend.full_precision():
        data = read_data(backend, X, y, weights, fit._spec, missing="drop").data
        _, inputs, targets, weights = (
            replace(data, X=data.X.without_terms()).without_absent_rows().block()
        )
    values = on_host(fit.predict(inputs.to_dense(backend)[:, : fit._spec.inputs]), "X")
    values = values.reshape(len(values), -1)[:, target]
    scale = 1 if weights is None else np.sqrt(on_host(weights, "sample_weight")[:, 0])
    return values, scale * (on_host(targets, "y")[:, target] - values)
