"""l1 and `positive`, for one target: exact solves on a working set, until the whole is optimal.

Each round damps its Hessian a little, which makes it safe to factor, and starts from the true
gradient, which undoes the damping and the Hessian's rounding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import NARROW, Backend, kernel, map_arrays
from xpfit._errors import warn_unconverged
from xpfit._inputs.penalty import Penalty
from xpfit._rows.moments import measure
from xpfit._rows.residuals import misfit, skip_centring
from xpfit._rows.table import Table
from xpfit._solvers.exact import active_set
from xpfit._solvers.exact.factor import TRUSTED
from xpfit._solvers.problem import Problem, Solution
from xpfit._types import Array

_LEAST_WORKING_SET = 48
_MOST_ROUNDS = 200


class _Round(NamedTuple):
    coef: Array
    gradient: Array
    #: Multiplies the damping, and grows if a factorisation fails.
    caution: Array
    #: How much the last face magnified rounding.
    gain: Array
    count: Array
    #: How many rounds in a row have met the optimality conditions.
    streak: Array
    going: Array
    #: How many features the next round should work on.
    wanted: Array


def needs_square(table: Table, penalty: Penalty) -> bool:
    """A sparse solution needs few of the covariances of many features."""
    return table.width <= table.rows and (
        table.width <= NARROW or table.is_small or penalty.l1 is None or bool(table.terms)
    )


def solve(problem: Problem) -> Solution:
    backend, table = problem.backend, problem.table
    if problem.moments.xx is None:
        table = table.materialised()
        problem = problem._replace(table=skip_centring(table, problem.moments, digits=1))
    state = _begin(problem)
    tall = problem.moments.xx is None and table.width <= table.rows
    if tall and (backend.traced or _most_wanted(problem, state) > table.width / 2):
        problem = problem._replace(moments=problem.moments._replace(xx=measure(table, True).xx))
    state = _descend(problem, state)
    solution = _conclude(problem, state, backend.traced)
    if backend.traced or backend.all(solution.converged):
        return solution
    with backend.widest() as wider:
        if wider.wide != table.dtype:
            solution = map_arrays(
                lambda array: array if array.dtype == backend.xp.bool else backend.widen(array),
                _solve_wider(problem, state.coef, wider),
            )
    if not backend.all(solution.converged):
        warn_unconverged(
            "The lasso solver could not confirm the minimum: the columns are too alike, or l1 too "
            f"small, for {table.precision_name} on this device. Add some l2, or use float64."
        )
    return solution


def _solve_wider(problem: Problem, coef: Array, backend: Backend) -> Solution:
    table = problem.table._replace(backend=backend).widened()
    moments = measure(table, problem.moments.xx is not None)._replace(varies=problem.moments.varies)
    penalty, coef = map_arrays(lambda array: backend.widen(array), (problem.penalty, coef))
    problem = Problem(table, moments, penalty)
    problem = problem._replace(start=problem.through_means(coef))
    return _conclude(problem, _descend(problem, _begin(problem)), False)


def _descend(problem: Problem, state: _Round) -> _Round:
    backend, table = problem.backend, problem.table

    def advance(state: _Round) -> _Round:
        if not backend.traced:
            size = backend.bucket(_most_wanted(problem, state))
        else:  # a lasso has fewer non-zero coefficients than rows
            size = table.width if problem.moments.xx is not None else max(4 * table.rows, 1024)
        return _round(problem, state, table.width if size > 0.8 * table.width else size)

    return backend.repeat(advance, state, lambda state: state.going, _MOST_ROUNDS)


def _most_wanted(problem: Problem, state: _Round) -> int:
    return int(problem.backend.to_host(state.wanted).max())


def _goal(table: Table) -> float:
    """The relative error to stay under: 9e-12 in float64 and 6e-6 in float32."""
    return float(table.backend.eps(table.precision) ** (2 / 3) / 4)


@kernel
def _begin(problem: Problem) -> _Round:
    backend, xp, moments = problem.backend, problem.backend.xp, problem.moments
    shape = (*problem.batch, problem.table.width, 1)
    coef, gradient = backend.full(shape, 0, backend.wide), xp.broadcast_to(-moments.xy, shape)
    zero = coef[..., :1, :]
    if problem.start is not None:
        coef = coef + problem.start.coef
        if problem.determined is not None:
            coef = xp.where(problem.determined, coef, 0.0)
        coef = backend.at_least(coef, 0.0) if problem.penalty.positive else coef
        gradient = _gradient(problem, coef, zero > 0)
    wanted = _wanted(problem, coef, _violations(problem, coef, gradient))
    return _Round(coef, gradient, zero + 1, zero, zero, zero, zero == 0, wanted)


@kernel
def _round(problem: Problem, state: _Round, size: int) -> _Round:
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    eps, curvature = backend.eps(table.dtype), problem.curvature
    noise = gradient_noise(problem, state.coef)
    columns = (
        state.gradient,
        state.coef,
        noise / 2,
        curvature,
        problem.penalty.l1,
        problem.penalty.l2,
    )
    order = None
    if size < table.width:
        order = xp.argsort(-_promise(problem, state, noise), axis=-2, stable=False)
        columns = map_arrays(
            lambda column: backend.gather(column, order[..., :size, :], -2), columns
        )
    gradient, start, noise, curvature, l1, l2 = columns

    damping = state.caution * (2 * eps * (math.sqrt(size) + 2))
    extra = xp.where(curvature > 0, damping * curvature, 1.0)
    hessian = _covariances(problem, None if order is None else order[..., :size, :])
    hessian = backend.add_diagonal(hessian, extra if l2 is None else extra + l2)
    rank = (
        None
        if table.rows > size or l2 is not None
        else table.present - float(table.intercept) + 0 * damping
    )
    quadratic = active_set.Quadratic(hessian, gradient, start, noise)
    coef, gain = active_set.minimise(
        backend, quadratic, problem.penalty._replace(l1=l1, l2=None), rank
    )

    sound = backend.every(xp.isfinite(coef))
    coef, gain = xp.where(sound, coef, start), xp.where(sound, gain, 2.0)
    squares = [backend.total(curvature * vector * vector) for vector in (coef - start, coef)]
    accurate = ((damping + 2 * eps) * gain) ** 2 * squares[0] <= _goal(table) ** 2 * squares[1]
    if order is not None:
        rest = backend.full((*coef.shape[:-2], table.width - size, 1), 0, coef.dtype)
        coef = backend.gather(
            xp.concat([coef, rest], axis=-2), xp.argsort(order, axis=-2, stable=False), -2
        )

    gradient = _gradient(problem, coef, 2 * eps * gain > _goal(table))
    violations = _violations(problem, coef, gradient)
    streak = xp.where(violations == 0, state.streak + 1, 0.0)
    # A singular face never looks accurate, and bad values never look optimal.
    going = ((streak == 0) | (~accurate & (streak < 4))) & backend.every(xp.isfinite(gradient))
    caution = xp.where(sound, state.caution, 30 * state.caution)
    return _Round(
        coef,
        gradient,
        caution,
        gain,
        state.count + 1,
        streak,
        going,
        _wanted(problem, coef, violations),
    )


def _covariances(problem: Problem, index: Array) -> Array:
    backend, table, moments = problem.backend, problem.table, problem.moments
    if moments.xx is not None:
        return (
            moments.xx
            if index is None
            else backend.gather(backend.gather(moments.xx, index, -2), index.mT, -1)
        )

    return measure(table if index is None else table.with_columns(index.mT), True).xx


def _gradient(problem: Problem, coef: Array, on_rows: Array) -> Array:
    backend, moments, l2 = problem.backend, problem.moments, problem.penalty.l2

    def from_rows() -> Array:
        return problem.gradient(coef, misfit(problem.table, problem.through_means(coef)))

    if moments.xx is None:
        return from_rows()
    gradient = backend.matmul(moments.xx, coef) - moments.xy
    return backend.branch(on_rows, from_rows, gradient if l2 is None else gradient + l2 * coef)


def gradient_noise(problem: Problem, coef: Array) -> Array:
    """What rounding can put into each coefficient's gradient."""
    backend, xp, curvature = problem.backend, problem.backend.xp, problem.curvature
    square = problem.moments.var_y + backend.total(curvature * coef * coef)
    noise = 32 * backend.eps(problem.table.dtype) * xp.sqrt(xp.abs(curvature * square))
    return noise if problem.determined is None else xp.where(problem.determined, noise, math.inf)


def _violations(problem: Problem, coef: Array, gradient: Array) -> Array:
    """How many coefficients break the optimality conditions."""
    backend = problem.backend
    met = backend.xp.abs(problem.penalty.subgradient(backend, coef, gradient)) <= gradient_noise(
        problem, coef
    )
    return backend.total(backend.widen(~met))


def _wanted(problem: Problem, coef: Array, violations: Array) -> Array:
    backend = problem.backend
    active = backend.total(backend.widen(coef != 0))
    if problem.moments.xx is None:  # a round then costs a pass, so there should be few
        room = max(_LEAST_WORKING_SET, min(problem.table.rows // 2, 256))
        wanted = active + backend.at_least(active / 2, room)
        return backend.xp.minimum(wanted, active * 1.5 + violations + _LEAST_WORKING_SET / 3)
    return backend.xp.maximum(active, violations) + backend.xp.minimum(active, violations / 4) + 16


def _promise(problem: Problem, state: _Round, noise: Array) -> Array:
    """The non-zero coefficients first, and then those nearest to becoming so."""
    xp, penalty = problem.backend.xp, problem.penalty
    pressure = -state.gradient if penalty.positive else xp.abs(state.gradient)
    excess = pressure - noise - (0.0 if penalty.l1 is None else penalty.l1)
    return xp.where(
        state.coef != 0,
        math.inf,
        excess / xp.sqrt(xp.where(problem.curvature > 0, problem.curvature, 1.0)),
    )


def _is_blurred(problem: Problem, state: _Round) -> Array:
    """Whether float32 meets the optimality conditions only because rounding hides them."""
    backend, table, l1 = problem.backend, problem.table, problem.penalty.l1
    flat = state.gain * backend.eps(table.dtype) > TRUSTED
    if l1 is None:
        return flat
    noise = gradient_noise(problem, state.coef)
    hidden = ~backend.every(~((noise > l1 / 100) & (l1 > 0) & backend.xp.isfinite(noise)))
    return hidden if table.width > table.rows else hidden & flat


@kernel
def _conclude(problem: Problem, state: _Round, traced: bool) -> Solution:
    backend, converged = problem.backend, state.streak > 0
    if backend.eps(problem.table.dtype) > 1e-10:
        converged = converged & ~_is_blurred(problem, state)
    coef = backend.xp.where(converged, state.coef, math.nan) if traced else state.coef
    rank = backend.total(backend.widen(coef != 0))
    return Solution(problem.through_means(coef), rank=rank, steps=state.count, converged=converged)
