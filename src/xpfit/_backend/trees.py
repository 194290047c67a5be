"""Trees of arrays: the form of every loop state and kernel argument.

The branches are tuples, named tuples and `Node`s. Anything else is a leaf.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

from xpfit._backend.pytrees import Pytree, register_pytree


class Node:
    """A base for dataclasses that hold arrays, where a named tuple cannot serve for lack of a base."""

    __match_args__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        register_pytree(Pytree(cls, _flatten, functools.partial(_unflatten, cls)))


def _flatten(node: Node) -> tuple[list[Any], Any]:
    """Whole numbers and text are sizes and settings, which a tracer must leave as they are."""
    fields = _branches(node)
    static = tuple([one if isinstance(one, (int, str)) else None for one in fields])
    return [one for one, fixed in zip(fields, static, strict=True) if fixed is None], static


def _unflatten(kind: type, static: Any, others: Any) -> Any:
    remaining = iter(others)
    return kind(*[next(remaining) if one is None else one for one in static])


def _branches(tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tree
    return [getattr(tree, name) for name in tree.__match_args__]


def map_arrays[T](function: Callable[..., Any], tree: T, *others: T) -> T:
    """Apply `function` to matching arrays of the trees, and keep all else from the first."""
    mapped: Any = tree
    if isinstance(tree, (tuple, Node)):
        if others:
            groups = zip(*map(_branches, (tree, *others)), strict=True)
            items = [map_arrays(function, *group) for group in groups]
        else:
            items = [one if one is None else map_arrays(function, one) for one in _branches(tree)]
        mapped = tuple(items) if type(tree) is tuple else type(mapped)(*items)
    elif tree is not None and is_array(tree):
        mapped = function(tree, *others)
    return mapped  # type: ignore[no-any-return]


def replace_leaf[T](tree: T, old: object, new: object) -> T:
    if not isinstance(tree, (tuple, Node)):
        return new if tree is old else tree  # type: ignore[return-value]
    items = [replace_leaf(branch, old, new) for branch in _branches(tree)]
    return tuple(items) if type(tree) is tuple else type(tree)(*items)  # type: ignore[return-value]


def leaves(tree: object) -> list[Any]:
    if isinstance(tree, (tuple, Node)):
        return [leaf for branch in _branches(tree) for leaf in leaves(branch)]
    return [tree]


def is_array(value: object) -> bool:
    if type(value) in (int, float):  # `torch.compile` cannot ask a varying size for attributes
        return False
    # NumPy's dtypes have a shape too, and its scalar types an unbound one.
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def batch_shape(*matrices: Any) -> tuple[int, ...]:
    """The leading axes that the matrices broadcast to. None counts for nothing."""
    shapes = [tuple(one.shape[:-2]) for one in matrices if one is not None and len(one.shape) > 2]
    if len(shapes) < 2:
        return shapes[0] if shapes else ()
    rank = max([len(shape) for shape in shapes])
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([max(sizes) for sizes in zip(*padded, strict=True)])


def is_shared(matrix: Any, other: Any) -> bool:
    """Whether one matrix serves all the problems of which `other` has several."""
    return math.prod(matrix.shape[:-2]) == 1 < math.prod(other.shape[:-2])
