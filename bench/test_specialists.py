"""Exact fits beside the fastest specialist for each job."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host
from bench.test_penalty_peers import duality_gap, label

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore:The best penalty lies at the edge"),
]
in_float64 = pytest.mark.places(dtypes="float64")
#: glmnet's default, which leaves the optimality conditions missed by some percent, and a tight one.
THRESHOLDS = {"glmnet": 1e-7, "glmnet at 1e-11": 1e-11}


def hand_written_ridge(place, l2):
    """The shortest code in that library: centre, multiply and factor, all in float32."""
    if place.backend == "torch":
        xp = peer("torch")

        def solve(matrix, right):
            return xp.cholesky_solve(right[:, None], xp.linalg.cholesky(matrix))[:, 0]
    else:
        xp, linalg = peer("jax.numpy"), peer("jax.scipy.linalg")

        def solve(matrix, right):
            return linalg.cho_solve(linalg.cho_factor(matrix), right)

    def ridge(X, y):
        centred = X - X.mean(0)
        identity = xp.diag(xp.ones_like(X[0]))
        return solve(centred.T @ centred + l2 * len(y) * identity, centred.T @ (y - y.mean()))

    return ridge if place.backend == "torch" else peer("jax").jit(ridge)


@pytest.mark.places(dtypes="float32")
@pytest.mark.parametrize("case", [(40_000, 2_000), (30_000, 6_000)], ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "peer", "xpfit in float64"])
def test_ridge_on_activations(race, scaled, place, case, contender):
    problem = problems.activations(*[scaled(size) for size in case])
    (X, y), l2 = place.put(problem.X, problem.y), problem.l2
    if contender == "xpfit in float64":
        if place.backend != "numpy":
            pytest.skip("float64 is set beside float32 on NumPy alone")
        X, y = X.astype(float), y.astype(float)
    if contender == "peer":
        contender = "scikit-learn" if place.backend == "numpy" else "hand-written Cholesky"
    by_hand = hand_written_ridge(place, l2) if contender == "hand-written Cholesky" else None

    def run():
        if contender == "scikit-learn":
            return peer("sklearn.linear_model").Ridge(l2 * len(y)).fit(X, y).coef_
        return by_hand(X, y) if by_hand else xpfit.fit(X, y, l2=l2).coef

    def check(coef):
        error = np.linalg.norm(host(coef) - problem.ridge) / np.linalg.norm(problem.ridge)
        assert error < (1e-5 if "xpfit" in contender else 1e-2)

    race(f"ridge on activations, {case[1]:,} columns", label(X), contender, run, check)


def lasso_grid(X, y, last=None, count=100):
    """By default glmnet's own for a wide table: down to a hundredth of the first."""
    first = np.abs((y - y.mean()) @ X).max() / len(y)
    return np.geomspace(first, last or first / 100, count)


def glmnet_path(X, y, grid, contender):
    """The intercepts and the coefficients. It is told not to end the path early."""
    control = peer("glmnet.paths.fastnet").FastNetControl(
        thresh=THRESHOLDS[contender], fdev=0, devmax=1, maxit=10**7
    )
    model = peer("glmnet").GaussNet(lambda_values=grid, standardize=False, control=control)
    model.fit(X, y)
    return model.intercepts_, model.coefs_


@in_float64
@pytest.mark.parametrize("case", [(100, 50_000), (1_000, 5_000)], ids=str)
@pytest.mark.parametrize("contender", ["xpfit", *THRESHOLDS])
def test_lasso_path(race, scaled, place, case, contender):
    problem = problems.equicorrelated(*[scaled(size) for size in case])
    X, y = problem.X, problem.y
    grid, data, by_columns = lasso_grid(X, y), place.put(X, y), np.asfortranarray(X)

    def run():
        if contender == "xpfit":
            return xpfit.path(*data, l1_grid=grid, progress=False).coef
        return glmnet_path(by_columns, y, grid, contender)[1]

    def check(coef):
        assert duality_gap(X, y, coef[-1], grid[-1]) < (1e-11 if contender == "xpfit" else 1e-2)

    race(f"100 lasso penalties, {case[0]:,} rows", label(X), contender, run, check)


@in_float64
@pytest.mark.parametrize("contender", ["xpfit", *THRESHOLDS])
def test_lasso_path_in_folds(race, scaled, place, contender):
    problem = problems.equicorrelated(100, scaled(5_000))
    X, y = problem.X, problem.y
    grid, data, folds = lasso_grid(X, y), place.put(X, y), np.arange(100) // 20

    def run():
        if contender == "xpfit":
            return xpfit.cross_validate(*data, l1_grid=grid, progress=False).errors
        glmnet_path(X, y, grid, contender)  # the fits on all rows
        errors = []
        for test in [folds == fold for fold in range(5)]:
            intercepts, coefs = glmnet_path(X[~test], y[~test], grid, contender)
            errors.append(((X[test] @ coefs.T + intercepts - y[test, None]) ** 2).mean(axis=0))
        return np.mean(errors, axis=0)

    def check(errors):
        expected = xpfit.cross_validate(X, y, l1_grid=grid[::33], progress=False).errors
        np.testing.assert_allclose(host(errors)[::33], expected, rtol=0.05)

    race("5 folds × 100 lasso penalties, wide", label(X), contender, run, check)


@in_float64
@pytest.mark.parametrize("contender", ["xpfit", "its own path of 30 points"])
def test_cold_lasso(race, scaled, place, contender):
    problem, l1 = problems.random_walk(scaled(300), scaled(1_000)), 1e-4
    X, y = problem.X, problem.y
    grid, data = lasso_grid(X, y, l1, 30), place.put(X, y)

    def run():
        if contender == "xpfit":
            return xpfit.fit(*data, l1=l1).coef
        return xpfit.path(*data, l1_grid=grid, progress=False).coef[-1]

    def check(coef):
        assert duality_gap(X, y, coef, l1) < 1e-10

    race("cold lasso on random walks", label(X), contender, run, check)


@in_float64
@pytest.mark.parametrize("contender", ["xpfit", "himalaya"])
def test_ridge_of_many_targets(race, benchmark, scaled, place, contender):
    rng, (rows, columns, targets) = np.random.default_rng(0), map(scaled, (500, 2_000, 500))
    X, grid = rng.standard_normal((rows, columns)), np.geomspace(1e-2, 1e3, 10)
    signal = X @ rng.standard_normal((columns, targets)) * rng.uniform(0, 0.1, targets)
    y = signal + rng.standard_normal((rows, targets))
    data = place.put(X, y)

    def run():
        if contender == "xpfit":
            found = xpfit.cross_validate(*data, l2_grid=grid, per_target=True, progress=False)
            return found.best
        peer("himalaya.backend").set_backend("numpy")
        kind = peer("himalaya.kernel_ridge").KernelRidgeCV
        return kind(grid * 0.8 * rows, cv=5, fit_intercept=True, warn=False).fit(X, y)

    def check(model):
        assert (
            np.mean((host(model.predict(data[0] if contender == "xpfit" else X)) - y) ** 2)
            < y.var()
        )

    race("5 folds × 10 ridge penalties for each of 500 targets", label(X), contender, run, check)
    benchmark.extra_info["memory"] = place.peak_memory(run)


@in_float64
@pytest.mark.parametrize("contender", ["xpfit", "lsq_linear on a Cholesky factor"])
def test_bounds(race, scaled, place, contender):
    problem, bounds = problems.ordinary(scaled(10_000, least=1000), 500), (-0.5, 0.5)
    X, y = problem.X, problem.y
    data = place.put(X, y)

    def run():
        if contender == "xpfit":
            return xpfit.fit(*data, bounds=bounds).coef
        centred = X - X.mean(axis=0)
        factor = scipy.linalg.cholesky(centred.T @ centred)
        targets = scipy.linalg.solve_triangular(factor, centred.T @ y, trans="T")
        return scipy.optimize.lsq_linear(factor, targets, bounds, method="bvls").x

    def check(coef):
        residuals = X @ host(coef) - y
        gradient = (residuals - residuals.mean()) @ X / len(y)
        np.testing.assert_allclose(np.clip(host(coef) - gradient, *bounds), host(coef), atol=1e-6)

    race("least squares within bounds", label(X), contender, run, check)
