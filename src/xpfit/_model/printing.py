"""A `Fit` as a table of its parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._model.report import Report, absorbed_note, shown

if TYPE_CHECKING:
    from xpfit._model.result import Fit

#: A fit prints within one screen.
_TARGETS_SHOWN, _ROWS_SHOWN = 6, 16


def as_text(fit: Fit[Any]) -> str:
    """Only its shape, if it is a batch or its values are out of reach."""
    model = fit._model()
    backend, coef = backend_of(fit.coef, model), model.coef
    kind = f"{backend.name} {str(coef.dtype).rpartition('.')[2]}"
    if backend.traced or coef.ndim > 2:
        return f"Fit(coef of shape {tuple(fit.coef.shape)}, {kind})"
    values = np.vstack([backend.to_host(fit.intercept).reshape(1, -1), backend.to_host(coef)])
    names, targets = ["intercept", *fit.feature_names], shown(values.shape[1], _TARGETS_SHOWN)

    def row(at: int | None) -> list[str]:
        if at is None:
            return ["…"] * (1 + len(targets))
        return [names[at], *["…" if k is None else f"{values[at, k]:.6g}" for k in targets]]

    columns = ["coef"] if fit._flat else fit.target_names
    header = ["", *["…" if k is None else columns[k] for k in targets]]
    rows = [row(at) for at in shown(len(names), _ROWS_SHOWN)]
    title = f"Fit: {len(names) - 1} features, {_outcome(fit)}, {kind}"
    return Report(title, header, rows, absorbed_note(fit._spec.absorbed)).text()


def _outcome(fit: Fit[Any]) -> str:
    unit = "epochs" if fit._extras.method is None else "steps"
    how = f"{int(fit.n_iter)} {unit}" if fit.rank is None else f"rank {int(fit.rank)}"
    return how if fit.converged else f"{how}, not converged"
