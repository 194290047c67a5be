"""Arithmetic with about twice the digits of a float, from operations that do not round.

For matrix products, each factor is split into a short head on a common grid, and a tail. Heads
multiply and add without rounding, in an ordinary product, and only the small terms with a tail
round. For running sums, a number is a pair of floats, and each operation keeps what it lost.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array, Operand


class Split(NamedTuple):
    """A number as the exact sum of a large and a small float."""

    head: Array
    tail: Array


def compensated_sum(first: Array, *terms: Operand) -> Split:
    """A sum, and what rounding took from it (Knuth's two-sum)."""
    total, lost = first, []
    for term in terms:
        new = total + term
        part = new - total
        lost.append((total - (new - part)) + (term - part))
        total = new
    return Split(total, sum(lost[1:], lost[0]))


def add(first: Split, second: Split) -> Split:
    head, lost = compensated_sum(first.head, second.head)
    return Split(head, lost + (first.tail + second.tail))


def multiply(backend: Backend, left: Split, right: Split) -> Split:
    """Entry by entry. Halves of the digits multiply without rounding (Dekker's product)."""
    (a, a_rest), (b, b_rest) = _halves(backend, left.head), _halves(backend, right.head)
    head, lost = compensated_sum(a * b, a * b_rest + a_rest * b)
    return Split(head, lost + (a_rest * b_rest + (left.head * right.tail + left.tail * right.head)))


def _halves(backend: Backend, number: Array) -> Split:
    """Adding a power of two times a number rounds off its last bits, fused or not."""
    large = number * 2.0 ** (_bits(backend) // 2 + 1)
    head = (number + large) - large
    return Split(head, number - head)


def _bits(backend: Backend) -> int:
    return round(-math.log2(backend.accum_eps))


def head_spacing(backend: Backend, n_terms: int) -> float:
    """Relative to a typical value, so that a sum of this many products of heads is exact."""
    bits = _bits(backend)
    # Longer sums have terms of both signs, and rarely grow to their bound. The length is compared,
    # in steps of four bits, so that `torch.compile` needs few programs for all row counts.
    growth = next((size for size in range(2, bits // 2, 4) if n_terms <= 2**size), bits // 2)
    return float(2.0 ** -((bits - growth) // 2))


def split_at_integers(backend: Backend, values: Array) -> Split:
    head = backend.xp.round(values)
    return Split(head, values - head)


def split_columns(backend: Backend, values: Array, n_terms: int) -> Split:
    """Each column on a grid that suits its largest entry."""
    largest = backend.max(backend.xp.abs(values))
    grid = backend.power_of_two(largest) * (2 * head_spacing(backend, n_terms))
    head, tail = split_at_integers(backend, values / grid)
    return Split(head * grid, tail * grid)
