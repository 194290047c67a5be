"""A descent's iterates are a batched fit: the start, and then one member for each epoch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import xpfit
from tests import oracles
from tests.libraries import host

SOLVERS = {
    "batch": xpfit.BatchGD(0.1, 4, keep_iterates=True),
    "minibatch": xpfit.MiniBatchGD(8, 0.05, 4, shuffle=False, keep_iterates=True),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_each_equals_a_plain_loop(lib, name):
    (X, y), solver = lib.stored(*oracles.table()), SOLVERS[name]
    fit = xpfit.fit(lib(X), lib(y), solver=solver, l2=0.1)
    size = getattr(solver, "batch_size", None)
    each = [
        oracles.descend(X, y, solver.learning_rate, count, size, l2=0.1) for count in range(1, 5)
    ]
    lib.assert_close(
        fit.iterates.coef, np.array([np.zeros(4), *[one[0] for one in each]]), 1e-10, 1e-4
    )
    lib.assert_close(fit.iterates.intercept, np.array([0, *[one[1] for one in each]]), 1e-10, 1e-4)
    lib.assert_close(fit.iterates.cost(lib(X), lib(y))[1:], host(fit.cost_history), 1e-10, 1e-4)
    lib.assert_close(fit.iterates[-1].predict(lib(X)), host(fit.predict(lib(X))), 1e-12, 1e-5)
    assert host(fit.iterates.n_iter).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", [xpfit.BatchGD, xpfit.SGD])
@pytest.mark.parametrize("l2", [0.1, [[0.1, 2.0]]], ids=["shared", "per target"])
@pytest.mark.parametrize("unit", [1.0, 1e-100])
def test_of_a_stack_with_several_targets(kind, l2, unit):
    X, y = map(
        np.stack, zip(*[oracles.table(targets=2, seed=seed) for seed in range(3)], strict=True)
    )
    X, y, start = (X + 100) * unit, y * unit, (np.ones((4, 2)), 0.0)
    options = {"l2": np.multiply(l2, unit**2), "init": start}
    fit = xpfit.fit(X, y, solver=kind(keep_iterates=True), **options)
    iterates = fit.iterates
    assert iterates.coef.shape == (fit.n_iter.max() + 1, 3, 4, 2)
    np.testing.assert_allclose(iterates.coef[0], 1)
    np.testing.assert_allclose(iterates.coef[-1], fit.coef)
    np.testing.assert_allclose(iterates.cost(X, y)[1:].T, fit.cost_history, rtol=1e-6)
    np.testing.assert_allclose(fit[1].iterates.intercept, iterates.intercept[:, 1])
    assert iterates.converged[-1].all()
    assert not iterates.converged[0].any()


def test_they_are_saved_and_converted(tmp_path):
    X, y = oracles.table()
    fit = xpfit.fit(X, y, solver=SOLVERS["batch"], features=xpfit.Polynomial(2, 0))
    fit.save(tmp_path / "fit.npz")
    predicted = fit.iterates.predict(X)
    np.testing.assert_array_equal(xpfit.load(tmp_path / "fit.npz").iterates.predict(X), predicted)
    moved = fit.to(torch.zeros(1)).iterates
    assert moved.coef.dtype == torch.float32
    np.testing.assert_allclose(moved.predict(torch.tensor(X).float()), predicted, atol=1e-4)


def test_they_are_kept_only_when_asked():
    X, y = oracles.table()
    assert xpfit.fit(X, y).iterates is None
    assert xpfit.fit(X, y, solver="sgd").iterates is None
    with pytest.raises(ValueError, match="iterates would need"):
        xpfit.fit(X, y, solver=replace(SOLVERS["batch"], epochs=10**12))


def test_only_given_steps_have_derivatives():
    X, y = [torch.tensor(side, requires_grad=True) for side in oracles.table(9, 2)]
    assert torch.autograd.gradcheck(
        lambda y: xpfit.fit(X, y, solver=SOLVERS["batch"]).iterates.coef, y
    )
    tuned = xpfit.fit(X, y, solver=xpfit.SGD(keep_iterates=True))
    assert torch.autograd.grad(tuned.coef.sum(), y, retain_graph=True)[0].isfinite().all()
    assert torch.autograd.grad(tuned.iterates.coef.sum(), y)[0].isnan().all()
