"""Iterative refinement of every window at a fixed cost per row.

A window's gradient is its sums of products times its solution. If the running sums carry twice
the digits of a float, that is as good as a precise pass over the window's rows.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._rows.doubled import compensated_sum
from xpfit._types import Array
from xpfit._windows.prefixes import ends_of_blocks, shifted


class Double(NamedTuple):
    """A number as the sum of a large and a small float."""

    high: Array
    low: Array


class Sums(NamedTuple):
    """Weighted sums of the products of [x 1] with [x 1 y], (..., d + 1, d + 1 + k), about a row."""

    products: Double
    centre: Array


@kernel
def window_sums(
    backend: Backend,
    rows: Array,
    weights: Array,
    centre: Array,
    width: int,
    fixed: bool,
    before: Double | None,
) -> Sums:
    """For each row of the blocks (blocks, m, p), the sums of the window that ends there.

    With `fixed` windows the first block only lends its rows. Otherwise the sums start at `before`.
    """
    xp = backend.xp

    def running(rows: Array, weights: Array) -> Double:
        high, low = compensated_sum([rows, -centre])
        ones = xp.ones_like(high[..., :1])
        z = Double(
            *[
                xp.concat([part[..., :width], one, part[..., width:]], axis=-1)
                for part, one in ((high, ones), (low, 0 * ones))
            ]
        )
        weighted = _times(
            backend, Double(weights, 0.0), map_arrays(lambda part: part[..., : width + 1], z)
        )
        columns = map_arrays(lambda part: part[..., None], weighted)
        return _running_sum(
            backend, _times(backend, columns, map_arrays(lambda part: part[..., None, :], z))
        )

    if fixed:
        before = ends_of_blocks(backend, running, rows[:-1, ...], weights[:-1, ...])
        rows, weights = rows[1:, ...], weights[1:, ...]
    sums = running(rows, weights)
    sums = sums if before is None else _sum([sums, before])
    found = Sums(sums, xp.broadcast_to(centre, rows.shape)[..., None, :])
    return map_arrays(lambda array: xp.reshape(array, (-1, *array.shape[2:])), found)


def gradient(backend: Backend, sums: Sums, coef: Array, offset: Array) -> Array:
    """Of the weighted squares of each window, whose mean row is `offset` from the sums' centre."""
    xp, width = backend.xp, coef.shape[-2]
    # The rounding of this level moves all residuals alike, and the last line takes that out.
    level = offset[..., width:] - offset[..., :width] @ coef
    theta = xp.concat([coef, level], axis=-2)

    def add_column(total: Double, at: Any) -> Double:
        column = Double(*[backend.slice_rows(part.mT, at, 1).mT for part in sums.products])
        return _sum([total, _times(backend, column, Double(backend.slice_rows(theta, at, 1), 0.0))])

    # The backend's loop, since a compiler would take minutes over many columns one by one.
    targets = map_arrays(lambda part: -part[..., width + 1 :], sums.products)
    high, low = backend.flow.fori_loop(add_column, targets, width + 1)
    total = high + low
    return total[..., :width, :] - offset[..., :width].mT * total[..., width:, :]


def _times(backend: Backend, left: Double, right: Double) -> Double:
    """Halves multiply without rounding."""
    (a, a_rest), (b, b_rest) = _halves(backend, left.high), _halves(backend, right.high)
    high, lost = compensated_sum([a * b, a * b_rest + a_rest * b])
    return Double(high, lost + (a_rest * b_rest + (left.high * right.low + left.low * right.high)))


def _halves(backend: Backend, number: Array) -> tuple[Array, Array]:
    """Adding a power of two times a number rounds off its last bits, fused or not."""
    large = number * 2.0 ** (-math.log2(backend.accum_eps) // 2 + 1)
    head = (number + large) - large
    return head, number - head


def _sum(terms: list[Double]) -> Double:
    high, lost = compensated_sum([term.high for term in terms])
    return Double(high, lost + sum(term.low for term in terms))


def _running_sum(backend: Backend, terms: Double) -> Double:
    """Along the rows of each block. What each addition lost is added up apart."""
    high = backend.xp.cumulative_sum(terms.high, axis=1)
    again, lost = compensated_sum([shifted(backend, high), terms.high])
    high_low = (again - high) + lost + terms.low
    return Double(high, backend.xp.cumulative_sum(high_low, axis=1))
