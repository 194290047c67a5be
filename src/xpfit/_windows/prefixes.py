"""The moments of every prefix of some rows, and of two disjoint parts together.

Nothing is ever subtracted again, so a row has no effect on a part that does not hold it.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._types import Array


class Part(NamedTuple):
    """Of rows z = [x y]. The weight is (..., 1, 1); `centre` is one of the rows, if there are any."""

    weight: Array
    centre: Array
    mean: Array
    #: The centred sums of products or, in the rooted form, their triangular factor.
    spread: Array


def join(backend: Backend, first: Part, second: Part, rooted: bool) -> Part:
    xp, weight = backend.xp, first.weight + second.weight
    share = backend.divide(second.weight, weight)
    centre = xp.where(first.weight > 0, first.centre, second.centre)
    gap = xp.where(second.weight > 0, (second.centre - centre) + (second.mean - first.mean), 0.0)
    between = xp.sqrt(first.weight * share) * gap
    if rooted:
        spread = backend.triangle(backend.join([first.spread, second.spread, between], -2))
    else:
        spread = first.spread + second.spread + between.mT * between
    return Part(weight, centre, first.mean + share * gap, spread)


def prefixes(backend: Backend, rows: Array, weights: Array, rooted: bool) -> Part:
    """For rows (blocks, m, p), the parts that end at each row: (blocks, m, ...)."""
    xp = backend.xp
    if rooted:
        rows = rows[..., None, :]
        blank = backend.full((*rows.shape[:2], rows.shape[-1], rows.shape[-1]), 0, rows.dtype)
        return _scan(backend, Part(weights[..., None], rows, 0 * rows, blank))
    # Welford's recurrence, as running sums.
    centre = backend.gather(
        rows, xp.argmax(backend.cast(weights > 0, rows.dtype), axis=1, keepdims=True), 1
    )
    rows, weight = rows - centre, xp.cumulative_sum(weights, axis=1)
    means = xp.cumulative_sum(weights * rows, axis=1) * backend.divide(1.0, weight)
    earlier = [
        xp.concat([0 * array[:, :1, :], array[:, :-1, :]], axis=1) for array in (weight, means)
    ]
    surprise = (rows - earlier[1]) * xp.sqrt(backend.divide(weights * earlier[0], weight))
    spread = xp.cumulative_sum(surprise[..., :, None] * surprise[..., None, :], axis=1)
    return Part(
        weight[..., None],
        xp.broadcast_to(centre, rows.shape)[..., None, :],
        means[..., None, :],
        spread,
    )


def _scan(backend: Backend, parts: Part) -> Part:
    """Join neighbours, find the prefixes of the pairs, and fill in those between: 2m joins."""
    xp, count = backend.xp, parts.weight.shape[1]
    if count == 1:
        return parts
    padded = map_arrays(
        lambda array: xp.concat([array, 0 * array[:, : count % 2, ...]], axis=1), parts
    )
    even, odd = [map_arrays(lambda array, at=at: array[:, at::2, ...], padded) for at in (0, 1)]
    odd = _scan(backend, join(backend, even, odd, rooted=True))
    even = join(backend, shifted(backend, odd), even, rooted=True)
    return map_arrays(
        lambda a, b: xp.reshape(xp.stack([a, b], axis=2), (a.shape[0], -1, *a.shape[2:]))[
            :, :count, ...
        ],
        even,
        odd,
    )


def shifted(backend: Backend, parts: Part) -> Part:
    """The parts that end just before each row."""
    xp = backend.xp
    return map_arrays(
        lambda array: xp.concat([xp.zeros_like(array[:, :1, ...]), array[:, :-1, ...]], axis=1),
        parts,
    )
