"""`xpfit.rolling`."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import update_where
from xpfit._features.design import Features
from xpfit._features.polynomial import Polynomial
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_count
from xpfit._model.assembly import assemble
from xpfit._model.keywords import HostArray, Missing, RowKeywords
from xpfit._model.result import Fit
from xpfit._model.sources import Source, open_source, read_shared_penalty
from xpfit._rows.distinct import count_in_windows
from xpfit._rows.limits import check_results
from xpfit._rows.moments import CLEAR_OF_ROUNDING, Covariances, rounding, survey
from xpfit._rows.residuals import Plane
from xpfit._rows.summary import Summary, stand_in, stored_eps
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle
from xpfit._solvers.exact import ladder
from xpfit._solvers.exact.factor import MOST_STEPS, TRUSTED, Factor, by_cholesky, slack_of_rotations
from xpfit._solvers.pipeline import in_users_units, pose
from xpfit._solvers.problem import Outcome, Problem, Solution
from xpfit._solvers.terms import check_terms
from xpfit._types import A, Array
from xpfit._windows import refinement
from xpfit._windows.prefixes import Part
from xpfit._windows.spans import Span, Spans

#: A step whose square is this many times that of the estimated error is no correction.
_WILD_STEP = 1e8
#: A factor's slack allows for running sums of up to this many terms.
_SHORT_SUM = 256


class _Keywords(RowKeywords, total=False):
    min_rows: int | None
    l2: Any


@overload
def rolling(X: A, y: Any, window: int | None = None, **options: Unpack[_Keywords]) -> Fit[A]: ...
@overload
def rolling(
    X: object, y: Any, window: int | None = None, **options: Unpack[_Keywords]
) -> Fit[HostArray]: ...
def rolling(
    X: Any,
    y: Any,
    window: int | None = None,
    *,
    min_rows: int | None = None,
    l2: Any = 0,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
) -> Fit[Any]:
    """The exact fit of each moving or growing window of rows.

    Parameters
    ----------
    X, y
        Arrays or frames, without leading axes, in time order.
    window
        How many rows, up to and including its last. By default, all rows so far. Those that are
        dropped or have no weight keep their place, and `nobs` counts the others.
    min_rows
        With fewer usable rows, a window is NaN and not converged. By default it needs one for each
        parameter, and must lie wholly within the table.
    l2
        A number, or one per feature.
    features, sample_weight, fit_intercept, missing
        As for `fit`.

    Returns
    -------
    Fit
        Batched. Entry i is the fit of the window that ends at row i.

    Raises
    ------
    ValueError
        As `fit` does; and if an input requires derivatives.

    Examples
    --------
    >>> rolling([0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 4.0, 9.0], window=2).coef[:, 0].round(6)
    array([nan,  1.,  3.,  5.])
    """
    with open_source(
        X, y, sample_weight, features, fit_intercept, missing, None, "rolling", rows=True
    ) as source:
        table, backend, xp = source.table, source.table.backend, source.table.backend.xp
        window = None if window is None else check_count("window", window)
        nobs, full = _count_rows(table, window, min_rows)
        penalty = read_shared_penalty(source, 0, l2, False, False)
        refuse_live(backend, penalty, "xpfit.rolling")
        if not penalty.is_shared:
            raise ValueError("xpfit.rolling takes one l2 for all targets.")
        check_results(table, table.rows, f"Fits of {table.rows:,} windows", "Take fewer targets")
        _, moments = survey(table, source.design, square=False)  # which finds bad values
        shifted, base = _from_nearest_target(table)
        problem = Problem(shifted.widened(), moments, penalty)

        windows = _Windows(source, problem, window and min(window, table.rows), nobs * full)
        coef, level, origin, rank = map_arrays(
            lambda *parts: xp.concat(parts)[: table.rows, ...], *map(windows.solve, windows.spans)
        )
        full = backend.from_host(full[:, None, None])
        centre = Pair(origin, base + 0 * level) if table.intercept else None
        plane = Plane(xp.where(full, coef, math.nan), xp.where(full, level, math.nan))
        solution = Solution(plane, rank=xp.where(full, rank, 0.0), converged=full)
        problem = problem._replace(table=problem.table._replace(centre=centre))
        outcome = Outcome(*in_users_units(problem, solution), penalty)
        nobs = backend.from_host(nobs[:, None, None])
        return assemble(table, source.design, source.flat, outcome, nobs, gaps=True)


def _from_nearest_target(table: Table) -> tuple[Table, Array]:
    """Integer targets less the one nearest to zero, so that long ones keep their last bits."""
    backend, xp, y = table.backend, table.backend.xp, table.y
    if y.dtype != backend.index_dtype or not table.intercept:
        return table, 0.0
    least, most = xp.min(y, axis=0, keepdims=True), xp.max(y, axis=0, keepdims=True)
    base = xp.minimum(xp.maximum(xp.zeros_like(least), least), most)
    return table._replace(y=y - base), backend.upcast(base)


def _count_rows(table: Table, window: int | None, min_rows: int | None) -> tuple[Any, Any]:
    """On the host, the usable rows of the window that ends at each row, and whether they suffice."""
    nobs = np.cumsum(table.present_rows())
    if window is not None:
        nobs[window:] -= nobs[:-window].copy()
    if min_rows is None:
        full = nobs >= min(table.width + table.intercept, window or math.inf)
        full[: (window or 1) - 1] = False
        return nobs, full
    if check_count("min_rows", min_rows) > (window or math.inf):
        raise ValueError(f"min_rows must be at most the window, {window}, but is {min_rows}.")
    return nobs, nobs >= min_rows


class _Fits(NamedTuple):
    """Of each window. `level` is the fitted value at `origin`."""

    coef: Array
    level: Array
    origin: Array
    rank: Array


class _Windows:
    """By Cholesky on the running sums; refined where that is rough, and by QR where it fails."""

    def __init__(self, source: Source, problem: Problem, window: int | None, nobs: Any) -> None:
        """`nobs` is on the host, and zero for a window that is not to be fitted."""
        self._source, self._problem, self._nobs = source, problem, nobs
        self.spans = Spans(problem.table, window)
        self._counts = functools.cache(
            lambda term: count_in_windows(source.table, term, window or source.table.rows)
        )

    def solve(self, span: Span) -> _Fits:
        backend, parts = span.backend, self.spans.parts(span, rooted=False)
        nobs = self._nobs[span.start : span.start + span.windows]
        nobs = backend.from_host(
            np.pad(nobs, (0, span.windows - len(nobs)))[:, None, None], backend.accum_dtype
        )
        estimate, unfit = _by_cholesky(self._problem, parts, nobs, self.spans.length)
        coef, sums = estimate.coef, None
        if backend.any(estimate.rough | unfit):
            sums = self.spans.precise_sums(span)
            coef = update_where(
                backend, estimate.rough, _refined, (self._problem, parts, sums, estimate), coef
            )
        fits = _through_means(self._problem.table, parts, coef, estimate.factor.rank)
        if not backend.any(unfit):
            return fits
        ends = span.start + backend.arange(span.windows)[:, None, None]
        inputs = (self.spans.parts(span, rooted=True), sums, ends)
        return update_where(backend, unfit, self._by_rotations, inputs, fits)

    def _by_rotations(self, parts: Part, sums: refinement.Sums, ends: Array) -> _Fits:
        backend, table, design = self._problem.backend, self._problem.table, self._source.design
        summary = _summary(backend, parts, stored_eps(self._source.table))
        members = stand_in(backend, summary, table.precision, table.intercept)
        problem, _ = pose(*survey(members, design, square=True), self._problem.penalty, None)

        def counts(term: Polynomial) -> Array:
            return backend.xp.take(self._counts(term), ends[:, 0, 0], axis=0)

        try:
            check_terms(problem, design, counts=counts)
        except ValueError as error:
            raise ValueError(
                f"In a window: {error} A longer window, or a larger min_rows, may do as well."
            ) from None
        found = ladder.climb(problem, problem.determined)
        solution, origin = in_users_units(problem, Solution(found.plane, found.intercept))
        coef, level = solution.plane
        estimate = _after_rotations(problem, found, coef)
        coef = update_where(
            backend, estimate.rough, _refined, (self._problem, parts, sums, estimate), coef
        )
        origin = parts.centre[..., : table.width] if origin is None else origin
        return _Fits(coef, level, origin, found.factor.rank)


class _Estimate(NamedTuple):
    coef: Array
    factor: Factor
    #: The squared error of coef, among columns of unit variance, and how much is allowed.
    error: Array
    allowed: Array
    rough: Array


@kernel
def _by_cholesky(
    problem: Problem, parts: Part, nobs: Array, length: int
) -> tuple[_Estimate, Array]:
    """The estimate of each window, and where its factor is not fit to refine with."""
    backend, table = problem.backend, problem.table
    members = problem._replace(moments=_covariances(table, parts))
    moments, keep = members.moments, members.determined
    factor = by_cholesky(members, keep)
    coef = factor.root @ (factor.root.mT @ moments.xy)

    slack = _slack_of_running_sums(members, factor, parts, length)
    error = slack * slack * (backend.sum(members.curvature * coef * coef) + moments.var_y)
    # A coefficient that passes through zero is judged by its standard error.
    sampling = members.residual_square(coef) / backend.at_least(nobs, 1.0)
    allowed = _goal(table) ** 2 * (members.error_scale(coef, keep, in_data=True) + sampling)

    fit = (slack < TRUSTED) & _is_resolved(members, parts, error)
    rough = (nobs > 0) & fit & ~backend.all_per_problem(error <= allowed)
    return _Estimate(coef, factor._replace(slack=slack), error, allowed, rough), (nobs > 0) & ~fit


def _goal(table: Table) -> float:
    """The estimated error of a window is a cautious one, so it may exceed the tolerance a little."""
    return 4 * table.tolerance


def _slack_of_running_sums(windows: Problem, factor: Factor, parts: Part, length: int) -> Array:
    """A running sum rounds by the root of its length, or by its length if its terms are all alike.

    The second matters for the means, and in full only where they are not subtracted again.
    """
    backend, xp, moments = windows.backend, windows.backend.xp, windows.moments
    variances = xp.concat([moments.var_x.mT, moments.var_y], axis=-1)
    levers = backend.safe_divide(parts.lever, variances) @ parts.lever.mT
    roundings = length**0.5 if windows.table.intercept else length
    drift = roundings * backend.accum_eps / 4  # each is a quarter of eps on average
    growth = max(1, (length / _SHORT_SUM) ** 0.5)
    return factor.slack * growth + drift * xp.sqrt(factor.gain * levers)


def _is_resolved(windows: Problem, parts: Part, error: Array) -> Array:
    """False where squares may have left the type's range, or a faint variance may be a rare step."""
    backend, xp, moments = windows.backend, windows.backend.xp, windows.moments
    limit = float(xp.finfo(backend.accum_dtype).max) ** 0.25
    sizes = xp.abs(parts.centre) + xp.abs(parts.mean)
    in_range = backend.all_per_problem(
        (sizes == 0) | (sizes > 1 / limit)
    ) & backend.all_per_problem(error < limit**3)
    clear = (moments.var_x == 0) | (moments.var_x > CLEAR_OF_ROUNDING**2 * moments.noise)
    return in_range & backend.all_per_problem(clear)


@kernel
def _after_rotations(problem: Problem, found: ladder.Estimate, coef: Array) -> _Estimate:
    """What the rounding of their stand-ins has left in some windows. `coef` is in the user's units."""
    backend, table = problem.backend, problem.table
    inner, factor = found.plane.coef, found.factor
    slack = backend.xp.maximum(factor.slack, slack_of_rotations(problem, factor.gain))
    size = backend.sum(problem.curvature * inner * inner)
    error = slack * slack * (size + factor.gain * problem.moments.var_y)
    allowed = _goal(table) ** 2 * problem.error_scale(inner, problem.determined)
    rough = backend.any_per_problem(error > allowed) & (slack < TRUSTED)
    if table.unit is not None:
        error, allowed = error * table.unit.y**2, allowed * table.unit.y**2
        factor = factor._replace(root=factor.root / table.unit.x.mT)
    return _Estimate(coef, factor._replace(slack=slack), error, allowed, rough)


def _covariances(table: Table, parts: Part) -> Covariances:
    backend, width, middle = table.backend, table.width, parts.centre + parts.mean
    share, origin = backend.safe_divide(1.0, parts.weight), middle[..., :width]
    products, var_y = parts.spread * share, parts.rest * share
    if not table.intercept:
        products, var_y = products + origin.mT * middle, var_y + middle[..., width:] ** 2
    xx, xy = products[..., :width], products[..., width:]
    var_x = backend.diagonal(xx)
    noise = (var_x + origin.mT**2) * rounding(table) ** 2
    varies = var_x > noise
    varies = None if not backend.traced and backend.all(varies) else varies
    return Covariances(0 * origin, None, var_x, var_y, xx, xy, noise, varies)


@kernel
def _refined(problem: Problem, parts: Part, sums: refinement.Sums, estimate: _Estimate) -> Array:
    backend, l2, factor = problem.backend, problem.penalty.l2, estimate.factor
    # In this order, since the mean row itself would round by a share of its distance from zero.
    offset = (
        (parts.centre - sums.centre) + parts.mean if problem.table.intercept else 0 * sums.centre
    )

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        coef, error = state
        gradient = refinement.gradient(backend, sums, coef, offset) / parts.weight
        gradient = gradient if l2 is None else gradient + l2 * coef
        whitened = factor.root.mT @ gradient
        # The precise sums may have left their range.
        sound = backend.sum(whitened * whitened) < _WILD_STEP * estimate.error
        return backend.xp.where(sound, coef - factor.root @ whitened, coef), error * factor.slack**2

    def is_rough(state: tuple[Array, Array]) -> Array:
        return backend.any_per_problem(state[1] > estimate.allowed)

    return backend.flow.while_loop(refine, (estimate.coef, estimate.error), is_rough, MOST_STEPS)[0]


@kernel
def _through_means(table: Table, parts: Part, coef: Array, rank: Array) -> _Fits:
    width, middle = table.width, parts.centre + parts.mean
    rest = (parts.centre - middle) + parts.mean
    level = middle[..., width:] + (rest[..., width:] - rest[..., :width] @ coef)
    return _Fits(coef, level if table.intercept else 0 * level, middle[..., :width], rank)


@kernel
def _summary(backend: Backend, parts: Part, eps: Array) -> Summary:
    width, root = eps.shape[-1], backend.xp.sqrt(parts.weight)
    centre, mean, (r, c) = [
        Pair(one[..., :width], one[..., width:])
        for one in (parts.centre, parts.mean, parts.spread / root)
    ]
    return Summary(parts.weight, centre, mean, Triangle(r, c, parts.rest / root), eps, parts.peak)
