"""One exact lasso step on a working set: the coefficients that are free, or nearest to moving.

Its Hessian is damped a little, which makes it safe to factor. The next step starts from the true
gradient, and that undoes the damping and the Hessian's rounding. Vectors are (..., d, 1).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._linalg.factorization import ORTHOGONAL, probe_vectors, probed_condition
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
NEARLY_ALL = 0.8
#: Under a trace the size is fixed. A lasso has fewer non-zeros than rows, so this leaves much room.
_TRACED_SIZE_PER_ROW, _LEAST_TRACED_SIZE = 4, 1024
#: A generous bound on the roundings in a gradient: a violation within it would never go away.
GRADIENT_ROUNDINGS = 32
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
    noise = (GRADIENT_ROUNDINGS * eps) * xp.sqrt(xp.abs(problem.diagonal * terms))
    return noise if determined is None else xp.where(determined, noise, math.inf)


def point_at(problem: Problem, coef: Array) -> Point:
    noise = gradient_noise(problem, coef, problem.precision.working_eps)
    return Point(coef, problem.gradient_at(coef), noise)


def kkt_margin(problem: Problem, point: Point) -> Array:
    return problem.penalty.kkt_margin(problem.backend, point.coef, point.gradient)


def count_violations(problem: Problem, point: Point) -> Array:
    backend = problem.backend
    violation = problem.penalty.kkt_violation(backend, point.coef, point.gradient)
    return backend.count(~(backend.xp.abs(violation) <= point.noise))


def wanted_size(problem: Problem, coef: Array, n_violations: Array) -> Array:
    """How many features the next step should work on."""
    backend, xp = problem.backend, problem.backend.xp
    n_active = backend.count(problem.penalty.is_free(coef))
    if problem.has_gram:
        return n_active + n_violations + _SPARE
    # A round costs a pass, so the set may grow by half.
    room = max(_LEAST_ROOM, min(problem.dims.n_rows // 2, _MOST_ROOM))
    most = n_active + backend.at_least(n_active / 2, room)
    return xp.minimum(most, n_active + n_active / 2 + n_violations + _SPARE)


def common_size(problem: Problem, wanted: Array) -> int:
    """One size for all problems of a batch."""
    backend, (n_rows, n_features, *_) = problem.backend, problem.dims
    if not backend.traced:
        size = backend.sizes.padded(backend.largest(wanted))
    elif problem.has_gram:
        size = n_features
    else:
        size = max(_TRACED_SIZE_PER_ROW * n_rows, _LEAST_TRACED_SIZE)
    return n_features if size > NEARLY_ALL * n_features else size


class WorkingSet(NamedTuple):
    #: Of its features, (..., m, 1), or None for all in their order.
    positions: Array | None

    def take[T](self, backend: Backend, columns: T) -> T:
        index = self.positions
        if index is None:
            return columns
        return map_arrays(lambda column: backend.gather(column, index, -2), columns)

    def put(self, backend: Backend, coef: Array, values: Array) -> Array:
        return values if self.positions is None else backend.scatter(coef, self.positions, values)


def _choose(problem: Problem, point: Point, size: int) -> WorkingSet:
    """The free coefficients, and then those nearest to becoming so."""
    if size >= problem.dims.n_features:
        return WorkingSet(None)
    is_free = problem.penalty.is_free(point.coef)
    return WorkingSet(problem.backend.top_k(scores(problem, point, is_free), size))


def scores(problem: Problem, point: Point, keeps: Array) -> Array:
    """Infinite for the coefficients that a set `keeps`, and else how near each is to moving."""
    urges = urge(problem, kkt_margin(problem, point) - point.noise)
    return problem.backend.xp.where(keeps, math.inf, urges)


def urge(problem: Problem, margin: Array) -> Array:
    """A KKT margin on a scale that all columns share."""
    xp, squares = problem.backend.xp, problem.diagonal * problem.stats.var_y
    return margin / xp.sqrt(xp.where(squares > 0, squares, 1.0))


def step(problem: Problem, point: Point, size: int, caution: Operand, by_qr: bool = False) -> Step:
    """To the minimum over the `size` coefficients with the best scores. `caution` scales the damping."""
    backend, xp, chosen = problem.backend, problem.backend.xp, _choose(problem, point, size)
    (start, gradient, noise), penalty = chosen.take(backend, (point, problem.penalty))
    share = caution * damping(problem, size, by_qr)
    hessian = damped_hessian(problem, chosen, share, by_qr)
    quadratic = active_set.Quadratic(hessian, gradient, start, noise / 2)
    coef, factor = active_set.minimise(backend, quadratic, penalty, rank_limit(problem, size))

    lengths = xp.where(factor.active, xp.sqrt(hessian.diagonal(backend)), 0.0)
    vectors = probe_vectors(backend, size)
    condition = probed_condition(
        backend, vectors, factor.solve(backend, lengths * vectors), lengths
    )
    sound = backend.all_per_problem(xp.isfinite(coef))
    coef, condition = xp.where(sound, coef, start), xp.where(sound, condition, float(ORTHOGONAL))
    error = contraction(problem, condition, share, by_qr)
    return Step(chosen.put(backend, point.coef, coef), condition, error, sound)


def damping(problem: Problem, size: int, by_qr: bool = False) -> float:
    """A share of the Hessian's diagonal that is just above its rounding."""
    eps = problem.backend.accum_eps if by_qr else problem.precision.working_eps
    share = 2 * eps * (math.sqrt(size) + 2)
    return float(share**_QR_DAMPING_POWER) if by_qr else share


def contraction(problem: Problem, condition: Array, share: Operand, by_qr: bool = False) -> Array:
    """The share of a step that its damping and its rounding leave as error."""
    if by_qr:
        return share * condition + qr_error(problem.backend, condition, problem.dims.n_features)
    return share * condition + cholesky_error(condition, problem.eps)


def rank_limit(problem: Problem, size: int) -> Array | None:
    """Where a set of this size can hold more active coefficients than the rows determine."""
    is_limited = problem.dims.is_wide and problem.dims.n_rows <= size and problem.penalty.l2 is None
    return most_rank(problem) if is_limited else None


def damped_hessian(
    problem: Problem, chosen: WorkingSet, share: Operand, by_qr: bool = False
) -> Hessian:
    backend, gram, index = problem.backend, problem.stats.gram, chosen.positions
    diagonal, l2 = chosen.take(backend, (problem.diagonal, problem.penalty.l2))
    extra = backend.xp.where(diagonal > 0, share * diagonal, 1.0)
    extra = extra if l2 is None else extra + l2
    columns = None if index is None else index.mT
    if by_qr:
        ridge = backend.eye(extra.shape[-2]) * backend.xp.sqrt(extra)
        root = backend.concat([problem.upcast().operator.root(columns), ridge], -2)
        return Hessian(backend.linalg.qr_r(root), is_root=True)
    if gram is None:
        gram = problem.operator.gram(columns)
    elif index is not None:
        gram = backend.submatrix(gram, index)
    return Hessian(backend.add_diagonal(gram, extra))
