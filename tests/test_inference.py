"""`infer`, against statsmodels and certified values."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot

import xpfit
from tests import oracles
from tests.libraries import host, shared
from tests.test_accuracy import NIST
from xpfit._backend import HOST

KINDS = ["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]
NAMES = {
    "params": "params",
    "stderr": "bse",
    "tvalues": "tvalues",
    "pvalues": "pvalues",
    "r2": "rsquared",
}
NAMES |= {
    "adj_r2": "rsquared_adj",
    "fvalue": "fvalue",
    "f_pvalue": "f_pvalue",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
}


def statsmodels(design, y, kind="nonrobust", weights=None, groups=None, maxlags=None):
    weights = np.ones(len(y)) if weights is None else weights
    kept = weights > 0
    settings = {
        "cluster": {"groups": None if groups is None else groups[kept]},
        "HAC": {"maxlags": maxlags},
    }
    model = sm.WLS(y[kept], design[kept], weights[kept] / weights[kept].mean())
    return model.fit(cov_type=kind, cov_kwds=settings.get(kind), use_t=True)


def settings(kind, rows, clusters=9):
    labels = np.random.default_rng(0).integers(0, clusters, rows)
    return {"cluster": {"groups": labels}, "HAC": {"maxlags": 3}}.get(kind, {})


@pytest.mark.parametrize("kind", KINDS)
def test_equals_statsmodels(lib, kind):
    X, y = lib.stored(*oracles.table(50, 2, targets=2, noise=4))
    weights, new = np.arange(50) % 5 * 3.0, X[:4] + 1
    table = xpfit.infer(
        lib(X),
        lib(y),
        cov_type=kind,
        sample_weight=weights,
        features=xpfit.Interaction(0, 1),
        **settings(kind, 50),
    )

    def design(X):
        return np.column_stack([np.ones(len(X)), X, X.prod(axis=1)])

    expected = [
        statsmodels(design(X), target, kind, weights, **settings(kind, 50)) for target in y.T
    ]
    for ours, theirs in NAMES.items():
        lib.assert_close(
            getattr(table, ours),
            np.stack([getattr(one, theirs) for one in expected], -1),
            1e-9,
            1e-3,
        )
    lib.assert_close(table.sigma, [one.scale**0.5 for one in expected])
    lib.assert_close(
        table.conf_int(0.9), np.stack([one.conf_int(0.1) for one in expected], 1), 1e-9, 1e-4
    )
    assert (table.df_resid, table.names) == (36, ["intercept", "x0", "x1", "x0*x1"])
    predictions = [one.get_prediction(design(new), weights=1) for one in expected]
    for prediction in predictions:  # statsmodels takes the clusters into account only in conf_int
        prediction.dist_args = (8 if kind == "cluster" else 36,)
    for interval in ("prediction", "mean"):
        ends = np.stack([one.conf_int(obs=interval == "prediction") for one in predictions], 1)
        lib.assert_close(table.interval(lib(new), kind=interval), ends, 1e-9, 1e-4)


@pytest.mark.parametrize("kind", ["nonrobust", "HC3", "cluster", "HAC"])
@pytest.mark.parametrize("lib", ["numpy-float64", "jax-float64"], indirect=True)
def test_many_blocks(lib, kind):
    X, y = oracles.table(70_001, 5)
    options = settings(kind, len(y), clusters=40)
    expected = statsmodels(sm.add_constant(X), y, kind, **options)
    np.testing.assert_allclose(
        host(xpfit.infer(lib(X), lib(y), cov_type=kind, **options).stderr), expected.bse, rtol=1e-9
    )


@pytest.mark.parametrize("kind", ["nonrobust", "HC1"])
@pytest.mark.parametrize("own_constant", [False, True])
def test_without_an_intercept(kind, own_constant):
    X, y = oracles.table(noise=3)
    X = sm.add_constant(X) if own_constant else X
    table, expected = xpfit.infer(X, y, cov_type=kind, fit_intercept=False), statsmodels(X, y, kind)
    for ours, theirs in NAMES.items():
        np.testing.assert_allclose(getattr(table, ours), getattr(expected, theirs), rtol=1e-9)


def test_influence(lib):
    X, y = lib.stored(*oracles.table())
    table, expected = (
        xpfit.infer(lib(X), lib(y), influence=True),
        sm.OLS(y, sm.add_constant(X)).fit().get_influence(),
    )
    lib.assert_close(table.leverage, expected.hat_matrix_diag)
    lib.assert_close(table.cooks_distance, expected.cooks_distance[0], single=1e-4)


def test_the_interval_at_zero_is_that_of_the_intercept(lib):
    X, y = map(lib, oracles.table())
    table = xpfit.infer(X, y, cov_type="cluster", groups=np.arange(60) % 5)
    ends = table.interval(lib(np.zeros((1, 4))), kind="mean")
    lib.assert_close(ends, host(table.conf_int())[:1])


@pytest.mark.parametrize("new", [4.0, np.array([0.5, 30, 200])])
def test_a_weight_for_each_new_row(lib, new):
    X, y = lib.stored(*oracles.table())
    weights, design = 10 + np.arange(60.0), sm.add_constant(X)
    table = xpfit.infer(lib(X), lib(y), sample_weight=weights)
    expected = sm.WLS(y, design, weights).fit().get_prediction(design[:3], weights=new)
    lib.assert_close(table.interval(lib(X[:3]), sample_weight=new), expected.conf_int(obs=True))
    for bad in (0.0, [1.0, 2.0]):
        with pytest.raises(ValueError, match="sample_weight"):
            table.interval(lib(X[:3]), sample_weight=bad)


def test_what_is_not_identified_is_nan(lib):
    X, y = lib.stored(*oracles.table(30, 2))
    dummies = np.eye(3)[np.arange(30) % 3]
    design = np.column_stack([1e6 * X[:, 0], dummies, np.zeros(30), X[:, 1]])
    table = xpfit.infer(lib(design), lib(y))
    expected = statsmodels(np.column_stack([X, dummies]), y)
    np.testing.assert_allclose(
        host(table.stderr)[[1, 6]], expected.bse[:2] / [1e6, 1], rtol=lib.pick(1e-9, 1e-4)
    )
    for array in (table.params, table.stderr, table.pvalues):
        assert np.isnan(host(array)).tolist() == [True, False, True, True, True, True, False]
    assert table.df_resid == 25
    impossible = design[:3] + np.array([[0] * 6, [0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 0]])
    assert np.isnan(host(table.interval(lib(impossible)))[:, 0]).tolist() == [False, True, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", [3, 6])
def test_no_residual_means_no_errors(kind, columns):
    X, y = oracles.table(4, columns)
    table = xpfit.infer(X, y, cov_type=kind, **settings(kind, 4))
    assert table.df_resid == 0
    assert np.isnan(table.stderr).all()


def test_extreme_units():
    X, y = oracles.table()
    table, expected = xpfit.infer(X * 1e200, y * 1e190), xpfit.infer(X, y)
    np.testing.assert_allclose(table.tvalues, expected.tvalues)
    np.testing.assert_allclose(table.interval(X * 1e200), expected.interval(X) * 1e190)


@pytest.mark.parametrize("name", [name for name in NIST if name not in ("Wampler1", "Wampler2")])
def test_nist_standard_errors(lib64, name):
    entry = json.loads(shared("nist/nist.json").read_text())[name]
    x, y, certified = (np.array(entry[key], float) for key in ("x", "y", "stderr"))
    powers = np.hstack([x**power for power in range(1, (entry["degree"] or 1) + 1)])
    table = xpfit.infer(lib64(powers), lib64(y), fit_intercept=not name.startswith("NoInt"))
    np.testing.assert_allclose(
        host(table.stderr), certified, rtol=1e-6 if name == "Filip" else 1e-10
    )


def test_table_3_2_of_the_elements_of_statistical_learning():
    frame = pd.read_csv(shared("prostate.csv"), index_col="id")
    X, train = frame.drop(columns=["lpsa", "train"]), frame["train"] == "T"
    table = xpfit.infer(((X - X.mean()) / X.std())[train], frame["lpsa"][train])
    np.testing.assert_allclose(
        table.params, [2.46, 0.68, 0.26, -0.14, 0.21, 0.31, -0.29, -0.02, 0.27], atol=0.005
    )
    np.testing.assert_allclose(
        table.tvalues, [27.60, 5.37, 2.75, -1.40, 2.06, 2.47, -1.87, -0.15, 1.74], atol=0.005
    )


def test_printing_keeps_names_as_text():
    X, y = oracles.table(columns=2)
    table = xpfit.infer(pd.DataFrame(X, columns=["<b>", "$x$"]), y)
    row = next(line.split() for line in str(table).splitlines() if line.startswith("<b>"))
    assert [float(cell) for cell in row[1:3]] == pytest.approx(
        [table.params[1], table.stderr[1]], rel=1e-3
    )
    assert "&lt;b&gt;" in table._repr_html_()
    assert not any(text in table._repr_html_() for text in ("<b>", "$x$"))
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    assert f"{table.params[2]:.6g}" in str(table.fit)
    assert len(str(xpfit.fit(*oracles.table(10, 500, targets=50))).splitlines()) < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "hc3"}, "one of 'nonrobust'"),
        ({"cov_type": "cluster"}, "go together"),
        ({"cov_type": "cluster", "groups": np.zeros(60)}, "at least two"),
        ({"maxlags": 2}, "is for cov_type"),
        ({"cov_type": "HAC", "maxlags": 60}, "below the 60 rows"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        xpfit.infer(*oracles.table(), **options)


def test_residual_plots():
    X, y = oracles.table()
    fit = xpfit.fit(X, y, features=xpfit.Sinusoid(1))
    errors = y - fit.predict(X)
    np.testing.assert_allclose(
        xpfit.plot.residuals(fit, X, y).collections[0].get_offsets()[:, 1], errors
    )
    np.testing.assert_allclose(
        xpfit.plot.qq(fit, X, y).collections[0].get_offsets()[:, 1], np.sort(errors) / errors.std()
    )
    pyplot.close("all")


@pytest.mark.parametrize("sizes", [[1] * 9000, [3, 8000, 1, 996], [7] * 1285 + [5]], ids=len)
def test_clusters_across_blocks(sizes, monkeypatch):
    monkeypatch.setattr(HOST.sizes, "block_bytes", 20_000)
    X, y = oracles.table(9000, 3, targets=2)
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    table = xpfit.infer(X, y, cov_type="cluster", groups=groups)
    peer = sm.OLS(y[:, 1], sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    np.testing.assert_allclose(table.stderr[:, 1], peer.bse, rtol=1e-9)
