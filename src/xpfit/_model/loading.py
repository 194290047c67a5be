"""`xpfit.load`."""

from __future__ import annotations

import os
from typing import Any

from xpfit import _storage
from xpfit._backend import HOST
from xpfit._data.spec import ModelSpec
from xpfit._model.result import SAVED_ARRAYS, Fit, unflatten
from xpfit._stats.moments import restore_moments
from xpfit._types import Array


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
    builders: dict[str, _storage.Builder[Any]] = {"fit": _restore_fit, "moments": restore_moments}
    return _storage.read(path, builders)


def _restore_fit(facts: dict[str, Any], spec: ModelSpec, arrays: dict[str, Array]) -> Fit[Any]:
    static = spec, facts["flat"], facts.get("narrowed", False), facts.get("method")
    present = [HOST.as_result(arrays[name]) for name in SAVED_ARRAYS if name in arrays]
    fit = unflatten(([name in arrays for name in SAVED_ARRAYS], *static), present)
    model = fit._model()
    n_levels = 0 if model.effects is None else model.effects.shape[-2]
    if (
        model.coef.shape[-2] != spec.n_features
        or model.intercept.shape[-1] != model.coef.shape[-1]
        or sum(len(factor.labels) for factor in spec.absorbed) != n_levels
        or not {"cost_history", "n_iter", "converged"} <= set(arrays)
    ):
        raise ValueError("The arrays do not match the columns.")
    return fit
