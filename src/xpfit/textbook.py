"""Linear regression by gradient descent, as courses teach it, on any backend."""

from __future__ import annotations

from typing import Any

from xpfit._backend import adopt, backend_of
from xpfit._data.faults import refuse_stack
from xpfit._data.limits import check_memory
from xpfit._data.read import read_data, read_inputs
from xpfit._data.spec import read_spec
from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Sinusoid
from xpfit._inputs.arrays import as_matrix, read_array, result_dtype
from xpfit._inputs.options import check_count, check_flag, check_number
from xpfit._model import prediction, scoring
from xpfit._model.fitting import fit
from xpfit._objective.penalty import Penalty
from xpfit._pickles import renamed
from xpfit._solvers.descent.batch import BatchGD
from xpfit._solvers.descent.stochastic import MiniBatchGD
from xpfit._stats.statistics import feature_moments
from xpfit._types import given

__all__ = ["LinearRegression"]


class LinearRegression:
    """Gradient descent on J(θ) = Σ (θ·xᵢ − yᵢ)² / 2m, from θ = 0.

    The inputs are z-scored if `normalize_data` is set, and the sinusoid and polynomial terms are
    then built from them, in that order.

    Parameters
    ----------
    data, labels
        The training rows and their targets.
    polynomial_degree, sinusoid_degree
        Of the terms to add. Zero adds none.
    normalize_data
        Whether to z-score the inputs.

    Attributes
    ----------
    theta
        (features + 1, 1), intercept first, in the normalised coordinates.
    features_mean, features_deviation
        One per input, from the training data. Zeros and ones without `normalize_data`.

    Examples
    --------
    >>> model = LinearRegression([[1.0], [2.0], [3.0]], [2.0, 4.0, 6.0])
    >>> theta, cost_history = model.train(alpha=0.1)
    >>> model.predict([[4.0]]).round(6)
    array([8.])
    """

    def __init__(
        self,
        data: Any,
        labels: Any,
        polynomial_degree: int = 0,
        sinusoid_degree: int = 0,
        normalize_data: bool = True,
    ) -> None:
        degrees = (
            (Sinusoid, check_count("sinusoid_degree", sinusoid_degree, least=0)),
            (Polynomial, check_count("polynomial_degree", polynomial_degree, least=0)),
        )
        self._normalize = check_flag("normalize_data", normalize_data)
        backend = backend_of(data)
        with backend.full_precision():
            rows, self._inputs, self._flat = read_data(backend, data, labels)
            refuse_stack(rows, "LinearRegression")
            dtype = rows.precision.result
            moments = feature_moments(rows, self._inputs)
            mean, _, deviation = [backend.cast(row[0, :], dtype) for row in moments]
        self.features_mean: Any = mean if self._normalize else 0 * mean
        self.features_deviation: Any = deviation if self._normalize else 0 * mean + 1
        terms = [term(degree) for term, degree in degrees if degree]
        self._spec = read_spec(terms, None, rows)
        n_features = self._spec.n_features
        check_memory(
            backend, rows.dims._replace(n_features=n_features, is_computed=bool(terms)), gram=False
        )
        self._data, self._labels = self._normalized(data), given(rows.y).to_dense(backend)
        self.theta: Any = backend.full((n_features + 1, rows.dims.n_targets), 0, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(renamed(state))

    def train(
        self, alpha: float, num_iterations: int = 500, batch_size: int | None = None
    ) -> tuple[Any, Any]:
        """Carry on from `theta`.

        Parameters
        ----------
        alpha
            The learning rate.
        num_iterations
            How many steps to take.
        batch_size
            Makes each iteration one epoch of mini-batches, in row order.

        Returns
        -------
        theta, cost_history : array
            The new `theta`, and the cost after each iteration.
        """
        rate = check_number("alpha", alpha, zero=False)
        epochs = check_count("num_iterations", num_iterations)
        solver = (
            BatchGD(rate, epochs, precondition=False)
            if batch_size is None
            else MiniBatchGD(batch_size, rate, epochs, shuffle=False, precondition=False)
        )
        start = (self.theta[1:, :], self.theta[0, :])
        result = fit(self._data, self._labels, solver=solver, features=self._spec.terms, init=start)
        self.theta = backend_of(result.coef).xp.concat([result.intercept[None, :], result.coef])
        return self.theta, result.cost_history

    def gradient_step(self, alpha: float) -> None:
        """Take one step of batch descent.

        Parameters
        ----------
        alpha
            The learning rate.
        """
        self.train(alpha, 1)

    def predict(self, data: Any) -> Any:
        """The hypothesis for new rows.

        Parameters
        ----------
        data
            As the training rows were given.

        Returns
        -------
        array
            Shaped like the labels.
        """
        values = prediction.predict(self._model(), self._normalized(data))
        return values[..., 0] if self._flat else values

    def get_cost(self, data: Any, labels: Any) -> Any:
        """J on these rows.

        Parameters
        ----------
        data, labels
            As the training rows were given.

        Returns
        -------
        array
            One number.
        """
        return scoring.cost(self._model(), (self._normalized(data), labels, None), "raise", None)

    @staticmethod
    def hypothesis(data: Any, theta: Any) -> Any:
        """data · theta.

        Parameters
        ----------
        data
            Normalised rows with their terms. The first column, of ones, may be left out.
        theta
            With the intercept first.

        Returns
        -------
        array
            One value per row.
        """
        backend = backend_of(data)
        data = as_matrix(read_array(backend, data, "data"))
        theta = read_array(backend, theta, "theta")
        if theta.ndim not in (1, 2) or theta.shape[0] - data.shape[-1] not in (0, 1):
            raise ValueError(
                f"data has {data.shape[-1]} columns, but theta has shape {tuple(theta.shape)}."
            )
        data, theta = [
            backend.cast(one, result_dtype(backend, data, theta)) for one in (data, theta)
        ]
        with backend.full_precision():
            if theta.shape[0] == data.shape[-1]:
                return backend.xp.matmul(data, theta)
            return backend.xp.matmul(data, theta[1:, ...]) + theta[0, ...]

    def _model(self) -> prediction.Model:
        return prediction.Model(self.theta[1:, :], self.theta[:1, :], None, Penalty(), self._spec)

    def _normalized(self, data: Any) -> Any:
        backend = backend_of(data)
        data = read_inputs(backend, data, self._inputs).X.to_dense(backend)
        if not self._normalize:
            return data
        mean, deviation = adopt(backend, (self.features_mean, self.features_deviation), data)
        return (
            (data if backend.is_float(data.dtype) else backend.cast(data, mean.dtype)) - mean
        ) / deviation
