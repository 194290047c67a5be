"""Paths and cross-validation, against one explicit fit at a time."""

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn.linear_model import RidgeCV, lasso_path
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, TimeSeriesSplit

import xpfit
from tests import oracles, reference
from tests.libraries import host

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
SHAPES = pytest.mark.parametrize("shape", [(60, 5), (12, 30)], ids=["tall", "wide"])


@SHAPES
def test_ridge_path(lib, shape):
    X, y = lib.stored(*oracles.table(*shape))
    weights = np.arange(len(X)) % 3.0
    path = xpfit.path(lib(X), lib(y), l2_grid=[10, 0, 0.01], sample_weight=weights)
    expected = [
        oracles.exact(X, y, weights, 10),
        oracles.shortest(X, y, weights),
        oracles.exact(X, y, weights, 0.01),
    ]
    lib.assert_close(path.coef, [coef for coef, _ in expected])
    lib.assert_close(path.intercept, [intercept for _, intercept in expected])
    lib.assert_close(path.l2, [10, 0, 0.01])
    lib.assert_close(path[-1].cost(lib(X), lib(y)), oracles.cost(X, y, *expected[2], l2=0.01))
    assert len(list(path)) == 3


def test_ridge_path_with_unequal_units():
    X, y = oracles.table(80, 30)
    X = X * np.geomspace(1e-4, 1e6, 30)
    for l2, fit in zip([1e-9, 1.0, 1e9], xpfit.path(X, y, l2_grid=[1e-9, 1.0, 1e9]), strict=True):
        np.testing.assert_allclose(fit.coef, oracles.exact(X, y, l2=l2)[0], rtol=1e-8)


@SHAPES
def test_lasso_path(lib, shape):
    X, y = lib.stored(*oracles.table(*shape))
    path = xpfit.path(lib(X), lib(y), l1_grid="auto")
    grid, coef, _ = lasso_path(X - X.mean(axis=0), y - y.mean(), tol=1e-14, max_iter=10**6)
    lib.assert_close(path.l1, grid)
    lib.assert_close(path.coef, coef.T, 1e-8, 1e-3)
    assert not host(path.coef)[0].any()
    assert host(path.coef)[1].any()


@pytest.mark.parametrize(
    "options",
    [
        {"l1_grid": [0.01, 0.5, 0], "l2_grid": [0.1, 0]},
        {"l1_grid": "auto", "l2": [0, 1, 2, 3], "positive": True},
        {"l2_grid": "auto", "l1": 0.1, "standardize": True},
        {"l2_grid": "auto", "standardize": True, "fit_intercept": False},
        {"l1_grid": [1, 0.1], "features": xpfit.Polynomial(2)},
    ],
    ids=str,
)
def test_each_point_is_the_fit_with_its_penalties(options):
    X, y = oracles.table(targets=2)
    path = xpfit.path(X, y, **options)
    fixed = {name: value for name, value in options.items() if name[:2] not in ("l1", "l2")}
    for l1, l2, found in zip(path.l1, path.l2, path, strict=True):
        expected = reference.fit(X, y, l1=l1, l2=l2, **fixed)
        np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-10)
        assert found.cost(X, y) == pytest.approx(expected.cost(X, y))


@pytest.mark.parametrize("grid", ["l1_grid", "l2_grid"])
def test_automatic_grids_respect_weights_and_units(grid):
    X, y = oracles.table()
    counts = np.arange(60) % 4
    plain = xpfit.path(X.repeat(counts, axis=0), y.repeat(counts), **{grid: "auto"})
    moved = xpfit.path(1e40 * X, 1e-3 * y, sample_weight=counts, **{grid: "auto"})
    assert len(plain) == 100
    np.testing.assert_allclose(moved.coef * 1e43, plain.coef, atol=1e-10)


def refit_errors(X, y, splits, weights, grid, **options):
    def error(train, test, point):
        fit = reference.fit(X[train], y[train], sample_weight=weights[train], **point, **options)
        return np.average((fit.predict(X[test]) - y[test]) ** 2, 0, weights[test])

    return np.array([[error(train, test, point) for point in grid] for train, test in splits])


@SHAPES
@pytest.mark.parametrize("name", ["l1", "l2"])
def test_k_folds(lib, shape, name):
    X, y = lib.stored(*oracles.table(*shape, noise=3))
    grid, weights = [0.03, 3.0, 0.3], 1 + np.arange(len(X)) % 3.0
    result = xpfit.cross_validate(
        lib(X), lib(y), folds=3, sample_weight=weights, **{f"{name}_grid": grid}
    )
    each = refit_errors(X, y, KFold(3).split(X), weights, [{name: value} for value in grid])
    lib.assert_close(result.errors, each.mean(axis=0), 1e-9, 1e-3)
    lib.assert_close(result.stderr, each.std(axis=0, ddof=1) / 3**0.5, 1e-9, 1e-3)
    best = reference.fit(X, y, sample_weight=weights, **{name: grid[each.mean(axis=0).argmin()]})
    lib.assert_close(result.best.coef, best.coef, 1e-9, 1e-3)


LABELS = np.random.default_rng(0).integers(0, 20, 60)


@pytest.mark.parametrize(
    ("folds", "splitter"),
    [
        (7, KFold(7)),
        (60, KFold(60)),
        (LABELS.astype(str), PredefinedSplit(LABELS)),
        (TimeSeriesSplit(3, gap=2), None),
        (GroupKFold(4), None),
        (KFold(3, shuffle=True, random_state=0), None),
    ],
    ids=["count", "one row each", "labels", "time", "groups", "shuffled"],
)
def test_kinds_of_folds(folds, splitter):
    X, y = oracles.table(targets=2)
    groups = LABELS if isinstance(folds, GroupKFold) else None
    result = xpfit.cross_validate(
        X, y, l1_grid=[0.1, 0], l2=0.2, folds=folds, groups=groups, standardize=True
    )
    splits = (splitter or folds).split(X, y, groups)
    each = refit_errors(X, y, splits, np.ones(60), [{"l1": 0.1}, {}], l2=0.2, standardize=True)
    np.testing.assert_allclose(result.errors, each.mean(axis=(0, 2)), rtol=1e-9)


@pytest.mark.parametrize("folds", [4, "loo"])
def test_absent_rows_are_in_no_fold(folds):
    X, y = oracles.table()
    gaps = np.where(np.arange(60) % 7 == 0, np.nan, y)
    found = xpfit.cross_validate(X, gaps, l2_grid=[1, 0.1], folds=folds, missing="drop")
    expected = xpfit.cross_validate(X[gaps == y], y[gaps == y], l2_grid=[1, 0.1], folds=folds)
    np.testing.assert_allclose([found.errors, found.stderr], [expected.errors, expected.stderr])
    with pytest.raises(ValueError, match="row 49"):
        xpfit.cross_validate(X, np.where(np.arange(60) == 49, np.nan, y), l2_grid=[1], folds=folds)


def explicit_loo(X, y, grid, weights):
    errors = np.zeros((len(X), len(grid)))
    for row in range(len(X)):
        others = np.where(np.arange(len(X)) == row, 0, weights)
        for at, l2 in enumerate(grid):
            coef, intercept = oracles.exact(X, y, others, l2 * weights.sum() / others.sum())
            errors[row, at] = (X[row] @ coef + intercept - y[row]) ** 2
    return np.average(errors, 0, weights)


@pytest.mark.parametrize("shape", [(25, 4), (7, 6), (6, 9)], ids=["tall", "square", "wide"])
def test_leave_one_out(lib, shape):
    X, y = lib.stored(*oracles.table(*shape))
    grid, weights = [1e-10, 0.01, 5.0], 1 + np.arange(len(X)) % 3.0
    result = xpfit.cross_validate(lib(X), lib(y), l2_grid=grid, folds="loo", sample_weight=weights)
    lib.assert_close(result.errors, explicit_loo(X, y, grid, weights), 1e-9, 1e-3)


@pytest.mark.parametrize("kind", ["lone indicator", "outlier"])
def test_leave_one_out_at_leverage_one(lib, kind):
    X, y = oracles.table(20, 3)
    X[:, 2] = (
        np.eye(20)[4]
        if kind == "lone indicator"
        else np.where(np.arange(20) == 4, lib.pick(1e8, 1e4), X[:, 2])
    )
    X, y = lib.stored(X, y)
    result = xpfit.cross_validate(lib(X), lib(y), l2_grid=[1e-14, 1e-6, 1], folds="loo")
    expected = explicit_loo(X, y, [1e-14, 1e-6, 1], np.ones(20))
    np.testing.assert_allclose(host(result.errors), expected, rtol=lib.pick(1e-8, 1e-3))


@pytest.mark.parametrize("rows", [50, 9000])
def test_a_penalty_per_target(lib, rows):
    X, y = oracles.table(rows, 8, targets=3)
    X, y = lib.stored(
        X, y + np.random.default_rng(1).normal(size=y.shape) * [0, 0.6, 6] * rows**0.5
    )
    alphas = np.geomspace(1e-4, 100, 7) * rows
    result = xpfit.cross_validate(
        lib(X), lib(y), l2_grid=alphas / rows, folds="loo", per_target=True
    )
    model = RidgeCV(alphas, alpha_per_target=True, store_cv_results=True).fit(X, y)
    np.testing.assert_allclose(
        host(result.errors), model.cv_results_.mean(axis=0).T, rtol=lib.pick(1e-9, 1e-4)
    )
    if lib.double:
        lib.assert_close(result.best.coef, model.coef_.T, 1e-9)
        assert len(set(result.best_index)) > 1


def test_the_one_standard_error_choice_and_the_edge():
    X, y = oracles.table(40, 12, noise=4)
    result = xpfit.cross_validate(X, y, l1_grid="auto")
    within = result.errors <= result.errors.min() + result.stderr[result.errors.argmin()]
    assert result.one_se_index == within.argmax() < result.best_index
    np.testing.assert_allclose(
        result.one_se.coef, reference.fit(X, y, l1=result.l1[within][0]).coef, atol=1e-10
    )
    assert not result.at_edge
    with pytest.warns(UserWarning, match="edge of the grid"):
        assert xpfit.cross_validate(X, y, l2_grid=[1e3, 1e4, 1e5]).at_edge


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2_grid": None}, "Give the penalties"),
        ({"l2_grid": "log"}, '"auto" or a sequence'),
        ({"l2_grid": [1, -1]}, "none negative"),
        ({"l2": 1}, "Both l2 and l2_grid"),
        ({"folds": 1}, "from 2 to the 60 rows"),
        ({"folds": "all"}, "a count"),
        ({"folds": np.zeros(60)}, "no rows to train on"),
        ({"folds": np.arange(5)}, "one label for each of 60"),
        ({"folds": [None, "a"] * 30}, "missing value"),
        ({"folds": "loo", "l1": 1}, "l2_grid alone"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        xpfit.cross_validate(*oracles.table(), **{"l2_grid": [1, 2]} | options)


def test_plots():
    X, y = oracles.table(80, 3)
    path, result = xpfit.path(X, y, l1_grid="auto"), xpfit.cross_validate(X, y, l2_grid="auto")
    curves = {line.get_label(): line.get_ydata() for line in xpfit.plot.path(path).lines}
    np.testing.assert_array_equal(curves["x1"], path.coef[::-1, 1])
    np.testing.assert_array_equal(
        xpfit.plot.validation(result).lines[0].get_ydata(), result.errors[::-1]
    )
    pyplot.close("all")


def test_the_automatic_grid_reaches_a_target_of_small_units():
    X, y = oracles.table()
    best = xpfit.cross_validate(
        X, np.column_stack([y, y / 1e4]), l1_grid="auto", per_target=True
    ).best
    np.testing.assert_allclose(1e4 * best.coef[:, 1], best.coef[:, 0], atol=0.1)


def test_splits_and_groups_are_checked():
    X, y = oracles.table(40, 3)
    sides = tuple(range(30)), tuple(range(30, 40))
    with pytest.warns(UserWarning, match="edge"):
        found = xpfit.cross_validate(X, y, l2_grid=[1.0, 2.0], folds=[sides])
    errors = reference.fit(X[:30], y[:30], l2=1).predict(X[30:]) - y[30:]
    np.testing.assert_allclose(found.errors[0], np.mean(errors**2))
    with pytest.raises(ValueError, match="folds has a split"):
        xpfit.cross_validate(X, y, l2_grid=[1], folds=[([0, 1], [40])])
    with pytest.raises(ValueError, match="groups is for a splitter"):
        xpfit.cross_validate(X, y, l2_grid=[1], folds="loo", groups=np.arange(40) % 4)
