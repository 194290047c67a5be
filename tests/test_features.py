import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

import xpfit
from tests import oracles
from xpfit import Interaction, Polynomial, Sinusoid, Sqrt

X = np.random.default_rng(0).uniform(0.5, 3, (80, 3))


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_polynomial_has_scikit_learns_order(lib, degree):
    expected = PolynomialFeatures(degree, include_bias=False).fit_transform(X - [1, 0, 2])
    lib.assert_close(Polynomial(degree, center=[1, 0, 2])(lib(X)), expected[:, 3:])


def test_terms_follow_the_inputs_in_order(lib):
    a, b, c = X.T
    built = [np.sqrt(c), a * b, np.sin(a), np.sin(c), np.sin(2 * a), np.sin(2 * c), b**2, a / c]
    design = np.column_stack([X, *built])
    y = design @ np.arange(11.0) + 4
    terms = [
        Sqrt(2),
        Interaction(0, 1),
        Sinusoid(2, [0, -1]),
        Polynomial(2, 1),
        lambda X: X[:, 0] / X[:, 2],
    ]
    fit = xpfit.fit(lib(X), lib(y), features=terms)
    lib.assert_close(fit.coef, np.arange(11.0), 1e-10, 1e-2)
    lib.assert_close(fit.predict(lib(X[:5])), y[:5])
    assert fit.feature_names == [
        *("x0", "x1", "x2", "sqrt(x2)", "x0*x1", "sin(x0)", "sin(x2)"),
        *("sin(2*x0)", "sin(2*x2)", "x1^2", "lambda"),
    ]


def test_terms_over_many_blocks(lib):
    X, y = lib.stored(*oracles.table(70_001, 3))
    design = np.column_stack([X, X[:, :1] ** 2, X[:, 1:] ** 3])
    fit = xpfit.fit(lib(X), lib(y), features=[Polynomial(2, 0), lambda X: X[:, 1:] ** 3])
    lib.assert_close(fit.coef, oracles.shortest(design, y)[0])


def test_a_function_is_not_cached(lib):
    power = 2

    def term(X):
        return X[:, 0] ** power

    for power in (2, 3):
        lib.assert_close(
            xpfit.fit(lib(X), lib(X[:, 0] ** power), features=term).coef,
            [0, 0, 0, 1.0],
            single=1e-4,
        )


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda: Sqrt(3), "column 3, but X has 3"),
        (lambda: Sqrt("area"), "no column names"),
        (lambda: Sqrt([0, 1]), "name or position"),
        (lambda: Polynomial(0), "degree must be at least 1"),
        (lambda: Polynomial(2.5), "degree must be a whole number"),
        (lambda: Polynomial(2, center=[1, 2]), "2 values for 3 columns"),
        (lambda: Interaction(0), "two or more"),
        (lambda: [Polynomial], "must be a term"),
        (lambda: lambda X: X.sum(), "one value, or one row"),
        (lambda: lambda X: X - X.mean(axis=0), "each row by itself"),
        (lambda: lambda X: np.log(X - 1), r"lambda\[\d\] is nan at row 0"),
        (lambda: Polynomial(8, [0, 1, 2] * 40), "would need .* of memory"),
    ],
)
def test_bad_terms_are_named(features, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xpfit.fit(X, X[:, 0], features=features())


def test_functions_of_one_name_are_numbered():
    features = [lambda X: X[:, 0] ** 2, np.sin, lambda X: X[:, :2] ** 3]
    names = xpfit.fit(*oracles.table(columns=2), features=features).feature_names
    assert names[2:] == ["lambda", "sin[0]", "sin[1]", "lambda_2[0]", "lambda_2[1]"]
