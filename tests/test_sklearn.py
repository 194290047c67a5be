"""Changing the import is the whole migration."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import config_context, linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import xpfit
from tests import oracles
from xpfit import sklearn as ours
from xpfit.sklearn._gap import dual_gap

TIGHT = {"tol": 1e-13, "max_iter": 10**6}
WEIGHTS = 1 + np.arange(60) % 3.0


def expected_failures(estimator):
    stochastic = {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows are more steps"
        for kind in ("dense", "sparse")
    }
    return stochastic if isinstance(estimator, ours.GDRegressor) else {}


@parametrize_with_checks(
    [getattr(ours, name)() for name in ours.__all__], expected_failed_checks=expected_failures
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name != "GDRegressor"])
def test_same_parameters(name):
    theirs = getattr(linear_model, name)().get_params()
    if theirs.get("n_alphas") == "deprecated":
        pytest.skip("this scikit-learn is between two forms of alphas")
    added = {"bounds": None} if "positive" in theirs else {}
    assert getattr(ours, name)().get_params() == theirs | added


def assert_same(name, settings, X, y, weights):
    found, expected = (
        getattr(module, name)(**settings).fit(X, y, weights) for module in (ours, linear_model)
    )
    attributes = {one for one in vars(expected) if one.endswith("_") and one[0] != "_"} - {
        "n_iter_",
        "dual_gap_",
        "solver_",
    }
    for attribute in attributes:
        actual, wanted = getattr(found, attribute), getattr(expected, attribute)
        assert np.shape(actual) == np.shape(wanted), attribute
        np.testing.assert_allclose(actual, wanted, rtol=1e-7, atol=1e-7, err_msg=attribute)
    np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-7, strict=True)
    assert found.score(X, y, weights) == pytest.approx(expected.score(X, y, weights))


@pytest.mark.parametrize("targets", [None, 1, 3])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LinearRegression", {}),
        ("LinearRegression", {"fit_intercept": False}),
        ("Ridge", {"alpha": 7.0}),
        ("Lasso", {"alpha": 0.3, "positive": True} | TIGHT),
        ("ElasticNet", {"alpha": 0.3, "l1_ratio": 0.2} | TIGHT),
        ("RidgeCV", {"alphas": [0.1, 10, 100], "store_cv_results": True}),
        (
            "RidgeCV",
            {
                "alphas": [0.1, 10, 100],
                "alpha_per_target": True,
                "scoring": "neg_mean_absolute_error",
            },
        ),
        ("RidgeCV", {"cv": 3}),
    ],
    ids=str,
)
def test_same_results(name, settings, weights, targets):
    settings = settings | ({"alpha_per_target": targets == 3} if "scoring" in settings else {})
    assert_same(name, settings, *oracles.table(targets=targets, noise=3), weights)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LassoCV", {}),
        ("LassoCV", {"alphas": [0.1, 1, 0.01], "cv": KFold(3, shuffle=True, random_state=0)}),
        ("ElasticNetCV", {"l1_ratio": [0.2, 1], "alphas": 8, "fit_intercept": False}),
    ],
    ids=str,
)
def test_same_searches(name, settings, weights):
    assert_same(name, settings | TIGHT, *oracles.table(noise=3), weights)


@pytest.mark.parametrize("shape", [(30_000, 4), (5, 9)], ids=["large", "wide"])
def test_other_shapes(shape):
    X, y = oracles.table(*shape, targets=2)
    assert_same("LinearRegression", {}, X, y, None)
    assert_same("Ridge", {"alpha": np.array([1.0, 50.0])}, X, y, None)


@pytest.mark.parametrize("name", ours.__all__)
@pytest.mark.parametrize("lib", ["torch-float32", "jax-float64"], indirect=True)
def test_arrays_stay_native(lib, name):
    X, y = oracles.table()
    model = getattr(ours, name)().fit(lib(X), lib(y))
    # A descent's last steps are its own, so it is held to those on NumPy.
    expected = getattr(ours if name == "GDRegressor" else linear_model, name)()
    expected = expected.set_params(**TIGHT if "selection" in expected.get_params() else {}).fit(
        X, y
    )
    lib.assert_close(model.coef_, expected.coef_, 1e-9, 1e-3)
    lib.assert_close(model.predict(lib(X)), expected.predict(X), 1e-9, 1e-3)


def test_in_a_pipeline_and_a_grid_search():
    X, y = oracles.table(noise=3)
    found, expected = (
        GridSearchCV(
            make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": [0.1, 10, 100]}
        ).fit(pd.DataFrame(X), y)
        for module in (ours, linear_model)
    )
    np.testing.assert_allclose(
        found.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"]
    )


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "ElasticNet"])
def test_partial_fit_is_exact(name):
    X, y = oracles.table()
    model = getattr(ours, name)().fit(X[:20], y[:20], WEIGHTS[:20])
    for rows in (slice(20, 21), slice(21, 60)):
        model.partial_fit(X[rows], y[rows], WEIGHTS[rows])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan, y)
    expected = getattr(linear_model, name)(**TIGHT if name in ("Lasso", "ElasticNet") else {})
    np.testing.assert_allclose(model.predict(X), expected.fit(X, y, WEIGHTS).predict(X))


def test_partial_fit_is_one_more_epoch():
    X, y = oracles.table()
    model = ours.GDRegressor(
        learning_rate=lambda step: 0.05 / (step + 1), shuffle=False, precondition=False
    )
    for rows in [slice(3), slice(3, 4), slice(4, 60)] * 2:
        model.partial_fit(X[rows], y[rows])
    np.testing.assert_allclose(
        model.coef_, oracles.descend(X, y, model.learning_rate, 2, 1, precondition=False)[0]
    )
    assert len(model.cost_history_) == model.n_iter_ == 6


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RidgeCV", {"alphas": [0.1, 10, 100]}),
        ("LassoCV", TIGHT),
        ("ElasticNetCV", {"l1_ratio": [0.3, 1]} | TIGHT),
    ],
)
def test_metadata_routing(name, settings):
    (X, y), groups = oracles.table(noise=3), np.arange(60) % 7
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        getattr(ours, name)(cv=GroupKFold(3)).fit(X, y, groups=groups)
    with config_context(enable_metadata_routing=True):
        found, expected = (
            make_pipeline(
                getattr(module, name)(cv=GroupKFold(3), **settings).set_fit_request(
                    sample_weight=True
                )
            ).fit(X, y, groups=groups, sample_weight=WEIGHTS)[0]
            for module in (ours, linear_model)
        )
    assert found.alpha_ == pytest.approx(expected.alpha_)
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize("at_predict", [[3, 2, 1, 0], [10, 11, 12, 13]])
def test_names_that_are_not_text_are_positions(at_predict):
    X, y = oracles.table()
    found, expected = (
        module.Ridge().fit(pd.DataFrame(X), y).predict(pd.DataFrame(X, columns=at_predict))
        for module in (ours, linear_model)
    )
    np.testing.assert_allclose(found, expected)


def test_the_cost_history_and_changed_coefficients():
    X, y = oracles.table()
    model = ours.GDRegressor("batch", learning_rate=0.1, epochs=9).fit(X, y)
    np.testing.assert_allclose(
        model.cost_history_, xpfit.fit(X, y, solver=xpfit.BatchGD(0.1, 9)).cost_history
    )
    model.coef_, model.intercept_ = np.ones(4), 2
    np.testing.assert_allclose(model.predict(X), X.sum(axis=1) + 2)


@pytest.mark.parametrize("size", [1, 2, 50])
def test_learning_online_with_default_settings(size):
    X, y = oracles.table(1500, 3)
    X = np.column_stack([X * [1, 100, 0.01], np.arange(1500) // 50 % 2])
    y, model = y + 4 * X[:, 3], ours.GDRegressor()
    for start in range(0, 1500, size):
        model.partial_fit(X[start : start + size], y[start : start + size]).partial_fit(
            X[:0], y[:0]
        )
    np.testing.assert_allclose(
        model.coef_ * X.std(axis=0), oracles.shortest(X, y)[0] * X.std(axis=0), atol=0.15
    )


@pytest.mark.parametrize("size", [10, 60])
def test_singular_values_of_wide_parts(size):
    X, y = oracles.table(60, 90)
    X, model = X * np.logspace(0, -6, 90), xpfit.sklearn.LinearRegression()
    for at in range(0, 60, size):
        model.partial_fit(X[at : at + size], y[at : at + size])
    np.testing.assert_allclose(model.singular_, np.linalg.svd(X - X.mean(axis=0))[1], atol=1e-12)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize("as_matrix", [np.asarray, scipy.sparse.csr_array])
def test_the_dual_gap_is_that_of_the_coefficients(l1_ratio, as_matrix):
    X, y = oracles.table(60, 8, noise=1)
    model = ours.ElasticNet(0.3, l1_ratio=l1_ratio).fit(as_matrix(X), y, check_input=False)

    def cost(coef):
        penalty = l1_ratio * np.abs(coef).sum() + (1 - l1_ratio) * coef @ coef / 2
        return np.var(y - X @ coef) / 2 + 0.3 * penalty

    assert 0 <= model.dual_gap_ < 1e-12 * cost(model.coef_)
    least, coef = cost(model.coef_), model.coef_ + 0.01
    assert model.set_params(fit_intercept=False).dual_gap_ < 1e-12 * least
    moved = dataclasses.replace(model.fit_, coef=coef, intercept=np.mean(y - X @ coef))
    gap = dual_gap(moved, model.set_params(fit_intercept=True)._sample((X, y, None)), False, None)
    assert 0 < cost(coef) - least <= gap < cost(0 * coef)


def test_solver_names_the_route():
    X, y = oracles.table()
    wide = scipy.sparse.random_array((60, 3000), density=0.01, rng=0)
    assert ours.Ridge().fit(X, y).solver_ == "cholesky"
    assert ours.Ridge().fit(wide, y).solver_ == "sparse_cg"
    assert ours.Ridge(solver="svd").fit(X, y).solver_ == "svd"


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso"])
def test_assigned_parameters_predict_without_a_fit(name):
    X, model = oracles.table()[0], getattr(ours, name)()
    model.coef_, model.intercept_ = np.arange(8.0).reshape(2, 4), np.array([1.0, 2.0])
    np.testing.assert_allclose(model.predict(X), X @ model.coef_.T + [1, 2])
    model.intercept_ = [1, 2, 3]
    with pytest.raises(ValueError, match=r"shape \(3,\), for 2 targets"):
        model.predict(X)


def test_singular_values_are_those_of_the_fit():
    X, y = oracles.table()
    model = xpfit.sklearn.LinearRegression()
    assert not hasattr(model, "singular_")
    model.fit(X, y).set_params(fit_intercept=False)
    np.testing.assert_allclose(model.singular_, np.linalg.svdvals(X - X.mean(axis=0)))
