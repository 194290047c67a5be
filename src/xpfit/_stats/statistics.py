"""The first pass: means, variances and covariances, in coordinates where they keep their digits.

The sums are taken about a guess at the means from a few pilot rows. If the result shows that the
guess was far off, or that squares came near the ends of the type's range, the pass is made again.
A small or a weighted dataset takes its true means first, in a light pass of its own. Problems
that share X then guess one shift from those. Columns that lie about zero anyway are summed as they
are, which spares a copy of each block.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, is_shared, kernel
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset, in_memory
from xpfit._data.faults import raise_on_bad_value
from xpfit._data.source import Block, Source
from xpfit._data.spec import ModelSpec
from xpfit._linalg.factorization import LARGE
from xpfit._linalg.qr import QRFactor
from xpfit._linalg.tolerances import CLEAR_OF_ROUNDING, Precision
from xpfit._stats import rounding
from xpfit._stats.faint import with_rare_steps
from xpfit._types import Array, Operand, given

#: The mean of this many rows is usually within a sixteenth of a deviation of that of all rows.
_PILOT_ROWS = 256
#: With fewer, some of very many columns would miss their mean by a whole deviation.
_FEWEST_PILOT_ROWS = 40
#: Columns lie about zero if their means are within this many deviations of it. Summing them as they
#: are costs a Gram matrix a third of a bit. Variances, which no condition multiplies, can spare two.
_NEAR_FOR_GRAM, _NEAR_FOR_VARIANCES = 0.5, 2.0
#: A large Gram matrix may lose a whole bit: the refinement that this may take costs less than the copy.
_NEAR_FOR_LARGE_GRAM = 1.0


class Statistics(NamedTuple):
    """Weighted averages over the rows, in `coordinates` and in the accumulation dtype.

    Without an intercept the means are zero, and the rest is taken about zero.
    """

    coordinates: Coordinates
    #: What the shifts leave of the means: (..., 1, d) and (..., 1, k).
    mean_x: Array
    mean_y: Array
    #: Variances: (..., d, 1) and (..., 1, k).
    var_x: Array
    var_y: Array
    #: The covariances of the features with the targets, (..., d, k).
    xy: Array
    #: The variance that rounding alone could give each feature, (..., d, 1).
    noise: Array
    #: The covariances of the features, (..., d, d), if the route needs them.
    gram: Array | None = None
    #: Which features vary by more than their noise, or None if all do.
    varies: Array | None = None
    #: How far each feature strays from its mean, (..., d, 1), if any varies faintly enough to ask.
    peak: Array | None = None
    #: The QR factor of the centred rows, if it is at hand.
    factor: QRFactor | None = None
    #: The relative rounding of the sums, if that is not simply that of the working dtype.
    eps: Array | None = None

    @property
    def intercept(self) -> bool:
        return self.coordinates.x_shift is not None

    def std(self, backend: Backend) -> Array:
        """Each feature's population standard deviation, or one of the user's units if it is constant."""
        xp, varies = backend.xp, self.var_x > self.noise
        deviation = xp.sqrt(xp.where(varies, self.var_x, 1.0))
        return xp.where(varies, deviation, 1 / self.coordinates.x_unit)


def compute_statistics(data: Source, spec: ModelSpec, intercept: bool, gram: bool) -> Statistics:
    """Raises on a NaN or an infinity, which shows in the sums and only then is looked for."""
    backend = data.backend
    if backend.traced:
        stats = _under_trace(data, intercept, gram)
    else:
        stats, is_usual = centre_and_measure(data, Coordinates(), intercept, gram, True)
        if backend.all(is_usual):
            return stats
        if backend.any(_is_out_of_range(data, stats)):
            sizes = _sizes(backend.detach(data))
            if any(backend.any(backend.xp.isinf(size)) for size in sizes):
                for part in data.parts():
                    raise_on_bad_value(part, spec)
            if needs_scales(data.meta.precision, sizes):
                stats, _ = centre_and_measure(
                    data, scales_for(backend, sizes), intercept, gram, True
                )
        if not data.dims.is_small and backend.any(_is_off_centre(data.meta.precision, stats)):
            stats, _ = centre_and_measure(data, stats.coordinates, intercept, gram)
    stats = with_rare_steps(data, stats)
    return stats._replace(varies=stats.var_x > stats.noise)


def _under_trace(data: Source, intercept: bool, gram: bool) -> Statistics:
    """Always scaled, since the division costs nothing once it is compiled."""
    backend, fixed = data.backend, data.backend.detach(data)

    def attempt(guess: bool) -> Statistics:
        scales = scales_for(backend, _sizes(fixed.subsample(_PILOT_ROWS) if guess else fixed))
        return centre_and_measure(data, scales, intercept, gram, guess)[0]

    if not backend.can_stop or data.dims.is_small:  # a second attempt could not be skipped
        return attempt(guess=False)
    stats = attempt(guess=True)
    first = backend.detach(stats)
    missed = _is_out_of_range(fixed, first) | _is_off_centre(data.meta.precision, first)
    # Problems that share X share its shift, so they all try again.
    missed = backend.xp.reshape(backend.xp.any(missed), (1, 1))
    return backend.flow.cond(missed, lambda: attempt(guess=False), stats)


@kernel
def centre_and_measure(
    data: Source, scales: Coordinates, intercept: bool, gram: bool, guess: bool = False
) -> tuple[Statistics, Array]:
    """The statistics under these scales, and whether they are usual, and need no closer look.

    With `guess`, the shifts may come from pilot rows, or be shared by all problems.
    """
    backend = data.backend
    coordinates = Coordinates(scales.x_scale, scales.y_scale)
    shares_shift = guess and scales.x_scale is None and _share_weighted_rows(data)
    # The weights could all lie outside the pilot rows. A sparse matrix gives its means as quickly.
    is_exact = data.meta.weights is not None or data.dims.is_small or data.meta.X.is_whole
    has_pilot = guess and not is_exact
    stats = None
    if intercept and gram and _can_join(data):
        stats = _measure_jointly(in_memory(data), coordinates)
    elif intercept:
        pilot = backend.detach(_pilot_rows(data) if has_pilot else data)
        coordinates = _about_means(pilot, coordinates)
        if shares_shift:
            coordinates = _with_one_shift(data, coordinates)
        elif has_pilot and data.dims.is_sparse:
            coordinates = _unshifted_near_zero(pilot, coordinates)
        elif has_pilot:
            stats = _measure_in_place(data, pilot, coordinates, gram)
    stats = stats or measure(data, coordinates, gram)
    # What is left of each variance, beyond rounding and beyond a miss of the pilot rows.
    clear_x, clear_y = stats.var_x - CLEAR_OF_ROUNDING**2 * stats.noise, stats.var_y
    if has_pilot or shares_shift:
        clear_x, clear_y = clear_x - stats.mean_x.mT**2, clear_y - stats.mean_y**2
    xp, (low, high) = backend.xp, data.meta.precision.safe_variances
    is_usual = (xp.minimum(clear_x, clear_y) > low) & (xp.maximum(stats.var_x, stats.var_y) < high)
    return stats, backend.all_per_problem(is_usual)


def _pilot_rows(data: Source) -> Source:
    return data.subsample(min(_PILOT_ROWS, max(_FEWEST_PILOT_ROWS, data.meta.block_rows())))


def _about_means(data: Source, scales: Coordinates) -> Coordinates:
    backend, precision = data.backend, data.meta.precision

    def sums(block: Block) -> tuple[Array, Array]:
        x = block.X.column_moments(backend, block.weights, 1)
        return x, backend.products.column_sums(block.y, block.weights)

    x, y = (data if scales.x_scale is None else data.in_coordinates(scales)).reduce(sums)
    x, y = x / data.n_samples, y / data.n_samples
    if data.meta.has_integer_targets:  # a whole shift, so that subtracting it is exact
        y = backend.xp.round(y * scales.y_unit) / scales.y_unit
    return Coordinates(scales.x_scale, scales.y_scale, precision.rounded(x), precision.rounded(y))


def _share_weighted_rows(data: Source) -> bool:
    """Whether problems with weights of their own share X, which a shift for each would copy."""
    X, weights = data.meta.X, data.meta.weights
    if weights is None or data.dims.is_small or data.backend.traced:
        return False
    return is_shared(X, weights.values)


def _with_one_shift(data: Source, coordinates: Coordinates) -> Coordinates:
    """The mean of their means is a guess at each."""
    means = given(coordinates.x_shift)
    mean = data.backend.xp.mean(means, axis=tuple(range(means.ndim - 2)), keepdims=True)
    return coordinates._replace(x_shift=data.meta.precision.rounded(mean))


def _unshifted_near_zero(pilot: Source, coordinates: Coordinates) -> Coordinates:
    """For a rare entry, zero is a better guess than the mean of a few rows."""
    backend, shift = pilot.backend, given(coordinates.x_shift)
    rows = pilot.in_coordinates(coordinates)
    variance = rows.reduce(lambda block: block.X.column_moments(backend, None, 2)) / pilot.n_samples
    is_near = shift * shift <= _NEAR_FOR_GRAM**2 * variance
    return coordinates._replace(x_shift=backend.xp.where(is_near, 0.0, shift))


def _measure_in_place(
    data: Source, pilot: Source, coordinates: Coordinates, gram: bool
) -> Statistics | None:
    """None unless the columns lie about zero. The pilot rows guess that, and all rows confirm it."""
    backend, shift = data.backend, given(coordinates.x_shift)
    # A compiler makes no copy, and a GPU would rather make one than wait for the answer.
    if (
        backend.traced
        or not backend.on_cpu
        or data.dims.is_sharded
        or coordinates.x_scale is not None
    ):
        return None
    is_large = gram and data.dims.n_features > LARGE
    near = _NEAR_FOR_LARGE_GRAM if is_large else _NEAR_FOR_GRAM if gram else _NEAR_FOR_VARIANCES
    squares = pilot.reduce(lambda block: block.X.column_moments(backend, None, 2)) / pilot.n_samples
    if not backend.all(shift * shift <= near**2 * (squares - shift * shift)):
        return None
    stats = measure(data, coordinates._replace(shifts_afterwards=True), gram)
    squared_means = (shift + stats.mean_x).mT ** 2
    if not backend.all(squared_means <= 2 * near**2 * stats.var_x):
        return None
    if is_large:  # its sums have rounded in proportion to the uncentred squares
        eps = data.meta.precision.working_eps if stats.eps is None else stats.eps
        offsets = backend.max(backend.safe_divide(squared_means, stats.var_x))
        stats = stats._replace(eps=eps * (1 + offsets))
    return stats._replace(coordinates=coordinates)


class _Sums(NamedTuple):
    #: The Gram matrix, or only its diagonal, as a row.
    xx: Array
    xy: Array
    yy: Array
    #: With an intercept.
    x: Array | None
    y: Array | None
    #: In float32, the largest square of y in each block.
    peaks: Array | None
    #: The roundings that repeated values or long sums cause, where they matter, times the rows.
    repeats: Array | None = None


@kernel
def measure(data: Source, coordinates: Coordinates, gram: bool) -> Statistics:
    """The statistics about shifts that are near the means."""
    backend, precision = data.backend, data.meta.precision
    xx, xy, yy, mean_x, mean_y, peaks, repeats = _averages(data, coordinates, gram)
    roundings = None if peaks is None else rounding.from_dominance(backend, peaks, yy)
    if repeats is not None:
        roundings = repeats if roundings is None else roundings + repeats
    eps = None if roundings is None else precision.working_eps * (1 + backend.detach(roundings))
    if mean_x is None or mean_y is None:
        mean_x, mean_y = [backend.xp.zeros_like(part[..., :1, :]) for part in (xx, yy)]
    else:
        xy, yy = xy - mean_x.mT * mean_y, yy - mean_y * mean_y
        mean_x = mean_x - coordinates.x_origin if coordinates.shifts_afterwards else mean_x
    var_x = backend.diagonal(xx) if gram else xx.mT
    noise = storage_noise(var_x, mean_x + coordinates.x_origin, data.meta.X.input_eps(precision))
    stats = Statistics(coordinates, mean_x, mean_y, var_x, yy, xy, noise, xx if gram else None)
    return stats if eps is None else stats._replace(eps=eps)


def storage_noise(variance: Array, mean: Array, eps: Operand) -> Array:
    """The variance that a relative rounding of `eps` gives each column."""
    return (variance + mean.mT**2) * eps**2


def _can_join(data: Source) -> bool:
    """Several targets would need their products with each other, and integers and float32 more care."""
    if type(data) is not Dataset or not data.dims.is_small or data.precision.is_float32:
        return False
    return data.dims.n_targets == 1 and not data.dims.batch and not data.has_integer_targets


def _measure_jointly(data: Dataset, scales: Coordinates) -> Statistics:
    """Both passes on [x y] as one matrix, where their calls would take longer than their work."""
    backend, products, count = data.backend, data.backend.products, data.n_samples
    block = (data if scales.x_scale is None else data.in_coordinates(scales)).block()
    joint = backend.xp.concat([block.x, block.y], axis=-1)
    shift = backend.detach(products.column_sums(joint, block.weights) / count)
    joint = joint - shift
    mean = products.column_sums(joint, block.weights) / count
    both = products.covariances(products.crossprod(joint, block.weighted(joint)), count, mean)
    gram, xy, var_y = both[:-1, :-1], both[:-1, -1:], both[-1:, -1:]
    coordinates = Coordinates(scales.x_scale, scales.y_scale, shift[:, :-1], shift[:, -1:])
    var_x = backend.diagonal(gram)
    noise = storage_noise(var_x, shift[:, :-1], data.X.input_eps(data.precision))
    return Statistics(coordinates, mean[:, :-1], mean[:, -1:], var_x, var_y, xy, noise, gram)


def _as_read(data: Source, coordinates: Coordinates) -> Source:
    in_place = coordinates.shifts_afterwards
    return data.in_coordinates(coordinates._replace(x_shift=None) if in_place else coordinates)


def _averages(data: Source, coordinates: Coordinates, gram: bool) -> _Sums:
    """The pass itself. Only xx is already about the means."""
    backend, products, n_samples = data.backend, data.backend.products, data.n_samples
    intercept, is_float32 = coordinates.x_shift is not None, data.meta.precision.is_float32

    def sums(block: Block) -> _Sums:
        X, y, weights = block.X, block.y, block.weights
        weighted_y = block.weighted(y)
        return _Sums(
            X.gram(backend, weights) if gram else X.column_moments(backend, weights, 2),
            X.rmatvec(backend, weighted_y),
            products.column_dots(weighted_y, y),
            X.column_moments(backend, weights, 1) if intercept else None,
            products.column_sums(y, weights) if intercept else None,
            backend.upcast(backend.max(weighted_y * y)) if is_float32 else None,
            X.shape[-2] * rounding.from_long_sums(block) if gram and data.dims.is_sparse else None,
        )

    # Float64 can spare the roundings of repeated values, unless many columns add them up.
    minds_repeats = gram and not data.dims.is_small and (is_float32 or data.dims.n_features > LARGE)

    def of_part(part: Dataset) -> _Sums:
        totals = part.reduce(sums, gram=gram)
        if not minds_repeats or part.dims.is_sparse:
            return totals
        return totals._replace(repeats=part.dims.n_rows * rounding.from_repeats(part))

    xx, xy, yy, *optional, repeats = _as_read(data, coordinates).combine(of_part)
    x, y, peaks = [None if total is None else total / n_samples for total in optional]
    repeats = None if repeats is None else repeats / data.dims.n_rows
    if gram:
        xx = products.covariances(products.mirror(xx, data.dims.n_rows), n_samples, x)
    else:
        xx = xx / n_samples if x is None else xx / n_samples - x * x
    return _Sums(xx, xy / n_samples, yy / n_samples, x, y, peaks, repeats)


# The range of the squares


@kernel
def _is_out_of_range(data: Source, stats: Statistics) -> Array:
    """False where every variance is safe, or small only because its column is constant."""
    backend, precision = data.backend, data.meta.precision
    low, high = precision.safe_variances
    squares_x = stats.noise / data.meta.X.input_eps(precision) ** 2
    squares_y = stats.var_y + stats.coordinates.y_origin**2
    x, y = [backend.all_per_problem((one > low) & (one < high)) for one in (squares_x, squares_y)]
    return ~(x & y)


@kernel
def _sizes(data: Source) -> tuple[Array, Array]:
    """The largest magnitude of each feature and target."""
    return data.reduce(
        lambda block: (block.X.largest(block.backend, block.weights), block.largest(block.y)),
        data.backend.xp.maximum,
    )


def needs_scales(precision: Precision, sizes: tuple[Array, Array]) -> bool:
    """Whether columns of these magnitudes have squares near the ends of the type's range."""
    low, high = [math.sqrt(limit) for limit in precision.safe_variances]
    any_true = precision.backend.any
    return any(any_true((size > high / 2) | ((size > 0) & (size < low * 2))) for size in sizes)


def scales_for(backend: Backend, sizes: tuple[Array, Array]) -> Coordinates:
    x, y = [backend.upcast(backend.power_of_two(size)) for size in sizes]
    return Coordinates(x, y)


@kernel
def _is_off_centre(precision: Precision, stats: Statistics) -> Array:
    """Whether the pilot rows missed a mean by so much that the sums about their guess cancel."""
    backend, coordinates = precision.backend, stats.coordinates
    # No shift comes nearer to the mean than its own rounding, nor a whole one nearer than a half,
    # which is within two deviations of all but the rarest counts.
    rounding = CLEAR_OF_ROUNDING * precision.working_eps
    near_x = stats.mean_x**2 <= stats.var_x.mT + (rounding * coordinates.x_origin) ** 2
    near_y = stats.mean_y**2 <= 2**2 * stats.var_y + (rounding * coordinates.y_origin) ** 2
    return ~(backend.all_per_problem(near_x) & backend.all_per_problem(near_y)) & stats.intercept


def feature_moments(data: Source, spec: ModelSpec) -> tuple[Array, Array, Array]:
    """Each feature's mean, variance and standard deviation, as rows, in the user's units."""
    stats = compute_statistics(data, spec, intercept=True, gram=False)
    unit = stats.coordinates.x_unit
    mean = given(stats.coordinates.x_shift) + stats.mean_x
    deviation = stats.std(data.backend)
    return (mean.mT * unit).mT, (stats.var_x * unit * unit).mT, (deviation * unit).mT
