"""How well a fit went: its residuals."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from xpfit._backend import backend_of
from xpfit._data.read import read_data
from xpfit._model.prediction import anchored, given_factors, given_targets, prepare, row_effects
from xpfit._model.result import Fit
from xpfit.plot._axes import axes_or_new, finish, on_host, scatter


def residuals(
    fit: Fit[Any],
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
    absorb: Any = None,
) -> Axes:
    """Residuals against fitted values. A curve or a funnel shows where the model falls short.

    Parameters
    ----------
    fit
        Of one problem.
    X, y, sample_weight
        The rows, as for `Fit.score`.
    target
        Which of several targets.
    ax
        Where to draw. By default, on new axes.
    absorb
        The rows' labels, if the fit has absorbed factors.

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
    scatter(ax, *_residuals(fit, X, y, sample_weight, absorb, target), None)
    ax.axhline(0, color="black", linewidth=0.8)
    return finish(ax, "fitted value", "residual")


def qq(
    fit: Fit[Any],
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    target: int = 0,
    ax: Axes | None = None,
    absorb: Any = None,
) -> Axes:
    """The sorted residuals, over their deviation, against the quantiles of a normal distribution.

    Parameters
    ----------
    fit
        Of one problem.
    X, y, sample_weight
        The rows, as for `Fit.score`.
    target
        Which of several targets.
    ax
        Where to draw. By default, on new axes.
    absorb
        The rows' labels, if the fit has absorbed factors.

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
    errors = np.sort(_residuals(fit, X, y, sample_weight, absorb, target)[1])
    scatter(
        ax, ndtri((np.arange(len(errors)) + 0.5) / len(errors)), errors / (errors.std() or 1), None
    )
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
    return finish(ax, "normal quantile", "standardised residual")


def _residuals(
    fit: Fit[Any], X: Any, y: Any, weights: Any, absorb: Any, target: int
) -> tuple[Any, Any]:
    """Fitted values and residuals of the complete rows, each times the root of its weight."""
    model, backend = getattr(fit, "fit", fit)._model(), backend_of(X)
    y = given_targets(model, X, y)
    labels = given_factors(model, absorb, X, y=y, sample_weight=weights)
    with backend.full_precision():
        data, model = prepare(
            read_data(backend, X, y, weights, model.spec, missing="drop").data, model
        )
        rows, params = anchored(data, model)
        values = rows.map(lambda block: block.predict(params))
        values = values if labels is None else values + row_effects(data, model, labels)
        _, targets, _, weights = data.targets_alone().block()
    present = data.present_rows()
    values = on_host(values, "X")[present, target]
    scale = 1 if weights is None else np.sqrt(on_host(weights, "sample_weight")[present, 0])
    return values, scale * (on_host(targets.to_dense(backend), "y")[present, target] - values)
