"""A sample may guess, but all rows decide: outliers, periodic panels, and steps in a few rows."""

import contextlib

import jax
import numpy as np
import pytest

import xpfit
from tests.arbiter import Arbiter
from tests.libraries import host
from xpfit import Polynomial

ROWS = 100_000
RNG = np.random.default_rng(0)
STEP = np.isin(np.arange(ROWS), [7, 8, 9, 50_001, 77_777])


def chunks(X, y):
    return ((X[at : at + 30_000, ...], y[at : at + 30_000]) for at in range(0, y.shape[0], 30_000))


#: Each gives the least-squares fit of all rows.
WAYS = {
    "fit": xpfit.fit,
    "generator": lambda X, y, **options: xpfit.fit(chunks(X, y), **options),
    "list": lambda X, y, **options: xpfit.fit(list(chunks(X, y)), **options),
    "path": lambda X, y, **options: xpfit.path(X, y, l2_grid=[0], **options)[0],
    "lasso path": lambda X, y, **options: xpfit.path(X, y, l1_grid=[1e-20], **options)[0],
    "folds": lambda X, y, **options: xpfit.cross_validate(X, y, l2_grid=[0], **options).best,
    "infer": lambda X, y, **options: xpfit.infer(X, y, **options).fit,
    "group": lambda X, y, **options: xpfit.grouped(X, y, np.zeros(y.shape[0]), **options)[1][0],
    "window": lambda X, y, **options: xpfit.rolling(X, y, min_rows=50, **options)[-1],
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.mark.parametrize("row", [0, 1], ids=["sampled", "not sampled"])
@pytest.mark.parametrize("traced", [False, True])
def test_an_outlier(lib32, row, traced):
    if traced and lib32.name != "jax":
        pytest.skip("PyTorch's tracers take no sample")
    X = RNG.normal(size=(ROWS, 3))
    X[row, 0] = 1e8
    X, y = lib32.stored(X, X @ [1, 2, 3] + RNG.normal(size=ROWS))
    fit = (jax.jit(xpfit.fit) if traced else xpfit.fit)(lib32(X), lib32(y))
    lib32.assert_close(fit.coef, Arbiter(X, y).minimum()[0], single=1e-5)


@pytest.mark.parametrize("lib", ["jax-float32"], indirect=True)
def test_a_traced_fit_finds_the_units_of_a_column_that_its_sample_lacks(lib):
    lib.assert_close(jax.jit(xpfit.fit)(lib(1e-30 * STEP), lib(1.0 * STEP)).coef, [1e30])


def test_a_descent_recentres_when_the_sample_sees_one_phase():
    x = np.where(np.arange(256 * 20_000) % 20_000, 0.1, 1e3).astype("f")
    x += RNG.normal(size=len(x)).astype("f")
    np.testing.assert_allclose(xpfit.fit(x, 2 * x + 1, solver="batch").coef, [2], rtol=1e-5)
    fit, y = xpfit.fit(x, x), x + np.float32(3)
    assert fit.score(x, y) == pytest.approx(1 - 9 / x.var(dtype=float), rel=1e-5)


def test_an_outlier_among_new_rows_costs_the_others_no_digits():
    steps = np.arange(float(ROWS)) % 24
    x, y = (1.76e9 + 128 * steps).astype("f"), (15 + steps / 4).astype("f")
    new = np.append(np.float32(0), x)
    np.testing.assert_allclose(xpfit.fit(x, y).predict(new)[1:], y, rtol=1e-6)


@each_way
def test_a_rare_step_counts(way):
    X = np.column_stack([101_325 + STEP, RNG.normal(size=ROWS)]).astype("f")
    y = (3 * STEP + 2 * X[:, 1]).astype("f")
    np.testing.assert_allclose(way(X, y).coef, [3, 2], rtol=1e-5)


def test_a_rare_step_on_every_backend_and_in_the_target(lib32):
    x, y = lib32(101_325 + STEP), lib32(2.0**17 + 4 * STEP)
    lib32.assert_close(xpfit.fit(x, y).coef, [4.0])
    lib32.assert_close(xpfit.fit(x, y, l2=STEP.var()).score(x, y), 0.75, single=1e-2)


@pytest.mark.parametrize("way", ["fit", "list", "path", "infer", "group"])
def test_a_rare_difference_between_columns_counts(way):
    level = np.round(RNG.normal(101_325, 100, ROWS))
    fit = WAYS[way](np.column_stack([level, level + STEP]).astype("f"), (3 * STEP).astype("f"))
    np.testing.assert_allclose(fit.coef, [-3, 3], rtol=1e-5)


@each_way
def test_a_last_digit_that_flickers_is_still_constant(way):
    flicker = np.where(RNG.random(ROWS) < 0.01, np.nextafter(np.float32(0.3), 1), 0.3)
    X = np.column_stack([flicker, RNG.normal(size=ROWS)]).astype("f")
    fit = way(X, X[:, 1] + RNG.normal(size=ROWS).astype("f"))
    assert (fit.rank, fit.coef[0]) == (1, 0)


@each_way
@pytest.mark.parametrize("layout", ["periodic", "mostly dropped"])
def test_a_lost_power_is_refused(way, layout):
    year = np.tile(np.arange(1990, 2020, dtype="f"), 512 * 4)
    y = (year - 2000) ** 3 / 100
    gaps = np.where(RNG.random(len(y)) < (1 if layout == "periodic" else 0.002), y, np.nan)
    with pytest.raises(ValueError, match="center=200"):
        way(year, gaps, features=Polynomial(3), missing="drop")
    fit = way(year, gaps, features=Polynomial(3, center=2005), missing="drop")
    np.testing.assert_allclose(fit.predict(year), y, atol=1e-3)


@each_way
def test_two_values_far_from_zero_lose_no_power(way):
    year = (2019 + np.arange(ROWS) % 2).astype("f")
    fit = way(year, year - 2019, features=Polynomial(3))
    np.testing.assert_allclose(fit.predict(year[:2]), [0, 1], atol=1e-3)


@pytest.mark.parametrize(
    "lib32", ["numpy-float32", "torch-float32", "strict-float32"], indirect=True
)
def test_each_window_is_checked_by_its_own_values(lib32):
    year = np.arange(1900.0, 2100)
    with pytest.raises(ValueError, match=r"In a window.*center="):
        xpfit.rolling(lib32(year), lib32(year), 20, features=Polynomial(3))
    panel = np.repeat(year[:10], 20)  # no window holds more than two years
    fits = xpfit.rolling(lib32(panel), lib32(panel), 20, features=Polynomial(3))
    assert set(host(fits.rank)[19:]) == {0, 1}


def test_saved_moments_remember_their_values_and_steps(tmp_path):
    years = [np.full(9, year, "f") for year in range(1990, 2020, 5)]
    for count, refused in [(2, False), (6, True)]:
        xpfit.moments([(one, one) for one in years[:count]], features=Polynomial(3)).save(
            tmp_path / "m"
        )
        with pytest.raises(ValueError, match="center=") if refused else contextlib.nullcontext():
            assert xpfit.fit(xpfit.load(tmp_path / "m")).rank == 1
    xpfit.moments((101_325 + STEP).astype("f"), (3 * STEP).astype("f")).save(tmp_path / "m")
    np.testing.assert_allclose(xpfit.fit(xpfit.load(tmp_path / "m")).coef, [3], rtol=1e-5)


def test_a_power_that_only_a_fold_loses():
    years = np.r_[np.tile(np.arange(1990, 2022), 3), 0, 4000].astype("f")
    options = {"features": Polynomial(3), "l2_grid": [0.0], "folds": 2}
    assert xpfit.fit(years, years, features=Polynomial(3)).rank == 3
    with pytest.raises(ValueError, match="lose a term"):
        xpfit.cross_validate(years, (years - 2005) ** 3, **options)
