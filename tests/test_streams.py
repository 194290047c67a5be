"""Any chunking gives the in-memory result."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import Library, host
from tests.test_frames import COLUMNS, PRICE
from xpfit._data import pieces

CUTS = [0, 0, 1, 3, 30, 30, 31, 60]
WEIGHTS = np.r_[0, np.arange(1.0, 60) % 5]


def chunks(*arrays, cuts=CUTS, convert=lambda array: array):
    return [tuple(convert(array[a:b]) for array in arrays) for a, b in itertools.pairwise(cuts)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1": 0.2, "l2": 0.1, "standardize": True},
        {"fit_intercept": False, "features": xpfit.Polynomial(2, 0)},
    ],
    ids=["plain", "penalised", "terms"],
)
def test_a_generator_of_uneven_chunks(lib, options):
    X, y = lib.stored(*oracles.table(targets=2))
    fit = xpfit.fit(iter(chunks(X, y, WEIGHTS, convert=lib)), **options)
    expected = reference.fit(X, y, sample_weight=WEIGHTS, **options)
    lib.assert_close(fit.coef, expected.coef)
    lib.assert_close(fit.predict(lib(X)), expected.predict(X))


def test_path_and_inference_from_moments():
    X, y = oracles.table()
    total = sum(xpfit.moments(a, b, sample_weight=w) for a, b, w in chunks(X, y, WEIGHTS))
    assert (total.count, total.weight) == (48, WEIGHTS.sum())
    for grid in ({"l1_grid": "auto"}, {"l2_grid": "auto"}):
        np.testing.assert_allclose(
            xpfit.path(total, **grid).coef,
            xpfit.path(X, y, sample_weight=WEIGHTS, **grid).coef,
            atol=1e-12,
        )
    found, expected = xpfit.infer(total), xpfit.infer(X, y, sample_weight=WEIGHTS)
    for name in (
        "params",
        "stderr",
        "pvalues",
        "df_resid",
        "r2",
        "fvalue",
        "log_likelihood",
        "bic",
    ):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), err_msg=name)


def test_hard_streams_are_as_accurate_as_qr(lib):
    condition = lib.pick(1e9, 3e3)
    X, y = lib.stored(*oracles.conditioned(6000, 5, condition, 1e-9))
    fit = xpfit.fit(iter(chunks(X, y, cuts=range(0, 6001, 500), convert=lib)))
    lib.assert_close(fit.coef, oracles.exact(X, y)[0], 1e-6, 1e-3)


def test_offsets_trends_and_singular_columns(lib):
    steps = np.arange(600.0)
    X = np.column_stack(
        [
            lib.pick(1e13, 1e7) + 4 * steps,
            steps % 7,
            steps % 7,
            steps // 200 == 1,
            np.full(600, 0.1),
        ]
    )
    y = steps / 8 + X[:, 1] + X[:, 3] + steps % 2
    fit, expected = (
        xpfit.fit(chunks(X, y, cuts=range(0, 601, 50), convert=lib)),
        reference.fit(X, y),
    )
    lib.assert_close(fit.coef, expected.coef)
    assert int(fit.rank) == 3


@pytest.mark.parametrize("shape", [(60, 100), (60, 25)], ids=["wide", "narrow"])
def test_one_row_at_a_time(shape):
    X, y = oracles.table(*shape)
    np.testing.assert_allclose(
        xpfit.fit(chunks(X * 1e200, y, cuts=range(61))).coef * 1e200,
        oracles.shortest(X, y)[0],
        atol=1e-10,
    )


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("solver", ["normal", xpfit.SGD(0.01, 2)], ids=["normal", "sgd"])
def test_frames_whose_levels_arrive_late(declared, solver):
    frame = pd.DataFrame(COLUMNS).assign(price=PRICE).sort_values("town", ascending=False)
    if declared:
        frame["town"] = pd.Categorical(frame["town"], ["north", "unused", "west", "east"])
    frame.iloc[:2, 1] = np.nan
    X, y, options = (
        frame.drop(columns="price"),
        frame["price"],
        {"features": xpfit.Sqrt("area"), "missing": "drop", "solver": solver},
    )
    parts = chunks(X, y, cuts=[0, 2, 10, 10, 20, 40])
    parts[-1] = parts[-1][0].iloc[:, ::-1], parts[-1][1]
    fit, expected = xpfit.fit(parts, **options), xpfit.fit(X, y, **options)
    assert fit.feature_names == expected.feature_names
    np.testing.assert_allclose(fit.coef, expected.coef)


def test_a_job_resumes_from_saved_moments(lib, tmp_path):
    X, y = lib.stored(*oracles.table(6000))
    first = xpfit.moments(lib(X[:50]), lib(y[:50]))
    first.save(tmp_path / "first")
    rest = xpfit.moments(lib(X[50:]), lib(y[50:]))
    lib.assert_close(
        xpfit.fit(xpfit.load(tmp_path / "first") + pickle.loads(pickle.dumps(rest))).coef,
        oracles.exact(X, y)[0],
    )
    assert len(pickle.dumps(rest)) < len(pickle.dumps(first)) + 50


def test_what_is_wrong_is_named():
    X, y = oracles.table()
    spoiled = np.where(np.arange(60)[:, None] == 7, np.nan, X)
    years = np.arange(1990, 2050, dtype="f")
    for call, message in [
        (lambda: xpfit.fit(chunks(spoiled, y)), "chunk 3: X has a missing value .* row 4"),
        (lambda: xpfit.fit(chunks(spoiled, y), solver="sgd"), "chunk 3: X has a missing value"),
        (lambda: xpfit.fit([(X, y), (X[:, :2], y)]), "chunk 1: The columns differ"),
        (lambda: xpfit.fit([(X, y), X]), r"chunk 1: expected \(X, y\)"),
        (lambda: xpfit.fit(iter([])), "no rows"),
        (lambda: xpfit.fit(iter(chunks(X, y)), solver="sgd"), "generator is spent"),
        (lambda: xpfit.fit(chunks(X, y), sample_weight=WEIGHTS), "third item"),
        (lambda: xpfit.fit(chunks(years, years), features=xpfit.Polynomial(3)), "center=2019.5"),
        (lambda: xpfit.fit(xpfit.moments(X, y), solver="sgd"), "needs the rows"),
        (
            lambda: xpfit.fit(xpfit.moments(X, y), features=xpfit.Sqrt()),
            "Pass those to xpfit.moments",
        ),
        (lambda: xpfit.infer(chunks(X, y), cov_type="HC3"), "needs the rows"),
        (lambda: xpfit.moments(X, y) + xpfit.moments(X, X), "4 targets"),
        (
            lambda: (
                xpfit.moments(pd.DataFrame({"a": y}), y) + xpfit.moments(pd.DataFrame({"b": y}), y)
            ),
            "columns differ",
        ),
        (
            lambda: sum(xpfit.moments(Library(name, "f")(X), y) for name in ("torch", "jax")),
            "JAX.*PyTorch",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize(
    "solver",
    [
        xpfit.BatchGD(0.1, 9, precondition=False),
        xpfit.MiniBatchGD(4, lambda step: 0.1 / (1 + step), 2, average=True, shuffle=False),
    ],
    ids=["batch", "minibatch"],
)
def test_descents_take_the_same_steps(lib64, solver, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 80)
    X, y = oracles.table()
    fit = xpfit.fit(chunks(X, y, WEIGHTS, convert=lib64), solver=solver, l2=0.1)
    expected = xpfit.fit(X, y, sample_weight=WEIGHTS, solver=solver, l2=0.1)
    lib64.assert_close(fit.coef, expected.coef)
    lib64.assert_close(fit.cost_history, expected.cost_history)


@pytest.mark.parametrize("solver", ["batch", "sgd", "minibatch"])
def test_self_tuned_descents_on_a_sorted_source_that_reuses_its_buffer(solver, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_ELEMENTS", 1000)
    X, y = oracles.table(2000)
    X, y = X[y.argsort()], np.sort(y)

    class Source:
        def __iter__(self):
            buffer = np.empty((100, 4))
            for a, b in chunks(X, y, cuts=range(0, 2001, 100)):
                buffer[:] = a
                yield buffer, b

    assert xpfit.fit(Source(), solver=solver).cost(X, y) < 1.001 * reference.fit(X, y).cost(X, y)


def test_memory_does_not_grow_with_the_stream():
    X, y = oracles.table(1000, 20)
    peaks = []
    for count in (1, 20, 400):
        tracemalloc.start()
        xpfit.fit(itertools.repeat((X, y), count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_host_moments_follow_the_device(lib):
    X, y = oracles.table()
    total = xpfit.moments(X[:30].astype(lib.dtype), y[:30].astype(lib.dtype)) + xpfit.moments(
        lib(X[30:]), lib(y[30:])
    )
    np.testing.assert_allclose(host(xpfit.fit(total).coef), oracles.exact(X, y)[0], rtol=1e-4)


def test_the_rounding_of_float32_inputs_is_remembered(tmp_path):
    Z, y = oracles.table(30_000, 2)
    X = np.column_stack([Z, Z.sum(axis=1)]).astype("f")
    expected = oracles.shortest(X.astype(float), y, cutoff=1e-5)[0]
    xpfit.moments(chunks(X, y, cuts=[0, 10, 30_000])).save(tmp_path / "moments")
    found = (
        xpfit.fit(xpfit.load(tmp_path / "moments")).coef,
        xpfit.sklearn.LinearRegression().fit(X, y).coef_,
    )
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-6)
    assert (xpfit.rolling(X[:99], y[:99], 50).rank[49:] == 2).all()


@pytest.mark.parametrize("solver", ["normal", "sgd"])
def test_targets_in_another_order(solver):
    X, y = oracles.table(targets=2)
    frame = pd.DataFrame(y, columns=["u", "v"])
    with pytest.raises(ValueError, match="chunk 1: The targets differ"):
        xpfit.fit([(X, frame), (X, frame[["v", "u"]])], solver=solver)
