"""What all descents share: coordinates, the loop over epochs, when to stop, and failure."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import numpy as np

from xpfit._backend import HOST, Backend, backend_of, is_array, kernel
from xpfit._errors import DivergenceError, warn_unconverged
from xpfit._inputs.options import check_count, check_flag, check_number
from xpfit._inputs.penalty import Penalty
from xpfit._progress import track
from xpfit._rows.moments import Scaling, deviation, recentre
from xpfit._rows.residuals import Plane, skip_centring
from xpfit._rows.table import Pair
from xpfit._solvers.descent.objective import (
    Objective,
    Point,
    as_plane,
    objective_of,
    with_level,
)
from xpfit._solvers.descent.stopping import Rule, State, add_unstable, check, judge
from xpfit._solvers.problem import Problem, Solution, Solver
from xpfit._types import Array

Rate = float | Callable[[int], float] | Any


class Method(Protocol):
    """One way to get through an epoch. Methods are named tuples, so that kernels can take them."""

    def begin(self, objective: Objective, point: Point, metric: Array) -> Any:
        """What it carries from one epoch to the next."""

    def advance(
        self,
        objective: Objective,
        point: Point,
        memory: Any,
        metric: Array,
        epoch: Array,
        rates: Array,
    ) -> tuple[Point, Any, Array]:
        """The next point and memory. If it took several epochs, also θ after each, stacked."""


class Descent(Solver):
    """Subclasses are frozen dataclasses with at least these fields."""

    learning_rate: Rate | None
    epochs: int | None
    tol: float | None
    precondition: bool

    default_tol: ClassVar[float]
    #: Whether an epoch's gain hints at the gap that is left, as it does for small steps.
    is_gradual: ClassVar[bool] = False

    @abstractmethod
    def method(self, objective: Objective, metric: Array) -> Method: ...

    @abstractmethod
    def steps_per_epoch(self, objective: Objective) -> int: ...

    @abstractmethod
    def stable_rate(self, objective: Objective, metric: Array) -> Array: ...

    def epochs_at_once(self, objective: Objective) -> int:
        return 1

    @property
    def overshoot(self) -> float:
        """Steps diverge once rate times curvature is above this."""
        return 2.0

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
        if not isinstance(self.precondition, Scaling):  # which a run of partial fits passes
            check_flag("precondition", self.precondition)

    @property
    def is_unrolled(self) -> bool:
        return self.learning_rate is not None

    @property
    def inputs(self) -> tuple[Any, ...]:
        return (self.learning_rate,)

    @property
    def stops_itself(self) -> bool:
        return self.learning_rate is None if self.tol is None else self.tol > 0

    @property
    def epoch_limit(self) -> int:
        return int(self.epochs or (500 if self.is_unrolled else 2000))

    def stops_on_values(self, penalty: Penalty) -> str | None:
        return "a learning_rate and epochs, and no tol" if self.stops_itself else None

    def solve(self, problem: Problem, progress: bool | None) -> Solution:
        backend, given = problem.backend, problem.table.centre
        objective, metric = _set_out(self.prepared(problem), self.precondition, self.is_unrolled)
        posed = objective.problem
        objective = objective._replace(
            problem=posed._replace(table=skip_centring(posed.table, posed.moments))
        )
        method = self.method(objective, metric)
        start = _begin(objective, method, metric, self.is_unrolled)
        tol = float(self.tol or self.default_tol)
        rule = Rule(tol, self.is_gradual, not self.is_unrolled) if self.stops_itself else None

        def step(carry: tuple[State, Array], rates: Array) -> tuple[tuple[State, Array], Array]:
            state, epoch, costs = _advance(objective, method, metric, *carry, rates)
            return (
                state if rule is None else check(objective, carry[0], state, rule),
                epoch,
            ), costs

        at_once = 1 if rule else self.epochs_at_once(objective)
        legs = track(
            self._rates(objective, at_once),
            -(-self.epoch_limit // at_once),
            "epoch" if at_once == 1 else f" × {at_once} epochs",
            backend,
            progress,
        )
        (state, _), history = backend.iterate(
            step, (start, backend.place([0], backend.integer)), legs, lambda carry: carry[0].going
        )

        failed, converged = judge(objective, start, state, tol, rule is not None)
        if self.is_unrolled and history.shape[-1] > 1:
            rate: Any = self.learning_rate
            if callable(rate):
                rate = rate(history.shape[-1] * self.steps_per_epoch(objective) - 1) + 1e-30
            failed = add_unstable(
                objective, metric, state.point, history, (failed, converged), self.overshoot / rate
            )
        if not backend.traced:
            self._report(objective, metric, failed, converged)
        plane = _finish(objective, state.point.theta, failed, given)
        return Solution(plane, history=history, steps=state.steps, converged=converged)

    def _rates(self, objective: Objective, at_once: int) -> Iterator[Array]:
        """The rate of every step of `at_once` epochs at a time. A constant one may come once."""
        backend, rate, steps = (
            objective.backend,
            self.learning_rate,
            self.steps_per_epoch(objective),
        )
        constant: dict[int, Array] = {}
        for epoch in range(0, self.epoch_limit, at_once):
            count = min(at_once, self.epoch_limit - epoch)
            if rate is None:
                yield None
            elif callable(rate):
                yield _schedule(backend, rate, range(epoch * steps, (epoch + count) * steps))
            else:
                if count not in constant:
                    factor = (
                        float(rate)
                        if backend_of(rate) is HOST
                        else backend.cast(rate, backend.wide)
                    )
                    constant[count] = _repeated(backend, factor, count)
                yield constant[count]

    def _report(self, objective: Objective, metric: Array, failed: Array, converged: Array) -> None:
        backend = objective.backend
        if backend.any(failed):
            stable = float(backend.xp.min(self.stable_rate(*backend.detach((objective, metric)))))
            digit = 10.0 ** (math.floor(math.log10(stable)) - 1) if 0 < stable < math.inf else 1.0
            raise DivergenceError(
                "The descent diverged: its cost grew instead of falling. "
                f"learning_rate={stable // digit * digit:.2g} would be stable; "
                "or leave learning_rate out, and one is chosen."
            )
        if self.stops_itself and not backend.all(converged):
            warn_unconverged(
                f"{type(self).__name__} ran out of epochs ({self.epoch_limit}) before its cost came "
                f"within tol={self.tol or self.default_tol:g} of the minimum. "
                'Allow more epochs, or use solver="normal".'
            )


@kernel
def _repeated(backend: Backend, rate: Any, count: int) -> Array:
    return backend.full((count,), 1, backend.wide) * rate


def _schedule(backend: Backend, function: Callable[[int], Any], steps: range) -> Array:
    first = function(steps[0])
    if backend.traced and backend_of(first) is not HOST:
        return backend.cast(backend.xp.stack([function(step) for step in steps]), backend.wide)
    rates = np.array([float(function(step)) for step in steps])
    if not backend.traced and not (rates.min() >= 0 and rates.max() < math.inf):
        at = int(np.argmin((rates >= 0) & (rates < math.inf)))
        raise ValueError(
            f"learning_rate({steps[at]}) is {rates[at]}. It must be finite and not negative."
        )
    return backend.place(rates, backend.wide)


@kernel
def _set_out(
    problem: Problem, precondition: bool | Scaling, textbook: bool
) -> tuple[Objective, Array]:
    """The objective about the origin of the descent's coordinates, and their metric.

    A step of `-rate * metric * gradient` is a plain gradient step in those coordinates.
    """
    backend, xp = problem.backend, problem.backend.xp
    table, moments, start = problem.table, problem.moments, problem.start
    unit = 1.0 if table.unit is None else backend.cast(table.unit.x, backend.wide)
    if table.centre is not None:
        old = table.origin
        origin = old + moments.mean_x if precondition else 0 * old
        origin = backend.cast(
            precondition.mean / unit if isinstance(precondition, Scaling) else origin, table.dtype
        )
        table, moments = recentre(table, moments, Pair(origin, table.centre.y))
        if start is not None:
            start = Plane(start.coef, start.level + (table.origin - old) @ start.coef)
    problem = problem._replace(table=table, moments=moments, start=start)

    if isinstance(precondition, Scaling):
        metric = (unit / precondition.deviation).mT ** 2
    elif not precondition:
        metric = (unit * xp.ones_like(moments.var_x.mT)).mT ** 2
    elif textbook:
        metric = deviation(table, moments) ** -2
    else:  # left to itself, a descent scales by the penalty's curvature too
        moves = problem.determined
        metric = backend.divide(
            1.0, problem.curvature if moves is None else xp.where(moves, problem.curvature, 0.0)
        )
    return objective_of(problem), with_level(backend, metric, float(table.intercept))


@kernel
def _begin(objective: Objective, method: Method, metric: Array, from_zero: bool) -> State:
    backend, xp, problem = objective.backend, objective.backend.xp, objective.problem
    point, centre = objective.anchor, problem.table.centre
    if problem.start is not None:
        coef = problem.start.coef
        if problem.penalty.positive:
            coef = backend.at_least(coef, 0.0)
        theta = xp.broadcast_to(backend.join([coef, problem.start.level], -2), point.theta.shape)
        objective, point = objective.anchored(objective.at(theta))
    elif from_zero and centre is not None:
        # Only the level differs from the anchor, so the moments tell the rest.
        drop = -point.theta[..., -1:, :] - backend.cast(centre.y, backend.wide)
        point = Point(
            point.theta + with_level(backend, 0 * problem.moments.mean_x.mT, 1.0) * drop,
            point.cost + drop * drop / 2,
            point.gradient + with_level(backend, problem.moments.mean_x.mT, 1.0) * drop,
        )
    flags = (*problem.batch, 1, 1)
    steps = backend.full(flags, 0, backend.integer)
    memory = method.begin(objective, point, metric)
    return State(point, memory, objective.anchor, steps, objective.full_cost(point), steps == 0)


@kernel
def _advance(
    objective: Objective, method: Method, metric: Array, state: State, epoch: Array, rates: Array
) -> tuple[State, Array, Array]:
    """The next state, the next epoch's number, and the costs to record."""
    backend, xp = objective.backend, objective.backend.xp
    objective = objective._replace(anchor=state.anchor)
    point, memory, trail = method.advance(
        objective, state.point, state.memory, metric, epoch, rates
    )
    objective, point = objective.anchored(point)
    count = 1 if trail is None else trail.shape[0]
    going = backend.every(xp.isfinite(point.cost))
    new = State(point, memory, objective.anchor, state.steps + count, state.lowest, going)
    if backend.traced or math.prod(going.shape) > 1:  # members that have stopped stay put
        new = backend.choose(state.going, new, state)
    if trail is None:
        costs = objective.full_cost(new.point)
    else:
        costs = backend.moveaxis(objective.full_cost(objective.at(trail))[..., 0, :], 0, -2)
    unit = objective.problem.table.unit
    if unit is not None:
        costs = costs * backend.cast(unit.y, backend.wide) * backend.cast(unit.y, backend.wide)
    return new, epoch + count, backend.total(costs, -1).mT


@kernel
def _finish(objective: Objective, theta: Array, failed: Array, centre: Pair | None) -> Plane:
    """θ as a plane about `centre`."""
    backend, own = objective.backend, objective.problem.table.centre
    plane = as_plane(backend.xp.where(failed, math.nan, theta))
    if centre is None or own is None:
        return plane
    shift = backend.cast(centre.x, backend.wide) - backend.cast(own.x, backend.wide)
    return Plane(plane.coef, plane.level + shift @ plane.coef)
