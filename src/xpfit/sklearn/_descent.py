"""GDRegressor."""

from __future__ import annotations

import numbers
from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

import xpfit
from xpfit._backend import backend_of
from xpfit._data.dask import is_dask
from xpfit._inputs.options import check_choice
from xpfit._model.observations import RowOptions
from xpfit._model.online import Seen, one_more_epoch, steps_per_epoch, take_in
from xpfit._solvers.descent.driver import Descent
from xpfit._solvers.select import SOLVERS
from xpfit.sklearn._base import Estimator, has_no_rows


class GDRegressor(Estimator):
    """Linear regression by gradient descent.

    Parameters
    ----------
    solver
        "batch", "sgd" or "minibatch". It ignores the settings that it does not have.
    learning_rate, epochs, tol, batch_size, momentum, average, shuffle, precondition
        As for `xpfit.BatchGD` and `xpfit.MiniBatchGD`.
    l1, l2, fit_intercept
        As for `xpfit.fit`.
    random_state
        Seeds the order of the rows.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    cost_history_
        The cost after each epoch. For an epoch of `partial_fit`, on the rows of that call.
    n_iter_
        Epochs so far.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> GDRegressor("batch").fit(X, y).coef_.round(3)
    array([2.])
    """

    _keeps_target_axis = True

    def __init__(
        self,
        solver: str = "sgd",
        *,
        learning_rate: Any = None,
        epochs: int | None = None,
        tol: float | None = None,
        l1: Any = 0.0,
        l2: Any = 0.0,
        fit_intercept: bool = True,
        batch_size: int = 32,
        momentum: float | None = None,
        average: bool | None = None,
        shuffle: bool = True,
        precondition: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.solver, self.learning_rate, self.epochs, self.tol = solver, learning_rate, epochs, tol
        self.l1, self.l2, self.fit_intercept = l1, l2, fit_intercept
        self.batch_size, self.momentum, self.average = batch_size, momentum, average
        self.shuffle, self.precondition, self.random_state = shuffle, precondition, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        (X, y, weights), solver = self._data(X, y, sample_weight), self._solver(0)
        fit = xpfit.fit(X, y, solver=solver, **self._options(weights))
        seen = None
        if not is_dask(X):
            observed, seen = take_in(X, y, weights, RowOptions((), self.fit_intercept), None)
            seen = seen._replace(steps=int(fit.n_iter) * steps_per_epoch(observed, solver))
        return self._record(fit, fit.cost_history, seen)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows, with columns z-scored over all rows so far.

        A schedule carries on from the steps so far. Without a rate, a safe and falling one is used.
        Momentum starts from rest in each call.
        """
        start = self._current() if hasattr(self, "fit_") else None
        if start and has_no_rows(X):
            return self
        X, y, weights = self._data(X, y, sample_weight, reset=start is None)
        solver = self._solver(self.n_iter_ if start else 0)
        before = self._seen if start else None
        fit, seen = one_more_epoch(X, y, solver, start, before, **self._options(weights))
        history = fit.cost_history
        return self._record(
            fit,
            backend_of(history).xp.concat([self.cost_history_, history]) if start else history,
            seen,
        )

    def _options(self, weights: Any) -> dict[str, Any]:
        return {
            "l1": self.l1,
            "l2": self.l2,
            "fit_intercept": self.fit_intercept,
            "sample_weight": weights,
        }

    def _solver(self, epochs_before: int) -> Any:
        descents = [name for name, solver in SOLVERS.items() if isinstance(solver, Descent)]
        kind: Any = type(SOLVERS[check_choice("solver", self.solver, descents)])
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(np.iinfo(np.int32).max + 1)
        settings = self.get_params() | {"seed": int(seed) + epochs_before}
        names = {field.name for field in fields(kind) if field.init}
        return kind(**{name: value for name, value in settings.items() if name in names})

    def _record(self, fit: xpfit.Fit[Any], history: Any, seen: Seen | None) -> Self:
        self.cost_history_: Any = history
        self.n_iter_: int = history.shape[0]
        self._seen: Seen | None = seen
        return self._adopt(fit)
