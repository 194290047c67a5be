"""Least squares and ridge by the normal equations, with as much care as each problem needs.

    (gram + diag(l2))·coef = xy,    for gram (..., d, d) and xy (..., d, k).

Each stage estimates its error, and only the problems that miss the tolerance go on:

1. Cholesky.
2. Iterative refinement against the rows in the working dtype, where that will be enough.
3. Where Cholesky is not fit to refine with: the same from a Gram matrix in the widest float, and
   else blocked QR and an SVD.
4. Refinement with compensated residuals, for as long as it is needed.

Where passes are cheap, stage 2 is skipped, and every coefficient is held to the tolerance by itself.
A factorisation's `error` is relative. The errors of coef here are squared: see `_stats/accuracy.py`.
"""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from xpfit._backend import kernel
from xpfit._backend.batches import count_per_block, update_where
from xpfit._data.coordinates import Params
from xpfit._data.dataset import fewest_block_rows
from xpfit._linalg.factorization import LARGE, Factorization, Triangular, probe_vectors
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import method_code, with_refinement
from xpfit._solvers.exact import factorize
from xpfit._stats import precise
from xpfit._stats.accuracy import rounded_terms
from xpfit._types import Array, given

#: The error estimate allows for long sums. Those of a small dataset round five times less.
_SHORT_SUMS = 5**2
#: The last stages aim under the tolerance, since they only estimate their error. Where passes are
#: cheap they aim under eps, so that a coefficient a thousandth of the largest still has every digit.
_MARGIN, _CHEAP_MARGIN = 4, 1000
#: A tracer that cannot stop a loop pays for every step, so it takes only this many.
FIXED_REFINEMENTS = 2
#: An error is measured along a few directions, and others may be this much worse.
_MEASURED_MARGIN = 3
#: While a step leaves less than this share of the error, steps cost less than a large Gram matrix.
_MAX_MEASURED_CONTRACTION = 1 / 4
#: Even at that rate, so many reach the tolerance of any type.
_PRECISE_STEPS = 30
#: If these are not enough, the last stage takes over.
_PLAIN_STEPS = 3

Inverse = Factorization | Triangular


class Iterate(NamedTuple):
    """What refinement changes."""

    params: Params
    intercept: Array
    method: Array
    needs_refinement: Array


class Estimate(NamedTuple):
    iterate: Iterate
    factorization: Inverse
    #: The means of the features, to the accuracy of the factorisation.
    mean_x: Array

    @property
    def inverted(self) -> Factorization:
        """For a caller that has asked for the root."""
        assert isinstance(self.factorization, Factorization)
        return self.factorization

    def solution(self) -> Solution:
        params, intercept, method, _ = self.iterate
        return Solution(params, intercept, self.factorization.rank, method=method)


def solve(problem: Problem) -> Solution:
    # A batch, and a trace, hold factors of both kinds in one array, and QR's is a root.
    invert = problem.dims.n_features <= LARGE or bool(problem.batch) or problem.backend.traced
    return estimate(problem, problem.determined, invert).solution()


def estimate(problem: Problem, keep: Array | None, invert: bool = True) -> Estimate:
    """The minimum over the coefficients in `keep`, or over all if that is None."""
    first = _by_cholesky(problem.without_rows(), keep, invert)
    mask = first.iterate.needs_refinement
    return update_where(problem.backend, mask, _improve, (problem, keep, first), first)


def _improve(problem: Problem, keep: Array | None, found: Estimate) -> Estimate:
    found, is_fit = _with_measured_error(problem, found)
    found = found._replace(iterate=_refine_if_easy(problem, keep, found))
    unfit = found.iterate.needs_refinement & ~is_fit
    invert = isinstance(found.factorization, Factorization)
    again, inputs = (_in_widest, (invert,)) if problem.can_remeasure else (_by_qr, ())
    at_once = _count_at_once(problem)
    found = update_where(problem.backend, unfit, again, (problem, keep, *inputs), found, at_once)
    return found._replace(iterate=_refine_fully(problem, keep, found))


def refined(problem: Problem, keep: Array | None, found: Estimate) -> Estimate:
    """Stages 2 and 4 alone, for a factorisation that is trusted."""

    def refine(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
        return _refine_fully(
            problem, keep, found._replace(iterate=_refine_if_easy(problem, keep, found))
        )

    mask, inputs = found.iterate.needs_refinement, (problem, keep, found)
    return found._replace(
        iterate=update_where(problem.backend, mask, refine, inputs, found.iterate)
    )


def trusted_factorization(problem: Problem, keep: Array | None) -> Inverse:
    """The cheapest one that is fit to refine with."""
    first = _by_cholesky(problem, keep)
    shape = first.iterate.needs_refinement.shape  # with all the leading axes
    untrusted = problem.backend.xp.broadcast_to(~first.factorization.is_trusted, shape)
    return update_where(problem.backend, untrusted, _by_qr, (problem, keep), first).factorization


# Stage 1


@kernel
def _by_cholesky(problem: Problem, keep: Array | None, invert: bool = True) -> Estimate:
    factorization = (factorize.by_cholesky if invert else factorize.by_triangle)(problem, keep)
    coef = factorization.solve(problem.backend, problem.stats.xy)
    return judge_cholesky(problem, keep, factorization, coef)


def judge_cholesky(
    problem: Problem, keep: Array | None, factorization: Inverse, coef: Array
) -> Estimate:
    """For a solution from the Gram matrix."""
    backend, stats, n_rows = problem.backend, problem.stats, problem.n_samples
    params = problem.with_best_intercept(coef)
    intercept = problem.coordinates.intercept(params)
    # In tolerances, so that it is compared with plain sizes.
    error = (factorization.error / problem.precision.tolerance) ** 2
    error = error * rounded_terms(backend, stats, n_rows, problem.size(coef))
    accurate = error <= problem.error_scale(coef, keep, in_data=True)
    if problem.has_cheap_passes:
        # An error within tolerance × the standard error, √(residual variance / n), cannot matter.
        # A larger one must be within the tolerance of each coefficient, and of the intercept.
        doubtful = backend.any_per_problem(
            error * (n_rows / _SHORT_SUMS) > problem.residual_variance(coef)
        )
        accurate = backend.flow.cheap_cond(
            doubtful,
            lambda: accurate & _each_is_accurate(problem, params, intercept, error / _SHORT_SUMS),
            accurate,
        )
    if problem.precision.goal == "derivative":
        accurate = accurate & factorization.is_trusted
    method = method_code(backend, "cholesky")
    iterate = Iterate(params, intercept, method, ~backend.all_per_problem(accurate))
    return Estimate(iterate, factorization, stats.mean_x)


def _each_is_accurate(problem: Problem, params: Params, intercept: Array, error: Array) -> Array:
    backend, shift = problem.backend, problem.coordinates.x_shift
    accurate = error <= params.coef**2 * problem.diagonal
    if shift is not None:
        leverage = 1 + backend.sum(backend.safe_divide(shift.mT**2, problem.diagonal))
        accurate = accurate & (error * leverage <= intercept * intercept)
    return backend.all_per_problem(accurate)


# Stage 2


def _can_refine_plainly(problem: Problem) -> bool:
    return problem.backend.can_stop and not problem.has_cheap_passes and not problem.rounds_features


def _with_measured_error(problem: Problem, found: Estimate) -> tuple[Estimate, Array]:
    """And whether its factorisation is fit to refine with.

    A large Gram matrix costs many passes, so one that the estimate rejects is first put to the test.
    """
    backend, factorization = problem.backend, found.factorization
    may_test = _can_refine_plainly(problem) and problem.precision.goal != "derivative"
    if problem.dims.n_features <= LARGE or not may_test:
        return found, factorization.is_trusted
    doubtful = ~factorization.is_trusted & (factorization.error < math.inf)
    error = backend.flow.cond(
        doubtful, lambda: _measured_error(problem, factorization), factorization.error
    )
    found = found._replace(factorization=factorization._replace(error=error))
    return found, error < _MAX_MEASURED_CONTRACTION


@kernel
def _measured_error(problem: Problem, factorization: Inverse) -> Array:
    """What a step leaves of errors in the flattest directions. Of one in a null space it leaves all."""
    backend, lengths = problem.backend, problem.backend.xp.sqrt(problem.diagonal)
    errors = factorization.solve(backend, lengths * probe_vectors(backend, lengths.shape[-2]))
    errors = errors / backend.xp.sqrt(problem.size(errors))
    left = errors - factorization.solve(backend, problem.hessian_product(errors))
    return _MEASURED_MARGIN * backend.xp.sqrt(backend.max(problem.size(left), -1))


def _refine_if_easy(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
    backend = problem.backend
    if not _can_refine_plainly(problem):
        return found.iterate
    easy = _is_easy(problem, keep, found)
    return update_where(backend, easy, _refine_plainly, (problem, keep, found), found.iterate)


def _allowed_after_floor(problem: Problem, keep: Array | None, found: Estimate) -> Array:
    """What the tolerance leaves for the factorisation's error, once the passes have rounded."""
    coef = found.iterate.params.coef
    allowed = problem.precision.tolerance**2 * problem.error_scale(coef, keep, in_data=True)
    return allowed - problem.refinement_floor(coef, found.factorization.condition)


@kernel
def _is_easy(problem: Problem, keep: Array | None, found: Estimate) -> Array:
    """Whether steps in the working dtype can reach the tolerance."""
    is_reachable = problem.backend.all_per_problem(_allowed_after_floor(problem, keep, found) > 0)
    return found.iterate.needs_refinement & is_reachable & found.factorization.is_trusted


def _refine_plainly(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
    return problem.backend.flow.while_loop(
        lambda iterate: _plain_step(problem, keep, found._replace(iterate=iterate)),
        found.iterate,
        lambda iterate: iterate.needs_refinement,
        _PLAIN_STEPS,
    )


@kernel
def _plain_step(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
    backend, factorization, before = problem.backend, found.factorization, found.iterate.params
    params = problem.newton_step(before, lambda right: factorization.solve(backend, right))
    left = factorization.error**2 * problem.size(params.coef - before.coef)
    needed = ~backend.all_per_problem(left <= _allowed_after_floor(problem, keep, found))
    intercept = problem.coordinates.intercept(params)
    return Iterate(params, intercept, with_refinement(found.iterate.method), needed)


# Stage 3


def _count_at_once(problem: Problem) -> int:
    """Of a stack. A block holds some rows of every problem, and QR several copies of that."""
    backend, dims = problem.backend, problem.dims
    if backend.sizes.compiles or not dims.x_batch:  # groups would be compiled, or would repeat X
        return sys.maxsize
    n_rows = min(dims.n_rows, fewest_block_rows(backend, dims, gram=True))
    return count_per_block(backend, n_rows * (dims.n_features + dims.n_targets))


def _in_widest(problem: Problem, keep: Array | None, invert: bool) -> Estimate:
    return estimate(problem.remeasured(), keep, invert)


@kernel
def _by_qr(problem: Problem, keep: Array | None) -> Estimate:
    problem = problem.with_qr()
    (factorization, svd), (r, c, _) = factorize.by_qr(problem, keep), given(problem.stats.factor)
    coef = factorization.root @ (svd.u[..., : r.shape[-2], :].mT @ c)
    return judge_qr(problem, keep, factorization, coef)


def judge_qr(
    problem: Problem, keep: Array | None, factorization: Factorization, coef: Array
) -> Estimate:
    """For a solution from the QR factor. Its residual meets the condition once more."""
    backend, stats = problem.backend, problem.stats
    params = problem.with_best_intercept(coef)
    residual = given(stats.factor).residual_square(backend, coef)
    size = problem.size(coef) + stats.mean_y**2
    error = factorization.error**2 * (size + factorization.condition * residual)
    method = method_code(backend, "qr")
    needed = _misses_goal(problem, keep, coef, error)
    iterate = Iterate(params, problem.coordinates.intercept(params), method, needed)
    return Estimate(iterate, factorization, stats.mean_x)


def _misses_goal(problem: Problem, keep: Array | None, coef: Array, error: Array) -> Array:
    precision = problem.precision
    is_cheap = problem.has_cheap_passes
    goal = precision.eps / _CHEAP_MARGIN if is_cheap else precision.tolerance / _MARGIN
    return problem.backend.any_per_problem(error > goal**2 * problem.error_scale(coef, keep))


# Stage 4


def _refine_fully(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
    return problem.backend.flow.while_loop(
        lambda iterate: _refine_precisely(problem, keep, found._replace(iterate=iterate)),
        found.iterate,
        lambda iterate: iterate.needs_refinement,
        limit=_PRECISE_STEPS if problem.backend.can_stop else FIXED_REFINEMENTS,
    )


@kernel
def _refine_precisely(problem: Problem, keep: Array | None, found: Estimate) -> Iterate:
    backend, factorization, params = problem.backend, found.factorization, found.iterate.params
    problem = problem._replace(stats=problem.stats._replace(mean_x=found.mean_x))
    residuals = problem.residual_stats(params, precisely=True)
    gradient = problem.gradient(params.coef, residuals)
    change = problem.correction(-factorization.solve(backend, gradient), residuals)
    intercept = precise.intercept(backend, problem.coordinates, params, change)
    params = params.plus(change)

    # A share of the step is left as error, perhaps all of it in the flattest direction.
    step_size = backend.xp.abs(backend.sum(gradient * change.coef))
    error = factorization.error**2 * factorization.condition * step_size
    needed = _misses_goal(problem, keep, params.coef, error)
    return Iterate(params, intercept, with_refinement(found.iterate.method), needed)
