"""What only `torch.compile` needs. Importing this loads the compiler, which takes a second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="xpfit: lasso and self-stopping descents loop on values. For one graph, pass "
    "solver=BatchGD(learning_rate, epochs)"
)
def run_eagerly(function: Callable[[], Any]) -> Any:
    return function()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def constant(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result at the time of compiling."""
    return function(*arguments)
