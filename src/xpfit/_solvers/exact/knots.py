"""The lasso at many penalties on few features, with one solve for each face of its path.

With l1 = strength · pattern, the solution on a face is a straight line in the strength:

    coef(strength − fall) = coef(strength) + fall · slope,    H·slope = pattern · sign(coef).

The face ends at a *knot*, where a coefficient reaches an edge or another is pulled in. All points of
the grid up to there lie on that line, so the next solve is at the first point beyond it. Each problem
of a batch passes its own knots. Their number depends on the values, so this cannot be traced.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._linalg.factorization import probe_vectors, probed_condition
from xpfit._objective.penalty import Grid, Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import active_set, window
from xpfit._solvers.exact.active_set import Hessian, Quadratic
from xpfit._solvers.exact.working_set import Point, Step
from xpfit._types import Array, given

#: A path has about a knot for each feature. With fewer points for each, nearly all need a solve anyway.
_POINTS_PER_FEATURE = 0.75


class _Line(NamedTuple):
    """The solution at one strength, and how it moves as that falls."""

    strength: Array
    coef: Array
    slope: Array
    active: Array

    def at(self, backend: Backend, pattern: Penalty, strength: Array) -> Array:
        ahead = self.coef + (self.strength - strength) * self.slope
        return pattern.project_to_face(backend, ahead, backend.sign(self.coef))


class Strengths(NamedTuple):
    """A window's penalties: the pattern, with its l1 times each value. They fall along a first axis."""

    pattern: Penalty
    values: Array


def strengths_of(problem: Problem, system: window.System, grid: Grid) -> Strengths | None:
    """None unless the path is one of straight lines, which should be fewer than its points."""
    backend, is_whole = problem.backend, system.chosen.positions is None
    is_straight = grid.l1.min() > 0 and not system.lacks_l2
    is_long = len(grid.l1) >= _POINTS_PER_FEATURE * problem.dims.n_features
    if not (is_whole and is_straight and is_long) or backend.sizes.compiles:
        return None
    values = grid.l1.reshape(-1, *[1] * len(problem.batch), 1, 1)
    return Strengths(grid.pattern, backend.from_host(values, backend.accum_dtype))


def follow(problems: Problem, system: window.System, start: Point, grid: Strengths) -> Step:
    """`window.follow`, for a system of all features."""
    backend, xp, hessian = problems.backend, problems.backend.xp, Hessian(system.schur)
    pattern, strengths = grid
    first = Quadratic(hessian, start.gradient[0, ...], start.coef, start.noise / 2)
    lengths, vectors = xp.sqrt(hessian.diagonal(backend)), probe_vectors(backend, system.size)
    probes = lengths * vectors

    lines: list[_Line] = []
    probed: list[Array] = []

    def solve_at(strength: Array, guess: Array) -> None:
        about_guess = first._replace(gradient=_gradient(first, guess), coef=guess)
        here = _times(pattern, strength)
        coef, factor = active_set.minimise(backend, about_guess, here, system.most_rank)
        right = backend.concat([given(pattern.l1) * backend.sign(coef), probes], -1)
        solved = factor.solve(backend, right)
        lines.append(_Line(strength, coef, solved[..., :1], factor.active))
        probed.append(solved[..., 1:])

    zero = 0 * first.gradient[..., :1, :]  # with an entry for each problem
    least = strengths[-1, ...] + zero
    solve_at(strengths[0, ...] + zero, start.coef + zero)
    while backend.any(is_beyond := strengths < _knot(backend, first, pattern, lines[-1], least)):
        # A problem that has come to its end stays at the last point.
        strength = xp.max(xp.where(is_beyond, strengths, least), axis=0)
        solve_at(strength, lines[-1].at(backend, pattern, strength))

    found, solved = map_arrays(lambda *arrays: xp.stack(arrays), *zip(lines, probed, strict=True))
    conditions = probed_condition(backend, vectors, solved, xp.where(found.active, lengths, 0.0))
    # Each point lies on the last line that begins at or above it.
    own = xp.count_nonzero(found.strength[1:, None, ...] >= strengths, axis=0)
    line, condition = map_arrays(lambda stack: backend.gather(stack, own, 0), (found, conditions))
    coef = line.at(backend, pattern, strengths)
    return window.step_to(problems, system, start.coef, None, coef, condition)


def _times(pattern: Penalty, strength: Array) -> Penalty:
    return pattern._replace(l1=strength * given(pattern.l1))


def _gradient(quadratic: Quadratic, coef: Array) -> Array:
    return quadratic.gradient + quadratic.hessian.times(coef - quadratic.coef)


def _knot(backend: Backend, first: Quadratic, pattern: Penalty, line: _Line, least: Array) -> Array:
    """A strength down to which the line's face surely holds.

    How far each coefficient is from staying on it is convex along the line. So that is below zero for
    at least as long as its chord is, from the line's strength to the `least`.
    """
    xp, ends = backend.xp, backend.concat([line.strength, least], -1)
    coef, penalty = line.coef + (line.strength - ends) * line.slope, _times(pattern, ends)
    past_edge = -penalty.room(backend, coef, backend.sign(line.coef))
    pull = penalty.kkt_margin(backend, coef, _gradient(first, coef)) - first.noise
    excess = xp.where(line.active, past_edge, pull)
    inside, outside = backend.at_least(-excess[..., :1], 0.0), excess[..., 1:]
    # The share of the way that lies beyond each one's knot.
    shares = xp.where(outside > 0, outside / (inside + outside), 0.0)
    # One that is active, yet has stopped on an edge, has no side to follow.
    beyond = backend.max(xp.where(line.active == pattern.is_free(line.coef), shares, 1.0))
    return xp.minimum(least + beyond * (line.strength - least), line.strength)
