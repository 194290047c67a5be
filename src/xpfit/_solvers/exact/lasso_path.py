"""The lasso along a sequence of penalties, a window of them at a time.

The last two solutions foretell which coefficients will move within the next window. It is solved on
those, and its points are kept for as long as they meet the optimality conditions of all. A point that
no window reaches gets a search of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import broadcast_batch
from xpfit._linalg.tolerances import MAX_CONTRACTION
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import lasso, window, working_set
from xpfit._solvers.exact.working_set import Point, Step, WorkingSet
from xpfit._types import Array, HostArray, T

#: A window ends where l1 has fallen to this share, or after this many points.
_SPAN, _MOST_POINTS = 0.5, 16
#: Up to this many features, a working set holds them all, and so serves this many points.
_FEW_FEATURES, _MOST_POINTS_OF_FEW = 128, 128
#: A line through two solutions is followed for at most this many times their distance per point.
_LONGEST_LEAP = 2
#: A set has room for this many times the coefficients that are foretold to enter, and for these.
_ROOM, _SPARE = 2, 64
#: Fewer firm coefficients do not repay their elimination. Of those that seem firm, this share is.
_FEWEST_FIRM, _FIRM_SHARE = 64, 0.8
#: A coefficient seems firm if it stays on its face for this many times the window's length.
_FIRM_REACH = 2


class Trail(NamedTuple):
    """The last two solutions, with the gradients of the cost without its penalty, and their l1."""

    coef: Array
    gradient: Array
    coef_before: Array
    gradient_before: Array
    l1: tuple[float, float]

    def extended(self, coef: Array, gradient: Array, l1: HostArray) -> Trail:
        """By the first of these stacked solutions: one for each l1."""
        trail = self
        for at in range(max(0, len(l1) - 2), len(l1)):
            strengths = float(l1[at]), trail.l1[0]
            trail = Trail(coef[at, ...], gradient[at, ...], trail.coef, trail.gradient, strengths)
        return trail

    def ratios(self, l1: HostArray) -> HostArray:
        """Each step to these strengths, over the step before it."""
        steps = np.diff([self.l1[1], self.l1[0], *l1])
        with np.errstate(all="ignore"):
            ratios = steps[1:] / steps[:-1]
        return np.where((ratios > 0) & (ratios < math.inf), np.minimum(ratios, _LONGEST_LEAP), 0.0)

    def reach(self, l1: HostArray) -> float:
        """The whole way to the last of them, over the last step."""
        return float(np.cumprod(self.ratios(l1)).sum())

    def foretold(self, reach: float) -> tuple[Array, Array]:
        """The coefficients and the gradient, further along their lines."""
        return (
            self.coef + reach * (self.coef - self.coef_before),
            self.gradient + reach * (self.gradient - self.gradient_before),
        )


def first_trail(problem: Problem) -> Trail:
    """At zero, or as near to it as the bounds allow."""
    bare = problem._replace(penalty=problem.penalty._replace(l1=None, l2=None))
    coef, gradient, _ = lasso.begin(bare).point
    return Trail(coef, gradient, coef, gradient, (math.nan, math.nan))


def next_points(
    backend: Backend, grid: Grid, done: int, most: int, span: float = _SPAN
) -> HostArray:
    """The positions of a window, once so many points are `done`."""
    l1 = grid.l1[done : done + min(most, _MOST_POINTS if span else most)]
    is_near = (l1 >= span * l1[0]) & (l1 <= l1[0] if span else True)
    return done + np.arange(int(np.cumprod(is_near).sum()))


def padded(backend: Backend, positions: HostArray) -> HostArray:
    """Where each shape is compiled, a window is filled up with repeats of its last point."""
    spare = -len(positions) % _MOST_POINTS if backend.sizes.compiles else 0
    return np.append(positions, np.full(spare, positions[-1]))


def count_leading(backend: Backend, passed: Array) -> int:
    """How many of the stacked points pass in every problem, before any fails."""
    flags = backend.to_host(passed)
    return int(np.cumprod(flags.reshape(len(flags), -1).all(axis=1)).sum())


def first(tree: T, count: int) -> T:
    return map_arrays(lambda stack: stack if stack.shape[0] == count else stack[:count, ...], tree)


def solutions(problem: Problem, grid: Grid, trail: Trail) -> Iterator[Solution]:
    """Stacks of consecutive points. The grid's pattern is the penalty of `problem`."""
    backend, done, most = problem.backend, 0, _MOST_POINTS_OF_FEW
    span = 0.0 if problem.dims.n_features <= _FEW_FEATURES else _SPAN
    while done < len(grid.l1):
        points = next_points(backend, grid, done, most, span)
        found = _by_window(problem, grid.take(points), trail)
        solution, trail = found or _by_search(problem, grid.take(points[:1]), trail)
        count = solution.params.coef.shape[0]
        # After a failure, little work is put at stake.
        done, most = (
            done + count,
            min(2 * most, _MOST_POINTS_OF_FEW) if count == len(points) else 2 * count,
        )
        yield solution


def _by_search(problem: Problem, grid: Grid, trail: Trail) -> tuple[Solution, Trail]:
    """Of a grid of one point."""
    backend = problem.backend
    alone = problem._replace(penalty=grid.at(0), start=problem.with_best_intercept(trail.coef))
    search = lasso.search(alone)
    solution = broadcast_batch(backend, lasso.finish(alone, search), problem.batch)
    solution, point = map_arrays(lambda array: array[None, ...], (solution, search.point))
    return solution, trail.extended(point.coef, _without_l2(alone, point), grid.l1)


def _without_l2(problem: Problem, point: Point) -> Array:
    l2 = problem.penalty.l2
    return point.gradient if l2 is None else point.gradient - l2 * point.coef


def _by_window(problem: Problem, grid: Grid, trail: Trail) -> tuple[Solution, Trail] | None:
    """Of the leading points that the window reaches, if there are any."""
    backend, count, n_axes = problem.backend, len(grid.l1), len(problem.batch)
    lacks_l2 = bool(grid.l2.min() < grid.l2.max())
    last = problem._replace(penalty=grid.at(count - 1))
    system = window.factorize(
        last, *_working_set(last, trail, trail.reach(grid.l1), lacks_l2), lacks_l2
    )

    grid = grid.take(padded(backend, np.arange(count)))
    problems = problem._replace(penalty=grid.stacked(backend, n_axes))
    ratios = backend.from_host(trail.ratios(grid.l1), backend.accum_dtype)
    search, passed = _follow(problems, system, trail, ratios)
    kept = min(count, count_leading(backend, passed))
    if not kept:
        return None
    if kept < count:
        points = padded(backend, np.arange(kept))
        problems = problem._replace(penalty=grid.take(points).stacked(backend, n_axes))
        index = backend.from_host(points)
        search = map_arrays(lambda stack: backend.xp.take(stack, index, axis=0), search)

    def shortcut(points: Point) -> tuple[Step, int]:
        return window.correct(problems, system, points, search.condition), system.size

    solution = lasso.finish(problems, search, shortcut)
    trail = trail.extended(search.point.coef, _without_l2(problems, search.point), grid.l1[:kept])
    return first(broadcast_batch(backend, solution, problems.batch), kept), trail


@kernel
def _follow(
    problems: Problem, system: window.System, trail: Trail, ratios: Array
) -> tuple[lasso.Search, Array]:
    """The window's points, and whether each meets the optimality conditions."""
    backend, xp, penalty = problems.backend, problems.backend.xp, problems.penalty
    shape = (*problems.batch, *trail.coef.shape[-2:])
    gradient = xp.broadcast_to(penalty.plus_l2_gradient(trail.gradient, trail.coef), shape)
    noise = working_set.gradient_noise(problems, trail.coef, problems.precision.working_eps)
    start = Point(trail.coef, gradient, noise[0, ...] if penalty.l2 is not None else noise)
    step = window.follow(problems, system, start, trail.coef_before, ratios)
    point = working_set.point_at(problems, step.coef)
    is_held = working_set.kkt_margin(problems, point) <= point.noise
    passed = backend.all_per_problem(penalty.is_free(point.coef) | is_held)
    passed = passed & step.sound & (step.error < MAX_CONTRACTION)
    error = step.error**2 * problems.size(step.coef - trail.coef)
    one = xp.ones_like(error)
    return lasso.Search(point, one, step.condition, error, one, one, ~passed, one), passed


def _working_set(
    problem: Problem, trail: Trail, reach: float, lacks_l2: bool
) -> tuple[WorkingSet, int]:
    """For the way to the penalty of `problem`, and how many of its first coefficients are firm."""
    backend, n_features = problem.backend, problem.dims.n_features
    if n_features <= _FEW_FEATURES:
        return WorkingSet(None), 0
    point, firmness, counts = _foretell(problem, trail, reach)
    n_free, n_entering, n_firm = backend.to_host(counts).reshape(-1, 3).T
    size = min(n_features, backend.sizes.padded(int((n_free + _ROOM * n_entering).max()) + _SPARE))
    n_firm = int(_FIRM_SHARE * n_firm.min())
    if n_firm < _FEWEST_FIRM or lacks_l2:
        return _chosen(problem, point, None, size), 0
    if backend.sizes.compiles:
        n_firm = 1 << (n_firm.bit_length() - 1)
    return _chosen(problem, point, firmness, size), n_firm


@kernel
def _foretell(problem: Problem, trail: Trail, reach: float) -> tuple[Point, Array, Array]:
    """The gradient ahead, how firm each coefficient is, and counts of the free, entering and firm."""
    backend, xp, penalty, coef = problem.backend, problem.backend.xp, problem.penalty, trail.coef
    noise = working_set.gradient_noise(problem, coef, problem.precision.working_eps)
    point = Point(coef, penalty.plus_l2_gradient(trail.foretold(reach)[1], coef), noise)
    is_free = penalty.is_free(coef)
    is_entering = ~is_free & (working_set.kkt_margin(problem, point) > noise)
    far, side = trail.foretold(_FIRM_REACH * reach)[0], backend.sign(coef)
    room = xp.minimum(penalty.room(backend, coef, side), penalty.room(backend, far, side))
    firmness = xp.where(is_free, room * xp.sqrt(xp.abs(problem.diagonal)), -math.inf)
    counts = [backend.count(mask) for mask in (is_free, is_entering, firmness > 0)]
    return point, firmness, xp.concat(counts, axis=-1)


@kernel
def _chosen(problem: Problem, point: Point, firmness: Array | None, size: int) -> WorkingSet:
    backend, chosen = problem.backend, working_set.choose(problem, point, size)
    if firmness is None:
        return chosen
    order = backend.xp.argsort(-chosen.take(backend, firmness), axis=-2, stable=False)
    return WorkingSet(order if chosen.index is None else backend.gather(chosen.index, order, -2))
