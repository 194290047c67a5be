"""From rows to their `Summary`, and from a summary to `Statistics`."""

from __future__ import annotations

from xpfit._backend import Backend, kernel
from xpfit._data.coordinates import Coordinates, Params
from xpfit._data.dataset import Dataset
from xpfit._data.spec import ModelSpec
from xpfit._linalg.compensated import compensated_sum
from xpfit._linalg.qr import QRFactor, from_gram
from xpfit._linalg.tolerances import Precision
from xpfit._stats import accuracy
from xpfit._stats.faint import relevant_share
from xpfit._stats.row_operator import RowOperator, shifting_afterwards
from xpfit._stats.statistics import (
    Statistics,
    compute_statistics,
    measure,
    needs_scales,
    scales_for,
    storage_noise,
)
from xpfit._stats.summary import Scatter, Summary
from xpfit._types import Array, given

#: Up to this condition, QR would be at most four times as accurate as Cholesky.
_HARMLESS_CONDITION = 16


def summarise(data: Dataset, spec: ModelSpec) -> Summary:
    """By Cholesky where that is accurate for these rows, then in the widest float, then by QR."""
    is_tall = data.dims.n_rows > data.dims.n_features
    stats = compute_statistics(data, spec, intercept=True, gram=is_tall)
    if not is_tall:  # rows that are no larger than their triangle would be stay as they are
        return _in_users_units(data.upcast(), _with_all_rows(RowOperator(data, stats)))
    factored = _with_cholesky(data, stats)
    if factored is None and not data.precision.is_widest:
        data = data.upcast()
        stats = measure(data, stats.coordinates, True)._replace(peak=stats.peak)
        factored = _with_cholesky(data, stats)
    return _in_users_units(data, factored or RowOperator(data, stats).with_qr())


@kernel
def _with_all_rows(operator: RowOperator) -> Statistics:
    x, y, weights, mean_x, mean_y = operator.centred_rows()
    roots = operator.backend.xp.sqrt(weights)
    factor = QRFactor(roots * x, roots * y, 0 * mean_y)
    return operator.stats._replace(factor=factor, mean_x=mean_x, mean_y=mean_y)


def _with_cholesky(data: Dataset, stats: Statistics) -> Statistics | None:
    backend = data.backend
    factor, params, accurate, cancelled = _cholesky(data, stats)
    if not backend.all(accurate):
        return None
    if backend.any(cancelled):
        found = RowOperator(data, shifting_afterwards(data, stats)).residual_stats(params)
        factor = factor._replace(rest=backend.xp.sqrt(found.square))
    return stats._replace(factor=factor)


@kernel
def _cholesky(data: Dataset, stats: Statistics) -> tuple[QRFactor, Params, Array, Array]:
    """The factor and the fit that it gives; whether both are accurate; whether its rest is not."""
    backend, precision, var_x = data.backend, data.precision, stats.var_x
    rounding = accuracy.gram_rounding(precision, stats, var_x, data.dims.is_computed)
    r, c, factorization = from_gram(backend, given(stats.gram), stats.xy, rounding)
    coef, error = factorization.root @ c, factorization.error

    def is_accurate() -> Array:
        terms = accuracy.rounded_terms(backend, stats, data.n_samples, var_x.mT @ (coef * coef))
        scale = accuracy.error_scale(backend, stats, var_x, var_x, coef, var_x > 0)
        return backend.all_per_problem(error * error * terms <= precision.tolerance**2 * scale)

    harmless = (factorization.condition <= _HARMLESS_CONDITION) & precision.is_widest
    accurate = backend.flow.cond(~harmless, is_accurate, harmless) & (error <= precision.tolerance)
    residual = accuracy.residual_variance(backend, stats, coef)
    factor = QRFactor(r, c, backend.xp.sqrt(residual))
    cancelled = accuracy.has_cancelled(precision, stats, coef, residual)
    return factor, Params(coef, stats.mean_y - stats.mean_x @ coef), accurate, cancelled


def scatter_of(data: Dataset, spec: ModelSpec) -> Summary | None:
    """With sums of products, which merge in d² steps. None if they would leave the type's range."""
    stats = compute_statistics(data.upcast(), spec, intercept=True, gram=True)
    return _as_scatter(data, stats) if stats.coordinates.x_scale is None else None


@kernel
def _as_scatter(data: Dataset, stats: Statistics) -> Summary:
    weight, shift, mean = _weight_and_means(data, stats)
    products = data.backend.xp.concat([given(stats.gram), stats.xy], axis=-1)
    products *= weight
    eps = data.backend.full((1, 1), 1) * accuracy.sums_eps(data.precision.upcast(), stats)
    return Summary(weight, shift, mean, Scatter(products, weight * stats.var_y), eps=eps)


def _weight_and_means(data: Dataset, stats: Statistics) -> tuple[Array, Array, Array]:
    xp, coordinates = data.backend.xp, stats.coordinates
    shift = xp.concat([given(coordinates.x_shift), given(coordinates.y_shift)], axis=-1)
    return data.total_weight, shift, xp.concat([stats.mean_x, stats.mean_y], axis=-1)


@kernel
def _in_users_units(data: Dataset, stats: Statistics) -> Summary:
    backend, xp = data.backend, data.backend.xp
    x_scale, y_scale, *_ = stats.coordinates
    weight, shift, mean = _weight_and_means(data, stats)
    factor = given(stats.factor)
    peak = 0 * stats.mean_x if stats.peak is None else stats.peak.mT
    if x_scale is not None and y_scale is not None:
        scale = xp.concat([x_scale, y_scale], axis=-1)
        shift, mean = shift * scale, mean * scale
        factor, peak = factor.scaled(x_scale, y_scale), peak * x_scale
    eps = backend.full((1, 1), data.precision.working_eps)
    return Summary(weight, shift, mean, factor, peak, stored_eps(data), eps)


def stored_eps(data: Dataset) -> Array:
    """Of each feature, as a row."""
    return (data.backend.full((data.dims.n_features, 1), 1) * data.X.input_eps(data.precision)).mT


def statistics_from(
    precision: Precision, summary: Summary, intercept: bool, gram: bool
) -> Statistics:
    """`compute_statistics` without a pass."""
    backend = precision.backend
    sizes = _sizes(precision.backend, summary)
    is_scaled = backend.traced or needs_scales(precision, sizes)
    scales = scales_for(backend, sizes) if is_scaled else Coordinates()
    stats = _statistics(precision, summary, scales, intercept, gram)
    all_vary = not backend.traced and backend.all(given(stats.varies))
    return stats._replace(varies=None) if all_vary else stats


@kernel
def statistics_from_scatter(
    backend: Backend, summary: Summary, intercept: bool, stored_eps: Array
) -> Statistics:
    """About the means themselves, and without scales."""
    assert isinstance(summary.spread, Scatter)
    middle, rest = compensated_sum(summary.shift, summary.mean)
    (middle_x, middle_y), (rest_x, rest_y) = summary.sides(middle), summary.sides(rest)
    share = backend.safe_divide(1.0, summary.weight)
    products, var_y = given(summary.spread.products) * share, summary.spread.squares * share
    coordinates = Coordinates(x_shift=middle_x, y_shift=middle_y)
    if not intercept:
        products, var_y = products + middle_x.mT * middle, var_y + middle_y**2
        coordinates, rest_x, rest_y = Coordinates(), 0 * rest_x, 0 * rest_y
    gram, xy = summary.sides(products)
    var_x = backend.diagonal(gram)
    noise = storage_noise(var_x, middle_x, stored_eps.mT)
    varies = None if not backend.traced and backend.all(var_x > noise) else var_x > noise
    stats = Statistics(coordinates, rest_x, rest_y, var_x, var_y, xy, noise, gram, varies)
    return stats._replace(eps=summary.eps)


@kernel
def _sizes(backend: Backend, summary: Summary) -> tuple[Array, Array]:
    (r, c, rest), (x, y) = summary.factor, summary.sides(summary.shift)
    sides = backend.concat([r, x], -2), backend.concat([c, rest, y], -2)
    return backend.max(backend.xp.abs(sides[0])), backend.max(backend.xp.abs(sides[1]))


@kernel
def _statistics(
    precision: Precision, summary: Summary, scales: Coordinates, intercept: bool, gram: bool
) -> Statistics:
    backend, (r, c, rest) = precision.backend, summary.factor
    (x_shift, y_shift), (mean_x, mean_y) = summary.sides(summary.shift), summary.sides(summary.mean)
    if scales.x_scale is not None:
        r, x_shift, mean_x = [one / scales.x_scale for one in (r, x_shift, mean_x)]
        c, rest, y_shift, mean_y = [one / scales.y_unit for one in (c, rest, y_shift, mean_y)]
    coordinates = scales._replace(x_shift=x_shift, y_shift=y_shift)
    middle = x_shift + mean_x
    if not intercept:  # the means are one more row
        r, c = backend.concat([r, middle], -2), backend.concat([c, y_shift + mean_y], -2)
        coordinates, middle, mean_x, mean_y = scales, 0 * middle, 0 * mean_x, 0 * mean_y
    xx = backend.products.crossprod(r, r) if gram else None
    xy = backend.products.crossprod(r, c)
    var_x = backend.sum(r * r).mT if xx is None else backend.diagonal(xx)
    var_y = backend.sum(c * c) + rest * rest
    noise = storage_noise(var_x, middle, _relevant_eps(precision, summary).mT)
    stats = Statistics(coordinates, mean_x, mean_y, var_x, var_y, xy, noise, xx, var_x > noise)
    return stats._replace(factor=QRFactor(r, c, rest), eps=summary.eps)


def _relevant_eps(precision: Precision, summary: Summary) -> Array:
    """The relative rounding of each feature, less where a rare step makes its variance."""
    backend, xp = precision.backend, precision.backend.xp
    eps = backend.at_least(given(summary.stored_eps), precision.eps)
    size = xp.abs(summary.sides(summary.shift)[0])
    rows = backend.norm(summary.factor.r), given(summary.peak)
    spread, peak = [backend.safe_divide(row, size) for row in rows]
    return eps * xp.sqrt(relevant_share(backend, spread * spread, eps * eps, peak))
