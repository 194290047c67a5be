"""The minimum from products alone, for a sparse X with too many columns to factor.

Conjugate gradients solve H·step = gradient, and further rounds do so with precise gradients, as
iterative refinement does. If H ⪰ diag(floor), a residual r leaves an error e in coef with

    ‖e‖² ≤ Σⱼ rⱼ² / floorⱼ / min floor.

A penalty that is not faint is such a floor. Without one, the floor follows from the flattest direction
that the steps meet, and a probe first looks for any that they would miss.

Where H is singular, the steps reach the solution that is shortest in the preconditioner's metric. So the
columns that depend on others are preconditioned by the user's units, and not by their variance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from xpfit._linalg import conjugate
from xpfit._linalg.conjugate import Progress
from xpfit._linalg.tolerances import MAX_REFINEMENTS, start_vector
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import method_code
from xpfit._stats import precise
from xpfit._types import Array, given

#: Products round by about this many eps, so one round cuts the residual to no less than that.
_PRODUCT_ROUNDINGS = 64
#: The bound on the error aims this far under the tolerance, to leave room for rounding.
_MARGIN = 2
#: Each direction has a part of about one in a probe. So many probes do not all miss one by much.
_PROBES, _PROBE_RESIDUAL = 2, 0.01
#: Without a known floor, a last round must cut its residual by this, so that flat directions show.
_LAST_REDUCTION = 1e-3
#: Columns within three deviations of zero are centred after each product, which spares a copy.
_SPARED_DIGITS = 0.5


class Metric(NamedTuple):
    #: The preconditioner's diagonal. It is zero for a coefficient that stays as it is.
    scaling: Array
    #: A floor that is certain; or else None, and the `trace` of some steps that have been taken.
    floor: Array | None
    trace: Array | float = 0.0
    is_regular: Array | bool = True


def solve(problem: Problem, limit: int) -> Solution:
    """Least squares and ridge, in at most `limit` steps. The rank of a singular problem is NaN."""
    backend, determined = problem.backend, problem.determined
    moves = problem.diagonal > 0 if determined is None else determined
    metric = _metric(problem, moves, limit)
    zero = backend.full((*problem.batch, *problem.stats.xy.shape[-2:]), 0)
    found = refined(problem, zero, zero - problem.stats.xy, metric, limit)
    rank = backend.count(moves) + backend.full((*problem.batch, 1, 1), 0)
    if metric.is_regular is not True:
        rank = backend.xp.where(metric.is_regular, rank, math.nan)  # type: ignore[arg-type]
    return found._replace(rank=rank, method=method_code(backend, "conjugate gradients"))


def _flattest(problem: Problem) -> float:
    """The curvature, beside the diagonal, that the rounding of a product hides."""
    return _PRODUCT_ROUNDINGS * problem.backend.accum_eps


def _is_resolved(problem: Problem, state: Progress) -> Array:
    """Whether its directions stand out from the rounding of the products, and of the stored columns."""
    return (state.trace * _flattest(problem) < 1) & (state.noise_share < 1)


def _descend(
    problem: Problem, right: Array, scaling: Array, going: Callable[[Progress], Array], limit: int
) -> Progress:
    return conjugate.solve(
        problem.backend,
        problem.for_many_passes(_SPARED_DIGITS).hessian_product,
        right,
        scaling,
        lambda state: going(state) & _is_resolved(problem, state),
        limit,
        noise=problem.stats.noise,
    )


def _metric(problem: Problem, moves: Array, limit: int) -> Metric:
    backend, xp, diagonal = problem.backend, problem.backend.xp, problem.diagonal
    l2 = 0 * diagonal if problem.penalty.l2 is None else problem.penalty.l2
    is_faint = moves & (l2 < math.sqrt(backend.accum_eps) * diagonal)
    scaling = problem.jacobi(moves)
    # If the data outweighs the penalty in more columns than there are rows, most of their
    # directions have only the penalty's curvature.
    is_wide = backend.sum(problem.stats.var_x * scaling) >= problem.n_samples
    if not backend.any(is_faint):
        return Metric(_by_penalty(problem, scaling, moves & is_wide), l2)
    if backend.all(is_wide & backend.all_per_problem(is_faint | ~moves)):
        return Metric(_by_penalty(problem, scaling, moves), None, 0.0, _has_l2(problem, moves))
    probed = _probe(problem, scaling, limit)
    is_flat = backend.sum(scaling * probed.residual**2) > _PROBE_RESIDUAL**2
    flat = probed.direction.step**2 * diagonal
    is_dependent = is_flat & (flat > _flattest(problem) * backend.sum(flat))
    is_dependent = is_faint & xp.any(is_dependent, axis=-1, keepdims=True)
    is_regular = backend.all_per_problem(~is_flat)
    trace = xp.where(is_regular, backend.max(probed.trace, -1), 0.0)
    scaling = _by_penalty(problem, scaling, is_dependent)
    return Metric(scaling, None, trace, is_regular | _has_l2(problem, is_dependent))


def _has_l2(problem: Problem, among: Array) -> Array:
    l2 = problem.penalty.l2
    is_bare = among if l2 is None else among & (l2 <= problem.stats.noise)
    return ~problem.backend.any_per_problem(is_bare)


def _by_penalty(problem: Problem, scaling: Array, among: Array) -> Array:
    """In the penalty's metric `among` these columns, or without one in that of the user's units."""
    backend, xp, l2 = problem.backend, problem.backend.xp, problem.penalty.l2
    metric = xp.ones_like(scaling) * problem.coordinates.coef_units(backend) ** 2
    if l2 is not None:
        metric = xp.where(backend.all_per_problem(~among | (l2 > 0)), l2, metric)
    inverse = xp.where(among, backend.safe_divide(1.0, metric), 0.0)
    factor = backend.safe_divide(backend.count(among), backend.sum(inverse * problem.diagonal))
    return xp.where(among, factor * inverse, scaling)


def _probe(problem: Problem, scaling: Array, limit: int) -> Progress:
    """It ends with no residual, or else in a direction that has no curvature."""
    backend = problem.backend
    lengths = backend.xp.sqrt(backend.safe_divide(1.0, scaling))

    def going(state: Progress) -> Array:
        return backend.sum(scaling * state.residual**2) > _PROBE_RESIDUAL**2

    right = lengths * start_vector(backend, problem.dims.n_features, _PROBES)
    return _descend(problem, right, scaling, going, limit)


def refined(
    problem: Problem, coef: Array, gradient: Array | None, metric: Metric, limit: int
) -> Solution:
    """From coef, with its signs held. A `gradient` that is at hand saves the first precise pass."""
    backend, l1 = problem.backend, problem.penalty.l1
    slope = 0.0 if l1 is None else l1 * backend.sign(coef)
    n_steps, share = 0, 0 * coef[..., :1, :]
    if gradient is not None:
        first, _ = _round(problem, coef, gradient + slope, metric, limit)
        coef, n_steps, metric = coef + first.x, first.n_steps, _informed(problem, metric, first)
        share = first.noise_share
    params = problem.with_best_intercept(coef)
    for _ in range(MAX_REFINEMENTS):
        found = problem.residual_stats(params, precisely=True)
        gradient = problem.gradient(params.coef, found) + slope
        state, converged = _round(problem, params.coef, gradient, metric, limit - n_steps)
        change = problem.correction(state.x, found)
        intercept = precise.intercept(backend, problem.coordinates, params, change)
        params, n_steps = params.plus(change), n_steps + state.n_steps
        metric, share = (
            _informed(problem, metric, state),
            backend.xp.maximum(share, state.noise_share),
        )
        # The minimum along a direction that is only noise would be far off, and mean nothing.
        is_sound = backend.all_per_problem(share < 1)
        converged = converged & is_sound
        if backend.all(converged | ~is_sound) or n_steps >= limit:
            break
    n_iter = 0 * backend.upcast(converged) + n_steps
    return Solution(params, intercept, n_iter=n_iter, converged=converged)


def _informed(problem: Problem, metric: Metric, state: Progress) -> Metric:
    trace = 0 * state.trace + metric.trace
    return metric._replace(trace=problem.backend.xp.maximum(trace, state.trace))


def _round(
    problem: Problem, coef: Array, gradient: Array, metric: Metric, limit: int
) -> tuple[Progress, Array]:
    """The step, and whether it leaves an error within the tolerance, if the gradient is exact."""
    backend, xp, scaling = problem.backend, problem.backend.xp, metric.scaling
    squared_units = problem.coordinates.coef_units(backend) ** 2
    inverse_floor = scaling
    if metric.floor is not None:
        inverse_floor = xp.where(scaling > 0, backend.safe_divide(1.0, metric.floor), 0.0)
    exposure = backend.max(squared_units * inverse_floor)
    # As for any lasso, a coefficient is only as accurate as what l1 has taken from it.
    l1 = problem.penalty.l1
    taken = 0.0 if l1 is None else backend.sum(squared_units * (l1 * scaling) ** 2)
    first = backend.sum(inverse_floor * gradient * gradient)

    def allowed(state: Progress) -> Array:
        size = backend.sum(squared_units * (coef + state.x) ** 2) + taken
        return (problem.precision.tolerance / _MARGIN) ** 2 * size

    def flatness(state: Progress) -> Array | float:
        return 1.0 if metric.floor is not None else given(_informed(problem, metric, state).trace)

    def left_in(state: Progress) -> Array:
        return inverse_floor.mT @ state.residual**2

    def is_near(state: Progress, left: Array) -> Array:
        is_within = left * exposure * flatness(state) ** 2 <= allowed(state)
        if metric.floor is not None:
            return is_within
        return is_within & (left <= _LAST_REDUCTION**2 * first)

    def going(state: Progress) -> Array:
        left = left_in(state)
        return ~(is_near(state, left) | (left <= _flattest(problem) ** 2 * first))

    state = _descend(problem, -gradient, scaling, going, limit)
    # The products have rounded in proportion to the step.
    rounding = _flattest(problem) ** 2 * backend.sum(
        inverse_floor * (problem.diagonal * state.x) ** 2
    )
    is_small = rounding * exposure * flatness(state) ** 2 <= allowed(state)
    return state, backend.all_per_problem(is_near(state, left_in(state)) & is_small)
