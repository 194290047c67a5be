"""`fit.to` moves a fit to another library, device and type."""

import numpy as np
import pytest
import torch

import xpfit
from tests import oracles, reference
from tests.libraries import Library, host

X, y = oracles.table(60, 3)


@pytest.mark.parametrize(
    "source", ["numpy-float64", "torch-float32", "jax-float32", "strict-float64"]
)
def test_every_array_moves(lib, source):
    source = Library(*source.split("-"))
    fit = xpfit.fit(source(X), source(y), l2=0.1).to(lib([0.0]))
    expected, tolerance = reference.fit(X, y, l2=0.1), source.pick(1e-11, 2e-5)
    lib.assert_close(fit.coef, expected.coef, tolerance)
    lib.assert_close(fit.intercept, expected.intercept, tolerance)
    lib.assert_close(fit.predict(lib(X)), X @ expected.coef + expected.intercept, tolerance)
    counts = (fit.rank, fit.nobs, fit.converged)
    assert [host(count).item() for count in counts] == [3, 60, True]
    assert {count.device for count in counts} == {lib([0.0]).device}


@pytest.mark.parametrize("lib", ["torch-float32", "strict-float64"], indirect=True)
def test_a_batch_of_descents(lib):
    fits = xpfit.fit(np.stack([X, X]), np.stack([y, 2 * y]), solver=xpfit.BatchGD(0.5, 200))
    moved = fits.to(lib([0.0]))
    lib.assert_close(moved[1].coef, 2 * reference.fit(X, y).coef, 1e-8)
    lib.assert_close(moved.cost_history, fits.cost_history)
    assert moved.rank is None


@pytest.mark.parametrize(("fitted", "used"), [("f", "d"), ("d", "f")])
def test_predictions_keep_their_digits_beside_a_large_intercept(fitted, used):
    x = 1e6 + np.arange(30.0)
    fit = xpfit.fit(x.astype(fitted), ((x - 1e6) / 3).astype(fitted)).to(x.astype(used))
    np.testing.assert_allclose(fit.predict(x.astype(used)), (x - 1e6) / 3, atol=1e-5)


def test_terms_that_cancel_in_float32_are_refused_also_after_saving(tmp_path):
    years = np.arange(1990.0, 2021)
    fit = xpfit.fit(years, (years - 2000) ** 3, features=xpfit.Polynomial(3)).to(years.astype("f"))
    fit.save(tmp_path / "fit")
    for one in (fit, xpfit.load(tmp_path / "fit")):
        with pytest.raises(ValueError, match="cancel"):
            one.predict(years.astype("f"))


def test_derivatives_pass_through():
    targets = torch.tensor([1.0, 3.0], dtype=torch.float64, requires_grad=True)
    xpfit.fit(torch.tensor([0.0, 2.0]), targets).to(torch.zeros(1)).coef[0].backward()
    np.testing.assert_allclose(targets.grad, [-0.5, 0.5])


def test_refusals():
    with pytest.raises(ValueError, match="range of float32"):
        xpfit.fit([0.0, 1.0], [0.0, 1e60]).to(np.zeros(1, "f"))
    with pytest.raises(TypeError, match="like must be an array"):
        xpfit.fit(X, y).to("cuda")
