"""What a GPU needs, as far as it can be checked anywhere."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import xpfit
from tests import oracles
from tests.libraries import host

on_torch = pytest.mark.parametrize("lib", ["torch-float32"], indirect=True)


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waiting = (
            "__bool__",
            "__float__",
            "__int__",
            "__index__",
            "item",
            "tolist",
            "cpu",
            "nonzero",
        )
        self.count += function.__name__ in waiting
        return function(*args, **kwargs or {})


@on_torch
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.1, "features": xpfit.Sinusoid(1), "missing": "drop"},
        {"solver": xpfit.BatchGD(0.001, 300)},
        {"solver": xpfit.SGD(1e-7, 2), "l2": 0.1},
    ],
    ids=["normal", "terms", "batch", "sgd"],
)
def test_reads_do_not_grow_with_rows_or_steps(lib, options):
    counts = []
    for rows in (30_000, 600_000):
        X, y = map(lib, oracles.table(rows, noise=3))
        with Reads() as reads:
            xpfit.fit(X, y, **options)
        counts.append(reads.count)
    assert 0 < counts[1] <= counts[0] <= 16


@on_torch
def test_autocast_and_fast_products_cost_no_accuracy(lib):
    X, y = lib.stored(*oracles.conditioned(30_000, 4, 30, 0.01))
    coef, intercept = oracles.shortest(X, y)
    settings = torch.backends.cuda.matmul if lib.gpu else torch.backends.mkldnn.matmul
    before, device = settings.fp32_precision, lib(X).device.type
    try:
        settings.fp32_precision = "tf32" if lib.gpu else "bf16"
        with torch.autocast(device, torch.bfloat16):
            fit = xpfit.fit(lib(X), lib(y))
            values = fit.predict(lib(X))
    finally:
        settings.fp32_precision = before
    lib.assert_close(fit.coef, coef, single=1e-6)
    lib.assert_close(values, X @ coef + intercept, single=1e-6)


@pytest.mark.parametrize("lib", ["torch-float32", "jax-float32"], indirect=True)
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("solver", ["normal", "minibatch"])
def test_half_precision_is_widened(lib, half, solver):
    def convert(array, name):
        return array.to(getattr(torch, name)) if lib.name == "torch" else array.astype(name)

    X, y = (convert(lib(100 * array), half) for array in oracles.table(30_000))
    stored = [host(convert(array, "float32")).astype(float) for array in (X, y)]
    fit = xpfit.fit(X, y, solver=solver)
    lib.assert_close(
        fit.coef, oracles.shortest(*stored)[0], single=1e-5 if solver == "normal" else 1e-2
    )
    lib.assert_close(fit.predict(X), stored[0] @ host(fit.coef) + host(fit.intercept))


def test_cupy():
    cupy = pytest.importorskip("cupy")
    X, y = oracles.table()
    for options in ({}, {"l1": 0.1}, {"solver": "sgd"}):
        fit = xpfit.fit(cupy.asarray(X), cupy.asarray(y), **options)
        np.testing.assert_allclose(fit.coef.get(), xpfit.fit(X, y, **options).coef, atol=1e-9)
