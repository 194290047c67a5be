"""The result of `xpfit.infer`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from xpfit._backend import Backend, adopt, backend_of
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset
from xpfit._data.faults import refuse_stack
from xpfit._data.read import read_inputs
from xpfit._data.source import Block
from xpfit._extras import needs
from xpfit._inference.covariance import Covariance
from xpfit._inference.restrictions import Restrictions, read_restrictions, with_factors_spelled_out
from xpfit._inference.summary import COLUMNS, cells_of, reports
from xpfit._inference.wald import Functions, WaldTest, f_value, functions_of
from xpfit._inference.whitening import NULL_ROUNDINGS, Whitening
from xpfit._inputs.arrays import read_array
from xpfit._inputs.columns import reference_labels
from xpfit._inputs.frames import check_indexes
from xpfit._inputs.options import check_choice, check_number
from xpfit._model.result import Fit
from xpfit._types import Array, Native


class Uncertainty(NamedTuple):
    """What intervals for new rows need, in the coordinates of the fitted problem."""

    whitening: Whitening
    covariance: Covariance
    #: Each is of X and of y.
    scale: tuple[Any, Any] | None
    shift: tuple[Any, Any] | None
    #: The average of the fitted weights as they were given.
    mean_weight: float = 1.0
    #: The shortest solution before it was rounded, in the user's units. Old pickles lack it.
    params: Array | None = None

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(*(self.scale or (None, None)), *(self.shift or (None, None)))


@dataclass(frozen=True, eq=False, repr=False)
class Inference[A: Native]:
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
        Rows of positive weight, and the degrees of freedom that follow from the rank. After
        missing="drop_per_target" they, and `leverage`, have an axis for the targets.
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

    @property
    def target_names(self) -> list[str]:
        """One name per target."""
        return self.fit.target_names

    @property
    def cov(self) -> A:
        """The covariance matrix of `params`, with a last axis for several targets."""
        backend, (whitening, covariance, *_) = backend_of(self.params), self._uncertainty
        coordinates = self._uncertainty.coordinates
        with backend.full_precision():
            matrix = functions_of(backend, whitening, coordinates).covariance(backend, covariance)
            matrix = matrix[: len(self.names), : len(self.names), :]
            return self._public(matrix * coordinates.y_unit * coordinates.y_unit)

    def test(self, hypothesis: Any, q: Any = None) -> WaldTest[A]:
        """Wald's test that some linear equations in the parameters all hold.

        Parameters
        ----------
        hypothesis
            Equations in the `names`, such as "a = b, 2*c + d = 1", or a list of such texts. One
            without a right side equals zero, and a factor's name alone stands for all its levels.
            Or a matrix R with a column for each name. The
            columns of a frame, and the keys of a dict or a series, are matched by name.
        q
            With a matrix, the right side of R·params = q. By default it is zero.

        Returns
        -------
        WaldTest
            What the data identifies has an answer, even where single parameters have none.

        Examples
        --------
        >>> import xpfit
        >>> table = xpfit.infer([1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 4.0])
        >>> print(table.test("intercept = 0, x0 = 1").statistic.round(4))
        0.1111
        """
        from scipy.special import fdtrc  # noqa: PLC0415 (slow to import)

        references = reference_labels(self.fit._spec.schema or ())
        hypothesis = with_factors_spelled_out(hypothesis, self.fit._spec.schema or ())
        asked = read_restrictions(hypothesis, q, self.names, references)
        if self.fit._spec.is_constant:
            asked = asked._replace(matrix=np.pad(asked.matrix, [(0, 0), (0, 1)]))
        backend, (whitening, covariance, *_) = backend_of(self.params), self._uncertainty
        coordinates = self._uncertainty.coordinates
        unit = coordinates.y_unit
        with backend.full_precision():
            sizes = functions_of(backend, whitening, coordinates).sizes(backend)
            tested = asked.independent().eliminated(backend.to_host(sizes)[:, 0])
            df = len(tested.matrix), covariance.freedom
            functions, miss = self._evaluated(tested)
            f = f_value(backend, covariance, functions, miss / unit)[0, :]
            p = backend.from_host(fdtrc(*df, backend.to_host(f).astype(float)), backend.accum_dtype)
            functions, miss = self._evaluated(asked)
            estimate = backend.xp.where(functions.known, miss, np.nan)
            stderr = functions.stderr(backend, covariance) * unit
        public = self._public
        return WaldTest(public(f), public(p), df, public(estimate), public(stderr))

    def _evaluated(self, restrictions: Restrictions) -> tuple[Functions, Array]:
        """Their left sides, and by how much those miss the right ones in the shortest solution."""
        backend, model, uncertainty = backend_of(self.params), self.fit._model(), self._uncertainty
        if (params := uncertainty.params) is None:
            parts = [model.coef] if uncertainty.shift is None else [model.intercept, model.coef]
            params = backend.upcast(backend.xp.concat(parts))
        matrix, values = [backend.from_host(one, backend.accum_dtype) for one in restrictions]
        functions = functions_of(backend, uncertainty.whitening, uncertainty.coordinates, matrix)
        return functions, matrix @ params - values

    def _public(self, array: Array) -> A:
        """From one with an axis for the targets."""
        backend, like = backend_of(self.params), self.fit._model().coef
        array = backend.cast(array, like.dtype)
        return cast(A, backend.as_result(array[..., 0]) if self.fit._flat else array)

    def predict(self, X: Any, absorb: Any = None, missing: str = "raise") -> Any:
        """The model's value at each row.

        Parameters
        ----------
        X, absorb, missing
            As for `Fit.predict`.

        Returns
        -------
        array
        """
        return self.fit.predict(X, absorb, missing)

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
            uncertainty = adopt(backend, self._uncertainty, data.X.any_array)
            whitening, covariance, _, shift, mean_weight, _ = uncertainty
            coordinates, ones = uncertainty.coordinates, float(shift is not None)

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

    def to_frame(self, level: float = 0.95) -> Any:
        """The table of the parameters, as a pandas frame.

        Parameters
        ----------
        level
            The coverage of the interval from `low` to `high`.

        Returns
        -------
        pandas.DataFrame
            With the columns estimate, stderr, t, p, low and high. It is indexed by name, and first by
            target if y has an axis for several.
        """
        with needs("pandas", "to_frame"):
            import pandas  # noqa: PLC0415

        index = pandas.Index(self.names, name="name")
        if not self.fit._flat:
            levels = [self.target_names, self.names]
            index = pandas.MultiIndex.from_product(levels, names=["target", "name"])
        cells = cells_of(self, level).swapaxes(0, 1).reshape(-1, len(COLUMNS))
        return pandas.DataFrame(cells, index, list(COLUMNS))

    def summary(self) -> str:
        """What printing it shows, but with every parameter and target.

        Returns
        -------
        str
        """
        return "\n\n".join(report.text() for report in reports(self, is_whole=True))

    def _tables(self) -> list[tuple[Inference[Any], int]]:
        """For each target, the table that describes it, and its position there."""
        return [(self, at) for at in range(len(self.target_names))]

    def __repr__(self) -> str:
        return "\n\n".join(report.text() for report in reports(self, is_whole=False))

    def _repr_html_(self) -> str:
        return "".join(report.html() for report in reports(self, is_whole=False))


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
