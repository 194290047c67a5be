"""A pytest plugin that runs scikit-learn's own tests on xpfit's estimators: `make sklearn-tests`."""

import pytest
import sklearn.linear_model

import xpfit.sklearn

#: The tests of scikit-learn 1.10 that may fail, by what they ask for.
EXPECTED = {
    "its wording of an error": """
        cv_estimators_reject_params_with_no_routing_enabled enet_l1_ratio enet_nonfinite_params
        lassocv_alphas_validation raises_value_error_if_sample_weights_greater_than_1d
        ridge_cv_individual_penalties ridge_individual_penalties ridgecv_alphas_validation
        ridgecv_store_cv_results""",
    "a limit of its solvers, or a warning of one": """
        check_input_false enet_coordinate_descent_raises_convergence lasso_alpha_warning
        lbfgs_solver_error raises_value_error_if_positive_and_sparse regularization_limits_ridge_gcv
        ridge_fit_intercept_sparse_error ridge_fit_intercept_sparse_sag ridge_positive_error_test
        ridgecv_alphas_zero enet_coordinate_descent_sparse sparse_input_convergence_warning
        ridge_array_api_support_tag""",
    "the steps of its solvers, or where they stop": """
        1d_multioutput_enet_and_multitask_enet_cv 1d_multioutput_lasso_and_multitask_lasso_cv
        elasticnet_precompute_incorrect_gram lassoCV_does_not_set_precompute lasso_dual_gap n_iter
        overridden_gram_matrix warm_start_convergence
        warm_start_convergence_with_regularizer_decrement""",
    "that X is overwritten": "enet_copy_X_False_check_input_False inplace_data_preprocessing",
}


def pytest_configure():
    for name in set(xpfit.sklearn.__all__) - {"GDRegressor"}:
        setattr(sklearn.linear_model, name, getattr(xpfit.sklearn, name))


def pytest_collection_modifyitems(items):
    reasons = {
        f"test_{name}": reason for reason, names in EXPECTED.items() for name in names.split()
    }
    for item in items:
        if reason := reasons.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=f"it asks for {reason}", strict=False))
