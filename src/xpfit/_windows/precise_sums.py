"""The gradient of every window, for iterative refinement, at a fixed cost per row.

A window's gradient is its sums of products times its solution. If the running sums carry twice
the digits of a float, that is as good as a compensated pass over the window's rows.
"""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._linalg.compensated import Split, add, compensated_sum, multiply
from xpfit._types import Array, Index
from xpfit._windows.prefixes import delayed, flattened, suffixes


class Sums(NamedTuple):
    """Weighted sums of the products of [x 1] with [x 1 y], (..., d + 1, d + 1 + k), about `shift`."""

    products: Split
    shift: Array


@kernel
def window_sums(
    backend: Backend,
    rows: Array,
    weights: Array,
    shift: Array,
    n_features: int,
    is_fixed: bool,
    before: Split | None,
) -> Sums:
    """For each row of the blocks (blocks, m, p), the sums of the window that ends there.

    With fixed windows the first block only lends its rows. Otherwise the sums start at `before`.
    """
    xp = backend.xp

    def with_column(part: Array, value: float) -> Array:
        middle = xp.full_like(part[..., :1], value)
        return xp.concat([part[..., :n_features], middle, part[..., n_features:]], axis=-1)

    def running(rows: Array, weights: Array) -> Split:
        head, tail = compensated_sum(rows, -shift)
        z = Split(with_column(head, 1.0), with_column(tail, 0.0))
        left = map_arrays(lambda part: part[..., : n_features + 1], z)
        left = map_arrays(lambda part: part[..., None], multiply(backend, _exact(weights), left))
        return _running_sum(
            backend, multiply(backend, left, map_arrays(lambda part: part[..., None, :], z))
        )

    if is_fixed:
        before = suffixes(backend, running, rows[:-1, ...], weights[:-1, ...])
        rows, weights = rows[1:, ...], weights[1:, ...]
    sums = running(rows, weights)
    sums = sums if before is None else add(sums, before)
    return flattened(backend, Sums(sums, xp.broadcast_to(shift, rows.shape)[..., None, :]))


def gradient(backend: Backend, sums: Sums, coef: Array, offset: Array) -> Array:
    """Of the weighted squares of each window, whose mean row is `offset` from the sums' shift."""
    n_features = coef.shape[-2]
    # The rounding of this intercept moves all residuals alike, and the last line takes that out.
    intercept = offset[..., n_features:] - offset[..., :n_features] @ coef
    theta = backend.xp.concat([coef, intercept], axis=-2)

    def add_column(total: Split, at: Index) -> Split:
        column = Split(*[backend.slice_rows(part.mT, at, 1).mT for part in sums.products])
        return add(total, multiply(backend, column, _exact(backend.slice_rows(theta, at, 1))))

    # The backend's loop, since a compiler would take minutes over many columns one by one.
    targets = map_arrays(lambda part: -part[..., n_features + 1 :], sums.products)
    head, tail = backend.flow.fori_loop(add_column, targets, n_features + 1)
    total = head + tail
    return total[..., :n_features, :] - offset[..., :n_features].mT * total[..., n_features:, :]


def _exact(values: Array) -> Split:
    return Split(values, 0 * values)


def _running_sum(backend: Backend, terms: Split) -> Split:
    """Along the rows of each block. What each addition lost is added up apart."""
    head = backend.xp.cumulative_sum(terms.head, axis=1)
    again, lost = compensated_sum(delayed(backend, head), terms.head)
    return Split(head, backend.xp.cumulative_sum((again - head) + lost + terms.tail, axis=1))
