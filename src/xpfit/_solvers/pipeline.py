"""From a sample and a penalty in the user's units to a solution in them, by any solver."""

from __future__ import annotations

import math
from dataclasses import replace

from xpfit._backend import Backend, backend_of, batch_shape, kernel, map_arrays
from xpfit._data.coordinates import Params
from xpfit._inputs.arrays import refuse_live
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers import targets
from xpfit._solvers.base import Outcome, Solver
from xpfit._solvers.derivative import follow_minimum, solve_and_keep_inverse
from xpfit._solvers.exact.normal import Inverse
from xpfit._solvers.lost_terms import check_terms
from xpfit._solvers.pilot import widened_if_needed
from xpfit._solvers.select import SOLVERS, Route, select
from xpfit._stats.sample import Sample
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, given


def minimise(
    sample: Sample,
    penalty: Penalty,
    route: Route | None = None,
    start: Params | None = None,
    progress: bool | None = None,
) -> Outcome:
    """By the exact route, unless another is given. The centred intercept of `start` is its intercept."""
    backend, (solver, gram, _) = sample.backend, route or select(sample, penalty)
    live, live_penalty = sample, penalty
    is_differentiable = backend.may_differentiate((sample, penalty, start, solver.inputs))
    is_implicit = is_differentiable and not solver.is_unrolled
    if is_differentiable and sample.data is not None:
        if sample.data.meta.X.is_whole:
            refuse_live(backend, (sample, penalty, start, solver.inputs), "A fit of a sparse X")
        sample.data.meta.shards.refuse_derivatives((sample, penalty, start, solver.inputs))
        live = sample._replace(
            data=sample.data.apply(lambda part: replace(part, in_one_block=True))
        )
    # A solver that finds the minimum works on detached arrays, and derivatives are attached after it.
    sample = sample if is_implicit else live
    if is_implicit:
        sample, penalty, start = backend.detach((sample, penalty, start))
    elif gram and not solver.is_descent:
        sample = widened_if_needed(sample, penalty)

    problem, users_penalty = scale_problem(sample, sample.statistics(gram), penalty, start)
    # A given recurrence is right as it is, whatever its terms.
    doubts = None if solver.is_unrolled else check_terms(problem, sample.spec, solver.is_descent)
    inverse = None
    if is_implicit and solver is SOLVERS["normal"] and not _is_solved_in_groups(problem):
        solution, inverse = solve_and_keep_inverse(problem)
    else:
        solution = _solve(solver, problem, progress)
    if getattr(solution, "method", None) is None:
        solution = _vetted(backend, solver, solution)
    if is_implicit:
        twin, users_penalty = scale_problem(live, problem.stats, live_penalty)
        minimum = solution.params, solution.intercept
        params, intercept = backend.flow.with_derivative(minimum, _follow, twin, problem, inverse)
        solution = solution._replace(params=params, intercept=intercept)
        if solution.iterates is not None:
            iterates = backend.flow.with_derivative(solution.iterates, _underivable, params.coef)
            solution = solution._replace(iterates=iterates)
    if doubts is not None:
        solution = doubts.applied_to(backend, solution)
    return in_users_units(problem.without_rows(), solution, users_penalty)


def _is_solved_in_groups(problem: Problem) -> bool:
    """Whether many problems share X, and each needs a matrix of its own."""
    has_stacked_penalty = bool(batch_shape(problem.penalty.l1, problem.penalty.l2))
    return targets.have_own_hessians(problem) or (has_stacked_penalty and not problem.dims.batch)


def _solve(solver: Solver, problem: Problem, progress: bool | None) -> Solution:
    if targets.have_own_hessians(problem):
        solution = solver.solve_batch(targets.apart(problem), progress)
        return targets.together(problem.backend, solution)
    solve = solver.solve_batch if _is_solved_in_groups(problem) else solver.solve
    return solve(problem, progress)


def _vetted(backend: Backend, solver: Solver, solution: Solution) -> Solution:
    """From a user's solver, which names no method."""
    name = type(solver).__name__
    if not isinstance(solution, Solution):
        raise TypeError(f"{name}.solve must return problem.solution(coef).")
    is_finite = backend.all_per_problem(backend.xp.isfinite(solution.params.coef))
    if not backend.traced and not backend.all(is_finite):
        raise ValueError(f"{name}.solve gave coefficients that are not finite.")
    converged = is_finite if solution.converged is None else solution.converged
    return solution._replace(converged=converged, method=name)


def _follow(
    live: Problem, minimum: tuple[Params, Array], fixed: Problem, inverse: Inverse | None
) -> tuple[Params, Array]:
    if targets.have_own_hessians(live):
        each = targets.apart(live), targets.columns_apart(minimum), targets.apart(fixed)
        return targets.columns_together(_follow(*each, None))
    params = follow_minimum(fixed._replace(start=None), live, minimum[0], inverse)
    return params, live.coordinates.intercept(params)


def _underivable(coef: Array, iterates: Array) -> Array:
    """Only the minimum has a derivative, and not the way that a tuned descent took to it: NaN."""
    xp = backend_of(coef).xp
    return iterates + xp.sqrt(0 * xp.sum(coef))


def scale_problem(
    sample: Sample, stats: Statistics, penalty: Penalty, start: Params | None = None
) -> tuple[Problem, Penalty]:
    """The problem in the coordinates of `stats`, and its strengths on coef in the user's units."""
    backend, coordinates = sample.backend, stats.coordinates
    x_unit, y_unit = coordinates.x_unit, coordinates.y_unit
    is_scaled = coordinates.x_scale is not None
    low, high = penalty.low, penalty.high
    scaled = penalty = penalty.unbounded
    if penalty.standardize:
        deviations = _deviations(Problem(sample.precision, stats, penalty, sample.data))
        scaled = penalty.times(deviations)._replace(standardize=False)
        penalty = scaled.times(x_unit)
    elif is_scaled:
        scaled = penalty.times(1 / x_unit)
    if is_scaled:
        scaled = scaled._replace(l1=None if scaled.l1 is None else scaled.l1 / y_unit)
        # Past this the data has no say, and `in_users_units` makes up for what is cut from l2.
        limit = float(backend.xp.finfo(backend.accum_dtype).max) ** 0.5
        scaled = map_arrays(lambda strength: backend.xp.clip(strength, max=limit), scaled)
        low, high = map_arrays(lambda bound: bound * x_unit / y_unit, (low, high))
    if low is not None or high is not None:
        scaled = _within_range(backend, scaled._replace(low=low, high=high), stats)
    if start is not None:
        coef, intercept = start.coef * x_unit / y_unit, start.centred_intercept / y_unit
        start = Params(coef, intercept - coordinates.intercept(Params(coef, 0 * intercept)))
    return Problem(sample.precision, stats, scaled, sample.data, start), penalty


def _within_range(backend: Backend, penalty: Penalty, stats: Statistics) -> Penalty:
    """Bounds must not force terms whose squares overflow. Under a trace, such bounds become NaN."""
    xp = backend.xp
    forced = xp.abs(penalty.project(backend, 0 * stats.var_x)) * xp.sqrt(xp.abs(stats.var_x))
    is_beyond = xp.any(forced > float(xp.finfo(backend.accum_dtype).max) ** 0.4)
    if not backend.traced and backend.any(is_beyond):
        raise ValueError(
            "bounds force a prediction that dwarfs y beyond the type's range. Rescale y."
        )
    if not backend.traced:
        return penalty
    low, high = map_arrays(
        lambda side: xp.where(is_beyond, math.nan, side), (penalty.low, penalty.high)
    )
    return penalty._replace(low=low, high=high)


def _deviations(problem: Problem) -> Array:
    """About the means, and from the rows themselves where derivatives are taken in them."""
    is_live = problem.data is not None and problem.data.meta.in_one_block
    at_hand = problem.stats.intercept and not is_live
    stats = problem.stats if at_hand else problem.operator.centred_statistics()
    return stats.std(problem.backend)


@kernel
def in_users_units(problem: Problem, solution: Solution, users_penalty: Penalty) -> Outcome:
    coordinates, precision = problem.coordinates, problem.precision
    (coef, centred), intercept = solution.params, solution.intercept
    origin = coordinates.x_shift
    centred = centred if coordinates.y_shift is None else centred + coordinates.y_shift
    if coordinates.x_scale is None and precision.working == precision.result:
        return Outcome(Solution(Params(coef, centred), *solution[1:]), origin, users_penalty)

    if coordinates.x_scale is not None:
        coef = _unscaled(problem, coef, users_penalty.l2)
        centred, intercept = centred * coordinates.y_unit, intercept * coordinates.y_unit
        origin = None if origin is None else origin * coordinates.x_scale
    sound = _is_representable(problem, solution.params.coef, coef, intercept)
    parts = [problem.backend.xp.where(sound, part, math.nan) for part in (coef, centred, intercept)]
    converged = sound if solution.converged is None else solution.converged & sound
    solution = solution._replace(params=Params(*parts[:2]), intercept=parts[2], converged=converged)
    return Outcome(solution, origin, users_penalty)


def _unscaled(problem: Problem, coef: Array, users_l2: Array | None) -> Array:
    """Where l2 was cut to stay in range, it still dwarfed the data, so coef goes as one over it."""
    xp, x_unit, y_unit = problem.backend.xp, problem.coordinates.x_unit, problem.coordinates.y_unit
    if users_l2 is None:
        return coef * y_unit / x_unit
    l2 = given(problem.penalty.l2)
    was_cut = l2 * x_unit * x_unit < users_l2 / 2
    restored = (
        xp.where(was_cut, coef * l2, 0.0) * y_unit * (x_unit / xp.where(was_cut, users_l2, 1.0))
    )
    return xp.where(was_cut, restored, coef * y_unit / x_unit)


def _is_representable(problem: Problem, scaled_coef: Array, coef: Array, intercept: Array) -> Array:
    """Under a trace nothing was raised on bad values, and a result may be beyond its type's range."""
    backend, xp, (precision, stats, penalty, *_) = problem.backend, problem.backend.xp, problem
    coef, intercept = [backend.cast(part, precision.result) for part in (coef, intercept)]
    # A term may underflow if it is only a rounding of the others, or of y's mean.
    squares = scaled_coef * scaled_coef * stats.var_x
    matters = squares > precision.eps**2 * (backend.sum(squares) + stats.coordinates.y_origin**2)
    vanished = matters & (xp.abs(coef) < xp.finfo(precision.result).smallest_normal)
    sound = backend.all_per_problem(~vanished)
    for array in (stats.var_x, stats.var_y, penalty.l1, penalty.l2, coef, intercept):
        if array is not None:
            sound = sound & backend.all_per_problem(xp.abs(array) < math.inf)
    return sound
