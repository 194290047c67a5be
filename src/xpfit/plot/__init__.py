"""Plots on matplotlib. Each takes `ax=`, or makes a new figure, and returns the axes."""

from __future__ import annotations

from xpfit._extras import needs

with needs("matplotlib", "xpfit.plot"):
    from xpfit.plot._descents import contours, costs
    from xpfit.plot._diagnostics import qq, residuals
    from xpfit.plot._penalties import path, validation
    from xpfit.plot._rows import data, line

__all__ = ["contours", "costs", "data", "line", "path", "qq", "residuals", "validation"]
