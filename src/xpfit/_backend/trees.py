"""Nested tuples of arrays: the form of every loop state and kernel argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpfit._types import Array, T


def map_arrays(function: Callable[..., Array], tree: T, *others: T) -> T:
    """Apply `function` to matching arrays of the trees, and keep all else from the first."""
    mapped: Any = tree
    if isinstance(tree, tuple):
        items = [map_arrays(function, *group) for group in zip(tree, *others, strict=True)]
        mapped = tuple(items) if type(tree) is tuple else type(tree)(*items)
    elif tree is not None and is_array(tree):
        mapped = function(tree, *others)
    return mapped  # type: ignore[no-any-return]


def leaves(tree: object) -> list[Any]:
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def is_array(value: object) -> bool:
    if type(value) in (int, float):  # `torch.compile` cannot ask a varying size for attributes
        return False
    # NumPy's dtypes have a shape too, and its scalar types an unbound one.
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)
