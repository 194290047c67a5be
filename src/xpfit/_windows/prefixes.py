"""The moments of every prefix of some rows, and of two disjoint parts together.

Nothing is ever subtracted again, so a row has no effect on a part that does not hold it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import Backend, map_arrays
from xpfit._types import Array, T


class Part(NamedTuple):
    """Of rows z = [x y]. The weight is (..., 1, 1); `centre` is one of the rows, if there are any."""

    weight: Array
    centre: Array
    mean: Array
    #: The centred sums of products of x with z, (..., d, d + k), and of y with itself, (..., 1, k).
    #: In the rooted form they are r and c of a triangle, side by side, and its rest.
    spread: Array
    rest: Array
    #: In the rooted form, a distance that each feature is known to cover, (..., 1, d).
    peak: Array = None
    #: Of a window in the plain form: how far its running sums were taken from their means.
    lever: Array = None

    def squared(self, backend: Backend) -> Part:
        """The plain form of a rooted part."""
        r, c = self.spread[..., : self.spread.shape[-2]], self.spread[..., self.spread.shape[-2] :]
        return Part(*self[:3], r.mT @ self.spread, backend.sum(c * c) + self.rest**2)


def rooted_part(
    backend: Backend, moments: tuple[Array, ...], rows: Array, rests: list[Array], peak: Array
) -> Part:
    """From the weight, centre and mean, and rows whose products are the centred sums."""
    width = peak.shape[-1]
    joint = backend.linalg.qr_r(rows)
    rest = backend.norm(backend.concat([joint[..., width:, width:], *rests], -2))
    return Part(*moments[:3], joint[..., :width, :], rest, peak)  # type: ignore[call-arg]


def join(backend: Backend, first: Part, second: Part) -> Part:
    xp, weight, width = backend.xp, first.weight + second.weight, first.spread.shape[-2]
    share = backend.safe_divide(second.weight, weight)
    gap = (second.centre - first.centre) + (second.mean - first.mean)
    gap = xp.where((first.weight > 0) & (second.weight > 0), gap, 0.0)
    between, heavier = xp.sqrt(first.weight * share) * gap, first.weight >= second.weight
    # The mean stays nearer to the heavier part's centre, and so rounds less about that one.
    centre = xp.where(heavier, first.centre, second.centre)
    pull = xp.where(heavier, share, -backend.safe_divide(first.weight, weight))
    mean = xp.where(heavier, first.mean, second.mean) + pull * gap
    if first.peak is None:
        spread = first.spread + second.spread + between[..., :width].mT * between
        return Part(
            weight, centre, mean, spread, first.rest + second.rest + between[..., width:] ** 2
        )
    peak = xp.maximum(xp.maximum(first.peak, second.peak), xp.abs(gap[..., :width]))
    rows = backend.concat([first.spread, second.spread, between], -2)
    return rooted_part(backend, (weight, centre, mean), rows, [first.rest, second.rest], peak)


def prefixes(backend: Backend, rows: Array, weights: Array, width: int, rooted: bool) -> Part:
    """For rows (blocks, m, p) with `width` features, the parts that end at each: (blocks, m, ...)."""
    xp = backend.xp
    if rooted:
        rows = rows[..., None, :]
        blank = backend.full((*rows.shape[:2], width, rows.shape[-1]), 0, rows.dtype)
        zero = xp.zeros_like(rows)
        singles = Part(weights[..., None], rows, zero, blank, zero[..., width:], zero[..., :width])
        return _scan(backend, singles)
    # Welford's recurrence, as running sums.
    centre = first_present(backend, rows, weights)
    rows, weight = rows - centre, xp.cumulative_sum(weights, axis=1)
    means = xp.cumulative_sum(weights * rows, axis=1) * backend.safe_divide(1.0, weight)
    earlier = shifted(backend, (weight, means))
    surprise = (rows - earlier[1]) * xp.sqrt(backend.safe_divide(weights * earlier[0], weight))
    return Part(
        weight[..., None],
        xp.broadcast_to(centre, rows.shape)[..., None, :],
        means[..., None, :],
        xp.cumulative_sum(surprise[..., :width, None] * surprise[..., None, :], axis=1),
        xp.cumulative_sum(surprise[..., None, width:] ** 2, axis=1),
    )


def first_present(backend: Backend, rows: Array, weights: Array) -> Array:
    """The first row of each block that has a weight, (blocks, 1, p)."""
    present = backend.cast(weights > 0, rows.dtype)
    return backend.gather(rows, backend.xp.argmax(present, axis=1, keepdims=True), 1)


def ends_of_blocks(backend: Backend, of_prefixes: Callable[..., T], *blocks: Array) -> T:
    """For each row of the block that follows, what `of_prefixes` gives for its window's older rows."""
    xp = backend.xp
    backward = of_prefixes(*[xp.flip(array, axis=1) for array in blocks])
    return map_arrays(lambda array: xp.flip(array, axis=1), shifted(backend, backward))


def _scan(backend: Backend, parts: Part) -> Part:
    """Join neighbours, find the prefixes of the pairs, and fill in those between: 2m joins."""
    xp, count = backend.xp, parts.weight.shape[1]
    if count == 1:
        return parts
    padded = map_arrays(
        lambda array: xp.concat([array, 0 * array[:, : count % 2, ...]], axis=1), parts
    )
    even, odd = [map_arrays(lambda array, at=at: array[:, at::2, ...], padded) for at in (0, 1)]
    odd = _scan(backend, join(backend, even, odd))
    even = join(backend, shifted(backend, odd), even)
    return map_arrays(
        lambda a, b: xp.reshape(xp.stack([a, b], axis=2), (a.shape[0], -1, *a.shape[2:]))[
            :, :count, ...
        ],
        even,
        odd,
    )


def shifted(backend: Backend, parts: T) -> T:
    """The parts that end just before each row."""
    xp = backend.xp
    return map_arrays(
        lambda array: xp.concat([xp.zeros_like(array[:, :1, ...]), array[:, :-1, ...]], axis=1),
        parts,
    )
