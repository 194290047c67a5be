"""Rows reduced to a size that does not depend on their number, and the one way to merge them.

For disjoint parts with weights w₁ and w₂, whose means are δ apart, the centred sums of products are

    S = S₁ + S₂ + w₁·w₂ / (w₁ + w₂) · δᵀδ.

Nothing is subtracted, so nothing cancels. In the form of a QR factor, the three terms are rows that
are stacked. Chunks, shards, folds, windows and online updates all merge here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._linalg.compensated import compensated_sum
from xpfit._linalg.qr import QRFactor
from xpfit._linalg.tolerances import Goal, Precision
from xpfit._types import Array, given


class Scatter(NamedTuple):
    """Centred sums: of x with [x y], (..., d, d + k), and of each y with itself, (..., 1, k).

    Without the first, it holds only the sums of squares of its columns.
    """

    products: Array | None
    squares: Array


class Summary(NamedTuple):
    """Of rows [x y], in the user's units and the accumulation dtype. Its weight may be zero."""

    #: The sum of the weights, (..., 1, 1).
    weight: Array
    #: The means, (..., 1, d + k), as a point near them and the rest.
    shift: Array
    mean: Array
    #: A QR factor is of the covariances, and keeps the digits that sums of products lose.
    spread: QRFactor | Scatter
    #: A distance that each feature is known to cover, and the relative rounding it was stored with.
    peak: Array | None = None
    stored_eps: Array | None = None
    #: The relative rounding of the coarsest sums that went into it, (1, 1).
    eps: Array | None = None

    @property
    def factor(self) -> QRFactor:
        assert isinstance(self.spread, QRFactor)
        return self.spread

    def sides(self, row: Array) -> tuple[Array, Array]:
        """The features' and the targets' part of `shift` or `mean`."""
        n_targets = self.spread[-1].shape[-1]
        return row[..., :-n_targets], row[..., -n_targets:]

    def recentred(self) -> Summary:
        """With the shift as near to the means as a float can be."""
        shift, mean = compensated_sum(self.shift, self.mean)
        return self._replace(shift=shift, mean=mean)

    def as_scatter(self, backend: Backend) -> Summary:
        r, c, rest = self.factor
        products = r.mT @ backend.xp.concat([r, c], axis=-1)
        scatter = Scatter(self.weight * products, self.weight * (backend.sum(c * c) + rest * rest))
        return Summary(self.weight, self.shift, self.mean, scatter)


def merge(backend: Backend, first: Summary, second: Summary) -> Summary:
    """Of the rows of both. A QR factor comes back as a stack of rows, yet to be reduced."""
    xp, weight = backend.xp, first.weight + second.weight
    divisor = xp.where(weight > 0, weight, 1.0)
    shares = first.weight / divisor, second.weight / divisor
    gap = (second.shift - first.shift) + (second.mean - first.mean)
    gap = xp.where(shares[0] * shares[1] > 0, gap, 0.0)
    # The mean stays nearer to the heavier part's shift, and so rounds less about that one.
    is_heavier = first.weight >= second.weight
    shift = xp.where(is_heavier, first.shift, second.shift)
    mean = xp.where(is_heavier, first.mean, second.mean)
    mean = mean + xp.where(is_heavier, shares[1], -shares[0]) * gap
    if isinstance(first.spread, Scatter) and isinstance(second.spread, Scatter):
        between = xp.sqrt(first.weight * shares[1]) * gap
        spread = _added(first, first.spread, second.spread, between)
        return Summary(
            weight, shift, mean, spread, eps=map_arrays(xp.maximum, first.eps, second.eps)
        )

    roots = [xp.sqrt(share) for share in shares]
    one = first.factor.scaled(roots[0], roots[0])
    two = second.factor.scaled(roots[1], roots[1])
    between_x, between_y = first.sides(roots[0] * roots[1] * gap)
    r = backend.concat([one.r, two.r, between_x], -2)
    c = backend.concat([one.c, two.c, between_y], -2)
    peak, stored_eps, eps = map_arrays(
        xp.maximum, *[(part.peak, part.stored_eps, part.eps) for part in (first, second)]
    )
    peak = xp.maximum(given(peak), xp.abs(first.sides(gap)[0]))
    factor = QRFactor(r, c, xp.hypot(one.rest, two.rest))
    return Summary(weight, shift, mean, factor, peak, stored_eps, eps)


def _added(like: Summary, first: Scatter, second: Scatter, between: Array) -> Scatter:
    between_x, between_y = like.sides(between)
    squares = first.squares + second.squares + between_y * between_y
    if first.products is None:
        return Scatter(None, squares)
    products = between_x.mT * between + first.products
    products += given(second.products)
    return Scatter(products, squares)


def merge_all(backend: Backend, parts: Sequence[Summary], goal: Goal = "result") -> Summary:
    """Of single problems. If they have QR factors, one reduction serves them all."""
    tolerance = Precision(backend, backend.accum_dtype, backend.accum_dtype, goal).tolerance
    return parts[0] if len(parts) == 1 else _merge_all(backend, tuple(parts), tolerance)


@kernel
def _merge_all(backend: Backend, parts: tuple[Summary, ...], tolerance: float) -> Summary:
    total = _pairwise(backend, parts).recentred()
    if isinstance(factor := total.spread, QRFactor) and factor.r.shape[0] > factor.r.shape[1]:
        return total._replace(spread=factor.reduced_quickly(backend, tolerance))
    return total


def _pairwise(backend: Backend, parts: tuple[Summary, ...]) -> Summary:
    """By halves, so that no row is copied more than a few times."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return merge(backend, _pairwise(backend, parts[:half]), _pairwise(backend, parts[half:]))
