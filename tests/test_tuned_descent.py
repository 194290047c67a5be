"""Without a rate, the descents end converged within a few epochs, on tables that are hard for them."""

import numpy as np
import pytest

import xpfit
from bench import problems
from tests import oracles
from tests.libraries import host
from xpfit._backend import HOST
from xpfit._data import pieces
from xpfit._data.read import read_data
from xpfit._solvers.descent.sampling import sample_rows

pytestmark = pytest.mark.filterwarnings("error::xpfit.ConvergenceWarning")

DESCENTS = ["batch", "sgd", "minibatch"]


def with_target(X):
    rng = np.random.default_rng(1)
    return problems.Problem(X, X @ rng.normal(size=X.shape[1]) + rng.normal(size=len(X)))


def table(name):
    rng = np.random.default_rng(0)
    if name == "mixed outliers":
        return with_target(rng.standard_cauchy((20_000, 8)) @ (np.eye(8) + 0.9))
    if name == "rows of all sizes":
        return with_target(rng.lognormal(0, 2, (20_000, 1)) * rng.normal(size=(20_000, 40)))
    if name == "rare categories":
        return with_target(1.0 * (rng.random((20_000, 100)) < np.geomspace(0.3, 1e-4, 100)))
    if name == "low rank":
        return with_target(rng.normal(size=(2000, 30)) @ rng.normal(size=(30, 600)))
    if name == "activations":
        return problems.activations(3000, 700)
    rows, columns = problems.SHAPES[name]
    return problems.named(name, min(rows, 20_000), columns, "float64")


OTHERS = ["mixed outliers", "rows of all sizes", "rare categories", "low rank", "activations"]


@pytest.mark.parametrize("solver", DESCENTS)
@pytest.mark.parametrize("name", [*problems.SHAPES, *OTHERS])
def test_defaults_converge_within_sixty_epochs(name, solver):
    problem = table(name)
    fit = xpfit.fit(problem.X, problem.y, l2=problem.l2, solver=solver)
    assert fit.converged
    assert fit.n_iter <= (200 if solver == "batch" else 60)
    gap = problem.gap(problem.cost(fit.coef, fit.intercept))
    assert gap < (1e-6 if solver == "batch" else 1e-3)


@pytest.mark.parametrize("solver", ["batch", "minibatch"])
@pytest.mark.slow
def test_a_preconditioner_of_low_rank(lib32, solver):
    problem = table("activations")
    fit = xpfit.fit(lib32(problem.X), lib32(problem.y), l2=problem.l2, solver=solver)
    assert int(fit.n_iter) <= 25
    assert problem.gap(problem.cost(host(fit.coef), host(fit.intercept))) < 1e-3
    assert (np.diff(host(fit.cost_history)) <= 0).all()


@pytest.mark.parametrize("solver", DESCENTS)
def test_sorted_chunks_of_many_pieces(monkeypatch, solver):
    monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 2**18)
    problem = problems.activations(5000, 600, "float64")
    order = np.argsort(problem.X[:, 0])
    chunks = [(problem.X[rows], problem.y[rows]) for rows in np.array_split(order, 7)]
    fit = xpfit.fit(chunks, l2=problem.l2, solver=solver)
    assert fit.n_iter <= 40
    assert problem.gap(problem.cost(fit.coef, fit.intercept)) < 1e-3


@pytest.mark.parametrize(("shape", "l2"), [((20, 32), 1e-4), ((10, 30), 1e-6), ((3, 20), 1e-6)])
def test_a_faint_ridge_on_a_small_wide_float32_table(shape, l2):
    X, y = [side.astype("f") for side in oracles.table(*shape)]
    problem, fit = problems.Problem(X, y, l2), xpfit.fit(X, y, l2=l2, solver="batch")
    assert fit.n_iter < 200
    assert problem.gap(problem.cost(fit.coef, fit.intercept)) < 1e-4


@pytest.mark.parametrize("shape", [(100, 600), (600, 2400)])
def test_a_wide_table_with_a_few_free_coefficients(shape):
    (X, y), l2 = oracles.table(*shape), np.where(np.arange(shape[1]) < 3, 0, 0.01)
    fit = xpfit.fit(X, y, l2=l2, solver="minibatch")
    centred = X - X.mean(axis=0)
    coef = np.linalg.solve(centred.T @ centred + len(y) * np.diag(l2), centred.T @ y)
    lowest = oracles.cost(X, y, coef, np.mean(y - X @ coef), l2=l2)
    assert fit.n_iter <= 60
    assert oracles.cost(X, y, fit.coef, fit.intercept, l2=l2) < 1.001 * lowest


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "solver", [xpfit.BatchGD(tol=0), xpfit.MiniBatchGD(epochs=300, tol=0)], ids=str
)
def test_long_after_the_minimum_it_stays_there(dtype, solver):
    X, y = oracles.table(300, 20)
    X, y = np.hstack([X, X + X[:, ::-1], X[:, :5]]).astype(dtype), y.astype(dtype)
    fit = xpfit.fit(X, y, solver=solver)
    coef, intercept = oracles.shortest(X.astype(float), y.astype(float), cutoff=1e-5)
    np.testing.assert_allclose(fit.predict(X), X @ coef + intercept, atol=1e-3)
    assert np.abs(fit.coef).max() < 5 * np.abs(coef).max()


@pytest.mark.parametrize("solver", DESCENTS)
def test_a_constant_target_from_a_far_start_stops_early(solver):
    X, y = oracles.table(40, 3)[0], np.full(40, 7.0)
    fit = xpfit.fit(X, y, solver=solver, l2=0.1, init=([100.0, -50.0, 3.0], 40.0))
    assert fit.converged and fit.n_iter < 40
    np.testing.assert_allclose([*fit.coef, fit.intercept], [0, 0, 0, 7], atol=1e-9)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("dtype", "apart"), [("float32", 4e-4), ("float64", 3e-8)])
def test_columns_whose_difference_rounds_away_in_the_gram_matrix(dtype, apart, seed):
    rng = np.random.default_rng(seed)
    columns, differences = rng.normal(size=(2, 1000, 20))
    X = np.hstack([columns, columns + apart * differences]).astype(dtype)
    y = (columns[:, 0] + differences[:, 0] + 0.1 * rng.normal(size=1000)).astype(dtype)
    fit = xpfit.fit(X, y, solver="batch")
    X, y = X.astype(float), y.astype(float)
    lowest = oracles.cost(X, y, *oracles.shortest(X, y, cutoff=1e-12))
    assert oracles.cost(X, y, fit.coef, fit.intercept) < 1.001 * lowest


@pytest.mark.parametrize("batch_size", [5, 500, 10_000])
def test_any_batch_size(batch_size):
    problem = table("activations")
    solver = xpfit.MiniBatchGD(batch_size, epochs=60)
    fit = xpfit.fit(problem.X, problem.y, l2=problem.l2, solver=solver)
    assert problem.gap(problem.cost(fit.coef, fit.intercept)) < 1e-3


def test_the_sample_tells_the_gram_matrix_despite_outliers_and_weights():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_cauchy((50_000, 3)), rng.lognormal(0, 2, 50_000)
    weights[::3] = 0
    gram = X.T * weights @ X / weights.sum()
    data = read_data(HOST, X, X[:, 0], weights).data.without_targets()
    rows = sample_rows(data, 1 / np.diag(gram)[:, None], 500).rows
    assert rows.shape == (500, 3)
    np.testing.assert_allclose(
        np.linalg.eigvals(np.linalg.solve(gram, rows.T @ rows)), 1, atol=0.05
    )


def test_the_steps_are_stochastic():
    X, y = oracles.table(5000)
    first, second = [
        xpfit.fit(X, y, solver=xpfit.SGD(epochs=1, tol=0, seed=seed)) for seed in (0, 1)
    ]
    assert 1e-5 < np.abs(first.coef - second.coef).max() < 0.1
