"""Columns whose variance is as small as rounding: constants, and those with a few large steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xpfit._backend import Backend, kernel
from xpfit._data.source import Source
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, Precision
from xpfit._types import Array, given

if TYPE_CHECKING:
    from xpfit._stats.statistics import Statistics


def is_faint(variance: Array, noise: Array) -> Array:
    return (variance > 0) & (variance < CLEAR_OF_ROUNDING**2 * noise)


def with_rare_steps(data: Source, stats: Statistics) -> Statistics:
    """A variance below that of rounding may come from a few large steps, which only rows show."""
    backend = data.backend
    variance, noise = backend.detach((stats.var_x, stats.noise))
    faint = is_faint(variance, noise)
    peak = backend.flow.cond(
        backend.any_per_problem(faint), lambda: _peaks(*backend.detach((data, stats))), 0 * variance
    )
    stats = stats._replace(noise=noise * relevant_share(backend, variance, noise, peak), peak=peak)
    rest = backend.xp.abs(backend.detach(stats.mean_x.mT))
    # All rows of a constant column are equally far from its shift, but for the rounding of their mean.
    is_level = faint & (peak < data.meta.precision.working_eps**0.5 * rest)
    is_constant = (variance <= 0) | is_level
    if not stats.intercept or not (backend.traced or backend.any(is_constant)):
        return stats
    return _with_exact_constants(data.meta.precision, stats, is_constant)


@kernel
def _with_exact_constants(
    precision: Precision, stats: Statistics, is_constant: Array
) -> Statistics:
    """Their covariances are rounding, which a faint l2 would turn into a coefficient."""
    backend, xp, shift = precision.backend, precision.backend.xp, given(stats.coordinates.x_shift)

    def cleared(values: Array, mask: Array) -> Array:
        return values - xp.where(mask, backend.detach(values), 0.0)  # its derivative stays

    exact = precision.rounded(shift + backend.detach(stats.mean_x))
    return stats._replace(
        coordinates=stats.coordinates._replace(x_shift=xp.where(is_constant.mT, exact, shift)),
        mean_x=cleared(stats.mean_x, is_constant.mT),
        var_x=cleared(stats.var_x, is_constant),
        xy=cleared(stats.xy, is_constant),
        noise=cleared(stats.noise, is_constant),
        gram=None if stats.gram is None else cleared(stats.gram, is_constant | is_constant.mT),
    )


def relevant_share(backend: Backend, variance: Array, noise: Array, peak: Array) -> Array:
    """The share of `noise` that matters: where few rows hold a column's variance, only theirs."""
    xp = backend.xp
    rare = is_faint(variance, noise) & (peak * peak > CLEAR_OF_ROUNDING**2 * noise)
    return xp.where(rare, variance / xp.where(rare, peak * peak, 1.0), 1.0)


@kernel
def _peaks(data: Source, stats: Statistics) -> Array:
    backend = data.backend
    rows = data.without_targets().in_coordinates(stats.coordinates)
    largest = rows.reduce(
        lambda block: block.X.centred(backend, None, stats.mean_x).largest(backend, block.weights),
        backend.xp.maximum,
    )
    return backend.upcast(largest).mT
