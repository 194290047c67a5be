"""Checks of plain options, made before any work is done."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, but is {int(value):,}.")
    return int(value)


def check_number(name: str, value: Any, *, zero: bool = True, below: float = math.inf) -> float:
    """A real number from zero, which `zero` allows, up to but not including `below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not 0 <= float(value) < below or (value == 0 and not zero):
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {'zero or ' * zero}positive and {upper}, but is {value}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join([repr(choice) for choice in choices])
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}.")
    return value
