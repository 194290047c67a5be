"""The accuracy ladder, against exact arithmetic."""

import json
import re

import numpy as np
import pytest

import xpfit
from tests import oracles
from tests.libraries import host, shared
from xpfit import Polynomial
from xpfit._solvers.exact import normal

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"] + [
    f"Wampler{n}" for n in range(1, 6)
]


@pytest.mark.parametrize("name", NIST)
def test_nist(lib64, name):
    entry = json.loads(shared("nist/nist.json").read_text())[name]
    x, y, certified = (np.array(entry[key], float) for key in ("x", "y", "coef"))
    intercept, degree = not name.startswith("NoInt"), entry["degree"] or 1
    powers = np.hstack([x**power for power in range(1, degree + 1)])
    fits = [xpfit.fit(lib64(powers), lib64(y), fit_intercept=intercept)]
    if name == "Filip" or (degree > 1 and lib64.name != "jax"):
        fits.append(xpfit.fit(lib64(x), lib64(y), features=Polynomial(degree)))
    for fit in fits:
        found = np.append(host(fit.intercept), host(fit.coef))[1 - intercept :]
        np.testing.assert_allclose(found, certified, rtol=1e-7 if name == "Filip" else 1e-12)


@pytest.mark.parametrize("rows", [100, 12_000])
def test_error_over_condition_numbers(lib, rows):
    import scipy.linalg

    for condition in lib.pick([1, 1e2, 1e4, 1e6, 1e8, 1e10], [1, 10, 1e2, 1e3, 3e4]):
        for noise in (1e-6, 1.0):
            X, y = lib.stored(*oracles.conditioned(rows, 6, condition, noise))
            coef, _ = oracles.exact(X, y)
            centred = [(array - array.mean(axis=0)).astype(lib.dtype) for array in (X, y)]
            lapack = np.linalg.norm(scipy.linalg.lstsq(*centred)[0] - coef)
            fit = xpfit.fit(lib(X), lib(y))
            allowed = max(lib.pick(1e-12, 1e-5) * np.linalg.norm(coef), lapack)
            assert np.linalg.norm(host(fit.coef) - coef) <= allowed, (condition, noise)
            assert int(fit.rank) == 6


def test_indicator_columns_round_no_worse(lib32):
    """Sums of equal terms round the same way every time, so their errors do not average out."""
    rng = np.random.default_rng(0)
    X = (rng.random((400_000, 6)) < [0.5, 0.3, 0.1, 0.03, 0.7, 0.9]).astype(float)
    y = X @ rng.integers(1, 9, 6) + rng.integers(0, 2, len(X))
    lib32.assert_close(xpfit.fit(lib32(X), lib32(y)).coef, oracles.shortest(X, y)[0], single=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [(200, 5), (100_000, 10), (20_000, 100)])
def test_ordinary_data_stays_on_the_first_rung(monkeypatch, dtype, shape):
    monkeypatch.setattr(normal, "_improve", lambda *_: pytest.fail("climbed"))
    X, y = oracles.table(*shape)
    assert xpfit.fit(X.astype(dtype), y.astype(dtype)).rank == shape[1]


def singular_tables():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 40))
    dummies = np.eye(3)[rng.integers(0, 3, 40)]
    yield np.column_stack([a, b, a, 2 * b, c]), 3
    yield np.column_stack([a, 0 * a, b, np.full(40, 0.1), c]), 3
    yield np.column_stack([a, dummies, b]), 4
    yield np.column_stack([a, b, a + b, a - 3 * b, 7 - a]), 2
    yield np.ones((40, 5)), 0


def test_singular_tables_get_the_shortest_solution(lib):
    y = np.random.default_rng(1).normal(size=40)
    for X, rank in singular_tables():
        coef, intercept = oracles.shortest(X, y) if rank else (np.zeros(5), y.mean())
        fit = xpfit.fit(lib(X), lib(y))
        assert int(fit.rank) == rank
        lib.assert_close(fit.coef, coef)
        lib.assert_close(fit.predict(lib(X)), X @ coef + intercept)


def test_shortest_whatever_the_units(lib):
    rng = np.random.default_rng(0)
    dollars, dummies = rng.normal(3e7, 1e7, 200), np.eye(3)[rng.integers(0, 3, 200)]
    tiny = 1e-6 * rng.normal(size=200)
    X = np.column_stack([dollars, dummies, 2 * dollars, tiny])
    y = 1e-7 * dollars + dummies @ [1, 2, 6] + 1e6 * tiny
    fit = xpfit.fit(lib(X), lib(y))
    np.testing.assert_allclose(
        host(fit.coef), [2e-8, -2, -1, 3, 4e-8, 1e6], rtol=lib.pick(1e-10, 1e-4)
    )
    assert int(fit.rank) == 4


def test_a_large_singular_table(lib):
    X, y = oracles.table(60_000, 6)
    X[:, 5] = X[:, 0] - 2 * X[:, 1]
    fit = xpfit.fit(lib(X), lib(y))
    lib.assert_close(fit.coef, oracles.shortest(X, y)[0])
    assert int(fit.rank) == 5


@pytest.mark.parametrize("repeats", [False, True], ids=["full", "repeated rows"])
def test_wide(lib, repeats):
    X, y = lib.stored(*oracles.table(12, 40, targets=2))
    X[:, 3] = 5.0
    if repeats:
        X[9:] = X[:3]
    weights = np.array([0.0, 2, 1, 3] * 3)[::-1] if repeats else np.array([1.0, 0, 2] * 4)
    fit = xpfit.fit(lib(X), lib(y), sample_weight=weights)
    coef, intercept = oracles.shortest(X, y, weights)
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.intercept, intercept, single=1e-4)
    assert int(fit.rank) == len(np.unique(X[weights > 0], axis=0)) - 1


@pytest.mark.parametrize(
    "l2", [1e-9, 0.5, np.r_[0, 0, np.ones(18)]], ids=["tiny", "plain", "some free"]
)
def test_wide_ridge(lib, l2):
    X, y = lib.stored(*oracles.table(8, 20))
    lib.assert_close(xpfit.fit(lib(X), lib(y), l2=l2).coef, oracles.exact(X, y, l2=l2)[0])


def test_wide_rank_ignores_units():
    X, y = oracles.table(10, 12)
    fit = xpfit.fit(X * np.geomspace(1e-12, 1e12, 12), y)
    assert fit.rank == 9
    np.testing.assert_allclose(fit.predict(X * np.geomspace(1e-12, 1e12, 12)), y, atol=1e-9)


def test_wide_builds_no_square_matrix():
    X, y = oracles.table(6, 400_000)  # which would take 1.3 TB
    for rows in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2]):
        np.testing.assert_allclose(xpfit.fit(X[rows], y[rows]).predict(X[rows]), y[rows])


@pytest.mark.parametrize("solver", ["normal", "batch", "sgd"])
def test_values_whose_squares_are_out_of_range(lib, solver):
    X, y = oracles.table()
    coef, intercept = oracles.exact(X, y)
    big = lib.pick(1e200, 1e25)
    for unit_x, unit_y in [(np.array([big, 1, 1 / big, 3]), 1), (big, big), (1 / big, 1 / big)]:
        fit = xpfit.fit(lib(X * unit_x), lib(y * unit_y), solver=solver)
        slack = 0.02 if solver != "normal" else lib.pick(1e-12, 1e-5)
        np.testing.assert_allclose(host(fit.coef) * (unit_x / unit_y), coef, atol=slack)
        np.testing.assert_allclose(host(fit.intercept) / unit_y, intercept, atol=3 * slack)
        assert float(fit.score(lib(X * unit_x), lib(y * unit_y))) > 0.9


@pytest.mark.parametrize("rows", [24, 100_000])
def test_predictions_survive_a_huge_offset(lib32, rows):
    steps = np.arange(float(rows)) % 24
    x, y = 1.76e9 + 128 * steps, 15 + steps / 4
    lib32.assert_close(xpfit.fit(lib32(x), lib32(y)).predict(lib32(x)), y)


def test_a_float32_cubic_in_years_asks_for_its_center(lib32):
    years = np.arange(1990.0, 2021)
    y = (years - 2000) ** 3 / 100 - (years - 2000)
    with pytest.raises(ValueError, match="center=") as caught:
        xpfit.fit(lib32(years), lib32(y), features=Polynomial(3))
    center = float(re.search(r"center=([\d.]+)", str(caught.value))[1])
    fit = xpfit.fit(lib32(years), lib32(y), features=Polynomial(3, center=center))
    lib32.assert_close(fit.predict(lib32(years)), y)


def test_few_distinct_values_are_ordinary_rank_deficiency(lib):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 2, 50), rng.integers(0, 3, 50)])
    assert int(xpfit.fit(lib(X), lib(rng.normal(size=50)), features=Polynomial(3)).rank) == 5


def test_no_degree_loses_a_term_silently():
    x = np.random.default_rng(0).uniform(0, 1, 3000).astype("f")
    for column in (x, x + 10, np.append(x[1:], np.float32(1e4))):
        for degree in range(2, 20):
            try:
                rank = xpfit.fit(column, x, features=Polynomial(degree)).rank
            except ValueError as error:
                assert re.search("lose a term|is inf", str(error))
            else:
                assert rank == degree


def test_a_descent_says_when_powers_are_too_alike_for_it():
    years = np.arange(1990.0, 2021)
    with pytest.warns(xpfit.ConvergenceWarning) as caught:
        fit = xpfit.fit(years, np.sin(years / 3), features=Polynomial(4), solver="batch")
    assert "center=2005" in str(caught[-1].message)
    assert not fit.converged


def test_wide_ridge_beside_free_dummies(lib):
    X, y = oracles.table(12, 20)
    X, l2 = np.column_stack([np.eye(3)[np.arange(12) % 3], X]), np.r_[0, 0, 0, np.ones(20)]
    coef, _ = oracles.exact(X[:, 1:], y, l2=l2[1:])
    coef = np.append(0, coef) - np.r_[[coef[:2].sum() / 3] * 3, np.zeros(20)]
    fit = xpfit.fit(lib(X), lib(y), l2=l2)
    lib.assert_close(fit.coef, coef)
    assert int(fit.rank) == 22


def test_half_precision_inputs_keep_their_powers():
    x = np.arange(20, 31, dtype=np.float16)
    y = (x.astype("f") / 5 - 5) ** 3
    np.testing.assert_allclose(xpfit.fit(x, y, features=Polynomial(3)).predict(x), y, atol=1e-4)


def test_what_float32_cannot_hold_is_an_error(lib32):
    x = np.linspace(-1, 1, 50)
    with pytest.raises(ValueError, match="float32"):
        xpfit.fit(lib32(1e8 * x), lib32(x**6), features=Polynomial(6))
    with pytest.raises(ValueError, match="beyond the range of float32"):
        xpfit.fit(lib32(1e-25 * x), lib32(1e25 * x))
    places = np.random.default_rng(0).normal([40.7, -74], 0.02, (50, 2))
    with pytest.raises(ValueError, match="Subtract their means"):
        xpfit.fit(lib32(places), lib32(x), features=xpfit.Interaction(0, 1))


@pytest.mark.parametrize("lib", ["jax-float32", "strict-float32"], indirect=True)
def test_float64_values_on_a_device_without(lib):
    years = np.arange(1990.0, 2021)
    with pytest.raises(ValueError, match="no float64"):
        xpfit.fit(years, (years / 10 - 200.5) ** 3, features=Polynomial(3)).predict(lib(years))
    lib.assert_close(
        xpfit.fit(lib(years), lib(years), sample_weight=np.full(31, 1e-60)).coef, [1.0]
    )
