"""The descents beside the loops and estimators that people use."""

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.test_exact_peers import near_minimum

pytestmark = pytest.mark.filterwarnings("ignore:Maximum number of iteration")

SHAPES = [(200_000, 20), (100_000, 100)]
on_numpy = pytest.mark.places(backends="numpy", dtypes="float64")


def label(problem):
    return "{:,}×{:,}".format(*problem.X.shape)


def ours(X, y, solver):
    return lambda: xpfit.fit(X, y, solver=solver, progress=False)


def pipeline(problem, **settings):
    linear, preprocessing = peer("sklearn.linear_model"), peer("sklearn.preprocessing")

    def run():
        scaler = preprocessing.StandardScaler()
        model = linear.SGDRegressor(random_state=0, **settings).fit(
            scaler.fit_transform(problem.X), problem.y
        )
        coef = model.coef_ / scaler.scale_
        return coef, model.intercept_ - scaler.mean_ @ coef

    return run


def as_good_as(problem, solver):
    """For given steps: about where xpfit's own end, whatever the order of the rows."""
    fit = xpfit.fit(problem.X, problem.y, solver=solver)
    return near_minimum(problem, 3 * problem.gap(problem.cost(fit.coef, fit.intercept)) + 1e-4)


def z_scored(problem):
    return problems.Problem((problem.X - problem.X.mean(axis=0)) / problem.X.std(axis=0), problem.y)


@on_numpy
@pytest.mark.parametrize("contender", ["xpfit", "textbook loop"])
def test_batch(race, scaled, place, contender):
    problem = problems.ordinary(scaled(100_000), 50)
    X, y, solver = problem.X, problem.y, xpfit.BatchGD(1e-3, 500, precondition=False)
    design = np.column_stack([X, np.ones(len(y))])

    def loop():
        theta, residual, history = np.zeros(51), -y, []
        for _ in range(500):
            theta = theta - 1e-3 / len(y) * (residual @ design)
            residual = design @ theta - y
            history.append(residual @ residual / (2 * len(y)))
        return theta[:-1], theta[-1]

    run = ours(X, y, solver) if contender == "xpfit" else loop
    race("500 batch steps", label(problem), contender, run, as_good_as(problem, solver))


@on_numpy
@pytest.mark.parametrize("case", SHAPES, ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "SGDRegressor"])
def test_sgd_given_rate(race, scaled, place, case, contender):
    problem, solver = problems.ordinary(scaled(case[0]), case[1]), xpfit.SGD(1e-3, 5)
    run = ours(problem.X, problem.y, solver)
    if contender != "xpfit":
        run = pipeline(
            problem, penalty=None, learning_rate="constant", eta0=1e-3, max_iter=5, tol=None
        )
    race("SGD, given rate, 5 epochs", label(problem), contender, run, as_good_as(problem, solver))


@on_numpy
@pytest.mark.parametrize("case", SHAPES, ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "SGDRegressor", "SGDRegressor(average=True)"])
def test_sgd_defaults(race, scaled, place, case, contender):
    problem = problems.ordinary(scaled(case[0]), case[1])
    run, gap = ours(problem.X, problem.y, "sgd"), 1e-3
    if contender == "SGDRegressor":  # which stops where it likes
        run, gap = pipeline(problem), np.inf
    elif contender != "xpfit":  # told in advance how few epochs are enough
        for epochs in range(1, 30):
            run = pipeline(problem, penalty=None, average=True, max_iter=epochs, tol=None)
            if problem.gap(problem.cost(*run())) < gap:
                break
        else:
            pytest.skip(f"{contender} does not come within 1e-3 on {label(problem)}")
    race("SGD to within 1e-3", label(problem), contender, run, near_minimum(problem, gap))


@pytest.mark.headline({"torch.optim": 10})
@pytest.mark.places(backends="torch jax", dtypes="float32")
@pytest.mark.parametrize("side", ["xpfit", "optimiser loop"])
def test_minibatch(race, scaled, place, side):
    rows, columns, size, epochs = (
        (100_000, 50, 32, 5) if place.device == "cpu" else (1_000_000, 100, 256, 1)
    )
    rows = scaled(rows, least=size) // size * size
    problem = z_scored(problems.ordinary(rows, columns, place.dtype))
    X, y = place.put(problem.X, problem.y)
    solver = xpfit.MiniBatchGD(size, 0.01, epochs)
    name, loop = {"torch": ("torch.optim", torch_loop), "jax": ("optax", optax_loop)}[place.backend]
    contender = side if side == "xpfit" else name
    run = ours(X, y, solver) if contender == "xpfit" else loop(X, y, solver)
    race(
        f"MiniBatchGD({size}), {epochs} epochs",
        label(problem),
        contender,
        run,
        as_good_as(problem, solver),
    )


def torch_loop(X, y, solver):
    torch = peer("torch")

    def run():
        model = torch.nn.Linear(X.shape[1], 1, device=X.device)
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        optimiser = torch.optim.SGD(model.parameters(), lr=solver.learning_rate)
        for _ in range(solver.epochs):
            for rows in torch.randperm(len(y), device=X.device).split(solver.batch_size):
                optimiser.zero_grad()
                (torch.nn.functional.mse_loss(model(X[rows])[:, 0], y[rows]) / 2).backward()
                optimiser.step()
        return model.weight, model.bias

    return run


def optax_loop(X, y, solver):
    jax, optax = peer("jax"), peer("optax")
    optimiser = optax.sgd(solver.learning_rate)

    @jax.jit
    def run(X, y, key):
        def step(state, rows):
            gradient = jax.grad(lambda p: optax.l2_loss(X[rows] @ p[0] + p[1], y[rows]).mean())(
                state[0]
            )
            updates, inner = optimiser.update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), inner), None

        def epoch(state, key):
            order = jax.random.permutation(key, len(y)).reshape(-1, solver.batch_size)
            return jax.lax.scan(step, state, order)[0], None

        start = (jax.numpy.zeros(X.shape[1]), jax.numpy.zeros(()))
        return jax.lax.scan(
            epoch, (start, optimiser.init(start)), jax.random.split(key, solver.epochs)
        )[0][0]

    return lambda: run(X, y, jax.random.key(0))
