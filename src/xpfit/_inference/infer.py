"""`xpfit.infer`."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, Unpack, overload

import numpy as np

from xpfit._backend import Backend, kernel
from xpfit._features.design import Features
from xpfit._inference import covariance as covariances
from xpfit._inference import meat
from xpfit._inference.covariance import Covariance
from xpfit._inference.result import Inference, Uncertainty
from xpfit._inference.whitening import Whitening, whiten
from xpfit._inputs.limits import check_size
from xpfit._inputs.options import check_flag
from xpfit._inputs.penalty import Penalty
from xpfit._model.assembly import assemble
from xpfit._model.keywords import HostArray, Missing, RowKeywords
from xpfit._model.sources import open_source
from xpfit._rows.limits import check_memory
from xpfit._rows.moments import centre_and_measure, target_rounding
from xpfit._rows.residuals import Plane, misfit, skip_centring
from xpfit._solvers.exact import ladder
from xpfit._solvers.pipeline import in_users_units, surveyed
from xpfit._solvers.problem import Outcome, Problem, Solution
from xpfit._solvers.terms import check_terms
from xpfit._types import A, Array

CovarianceType = Literal["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]


class _Keywords(RowKeywords, total=False):
    cov_type: CovarianceType
    groups: Any
    maxlags: int | None
    influence: bool
    progress: bool | None


@overload
def infer(X: A, y: Any = None, **options: Unpack[_Keywords]) -> Inference[A]: ...  # type: ignore[overload-overlap]
@overload
def infer(X: object, y: Any = None, **options: Unpack[_Keywords]) -> Inference[HostArray]: ...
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
        For "cluster": a label per row.
    maxlags
        For "HAC": over how many rows errors are correlated. By default 4·(n/100)^(2/9).
    influence
        Also compute each row's leverage and Cook's distance.
    sample_weight
        Inverse variances, not counts.
    features, fit_intercept, missing, progress
        As for `fit`.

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
    covariances.check_kind(cov_type, groups, maxlags)
    by_rows = check_flag("influence", influence) or cov_type != "nonrobust"
    caller = f"infer with {'influence' if influence else cov_type}" if by_rows else "infer"
    with open_source(
        X, y, sample_weight, features, fit_intercept, missing, progress, caller, by_rows, groups
    ) as source:
        backend, xp, design = source.table.backend, source.table.backend.xp, source.design
        check_memory(source.table, square=True)
        problem = Problem(*surveyed(source.table, design, True, source.summary), Penalty())
        check_terms(problem, design)
        check_size(
            backend,
            source.table.y.shape[-1] * source.table.width**2 * by_rows,
            "A covariance matrix for each target",
            "Take some targets at a time",
        )
        table, found = problem.table, ladder.climb(problem, problem.determined)
        solution, origin = in_users_units(
            problem, Solution(found.plane, found.intercept, found.factor.rank)
        )
        fit = assemble(
            table, design, source.flat, Outcome(solution, origin, Penalty()), source.nobs()
        )
        whitening = whiten(problem, found.factor)

        rows, rank = source.count(), int(found.factor.rank[0, 0]) + table.intercept
        residual = _residual_square(problem, found.plane)
        variance = residual * (rows / (rows - rank) if rows > rank else math.nan)
        model = meat.Fitted(table.widened(), found.plane, whitening)
        classical = Covariance(variance, None, None, rows, rows - rank)
        covariance = covariances.estimate(model, classical, cov_type, groups, maxlags)
        null = _null_model(problem, whitening, residual)
        unit = 1.0 if table.unit is None else backend.upcast(table.unit.y)

        params, stderr = _parameters(problem, whitening, covariance, solution)
        df_model = rank - null.constants
        fvalue = _f_value(backend, covariance, null, df_model)
        log_variance = xp.log(residual) + 2 * xp.log(unit + 0 * residual)
        likelihood = (source.log_weights() - rows * (log_variance + math.log(2 * math.pi) + 1)) / 2
        each_row = meat.influence(model, variance, float(rank)) if influence else None

        def public(array: Array) -> Array:
            array = backend.cast(array, table.precision)
            return backend.as_result(array[..., 0]) if source.flat else array

        p, f_p = _p_values(backend, params / stderr, fvalue, df_model, covariance.freedom)
        adjusted = 1 - (1 - null.r2) * ((rows - null.constants) / (rows - rank or math.nan))
        overall = {"sigma": xp.sqrt(variance) * unit, "r2": null.r2, "adj_r2": adjusted}
        overall |= {"fvalue": fvalue, "f_pvalue": f_p, "log_likelihood": likelihood}
        overall |= {"aic": 2 * rank - 2 * likelihood, "bic": math.log(rows) * rank - 2 * likelihood}
        return Inference(
            fit=fit,
            cov_type=cov_type,
            names=["intercept"] * table.intercept + design.names,
            params=public(params),
            stderr=public(stderr),
            tvalues=public(params / stderr),
            pvalues=public(p),
            nobs=rows,
            df_model=df_model,
            df_resid=rows - rank,
            **{name: public(row[0, :]) for name, row in overall.items()},
            leverage=None if each_row is None else backend.cast(each_row[:, 0], table.precision),
            cooks_distance=None if each_row is None else public(each_row[:, 1:]),
            _uncertainty=Uncertainty(
                whitening, covariance, table.unit, table.centre, source.mean_weight()
            ),
        )


def _residual_square(problem: Problem, plane: Plane) -> Array:
    """From the moments, unless so little is left of y that the subtraction would lose it."""
    backend, table, moments = problem.backend, problem.table, problem.moments
    square = moments.var_y - backend.sum(plane.coef * moments.xy)
    terms = moments.var_y + backend.sum(plane.coef**2 * moments.var_x)
    if backend.all(backend.eps(table.dtype) * terms < 25 * table.tolerance * square):
        return square
    return misfit(skip_centring(table.widened(), moments, digits=1), plane).square


class _Null(NamedTuple):
    """The model with only a constant, if the features or the intercept hold one."""

    constants: int
    r2: Array
    #: The projection on all other directions, and the estimates there.
    tested: Array
    estimates: Array


def _null_model(problem: Problem, whitening: Whitening, residual: Array) -> _Null:
    backend, xp, table, root = problem.backend, problem.backend.xp, problem.table, whitening.root
    moments, constant, constants = problem.moments, 0 * root[:1, :], int(table.intercept)
    level = 0.0 if table.centre is None else backend.upcast(table.centre.y)
    if not table.intercept:
        centred, about_means, _ = centre_and_measure(table._replace(intercept=True), False)
        ones = (centred.origin + about_means.mean_x) @ root
        if backend.all(1 - ones @ ones.mT < backend.eps(table.precision) ** 0.75):
            moments, constant, constants = about_means, ones, 1
            level = backend.upcast(centred.centre.y)  # type: ignore[union-attr]
    kept = backend.upcast(backend.sum(root * root) > 0)
    tested = backend.eye(table.width, backend.accum_dtype) * kept - constant.mT @ constant
    rounding = (target_rounding(table) * level) ** 2
    r2 = xp.where(moments.var_y <= rounding / 16, 1.0, 1 - residual / moments.var_y)
    return _Null(constants, r2, tested, tested @ (root.mT @ problem.moments.xy))


@kernel
def _parameters(
    problem: Problem, whitening: Whitening, covariance: Covariance, solution: Solution
) -> tuple[Array, Array]:
    """The estimates and their standard errors, in the user's units."""
    backend, xp, table = problem.backend, problem.backend.xp, problem.table
    x = backend.eye(table.width, backend.accum_dtype)
    level, params = 0 * x[:, :1], solution.plane.coef
    if table.intercept:  # it is the prediction at zero
        x, level = xp.concat([-table.origin, x]), xp.concat([1 + level[:1, :], level])
        params = xp.concat([solution.intercept, params])
    u = whitening.rows(backend, x, level)
    stderr = xp.sqrt(covariance.of(backend, u))
    if table.unit is not None:
        unit_x, unit_y = [backend.upcast(unit) for unit in table.unit]
        stderr = (
            stderr
            * unit_y
            / (xp.concat([level[:1, :], unit_x.mT]) if table.intercept else unit_x.mT)
        )
    known = whitening.identifies(backend, x, level, u, 16 * level)
    return xp.where(known, params, xp.nan), xp.where(known, stderr, xp.nan)


def _f_value(backend: Backend, covariance: Covariance, null: _Null, df_model: int) -> Array:
    """Wald's test that the model explains no more than a constant does."""
    xp, scale = backend.xp, covariance.rows / (df_model or math.nan)
    if covariance.meat is None:
        return scale * backend.sum(null.estimates**2) / covariance.variance
    others = backend.eye(null.tested.shape[0], backend.accum_dtype) - null.tested
    spread = (
        null.tested
        @ covariance.meat[:, :-1, :-1]
        @ null.tested
        / covariance.variance.mT[:, :, None]
    )
    inverse = backend.linalg.invert_lower(backend.linalg.cholesky(spread + others))
    wald = xp.sum((inverse @ null.estimates.mT[:, :, None]) ** 2, axis=-2).mT / covariance.variance
    # With fewer clusters than slopes, say, the test does not exist.
    regular = xp.sum(inverse * inverse, axis=(-2, -1))[None, :] < backend.accum_eps**-0.75
    return xp.where(regular & (covariance.unknown is None), scale * wald, xp.nan)


def _p_values(
    backend: Backend, t: Array, f: Array, df_model: int, freedom: int
) -> tuple[Array, Array]:
    from scipy.special import fdtrc, stdtr  # noqa: PLC0415 (slow to import)

    t, f = [backend.to_host(array).astype(float) for array in (t, f)]
    return backend.from_host(
        2 * stdtr(freedom, -np.abs(t)), backend.accum_dtype
    ), backend.from_host(fdtrc(df_model, freedom, f), backend.accum_dtype)
