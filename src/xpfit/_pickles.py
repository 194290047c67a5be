"""Pickles name each class by its module. Those of release 0.1.0 name some that have since moved."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


def _find(module: str, name: str) -> Any:
    return getattr(import_module(f"xpfit.{module}"), name)


class _Tuple:
    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Summary:
    def __new__(cls, weight: Any, shift: Any, mean: Any, factor: Any, *others: Any) -> Any:
        return _find("_stats.moments", "restore_summary")(weight, *shift, *mean, *factor, *others)


_MOVED: dict[tuple[str, str], Callable[[], Any]] = {
    ("_features.design", "Design"): lambda: _find("_data.spec", "ModelSpec"),
    ("_streams.moments", "Moments"): lambda: _find("_stats.moments", "Moments"),
    ("_rows.summary", "Summary"): lambda: _Summary,
    ("_rows.table", "Pair"): lambda: _Tuple,
    ("_rows.triangle", "Triangle"): lambda: _Tuple,
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (find := _MOVED.get((self.__name__.removeprefix("xpfit."), name))) is None:
            raise AttributeError(name)
        return find()


def answer_to_former_names() -> None:
    """Only names within xpfit are taken, and nothing is imported until a pickle asks."""
    for module in ("_rows", "_streams", *[module for module, _ in _MOVED]):
        sys.modules.setdefault(f"xpfit.{module}", _FormerModule(f"xpfit.{module}"))


def renamed(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled result, under their present names."""
    return {"_spec" if name == "_design" else name: value for name, value in state.items()}
