"""An `Inference` as a table for each target."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._inference.wald import parameter_rows
from xpfit._inference.whitening import NULL_ROUNDINGS
from xpfit._inputs.columns import reference_labels
from xpfit._model.report import MOST_ROWS, Report, shown
from xpfit._types import HostArray

if TYPE_CHECKING:
    from xpfit._inference.result import Inference

COLUMNS = ("estimate", "stderr", "t", "p", "low", "high")
_FORMATS = (".5g", ".4g", ".2f", ".2g", ".4g", ".4g")
#: Each target has a table of its own, so only the first few are printed. So are long lists.
_TARGETS_SHOWN, _NAMES_SHOWN = 4, 12
#: Parameters depend on each other if their parts of the null space have a cosine above this.
_LINKED = 1e-4
_NO_F = "There is no F, since the covariance of the slopes is not positive definite."


def cells_of(table: Inference[Any], level: float) -> HostArray:
    """(names, targets, `COLUMNS`)."""
    to_host, shape = backend_of(table.params).to_host, (len(table.names), len(table.target_names))
    arrays = table.params, table.stderr, table.tvalues, table.pvalues
    columns = [to_host(array).reshape(*shape, 1) for array in arrays]
    return np.concatenate([*columns, to_host(table.conf_int(level)).reshape(*shape, 2)], axis=-1)


def reports(table: Inference[Any], is_whole: bool) -> list[Report]:
    """Unless it `is_whole`, long ones leave out their middle."""
    cells, found = cells_of(table, 0.95), []
    most_targets, most_rows, most_names = (
        [sys.maxsize] * 3 if is_whole else [_TARGETS_SHOWN, MOST_ROWS, _NAMES_SHOWN]
    )
    tables, names = table._tables(), table.target_names
    is_cut = len(cells) > most_rows or len(names) > most_targets
    on_columns = functools.cache(lambda own: _on_columns(own, most_names))
    for target, (own, at_own) in enumerate(tables[:most_targets]):
        rows = [
            ["…"] * (1 + len(COLUMNS))
            if at is None
            else [table.names[at], *map(format, cells[at, target], _FORMATS)]
            for at in shown(len(cells), most_rows)
        ]
        notes = [*_overall(own, at_own), *own._notes, *on_columns(own)]
        notes += ["summary() has all parameters and targets."] * is_cut
        has_gaps = bool(np.isnan(cells[:, target, :2]).any())
        notes += ["nan marks what the data does not determine."] * has_gaps
        notes += [_NO_F] * _lacks_f(own, at_own)
        which = "" if table.fit._flat else f" ({target + 1} of {len(names)})"
        sizes = f"{own.nobs:,} rows, {own.df_resid:,} residual df"
        title = f"Least squares of {names[target]}{which}: {sizes}, {table.cov_type} errors"
        found.append(Report(title, ["", *COLUMNS[:4], "2.5%", "97.5%"], rows, notes))
    return found


def _overall(table: Inference[Any], target: int) -> list[str]:
    def of(*arrays: Any) -> list[float]:
        return [backend_of(array).to_host(array).reshape(-1)[target] for array in arrays]

    fit = of(table.sigma, table.r2, table.adj_r2, table.fvalue, table.f_pvalue)
    likelihood = of(table.log_likelihood, table.aic, table.bic)
    return [
        "σ {:.4g}, R² {:.4f}, adjusted R² {:.4f}, F {:.4g} (p {:.2g})".format(*fit),
        "log-likelihood {:.6g}, AIC {:.6g}, BIC {:.6g}".format(*likelihood),
        *([] if table.within_r2 is None else [f"within R² {of(table.within_r2)[0]:.4f}"]),
    ]


def _lacks_f(table: Inference[Any], target: int) -> bool:
    f = backend_of(table.fvalue).to_host(table.fvalue).reshape(-1)[target]
    return bool(np.isnan(f)) and table.df_model > 0 and table.df_resid > 0


def _on_columns(table: Inference[Any], most: int) -> list[str]:
    def listed(names: list[str]) -> str:
        return ", ".join("…" if at is None else names[at] for at in shown(len(names), most))

    params = backend_of(table.params).to_host(table.params)
    is_unknown = np.isnan(params if table.fit._flat else params[:, 0])
    references = reference_labels(table.fit._spec.schema or ())
    notes = [f"Reference levels: {listed(references)}"] if references else []
    groups = _dependences(table, is_unknown) if is_unknown.any() else []
    for group in groups[:most]:
        names = [table.names[at] for at in group]
        if len(names) > 1:
            notes.append(f"Not identified, since they depend on each other: {listed(names)}")
        elif table.within_r2 is None:  # or else the factors explain it, as another note says
            notes.append(f"Not identified, since it is zero in every row: {names[0]}")
    return notes


def _dependences(table: Inference[Any], is_unknown: HostArray) -> list[list[int]]:
    """Sets of parameters that can move together without changing the fit. The intercept links none."""
    from scipy.sparse.csgraph import connected_components  # noqa: PLC0415 (slow to import)

    whitening, coordinates = table._uncertainty.whitening, table._uncertainty.coordinates
    backend = backend_of(whitening.root)
    if whitening.null is None or whitening.fixed is None:
        return []
    x, ones, _ = parameter_rows(backend, coordinates, whitening.root.shape[-2])
    offsets, u = x - ones * whitening.mean_x, whitening.rows(backend, x, ones)
    along = offsets @ whitening.null
    length = backend.norm(along.mT).mT
    length = backend.xp.where(length**2 > NULL_ROUNDINGS * backend.sum(u * u, -1), length, 0.0)
    on_constants = backend.upcast(offsets * whitening.fixed.mT != 0)
    parts = backend.concat([backend.safe_divide(along, length), on_constants], -1)
    parts = backend.to_host(parts)[is_unknown]
    is_linked, unknown = np.abs(parts @ parts.T) > _LINKED, np.flatnonzero(is_unknown)
    first = int(coordinates.x_shift is not None and is_unknown[0])
    count, labels = connected_components(is_linked[first:, first:], directed=False)
    groups = [np.flatnonzero(labels == label) + first for label in range(count)]
    return [[0] * bool(is_linked[:first, own].any()) + unknown[own].tolist() for own in groups]
