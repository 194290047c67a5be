"""Least squares and ridge on all the windows of a span at once.

Each is solved by Cholesky on its running sums, unless `updates.py` serves them all. Where that is
not accurate enough it is refined against compensated sums, and where it is not fit to refine with,
the windows' QR factors are made. Errors are squared, and among columns of unit variance.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from xpfit._backend import kernel
from xpfit._backend.batches import update_where
from xpfit._data.coordinates import Params
from xpfit._data.dataset import Dataset
from xpfit._features.polynomial import Polynomial
from xpfit._linalg.factorization import Factorization
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, MAX_REFINEMENTS, qr_error
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.base import method_code, with_refinement
from xpfit._solvers.exact import factorize, normal
from xpfit._solvers.lost_terms import check_terms
from xpfit._solvers.pipeline import in_users_units, scale_problem
from xpfit._stats.distinct import count_in_windows
from xpfit._stats.sample import Sample
from xpfit._stats.summarise import statistics_from_scatter, stored_eps
from xpfit._stats.summary import Summary
from xpfit._types import Array, HostArray
from xpfit._windows import precise_sums, updates
from xpfit._windows.decay import Decay
from xpfit._windows.precise_sums import Sums
from xpfit._windows.spans import Span, Spans
from xpfit._windows.updates import Shared

#: The estimated error of a window is a cautious one, so it may be this many tolerances.
_LENIENCY = 4
#: A step whose square is this many times that of the estimated error is no correction.
_WILD_STEP = 1e8
#: A factorisation's error allows for running sums of up to this many terms.
_SHORT_SUM = 256


class WindowFits(NamedTuple):
    """In the user's units. Each window's centred intercept refers to its own `origin`."""

    params: Params
    origin: Array
    rank: Array
    method: Array


class _Estimate(NamedTuple):
    coef: Array
    factorization: Factorization
    error: Array
    allowed: Array
    needs_refinement: Array


class WindowSolver:
    def __init__(
        self,
        sample: Sample,
        data: Dataset,
        penalty: Penalty,
        window: int | None,
        decay: Decay | None,
        nobs: HostArray,
    ) -> None:
        """`data` is in the accumulation dtype. `nobs` is zero for a window that is not to be fitted."""
        self._sample, self.spans = sample, Spans(data, window, decay)
        self._nobs = nobs if decay is None else np.minimum(nobs, decay.effective_rows)
        self._shared = Shared(data.precision, penalty, sample.intercept, stored_eps(data))
        # Among weights, the ridge varies with their sum.
        has_one_ridge = penalty.l2 is None or (data.weights is None and decay is None)
        self._tries_updates = has_one_ridge and updates.repays_updates(
            data.dims.n_features, data.dims.n_targets, window or 0
        )
        self._counts = functools.cache(
            lambda term: count_in_windows(sample.dataset, term, window or len(nobs))
        )

    def solve(self, span: Span) -> WindowFits:
        backend, shared = self._shared.backend, self._shared
        nobs = self._nobs[span.start : span.start + span.n_windows]
        nobs = backend.from_host(
            np.pad(nobs, (0, span.n_windows - len(nobs)))[:, None, None], backend.accum_dtype
        )
        if self._tries_updates and (fits := self._by_updates(span, nobs)) is not None:
            return fits
        windows, distance = self.spans.summaries(span, by_qr=False)
        estimate, needs_qr = _by_cholesky(shared, windows, distance, nobs, self.spans.length)
        if not backend.any(estimate.needs_refinement | needs_qr):
            return _through_means(shared, windows, estimate)
        sums = self.spans.precise_sums(span, shared.intercept)
        fits = _through_means(
            shared, windows, estimate._replace(coef=self._refine(windows, sums, estimate))
        )
        if not backend.any(needs_qr):
            return fits
        ends = span.start + backend.arange(span.n_windows)[:, None, None]
        inputs = (self.spans.summaries(span, by_qr=True)[0], sums, ends)
        return update_where(backend, needs_qr, self._by_qr, inputs, fits)

    def _by_updates(self, span: Span, nobs: Array) -> WindowFits | None:
        """None unless all windows are accurate that way."""
        backend, (precision, penalty, _, eps) = self._shared.backend, self._shared
        found = updates.solve(self._shared, span.rows, span.weights)
        is_accurate = found.error <= (_LENIENCY * precision.tolerance) ** 2 * found.scale
        if penalty.l2 is not None:  # a window that has just begun has less of it
            is_accurate = is_accurate & (nobs == self.spans.length)
        if not backend.all(is_accurate | (nobs == 0)):
            return None
        method = 0 * nobs + with_refinement(method_code(backend, "cholesky"))
        return WindowFits(found.params, found.origin, 0 * nobs + eps.shape[-1], method)

    def _refine(self, windows: Summary, sums: Sums, estimate: _Estimate) -> Array:
        backend, inputs = self._shared.backend, (self._shared, windows, sums, estimate)
        return update_where(backend, estimate.needs_refinement, _refined, inputs, estimate.coef)

    def _by_qr(self, windows: Summary, sums: Sums, ends: Array) -> WindowFits:
        xp, shared = self._shared.backend.xp, self._shared
        sample = self._sample.summarised_as(
            windows.recentred()._replace(stored_eps=shared.stored_eps)
        )
        problem, _ = scale_problem(sample, sample.statistics(gram=True), shared.penalty)

        def counts(term: Polynomial) -> Array:
            return xp.take(self._counts(term), ends[:, 0, 0], axis=0)

        try:
            check_terms(problem, sample.spec, counts=counts)
        except ValueError as error:
            raise ValueError(
                f"In a window: {error} A longer window, or a larger min_rows, may do as well."
            ) from None
        found = normal.estimate(problem, problem.determined)
        solution, origin, _ = in_users_units(problem, found.solution(), shared.penalty)
        estimate = _after_qr(problem, found, solution.params.coef)
        method = found.iterate.method
        return WindowFits(
            solution.params._replace(coef=self._refine(windows, sums, estimate)),
            windows.sides(windows.shift)[0] if origin is None else origin,
            found.factorization.rank,
            xp.where(estimate.needs_refinement, with_refinement(method), method),
        )


@kernel
def _by_cholesky(
    shared: Shared, windows: Summary, distance: Array, nobs: Array, length: int
) -> tuple[_Estimate, Array]:
    """The estimate of each window, and where its factorisation is not fit to refine with."""
    backend = shared.backend
    stats = statistics_from_scatter(backend, windows, shared.intercept, shared.stored_eps)
    problem = Problem(shared.precision, stats, shared.penalty)
    factorization = factorize.by_cholesky(problem, problem.determined)
    coef = factorization.root @ (factorization.root.mT @ problem.stats.xy)

    factorization = factorization._replace(
        error=_error_of_running_sums(problem, factorization, distance, length)
    )
    error = factorization.error**2 * (problem.size(coef) + problem.stats.var_y)
    # A coefficient that passes through zero is judged by its standard error.
    sampling = problem.residual_variance(coef) / backend.at_least(nobs, 1.0)
    scale = problem.error_scale(coef, problem.determined, in_data=True) + sampling
    allowed = (_LENIENCY * shared.precision.tolerance) ** 2 * scale

    is_fit = factorization.is_trusted & _is_resolved(problem, windows, error)
    needed = (nobs > 0) & is_fit & ~backend.all_per_problem(error <= allowed)
    return _Estimate(coef, factorization, error, allowed, needed), (nobs > 0) & ~is_fit


def _error_of_running_sums(
    problem: Problem, factorization: Factorization, distance: Array, length: int
) -> Array:
    """A running sum rounds by the root of its length, or by its length if its terms are all alike.

    The second matters for the means, and in full only where they are not subtracted again.
    """
    backend, xp, stats = problem.backend, problem.backend.xp, problem.stats
    variances = xp.concat([stats.var_x.mT, stats.var_y], axis=-1)
    leverage = backend.safe_divide(distance, variances) @ distance.mT
    roundings = length**0.5 if stats.intercept else length
    drift: float = roundings * backend.accum_eps / 4  # each is a quarter of eps on average
    growth: float = max(1, (length / _SHORT_SUM) ** 0.5)
    return factorization.error * growth + drift * xp.sqrt(factorization.condition * leverage)


def _is_resolved(problem: Problem, windows: Summary, error: Array) -> Array:
    """False where squares may have left the type's range, or a faint variance may be a rare step."""
    backend, xp, stats = problem.backend, problem.backend.xp, problem.stats
    limit = float(xp.finfo(backend.accum_dtype).max) ** 0.25
    sizes = xp.abs(windows.shift) + xp.abs(windows.mean)
    in_range = backend.all_per_problem((sizes == 0) | (sizes > 1 / limit))
    is_clear = (stats.var_x == 0) | (stats.var_x > CLEAR_OF_ROUNDING**2 * stats.noise)
    return in_range & backend.all_per_problem(error < limit**3) & backend.all_per_problem(is_clear)


@kernel
def _after_qr(problem: Problem, found: normal.Estimate, users_coef: Array) -> _Estimate:
    """What the rounding of their QR factors has left in some windows, in the user's units."""
    backend, coef, factorization = problem.backend, found.iterate.params.coef, found.inverted
    root, _, condition, *_ = factorization
    relative = backend.xp.maximum(factorization.error, qr_error(backend, condition, root.shape[-2]))
    error = relative**2 * (problem.size(coef) + condition * problem.stats.var_y)
    goal = _LENIENCY * problem.precision.tolerance
    allowed = goal**2 * problem.error_scale(coef, problem.determined)
    factorization = factorization._replace(root=root / problem.coordinates.x_unit, error=relative)
    needed = backend.any_per_problem(error > allowed) & factorization.is_trusted
    square = problem.coordinates.y_unit**2
    return _Estimate(users_coef, factorization, error * square, allowed * square, needed)


@kernel
def _refined(shared: Shared, windows: Summary, sums: Sums, estimate: _Estimate) -> Array:
    backend, (root, _, _, contraction, _) = shared.backend, estimate.factorization
    # In this order, since the mean row itself would round by a share of its distance from zero.
    offset = (windows.shift - sums.shift) + windows.mean if shared.intercept else 0 * sums.shift

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        coef, error = state
        gradient = precise_sums.gradient(backend, sums, coef, offset) / windows.weight
        whitened = root.mT @ shared.penalty.plus_l2_gradient(gradient, coef)
        # The precise sums may have left their range.
        sound = backend.sum(whitened * whitened) < _WILD_STEP * estimate.error
        return backend.xp.where(sound, coef - root @ whitened, coef), error * contraction**2

    def is_going(state: tuple[Array, Array]) -> Array:
        return backend.any_per_problem(state[1] > estimate.allowed)

    return backend.flow.while_loop(
        refine, (estimate.coef, estimate.error), is_going, MAX_REFINEMENTS
    )[0]


@kernel
def _through_means(shared: Shared, windows: Summary, estimate: _Estimate) -> WindowFits:
    middle, coef, rank = windows.shift + windows.mean, estimate.coef, estimate.factorization.rank
    (origin, middle_y), (rest_x, rest_y) = map(
        windows.sides, (middle, (windows.shift - middle) + windows.mean)
    )
    centred = middle_y + (rest_y - rest_x @ coef)
    method = method_code(shared.backend, "cholesky")
    method = shared.backend.xp.where(estimate.needs_refinement, with_refinement(method), method)
    return WindowFits(
        Params(coef, centred if shared.intercept else 0 * centred), origin, rank, method
    )
