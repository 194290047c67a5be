"""What a GPU needs, as far as it can be checked anywhere."""

import numpy as np
import pytest
import torch
from scipy.linalg import lapack

import xpfit
from tests import oracles, reference
from tests.libraries import host
from tests.traffic import counted
from xpfit._backend import backend_of
from xpfit._backend.torch import TorchBackend

on_torch = pytest.mark.parametrize("lib", ["torch-float32"], indirect=True)
as_gpu = pytest.mark.parametrize("lib", ["as-gpu-torch-float32"], indirect=True)
TALL, MANY_COLUMNS = (100_000, 20), (20_000, 600)


def traffic_of(lib, shape, **options):
    X, y = map(lib, oracles.table(*shape, noise=3))
    with counted() as traffic:
        fit = xpfit.fit(X, y, **options)
    assert fit.converged
    return traffic, int(fit.n_iter)


@as_gpu
@pytest.mark.parametrize("shape", [TALL, (1_000_000, 20), MANY_COLUMNS], ids=str)
def test_an_exact_fit_waits_twice(lib, shape):
    traffic, _ = traffic_of(lib, shape, l2=0.1)
    assert (traffic.waits, traffic.uploads) == (2, shape == MANY_COLUMNS)
    assert traffic.operations < 270


@as_gpu
def test_a_refined_fit_waits_a_few_times_more(lib):
    traffic, _ = traffic_of(lib, (12_000, 600), l2=0.1)
    assert 2 < traffic.waits <= 8
    assert traffic.largest_float64 <= 600**2


@as_gpu
@pytest.mark.parametrize(
    "solver",
    [
        lambda epochs: xpfit.BatchGD(0.05, epochs, tol=1e-6),
        lambda epochs: xpfit.BatchGD(epochs=epochs, tol=0),
        lambda epochs: xpfit.MiniBatchGD(4000, epochs=epochs, tol=0),
        lambda epochs: xpfit.SGD(1e-5, epochs),
    ],
    ids=["batch", "conjugate gradients", "svrg", "sgd"],
)
@pytest.mark.filterwarnings("ignore::xpfit.ConvergenceWarning")
def test_a_descent_waits_once_an_epoch(lib, solver):
    X, y = map(lib, oracles.table(20_000, 4, noise=3))
    counts = []
    for epochs in (6, 12):
        with counted() as traffic:
            xpfit.fit(X, y, solver=solver(epochs))
        counts.append(traffic)
    assert counts[1].waits - counts[0].waits <= 6
    assert counts[1].waits <= 12 + 12
    assert counts[1].uploads == counts[0].uploads <= 1


@as_gpu
def test_the_lasso_leaves_its_small_steps_to_the_host(lib):
    traffic, _ = traffic_of(lib, TALL, l1=0.3)
    assert traffic.waits <= 5  # with the Gram matrix, all rounds take one
    traffic, rounds = traffic_of(lib, MANY_COLUMNS, l1=2.0)
    assert traffic.waits <= 2 * rounds + 7
    X, y = map(lib, oracles.table(*TALL, noise=3))
    with counted() as traffic:
        xpfit.path(X, y, l1_grid="auto")
    assert traffic.waits < 20


@as_gpu
@pytest.mark.parametrize(
    "options", [{}, {"l1": 0.3}, {"solver": "batch"}, {"solver": "minibatch"}], ids=str
)
def test_ordinary_float32_makes_no_float64_pass(lib, options):
    # With seed 0, a zero of the lasso is within rounding of entering, which only float64 can tell.
    X, y = map(lib, oracles.table(20_000, 50, noise=3, seed=1))
    with counted() as traffic:
        fit = xpfit.fit(X, y, sample_weight=lib(np.arange(20_000) % 3), **options)
        fit.score(X, y), fit.predict(X)
    assert traffic.largest_float64 <= X.numel() / 10


@as_gpu
def test_a_stack_takes_neither_float64_nor_many_svds(lib):
    X, y = oracles.table(200_000, 4, noise=3)
    X, y = X.reshape(2000, 100, 4), y.reshape(2000, 100)
    with counted() as traffic:
        xpfit.fit(lib(X), lib(y))
    assert traffic.largest_float64 <= X.size / 10
    assert traffic.svds_on_host == []

    X[::2, :, 3] = X[::2, :, 0]
    with counted() as traffic:
        fits = xpfit.fit(lib(X), lib(y))
    assert traffic.svds_on_host == [True]
    lib.assert_close(fits.coef[0], oracles.shortest(*lib.stored(X[0], y[0]))[0])


@as_gpu
def test_a_stochastic_descent_on_a_stack_takes_memory_by_its_rows(lib):
    X, y = oracles.table(256 * 2048, 4)
    X, y = X.reshape(256, 2048, 4), y.reshape(256, 2048)
    arrays, solver = (lib(X), lib(y)), xpfit.SGD(0.01, 1, shuffle=False)
    with counted() as traffic:
        fits = xpfit.fit(*arrays, solver=solver)
    assert traffic.peak_bytes < 256 * 1.5e6
    lib.assert_close(fits.coef[7], oracles.descend(X[7], y[7], 0.01, 1, 1)[0], single=1e-3)


@pytest.mark.parametrize("lib", ["as-gpu-torch-float64", "as-gpu-jax-float64"], indirect=True)
@pytest.mark.parametrize(
    ("batch_size", "l2", "options"),
    [
        (1, 0, {}),
        (2, 0.1, {"average": True}),
        (4, 0, {"momentum": 0.9}),
        (32, 0.1, {"momentum": 0.5}),
    ],
)
def test_segments_take_the_textbook_steps(lib, batch_size, l2, options):
    X, y = oracles.table(5003, 3, noise=3)
    solver = xpfit.MiniBatchGD(batch_size, 1e-4, 2, shuffle=False, **options)
    fit = xpfit.fit(lib(X), lib(np.c_[y, 1 - y]), solver=solver, l2=l2)
    expected = oracles.descend(X, y, 1e-4, 2, batch_size, l2=l2, **options)[0]
    lib.assert_close(fit.coef[:, 0], expected)


@as_gpu
@pytest.mark.parametrize(
    "solver", [xpfit.SGD(1e-4, 1), xpfit.MiniBatchGD(epochs=1)], ids=["sgd", "svrg"]
)
@pytest.mark.filterwarnings("ignore::xpfit.ConvergenceWarning")
def test_the_calls_of_an_epoch_grow_as_the_root_of_its_steps(lib, solver):
    counts = []
    for n_rows in (20_000, 320_000):
        X, y = map(lib, oracles.table(n_rows, 4, noise=3))
        with counted() as traffic:
            xpfit.fit(X, y, solver=solver)
        counts.append(traffic.operations)
    assert counts[1] < 4 * counts[0]


@as_gpu
def test_blocks_follow_the_memory_of_the_device(lib, monkeypatch):
    monkeypatch.setattr(TorchBackend, "memory", lambda backend: 2**30)
    X, y = oracles.table(1_000_000, 8)
    X[:, -1] = X[:, 0]
    arrays = lib(X), lib(y)
    with counted() as traffic:
        assert xpfit.fit(*arrays).method.startswith("qr")
    assert traffic.peak_bytes < 2.5 * 2**30 / 64


def test_a_cholesky_factor_that_fails_without_raising(monkeypatch):
    """As CuPy's does: it holds what LAPACK had reached."""
    strict = pytest.importorskip("array_api_strict")

    def quiet(matrix):
        return strict.asarray(np.tril(lapack.dpotrf(np.from_dlpack(matrix), lower=True)[0]))

    monkeypatch.setattr(strict.linalg, "cholesky", quiet)
    cholesky = backend_of(strict.asarray(1.0)).linalg.cholesky
    assert np.isnan(host(cholesky(strict.asarray([[1.0, 2.0], [2.0, 1.0]])))).all()
    assert host(cholesky(strict.asarray([[4.0, 2.0], [2.0, 5.0]]))).tolist() == [[2, 0], [1, 2]]
    for seed in range(20):
        X, y = oracles.table(seed=seed)
        X = np.c_[X[:, 0] - X[:, 1], X]
        fit = xpfit.fit(strict.asarray(X), strict.asarray(y))
        np.testing.assert_allclose(host(fit.coef), oracles.shortest(X, y)[0], rtol=1e-9)


@pytest.mark.parametrize("lib", ["as-gpu-jax-float32"], indirect=True)
@pytest.mark.parametrize(
    "options", [{}, {"l1": 0.1}, {"solver": xpfit.SGD(0.01, 2, shuffle=False)}], ids=str
)
def test_jax_with_the_choices_of_a_gpu(lib, options):
    X, y = lib.stored(*oracles.table(5000, 30))
    fit = xpfit.fit(lib(X), lib(y), **options)
    if "solver" in options:
        lib.assert_close(fit.coef, oracles.descend(X, y, 0.01, 2, 1)[0], single=1e-3)
    else:
        lib.assert_close(fit.coef, reference.fit(X, y, **options).coef)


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
    singular = np.c_[X, X[:, 0]]
    for rows, options in [(X, {}), (singular, {}), (X, {"l1": 0.1}), (X, {"solver": "sgd"})]:
        fit = xpfit.fit(cupy.asarray(rows), cupy.asarray(y), **options)
        expected = xpfit.fit(rows, y, **options)
        np.testing.assert_allclose(fit.coef.get(), expected.coef, atol=1e-9)
        np.testing.assert_allclose(fit.predict(cupy.asarray(rows)).get(), expected.predict(rows))
