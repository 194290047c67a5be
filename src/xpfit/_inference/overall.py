"""What is said of the model as a whole: R², Wald's F test, and the Gaussian likelihood."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._inference.absorbed import Absorbed
from xpfit._inference.covariance import Covariance
from xpfit._inference.wald import whitened_square
from xpfit._inference.whitening import Whitening
from xpfit._linalg.tolerances import surely_rounding
from xpfit._model.observations import Observations
from xpfit._model.scoring import is_rounding
from xpfit._objective.problem import Problem
from xpfit._types import Array


def overall_statistics(
    observed: Observations,
    problem: Problem,
    whitening: Whitening,
    covariance: Covariance,
    residual: Array,
    rank: int,
    absorbed: Absorbed | None,
) -> tuple[int, dict[str, Array]]:
    """The model's degrees of freedom, and rows by their names in `Inference`.

    `residual` is the mean squared residual, and `rank` counts the intercept.
    """
    from scipy.special import fdtrc  # noqa: PLC0415 (slow to import)

    backend, xp, n_samples = problem.backend, problem.backend.xp, covariance.n_samples
    null = _null_model(problem, whitening, residual, may_hold_constant=absorbed is None)
    unit = problem.coordinates.y_unit
    df_model = rank - null.n_constants
    f = _f_value(backend, covariance, null, df_model)
    f_pvalue = fdtrc(df_model, covariance.freedom, backend.to_host(f).astype(float))
    log_variance = xp.log(residual) + 2 * xp.log(unit + 0 * residual)
    deviance = n_samples * (log_variance + math.log(2 * math.pi) + 1) - observed.log_weights()
    shares, n_constants = {"r2": null.r2}, null.n_constants
    if absorbed is not None:  # the problem has only what lies within the levels
        unexplained = backend.safe_divide(xp.sqrt(residual) * unit, absorbed.deviation_of_y())
        shares = {"r2": 1 - unexplained**2, "within_r2": null.r2}
        rank, n_constants = rank + absorbed.n_parameters, 1
    inflation = (n_samples - n_constants) / (max(0, n_samples - rank) or math.nan)
    return df_model, {
        "sigma": xp.sqrt(covariance.variance) * unit,
        **shares,
        "adj_r2": 1 - (1 - shares["r2"]) * inflation,
        "fvalue": f,
        "f_pvalue": backend.from_host(f_pvalue, backend.accum_dtype),
        "log_likelihood": -deviance / 2,
        "aic": deviance + 2 * rank,
        "bic": deviance + math.log(n_samples) * rank,
    }


class _Null(NamedTuple):
    """The model with only a constant, if the features or the intercept hold one."""

    n_constants: int
    r2: Array
    #: The projection on all other directions, and the estimates there.
    tested: Array
    estimates: Array


def _null_model(
    problem: Problem, whitening: Whitening, residual: Array, may_hold_constant: bool
) -> _Null:
    backend, root, stats = problem.backend, whitening.root, problem.stats
    constant, n_constants = 0 * root[:1, :], int(stats.intercept)
    if not stats.intercept and may_hold_constant:
        centred = problem.operator.centred_statistics()
        ones = (centred.mean_x + centred.coordinates.x_origin) @ root
        if backend.all(1 - ones @ ones.mT < surely_rounding(problem.precision.eps)):
            stats, constant, n_constants = centred, ones, 1
    kept = backend.upcast(backend.sum(root * root) > 0)
    tested = backend.eye(root.shape[-1]) * kept - constant.mT @ constant
    eps = problem.precision.eps if problem.data is None else problem.data.meta.target_eps
    is_constant = is_rounding(stats.var_y, (eps * stats.coordinates.y_origin) ** 2)
    r2 = backend.xp.where(is_constant, 1.0, 1 - residual / stats.var_y)
    return _Null(n_constants, r2, tested, tested @ (root.mT @ problem.stats.xy))


def _f_value(backend: Backend, covariance: Covariance, null: _Null, df_model: int) -> Array:
    """Wald's test that the model explains no more than a constant does."""
    scale = covariance.n_samples / (df_model or math.nan)
    variance = covariance.variance
    if covariance.meat is None:
        return scale * backend.sum(null.estimates**2) / variance
    others = backend.eye(null.tested.shape[0]) - null.tested
    relative = null.tested @ covariance.relative_meat[:, :-1, :-1] @ null.tested
    wald = whitened_square(backend, relative + others, null.estimates) / variance
    return scale * wald * (1.0 if covariance.unknown is None else math.nan)
