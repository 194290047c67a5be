"""`fit` under jit, vmap and compile gives what it gives eagerly."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import xpfit
from tests import oracles, reference
from tests.libraries import host
from tests.test_batches import OPTIONS, WEIGHTS, X, y

on_jax = pytest.mark.parametrize("lib", ["jax-float64", "jax-float32"], indirect=True)
on_both = pytest.mark.parametrize(
    "lib", ["jax-float64", "jax-float32", "torch-float64", "torch-float32"], indirect=True
)
on_torch = pytest.mark.parametrize("lib", ["torch-float64"], indirect=True)
STOPPING = ("lasso", "batch", "sgd")


def vmap(lib, function):
    return jax.jit(jax.vmap(function)) if lib.name == "jax" else torch.func.vmap(function)


@on_both
@pytest.mark.parametrize("name", OPTIONS)
def test_vmap_equals_eager_and_a_bad_member_is_nan(lib, name):
    def fit(X, y, weights):
        return xpfit.fit(X, y, sample_weight=weights, **OPTIONS[name])

    bad_X, bad_weights = X.copy(), WEIGHTS.copy()
    bad_X[4, 3, 1], bad_weights[5, 0] = np.inf, -1
    if lib.name == "torch" and name in STOPPING:
        with pytest.raises(ValueError, match=r"vmap.*leading axis.*learning_rate"):
            vmap(lib, fit)(lib(X), lib(y), lib(WEIGHTS))
        return
    mapped, eager = (
        vmap(lib, fit)(lib(bad_X), lib(y), lib(bad_weights)),
        fit(X[:4], y[:4], WEIGHTS[:4]),
    )
    lib.assert_close(mapped[:4].predict(lib(X[:4])), eager.predict(X[:4]), 1e-9, 1e-3)
    assert np.isnan(host(mapped.coef)[4:]).all()
    assert host(mapped.converged).tolist() == [*eager.converged, False, False]
    if name not in ("normal", "lasso"):
        lib.assert_close(mapped.cost_history[:4, -1], eager.cost_history[:, -1], 1e-9, 1e-3)


@on_both
def test_a_traced_fit_climbs_the_ladder(lib):
    hard = lib.stored(*oracles.conditioned(40, 3, lib.pick(1e8, 1e4), 0.1))
    stack = np.array([X[0], X[1][:, [0, 1, 0]], hard[0], X[3] * lib.pick(1e200, 1e25)])
    targets = np.array([y[0], y[1], hard[1], y[3]])
    fit = vmap(lib, xpfit.fit)(lib(stack), lib(targets))
    expected = [
        oracles.shortest(*pair, cutoff=1e-12)[0] for pair in zip(stack, targets, strict=True)
    ]
    np.testing.assert_allclose(host(fit.coef), expected, rtol=lib.pick(1e-6, 1e-4))
    assert host(fit.rank).tolist() == [3, 2, 3, 3]


@on_both
def test_a_fit_passes_in_and_out(lib):
    terms = [xpfit.Polynomial(2, 0), lambda X: X[:, 1] ** 3]
    fit = vmap(lib, lambda X, y: xpfit.fit(X, y, features=terms, l2=0.1))(lib(X), lib(y))
    found = vmap(lib, lambda fit, X, y: (fit.predict(X), fit.cost(X, y), fit.score(X, y)))(
        fit, lib(X), lib(y)
    )
    eager = xpfit.fit(X, y, features=terms, l2=0.1)
    for actual, expected in zip(
        found, (eager.predict(X), eager.cost(X, y), eager.score(X, y)), strict=True
    ):
        lib.assert_close(actual, expected, single=1e-4)


@on_jax
@pytest.mark.parametrize(
    ("shape", "options"),
    [((150_000, 4), {"missing": "drop"}), ((10, 30), {"l2": [[0.1, 2]]}), ((10, 30), {"l1": 0.2})],
    ids=["many blocks", "wide ridge", "wide lasso"],
)
def test_jit(lib, shape, options):
    X, y = oracles.table(*shape, targets=2)
    y[0] = np.nan if "missing" in options else 0
    fit = jax.jit(lambda X, y: xpfit.fit(X, y, **options))(lib(X), lib(y))
    kept, penalty = (
        ~np.isnan(y[:, 0]),
        {name: options[name] for name in options if name != "missing"},
    )
    lib.assert_close(fit.coef, reference.fit(X[kept], y[kept], **penalty).coef, 1e-9, 1e-4)


@on_both
def test_a_diverging_member_is_nan(lib):
    fit = vmap(lib, lambda rate: xpfit.fit(lib(X[0]), lib(y[0]), solver=xpfit.BatchGD(rate, 50)))(
        lib([0.5, 5])
    )
    assert np.isnan(host(fit.coef)).all(axis=1).tolist() == [False, True]
    assert fit.cost_history.shape == (2, 50)


@on_torch
@pytest.mark.parametrize("name", ["normal", "steps", "minibatch", "lasso"])
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_torch_compile(lib, name):
    def run(X, y):
        fit = xpfit.fit(X, y, **OPTIONS[name])
        return fit, fit.predict(X)

    torch.compiler.reset()
    fit, values = torch.compile(run, backend="aot_eager", fullgraph=name != "lasso")(
        lib(X[0]), lib(y[0])
    )
    expected = run(X[0], y[0])
    lib.assert_close(fit.coef, expected[0].coef)
    lib.assert_close(values, expected[1])


@on_torch
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_torch_compile_takes_any_number_of_rows(lib):
    def run(X, y):
        return xpfit.fit(X, y, l2=0.1, missing="drop").predict(X)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="eager", fullgraph=True)
    for rows in range(20, 32):  # more than it would compile one by one
        X, y = oracles.table(rows)
        lib.assert_close(compiled(lib(X), lib(y)), reference.fit(X, y, l2=0.1).predict(X))


def run(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    "after_the_import",
    ["fit.to(jax.numpy.ones(1))", "pickle.loads(pickle.dumps(fit))", "xpfit.fit([0, 1], [1, 3])"],
)
@pytest.mark.slow
def test_a_fit_that_is_older_than_the_import(after_the_import):
    code = (
        "import pickle, xpfit; fit = xpfit.fit([0.0, 1.0], [1.0, 3.0]); import jax, torch;"
        f"fit = {after_the_import};"
        "print(jax.jit(lambda fit: fit.predict(jax.numpy.ones(1)))(fit)[0],"
        "len(torch.utils._pytree.tree_leaves(fit)) > 1)"
    )
    assert run(code) == ["3.0", "True"]


def test_a_first_tensor_fit_under_vmap():
    code = (
        "import xpfit; xpfit.fit([0.0, 1.0], [1.0, 3.0]); import torch;"
        "x = torch.arange(6.0).reshape(2, 3);"
        "print(torch.vmap(xpfit.fit)(x, 2 * x).coef.round().sum().item())"
    )
    assert run(code) == ["4.0"]


def test_no_import_hook():
    code = "import sys, xpfit; xpfit.fit([0, 1], [1, 3]); print(sys.meta_path)"
    assert "xpfit" not in "".join(run(code))


@pytest.mark.parametrize("name", ["normal", "lasso", "sgd", "minibatch"])
def test_every_jax_product_has_full_precision(name):
    def loss(X, y):
        return xpfit.fit(X, y, **OPTIONS[name]).score(X, y)

    text = str(jax.make_jaxpr(jax.value_and_grad(loss))(X[0].astype("f"), y[0].astype("f")))
    precisions = re.findall(
        r"dot_general\[.*?(precision=\S+|preferred_element_type)", text, re.DOTALL
    )
    assert len(precisions) > 10
    assert set(precisions) == {"precision=(Precision.HIGHEST,"}


def test_other_functions_refuse_a_trace():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda X, y: xpfit.cross_validate(X, y, l2_grid=[1]).errors)(X[0], y[0])


def test_an_averaged_fit_predicts_by_its_coefficients():
    mean = jax.tree.map(lambda array: array.mean(axis=0), xpfit.fit(X, y))
    np.testing.assert_allclose(mean.predict(X[0]), X[0] @ mean.coef + mean.intercept)
