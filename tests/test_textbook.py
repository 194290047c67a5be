import numpy as np
import pytest

from tests import oracles
from tests.libraries import host, shared
from xpfit.textbook import LinearRegression


def loop(design, y, alpha, iterations, batch_size=None):
    coef, intercept, costs = oracles.descend(
        design, y, alpha, iterations, batch_size, precondition=False
    )
    return np.append(intercept, coef)[:, None], costs


def test_happiness_equals_a_plain_loop(lib):
    import pandas

    frame = pandas.read_csv(shared("world-happiness-report-2017.csv"))
    X, y = lib.stored(frame[["Economy..GDP.per.Capita."]], frame["Happiness.Score"])
    theta, costs = LinearRegression(lib(X), lib(y[:, None])).train(0.01, 500)
    expected_theta, expected_costs = loop((X - X.mean()) / X.std(), y, 0.01, 500)
    lib.assert_close(theta, expected_theta)
    lib.assert_close(costs, expected_costs)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_terms_come_after_normalising_and_training_carries_on(lib, batch_size):
    X, y = lib.stored(*oracles.table(50, 2))
    new, new_y = lib.stored(*oracles.table(9, 2, seed=1))

    def design(rows):
        a, b = ((rows - X.mean(axis=0)) / X.std(axis=0)).T
        return np.column_stack([a, b, np.sin(a), np.sin(b), a * a, a * b, b * b])

    model = LinearRegression(lib(X), lib(y), polynomial_degree=2, sinusoid_degree=1)
    model.train(0.02, 10, batch_size)
    theta, costs = model.train(0.02, 10, batch_size)
    expected, expected_costs = loop(design(X), y, 0.02, 20, batch_size)
    predictions = design(new) @ expected[1:, 0] + expected[0]
    lib.assert_close(theta, expected)
    lib.assert_close(costs, expected_costs[10:])
    lib.assert_close(model.features_mean, X.mean(axis=0))
    lib.assert_close(model.features_deviation, X.std(axis=0))
    lib.assert_close(model.predict(lib(new)), predictions)
    lib.assert_close(model.get_cost(lib(new), lib(new_y)), np.mean((predictions - new_y) ** 2) / 2)
    with_ones = np.column_stack([np.ones(9), design(new)])
    lib.assert_close(LinearRegression.hypothesis(lib(with_ones), theta), predictions[:, None])


def test_without_normalising_and_one_step_at_a_time():
    X, y = oracles.table()
    for labels in (y, y[:, None]):
        model = LinearRegression(X, labels, normalize_data=False)
        for _ in range(3):
            model.gradient_step(0.01)
        np.testing.assert_allclose(host(model.theta), loop(X, y, 0.01, 3)[0])
        assert model.predict(X).shape == labels.shape


def test_a_constant_column_is_harmless():
    X, y = oracles.table(columns=1)
    model = LinearRegression(np.column_stack([X, np.full(60, 0.1)]), y)
    np.testing.assert_allclose(
        model.train(0.1)[0][:, 0],
        [*loop((X - X.mean()) / X.std(), y, 0.1, 500)[0][:, 0], 0],
        atol=1e-12,
    )
