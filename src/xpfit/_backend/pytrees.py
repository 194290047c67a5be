"""Results as pytrees of JAX and PyTorch, without importing either and without an import hook.

A class is registered with the libraries that are imported at the time. The others wait until
`register_with_imported` finds them.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Pytree(NamedTuple):
    kind: type
    #: From an instance to its arrays and a hashable rest, and from the rest and the arrays back.
    flatten: Callable[[Any], tuple[list[Any], Any]]
    unflatten: Callable[[Any, Any], Any]


def _register_with_jax(tree: Pytree) -> None:
    importlib.import_module("jax").tree_util.register_pytree_node(*tree)


def _register_with_torch(tree: Pytree) -> None:
    # `vmap` and `compile` read this registry, which has no public name.
    importlib.import_module("torch.utils._pytree").register_pytree_node(
        tree.kind, tree.flatten, lambda arrays, rest: tree.unflatten(rest, arrays)
    )


_REGISTER = {"jax": _register_with_jax, "torch": _register_with_torch}
_waiting: dict[str, list[Pytree]] = {library: [] for library in _REGISTER}
_lock = threading.RLock()


def register_pytree(tree: Pytree) -> None:
    for trees in _waiting.values():
        trees.append(tree)
    register_with_imported()


def register_with_imported() -> None:
    for library, trees in _waiting.items():
        while trees and sys.modules.get(library):
            with _lock:  # a second registration is an error, and a half-done one is of no use
                if trees:
                    _REGISTER[library](trees[0])
                    del trees[0]
