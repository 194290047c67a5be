"""`xpfit.load`."""

from __future__ import annotations

import os
from typing import Any

from xpfit import _storage
from xpfit._model.result import restore_fit
from xpfit._stats.moments import restore_moments


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `Fit.save` or `Moments.save` wrote. No code in the file is run.

    Parameters
    ----------
    path
        The file.

    Returns
    -------
    Fit or Moments
        With NumPy arrays.

    Raises
    ------
    ValueError
        If the file is damaged, or of a newer format.

    Examples
    --------
    >>> import tempfile, xpfit
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     xpfit.fit([0.0, 1.0], [1.0, 3.0]).save(f"{folder}/line.npz")
    ...     load(f"{folder}/line.npz").coef.round(6)
    array([2.])
    """
    builders: dict[str, _storage.Builder[Any]] = {"fit": restore_fit, "moments": restore_moments}
    return _storage.read(path, builders)
