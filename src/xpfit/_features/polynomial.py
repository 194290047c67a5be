"""Powers and products of the inputs."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from xpfit._backend import Backend
from xpfit._features.term import Column, ColumnList, Term, read_columns
from xpfit._inputs.arrays import read_host
from xpfit._inputs.options import check_count
from xpfit._types import Array

#: No float tells apart the powers of a column beyond a few dozen.
_HIGHEST_DEGREE = 1000


@dataclass(frozen=True, init=False)
class Polynomial(Term):
    """Every monomial in x − center of degree 2 to `degree`, in scikit-learn's order.

    Parameters
    ----------
    degree
        The highest total degree, at most 1,000.
    columns
        Positions, or names in a frame. All by default.
    center
        A number, or one per column. Near the column's middle, it keeps the powers apart.

    Examples
    --------
    >>> Polynomial(2)([[2.0, 3.0]])
    array([[4., 6., 9.]])
    """

    degree: int
    columns: ColumnList
    center: tuple[float, ...]

    def __init__(
        self,
        degree: int,
        columns: Column | Iterable[Column] | None = None,
        center: float | Iterable[float] = 0,
    ) -> None:
        if isinstance(center, (int, float)):
            centers = [float(center)]
        else:
            centers = read_host(center, "center").astype(float).ravel().tolist()
        if not all(math.isfinite(one) for one in centers):
            raise ValueError(f"center must be finite, but is {center}.")
        object.__setattr__(self, "degree", check_count("degree", degree, most=_HIGHEST_DEGREE))
        object.__setattr__(self, "columns", read_columns("Polynomial", columns))
        object.__setattr__(self, "center", tuple(centers))

    def bind(self, names: Sequence[str] | None, count: int) -> Self:
        bound = super().bind(names, count)
        if len(self.center) not in (1, len(bound.columns)):
            raise ValueError(
                f"center has {len(self.center)} values for {len(bound.columns)} columns. "
                "Give one value, or one per column."
            )
        return bound

    def width(self) -> int:
        count = len(self.columns)
        return math.comb(count + self.degree, count) - count - 1

    def powers(self) -> list[list[int]]:
        """For each of its inputs, where its powers from the second on are among its columns."""
        count = len(self.columns)
        return [
            [
                math.comb(count + power, count)
                - count
                - 1
                - math.comb(count - at + power - 1, power)
                for power in range(2, self.degree + 1)
            ]
            for at in range(count)
        ]

    def names(self, inputs: Sequence[str]) -> list[str]:
        bases = [
            f"({name}{-center:+g})" if center else name
            for name, center in zip(inputs, itertools.cycle(self.center))
        ]
        return [
            "*".join(
                bases[at] + f"^{power}" * (power > 1) for at, power in Counter(factors).items()
            )
            for degree in range(2, self.degree + 1)
            for factors in itertools.combinations_with_replacement(range(len(bases)), degree)
        ]

    def compute(self, backend: Backend, inputs: Array) -> Array:
        if any(self.center):
            inputs = inputs - backend.from_host(self.center, inputs.dtype)[:, None]
        count = len(self.columns)
        levels, sizes = [inputs], [1] * count
        for _ in range(2, self.degree + 1):
            # Input i multiplies those monomials of the degree below that start at i or later.
            sizes = list(itertools.accumulate(sizes[::-1]))[::-1]
            factor = np.repeat(np.arange(count), sizes)
            below = np.concatenate([np.arange(sizes[0] - size, sizes[0]) for size in sizes])
            levels.append(
                backend.take_rows(levels[-1], backend.from_host(below))
                * backend.take_rows(inputs, backend.from_host(factor))
            )
        if self.degree == 2:
            return levels[1]
        return backend.xp.concat(levels[1:] or [inputs[..., :0, :]], axis=-2)
