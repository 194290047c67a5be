"""Where a lasso path stands, and what that foretells.

While a face holds, the coefficients and the gradient are straight lines in l1. So the last two
solutions give a good guess at the next ones. A guess only chooses where to look, and decides nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpfit._backend import kernel
from xpfit._objective.penalty import Grid
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import lasso, working_set
from xpfit._solvers.exact.working_set import WorkingSet
from xpfit._types import Array, HostArray, given

#: A line is followed for at most this many times the last step, for each point.
_LONGEST_LEAP = 2
#: As faces change, a gradient strays from its line by about this share of the fall in l1.
_DRIFT = 0.12
#: A set has room for this many coefficients to enter.
_ROOM = 128
#: With a Gram matrix a window costs no pass, so short windows on small sets are the quicker.
_ROOM_WITH_GRAM = 32
#: A large set has room to grow by this share, so that its factorisation serves several points.
_GROWTH = 0.5


class Trail(NamedTuple):
    """The last two solutions, the gradients of their cost without its penalty, and their l1."""

    coef: Array
    gradient: Array
    l1: float
    coef_before: Array
    gradient_before: Array
    l1_before: float

    def extended(self, coef: Array, gradient: Array, l1: HostArray) -> Trail:
        """By the first of these stacked solutions: one for each l1."""
        trail = self
        for at in range(max(0, len(l1) - 2), len(l1)):
            trail = Trail(coef[at, ...], gradient[at, ...], float(l1[at]), *trail[:3])
        return trail

    def ratios(self, l1: HostArray) -> HostArray:
        """Each step to these strengths, over the step before it."""
        steps = np.diff([self.l1_before, self.l1, *l1])
        with np.errstate(all="ignore"):
            ratios = steps[1:] / steps[:-1]
        return np.where((ratios > 0) & (ratios < math.inf), np.minimum(ratios, _LONGEST_LEAP), 0.0)

    def reach(self, l1: HostArray) -> float:
        """The whole way to the last of them, over the last step."""
        return float(np.cumprod(self.ratios(l1)).sum())

    def coef_ahead(self, reach: float) -> Array:
        return self.coef + reach * (self.coef - self.coef_before)


def first_trail(problem: Problem) -> Trail:
    """At zero, or as near to it as the bounds allow, and at the least l1 that keeps it there."""
    (coef, gradient, _), each = lasso.path_start(problem)
    l1_max = float(problem.backend.to_host(each).max())
    return Trail(coef, gradient, l1_max, coef, gradient, math.nan)


def plan(problem: Problem, grid: Grid, trail: Trail, keeps: Array) -> tuple[WorkingSet, Grid]:
    """A working set, and those of the grid's leading points that it is foretold to serve.

    The set has the coefficients that it `keeps`, and those that will be the first to move.
    """
    backend, n_features = problem.backend, problem.dims.n_features
    n_kept = int(backend.to_host(backend.count(keeps)).max())
    room = max(_ROOM_WITH_GRAM if problem.has_gram else _ROOM, int(_GROWTH * n_kept))
    # Padding adds room by itself, and few sizes should be compiled.
    size = backend.sizes.padded(n_kept + (room // 2 if backend.sizes.compiles else room))
    if size > working_set.NEARLY_ALL * n_features:
        return WorkingSet(None), grid
    fall = trail.l1 - float(grid.l1[-1])
    last = problem._replace(penalty=grid.at(-1))
    ratio = trail.l1 / float(grid.l1[-1]) if fall > 0 and grid.l1[-1] else None
    index, served = _earliest(last, trail, keeps, trail.reach(grid.l1), ratio, size)
    if ratio is not None:
        count = np.count_nonzero(trail.l1 - grid.l1 <= float(backend.to_host(served).min()) * fall)
        grid = grid.take(np.arange(max(1, int(count))))
    return WorkingSet(index), grid


@kernel
def _earliest(
    problem: Problem, trail: Trail, keeps: Array, reach: float, ratio: float | None, size: int
) -> tuple[Array, Array]:
    """The positions of a set, and the share of the way after which one outside it might move.

    The way leads to the penalty of `problem`, from an l1 that is `ratio` times as large, if it falls.
    """
    backend, xp, penalty, coef = problem.backend, problem.backend.xp, problem.penalty, trail.coef
    gradient = penalty.plus_l2_gradient(trail.gradient, coef)
    ahead = gradient + reach * (trail.gradient - trail.gradient_before)
    end = penalty.kkt_margin(backend, coef, ahead)
    if ratio is None:
        scores = working_set.urge(problem, end)
    else:
        l1 = given(penalty.l1)
        start = penalty._replace(l1=ratio * l1).kkt_margin(backend, coef, gradient)
        gain = backend.at_least(end - start, 0.0) + (_DRIFT * (ratio - 1)) * l1
        scores = xp.where(gain > 0, start / gain, -math.inf)
    if (determined := problem.determined) is not None:
        scores = xp.where(determined, scores, -math.inf)
    scores = xp.where(keeps, math.inf, scores)
    index = backend.top_k(scores, size)
    return index, backend.max(-backend.gather(scores, index, -2))
