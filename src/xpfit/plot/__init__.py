"""Plots on matplotlib. Each takes `ax=`, or makes a new figure, and returns the axes."""

from __future__ import annotations

from xpfit._extras import needs

with needs("matplotlib", "xpfit.plot"):
    from xpfit.plot._diagnostics import costs, qq, residuals
    from xpfit.plot._penalties import path, validation
    from xpfit.plot._rows import data, line

__all__ = ["costs", "data", "line", "path", "qq", "residuals", "validation"]
