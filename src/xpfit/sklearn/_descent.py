"""GDRegressor."""

from __future__ import annotations

import numbers
from dataclasses import fields, replace
from typing import Any, Self

from sklearn.utils import check_random_state

import xpfit
from xpfit._backend import backend_of
from xpfit._inputs.options import check_choice
from xpfit._solvers import SOLVERS
from xpfit.sklearn._base import Estimator


class GDRegressor(Estimator):
    """Linear regression by "batch", "sgd" or "minibatch" gradient descent.

    `l1` and `l2` are those of `xpfit.fit`. The other parameters are those of `xpfit.BatchGD` and
    `xpfit.MiniBatchGD`, and a solver ignores the ones that it does not have.

    Attributes
    ----------
    cost_history_
        The cost after each epoch. For an epoch of `partial_fit`, on the rows of that call.
    n_iter_, t_
        Epochs and steps so far.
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
        return self._descend(self._data(X, y, sample_weight), self._solver(0), None)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. A schedule carries on from the steps so far."""
        start = self._current() if hasattr(self, "fit_") else None
        solver, rate = (
            replace(self._solver(self.n_iter_ if start else 0), epochs=1, tol=0),
            self.learning_rate,
        )
        if start and callable(rate):
            taken = self.t_
            solver = replace(solver, learning_rate=lambda step: rate(taken + step))
        return self._descend(self._data(X, y, sample_weight, reset=start is None), solver, start)

    def _solver(self, epochs_before: int) -> Any:
        kind: Any = type(
            SOLVERS[check_choice("solver", self.solver, ("batch", "sgd", "minibatch"))]
        )
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        settings = self.get_params() | {"seed": int(seed) + epochs_before}
        return kind(**{field.name: settings[field.name] for field in fields(kind) if field.init})

    def _descend(
        self, data: tuple[Any, Any, Any], solver: Any, start: xpfit.Fit[Any] | None
    ) -> Self:
        X, y, weights = data
        options: dict[str, Any] = {
            "l1": self.l1,
            "l2": self.l2,
            "fit_intercept": self.fit_intercept,
        }
        if start is not None:
            options |= {"init": start, "features": start._design}
        fit = xpfit.fit(X, y, sample_weight=weights, solver=solver, **options)
        history, steps = (
            fit.cost_history,
            int(fit.n_iter) * -(-X.shape[0] // getattr(solver, "batch_size", X.shape[0])),
        )
        if start is not None:
            history, steps = (
                backend_of(history).xp.concat([self.cost_history_, history]),
                self.t_ + steps,
            )
        self.cost_history_: Any = history
        self.n_iter_: int = history.shape[0]
        self.t_: int = steps
        return self._adopt(fit)
