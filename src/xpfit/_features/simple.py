"""Terms that are one formula each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xpfit._backend import Backend
from xpfit._features.term import Column, ColumnList, Term, read_columns
from xpfit._inputs.options import check_count
from xpfit._types import Array


@dataclass(frozen=True, init=False)
class Sinusoid(Term):
    """sin(k·x) of each column, for k = 1, then 2, up to `degree`.

    Parameters
    ----------
    degree
        The highest frequency.
    columns
        Positions, or names in a frame. All by default.

    Examples
    --------
    >>> Sinusoid(2)([[0.5]]).round(3)
    array([[0.479, 0.841]])
    """

    degree: int
    columns: ColumnList

    def __init__(self, degree: int, columns: Column | Iterable[Column] | None = None) -> None:
        object.__setattr__(self, "degree", check_count("degree", degree))
        object.__setattr__(self, "columns", read_columns("Sinusoid", columns))

    def width(self) -> int:
        return self.degree * len(self.columns)

    def names(self, inputs: Sequence[str]) -> list[str]:
        multiples = ["", *(f"{k}*" for k in range(2, self.degree + 1))]
        return [f"sin({multiple}{name})" for multiple in multiples for name in inputs]

    def compute(self, backend: Backend, inputs: Array) -> Array:
        multiples = backend.arange(self.degree, inputs.dtype)[:, None, None] + 1
        waves = backend.xp.sin(multiples * inputs[..., None, :, :])
        return backend.xp.reshape(waves, (*inputs.shape[:-2], self.width(), inputs.shape[-1]))


@dataclass(frozen=True, init=False)
class Sqrt(Term):
    """The square root of each column.

    Parameters
    ----------
    *columns
        Positions, or names in a frame. All if none is given.

    Examples
    --------
    >>> Sqrt(1)([[1.0, 9.0]])
    array([[3.]])
    """

    columns: ColumnList

    def __init__(self, *columns: Column) -> None:
        object.__setattr__(self, "columns", read_columns("Sqrt", columns or None))

    def width(self) -> int:
        return len(self.columns)

    def names(self, inputs: Sequence[str]) -> list[str]:
        return [f"sqrt({name})" for name in inputs]

    def compute(self, backend: Backend, inputs: Array) -> Array:
        return backend.xp.sqrt(inputs)


@dataclass(frozen=True, init=False)
class Interaction(Term):
    """The product of some columns. With a categorical one, a product for each of its indicators.

    Parameters
    ----------
    *columns
        Positions, or names in a frame.

    Examples
    --------
    >>> Interaction(0, 1)([[2.0, 3.0]])
    array([[6.]])
    """

    columns: ColumnList

    def __init__(self, *columns: Column) -> None:
        if len(columns) < 2:
            raise ValueError(
                f"Interaction multiplies two or more columns, but was given {columns}."
            )
        object.__setattr__(self, "columns", read_columns("Interaction", columns))

    def width(self) -> int:
        return 1

    def names(self, inputs: Sequence[str]) -> list[str]:
        return ["*".join(inputs)]

    def compute(self, backend: Backend, inputs: Array) -> Array:
        return backend.xp.prod(inputs, axis=-2, keepdims=True)
