"""One exact lasso step on a working set: the coefficients that are not zero, or are nearest to moving.

Its Hessian is damped a little, which makes it safe to factor. The next step starts from the true
gradient, and that undoes the damping and the Hessian's rounding. Vectors are (..., d, 1).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import map_arrays
from xpfit._linalg.factorization import ORTHOGONAL
from xpfit._linalg.tolerances import cholesky_error, qr_error
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import active_set
from xpfit._solvers.exact.active_set import Hessian
from xpfit._solvers.exact.dual_system import most_rank
from xpfit._types import Array, Operand

#: Candidates that a set always has room for, beside those that violate the conditions now.
_SPARE = 16
#: Where each round costs a pass, so many new columns are worth a look, and so many at most.
_LEAST_ROOM, _MOST_ROOM = 48, 256
#: Above this share of the columns, picking them costs more than it saves.
_NEARLY_ALL = 0.8
#: Under a trace the size is fixed. A lasso has fewer non-zeros than rows, so this leaves much room.
_TRACED_SIZE_PER_ROW, _LEAST_TRACED_SIZE = 4, 1024
#: A generous bound on the roundings in a gradient: a violation within it would never go away.
_GRADIENT_ROUNDINGS = 32
#: QR rounds the root of the Hessian, so its damping is nearly the square of Cholesky's.
_QR_DAMPING_POWER = 1.75


class Point(NamedTuple):
    coef: Array
    #: Of the smooth part of the cost, and the size up to which it is rounding.
    gradient: Array
    noise: Array


class Step(NamedTuple):
    coef: Array
    #: That of its face, and the share of the step that is left as error.
    condition: Array
    error: Array
    #: False if a factorisation failed. Then coef has not moved.
    sound: Array


def matrix_size(problem: Problem) -> int:
    """About how many numbers the Hessian of a working set has."""
    n_features = problem.dims.n_features
    return (n_features if problem.has_gram else min(n_features, _MOST_ROOM)) ** 2


def gradient_noise(problem: Problem, coef: Array, eps: Operand) -> Array:
    """What a relative rounding of `eps` can put into each coefficient's gradient."""
    xp, determined = problem.backend.xp, problem.determined
    terms = problem.stats.var_y + problem.size(coef)
    noise = (_GRADIENT_ROUNDINGS * eps) * xp.sqrt(xp.abs(problem.diagonal * terms))
    return noise if determined is None else xp.where(determined, noise, math.inf)


def kkt_margin(problem: Problem, point: Point) -> Array:
    return problem.penalty.kkt_margin(problem.backend, point.gradient)


def count_violations(problem: Problem, point: Point) -> Array:
    backend = problem.backend
    violation = problem.penalty.kkt_violation(backend, point.coef, point.gradient)
    return backend.count(~(backend.xp.abs(violation) <= point.noise))


def wanted_size(problem: Problem, coef: Array, n_violations: Array) -> Array:
    """How many features the next step should work on."""
    backend, xp, n_active = problem.backend, problem.backend.xp, problem.backend.count(coef != 0)
    if problem.has_gram:  # a round is cheap, so the set stays small: the larger group and a little
        return xp.maximum(n_active, n_violations) + xp.minimum(n_active, n_violations / 4) + _SPARE
    # A round costs a pass, so the set may grow by half.
    room = max(_LEAST_ROOM, min(problem.dims.n_rows // 2, _MOST_ROOM))
    most = n_active + backend.at_least(n_active / 2, room)
    return xp.minimum(most, n_active + n_active / 2 + n_violations + _SPARE)


def common_size(problem: Problem, wanted: Array) -> int:
    """One size for all problems of a batch."""
    backend, (n_rows, n_features, *_) = problem.backend, problem.dims
    if not backend.traced:
        size = backend.sizes.padded(int(backend.to_host(wanted).max()))
    elif problem.has_gram:
        size = n_features
    else:
        size = max(_TRACED_SIZE_PER_ROW * n_rows, _LEAST_TRACED_SIZE)
    return n_features if size > _NEARLY_ALL * n_features else size


def step(problem: Problem, point: Point, size: int, caution: Operand, by_qr: bool = False) -> Step:
    """To the minimum over the `size` coefficients with the best scores. `caution` scales the damping."""
    backend, xp, penalty = problem.backend, problem.backend.xp, problem.penalty
    n_rows, n_features, *_ = problem.dims
    columns, index = (*point, problem.diagonal, penalty.l1, penalty.l2), None
    if size < n_features:
        order = xp.argsort(-_scores(problem, point), axis=-2, stable=False)
        index = order[..., :size, :]
        columns = map_arrays(lambda column: backend.gather(column, index, -2), columns)
    start, gradient, noise, diagonal, l1, l2 = columns

    # Just above the rounding of the Hessian.
    eps = backend.accum_eps if by_qr else problem.precision.working_eps
    damping = 2 * eps * (math.sqrt(size) + 2)
    share = caution * (damping**_QR_DAMPING_POWER if by_qr else damping)
    extra = xp.where(diagonal > 0, share * diagonal, 1.0)
    hessian = _hessian(problem, index, extra if l2 is None else extra + l2, by_qr)
    rank = most_rank(problem) if n_rows <= size and l2 is None and not problem.has_gram else None
    quadratic = active_set.Quadratic(hessian, gradient, start, noise / 2)
    coef, condition = active_set.minimise(
        backend, quadratic, penalty._replace(l1=l1, l2=None), rank
    )

    sound = backend.all_per_problem(xp.isfinite(coef))
    coef, condition = xp.where(sound, coef, start), xp.where(sound, condition, float(ORTHOGONAL))
    if index is not None:
        rest = backend.full((*coef.shape[:-2], n_features - size, 1), 0)
        places = xp.argsort(order, axis=-2, stable=False)
        coef = backend.gather(xp.concat([coef, rest], axis=-2), places, -2)
    error = cholesky_error(condition, problem.eps)
    error = qr_error(backend, condition, n_features) if by_qr else error
    return Step(coef, condition, share * condition + error, sound)


def _hessian(problem: Problem, index: Array | None, extra: Array, by_qr: bool) -> Hessian:
    """Of the features at `index`, or of all, with `extra` on its diagonal."""
    backend, gram = problem.backend, problem.stats.gram
    columns = None if index is None else index.mT
    if by_qr:
        ridge = backend.eye(extra.shape[-2]) * backend.xp.sqrt(extra)
        root = backend.concat([problem.upcast().operator.root(columns), ridge], -2)
        return Hessian(backend.linalg.qr_r(root), is_root=True)
    if gram is None:
        gram = problem.operator.gram(columns)
    elif index is not None:
        gram = backend.gather(backend.gather(gram, index, -2), index.mT, -1)
    return Hessian(backend.add_diagonal(gram, extra))


def _scores(problem: Problem, point: Point) -> Array:
    """The non-zero coefficients first, and then those nearest to becoming so."""
    xp, diagonal = problem.backend.xp, problem.diagonal
    lengths = xp.sqrt(xp.where(diagonal > 0, diagonal, 1.0))
    return xp.where(point.coef != 0, math.inf, (kkt_margin(problem, point) - point.noise) / lengths)
