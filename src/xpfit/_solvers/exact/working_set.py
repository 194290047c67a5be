"""One exact lasso step on the few coefficients that are not zero, or are nearest to moving.

Its Hessian is damped a little, which makes it safe to factor. The next step starts from the true
gradient, and that undoes the damping and the Hessian's rounding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import map_arrays
from xpfit._rows.moments import measure
from xpfit._rows.triangle import balanced_rows
from xpfit._solvers.exact import active_set
from xpfit._solvers.exact.active_set import Hessian
from xpfit._solvers.exact.factor import slack_of_rotations
from xpfit._solvers.problem import Problem
from xpfit._types import Array

#: Where each round costs a pass, so many columns are worth a look, and so many at most.
_LEAST_ROOM, _MOST_ROOM = 48, 256
#: Above this share of the columns, picking them costs more than it saves.
_NEARLY_ALL = 0.8


class Point(NamedTuple):
    coef: Array
    #: Of the smooth part of the cost, and the size up to which it is rounding.
    gradient: Array
    noise: Array


class Step(NamedTuple):
    coef: Array
    #: How much its face magnifies rounding, and the share of the step that is left as error.
    gain: Array
    slack: Array
    #: False if a factorisation failed. Then coef has not moved.
    sound: Array


def matrix_size(problem: Problem) -> int:
    """About how many numbers the Hessian of a working set has."""
    width = problem.table.width
    return (min(width, _MOST_ROOM) if problem.moments.xx is None else width) ** 2


def gradient_noise(problem: Problem, coef: Array, eps: Array) -> Array:
    """What a relative rounding of `eps` can put into each coefficient's gradient."""
    backend, xp, curvature = problem.backend, problem.backend.xp, problem.curvature
    square = problem.moments.var_y + backend.sum(curvature * coef * coef)
    noise = (32 * eps) * xp.sqrt(xp.abs(curvature * square))
    return noise if problem.determined is None else xp.where(problem.determined, noise, math.inf)


def excess(problem: Problem, point: Point) -> Array:
    """By how much the pull on each coefficient, were it zero, would exceed its l1."""
    penalty = problem.penalty
    pull = -point.gradient if penalty.positive else problem.backend.xp.abs(point.gradient)
    return pull if penalty.l1 is None else pull - penalty.l1


def violations(problem: Problem, point: Point) -> Array:
    """How many coefficients break the optimality conditions."""
    backend = problem.backend
    subgradient = problem.penalty.subgradient(backend, point.coef, point.gradient)
    return backend.sum(backend.upcast(~(backend.xp.abs(subgradient) <= point.noise)))


def wanted(problem: Problem, coef: Array, violations: Array) -> Array:
    """How many features the next step should work on."""
    backend = problem.backend
    active = backend.sum(backend.upcast(coef != 0))
    if problem.moments.xx is None:  # a round then costs a pass, so there should be few
        room = max(_LEAST_ROOM, min(problem.table.rows // 2, _MOST_ROOM))
        most = active + backend.at_least(active / 2, room)
        return backend.xp.minimum(most, active * 1.5 + violations + _LEAST_ROOM / 3)
    return backend.xp.maximum(active, violations) + backend.xp.minimum(active, violations / 4) + 16


def size_for(problem: Problem, wanted: Array) -> int:
    """One size for all members."""
    backend, table = problem.backend, problem.table
    if not backend.traced:
        size = backend.sizes.padded(int(backend.to_host(wanted).max()))
    else:  # a lasso has fewer non-zero coefficients than rows
        size = table.width if problem.moments.xx is not None else max(4 * table.rows, 1024)
    return table.width if size > _NEARLY_ALL * table.width else size


def step(problem: Problem, point: Point, size: int, caution: Array, rotate: bool = False) -> Step:
    """To the minimum over the `size` most promising coefficients.

    `caution` scales the damping. `rotate` asks for QR in place of Cholesky.
    """
    backend, xp = problem.backend, problem.backend.xp
    table, penalty = problem.table, problem.penalty
    columns, index = (*point, problem.curvature, penalty.l1, penalty.l2), None
    if size < table.width:
        order = xp.argsort(-_promise(problem, point), axis=-2, stable=False)
        index = order[..., :size, :]
        columns = map_arrays(lambda column: backend.gather(column, index, -2), columns)
    start, gradient, noise, curvature, l1, l2 = columns

    # Just above the rounding of the Hessian. QR rounds its root, so there it is nearly the square.
    damping = (
        2 * backend.eps(backend.accum_dtype if rotate else table.dtype) * (math.sqrt(size) + 2)
    )
    damping = caution * (damping**1.75 if rotate else damping)
    extra = xp.where(curvature > 0, damping * curvature, 1.0)
    extra = extra if l2 is None else extra + l2
    if rotate:
        ridge = backend.eye(size, extra.dtype) * xp.sqrt(extra)
        hessian = Hessian(
            None, backend.linalg.qr_r(backend.concat([_rows(problem, index), ridge], -2))
        )
    else:
        hessian = Hessian(backend.add_diagonal(_covariances(problem, index), extra))
    rank = None
    if table.rows <= size and l2 is None:
        rank = table.present - float(table.intercept) + 0 * damping
    quadratic = active_set.Quadratic(hessian, gradient, start, noise / 2)
    coef, gain = active_set.minimise(backend, quadratic, penalty._replace(l1=l1, l2=None), rank)

    sound = backend.all_per_problem(xp.isfinite(coef))
    coef, gain = xp.where(sound, coef, start), xp.where(sound, gain, 2.0)
    if index is not None:
        rest = backend.full((*coef.shape[:-2], table.width - size, 1), 0, coef.dtype)
        places = xp.argsort(order, axis=-2, stable=False)
        coef = backend.gather(xp.concat([coef, rest], axis=-2), places, -2)
    rounding = slack_of_rotations(problem, gain) if rotate else 2 * problem.eps * gain
    return Step(coef, gain, damping * gain + rounding, sound)


def _rows(problem: Problem, index: Array) -> Array:
    """Rows whose products are the covariances of the features at `index`, or of all."""
    table = problem.table
    if problem.moments.xx is None:
        return balanced_rows(table if index is None else table.with_columns(index.mT))[0]
    r = problem.triangle()[0].r
    return r if index is None else problem.backend.gather(r, index.mT, -1)


def _covariances(problem: Problem, index: Array) -> Array:
    backend, table, xx = problem.backend, problem.table, problem.moments.xx
    if xx is None:
        return measure(table if index is None else table.with_columns(index.mT), True).xx
    return xx if index is None else backend.gather(backend.gather(xx, index, -2), index.mT, -1)


def _promise(problem: Problem, point: Point) -> Array:
    """The non-zero coefficients first, and then those nearest to becoming so."""
    xp, curvature = problem.backend.xp, problem.curvature
    lengths = xp.sqrt(xp.where(curvature > 0, curvature, 1.0))
    return xp.where(point.coef != 0, math.inf, (excess(problem, point) - point.noise) / lengths)
