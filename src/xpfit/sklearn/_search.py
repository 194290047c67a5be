"""RidgeCV, ElasticNetCV and LassoCV."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_count, check_number
from xpfit._model.observations import Observations, RowOptions, observe
from xpfit._objective.penalty import Grid, Penalty
from xpfit._selection.grid import check_points, l1_max, pattern_of, read_values
from xpfit._selection.loo import LeaveOneOut, for_leverages
from xpfit._selection.validation import choose, try_grid
from xpfit._stats.sample import Sample
from xpfit._types import given
from xpfit.sklearn._base import Estimator, on_host, total_weight
from xpfit.sklearn._exact import Ridge, check_ratio
from xpfit.sklearn._gap import dual_gap


def _is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def _with_weights(params: dict[str, Any], weights: Any) -> dict[str, Any]:
    return params if weights is None else params | {"sample_weight": weights}


class _Search(Estimator):
    """With scikit-learn's metadata routing on, `fit` passes further keywords on, such as `groups`."""

    def get_metadata_routing(self) -> Any:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        if getattr(self, "scoring", None) is not None:
            to_score = MethodMapping().add(caller="fit", callee="score")
            router.add(scorer=check_scoring(self, self.scoring), method_mapping=to_score)
        return router

    def _routed(self, weights: Any, params: dict[str, Any]) -> Any:
        """The keywords for the splitter and the scorer, or None if routing is off."""
        if _is_routing():
            return process_routing(self, "fit", **_with_weights(params, weights))
        if params:
            raise ValueError(
                f"{type(self).__name__}.fit takes {sorted(params)} only with "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        return None

    def _open(self, X: Any, y: Any, weights: Any) -> Any:
        options = RowOptions((), self.fit_intercept, "raise", False)
        return observe(type(self).__name__, X, y, weights, options, needs_rows=True)


class RidgeCV(_Search):
    """`Ridge` with the best of several penalties.

    Parameters
    ----------
    alphas
        The penalties to try.
    fit_intercept
        If False, the intercept is zero.
    scoring
        A scorer of scikit-learn, or its name. By default the squared error, or with `cv` R².
    cv
        A count of folds, or a splitter. By default, exact leave-one-out.
    store_cv_results
        Keep each row's result for each penalty in `cv_results_`. Only for leave-one-out.
    alpha_per_target
        Choose a penalty for each target. Only for leave-one-out.
    gcv_mode
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    alpha_, best_score_
        The chosen penalty, and its score.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> RidgeCV([0.1, 10]).fit(X, y).alpha_.item()
    0.1
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        X, y, weights = self._data(X, y, sample_weight)
        routed = self._routed(weights, params)
        alphas = read_values(np.atleast_1d(on_host(self.alphas)), "alphas")
        if self.cv is not None:
            return self._fit_by_folds(X, y, _with_weights(params, weights), alphas)
        weight = total_weight(X, weights)
        apart = self.alpha_per_target and len(y.shape) == 2 and y.shape[1] > 1
        with self._open(X, y, weights) as observed:
            grid = Grid(0 * alphas, alphas / weight, pattern_of(observed.sample, Penalty()))
            if self.scoring is not None or self.store_cv_results:
                scores = self._score_each_row(observed, grid, apart, routed)
            if self.scoring is None:
                trials = try_grid(observed.sample, lambda _: grid, "loo", per_target=apart)
                found = choose(observed, trials, apart, grid[:2])
                scores = -on_host(found.errors) * (weight / X.shape[0])
        self.alpha_, self.best_score_ = alphas[scores.argmax(axis=0)], scores.max(axis=0)
        if self.scoring is None:
            return self._adopt(found.best)
        return self._adopt(
            Ridge(self.alpha_, fit_intercept=self.fit_intercept).fit(X, y, weights).fit_
        )

    def _score_each_row(self, observed: Observations, grid: Grid, apart: bool, routed: Any) -> Any:
        data = observed.sample.dataset
        errors = LeaveOneOut(for_leverages(observed.sample), grid).errors()
        y = on_host(data.backend.upcast(given(data.y).to_dense(data.backend)))
        weights = None if data.weights is None else on_host(data.weights.values)[:, 0]
        predictions = y[:, None, :] + errors
        if self.store_cv_results:
            kept = (
                predictions
                if self.scoring
                else errors**2 * (1 if weights is None else weights[:, None, None])
            )
            self.cv_results_ = kept[..., 0] if observed.flat else kept.mT
        if self.scoring is None:
            return None
        scorer = check_scoring(self, self.scoring)
        options = _with_weights({}, weights) if routed is None else routed.scorer.score
        columns: list[Any] = list(range(y.shape[1])) if apart or y.shape[1] == 1 else [slice(None)]
        scores = np.array(
            [
                [scorer(_Echo(), one[:, at], y[:, at], **options) for at in columns]
                for one in predictions.swapaxes(0, 1)
            ]
        )
        return scores if apart else scores[:, 0]

    def _fit_by_folds(self, X: Any, y: Any, params: dict[str, Any], alphas: Any) -> Self:
        if self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None.")
        ridge = Ridge(fit_intercept=self.fit_intercept)
        if _is_routing():
            ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(
            ridge, {"alpha": alphas}, cv=self.cv, scoring=self.scoring, error_score="raise"
        ).fit(X, y, **params)
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        return self._adopt(search.best_estimator_.fit_)


class _Echo(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Lets a scorer, which asks an estimator, judge predictions that are already made."""

    def predict(self, predictions: Any) -> Any:
        return predictions


class ElasticNetCV(_Search):
    """`ElasticNet` with the best of several penalties, by cross-validation.

    Parameters
    ----------
    l1_ratio
        A number, or several to try.
    eps
        The ratio of the smallest to the largest alpha of an automatic grid.
    alphas
        The penalties to try, or how many to choose.
    cv
        A count of folds, or a splitter. Five by default.
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    precompute, max_iter, tol, copy_X, verbose, n_jobs, random_state, selection
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    alphas_, mse_path_
        The penalties that were tried, and the error of each in each fold.
    alpha_, l1_ratio_
        The choice.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> ElasticNetCV(alphas=[0.1, 10], cv=2).fit(X, y).alpha_.item()
    0.1
    """

    _takes_several_targets = False
    #: For a pickle that has none.
    bounds: Any = None

    def __init__(
        self,
        *,
        l1_ratio: Any = 0.5,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: Any = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        bounds: Any = None,
    ) -> None:
        self.l1_ratio = l1_ratio
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.cv = cv
        self.copy_X = copy_X
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.bounds = bounds

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        X, y, weights = self._data(X, y, sample_weight)
        folds, routed = check_cv(self.cv), self._routed(weights, params)
        if routed is not None and routed.splitter.split:
            folds = list(
                folds.split(np.empty((X.shape[0], 0)), on_host(y), **routed.splitter.split)
            )
        ratios = np.array([[check_ratio(ratio)] for ratio in np.atleast_1d(self.l1_ratio)])
        automatic = isinstance(self.alphas, numbers.Integral)
        tried: list[Any] = []

        def make_grid(sample: Sample) -> Grid:
            fixed = observed.read_penalty(0, 0, self.positive, bounds=self.bounds)
            refuse_live(sample.backend, fixed, f"{type(self).__name__}, in bounds,")
            tried.append(
                alphas := self._alphas(ratios, lambda: l1_max(sample, fixed).max(initial=0))
            )
            return Grid(
                (alphas * ratios).ravel(),
                (alphas * (1 - ratios)).ravel(),
                pattern_of(sample, fixed),
            )

        with self._open(X, y, weights) as observed:
            check_points(
                observed.sample,
                len(ratios) * int(self.alphas if automatic else np.size(self.alphas)),
            )
            trials = try_grid(observed.sample, make_grid, folds)
            found = choose(observed, trials, False, trials.grid[:2])
        row, column = np.unravel_index(found.best_index, tried[0].shape)
        self.alpha_, self.l1_ratio_ = tried[0][row, column], ratios[row, 0]
        self.alphas_ = tried[0] if len(ratios) > 1 and automatic else tried[0][0]
        self.mse_path_ = on_host(found.fold_errors).T.reshape(*tried[0].shape, -1).squeeze()
        self.n_iter_ = max(1, int(found.best.n_iter))
        self._adopt(found.best)
        self.dual_gap_ = dual_gap(found.best, observed.sample, self.positive, self.bounds)
        return self

    def _alphas(self, ratios: Any, largest: Callable[[], float]) -> Any:
        """One descending row for each ratio."""
        if not isinstance(self.alphas, numbers.Integral):
            return np.tile(np.sort(read_values(self.alphas, "alphas"))[::-1], (len(ratios), 1))
        if not ratios.all():
            raise ValueError("With l1_ratio=0 there is no automatic grid. Give the alphas.")
        steps = np.geomspace(
            1, check_number("eps", self.eps, zero=False), check_count("alphas", self.alphas)
        )
        if not (top := largest()):  # nothing can enter, and scikit-learn's grid is then this
            return np.full((len(ratios), len(steps)), np.finfo(float).resolution)
        return top / ratios * steps


class LassoCV(ElasticNetCV):
    """`Lasso` with the best of several penalties, by cross-validation.

    Parameters
    ----------
    eps
        The ratio of the smallest to the largest alpha of an automatic grid.
    alphas
        The penalties to try, or how many to choose.
    cv
        A count of folds, or a splitter. Five by default.
    fit_intercept
        If False, the intercept is zero.
    positive
        Allow no negative coefficient.
    bounds
        (low, high) for the coefficients, as for `xpfit.fit`.
    precompute, max_iter, tol, copy_X, verbose, n_jobs, random_state, selection
        Accepted, with no effect.

    Attributes
    ----------
    coef_, intercept_
        In scikit-learn's layout, and in the library of X.
    fit_
        The `xpfit.Fit` behind them.
    alphas_, mse_path_
        The penalties that were tried, and the error of each in each fold.
    alpha_
        The choice.

    Examples
    --------
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> LassoCV(alphas=[0.1, 10], cv=2).fit(X, y).alpha_.item()
    0.1
    """

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: Any = 100,
        fit_intercept: bool = True,
        precompute: Any = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: Any = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        bounds: Any = None,
    ) -> None:
        given = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        super().__init__(l1_ratio=1.0, **given)
