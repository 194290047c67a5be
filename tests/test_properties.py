"""What must not change a fit."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import xpfit
from tests import oracles
from tests.libraries import Library, host
from xpfit._backend import HOST

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def tables(draw):
    """Tall or wide, and singular or not."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, columns = draw(st.integers(2, 40)), draw(st.integers(1, 10))
    inner = draw(st.integers(1, columns))
    X = rng.integers(-9, 10, (rows, inner)) @ rng.integers(-3, 4, (inner, columns))
    return X.astype(float), rng.normal(size=rows), rng


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-9 * (1 + np.abs(expected).max()), rtol=0)


@quick
@given(tables())
def test_order_of_rows_and_columns(table):
    X, y, rng = table
    rows, columns = rng.permutation(len(X)), rng.permutation(X.shape[1])
    assert_same(xpfit.fit(X[rows][:, columns], y[rows]).coef, oracles.shortest(X, y)[0][columns])


@quick
@given(tables())
def test_units_and_offsets(table):
    X, y, rng = table
    moved = (X + rng.integers(-1000, 1000, X.shape[1])) * 10.0 ** rng.uniform(-6, 6, X.shape[1])
    fit, expected = xpfit.fit(moved, y), xpfit.fit(X, y)
    assert fit.rank == expected.rank == np.linalg.matrix_rank(X[1:] - X[0])
    assert_same(fit.predict(moved), expected.predict(X))


@quick
@given(tables(), st.sampled_from([0, 0.1]))
def test_weights_are_repetition(table, l2):
    X, y, rng = table
    counts = np.append(1, rng.integers(0, 4, len(X) - 1))
    expected = xpfit.fit(X.repeat(counts, axis=0), y.repeat(counts), l2=l2)
    assert_same(xpfit.fit(X, y, sample_weight=counts * 1e-3, l2=l2).coef, expected.coef)


@settings(quick, max_examples=10)
@given(st.integers(13, 23), st.sampled_from(["normal", "batch", "minibatch"]))
def test_block_size(power, solver):
    X, y = oracles.table(20_001, 5)
    expected = xpfit.fit(X, y, solver=solver).coef
    with mock.patch.object(HOST.sizes, "block_bytes", 2**power):
        assert_same(xpfit.fit(X, y, solver=solver).coef, expected)


@settings(quick, max_examples=25)
@given(tables(), st.sampled_from(["torch", "strict"]))
def test_backends_agree(table, name):
    X, y, _ = table
    lib = Library(name, "float64")
    fit, expected = xpfit.fit(lib(X), lib(y)), xpfit.fit(X, y)
    assert int(fit.rank) == expected.rank
    assert_same(host(fit.coef), expected.coef)


@settings(quick, max_examples=20)
@given(tables(), st.sampled_from(["normal", "batch", "sgd"]), st.sampled_from("CF"))
def test_inputs_are_unchanged(table, solver, order):
    X, y, rng = table
    arrays = [np.array(X, order=order), y, rng.random(len(X)), np.ones(X.shape[1])]
    before = [array.copy() for array in arrays]
    xpfit.fit(*arrays[:2], sample_weight=arrays[2], l2=arrays[3], solver=solver).score(*arrays[:3])
    assert all(np.array_equal(now, then) for now, then in zip(arrays, before, strict=True))


def test_threads_agree_and_no_global_state_changes(lib):
    X, y = oracles.table(150_000)

    def run(solver):
        with lib.scope():
            return host(xpfit.fit(lib(X), lib(y), solver=solver).coef)

    before = np.geterr(), np.random.get_state()[1].tobytes()
    expected = [run("normal"), run("batch")]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(
            list(pool.map(run, ["normal", "batch"] * 4)), expected * 4, rtol=1e-6
        )
    assert before == (np.geterr(), np.random.get_state()[1].tobytes())
