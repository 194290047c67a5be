"""With a rate, each descent is the textbook recurrence. Without, it finds the minimum."""

import pickle
import re

import numpy as np
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import host, shared
from xpfit._backend import HOST
from xpfit._solvers.descent.order import seed_digits, shuffled

ROWS = 150
WEIGHTS = np.random.default_rng(1).integers(0, 4, ROWS) * 7.0
DESCENTS = ["batch", "sgd", "minibatch"]


def solver_for(batch_size, rate, epochs, momentum=None, **options):
    if batch_size is None:
        return xpfit.BatchGD(rate, epochs, momentum=momentum, **options)
    return xpfit.MiniBatchGD(batch_size, rate, epochs, shuffle=False, momentum=momentum, **options)


def assert_follows_loop(lib, batch_size, rate, epochs, rows=ROWS, columns=4, **options):
    X, y = lib.stored(*oracles.table(rows, columns))
    coef, intercept, costs = oracles.descend(X, y, rate, epochs, batch_size, **options)
    names = {"weights": "sample_weight", "intercept": "fit_intercept", "l2": "l2", "init": "init"}
    arguments = {names[name]: options.pop(name) for name in names if name in options}
    fit = xpfit.fit(
        lib(X), lib(y), solver=solver_for(batch_size, rate, epochs, **options), **arguments
    )
    lib.assert_close(fit.coef, coef, 1e-10, 1e-4)
    lib.assert_close(fit.intercept, intercept, 1e-10, 2e-4)
    np.testing.assert_allclose(host(fit.cost_history), costs, rtol=lib.pick(1e-10, 1e-3))
    assert (int(fit.n_iter), fit.rank) == (epochs, None)


@pytest.mark.parametrize("batch_size", [None, 1, 16])
@pytest.mark.parametrize("l2", [0.0, 0.2])
def test_iterates_equal_a_plain_loop(lib, batch_size, l2):
    assert_follows_loop(lib, batch_size, 0.02, 6, l2=l2)


@pytest.mark.parametrize(("batch_size", "l2"), [(1, 0.0), (4, 0.0), (16, 0.2)])
def test_momentum_equals_a_plain_loop(lib, batch_size, l2):
    assert_follows_loop(lib, batch_size, 0.005, 4, momentum=0.8, l2=l2)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_all_settings_at_once(lib64, batch_size):
    assert_follows_loop(
        lib64,
        batch_size,
        lambda step: 0.02 if step < 3 else 0.05 / step**0.5,
        5,
        weights=WEIGHTS,
        l2=np.array([0, 0.5, 2, 0.1]),
        init=(np.ones(4), -1.0),
        precondition=False,
        momentum=0.6,
        **({} if batch_size is None else {"average": True}),
    )


@pytest.mark.parametrize("batch_size", [None, 1, 5, 64, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {"intercept": False},
        {"weights": WEIGHTS},
        {"precondition": False, "l2": 100.0},  # each step wipes out the coefficients
        {"precondition": False, "l2": 60.0},
        {"init": (np.arange(4.0), 3.0)},
    ],
    ids=["origin", "weights", "full decay", "fast decay", "init"],
)
@pytest.mark.parametrize("lib", ["numpy-float64"], indirect=True)
def test_each_setting(lib, batch_size, options):
    assert_follows_loop(lib, batch_size, 0.01, 4, **options)
    if batch_size:
        assert_follows_loop(lib, batch_size, 0.01, 3, average=True, **options)
        assert_follows_loop(
            lib, batch_size, lambda step: step % 3 / 300, 3, momentum=0.5, **options
        )


@pytest.mark.parametrize("lib", ["numpy-float64", "torch-float64"], indirect=True)
def test_long_and_wide(lib):
    assert_follows_loop(lib, 1, 0.001, 2, rows=9001, columns=30, l2=0.1, average=True)
    assert_follows_loop(lib, None, 0.01, 30, rows=20, columns=50)
    assert_follows_loop(lib, None, 0.003, 1100)


@pytest.mark.parametrize("rows", [1, 7, 1024, 1025, 5003])
def test_an_epoch_visits_each_row_once_in_a_new_order(rows):
    orders = [order(rows, seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0), (2**40, 0)]]
    assert all(sorted(one) == list(range(rows)) for one in orders)
    if rows > 7:
        assert np.abs(np.corrcoef([np.arange(rows), *orders]) - np.eye(5)).max() < 0.12


def order(rows, seed, epoch):
    return shuffled(HOST, rows, np.array(seed_digits(seed)), np.array([epoch]))(np.arange(rows))


def test_one_seed_gives_one_order_everywhere(lib):
    X, y = lib.stored(*oracles.table(1100))
    coef, *_ = oracles.descend(X, y, 0.02, 2, 1, orders=[order(1100, 5, epoch) for epoch in (0, 1)])
    lib.assert_close(
        xpfit.fit(lib(X), lib(y), solver=xpfit.SGD(0.02, 2, seed=5)).coef, coef, 1e-10, 1e-4
    )


def test_history_keeps_its_digits_as_the_cost_vanishes(lib):
    X, y = lib.stored(*oracles.table(40_000, noise=lib.pick(1e-5, 1e-2)))
    costs = oracles.descend(X, y, 0.3, 80)[2]
    fit = xpfit.fit(lib(X), lib(y), solver=xpfit.BatchGD(0.3, 80))
    np.testing.assert_allclose(host(fit.cost_history), costs, rtol=lib.pick(1e-8, 1e-3))


def gap(fit, X, y, **options):
    lowest = oracles.cost(X, y, *oracles.shortest(X, y, options.get("weights")), **options)
    return (
        oracles.cost(X, y, host(fit.coef).astype(float), host(fit.intercept), **options) / lowest
        - 1
    )


@pytest.mark.parametrize("solver", DESCENTS)
def test_defaults_find_the_minimum(lib, solver):
    X, y = oracles.conditioned(300, 6, 30, noise=0.1)
    X, y = lib.stored(X * np.geomspace(1e-3, 1e4, 6), y + 50)
    fit = xpfit.fit(lib(X), lib(y), solver=solver)
    assert bool(fit.converged)
    assert gap(fit, X, y) < 1e-3
    lib.assert_close(fit.cost_history[-1], host(fit.cost(lib(X), lib(y))), 1e-9, 1e-3)


def hard_tables():
    from sklearn import datasets

    rng = np.random.default_rng(0)
    yield "diabetes", *datasets.load_diabetes(return_X_y=True, scaled=False)
    yield "cancer", *datasets.load_breast_cancer(return_X_y=True)
    yield "digits", *datasets.load_digits(return_X_y=True)
    X = rng.standard_cauchy((3000, 5))
    yield "heavy tails", X, X.sum(axis=1) + rng.normal(size=3000)
    x = np.linspace(0, 1, 5000)
    yield "sorted", np.column_stack([x, x**2, x**3]), np.sin(5 * x)
    X, y = oracles.table(200, 3)
    yield "duplicates", X[:, [0, 1, 2, 0]], y
    yield "seven rows", *oracles.table(7, 2)
    yield "little noise", *oracles.table(500, 8, noise=1e-3)


@pytest.mark.parametrize("solver", DESCENTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_defaults_on_hard_tables(solver, dtype):
    for name, X, y in hard_tables():
        X, y = X.astype(dtype), y.astype(dtype)
        if name != "little noise" or dtype == np.float64:
            assert gap(xpfit.fit(X, y, solver=solver), X.astype(float), y.astype(float)) < 1e-3, (
                name
            )


@pytest.mark.parametrize("solver", ["normal", *DESCENTS])
@pytest.mark.parametrize(
    ("name", "separator", "target"),
    [
        ("housing.csv", ",", "median_house_value"),
        ("winequality-red.csv", ";", "quality"),
        ("mpg.csv", ",", "mpg"),
    ],
)
@pytest.mark.parametrize("lib", ["numpy-float64", "torch-float32", "jax-float32"], indirect=True)
def test_defaults_on_real_tables(lib, solver, name, separator, target):
    import pandas

    frame = pandas.read_csv(shared(name), sep=separator).select_dtypes("number").dropna()
    X, y = lib.stored(frame.drop(columns=target), frame[target])
    assert gap(xpfit.fit(lib(X), lib(y), solver=solver), X, y) < 1e-3


@pytest.mark.parametrize(
    "solver",
    [
        *DESCENTS,
        xpfit.BatchGD(momentum=0),
        xpfit.BatchGD(momentum=0.5),
        xpfit.SGD(average=False),
        xpfit.SGD(momentum=0.9),
        xpfit.MiniBatchGD(momentum=0.5),
        xpfit.SGD(precondition=False),
    ],
    ids=str,
)
def test_all_solvers_minimise_one_cost(solver):
    X, y = oracles.table(ROWS, targets=2)
    options = {"l2": [[0.01, 3.0]], "sample_weight": WEIGHTS, "features": xpfit.Sinusoid(1, 0)}
    lowest = reference.fit(X, y, **options).cost(X, y, WEIGHTS)
    assert (
        0
        <= xpfit.fit(X, y, solver=solver, **options).cost(X, y, WEIGHTS) / lowest - 1 + 1e-12
        < 1e-3
    )


@pytest.mark.parametrize("solver", DESCENTS)
def test_exact_data_and_a_start_at_the_minimum(solver):
    X, y = oracles.table(noise=0)
    np.testing.assert_allclose(xpfit.fit(X, y, solver=solver).predict(X), y, atol=1e-4)
    assert xpfit.fit(X, np.full(60, 2.5), solver=solver).intercept == 2.5
    X, y = oracles.table()
    assert xpfit.fit(X, y, solver=solver, init=xpfit.fit(X, y)).n_iter == 1


def test_converged_is_cautious_on_a_plateau():
    X, y = oracles.conditioned(400, 2, 1000, noise=0.01)
    y = y + 300 * (np.linalg.svd(X - X.mean(axis=0))[2][-1] @ X.T)
    fit = xpfit.fit(X, y, solver=xpfit.BatchGD(0.3))
    assert fit.cost_history[-2] / fit.cost_history[-1] - 1 < 1e-3
    assert gap(fit, X, y) > 1
    assert not fit.converged


def test_tol_stops_a_given_rate_early():
    X, y = oracles.table()
    fit = xpfit.fit(X, y, solver=xpfit.BatchGD(0.1, tol=1e-4))
    assert fit.converged
    assert 1e-6 < gap(fit, X, y) <= 1e-4
    np.testing.assert_allclose(fit.cost_history, oracles.descend(X, y, 0.1, int(fit.n_iter))[2])


def test_running_out_of_epochs_warns_at_the_call():
    with pytest.warns(xpfit.ConvergenceWarning, match="ran out of epochs") as caught:
        fit = xpfit.fit(*oracles.conditioned(100, 8, 100, 0.01), solver=xpfit.BatchGD(epochs=2))
    assert not fit.converged
    assert caught[0].filename == __file__


@pytest.mark.parametrize("batch_size", [None, 1, 16])
def test_divergence_names_a_stable_rate(lib, batch_size):
    X, y = map(lib, oracles.table(ROWS))
    with pytest.raises(xpfit.DivergenceError) as caught:
        xpfit.fit(X, y, solver=solver_for(batch_size, 5.0, 6))
    rate = float(re.search(r"learning_rate=(\S+) would be stable", str(caught.value))[1])
    assert float(xpfit.fit(X, y, solver=solver_for(batch_size, rate, 6)).score(X, y)) > 0.9


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_divergence_keeps_its_finite_costs(dtype):
    X, y = [side.astype(dtype) for side in oracles.table()]
    with pytest.raises(xpfit.DivergenceError) as caught:
        xpfit.fit(X, y, solver=xpfit.BatchGD(5.0))
    history = pickle.loads(pickle.dumps(caught.value)).cost_history
    costs = oracles.descend(X.astype(float), y.astype(float), 5.0, len(history) - 2)[2]
    np.testing.assert_allclose(history[:-2], costs, rtol=1e-3)
    assert np.finfo(dtype).max ** 0.9 < history[-1] < np.inf


def test_slow_divergence_is_caught_too():
    X, y = oracles.table()
    limit = 2 / np.linalg.eigvalsh(np.corrcoef(X.T))[-1]
    xpfit.fit(X, y, solver=xpfit.BatchGD(limit * 0.999))
    with pytest.raises(xpfit.DivergenceError):
        xpfit.fit(X, y, solver=xpfit.BatchGD(limit * 1.001))


@pytest.mark.parametrize(
    "solver", [xpfit.SGD(1e-5, 1), xpfit.MiniBatchGD(epochs=2, tol=0)], ids=["sgd", "minibatch"]
)
def test_stochastic_solvers_build_no_square_matrix(solver):
    import tracemalloc

    X, y = oracles.table(200, 6000)
    tracemalloc.start()
    xpfit.fit(X, y, solver=solver)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 * 8 / 10


@pytest.mark.parametrize("solver", DESCENTS)
@pytest.mark.filterwarnings("ignore::xpfit.ConvergenceWarning")
def test_a_nearly_flat_direction_is_not_overlooked(solver):
    rng = np.random.default_rng(0)
    left, right = (
        np.linalg.qr(rng.normal(size=(600, 41)))[0],
        np.linalg.qr(rng.normal(size=(40, 40)))[0],
    )
    X = left[:, :40] * np.append(np.geomspace(1, 0.01, 39), 2e-7) @ right
    y = X @ rng.normal(size=40) + 0.3 * left[:, 39] + left[:, 40]
    fit = xpfit.fit(X, y, solver=solver)
    assert gap(fit, X, y) < 1e-3 or not fit.converged


@pytest.mark.parametrize(
    "solver", [xpfit.MiniBatchGD(60, 2.01, 50), xpfit.BatchGD(lambda step: 2.01, 50)]
)
def test_slow_divergence_of_other_kinds(solver):
    with pytest.raises(xpfit.DivergenceError):
        xpfit.fit(*oracles.table(columns=1), solver=solver)


def test_a_penalised_constant_column_decays():
    X, y = oracles.table()
    X[:, 3] = 5
    fit = xpfit.fit(X, y, l2=0.1, solver=xpfit.BatchGD(0.1, 3000), init=(np.ones(4), 0))
    np.testing.assert_allclose(fit.coef, oracles.exact(X, y, l2=0.1)[0], atol=1e-10)
