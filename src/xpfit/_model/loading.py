"""`xpfit.load`."""

from __future__ import annotations

import os
from typing import Any

from xpfit import _storage
from xpfit._model.result import restore_fit
from xpfit._streams.moments import restore_moments


def load(path: str | os.PathLike[str]) -> Any:
    """The `Fit` or `Moments` that `save` wrote, with NumPy arrays. No code in the file is run."""
    builders: dict[str, _storage.Builder[Any]] = {"fit": restore_fit, "moments": restore_moments}
    return _storage.read(path, builders)
