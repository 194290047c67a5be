"""Rows over a mesh of four devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xpfit
from tests import oracles, sharded
from tests.sharded import X, Y, close


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(True):
        yield


def mesh_of(kind, shape=(4,), names=("rows",)):
    kinds = (AxisType[kind],) * len(shape)
    return jax.make_mesh(shape, names, axis_types=kinds, devices=jax.devices("cpu"))


def spread_over(mesh, spec="rows"):
    return lambda array: jax.device_put(array, NamedSharding(mesh, P(spec)))


@pytest.mark.parametrize(
    ("kind", "name"), [("Auto", "plain"), ("Auto", "lasso"), ("Explicit", "ridge")]
)
def test_eager_fits(kind, name):
    sharded.check_fit(spread_over(mesh_of(kind)), name)


@pytest.mark.parametrize("check", sharded.CHECKS, ids=lambda check: check.__name__)
def test_eagerly(check):
    check(spread_over(mesh_of("Explicit")))


def fit_and_predict(rows, y):
    fit = xpfit.fit(rows, y, l2=0.1)
    return fit.coef, fit.nobs, fit.predict(rows)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.slow
def test_under_jit_no_row_travels(kind):
    mesh, function = mesh_of("Auto" if kind == "shard_map" else kind), fit_and_predict
    if kind == "shard_map":
        specs = {"in_specs": P("rows"), "out_specs": (P(), P(), P("rows"))}
        function = jax.shard_map(function, mesh=mesh, **specs)
    rows, y = oracles.table(40_000, 3)
    arguments = spread_over(mesh)(rows), spread_over(mesh)(y)
    program = jax.jit(function).lower(*arguments).compile()
    coef, nobs, values = program(*arguments)
    expected, intercept = oracles.exact(rows, y, l2=0.1)
    close(coef, expected)
    close(values, rows @ expected + intercept)
    assert int(nobs) == 40_000
    assert values.sharding.shard_shape(values.shape) == (10_000,)

    text = program.as_text()
    assert not re.findall("all-gather|all-to-all|collective-permute", text)
    sent = "".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text))
    sizes = [np.prod([*map(int, one.split(","))]) for one in re.findall(r"\[([\d,]+)\]", sent)]
    assert 0 < max(sizes) <= 4 * 4**2  # a triangle for each device, should QR be needed


def test_a_second_axis_and_the_mesh_as_a_context():
    mesh = mesh_of("Explicit", (2, 2), ("rows", "model"))
    with jax.set_mesh(mesh):
        rows, y = spread_over(mesh)(X), spread_over(mesh)(Y[:, 0])
        fit = xpfit.fit(rows, y, features=lambda X: jnp.sin(X[:, 0]))
        assert fit.to(rows).predict(rows).sharding.shard_shape((400,)) == (200,)
    close(fit.coef, oracles.exact(np.c_[X, np.sin(X[:, 0])], Y[:, 0])[0])
    with pytest.raises(ValueError, match="only the rows of one table"):
        xpfit.fit(jax.device_put(X[:, :4], NamedSharding(mesh, P(None, "model"))), Y)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_derivatives(kind):
    spread, y = spread_over(mesh_of(kind)), Y[:, 0]
    gradient = jax.grad(lambda y, l2: xpfit.fit(spread(X), y, l2=l2).coef[0], (0, 1))
    with jax.set_mesh(mesh_of(kind)):
        in_y, in_l2 = gradient(spread(y), 0.1)
    centred = X - X.mean(axis=0)
    inverse = np.linalg.inv(centred.T @ centred / 400 + 0.1 * np.eye(5))
    close(in_y, centred @ inverse[0] / 400)
    close(in_l2, -inverse[0] @ oracles.exact(X, y, l2=0.1)[0])


def test_any_solver_runs_where_the_compiler_places_the_rows():
    spread, solver = spread_over(mesh_of("Auto")), xpfit.MiniBatchGD(50, 0.1, 2, shuffle=False)
    coef = jax.jit(lambda X, y: xpfit.fit(X, y, solver=solver).coef)(spread(X), spread(Y[:, 0]))
    close(coef, oracles.descend(X, Y[:, 0], 0.1, 2, 50)[0])


def test_what_is_not_sharded_by_rows_stays_where_it_is():
    mesh, y = mesh_of("Auto"), Y[:, 0]
    stacks = [spread_over(mesh)(one) for one in (X.reshape(4, 100, 5), y.reshape(4, 100))]
    program = jax.jit(jax.vmap(lambda X, y: xpfit.fit(X, y).coef)).lower(*stacks).compile()
    assert "all-to-all" not in program.as_text()
    values = jax.jit(xpfit.fit(X, y).predict)(spread_over(mesh, None)(X))
    assert values.is_fully_replicated


def test_sharded_targets_beside_a_whole_x():
    mesh = mesh_of("Explicit")
    fit = xpfit.fit(spread_over(mesh, None)(X), spread_over(mesh)(Y[:, 0]))
    close(fit.coef, oracles.exact(X, Y[:, 0])[0])


def test_a_stack_within_shard_map_holds_the_problems_of_each_device():
    mesh, y = mesh_of("Auto"), Y[:, 0]

    def run(function):
        each = jax.shard_map(function, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
        return jax.jit(each)(X, y)

    expected = [
        oracles.exact(*part)[0] for part in zip(np.split(X, 4), np.split(y, 4), strict=True)
    ]
    close(run(lambda X, y: xpfit.fit(X[None], y[None]).coef), expected)
    close(
        jax.pmap(lambda X, y: xpfit.fit(X, y).coef)(X.reshape(4, 100, 5), y.reshape(4, 100)),
        expected,
    )
    with pytest.raises(ValueError, match="Under vmap within shard_map"):
        run(lambda X, y: jax.vmap(jax.jit(xpfit.fit))(X[None], y[None]).coef)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_mesh_of_one_device(transform):
    mesh = jax.make_mesh((1,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu")[:1])
    rows, y = map(spread_over(mesh), (np.c_[X, X[:, 0]], Y))  # which is singular, and so takes QR
    coef = transform(lambda rows, y: xpfit.fit(rows, y).coef)(rows, y)
    close(coef, oracles.shortest(np.c_[X, X[:, 0]], Y)[0])
