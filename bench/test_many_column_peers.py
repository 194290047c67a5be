"""The self-tuned descents on float32 activations, where a Gram matrix is dear."""

import itertools
import time

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer, seconds
from bench.test_descent_peers import label
from bench.test_exact_peers import near_minimum

pytestmark = pytest.mark.places(backends="numpy", dtypes="float32")

GAP = 1e-3
#: An optimiser that is not within the gap after this many times xpfit's time has not reached it.
PATIENCE = 6
#: Rows in a step of PyTorch's optimisers. Fewer would spend their time on calls.
TORCH_BATCH = 128


def activations(scaled, rows, columns):
    return problems.activations(scaled(rows, large=True), scaled(columns, large=True))


def ours(problem, solver):
    return lambda: xpfit.fit(problem.X, problem.y, l2=problem.l2, solver=solver, progress=False)


# Each optimiser yields coef and the intercept after each epoch, on centred columns.


def sgd_regressor(problem, rate):
    mean = problem.X.mean(axis=0)
    X, y = problem.X - mean, problem.y - problem.y.mean()
    settings = {"learning_rate": "constant", "eta0": rate, "average": len(y), "random_state": 0}
    model = peer("sklearn.linear_model").SGDRegressor(
        alpha=problem.l2, fit_intercept=False, **settings
    )
    while True:
        coef = model.partial_fit(X, y).coef_.copy()
        yield coef, problem.y.mean() - mean @ coef


def torch_optimiser(name, **settings):
    def epochs(problem, rate):
        torch, mean = peer("torch"), problem.X.mean(axis=0)
        X, y = map(torch.from_numpy, (problem.X - mean, problem.y - problem.y.mean()))
        coef = torch.zeros(X.shape[1], requires_grad=True)
        optimiser = getattr(torch.optim, name)([coef], rate, weight_decay=problem.l2, **settings)
        while True:
            for rows in torch.randperm(len(y)).split(TORCH_BATCH):
                optimiser.zero_grad()
                (torch.nn.functional.mse_loss(X[rows] @ coef, y[rows]) / 2).backward()
                optimiser.step()
            yield (found := coef.detach().numpy().copy()), problem.y.mean() - mean @ found

    return epochs


#: With the rates to try, times the number of columns.
OPTIMISERS = {
    "SGDRegressor": (sgd_regressor, (3, 1, 0.3)),
    "torch.optim.SGD with momentum": (torch_optimiser("SGD", momentum=0.9), (30, 10, 3)),
    "torch.optim.Adam": (torch_optimiser("Adam"), (3, 1, 0.3)),
}


def trial(problem, epochs, budget):
    """The gap that it reaches within so many seconds, or else GAP, and its epochs."""
    found, deadline = [], time.perf_counter() + budget
    # Judging an epoch would wake NumPy's threads, and they would slow the next.
    while time.perf_counter() < deadline or not found:
        found.append(next(epochs))
    coefs, intercepts = map(np.array, zip(*found, strict=True))
    with np.errstate(all="ignore"):
        squares = np.mean((problem.X @ coefs.T + intercepts - problem.y[:, None]) ** 2, 0, float)
        gaps = problem.gap((squares + problem.l2 * np.sum(coefs**2, axis=1)) / 2)
    gaps = np.maximum(np.nan_to_num(gaps, nan=np.inf), GAP)
    return gaps.min(), int(gaps.argmin()) + 1 if gaps.min() == GAP else len(gaps)


@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn's Ridge", *OPTIMISERS])
def test_minibatch(race, scaled, place, contender):
    problem = activations(scaled, 30_000, 6_000)
    run, gap = ours(problem, "minibatch"), GAP
    if contender in OPTIMISERS:
        (epochs, multiples), budget = OPTIMISERS[contender], PATIENCE * seconds(place, run)[0]
        rates = [multiple / problem.X.shape[1] for multiple in multiples]
        gap, count, rate = min(
            (*trial(problem, epochs(problem, rate), budget), rate) for rate in rates
        )
        contender += f" at rate {rate:.1g}" + f", not reached: {gap:.0e}" * bool(gap > GAP)
        gap *= 10  # its order of rows is drawn anew

        def run():
            return next(itertools.islice(epochs(problem, rate), count - 1, None))

    elif contender != "xpfit":
        ridge = peer("sklearn.linear_model").Ridge(problem.l2 * len(problem.y))

        def run():
            return ridge.fit(problem.X, problem.y).coef_, ridge.intercept_

    race('"minibatch" to within 1e-3', label(problem), contender, run, near_minimum(problem, gap))


@pytest.mark.parametrize("contender", ["xpfit", "conjugate-gradient loop"])
def test_batch(race, scaled, place, contender):
    """The loop is told the minimum, while xpfit has to find out when to stop."""
    problem = activations(scaled, 60_000, 3_000)
    X, y, enough = problem.X, problem.y, problem.minimum * (1 + 0.99 * GAP)

    def loop():
        mean, target = X.mean(axis=0), y - y.mean()
        coef, cost = np.zeros_like(mean), np.var(y, dtype=float) / 2
        residual = direction = target @ X / len(y)
        while cost > enough:
            product = (X @ direction - mean @ direction) @ X / len(y) + problem.l2 * direction
            square = residual @ residual
            length = square / (direction @ product)
            coef, cost = coef + length * direction, cost - float(length * square) / 2
            residual = residual - length * product
            direction = residual + residual @ residual / square * direction
        return coef, y.mean() - mean @ coef

    run = ours(problem, xpfit.BatchGD(tol=GAP)) if contender == "xpfit" else loop
    race("batch to within 1e-3", label(problem), contender, run, near_minimum(problem, GAP))
