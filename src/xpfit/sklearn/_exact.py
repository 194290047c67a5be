"""LinearRegression, Ridge, ElasticNet and Lasso."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import metadata_routing
from sklearn.utils.validation import check_is_fitted

import xpfit
from xpfit._backend import backend_of, is_sparse
from xpfit._data.dask import is_dask
from xpfit._data.source import FEW_SPARSE_FEATURES, Dims
from xpfit._inputs.arrays import is_live, read_array, refuse_live
from xpfit._inputs.frames import is_frame
from xpfit._inputs.options import check_number
from xpfit._model.fitting import fit_observed
from xpfit._model.observations import RowOptions, read_rows
from xpfit._solvers.select import repays_summary, select
from xpfit._stats.moments import Moments
from xpfit._stats.sample import Sample
from xpfit.sklearn._base import Estimator, has_no_rows, on_host, total_weight
from xpfit.sklearn._gap import dual_gap
from xpfit.sklearn._spectrum import singular_values

#: scikit-learn's names for the kinds of route.
_SOLVER_NAMES = {"qr": "svd", "conjugate": "sparse_cg", "active": "lbfgs", "projected": "lbfgs"}


class _Exact(Estimator):
    #: For a pickle that has none.
    bounds: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._data(X, y, sample_weight)
        if is_dask(X):
            return self._fit_moments(xpfit.moments(X, y, sample_weight=weights))
        rows, width = X.shape
        dims = Dims(rows, width, 0)
        if is_sparse(X) or is_frame(X):  # whose columns may be many more, and nearly empty
            dims = self._sample((X, y, weights)).dims
        options = self._options(total_weight(X, weights))
        # Moments let `partial_fit` carry on. Those of a wide table would be as large as it is.
        kept: Any = None
        # Those of many sparse columns would take far longer, and more memory, than their fit.
        is_vast = dims.is_sparse and dims.n_features > FEW_SPARSE_FEATURES
        keeps = rows > width and not is_vast and not backend_of(X).shards_of(X)
        large = keeps and repays_summary(dims)
        if keeps and not large and type(X) is np.ndarray:
            # Cheaper than moments that may never be used.
            kept = tuple(
                [
                    one.copy() if type(one) is np.ndarray else copy.deepcopy(one)
                    for one in (X, y, weights)
                ]
            )
        elif keeps:
            fixed = [backend_of(one).detach(one) for one in (X, y, weights)]
            kept = xpfit.moments(*fixed[:2], sample_weight=fixed[2])
        fit = (
            _fit_summarised(X, y, weights, kept, **options)
            if large and kept.count and not any(map(is_live, (X, y, weights)))
            else xpfit.fit(X, y, sample_weight=weights, **options)
        )
        self._kept = kept
        return self._finish(fit, (X, y, weights))

    def _sample(self, data: tuple[Any, Any, Any]) -> Sample:
        backend = backend_of(*data)
        with backend.full_precision():
            return read_rows(backend, *data, RowOptions((), self.fit_intercept)).sample

    @property
    def _moments(self) -> Any:
        kept = getattr(self, "_kept", Moments())
        return xpfit.moments(*kept[:2], sample_weight=kept[2]) if isinstance(kept, tuple) else kept

    def __getstate__(self) -> Any:
        """A pickle holds no rows."""
        state = super().__getstate__()
        return state | {"_kept": self._moments} if "_kept" in state else state

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The result is exactly the fit of all rows so far."""
        before = self._moments
        if before is None:
            raise ValueError(
                "partial_fit cannot follow a fit of more columns than rows, of very many sparse ones, "
                "or of sharded rows. Use it from the start."
            )
        if has_no_rows(X):
            return self
        X, y, weights = self._data(X, y, sample_weight, reset=not before.count)
        total = before + xpfit.moments(X, y, sample_weight=weights)
        return self._fit_moments(total) if total.count else self

    def _fit_moments(self, moments: Moments) -> Self:
        fit = xpfit.fit(moments, **self._options(moments.weight or 1.0))
        self._kept = moments
        return self._finish(fit, None)

    def _options(self, weight: float) -> dict[str, Any]:
        return {
            "fit_intercept": self.fit_intercept,
            "positive": self.positive,
            "bounds": self.bounds,
        }

    def _finish(self, fit: xpfit.Fit[Any], data: Any) -> Self:
        self.n_iter_ = max(1, int(fit.n_iter))
        return self._adopt(fit)


def _fit_summarised(
    X: Any,
    y: Any,
    weights: Any,
    total: Moments,
    fit_intercept: bool,
    positive: bool,
    bounds: Any,
    l1: Any = 0,
    l2: Any = 0,
) -> xpfit.Fit[Any]:
    """The exact fit of rows whose moments are at hand. They are read only to refine it."""
    backend = backend_of(X)
    total = total if fit_intercept else total._in_columns(total._spec.without_intercept())
    with backend.full_precision():
        observed = read_rows(backend, X, y, weights, RowOptions(total._spec, fit_intercept))
        observed = observed._replace(sample=observed.sample.with_summary(total._summary))
        penalty = observed.read_penalty(l1, l2, positive, bounds=bounds)
        return fit_observed(observed, penalty, select(observed.sample, penalty))


class LinearRegression(_Exact):
    """Least squares.

    Parameters
    ----------
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    copy_X, tol, n_jobs
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    rank_, singular_
        The rank and the singular values of the centred and weighted X.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> LinearRegression().fit(X, y).coef_.round(6)
    array([2.])
    """

    _keeps_target_axis = True

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        bounds: Any = None,
    ) -> None:
        self.fit_intercept, self.positive, self.bounds = fit_intercept, positive, bounds
        self.copy_X, self.tol, self.n_jobs = copy_X, tol, n_jobs

    @property
    def singular_(self) -> Any:
        """The singular values of the centred and weighted X."""
        check_is_fitted(self)
        if (total := self._moments) is None:
            if self._singular is None:
                raise AttributeError("singular_ is not found for so many sparse columns.")
            return self._singular
        has_intercept = self.fit_._extras.origin is not None
        values = singular_values(total._sample(has_intercept), total.weight)
        return values[: min(total.count, values.shape[0])]

    def _finish(self, fit: xpfit.Fit[Any], data: Any) -> Self:
        self.rank_ = None if fit.rank is None else int(fit.rank)
        if self._kept is None:
            sample, weight = self._sample(data), total_weight(data[0], data[2])
            self._singular = None if sample.dims.is_sparse else singular_values(sample, weight)
        return self._adopt(fit)


class Ridge(_Exact):
    """Minimises ‖y − Xw‖² + alpha·‖w‖², exactly.

    Parameters
    ----------
    alpha
        A number, or one per target.
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    copy_X, max_iter, tol, solver, random_state
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    solver_
        The `solver` that was asked for, or for "auto" the nearest of scikit-learn's to `fit_.method`.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> Ridge(alpha=5).fit(X, y).coef_.round(6)
    array([1.])
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
        bounds: Any = None,
    ) -> None:
        self.alpha, self.fit_intercept, self.positive = alpha, fit_intercept, positive
        self.copy_X, self.max_iter, self.tol = copy_X, max_iter, tol
        self.solver, self.random_state, self.bounds = solver, random_state, bounds

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        # Their sum scales the penalty.
        refuse_live(backend_of(sample_weight), sample_weight, "Ridge, in sample_weight,")
        return super().fit(X, y, sample_weight)

    def _options(self, weight: float) -> dict[str, Any]:
        refuse_live(backend_of(self.alpha), self.alpha, "Ridge, in alpha,")
        alpha = on_host(read_array(backend_of(self.alpha), self.alpha, "alpha")).astype(float)
        for value in alpha.ravel():
            check_number("alpha", value)
        l2 = (alpha.item() if alpha.size == 1 else alpha.reshape(1, -1)) / weight
        return super()._options(weight) | {"l2": l2}

    def _finish(self, fit: xpfit.Fit[Any], data: Any) -> Self:
        nearest = [name for word, name in _SOLVER_NAMES.items() if word in (fit.method or "")]
        self.solver_ = [*nearest, "cholesky"][0] if self.solver == "auto" else self.solver
        return super()._finish(fit, data)


class ElasticNet(_Exact):
    """Minimises ‖y − Xw‖² / 2n + alpha·l1_ratio·‖w‖₁ + ½·alpha·(1 − l1_ratio)·‖w‖², exactly.

    Parameters
    ----------
    alpha
        The strength of the penalty.
    l1_ratio
        From 0 for ridge to 1 for the lasso.
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    precompute, max_iter, copy_X, tol, warm_start, random_state, selection
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    dual_gap_
        At most this far is the cost above its minimum.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> ElasticNet(alpha=1.25).fit(X, y).coef_.round(6)
    array([1.])
    """

    __metadata_request__fit: ClassVar[Any] = {"check_input": metadata_routing.UNUSED}

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        bounds: Any = None,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.bounds = bounds

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """`check_input` has no effect: the checks cost next to nothing."""
        return super().fit(X, y, sample_weight)

    @property
    def dual_gap_(self) -> Any:
        """At most this far is the cost above its minimum, for each target."""
        check_is_fitted(self)
        if not self._kept:
            return self._gap
        intercept, *limits = self._fitted_with
        return dual_gap(self.fit_, self._moments._sample(intercept), *limits)

    def _finish(self, fit: xpfit.Fit[Any], data: Any) -> Self:
        super()._finish(fit, data)
        limits = self.positive, self.bounds
        self._fitted_with = self.fit_intercept, *limits
        self._gap = None if self._kept else dual_gap(fit, self._sample(data), *limits)
        return self

    @property
    def sparse_coef_(self) -> Any:
        from scipy.sparse import csr_array  # noqa: PLC0415

        return csr_array(np.atleast_2d(on_host(self.coef_)))

    def _options(self, weight: float) -> dict[str, Any]:
        alpha = check_number("alpha", self.alpha)
        ratio = check_ratio(self.l1_ratio)
        return super()._options(weight) | {"l1": alpha * ratio, "l2": alpha * (1 - ratio)}


class Lasso(ElasticNet):
    """Minimises ‖y − Xw‖² / 2n + alpha·‖w‖₁, exactly.

    Parameters
    ----------
    alpha
        The strength of the penalty.
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    precompute, max_iter, copy_X, tol, warm_start, random_state, selection
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    dual_gap_
        At most this far is the cost above its minimum.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> Lasso(alpha=1.25).fit(X, y).coef_.round(6)
    array([1.])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        bounds: Any = None,
    ) -> None:
        given = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        super().__init__(l1_ratio=1.0, **given)


def check_ratio(ratio: Any) -> float:
    if check_number("l1_ratio", ratio) > 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, but is {ratio}.")
    return float(ratio)
