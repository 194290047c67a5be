"""First and second derivatives, against finite differences."""

import jax
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import xpfit
from tests import oracles
from tests.libraries import host

on_torch = pytest.mark.parametrize("lib", ["torch-float64"], indirect=True)
on_jax = pytest.mark.parametrize("lib", ["jax-float64"], indirect=True)
on_both = pytest.mark.parametrize(
    "lib", ["jax-float64", "jax-float32", "torch-float64", "torch-float32"], indirect=True
)

ONE_HOT = np.eye(3)[np.arange(9) % 3]
CASES = {
    "ridge": (oracles.table(9, 3, targets=2), {}),
    "one-hot": ((ONE_HOT, oracles.table(9)[1]), {}),
    "standardised terms": (
        oracles.table(9, 2),
        {"standardize": True, "features": xpfit.Polynomial(2, 0)},
    ),
    "origin": (oracles.table(9, 2), {"fit_intercept": False}),
    "wide": (oracles.table(4, 6), {}),
    "lasso": (oracles.table(9, 3), {"l1": 0.5}),
    "wide lasso": (oracles.table(4, 6), {"l1": 0.3}),
    "batch steps": (oracles.table(9, 2), {"solver": xpfit.BatchGD(0.1, 6)}),
    "sgd steps": (oracles.table(9, 2), {"solver": xpfit.SGD(0.05, 2, average=True)}),
}


def problem(lib, name):
    """A function of every array that the case has, and those arrays."""
    (X, y), options = CASES[name]
    arrays = {"sample_weight": np.linspace(0.5, 2, len(X)), "l2": 0.2} | {
        key: options[key] for key in options if key == "l1"
    }

    def run(X, y, *rest):
        fit = xpfit.fit(X, y, **options | dict(zip(arrays, rest, strict=True)))
        return fit.coef, fit.intercept, fit.cost(X, y)

    return run, [lib(array) for array in (X, y, *arrays.values())]


@on_torch
@pytest.mark.parametrize("name", CASES)
def test_torch(lib, name):
    run, arrays = problem(lib, name)
    arrays = [array.requires_grad_() for array in arrays]
    assert torch.autograd.gradcheck(run, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, arrays, fast_mode=True)


@on_jax
@pytest.mark.parametrize("name", ["one-hot", "wide", "lasso", "sgd steps"])
def test_jax(lib, name):
    run, arrays = problem(lib, name)
    check_grads(
        jax.jit(run),
        arrays,
        order=2 if name == "one-hot" else 1,
        modes=["rev"],
        eps=1e-5,
        rtol=1e-4,
    )


def transforms(lib):
    return (
        (jax.grad, jax.vmap, jax.jacfwd)
        if lib.name == "jax"
        else (torch.func.grad, torch.func.vmap, torch.func.jacfwd)
    )


@on_both
def test_compositions_match_the_closed_form(lib):
    grad, vmap, jacfwd = transforms(lib)
    X, y = oracles.table(30, 3)
    gram = np.cov(X.T, bias=True)

    def total(l2):
        return xpfit.fit(lib(X), lib(y), l2=l2).coef.sum()

    def derivative(l2, order):
        inverse = np.linalg.inv(gram + l2 * np.eye(3))
        return (
            np.linalg.matrix_power(-inverse, order) @ oracles.exact(X, y, l2=l2)[0]
        ).sum() * order

    lib.assert_close(
        vmap(grad(total))(lib([0.0, 1.0])), [derivative(0, 1), derivative(1, 1)], single=1e-4
    )
    lib.assert_close(jacfwd(grad(total))(lib(0.5)), derivative(0.5, 2), single=1e-4)


@on_both
@pytest.mark.parametrize(
    ("shape", "l1"), [((20, 3), 0), ((3, 5), 0), ((20, 3), 0.01)], ids=["tall", "wide", "lasso"]
)
def test_where_the_fit_is_not_unique_a_derivative_is_nan(lib, shape, l1):
    X, y = oracles.table(*shape)
    X[:, 1] = X[:, 0]
    X[1] = X[0]
    gradient = transforms(lib)[0](lambda X: xpfit.fit(X, lib(y), l1=l1).coef[0])(lib(X))
    assert np.isnan(host(gradient)).all()


@on_torch
@pytest.mark.parametrize("solver", ["batch", "sgd"])
def test_a_self_tuned_descent_has_the_derivative_of_the_minimum(lib, solver):
    X, y = map(lib, oracles.table())
    found, exact = [
        torch.func.grad(lambda y, name=name: xpfit.fit(X, y, solver=name).coef[0])(y)
        for name in (solver, "normal")
    ]
    lib.assert_close(found, host(exact))


@on_torch
def test_through_a_rate_a_start_and_a_feature_function(lib):
    X, y = map(lib, oracles.table(12, 2))

    def run(rate, start, frequency):
        def wave(X):
            return torch.sin(frequency * X[:, 0])

        steps = xpfit.fit(X, y, solver=xpfit.BatchGD(rate, 4), init=(start, 0.0))
        return steps.coef, steps.cost_history, xpfit.fit(X, y, features=wave).predict(X)

    assert torch.autograd.gradcheck(
        run, [lib(value).requires_grad_() for value in (0.1, [1.0, 2.0], 1.3)]
    )


@on_torch
def test_only_the_penalty_is_live(lib):
    X, y = map(lib, oracles.table(12, 2))

    def run(l1, l2):
        return xpfit.fit(X, y, l1=l1, l2=l2, solver=xpfit.BatchGD(0.1, 5)).coef

    assert torch.autograd.gradcheck(run, [lib(0.1).requires_grad_(), lib(0.2).requires_grad_()])
    assert torch.func.vmap(run)(lib([0.1, 0.2]), lib([0.1, 0.2])).shape == (2, 2)


@on_both
@pytest.mark.parametrize("l2", [0, 1e-6, 0.1])
def test_wide_ridge_with_unequal_units(lib, l2):
    X, y = oracles.table(8, 20)
    X[:, :5] *= lib.pick(1e5, 10)
    gradient = transforms(lib)[0](lambda y: xpfit.fit(lib(X), y, l2=l2).coef[-1])(lib(y))
    lib.assert_close(
        gradient, [oracles.exact(X, row, l2=l2 + 1e-30)[0][-1] for row in np.eye(8)], 1e-8, 1e-3
    )


@pytest.mark.parametrize(("scale", "l2"), [(1, 0.1), (1e4, 1e-3), (1e8, 1), (1, 1e-16)])
def test_a_small_wide_ridge_under_a_faint_penalty(scale, l2):
    X, y = map(torch.asarray, oracles.table(5, 20))
    X = (scale * X).requires_grad_()
    coef = xpfit.fit(X, y, l2=l2, fit_intercept=False).coef
    dual = X.T @ torch.linalg.solve(X @ X.T + 5 * l2 * torch.eye(5, dtype=X.dtype), y)
    found, expected = [torch.autograd.grad(one.sum(), X)[0] for one in (coef, dual)]
    assert (found - expected).norm() < 1e-10 * expected.norm()
