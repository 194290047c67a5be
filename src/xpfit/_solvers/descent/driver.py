"""What all descents share: their settings, and the loop over epochs."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from xpfit._backend import is_array
from xpfit._errors import DivergenceError, warn_unconverged
from xpfit._inputs.limits import check_size
from xpfit._inputs.options import check_count, check_flag, check_number
from xpfit._linalg.tolerances import Precision
from xpfit._objective.problem import Problem, Solution
from xpfit._progress import track
from xpfit._solvers.base import Solver
from xpfit._solvers.descent import curvature
from xpfit._solvers.descent.objective import Objective
from xpfit._solvers.descent.scaling import Scaling, restored, restored_iterates, scaled
from xpfit._solvers.descent.schedule import Rate, rates
from xpfit._solvers.descent.state import Method, State, begin
from xpfit._solvers.descent.step import Plan, advance
from xpfit._solvers.descent.stopping import Rule, add_unstable, judge
from xpfit._types import Array

#: The documented defaults: epochs at a given rate, and the most for a descent that tunes itself.
_GIVEN_EPOCHS, _MOST_EPOCHS = 500, 2000
#: Stands for a rate of zero, at which no curvature is unstable.
_TINY_RATE = 1e-30


class Descent(Solver):
    """Subclasses are frozen dataclasses with at least these fields."""

    learning_rate: Rate | None
    epochs: int | None
    tol: float | None
    momentum: float | None
    precondition: bool
    keep_iterates: bool

    is_descent = True
    default_tol: ClassVar[float]
    #: Whether an epoch's decrease hints at the gap that is left, as it does for small steps.
    is_gradual: ClassVar[bool] = False

    @abstractmethod
    def plan(self, objective: Objective) -> tuple[Objective, Method]:
        """The method, and the objective with what that needs."""

    @abstractmethod
    def steps_per_epoch(self, objective: Objective) -> int: ...

    @abstractmethod
    def stable_rate(self, objective: Objective) -> Array: ...

    def epochs_at_once(self, objective: Objective) -> int:
        return 1

    def matrix_size(self, problem: Problem) -> int:
        is_plain = self.is_unrolled or not problem.penalty.is_smooth
        own = 0 if is_plain else curvature.preconditioner_size(problem.dims.n_features)
        return max(own, super().matrix_size(problem))

    def prepared(self, problem: Problem) -> Problem:
        return problem

    def __post_init__(self) -> None:
        rate: Any = self.learning_rate
        if is_array(rate) and not isinstance(rate, np.generic):
            if rate.ndim:
                raise ValueError(f"learning_rate must be one number, but has shape {rate.shape}.")
        elif rate is not None and not callable(rate):
            check_number("learning_rate", rate, zero=False)
        if self.epochs is not None:
            check_count("epochs", self.epochs)
        if self.tol is not None:
            check_number("tol", self.tol)
        if self.momentum is not None:
            check_number("momentum", self.momentum, below=1)
        check_flag("keep_iterates", self.keep_iterates)
        if not isinstance(self.precondition, Scaling):  # which a run of partial fits passes
            check_flag("precondition", self.precondition)

    @property
    def is_unrolled(self) -> bool:
        return self.learning_rate is not None

    @property
    def inputs(self) -> tuple[Any, ...]:
        return (self.learning_rate,)

    @property
    def heavy_ball(self) -> float | None:
        """The momentum, unless there is none."""
        return float(self.momentum) if self.momentum else None

    @property
    def stops_itself(self) -> bool:
        return self.learning_rate is None if self.tol is None else self.tol > 0

    @property
    def epoch_limit(self) -> int:
        return int(self.epochs or (_GIVEN_EPOCHS if self.is_unrolled else _MOST_EPOCHS))

    @property
    def traceable_alternative(self) -> str | None:
        return "a learning_rate and epochs, and no tol" if self.stops_itself else None

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        backend, coordinates = problem.backend, problem.coordinates
        if self.keep_iterates and not self.stops_itself:
            count = (
                math.prod(problem.batch) * math.prod(problem.stats.xy.shape[-2:]) * self.epoch_limit
            )
            check_size(backend, count, "The iterates", "Take fewer epochs, or do not keep them")
        objective = scaled(self.prepared(problem), self.precondition, self.is_unrolled)
        objective, method = self.plan(
            objective._replace(problem=objective.problem.for_many_passes())
        )
        tol = float(self.tol or self.default_tol)
        start = begin(objective, method, self.is_unrolled)
        rule = Rule(tol, self.is_gradual, not self.is_unrolled) if self.stops_itself else None
        plan = Plan(method, rule, bool(self.keep_iterates))
        end, history = self._run(objective, plan, start, progress)
        iterates = None
        if self.keep_iterates:
            history, thetas = history[..., :1, :], history[..., 1:, :]
            iterates = restored_iterates(objective, start.point.theta, thetas, coordinates)

        failed, converged = judge(objective, start, end, tol, rule is not None)
        if self.is_unrolled and history.shape[-1] > 1:
            limit = self._steepest_stable(history.shape[-1] * self.steps_per_epoch(objective) - 1)
            failed = add_unstable(objective, end.point, history, (failed, converged), limit)
        if not backend.traced:
            self._report(objective, history, failed, converged)
        params, intercept = restored(objective, end.point.theta, failed, coordinates)
        return Solution(
            params, intercept, None, history, end.n_epochs, converged, method.name, iterates
        )

    def _steepest_stable(self, step: int) -> Any:
        """The curvature beyond which steps at the rate of this one diverge."""
        rate: Any = self.learning_rate
        return (
            2 * (1 + (self.momentum or 0.0)) / (rate(step) + _TINY_RATE if callable(rate) else rate)
        )

    def _run(
        self, objective: Objective, plan: Plan, start: State, progress: bool | None
    ) -> tuple[State, Array]:
        """The last state, and what `advance` has recorded of each epoch."""
        backend = objective.backend
        at_once = 1 if plan.rule else self.epochs_at_once(objective)

        n_steps = self.steps_per_epoch(objective)
        each = rates(backend, self.learning_rate, self.epoch_limit, n_steps, at_once)
        unit = "epoch" if at_once == 1 else f" × {at_once} epochs"
        return backend.flow.scan_while(
            functools.partial(advance, objective, plan),
            start,
            track(each, -(-self.epoch_limit // at_once), unit, backend, progress),
            lambda state: state.going,
        )

    def _report(
        self, objective: Objective, history: Array, failed: Array, converged: Array
    ) -> None:
        backend = objective.backend
        if backend.any(failed):
            stable = float(backend.xp.min(self.stable_rate(backend.detach(objective))))
            digit = 10.0 ** (math.floor(math.log10(stable)) - 1) if 0 < stable < math.inf else 1.0
            raise DivergenceError(
                "The descent diverged: its cost grew instead of falling. "
                f"learning_rate={stable // digit * digit:.2g} would be stable; "
                "or leave learning_rate out, and one is chosen."
                + " With precondition=True, columns in any units take ordinary rates."
                * (not self.precondition),
                _while_finite(objective.problem.precision, history),
            )
        if self.stops_itself and not backend.all(converged):
            warn_unconverged(
                f"{type(self).__name__} ran out of epochs ({self.epoch_limit}) before its cost came "
                f"within tol={self.tol or self.default_tol:g} of the minimum. "
                'Allow more epochs, or use solver="normal".'
            )


def _while_finite(precision: Precision, history: Array) -> Array:
    """As a fit would show it, up to the first epoch at which a cost has overflowed."""
    backend = precision.backend
    costs = backend.cast(backend.detach(history)[..., 0, :], precision.result)
    is_finite = backend.to_host(backend.xp.isfinite(costs)).reshape(-1, costs.shape[-1]).all(axis=0)
    return costs[..., : int(np.cumprod(is_finite).sum())]
