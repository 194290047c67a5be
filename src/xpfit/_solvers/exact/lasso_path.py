"""The lasso along a sequence of penalties, a window of them at a time.

A window is solved on the coefficients that are foretold to move within it. Its points are kept for as
long as they meet the optimality conditions of all. A point that no window reaches is searched for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._linalg.tolerances import MAX_CONTRACTION
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import knots, lasso, window, working_set
from xpfit._solvers.exact.trail import Trail, plan
from xpfit._solvers.exact.working_set import Point, Step, WorkingSet
from xpfit._types import Array, HostArray

#: A window ends once l1 has fallen to this share, or after this many points, since forecasts fade.
_SHARE, _POINTS = 1 / 4, 32
#: A working set that holds all of so few features needs no forecast, and serves this many points.
_FEW_FEATURES, _POINTS_OF_FEW = 128, 128
#: Where each shape is compiled, windows are a multiple of this long.
_COMPILED_POINTS = 16
#: Fewer firm coefficients do not repay their elimination. Of those that seem firm, this share is.
_FEWEST_FIRM, _FIRM_SHARE = 16, 0.8
#: Where each shape is compiled, it takes this many to repay the program.
_FEWEST_COMPILED_FIRM = 96
#: A coefficient seems firm if it stays on its face for this many times the window's length.
_FIRM_REACH = 2


class Methods(NamedTuple):
    #: Solves one problem, and tells where its search ended.
    point: Callable[[Problem], tuple[Solution, Point]]
    #: Solves a window's leading points, if it can solve any, and extends the trail by them.
    window: Callable[[Problem, Grid, Trail], tuple[Solution, Trail] | None]
    #: Whether a search starts on the line through the last two points. That spares an iterative
    #: solver many steps. The others search only where a window has failed, and there the line misleads.
    extrapolates: bool = False


def solutions(
    problem: Problem, grid: Grid, trail: Trail, methods: Methods | None = None
) -> Iterator[Solution]:
    """Stacks of consecutive points. The grid's pattern is the penalty of `problem`."""
    methods = methods or DIRECT
    is_few = problem.dims.n_features <= _FEW_FEATURES
    share, longest = (0.0, _POINTS_OF_FEW) if is_few else (_SHARE, _POINTS)
    if problem.backend.sizes.compiles and not is_few:
        longest = _COMPILED_POINTS
    done, count = 0, longest
    while done < len(grid.l1):
        points = _next_window(grid, done, count, share, trail)
        found = methods.window(problem, points, trail) if len(points.l1) else None
        solution, trail = found or _by_search(problem, grid.take(np.array([done])), trail, methods)
        done += solution.intercept.shape[0]
        count = min(4 * count, longest) if found else 2  # after a failure, little is put at stake
        yield solution


def _next_window(grid: Grid, done: int, count: int, share: float, trail: Trail) -> Grid:
    """It ends before l1 rises or leaps, and so may be empty."""
    l1 = grid.l1[done : done + count]
    before = np.append(grid.l1[done - 1] if done else math.inf, l1[:-1])
    last = min(trail.l1, before[0])
    is_near = (l1 >= share * last) & (l1 >= _SHARE * np.minimum(before, last)) & (l1 <= before)
    return grid.take(done + np.arange(int(np.cumprod(is_near).sum())))


def padded(backend: Backend, count: int) -> HostArray:
    """The first so many positions. Where each shape is compiled, repeats of the last fill them up."""
    spare = -count % _COMPILED_POINTS if backend.sizes.compiles else 0
    return np.minimum(np.arange(count + spare), count - 1)


def count_leading(backend: Backend, passed: Array) -> int:
    """How many of the stacked points pass in every problem, before any fails."""
    flags = backend.to_host(passed)
    return int(np.cumprod(flags.reshape(len(flags), -1).all(axis=1)).sum())


def first[T](tree: T, count: int) -> T:
    return map_arrays(lambda stack: stack if stack.shape[0] == count else stack[:count, ...], tree)


def _by_search(
    problem: Problem, grid: Grid, trail: Trail, methods: Methods
) -> tuple[Solution, Trail]:
    """Of a grid of one point."""
    penalty, guess = grid.at(0), trail.coef
    if methods.extrapolates:
        guess = penalty.extrapolated(problem.backend, guess, trail.coef_ahead(trail.reach(grid.l1)))
    alone = problem._replace(penalty=penalty).starting_at(guess)
    solution, point = methods.point(alone)
    solution = broadcast_batch(problem.backend, solution, problem.batch)
    solution, point = map_arrays(lambda array: array[None, ...], (solution, point))
    return solution, trail.extended(point.coef, _without_l2(alone, point), grid.l1)


def _without_l2(problem: Problem, point: Point) -> Array:
    l2 = problem.penalty.l2
    return point.gradient if l2 is None else point.gradient - l2 * point.coef


def by_window(problem: Problem, grid: Grid, trail: Trail) -> tuple[Solution, Trail] | None:
    """The leading points that one working set serves, if any, and the trail after them."""
    backend, n_axes = problem.backend, len(problem.batch)
    system, grid = _factorized(problem, grid, trail)
    count = len(grid.l1)
    grid = grid.take(padded(backend, count))
    problems = problem._replace(penalty=grid.stacked(backend, n_axes))
    ratios = backend.from_host(trail.ratios(grid.l1), backend.accum_dtype)
    strengths = knots.strengths_of(problem, system, grid)
    search, passed = problems.on_gram(_follow, system, trail, ratios, strengths)
    kept = min(count, count_leading(backend, passed))
    if not kept:
        return None
    if kept < count:
        points = padded(backend, kept)
        problems = problem._replace(penalty=grid.take(points).stacked(backend, n_axes))
        index = backend.from_host(points)
        search = map_arrays(lambda stack: backend.xp.take(stack, index, axis=0), search)

    def shortcut(points: Point) -> tuple[Step, int]:
        return problems.on_gram(window.correct, system, points, search.condition), system.size

    solution = lasso.finish(problems, search, shortcut)
    trail = trail.extended(search.point.coef, _without_l2(problems, search.point), grid.l1[:kept])
    return first(broadcast_batch(backend, solution, problems.batch), kept), trail


DIRECT = Methods(lasso.solve_prepared, by_window)


@kernel
def _follow(
    problems: Problem,
    system: window.System,
    trail: Trail,
    ratios: Array,
    strengths: knots.Strengths | None,
) -> tuple[lasso.Search, Array]:
    """The window's points, and whether each meets the optimality conditions."""
    backend, xp, penalty = problems.backend, problems.backend.xp, problems.penalty
    shape = (*problems.batch, *trail.coef.shape[-2:])
    gradient = xp.broadcast_to(penalty.plus_l2_gradient(trail.gradient, trail.coef), shape)
    noise = working_set.gradient_noise(problems, trail.coef, problems.precision.working_eps)
    start = Point(trail.coef, gradient, noise if penalty.l2 is None else noise[0, ...])
    if strengths is None:
        step = window.follow(problems, system, start, trail.coef_before, ratios)
    else:
        step = knots.follow(problems, system, start, strengths)
    point = working_set.point_at(problems, step.coef)
    is_held = working_set.kkt_margin(problems, point) <= point.noise
    passed = backend.all_per_problem(penalty.is_free(point.coef) | is_held)
    # A singular face never looks accurate, so there the free coefficients must show that they are.
    is_stationary = working_set.count_violations(problems, point) == 0
    passed = passed & step.sound & ((step.error < MAX_CONTRACTION) | is_stationary)
    error = step.error**2 * problems.size(step.coef - trail.coef)
    return lasso.ended_at(point, step.condition, error), passed


def _factorized(problem: Problem, grid: Grid, trail: Trail) -> tuple[window.System, Grid]:
    """The system of a working set, and the points that it is foretold to serve."""
    backend, chosen, n_firm = problem.backend, WorkingSet(None), 0
    if problem.dims.n_features > _FEW_FEATURES:
        chosen, grid = plan(problem, grid, trail, problem.penalty.is_free(trail.coef))
    lacks_l2, last = bool(grid.l2.min() < grid.l2.max()), problem._replace(penalty=grid.at(-1))
    if problem.dims.n_features > _FEW_FEATURES and not lacks_l2:
        by_firmness, counts = _by_firmness(last, chosen, trail, _FIRM_REACH * trail.reach(grid.l1))
        count = int(_FIRM_SHARE * backend.to_host(counts).min())
        if count >= (_FEWEST_COMPILED_FIRM if backend.sizes.compiles else _FEWEST_FIRM):
            chosen = by_firmness
            n_firm = 1 << (count.bit_length() - 1) if backend.sizes.compiles else count
    return window.factorize(last, chosen, n_firm, lacks_l2), grid


@kernel
def _by_firmness(
    problem: Problem, chosen: WorkingSet, trail: Trail, reach: float
) -> tuple[WorkingSet, Array]:
    """With those first that stay furthest within their face, and how many stay within it at all."""
    backend, xp = problem.backend, problem.backend.xp
    penalty, diagonal, coef, far = chosen.take(
        backend, (problem.penalty, problem.diagonal, trail.coef, trail.coef_ahead(reach))
    )
    side = backend.sign(coef)
    room = xp.minimum(penalty.room(backend, coef, side), penalty.room(backend, far, side))
    firmness = xp.where(penalty.is_free(coef), room * xp.sqrt(xp.abs(diagonal)), -math.inf)
    order = xp.argsort(-firmness, axis=-2, stable=False)
    index = order if chosen.positions is None else backend.gather(chosen.positions, order, -2)
    return WorkingSet(index), backend.count(firmness > 0)
