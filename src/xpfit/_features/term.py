"""What every feature term does."""

from __future__ import annotations

import copy
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

from xpfit._backend import Backend, backend_of
from xpfit._inputs.arrays import as_matrix, read_array, result_dtype
from xpfit._inputs.columns import labels_of
from xpfit._inputs.frames import is_frame, read_frame
from xpfit._inputs.limits import check_size
from xpfit._types import Array

Column = int | str
ColumnList = tuple[Any, ...]


class Term(ABC):
    """A base for columns that are a function of each row's inputs, to pass among `features`.

    A subclass is a frozen dataclass with a field `columns`. Unlike a plain function, it names its
    columns, reads a frame's by name, and is compiled by JAX. A fit with it pickles, but is not saved.

    Attributes
    ----------
    columns
        Names or positions of the inputs that it reads, or none for all.

    Examples
    --------
    >>> import dataclasses, xpfit
    >>> @dataclasses.dataclass(frozen=True)
    ... class Tanh(Term):
    ...     columns: tuple = ()
    ...
    ...     def width(self):
    ...         return len(self.columns)
    ...
    ...     def names(self, inputs):
    ...         return [f"tanh({name})" for name in inputs]
    ...
    ...     def compute(self, backend, inputs):
    ...         return backend.xp.tanh(inputs)
    >>> xpfit.fit([0.0, 1.0, 2.0], [0.0, 1.0, 1.0], features=Tanh()).feature_names
    ['x0', 'tanh(x0)']
    """

    #: Positions, once it is bound.
    columns: ColumnList = ()

    @abstractmethod
    def width(self) -> int:
        """How many columns it adds."""

    @abstractmethod
    def names(self, inputs: Sequence[str]) -> list[str]:
        """The names of those columns, given the names of the ones that it reads."""

    @abstractmethod
    def compute(self, backend: Backend, inputs: Array) -> Array:
        """The added columns from the ones that it reads, both with one column to a row."""

    def build(self, backend: Backend, X: Array) -> Array:
        """The added columns for a block of rows. They are built transposed, which is faster."""
        picked = backend.take_rows(X.mT, backend.from_host(self.columns))
        return self.compute(backend, picked).mT

    def bind(self, names: Sequence[str] | None, count: int) -> Self:
        """This term, with the positions of its columns among `count` inputs."""
        positions = [self.position(column, names, count) for column in self.columns]
        return self.reading(positions or range(count))

    def reading(self, columns: Iterable[Column]) -> Self:
        other = copy.copy(self)
        object.__setattr__(other, "columns", tuple(columns))
        return other

    def __call__(self, X: Any) -> Any:
        """The columns that this term adds to X."""
        backend = backend_of(X)
        schema = None
        if is_frame(X):
            columns = read_frame(X, "X")
            X, schema = columns.to_array(), columns.schema
        X = as_matrix(backend.whole(read_array(backend, X, "X"), "X"))
        if any(field.levels is not None for field in schema or ()):
            raise TypeError("To use a term on a frame with categories, pass it to fit as features.")
        labels = None if schema is None else labels_of(schema)
        bound = self.bind(labels, X.shape[-1])
        request = f"{type(self).__name__} with {bound.width():,} columns"
        check_size(backend, math.prod(X.shape[:-1]) * bound.width(), request, "Lower the degree", 2)
        return bound.build(backend, backend.cast(X, result_dtype(backend, X)))

    def position(self, column: Column, names: Sequence[str] | None, count: int) -> int:
        if not isinstance(column, str):
            return locate_integer(column, names, count, f"{self} reads")
        if names is None:
            raise ValueError(
                f"{self} reads {column!r}, but X has no column names. Give a position."
            )
        if column not in names:
            raise ValueError(f"{self} reads {column!r}, which is not among {list(names)}.")
        return names.index(column)


def locate_integer(column: int, names: Sequence[str] | None, count: int, reader: str) -> int:
    """An integer is a position, or else a name. If it could be either, the caller must say."""
    named = names.index(str(column)) if names and str(column) in names else None
    if not -count <= column < count:
        if named is None:
            raise ValueError(f"{reader} column {column}, but X has {count} columns.")
        return named
    if names and named not in (None, column % count):
        raise ValueError(
            f"{reader} column {column}, which is both a name and a position. Pass {str(column)!r} for "
            f"the column of that name, or {names[column]!r} for the one at that position."
        )
    return column % count


def read_columns(term: str, columns: Any) -> ColumnList:
    """One column, several, or None for all."""
    if columns is None:
        return ()
    listed = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
    for column in (listed := list(listed)):
        if isinstance(column, bool) or not isinstance(column, (str, numbers.Integral)):
            raise TypeError(f"{term} takes columns by name or position, but was given {column!r}.")
    if not listed:
        raise ValueError(f"{term} was given no columns. Leave `columns` out to use them all.")
    return tuple([str(column) if isinstance(column, str) else int(column) for column in listed])
