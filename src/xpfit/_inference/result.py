"""The result of `xpfit.infer`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np

from xpfit._backend import Backend, adopt, backend_of
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset
from xpfit._data.faults import refuse_stack
from xpfit._data.read import read_inputs
from xpfit._data.source import Block
from xpfit._inference.covariance import Covariance
from xpfit._inference.whitening import NULL_ROUNDINGS, Whitening
from xpfit._inputs.arrays import read_array
from xpfit._inputs.frames import check_indexes
from xpfit._inputs.options import check_choice, check_number
from xpfit._model.report import Report, shown
from xpfit._model.result import Fit
from xpfit._types import A, Array

#: Each target has a table of its own, so only the first few are printed.
_TARGETS_SHOWN = 4


class Uncertainty(NamedTuple):
    """What intervals for new rows need, in the coordinates of the fitted problem."""

    whitening: Whitening
    covariance: Covariance
    #: Each is of X and of y.
    scale: tuple[Any, Any] | None
    shift: tuple[Any, Any] | None
    #: The average of the fitted weights as they were given.
    mean_weight: float = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Inference(Generic[A]):
    """Least squares with its statistics, as statsmodels defines them with `use_t=True`.

    Arrays have one row per name, the intercept first, and a last axis for several targets.
    A parameter that the data does not identify is NaN in each of them.

    Attributes
    ----------
    fit
        The model itself. Where it is not unique, its coefficients are the shortest.
    cov_type
        The kind of standard errors.
    names, params, stderr, tvalues, pvalues
        Each parameter's name, estimate, standard error, t statistic and two-sided p-value.
    nobs, df_model, df_resid
        Rows of positive weight, and the degrees of freedom that follow from the rank.
    sigma
        The standard deviation of the errors, for a row of average weight.
    r2, adj_r2
        R², and R² adjusted for the degrees of freedom.
    within_r2
        With absorbed factors, the share of what they leave of y that the features explain.
    fvalue, f_pvalue
        Wald's test that all parameters but the constant are zero.
    log_likelihood, aic, bic
        The Gaussian likelihood at its maximum, and the information criteria.
    leverage, cooks_distance
        One per row, if `influence=True` was passed.

    Examples
    --------
    >>> import xpfit
    >>> table = xpfit.infer([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0])
    >>> table.names, table.params.round(6)
    (['intercept', 'x0'], array([0.5, 0.8]))
    >>> table.conf_int()[1].round(2)
    array([-1.03,  2.63])
    """

    fit: Fit[A]
    cov_type: str
    names: list[str]
    params: A
    stderr: A
    tvalues: A
    pvalues: A
    nobs: int
    df_model: int
    df_resid: int
    sigma: A
    r2: A
    adj_r2: A
    fvalue: A
    f_pvalue: A
    log_likelihood: A
    aic: A
    bic: A
    leverage: A | None
    cooks_distance: A | None
    _uncertainty: Uncertainty
    within_r2: A | None = None
    _notes: tuple[str, ...] = ()

    def conf_int(self, level: float = 0.95) -> A:
        """Confidence intervals of the parameters.

        Parameters
        ----------
        level
            The coverage, between 0 and 1.

        Returns
        -------
        array
            The shape of `params`, and a last axis for the low and the high end.
        """
        params: Any = self.params
        stderr: Any = self.stderr
        half = _quantile(level, self._uncertainty.covariance.freedom) * stderr
        return _ends(backend_of(stderr), params, half)  # type: ignore[return-value]

    def interval(
        self, X: Any, kind: str = "prediction", level: float = 0.95, sample_weight: Any = None
    ) -> Any:
        """Intervals around the predictions for new rows.

        Parameters
        ----------
        X
            New rows.
        kind
            "prediction" for a new observation at each row, or "mean" for its expected value.
        level
            The coverage, between 0 and 1.
        sample_weight
            A number, or one per row, on the scale of the weights that were fitted. By default a
            new row has their average.

        Returns
        -------
        array
            The shape of the predictions, and a last axis for the low and the high end. NaN at a
            row that the training rows do not determine.
        """
        check_choice("kind", kind, ("prediction", "mean"))
        quantile = _quantile(level, self._uncertainty.covariance.freedom)
        if self.within_r2 is not None:
            raise ValueError(
                "An interval needs the errors of the effects, which absorb= does not find."
            )
        values, backend = self.fit.predict(X), backend_of(X)
        if values.shape[0] == 0:
            return _ends(backend, values, values)
        with backend.full_precision():
            data = read_inputs(backend, X, self.fit._spec).on_one_device("interval")
            refuse_stack(data, "interval")
            whitening, covariance, scale, shift, mean_weight = adopt(
                backend, self._uncertainty, data.X.any_array
            )
            coordinates = Coordinates(*(scale or (None, None)), *(shift or (None, None)))
            ones = float(shift is not None)

            def variance(block: Block) -> Array:
                u = whitening.rows(backend, block.x, ones)
                known = whitening.identifies(backend, block.x, ones, u, NULL_ROUNDINGS)
                return backend.xp.where(known, covariance.of(backend, u), np.nan)

            noise = covariance.variance if kind == "prediction" else 0.0
            if sample_weight is not None:
                check_indexes(X=X, sample_weight=sample_weight)
                noise = noise * (mean_weight / _read_new_weights(data, sample_weight))
            variances = data.densely().upcast().in_coordinates(coordinates).map(variance)
            half = backend.cast(
                quantile * backend.xp.sqrt(variances + noise) * coordinates.y_unit, values.dtype
            )
            return _ends(backend, values, half[:, 0] if self.fit._flat else half)

    def __repr__(self) -> str:
        return "\n\n".join(report.text() for report in self._reports())

    def _repr_html_(self) -> str:
        return "".join(report.html() for report in self._reports())

    def _reports(self) -> list[Report]:
        to_host, count = backend_of(self.params).to_host, len(self.names)
        columns = [
            to_host(array).reshape(count, -1)
            for array in (self.params, self.stderr, self.tvalues, self.pvalues)
        ]
        ends = to_host(self.conf_int()).reshape(count, -1, 2)
        overall = (
            self.sigma,
            self.r2,
            self.adj_r2,
            self.fvalue,
            self.f_pvalue,
            self.log_likelihood,
            self.aic,
            self.bic,
        )
        cells = np.stack([*columns, ends[..., 0], ends[..., 1]], axis=-1)
        within = [] if self.within_r2 is None else [to_host(self.within_r2).reshape(-1)]
        formats, reports = (".5g", ".4g", ".2f", ".2g", ".4g", ".4g"), []
        for target in range(min(cells.shape[1], _TARGETS_SHOWN)):
            rows = [
                ["…"] * (1 + len(formats))
                if at is None
                else [self.names[at], *map(format, cells[at, target], formats)]
                for at in shown(count)
            ]
            figures = [to_host(array).reshape(-1)[target] for array in overall]
            notes = [
                "σ {:.4g}, R² {:.4f}, adjusted R² {:.4f}, F {:.4g} (p {:.2g})".format(*figures[:5]),
                "log-likelihood {:.6g}, AIC {:.6g}, BIC {:.6g}".format(*figures[5:]),
                *[f"within R² {one[target]:.4f}" for one in within],
                *self._notes,
                *["nan marks what the data does not determine."]
                * bool(np.isnan(cells[:, target, :2]).any()),
            ]
            which = (
                ""
                if self.fit._flat
                else f", {self.fit._spec.target_name(target)} ({target + 1} of {cells.shape[1]})"
            )
            sizes = f"{self.nobs:,} rows, {self.df_resid:,} residual df"
            title = f"Least squares{which}: {sizes}, {self.cov_type} errors"
            reports.append(
                Report(title, ["", "estimate", "stderr", "t", "p", "2.5%", "97.5%"], rows, notes)
            )
        return reports


def _read_new_weights(data: Dataset, weights: Any) -> Array:
    backend, n_rows = data.backend, data.dims.n_rows
    weights = backend.upcast(read_array(backend, weights, "sample_weight", data.X.any_array))
    if tuple(weights.shape) not in ((), (n_rows,), (n_rows, 1)):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}. Give a number, or one for each of "
            f"the {n_rows} rows."
        )
    if not backend.all((weights > 0) & (weights < np.inf)):
        raise ValueError("sample_weight must be positive and finite for every new row.")
    return backend.xp.reshape(weights, (-1, 1))


def _ends(backend: Backend, middle: Array, half: Array) -> Array:
    return backend.xp.stack([middle - half, middle + half], axis=-1)


def _quantile(level: float, freedom: int) -> float:
    from scipy.special import stdtrit  # noqa: PLC0415 (slow to import)

    return -float(stdtrit(freedom, (1 - check_number("level", level, zero=False, below=1)) / 2))
