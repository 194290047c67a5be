"""Results as pytrees, whenever JAX or PyTorch is imported and without importing either."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Any, Any], Any]


def register_pytree(kind: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """`flatten` gives the arrays and a hashable rest; `unflatten` takes the rest and the arrays."""

    def with_jax() -> None:
        sys.modules["jax"].tree_util.register_pytree_node(kind, flatten, unflatten)

    def with_torch() -> None:
        pytree = importlib.import_module("torch.utils._pytree")
        pytree.register_pytree_node(kind, flatten, lambda arrays, rest: unflatten(rest, arrays))

    for name, action in (("jax", with_jax), ("torch", with_torch)):
        if sys.modules.get(name):
            action()
        else:
            sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """Runs an action once a package has loaded. A result can meet `jit` before it meets us again."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path and module.__name__ == name:
                    sys.meta_path.remove(self)
                    self._action()

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec
