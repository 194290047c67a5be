"""One problem, one answer: every entry point, on awkward tables, against exact arithmetic.

Each seed draws a table, options and a library. `--seeds 10000` runs more of them.
"""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests import awkward
from tests.arbiter import PROMISE, Arbiter
from tests.libraries import Library, host
from xpfit._data import source
from xpfit._linalg import factorization
from xpfit._solvers.exact import lasso_path, normal, trail, working_set

pytestmark = pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
OPEN = (-np.inf, np.inf)
#: With these, short tables take the routes of large ones, whose exact answers would take too long.
AS_LARGE = [
    (source, "SMALL_DATASET", 0),
    (lasso_path, "_FEW_FEATURES", 2),
    (lasso_path, "_FEWEST_FIRM", 1),
    (trail, "_ROOM", 4),
    (trail, "_ROOM_WITH_GRAM", 2),
    (working_set, "_SPARE", 2),
    (working_set, "_LEAST_ROOM", 2),
    *[(module, "LARGE", 2) for module in (factorization, normal)],
]
#: With these, a few sparse columns are solved as many would be.
AS_MANY = [(source, "FEW_SPARSE_FEATURES", 0), (source, "_GRAM_PER_ENTRY", 0)]


class Trial:
    """A table with options, and the judgement of an answer for it or for some of its rows."""

    def __init__(self, seed, is_sparse=False):
        self.rng = rng = np.random.default_rng([seed, 1])
        self.case = awkward.draw(seed)
        self.X, self.y, self.weights = self.case.X, self.case.y, self.case.weights
        self.is_sparse = is_sparse
        if is_sparse:  # each column is full, half full or thin
            shares = np.random.default_rng(seed).choice([1, 0.5, 0.4, 0.15], self.X.shape[1])
            self.X = self.X * (rng.random(self.X.shape) < shares)
        self.intercept, self.standardize = rng.random() < 0.85, rng.random() < 0.25
        self.lib = Library(rng.choice(["numpy"] * 5 + ["torch"]), self.X.dtype)
        self.whole = self.arbiter()
        # If there are two targets, the second is the one that is judged.
        self.has_two_targets = rng.random() < 0.3
        self.targets = np.column_stack([self.y[::-1], self.y]) if self.has_two_targets else self.y

    def arbiter(self, rows=slice(None), y=None):
        weights = None if self.weights is None else self.weights[rows]
        return Arbiter(self.X[rows], (self.y if y is None else y)[rows], weights, self.intercept)

    def matrix(self, rows=slice(None)):
        return (self.lib.sparse if self.is_sparse else self.lib)(self.X[rows])

    @property
    def data(self):
        return self.matrix(), self.lib(self.targets)

    @property
    def options(self):
        weights = None if self.weights is None else self.lib(self.weights)
        return {"sample_weight": weights, "fit_intercept": self.intercept}

    def chunks(self):
        cuts = [0, *np.sort(self.rng.integers(0, len(self.X), 4)), len(self.X)]
        sides = [side for side in (self.targets, self.weights) if side is not None]
        parts = itertools.starmap(slice, itertools.pairwise(cuts))
        return [(self.matrix(rows), *[self.lib(side[rows]) for side in sides]) for rows in parts]

    def l2(self, count=None):
        """From far below the narrowest column's variance to far above the widest's."""
        variances = np.ones(1) if self.standardize else self.whole.variances
        ends = np.log10([variances.min() / 1e8, variances.max() * 100])
        return 10 ** self.rng.uniform(*ends, count)

    def l1(self, count=None):
        """A share of the pull on one of the columns."""
        pulls = np.abs(self.whole.pulls) / self.scale(self.whole)
        return self.rng.choice(pulls, count) * 10 ** self.rng.uniform(-5, 0, count)

    def bounds(self):
        """None, those of `positive`, or a box that cuts into a ridge fit and need not hold zero."""
        kind, width = self.rng.random(), self.X.shape[1]
        if kind < 0.7:
            return OPEN if kind < 0.55 else (0.0, np.inf)
        ends = self.whole.minimum(self.whole.squares / 10)[0] * self.rng.uniform(-1, 2, (2, width))
        low, high = np.sort(ends, axis=0).astype(self.X.dtype)
        is_open = self.rng.random((2, width)) < 0.3
        return np.where(is_open[0], -np.inf, low), np.where(is_open[1], np.inf, high)

    def scale(self, arbiter):
        return np.sqrt(arbiter.variances) if self.standardize else 1.0

    def judged(self, result):
        return host(result)[..., -1] if self.has_two_targets else host(result)

    def check(self, coef, arbiter=None, l2=0.0, l1=0.0, bounds=OPEN, one_pass=False, floor=0.0):
        """The promise of docs/accuracy.md."""
        arbiter, coef = arbiter or self.whole, self.judged(coef)
        l2, l1 = l2 * self.scale(arbiter) ** 2, l1 * self.scale(arbiter)
        if not arbiter.is_of_clear_rank(l2):
            return
        assert coef.dtype == self.X.dtype
        exact = arbiter.minimum(l2, l1, bounds=bounds, start=coef)[0]
        free = ((exact != 0) & (exact > bounds[0]) & (exact < bounds[1])) | (coef != exact)
        size = np.abs(exact) + free * l1 / (arbiter.squares + l2)
        error = np.linalg.norm(coef - exact)
        allowed = PROMISE[coef.dtype] * (np.linalg.norm(size) + floor)
        if error > allowed:
            allowed = max(allowed, 3 * arbiter.lapack_error(l2, free))
            allowed += 16 * arbiter.l1_rounding_error(l1, l2, free)
        if error > allowed and one_pass:
            allowed = 10 * arbiter.rounding_error(exact, l2, free)
        assert error <= allowed, (self.X.shape, coef.dtype, self.lib.name, self.case.traits)


def least_squares(trial):
    trial.check(xpfit.fit(*trial.data, **trial.options).coef)


def ridge(trial):
    l2 = trial.l2(trial.X.shape[1] if trial.rng.random() < 0.3 else None)
    fit = xpfit.fit(*trial.data, l2=l2, standardize=trial.standardize, **trial.options)
    trial.check(fit.coef, l2=l2)


def lasso(trial):
    penalty = {"l1": trial.l1(), "l2": trial.l2() * (trial.rng.random() < 0.3)}
    penalty["bounds"] = trial.bounds()
    if penalty["bounds"] is not OPEN and trial.whole.is_tall and trial.rng.random() < 0.5:
        penalty["l1"] = 0.0
    fit = xpfit.fit(*trial.data, standardize=trial.standardize, **penalty, **trial.options)
    trial.check(fit.coef, **penalty)


def penalty_per_target(trial):
    count, trial.has_two_targets = trial.rng.choice([2, 7]), False
    l2, y = trial.l2(count), np.column_stack([np.roll(trial.y, at) for at in range(count)])
    options = trial.options | {"standardize": trial.standardize}
    fit = xpfit.fit(trial.matrix(), trial.lib(y), l2=l2[None], **options)
    for at in (0, 1):
        trial.check(fit.coef[:, at], trial.arbiter(y=y[:, at]), l2=l2[at])


def stack(trial):
    X, y = (trial.lib([side, side[::-1]]) for side in (trial.X, trial.targets))
    weights = None if trial.weights is None else trial.lib([trial.weights, trial.weights[::-1]])
    trial.check(xpfit.fit(X, y, sample_weight=weights, fit_intercept=trial.intercept).coef[1])


def ridge_path(trial):
    grid = trial.l2(trial.rng.choice([2, 9]))
    grid[0] *= trial.rng.random() < 0.7
    path = xpfit.path(*trial.data, l2_grid=grid, standardize=trial.standardize, **trial.options)
    for at, l2 in enumerate(grid[:4]):
        trial.check(path.coef[at], l2=l2)


def path_of_lassos(trial):
    grid = trial.l1(5) if trial.rng.random() < 0.3 else trial.l1() * np.geomspace(30, 1, 25)
    fixed = {"l2": trial.l2() * (trial.rng.random() < 0.3), "bounds": trial.bounds()}
    options = trial.options | {"standardize": trial.standardize}
    path = xpfit.path(*trial.data, l1_grid=grid, **fixed, **options)
    for at in trial.rng.choice(len(grid), 3, replace=False):
        trial.check(path.coef[at], l1=grid[at], **fixed)


def held_out_error(trial, train, test, **penalty):
    """The mean squared error on `test` of the exact fit of `train`, and what rounding may add."""
    arbiter = trial.arbiter(train)
    coef, _ = arbiter.minimum(**penalty)
    weights = None if trial.weights is None else trial.weights[test]
    x, y = trial.X[test] - arbiter.means[:-1], trial.y[test] - arbiter.means[-1]
    error = np.sqrt(np.average((x @ coef - y) ** 2, weights=weights))
    size = np.sqrt(np.average((np.abs(x) @ np.abs(coef) + np.abs(y)) ** 2, weights=weights))
    size += np.abs(arbiter.means[:-1]) @ np.abs(coef) * 1e-4
    return error, size, arbiter.is_of_clear_rank(penalty.get("l2", 0.0))


def assert_errors(trial, found, expected):
    error, size, clear = np.transpose(expected)
    if clear.all():
        slack = 1e-8 if trial.lib.double else 1e-4
        np.testing.assert_allclose(found**0.5, error, rtol=100 * slack, atol=slack * size.max())


def folds(trial):
    name = trial.rng.choice(["l1", "l2"])
    grid, labels = getattr(trial, name)(trial.rng.choice([2, 7])), np.arange(len(trial.X)) % 2
    options = trial.options | {"standardize": trial.standardize, f"{name}_grid": grid}
    result = xpfit.cross_validate(*trial.data, folds=labels, per_target=True, **options)
    trial.check(result.best.coef, **{name: grid[trial.judged(result.best_index)]})
    if not trial.standardize and trial.arbiter(labels == 1).is_tall:
        expected = held_out_error(trial, labels == 1, labels == 0, **{name: grid[0]})
        assert_errors(trial, trial.judged(result.fold_errors)[0, :1], [expected])


def leave_one_out(trial):
    grid = trial.l2(trial.rng.choice([2, 7]))
    options = trial.options | {"standardize": trial.standardize}
    result = xpfit.cross_validate(
        *trial.data, l2_grid=grid, folds="loo", per_target=True, **options
    )
    trial.check(result.best.coef, l2=grid[trial.judged(result.best_index)])
    rows = np.arange(len(trial.X))
    if len(rows) <= 16 and trial.whole.is_of_clear_rank():
        weights = np.ones(len(rows)) if trial.weights is None else trial.weights.astype(float)
        l2 = grid[0] * trial.scale(trial.whole) ** 2 / (1 - weights[:, None] / weights.sum())
        each = [held_out_error(trial, rows != row, [row], l2=l2[row]) for row in rows]
        overall = np.average(np.square(each), 0, weights) ** 0.5
        assert_errors(trial, trial.judged(result.errors)[:1], [overall])


def groups(trial):
    labels, l2 = np.arange(len(trial.X)) % 5 > 1, trial.l2() * (trial.rng.random() < 0.3)
    options = trial.options | {"standardize": trial.standardize}
    _, fits = xpfit.grouped(*trial.data, labels, l2=l2, **options)
    trial.check(fits.coef[1], trial.arbiter(labels), l2=l2)


def windows(trial):
    trial.standardize, (rows, width) = False, trial.X.shape
    if rows * width * width > 4e6:
        least_squares(trial)
        return
    window = trial.rng.choice([None, int(rows * trial.rng.uniform(0.3, 1)) + 1])
    l2 = trial.l2() * (trial.rng.random() < 0.3)
    fits = xpfit.rolling(*trial.data, window, min_rows=1, l2=l2, **trial.options)
    for end in (rows, trial.rng.integers(window or rows // 2, rows + 1)):
        arbiter = trial.arbiter(slice(end - (window or end), end))
        floor = arbiter.standard_error(l2) if arbiter.is_of_clear_rank(l2) else 0.0
        trial.check(fits.coef[end - 1], arbiter, l2=l2, floor=floor, one_pass=not arbiter.is_tall)


def list_of_chunks(trial):
    name = trial.rng.choice(["l1", "l2", "none"])
    penalty = {} if name == "none" else {name: getattr(trial, name)()}
    options = {"fit_intercept": trial.intercept, "standardize": trial.standardize}
    given = penalty
    if trial.has_two_targets and trial.rng.random() < 0.5:
        given = {name: [[3 * value, value]] for name, value in penalty.items()}
    trial.check(xpfit.fit(trial.chunks(), **given, **options).coef, **penalty)


def stream(trial):
    l2 = trial.l2(7)
    total = xpfit.moments(iter(trial.chunks()))
    options = {"fit_intercept": trial.intercept, "standardize": trial.standardize}
    trial.check(xpfit.fit(total, **options).coef, one_pass=True)
    trial.check(xpfit.path(total, l2_grid=l2, **options).coef[0], l2=l2[0], one_pass=True)


def inference(trial):
    if trial.X.shape[1] < len(trial.X):
        trial.check(xpfit.infer(*trial.data, **trial.options).fit.coef)


def frame(trial):
    X = pd.DataFrame({f"c{at}": column for at, column in enumerate(trial.X.T)})
    y = pd.DataFrame(trial.targets) if trial.has_two_targets else pd.Series(trial.y)
    fit = xpfit.fit(X, y, sample_weight=trial.weights, fit_intercept=trial.intercept)
    trial.check(fit.coef)


def estimator(trial):
    trial.standardize, kinds = False, xpfit.sklearn
    total = len(trial.X) if trial.weights is None else trial.weights.sum(dtype=float)
    l1, l2 = trial.l1(), trial.l2()
    model, penalty = [
        (kinds.LinearRegression(), {}),
        (kinds.Ridge(l2 * total), {"l2": l2}),
        (kinds.Lasso(l1), {"l1": l1}),
        (kinds.RidgeCV([l2 * total]), {"l2": l2}),
    ][trial.rng.integers(4)]
    model.set_params(fit_intercept=trial.intercept).fit(*trial.data, trial.options["sample_weight"])
    trial.check(host(model.coef_).T, **penalty)


ENTRY_POINTS = [
    least_squares,
    ridge,
    lasso,
    penalty_per_target,
    stack,
    ridge_path,
    path_of_lassos,
    folds,
    leave_one_out,
    groups,
    windows,
    list_of_chunks,
    stream,
    inference,
    frame,
    estimator,
]
SPARSE_ENTRY_POINTS = [one for one in ENTRY_POINTS if one not in (stack, frame, windows)]


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--seeds")
    metafunc.parametrize(
        "seed", range(count if "promise" in metafunc.function.__name__ else count // 2)
    )


def run(entry_points, trial, seed, patches):
    if not trial.whole.variances.all():
        pytest.skip("rounding has made a column constant")
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        entry_points[seed % len(entry_points)](trial)


def test_the_promise(seed):
    trial = Trial(seed)
    as_large = len(trial.X) < 1200 and trial.rng.random() < 0.4
    run(ENTRY_POINTS, trial, seed, AS_LARGE if as_large else ())


def test_sparse_equals_dense(seed):
    trial = Trial(seed, is_sparse=True)
    run(SPARSE_ENTRY_POINTS, trial, seed, AS_LARGE + AS_MANY * (seed % 2))


def test_absorbed_equals_indicators(seed):
    trial, rng = Trial(seed), np.random.default_rng([seed, 2])
    X, (n_rows, width) = trial.X, trial.X.shape
    counts = rng.integers(1, 5, rng.integers(1, 4))
    if n_rows < 3 * (width + counts.sum()) or width > 30:
        pytest.skip("the factors would leave too few rows")
    codes = [rng.permutation(n_rows) % count for count in counts]
    indicators = np.hstack(
        [np.eye(count)[own, 1:] for own, count in zip(codes, counts, strict=True)]
    )
    trial.intercept, trial.has_two_targets = True, False
    penalty = {name: getattr(trial, name)() * (rng.random() < 0.3) for name in ("l1", "l2")}
    options = trial.options | penalty | {"standardize": trial.standardize}
    fit = xpfit.fit(trial.lib(X), trial.lib(trial.y), absorb=codes, **options)

    whole = Arbiter(np.hstack([X, indicators.astype(X.dtype)]), trial.y, trial.weights, True)
    is_slope = np.arange(whole.squares.size) < width
    l2 = penalty["l2"] * trial.scale(whole) ** 2 * is_slope
    l1 = penalty["l1"] * trial.scale(whole) * is_slope
    if whole.is_of_clear_rank(l2):
        effects = [host(values)[1:] - host(values)[0] for _, values in fit.effects.values()]
        found = np.concatenate([host(fit.coef), *effects])
        exact = whole.minimum(l2, l1, start=found)[0]
        size = np.linalg.norm((np.abs(exact) + l1 / (whole.squares + l2))[:width])
        # The columns are rounded once more as the effects are taken out of them.
        moved = whole.rounding_error(exact, l2, exact != 0) if exact.any() else 0
        allowed = max(PROMISE[X.dtype] * size, 10 * moved)
        assert np.linalg.norm((found - exact)[:width]) <= allowed
