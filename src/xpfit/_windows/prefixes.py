"""The summary of every prefix of some rows.

Nothing is ever subtracted again, so a row has no effect on a prefix that does not hold it.
"""

from __future__ import annotations

from collections.abc import Callable

from xpfit._backend import Backend, map_arrays
from xpfit._linalg.qr import QRFactor
from xpfit._stats.summary import Scatter, Summary, merge
from xpfit._types import Array

#: Loops over fewer features than this are too short to be fast.
_FEW_FEATURES = 16


def scatter_prefixes(backend: Backend, n_features: int, rows: Array, weights: Array) -> Summary:
    """For rows [x y], (blocks, m, p), the summaries that end at each: (blocks, m, ...).

    This is `merge` with one row at a time, which is Welford's recurrence, written as running sums.
    """
    xp = backend.xp
    shift = xp.broadcast_to(first_present(backend, rows, weights), rows.shape)
    if n_features < _FEW_FEATURES:
        rows, shift = backend.batch_innermost(rows), backend.batch_innermost(shift)
    rows = rows - shift
    weight = xp.cumulative_sum(weights, axis=1)
    means = xp.cumulative_sum(weights * rows, axis=1) * backend.safe_divide(1.0, weight)
    earlier_weight, earlier_means = delayed(backend, (weight, means))
    gaps = (rows - earlier_means) * xp.sqrt(weights * backend.safe_divide(earlier_weight, weight))
    scatter = Scatter(
        xp.cumulative_sum(gaps[..., :n_features, None] * gaps[..., None, :], axis=1),
        xp.cumulative_sum(gaps[..., None, n_features:] ** 2, axis=1),
    )
    return Summary(weight[..., None], shift[..., None, :], means[..., None, :], scatter)


def qr_prefixes(backend: Backend, n_features: int, rows: Array, weights: Array) -> Summary:
    """The same with QR factors, which have no running sum and so are merged in a parallel scan."""
    zero = backend.xp.zeros_like(rows[..., None, :])
    blank = backend.full((*rows.shape[:2], n_features, rows.shape[-1]), 0)
    factor = QRFactor(blank[..., :n_features], blank[..., n_features:], zero[..., n_features:])
    singles = Summary(weights[..., None], rows[..., None, :], zero, factor, zero[..., :n_features])
    return _scan(backend, singles)


def merged(backend: Backend, first: Summary, second: Summary) -> Summary:
    """`merge`, with a result that has the shapes of its parts."""
    both = merge(backend, first, second)
    if isinstance(both.spread, QRFactor):
        return both._replace(spread=both.spread.reduced(backend))
    return both


def _scan(backend: Backend, parts: Summary) -> Summary:
    """Merge neighbours, find the prefixes of the pairs, and fill in those between: 2m merges."""
    xp, count = backend.xp, parts.weight.shape[1]
    if count == 1:
        return parts

    def interleave(even: Array, odd: Array) -> Array:
        pairs = xp.stack([even, odd], axis=2)
        return xp.reshape(pairs, (even.shape[0], -1, *even.shape[2:]))[:, :count, ...]

    padded = map_arrays(
        lambda array: xp.concat([array, 0 * array[:, : count % 2, ...]], axis=1), parts
    )
    even, odd = [map_arrays(lambda array, at=at: array[:, at::2, ...], padded) for at in (0, 1)]
    odd = _scan(backend, merged(backend, even, odd))
    return map_arrays(interleave, merged(backend, delayed(backend, odd), even), odd)


def first_present(backend: Backend, rows: Array, weights: Array) -> Array:
    """The first row of each block that has a weight, (blocks, 1, p)."""
    return backend.gather(
        rows, backend.xp.argmax(backend.upcast(weights > 0), axis=1, keepdims=True), 1
    )


def suffixes[T](backend: Backend, prefixes: Callable[..., T], *blocks: Array) -> T:
    """For each row of the block that follows, what `prefixes` gives for its window's older rows."""
    xp = backend.xp
    backward = prefixes(*[xp.flip(array, axis=1) for array in blocks])
    return map_arrays(lambda array: xp.flip(array, axis=1), delayed(backend, backward))


def delayed[T](backend: Backend, prefixes: T) -> T:
    """The prefixes that end just before each row."""
    xp = backend.xp
    return map_arrays(
        lambda array: xp.concat([xp.zeros_like(array[:, :1, ...]), array[:, :-1, ...]], axis=1),
        prefixes,
    )


def flattened[T](backend: Backend, tree: T) -> T:
    """From (blocks, m, ...) to one leading axis."""
    return map_arrays(lambda array: backend.xp.reshape(array, (-1, *array.shape[2:])), tree)
