"""`xpfit.infer`."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, Unpack, overload

import numpy as np

from xpfit._backend import Backend, backend_of, kernel
from xpfit._data.coordinates import Params
from xpfit._data.limits import check_memory
from xpfit._data.spec import Features
from xpfit._formula.arguments import takes_formula
from xpfit._inference import meat
from xpfit._inference.absorbed import Absorbed, without_singletons
from xpfit._inference.covariance import (
    Covariance,
    autocorrelated,
    check_kind,
    clustered,
    read_clusters,
    read_lags,
    robust,
)
from xpfit._inference.overall import overall_statistics
from xpfit._inference.per_target import joined_tables
from xpfit._inference.result import Inference, Uncertainty
from xpfit._inference.wald import functions_of
from xpfit._inference.whitening import Whitening, is_well_conditioned, whiten
from xpfit._inputs.factors import Name, with_gaps
from xpfit._inputs.keys import split_keys
from xpfit._inputs.limits import check_size
from xpfit._inputs.options import check_flag
from xpfit._model.absorption import absorb_factors, require_rows
from xpfit._model.assembly import assemble
from xpfit._model.keywords import Missing, NumpyResult, RowKeywords
from xpfit._model.observations import Observations, RowOptions, observe
from xpfit._model.per_target import drops_per_target
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import normal
from xpfit._solvers.lost_terms import check_terms
from xpfit._solvers.pipeline import in_users_units
from xpfit._stats.accuracy import has_cancelled
from xpfit._types import Array, Native

CovarianceType = Literal["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]


class _Keywords(RowKeywords, total=False):
    cov_type: CovarianceType
    groups: Any
    maxlags: int | None
    influence: bool
    progress: bool | None
    absorb: Any


@overload
def infer[A: Native](X: A, y: Any = None, **options: Unpack[_Keywords]) -> Inference[A]: ...  # type: ignore[overload-overlap]
@overload
def infer(X: object, y: Any = None, **options: Unpack[_Keywords]) -> Inference[NumpyResult]: ...
@takes_formula
@drops_per_target(joined_tables)
def infer(
    X: Any,
    y: Any = None,
    *,
    cov_type: CovarianceType = "nonrobust",
    groups: Any = None,
    maxlags: int | None = None,
    influence: bool = False,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
    progress: bool | None = None,
    absorb: Any = None,
) -> Inference[Any]:
    """Least squares with standard errors, tests and intervals. Print the result for a table.

    Parameters
    ----------
    X, y
        As for `fit`, without leading axes. Chunks and moments serve only "nonrobust".
    cov_type
        "nonrobust"; "HC0" to "HC3" for unequal variances; "cluster" for errors that are correlated
        within groups; or "HAC" for correlated rows in time order.
    groups
        For "cluster": a label per row, or two such keys as a frame, a list, a dict or a 2-D array.
    maxlags
        For "HAC": over how many rows errors are correlated. By default 4·(n/100)^(2/9).
    influence
        Also compute each row's leverage and Cook's distance.
    sample_weight
        Inverse variances, not counts.
    features, fit_intercept, missing, progress
        As for `fit`.
    absorb
        As for `fit`. Rows that are alone in a level do not count. "HC2", "HC3" and `influence` would
        need each row's leverage among the factors, and are refused.

    Returns
    -------
    Inference

    Raises
    ------
    ValueError
        As `fit` does; and if an input requires derivatives.

    Examples
    --------
    >>> infer([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0]).stderr.round(4)
    array([1.1619, 0.4243])
    """
    check_kind(cov_type, groups, maxlags)
    needs_rows = check_flag("influence", influence) or cov_type != "nonrobust"
    caller = "xpfit.infer" + f" with {'influence' if influence else cov_type}" * needs_rows
    may_drop = missing == "drop" or sample_weight is not None
    pads = not needs_rows and not may_drop  # padding would count among the rows that were dropped
    options = RowOptions(features, fit_intercept, missing, progress, pads)
    keys = {} if groups is None else split_keys(groups, X=X, y=y, sample_weight=sample_weight)
    request = _Request(cov_type, keys, maxlags, bool(influence), needs_rows, may_drop)
    gaps = with_gaps(list(keys.values())) if keys and missing == "drop" else None
    if absorb is None:
        with observe(caller, X, y, sample_weight, options, needs_rows, gaps) as observed:
            return _inference(observed, request, None)
    require_rows(X, y)
    if influence or cov_type in ("HC2", "HC3"):
        raise ValueError(f'{caller} needs leverages, which absorb= does not find. Use "HC1".')
    backend = backend_of(X, y, sample_weight)
    with backend.full_precision():
        absorption = absorb_factors(backend, X, y, sample_weight, options, absorb, gaps)
        absorbed = without_singletons(absorption)
        return _inference(absorbed.observed, request, absorbed)


class _Request(NamedTuple):
    cov_type: str
    keys: dict[Name, Any]
    maxlags: int | None
    influence: bool
    needs_rows: bool
    may_drop: bool


def _inference(
    observed: Observations, request: _Request, absorbed: Absorbed | None
) -> Inference[Any]:
    problem, intercept = _least_squares(observed, request.needs_rows), observed.sample.intercept
    backend, found = problem.backend, normal.estimate(problem, problem.determined)
    whitening = whiten(problem, found.inverted)
    outcome = in_users_units(problem, found.solution(), Penalty())
    if absorbed is None:
        fit = assemble(observed, outcome)
    else:
        fit = absorbed.absorption.assemble(outcome, observed.sample.dataset.count())

    n_samples = int(fit.nobs)  # type: ignore[arg-type]
    rank = int(found.factorization.rank[0, 0]) + intercept
    freedom = max(0, n_samples - rank - (absorbed.n_parameters if absorbed else 0))
    residual = _residual_variance(problem, found.iterate.params)
    variance = residual * (n_samples / (freedom or math.nan))
    covariance, each_row = Covariance(variance, None, None, n_samples, freedom), None
    notes: list[str] = []
    if request.needs_rows:
        rows = observed.sample.dataset.upcast().in_coordinates(problem.coordinates)
        # Only these kinds could make use of it, and a GPU would wait for the answer.
        by_gram = request.cov_type in ("HC0", "HC1") and is_well_conditioned(problem, whitening)
        model = meat.Fitted(rows, found.iterate.params, whitening, intercept, by_gram)
        covariance, notes = _of_kind(model, covariance, request, absorbed)
        each_row = meat.influence(model, variance, float(rank)) if request.influence else None

    def public(array: Array) -> Array:
        array = backend.cast(array, problem.precision.result)
        return backend.as_result(array[..., 0]) if observed.flat else array

    shortest, estimates, stderr = _parameters(problem, whitening, covariance, outcome.solution)
    names = ["intercept"] * intercept + fit.feature_names
    estimates, stderr = estimates[: len(names), :], stderr[: len(names), :]  # see `NO_FEATURE`
    df_model, overall = overall_statistics(
        observed, problem, whitening, covariance, residual, rank, absorbed
    )
    x_scale, y_scale, x_shift, y_shift, _ = problem.coordinates
    scale = None if x_scale is None else (x_scale, y_scale)
    shift = None if x_shift is None else (x_shift, y_shift)
    notes.append(f"p-values use {covariance.freedom:,} degrees of freedom.")
    if request.may_drop and observed.moments is None:
        n_singletons = absorbed.n_singletons if absorbed else 0
        if n_dropped := problem.dims.n_rows - n_samples - n_singletons:
            notes.append(f"Rows dropped, as incomplete or of weight zero: {n_dropped:,}")
    return Inference(
        fit=fit,
        cov_type=request.cov_type,
        names=names,
        params=public(estimates),
        stderr=public(stderr),
        tvalues=public(estimates / stderr),
        pvalues=public(_t_test(backend, estimates / stderr, covariance.freedom)),
        nobs=n_samples,
        df_model=df_model,
        df_resid=freedom,
        **{name: public(row[0, :]) for name, row in overall.items()},
        leverage=None
        if each_row is None
        else backend.cast(each_row[:, 0], problem.precision.result),
        cooks_distance=None if each_row is None else public(each_row[:, 1:]),
        _uncertainty=Uncertainty(
            whitening, covariance, scale, shift, observed.mean_weight(), shortest
        ),
        _notes=(*notes, *(absorbed.notes() if absorbed else ())),
    )


def _of_kind(
    model: meat.Fitted, classical: Covariance, request: _Request, absorbed: Absorbed | None
) -> tuple[Covariance, list[str]]:
    """And the summary's notes on what it rests on."""
    if request.cov_type == "cluster":
        keys = read_clusters(request.keys, model.rows.present_rows())
        freedom = classical.freedom + (absorbed.n_nested(keys) if absorbed else 0)
        covariance = clustered(model, classical._replace(freedom=freedom), keys)
        counts = " and ".join(f"{codes.max() + 1:,}" for codes in keys)
        return covariance, [f"The errors allow for {counts} clusters."]
    if request.cov_type == "HAC":
        lags = read_lags(request.maxlags, classical.n_samples)
        return autocorrelated(model, classical, lags), [f"The errors allow for {lags:,} lags."]
    if request.cov_type == "nonrobust":
        return classical, []
    return robust(model, classical, request.cov_type), []


def _least_squares(observed: Observations, needs_rows: bool) -> Problem:
    """Its covariance is d × d whatever its shape, so it always takes the normal equations."""
    sample, (_, n_features, n_targets, *_) = observed.sample, observed.sample.dims
    check_memory(sample.backend, sample.dims, gram=True)
    if needs_rows:
        request, remedy = "A covariance matrix for each target", "Take some targets at a time"
        check_size(sample.backend, n_targets * n_features**2, request, remedy)
    problem = Problem(sample.precision, sample.statistics(gram=True), Penalty(), sample.data)
    check_terms(problem, sample.spec)
    return problem


def _residual_variance(problem: Problem, params: Params) -> Array:
    variance = problem.residual_variance(params.coef)
    if not problem.backend.any(
        has_cancelled(problem.precision, problem.stats, params.coef, variance)
    ):
        return variance
    return problem.upcast().for_many_passes(digits=1).residual_stats(params).square


@kernel
def _parameters(
    problem: Problem, whitening: Whitening, covariance: Covariance, solution: Solution
) -> tuple[Array, Array, Array]:
    """In the user's units: the shortest solution, what of it is identified, and the standard errors."""
    backend, xp, coordinates = problem.backend, problem.backend.xp, problem.coordinates
    estimates = solution.params.coef
    if coordinates.x_shift is not None:
        estimates = xp.concat([solution.intercept, estimates])
    functions = functions_of(backend, whitening, coordinates)
    stderr = functions.stderr(backend, covariance) * coordinates.y_unit
    return estimates, xp.where(functions.known, estimates, math.nan), stderr


def _t_test(backend: Backend, t: Array, freedom: int) -> Array:
    from scipy.special import stdtr  # noqa: PLC0415 (slow to import)

    return backend.from_host(
        2 * stdtr(freedom, -np.abs(backend.to_host(t).astype(float))), backend.accum_dtype
    )
