"""Implicit derivatives of the minimum, without differentiating any factorisation.

A Newton step with a fixed Hessian leaves the minimum where it is, and squares the error of its
dependence on the data. So one step has exact first derivatives, and two have exact second ones.
Each function takes a `fixed` problem, whose arrays are detached, and its `live` twin.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xpfit._data.coordinates import Params
from xpfit._linalg.tolerances import start_vector
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import dual, dual_system, normal, working_set
from xpfit._types import Array, given

#: For first and second derivatives.
_NEWTON_STEPS = 2
#: One for the value and one for each of two derivatives. Absent rows lag by a step, and double that.
_DUAL_STEPS = 3
#: The share of their digits that derivatives must keep on a quicker route.
_KEPT_DIGITS = 2 / 3

Solve = Callable[[Array], Array]


def solve_and_keep_inverse(problem: Problem) -> tuple[Solution, normal.Inverse | None]:
    """By the normal equations, with a factorisation that `follow_minimum` can use."""
    backend, precision = problem.backend, problem.precision
    found = normal.estimate(
        problem._replace(precision=precision._replace(goal="derivative")), problem.determined
    )
    if problem.dims.is_wide:
        # Derivatives through d × d matrices lose digits by a condition that the n × n ones do not have.
        lost = found.factorization.condition * precision.working_eps
        is_regular = found.factorization.rank == problem.dims.n_features
        if not backend.all(is_regular & (lost < precision.eps**_KEPT_DIGITS)):
            return dual.solve(problem), None
    return found.solution(), found.factorization


def follow_minimum(
    fixed: Problem, live: Problem, params: Params, inverse: normal.Inverse | None
) -> Params:
    """`params`, the minimum of `fixed`, as a function of the arrays of `live`."""
    penalty, is_wide, active = fixed.penalty, fixed.dims.is_wide and inverse is None, None
    if not penalty.is_smooth:  # held coefficients stay at zero, or follow their bounds
        active = penalty.is_free(params.coef) | _is_inside_without_l1(fixed, params.coef)
    if is_wide and active is None:
        return _spoiled_unless(fixed, *_follow_dual(fixed, live))
    solve, unique = _wide_solve(fixed, active) if is_wide else _tall_solve(fixed, active, inverse)
    if active is not None:
        gradient = fixed.gradient(params.coef, fixed.residual_stats(params))
        unique = unique & _are_firmly_held(fixed, params.coef, gradient, ~active)
        params = params._replace(coef=_on_live_bounds(fixed, live, params.coef, gradient))
    for _ in range(2 * _NEWTON_STEPS if is_wide else _NEWTON_STEPS):  # the wide solve is damped
        params = live.newton_step(params, solve)
    return _spoiled_unless(fixed, params, unique)


def _spoiled_unless(problem: Problem, params: Params, unique: Array) -> Params:
    """Adds nothing to the value. Its derivative is zero, or NaN where the minimum is not unique."""
    if not problem.backend.traced and problem.backend.all(unique):
        return params
    sound = problem.backend.upcast(unique)
    return Params(*[part + (problem.backend.xp.sqrt(0 * part + sound) - sound) for part in params])


def _is_inside_without_l1(problem: Problem, coef: Array) -> Array:
    """Nothing holds such a coefficient, even if it happens to be zero."""
    l1 = problem.penalty.l1
    lacks_l1 = problem.backend.xp.isfinite(coef) if l1 is None else l1 == 0
    return problem.penalty.within_bounds(coef, lacks_l1)


def _are_firmly_held(problem: Problem, coef: Array, gradient: Array, held: Array) -> Array:
    """False if one is on the point of moving, as the zero of a duplicated column is."""
    backend = problem.backend
    everywhere = problem._replace(stats=problem.stats._replace(varies=None))
    noise = working_set.gradient_noise(everywhere, coef, problem.precision.working_eps)
    margin = problem.penalty.kkt_margin(backend, coef, gradient)
    return backend.all_per_problem(~held | (margin + noise < 0))


def _on_live_bounds(fixed: Problem, live: Problem, coef: Array, gradient: Array) -> Array:
    """A coefficient follows the bound that it presses against."""
    backend, penalty = fixed.backend, fixed.penalty
    slope = penalty.unbounded.kkt_violation(backend, coef, gradient)
    sides = (penalty.low, live.penalty.low, slope > 0), (penalty.high, live.penalty.high, slope < 0)
    for bound, live_bound, presses in sides:
        if bound is not None:
            coef = backend.xp.where(presses & (coef == bound), given(live_bound), coef)
    return coef


def _tall_solve(
    problem: Problem, active: Array | None, inverse: normal.Inverse | None
) -> tuple[Solve, Array]:
    backend = problem.backend
    factorization = inverse or normal.trusted_factorization(problem.with_gram(), active)
    full_rank = problem.dims.n_features if active is None else backend.count(active)
    return lambda right: factorization.solve(backend, right), factorization.rank == full_rank


def _wide_solve(problem: Problem, active: Array | None) -> tuple[Solve, Array]:
    """By Woodbury's identity. That needs some penalty everywhere; further steps undo it."""
    backend, xp = problem.backend, problem.backend.xp
    damping = math.sqrt(problem.backend.accum_eps)
    problem = problem.materialised().upcast()
    system = dual_system.by_cholesky_of(problem, active, damping)
    operator = problem.operator

    def solve_with(root: Array, scale: Array, right: Array) -> Array:
        values = operator.matvec(scale * scale * right)
        return scale * scale * (right - operator.rmatvec(root @ (root.mT @ values)))

    # Steps shrink every error, unless the Hessian has a null space for some of it to stay in.
    root, scale, lengths = system.factorization.root, system.scale, xp.sqrt(problem.diagonal)
    error = backend.safe_divide(start_vector(backend, problem.dims.n_features), lengths)
    error = error * backend.upcast(scale > 0)
    for _ in range(_NEWTON_STEPS):
        product = operator.rmatvec(operator.matvec(error))
        error = error - solve_with(root, scale, problem.penalty.plus_l2_gradient(product, error))
    unique = backend.sum((error * lengths) ** 2) < damping
    root, scale = xp.where(unique, root, 0.0), xp.where(unique, scale, 0.0)
    return lambda right: solve_with(root, scale, right), unique


def _follow_dual(fixed: Problem, live: Problem) -> tuple[Params, Array]:
    """Refine the dual system of the live rows from zero, with the factorisation of the fixed ones."""
    backend, xp, l2 = fixed.backend, fixed.backend.xp, fixed.penalty.l2
    system = dual_system.by_cholesky_of(fixed.materialised().upcast(), None)
    unique, scale = system.factorization.is_trusted, system.scale
    if l2 is not None:
        unique = unique & backend.all_per_problem(l2 > 0)
        scale = xp.where(unique, given(live.penalty.l2), 1.0) ** -0.5
    root = xp.where(unique, system.factorization.root, 0.0)  # a NaN here would spoil the value too

    x, y, weights, mean_x, mean_y = live.operator.centred_rows()
    x = x * scale.mT
    filler = system.filler * float(live.operator.is_centred)
    # A square root has no derivative at zero, so absent rows stay out of the system. Each pulls on
    # the solution with its weight times its residual, which is zero but has a derivative.
    present = fixed.operator.root_weights > 0
    roots = xp.where(present, xp.sqrt(xp.where(present, weights, 1.0)), 0.0)
    absent_weights = xp.where(present, 0.0, weights) * system.ridge

    alpha, scaled_coef = 0 * roots * y, 0 * scale * mean_y
    pull = alpha
    has_absent_rows = live.data is not None and live.data.meta.has_absent_rows
    for _ in range(2 * _DUAL_STEPS if has_absent_rows else _DUAL_STEPS):
        residual = y - x @ scaled_coef
        if has_absent_rows:
            new_pull = absent_weights * residual
            scaled_coef = scaled_coef + x.mT @ (new_pull - pull)
            pull = new_pull
            residual = y - x @ scaled_coef
        damped = system.ridge * alpha + filler * roots * backend.sum(roots * alpha + pull)
        step = root @ (root.mT @ (roots * residual - damped))
        alpha = alpha + step
        scaled_coef = scaled_coef + x.mT @ (roots * step)
    coef = scale * scaled_coef
    return Params(coef, mean_y - mean_x @ coef), unique
