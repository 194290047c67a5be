"""What `torch.func` is doing to a tensor. No public API says, so the private one is used, only here."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _functorch


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_batched(value: Any) -> bool:
    """Whether `vmap` hides an axis of it, at any level of nesting."""
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            return True
        value = _functorch.get_unwrapped(value)
    return False


def is_live(value: Any) -> bool:
    """Whether a derivative may be asked for, in either mode and at any level of nesting."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    if torch.compiler.is_compiling():
        return value.requires_grad or is_transforming()
    while _functorch.is_functorch_wrapped_tensor(value):
        if (value.requires_grad and torch.is_grad_enabled()) or _is_in_forward_mode():
            return True
        value = _functorch.get_unwrapped(value)
    return (value.requires_grad and torch.is_grad_enabled()) or (
        torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def _is_in_forward_mode() -> bool:
    """A tangent of an outer level cannot be seen from within, so any tensor may have one."""
    return any(
        one.key() == _functorch.TransformType.Jvp
        for one in _functorch.get_interpreter_stack() or ()
    )
