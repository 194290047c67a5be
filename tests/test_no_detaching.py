"""Outside `fit` on arrays, a derivative is right too, or is refused in words."""

import jax
import numpy as np
import pytest
import torch

import xpfit
from tests import oracles, reference
from tests.libraries import host

on_torch = pytest.mark.parametrize("lib", ["torch-float64"], indirect=True)
on_both = pytest.mark.parametrize("lib", ["jax-float64", "torch-float64"], indirect=True)

X, y = oracles.table(24, 3)
WEIGHTS = np.linspace(0.5, 2, 24)


def chunks(*arrays):
    return [
        tuple(array[rows] for array in arrays) for rows in (slice(0, 0), slice(2), slice(2, 24))
    ]


#: Each is ridge with l2 = 0.3.
WAYS = {
    "list": lambda X, y, w, l2: xpfit.fit(chunks(X, y, w), l2=l2),
    "generator": lambda X, y, w, l2: xpfit.fit(iter(chunks(X, y, w)), l2=l2),
    "path": lambda X, y, w, l2: xpfit.path(X, y, sample_weight=w, l2_grid=[l2, 1.0])[0],
    "path of chunks": lambda X, y, w, l2: xpfit.path(chunks(X, y, w), l2_grid=l2[None])[0],
    "group": lambda X, y, w, l2: xpfit.grouped(X, y, np.zeros(24), sample_weight=w, l2=l2)[1][0],
}


def differences(function, arrays, directions, step=1e-6):
    moved = [
        [one + sign * step * way for one, way in zip(arrays, directions, strict=True)]
        for sign in (1, -1)
    ]
    return (function(*moved[0]) - function(*moved[1])) / (2 * step)


def assert_derivative(lib, function, oracle, arrays):
    """Along one random direction, for all the arrays at once."""
    directions = [np.random.default_rng(0).normal(size=np.shape(one)) for one in arrays]
    grad = jax.grad if lib.name == "jax" else torch.func.grad
    gradients = grad(function, tuple(range(len(arrays))))(*map(lib, arrays))
    found = sum(np.sum(host(one) * way) for one, way in zip(gradients, directions, strict=True))
    assert found == pytest.approx(differences(oracle, arrays, directions), rel=1e-7)


@on_both
@pytest.mark.parametrize("way", WAYS)
def test_the_rows_the_weights_and_the_penalty(lib, way):
    if (lib.name, way) == ("jax", "group"):
        pytest.skip("refused: see test_other_functions_refuse_a_trace")
    assert_derivative(
        lib,
        lambda *arrays: WAYS[way](*arrays).predict(lib(X)).sum(),
        lambda X_, y, w, l2: reference.fit(X_, y, sample_weight=w, l2=l2).predict(X).sum(),
        [X, y, WEIGHTS, 0.3],
    )


@on_torch
def test_a_lasso_path_and_an_estimator(lib):
    assert_derivative(
        lib,
        lambda X, l1: xpfit.path(X, lib(y), l1_grid=l1).coef.sum(),
        lambda X, l1: sum(reference.fit(X, y, l1=one).coef.sum() for one in l1),
        [X, np.array([0.5, 0.1])],
    )
    large, target = oracles.table(30_000, 3)
    assert_derivative(
        lib,
        lambda scale: (
            xpfit.sklearn.LinearRegression().fit(scale * lib(large), lib(target)).coef_[0]
        ),
        lambda scale: oracles.shortest(scale * large, target)[0][0],
        [2.0],
    )


@on_torch
def test_a_parameter_inside_a_feature_function_of_chunks(lib):
    def fit(frequency):
        return xpfit.fit(chunks(lib(X), lib(y)), features=lambda X: torch.sin(frequency * X[:, 0]))

    def oracle(frequency):
        return oracles.exact(np.column_stack([X, np.sin(frequency * X[:, 0])]), y)[0][-1]

    assert_derivative(lib, lambda frequency: fit(frequency).coef[-1], oracle, [1.3])


@on_both
@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_rate_that_a_schedule_reaches_late(lib, batch_size):
    def schedule(rate):
        return lambda step: 0.01 if step < 2 else rate / step

    def run(rate):
        solver = (
            xpfit.BatchGD(schedule(rate), 4)
            if batch_size is None
            else xpfit.MiniBatchGD(batch_size, schedule(rate), 4, shuffle=False)
        )
        return xpfit.fit(lib(X), lib(y), solver=solver).coef[0]

    assert_derivative(
        lib, run, lambda rate: oracles.descend(X, y, schedule(rate), 4, batch_size)[0][0], [0.2]
    )


@on_both
def test_zero_weights_on_a_wide_table(lib):
    """A weight of zero has a derivative from above."""
    (X, y), weights = oracles.table(6, 9), np.array([1.0, 0, 2, 1, 0, 3])
    grad = jax.grad if lib.name == "jax" else torch.func.grad
    found = grad(lambda w: xpfit.fit(lib(X), lib(y), sample_weight=w, l2=0.2).coef[0])(lib(weights))
    at, *moved = [oracles.exact(X, y, weights + 1e-8 * row, 0.2)[0][0] for row in np.eye(7, 6, -1)]
    lib.assert_close(found, (np.array(moved) - at) / 1e-8, 1e-5)


@on_torch
@pytest.mark.parametrize(
    "call",
    [
        xpfit.moments,
        xpfit.infer,
        xpfit.rolling,
        lambda X, y: xpfit.cross_validate(X, y, l2_grid=[1]),
        lambda X, y: xpfit.cross_validate(X.detach(), y, l2_grid=X[0].abs()),
        lambda X, y: xpfit.rolling(X.detach(), y, l2=X[0].abs()),
        lambda X, y: xpfit.path(X, y, l2_grid="auto"),
        lambda X, y: xpfit.fit(iter([(X.detach(), y), (X, y)])),
        lambda X, y: xpfit.sklearn.RidgeCV().fit(X, y),
        lambda X, y: xpfit.sklearn.Ridge().fit(X.detach(), y, X[:, 0].abs()),
        lambda X, y: xpfit.sklearn.Ridge().partial_fit(X, y),
        lambda X, y: xpfit.sklearn.GDRegressor().partial_fit(X, y),
    ],
)
def test_what_has_none_says_so(lib, call):
    live = lib(X).requires_grad_()
    with pytest.raises(ValueError, match="detach"):
        call(live, lib(y))
    with torch.no_grad():  # as the message advises
        call(live, lib(y))


@on_torch
def test_chunks_in_a_reused_buffer(lib):
    def refilled(y):
        buffer = lib(X[:8])
        for start in range(0, 24, 8):
            yield buffer.copy_(lib(X[start : start + 8])), y[start : start + 8]

    fit = xpfit.fit(refilled(lib(y).requires_grad_()))
    lib.assert_close(fit.coef, oracles.exact(X, y)[0])


@on_torch
@pytest.mark.parametrize("way", WAYS)
def test_a_weight_of_zero_has_a_derivative(lib, way):
    def moved(step):
        return reference.fit(X, y, sample_weight=np.r_[step, 0, WEIGHTS[2:]], l2=0.3).coef[0]

    weights = lib(np.r_[0, 0, WEIGHTS[2:]]).requires_grad_()
    fit = WAYS[way](lib(X), lib(y), weights, lib(0.3))
    fit.coef[0].backward()
    assert fit.nobs == 22
    assert host(weights.grad)[0] == pytest.approx((moved(1e-6) - moved(0)) / 1e-6, rel=1e-5)


@on_torch
def test_a_late_chunk_of_a_generator_is_refused(lib):
    with pytest.raises(ValueError, match=r"In chunk 1: .* only if they are a list"):
        xpfit.fit(iter([(lib(X), lib(y)), (lib(X), lib(y).requires_grad_())]))
