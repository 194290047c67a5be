"""Dask: one read of each block, wherever it lives."""

import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests import oracles, reference
from tests.test_frames import COLUMNS, PRICE

dask = pytest.importorskip("dask")
da, dd = pytest.importorskip("dask.array"), pytest.importorskip("dask.dataframe")

X, y = oracles.table(200)
COEF, INTERCEPT = oracles.exact(X, y)
READS = Counter()


def counted(part, number):
    READS[number] += 1
    return part


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_a_shared_source_is_read_once_and_predict_is_lazy(kind):
    READS.clear()
    joint = pd.DataFrame(np.column_stack([X, y]), columns=list("abcdy"))
    parts = [dask.delayed(counted)(joint[at : at + 10], at) for at in range(0, 200, 10)]
    if kind == "array":
        source = da.concatenate(
            [da.from_delayed(part.to_numpy(), (10, 5), float) for part in parts]
        )
        inputs, target = source[:, :4].rechunk({1: 3}), source[:, 4]
    else:
        source = dd.from_delayed(parts, meta=joint[:0])
        inputs, target = source[list("abcd")], source["y"]
    fit = xpfit.fit(inputs, target)
    lazy = fit.predict(inputs)
    assert list(READS.values()) == [1] * 20
    np.testing.assert_allclose(lazy.compute(), X @ COEF + INTERCEPT)
    assert fit.score(inputs, target) == pytest.approx(reference.fit(X, y).score(X, y))


def test_unknown_and_unequal_blocks():
    inputs, target = da.from_array(X, (30, 3)), da.from_array(y, 30)
    kept = (target > np.median(y)) & (da.arange(200, chunks=30) >= 30)  # so one block is empty
    rows = kept.compute()
    np.testing.assert_allclose(
        xpfit.fit(inputs[kept], target[kept]).coef, oracles.exact(X[rows], y[rows])[0]
    )
    weights = np.arange(200.0)
    table = xpfit.infer(
        inputs, target.rechunk(70), sample_weight=weights, features=xpfit.Sinusoid(1)
    )
    np.testing.assert_allclose(
        table.stderr, xpfit.infer(X, y, sample_weight=weights, features=xpfit.Sinusoid(1)).stderr
    )
    with pytest.raises(ValueError, match="200 rows but y has 199"):
        xpfit.fit(inputs, target[1:])
    with pytest.raises(ValueError, match="chunk 2: y has a missing value"):
        xpfit.fit(inputs, np.where(np.arange(200) == 61, np.nan, y))


@pytest.mark.parametrize("solver", ["normal", "batch", "sgd"])
def test_text_columns_and_each_solver(solver):
    frame = pd.DataFrame(COLUMNS).assign(price=PRICE).sort_values("town", ignore_index=True)
    lazy = dd.from_pandas(frame, npartitions=5)
    fit, expected = (
        xpfit.fit(one[list(COLUMNS)], one["price"], solver=solver) for one in (lazy, frame)
    )
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-6)


def test_a_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    def die_once(block, block_id=None):
        if block_id[0] == 7 and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    inputs, target = da.from_array(X, (10, 4)), da.from_array(y, 10)
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(
            **settings, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
        ) as cluster,
        distributed.Client(cluster),
    ):
        np.testing.assert_allclose(xpfit.fit(inputs, target).coef, COEF)
        np.testing.assert_allclose(
            xpfit.fit(inputs.map_blocks(die_once, meta=X[:0]), target).coef, COEF
        )
    assert marker.exists()


def test_masks_survive():
    inputs, target = np.ma.array(X, mask=X > 4), np.ma.array(y, mask=np.arange(200) < 30)
    found = xpfit.fit(da.from_array(inputs, (70, 2)), target, missing="drop")
    kept = ~inputs.mask.any(axis=1) & ~target.mask
    np.testing.assert_allclose(found.coef, oracles.exact(X[kept], y[kept])[0])


def test_estimators_keep_it_lazy():
    model = xpfit.sklearn.Ridge(5).fit(da.from_array(X, 50), da.from_array(y, 50))
    np.testing.assert_allclose(
        model.predict(da.from_array(X, 50)).compute(), reference.fit(X, y, l2=5 / 200).predict(X)
    )
