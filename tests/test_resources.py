"""Memory follows the job, absurd requests are refused at once, and limits on threads hold."""

import functools
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
import threadpoolctl

import xpfit
from tests import oracles, reference
from xpfit._backend import jax_flow as jax_backend
from xpfit._backend import numpy_threads as numpy_backend

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")


def peak_mb(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"l2": np.linspace(1, 2, 400)[None]},
        {"l2": np.random.default_rng(0).uniform(1, 2, (150, 400))},
        {"l1": 2.0},
        {"l2": np.linspace(1, 2, 400)[None], "solver": "batch"},
    ],
    ids=["per target", "per both", "lasso", "descent"],
)
def test_targets_hold_no_matrix_each(options):
    X, y = oracles.table(400, 150, targets=400)  # the matrices would take 72 MB
    fit, peak = peak_mb(lambda: xpfit.fit(X, y, **options))
    assert peak < 45
    gradient = np.cov(X.T, bias=True) @ fit.coef - (X - X.mean(axis=0)).T @ y / 400
    gradient += options.get("l2", 0) * fit.coef + options.get("l1", 0) * np.sign(fit.coef)
    assert np.abs(gradient[fit.coef != 0]).max() < (0.05 if "solver" in options else 1e-11)


@pytest.mark.parametrize("singular", [False, True])
def test_rolling_is_linear_in_the_targets(singular):
    X, y = oracles.table(300, 3, targets=1000)
    X[:, 2] = X[:, 0] if singular else X[:, 2]
    fits, peak = peak_mb(lambda: xpfit.rolling(X, y, 50))
    assert peak < 200  # a matrix of targets by targets for each row of a window would take 400 MB
    np.testing.assert_allclose(fits.coef[-1, :, -1], reference.fit(X[-50:], y[-50:, -1]).coef)


def test_leave_one_out_keeps_nothing_for_each_row_and_penalty():
    X, y = oracles.table(200_000)  # which would take 160 MB
    result, peak = peak_mb(lambda: xpfit.cross_validate(X, y, l2_grid="auto", folds="loo"))
    assert peak < 50
    assert result.errors.min() == pytest.approx(0.09, rel=0.02)


X, y = oracles.table(100, 3)
MANY_LEVELS = pd.DataFrame({name: np.arange(999).astype(str) for name in "ab"}, dtype="category")


@pytest.mark.parametrize(
    "call",
    [
        lambda: xpfit.Polynomial(10**6),
        lambda: xpfit.Polynomial(1000)(X),
        lambda: xpfit.Sinusoid(10**12)(X),
        lambda: xpfit.infer(X, y, features=xpfit.Sinusoid(10**12)),
        lambda: xpfit.rolling(X, y, features=xpfit.Polynomial(1000)),
        lambda: xpfit.fit(MANY_LEVELS, np.arange(999), features=xpfit.Interaction("a", "b")),
        lambda: xpfit.path(X, y, l1_grid=np.ones(10**5), l2_grid=np.ones(10**5)),
        lambda: xpfit.path(X, y, l2_grid=range(10**12)),
        lambda: xpfit.sklearn.LassoCV(alphas=10**12).fit(X, y),
        lambda: xpfit.moments(X, np.broadcast_to(y[:, None], (100, 10**12))),
        lambda: xpfit.fit(X[None], np.broadcast_to(y, (10**12, 100))),
        lambda: xpfit.fit(X, y).predict(np.broadcast_to(X[0], (10**13, 3))),
    ],
)
def test_an_absurd_request_is_refused(call):
    with pytest.raises(ValueError, match=r"would need|limit|at most"):
        call()


@pytest.mark.parametrize(
    ("shape", "new"),
    [((70, 3), {"_pad"}), ((7, 30), {"_pad"}), ((40_000, 3), {"centre_and_measure", "measure"})],
)
def test_a_new_row_count_compiles_little(shape, new, monkeypatch):
    compile_, compiled = jax_backend._compiled.__wrapped__, set()

    def spy(function, *key):
        compiled.add(function.__name__)
        return compile_(function, *key)

    monkeypatch.setattr(jax_backend, "_compiled", functools.cache(spy))
    for rows in (shape[0], shape[0] + 1):
        compiled.clear()
        X, y = oracles.table(rows, shape[1], noise=3)
        fit = xpfit.fit(*map(jax.device_put, (X, y)), l2=0.1)
        np.testing.assert_allclose(fit.coef, reference.fit(X, y, l2=0.1).coef, atol=1e-5)
        assert fit.nobs == rows
    assert compiled == new


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory mappings")
def test_jax_programs_do_not_pile_up(monkeypatch):
    few = functools.lru_cache(maxsize=4)(jax_backend._compiled.__wrapped__)
    assert jax_backend._compiled.cache_parameters()["maxsize"] <= 512
    monkeypatch.setattr(jax_backend, "_compiled", few)
    counts = []
    for columns in range(3, 8):
        xpfit.fit(*map(jax.device_put, oracles.table(columns=columns)))
        counts.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert counts[-1] - counts[1] < 100  # each shape takes twice that


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory mappings")
def test_nor_do_the_single_operations_between_them():
    code = """
import jax, numpy, xpfit
from xpfit._backend import jax_flow as backend
backend._PROGRAMS_PER_CLEARING = 3
for rows in range(71, 79):
    x = jax.device_put(numpy.arange(rows, dtype="f"))
    assert abs(numpy.asarray(xpfit.fit(x, x, missing="drop").coef) - 1) < 1e-5
    if rows in (72, 78):
        backend._compiled.cache_clear()
        print(len(open("/proc/self/maps").readlines()))
"""
    early, late = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert late - early < 25  # each shape would leave seven


def threads_used():
    seen = set()
    list(numpy_backend._each_block(lambda *_: seen.add(threading.get_ident()), 64, 1, True))
    return seen - {threading.get_ident()}


def test_limits_on_threads_hold(monkeypatch):
    for name in numpy_backend._THREAD_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    with threadpoolctl.threadpool_limits(2):
        assert threads_used()
    with threadpoolctl.threadpool_limits(1):
        assert not threads_used()
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)([joblib.delayed(numpy_backend._threads)()]) == [1]


def test_a_large_machine_gets_more_than_four_threads(monkeypatch):
    monkeypatch.setattr(numpy_backend, "_threads", lambda: 8)
    together = threading.Barrier(8, timeout=60)  # which opens only for eight threads at once
    arrivals = numpy_backend._each_block(lambda *_: together.wait(), 64, 1, True)
    assert set(arrivals) == set(range(8))
