"""What a caller waits for beside the arithmetic: compiling, and the many small calls of a derivative."""

import itertools

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host

pytestmark = pytest.mark.full
on_jax = pytest.mark.places(backends="jax", dtypes="float32")


@on_jax
@pytest.mark.parametrize("rows", [1100, 100_000])
def test_a_new_row_count(timed, benchmark, place, rows):
    problem, counts = problems.ordinary(rows + 600, 10, place.dtype), itertools.count(rows)

    def run():
        count = next(counts)
        X, y = place.put(problem.X[:count], problem.y[:count])
        return xpfit.fit(X, y).predict(X)

    def check(values):
        assert np.corrcoef(host(values), problem.y[: len(values)])[0, 1] > 0.5

    timed(run, check, kind="wait", case=f"fit and predict, a new row count near {rows:,}")
    benchmark.extra_info["memory"] = place.peak_memory(lambda: [run() for _ in range(10)]) / 10


@on_jax
@pytest.mark.parametrize("solver", ["batch", "sgd", "minibatch"])
def test_a_first_descent(timed, place, solver):
    problem = problems.ordinary(20_000, 20, place.dtype)
    X, y = place.put(problem.X, problem.y)

    def run():
        place.forget_compiled()
        return xpfit.fit(X, y, solver=solver)

    def check(fit):
        assert problem.gap(float(fit.cost(X, y))) < 2e-3

    timed(run, check, kind="wait", case=f'the first "{solver}" fit, 20,000×20')


def head_loss(xp, contender, l2=0.1):
    """The error on query rows of a ridge that is fitted to support rows, as in few-shot learning."""

    def loss(X, y, query):
        if contender == "xpfit":
            return (xpfit.fit(X, y, l2=l2).predict(query) ** 2).mean()
        mean_x, mean_y = X.mean(0), y.mean(0)
        X, ridge = X - mean_x, l2 * len(X) * xp.diag(xp.ones_like(mean_x))
        coef = xp.linalg.solve(X.T @ X + ridge, X.T @ (y - mean_y))
        return (((query - mean_x) @ coef + mean_y) ** 2).mean()

    return loss


@pytest.mark.places(backends="torch jax", dtypes="float32")
@pytest.mark.parametrize("case", [(25, 64), (100, 16), (2000, 128)], ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "by hand"])
def test_a_ridge_head(race, place, case, contender):
    rng = np.random.default_rng(0)
    X, y, query = place.put(*[rng.normal(size=(case[0], size)) for size in (case[1], 5, case[1])])
    xp = peer("torch" if place.backend == "torch" else "jax.numpy")

    def gradient(contender):
        if place.backend == "torch":
            live = X.detach().requires_grad_()
            return xp.autograd.grad(head_loss(xp, contender)(live, y, query), live)[0]
        jax = peer("jax")
        place.forget_compiled()
        return jax.jit(jax.grad(head_loss(xp, contender)))(X, y, query)

    def check(found):
        expected = host(gradient("by hand"))
        np.testing.assert_allclose(host(found), expected, atol=1e-3 * np.abs(expected).max())

    job = "gradient" if place.backend == "torch" else "compiling the gradient"
    size = "{:,}×{:,}".format(*case)
    race(f"{job} of a ridge head", size, contender, lambda: gradient(contender), check)
