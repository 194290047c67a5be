"""Type names shared by every layer."""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias, TypeVar

# No static type covers the arrays of all libraries, so the kernels take any.
Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
Operand: TypeAlias = Any
Index: TypeAlias = Any
Merge: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


class Native(Protocol):
    """An array of any library, told from a list or a data frame by its device."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> Any: ...


A = TypeVar("A", bound=Native)
B = TypeVar("B", bound=Native)
T = TypeVar("T")
