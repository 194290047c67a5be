"""What the estimators share: scikit-learn's checks, and its layout of the results."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from xpfit._backend import HOST, backend_of, is_sparse
from xpfit._data.coordinates import Params
from xpfit._data.dask import is_dask
from xpfit._data.spec import ModelSpec
from xpfit._inputs.arrays import read_array, result_dtype
from xpfit._inputs.frames import as_frame, check_indexes, is_frame
from xpfit._linalg.tolerances import Precision
from xpfit._model.assembly import assemble
from xpfit._model.observations import Observations
from xpfit._model.result import Fit
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Solution
from xpfit._solvers.base import Outcome
from xpfit._stats.sample import Sample


class Estimator(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """After fitting, `fit_` is the `xpfit.Fit` behind `coef_` and `intercept_`."""

    _takes_several_targets = True
    #: scikit-learn's penalised models drop the axis of a single target.
    _keeps_target_axis = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._takes_several_targets
        tags.input_tags.sparse = True
        return tags

    def predict(self, X: Any) -> Any:
        return self._current().predict(self._inputs(X, reset=False))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the targets."""
        fit = self._current()
        return float(fit.score(*self._data(X, y, sample_weight, reset=False)))

    def _inputs(self, X: Any, reset: bool) -> Any:
        if is_dask(X):  # scikit-learn would load it
            self.n_features_in_: int = X.shape[-1] if reset else self.n_features_in_
            return X
        if _is_plain_host_data(X) and not is_sparse(X):
            X = check_array(X, ensure_all_finite=False, estimator=self, input_name="X")
        elif len(X.shape) != 2:
            raise ValueError(
                f"Expected a 2D array, but X has shape {tuple(X.shape)}. Reshape your data."
            )
        if (
            type(X) is np.ndarray
            and not hasattr(self, "feature_names_in_")
            and (reset or X.shape[1] == getattr(self, "n_features_in_", None))
        ):
            self.n_features_in_ = X.shape[1]  # all that the slow general check would do
            return X
        if hasattr(X, "select_dtypes") and any(kind.kind == "O" for kind in X.dtypes):
            with contextlib.suppress(ValueError, TypeError):  # scikit-learn takes "4" for a number
                X = X.astype(float)
        X = validate_data(self, as_frame(X), reset=reset, skip_check_array=True)
        if hasattr(X, "set_axis") and not (
            hasattr(self, "feature_names_in_") and isinstance(X.columns[0], str)
        ):
            # For scikit-learn, only text is a name. Other columns are matched by position.
            schema = None if reset or not hasattr(self, "fit_") else self.fit_._spec.schema
            names = [field.name for field in schema or ()] or [f"x{at}" for at in range(X.shape[1])]
            X = X.set_axis(names, axis=1)
        return X

    def _data(self, X: Any, y: Any, weights: Any, reset: bool = True) -> tuple[Any, Any, Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        check_indexes(X=X, y=y)
        X = self._inputs(X, reset)
        if _is_plain_host_data(y):
            y = check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y")
        if len(y.shape) == 2 and reset and not self._takes_several_targets:
            y = column_or_1d(y, warn=True) if backend_of(y) is HOST or y.shape[1] > 1 else y[:, 0]
        if isinstance(weights, numbers.Real):
            weights = np.full(X.shape[0], weights)
        if len(getattr(weights, "shape", "1")) > 1:
            raise ValueError(f"Sample weights must be 1D, but have shape {tuple(weights.shape)}.")
        return X, y, weights

    def _adopt(self, fit: Fit[Any]) -> Self:
        single = fit.coef.ndim == 2 and fit.coef.shape[1] == 1 and not self._keeps_target_axis
        self.fit_ = fit
        self.coef_ = fit.coef if fit.coef.ndim == 1 else fit.coef[:, 0] if single else fit.coef.mT
        self.intercept_ = self._intercept = fit.intercept[()] if self.fit_intercept else 0.0
        return self

    def _current(self) -> Fit[Any]:
        """The fit, with any changes that were made to `coef_` or `intercept_`."""
        if not hasattr(self, "fit_"):
            check_is_fitted(self, ["coef_", "intercept_"])
            return _as_fit(self.coef_, self.intercept_)
        fit, backend = self.fit_, backend_of(self.fit_.coef)
        if self.coef_ is fit.coef and self.intercept_ is self._intercept:
            return fit
        coef, intercept = [
            read_array(backend, one, "coef_") for one in (self.coef_, self.intercept_)
        ]
        coef, flat = coef if coef.ndim == 1 else coef.mT, coef.ndim == 1
        intercept = _one_for_each(backend.cast(intercept, fit.coef.dtype), fit.intercept.shape)
        return dataclasses.replace(
            fit,
            coef=coef,
            intercept=backend.xp.reshape(intercept, ()) if flat else intercept,
            _flat=flat,
        )


def _as_fit(coef: Any, intercept: Any) -> Fit[Any]:
    """Of parameters that were assigned to an estimator that has not been fitted."""
    backend = backend_of(coef)
    coef, intercept = [read_array(backend, one, "coef_") for one in (coef, intercept)]
    dtype, flat = result_dtype(backend, coef), coef.ndim == 1
    coef = backend.cast(coef[:, None] if flat else coef.mT, dtype)
    intercept = _one_for_each(backend.cast(intercept, dtype), (1, coef.shape[1]))
    outcome = Outcome(Solution(Params(coef, intercept), intercept), None, Penalty())
    sample = Sample(Precision(backend, dtype, dtype), ModelSpec(coef.shape[0]), True, None)
    return assemble(Observations(sample, flat), outcome, backend.full((1, 1), 0))


def _one_for_each(intercept: Any, shape: tuple[int, ...]) -> Any:
    xp, count = backend_of(intercept).xp, math.prod(shape)
    if math.prod(intercept.shape) not in (1, count):
        raise ValueError(f"intercept_ has shape {tuple(intercept.shape)}, for {count} targets.")
    return xp.reshape(xp.broadcast_to(xp.reshape(intercept, (-1,)), (count,)), shape)


def _is_plain_host_data(value: Any) -> bool:
    """Whether scikit-learn should look at it first. xpfit knows the rest as well, or better."""
    if (
        type(value) is np.ndarray
        and value.dtype.kind == "f"
        and value.size
        and value.ndim in (1, 2)
    ):
        return False
    return (
        not is_dask(value)
        and backend_of(value) is HOST
        and not is_frame(value)
        and not isinstance(value, np.ma.MaskedArray)
    )


def has_no_rows(X: Any) -> bool:
    return not is_dask(X) and tuple(getattr(X, "shape", ()))[:1] == (0,)


def total_weight(X: Any, weights: Any) -> float:
    if weights is None:
        return float(X.shape[0])
    backend = backend_of(weights)
    total = float(
        backend.xp.sum(
            backend.upcast(backend.detach(read_array(backend, weights, "sample_weight")))
        )
    )
    return total if 0 < total < np.inf else 1.0  # the fit will say what is wrong with them


def on_host(array: Any) -> Any:
    return backend_of(array).to_host(array)
