"""A user's function of X as a term."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from xpfit._backend import Backend
from xpfit._features.term import ColumnList, Term
from xpfit._inputs.arrays import read_array
from xpfit._types import Array

#: Rows that a function is tried on: enough to show whether they affect each other.
PROBE_ROWS = 16


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "function")).strip("<>")


@dataclass(frozen=True)
class Function(Term):
    """`function` maps a matrix of inputs to one value, or one row of values, per row."""

    function: Callable[[Any], Any]
    count: int = 0
    columns: ColumnList = ()
    #: Whether it may hold parameters that derivatives are taken of.
    live: bool = field(default=False, compare=False)
    #: How many earlier functions have its name.
    namesakes: int = 0
    #: Neither cached in a compiled program nor called from another thread.
    opaque: ClassVar[bool] = True

    @property
    def label(self) -> str:
        name = name_of(self.function)
        return f"{name}_{self.namesakes + 1}" if self.namesakes else name

    def width(self) -> int:
        return self.count

    def names(self, inputs: Sequence[str]) -> list[str]:
        return [self.label + f"[{index}]" * (self.count > 1) for index in range(self.count)]

    def compute(self, backend: Backend, inputs: Array) -> Array:
        xp, X = backend.xp, inputs.mT
        rows = xp.reshape(X, (-1, X.shape[-1]))  # so that `X[:, 0]` works for stacks too
        try:
            built = read_array(backend, self.function(rows), f"the result of {self.label}")
        except IndexError as error:
            error.add_note("A feature function gets a plain matrix, even of a frame: use X[:, 0].")
            raise
        if built.ndim not in (1, 2) or built.shape[0] != rows.shape[0]:
            raise ValueError(
                f"The feature function {self.label} gave shape {tuple(built.shape)} for "
                f"{rows.shape[0]} rows. It must give one value, or one row of values, per row."
            )
        return backend.cast(xp.reshape(built, (*X.shape[:-1], -1)), X.dtype).mT

    def probed(self, backend: Backend, X: Array) -> Function:
        """This term with its width, found on a few rows. They must not affect each other."""
        xp, built = backend.xp, self.build(backend, X)
        if not backend.traced and X.shape[-2] > 1:
            last = X.shape[-2] - 1
            alone = backend.concat(
                [self.build(backend, backend.slice_rows(X, at, 1)) for at in (0, last)], -2
            )
            together = backend.take_rows(built, backend.from_host([0, last]))
            allowed = math.sqrt(backend.eps(X.dtype)) * xp.max(
                xp.abs(built), axis=-2, keepdims=True
            )
            if backend.any(
                (xp.abs(alone - together) > allowed) | (xp.isnan(alone) != xp.isnan(together))
            ):
                raise ValueError(
                    f"The feature function {self.label} gives a row different values beside other "
                    "rows. It is called on blocks of rows, so it must treat each row by itself: "
                    "compute any mean or range beforehand."
                )
        return replace(self, count=built.shape[-1], live=backend.may_differentiate(built))
