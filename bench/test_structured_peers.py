"""Sparse text features, factors as codes, and absorbed factors, beside their specialists."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp

import xpfit
from bench.conftest import peer

pytestmark = [pytest.mark.full, pytest.mark.places(backends="numpy", dtypes="float64")]
each_size = pytest.mark.parametrize("case", [1, 10])
SLOPES = np.array([1.0, -2.0, 0.5])


@functools.lru_cache(maxsize=1)
def documents(n_rows, n_words=50_000):
    """TF-IDF of words that follow Zipf's law, some 70 distinct ones to a row. One in 20 matters."""
    rng, shares = np.random.default_rng(0), 1 / (np.arange(n_words) + 2.7)
    lengths = rng.lognormal(4.17, 0.7, n_rows).astype(int) + 1
    words = rng.choice(n_words, lengths.sum(), p=shares / shares.sum()).astype(np.int32)
    rows = np.arange(n_rows, dtype=np.int32).repeat(lengths)
    counts = sp.csr_array((np.ones(len(words)), (rows, words)), (n_rows, n_words))
    X = sp.csr_array(
        peer("sklearn.feature_extraction.text").TfidfTransformer().fit_transform(counts)
    )
    signal = X @ (rng.normal(size=n_words) * (rng.random(n_words) < 0.05))
    return X, signal + signal.std() / 2 * rng.normal(size=n_rows)


def pull_on(X, y, coef):
    residuals = y - X @ coef
    return X.T @ (residuals - residuals.mean()) / len(y)


def size_of(X):
    return "{:,}×{:,}".format(*X.shape)


@each_size
@pytest.mark.parametrize("contender", ["xpfit", "sparse_cg at tol 1e-13"])
def test_sparse_ridge(race, scaled, place, case, contender):
    X, y = documents(scaled(50_000 * case))
    model = peer("sklearn.linear_model").Ridge(1.0, solver="sparse_cg", tol=1e-13)

    def run():
        return (
            xpfit.fit(X, y, l2=1 / len(y)).coef if contender == "xpfit" else model.fit(X, y).coef_
        )

    def check(coef):
        assert np.linalg.norm(len(y) * pull_on(X, y, coef) - coef) < 1e-10 * np.linalg.norm(coef)

    race("sparse ridge", size_of(X), contender, run, check)


@each_size
@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn at tol 1e-6"])
def test_sparse_lasso(race, scaled, place, case, contender):
    X, y = documents(scaled(50_000 * case))
    l1 = np.abs(pull_on(X, y, np.zeros(X.shape[1]))).max() / 100
    model = peer("sklearn.linear_model").Lasso(l1, tol=1e-6)

    def run():
        return xpfit.fit(X, y, l1=l1).coef if contender == "xpfit" else model.fit(X, y).coef_

    def check(coef):
        assert np.abs(pull_on(X, y, coef)).max() == pytest.approx(l1, rel=1e-2)

    race("sparse lasso", size_of(X), contender, run, check)


@each_size
@pytest.mark.parametrize("contender", ["xpfit", "glum", "tabmat's sandwich alone"])
def test_categories(race, scaled, place, case, contender):
    pandas, rng, n_rows = (
        peer("pandas"),
        np.random.default_rng(0),
        scaled(200_000 * case, least=5000),
    )
    X = pandas.DataFrame(rng.normal(size=(n_rows, 10))).add_prefix("x")
    y = X["x0"].to_numpy() + rng.normal(size=n_rows)
    for count in (5, 20, 50, 100, 300):
        codes = rng.integers(0, count, n_rows)
        X[f"f{count}"], y = pandas.Categorical(codes), y + rng.normal(size=count)[codes]

    def run():
        if contender == "xpfit":
            return xpfit.fit(X, y).coef[0]
        if contender == "glum":
            model = peer("glum").GeneralizedLinearRegressor(alpha=0, drop_first=True)
            return model.fit(X, y).coef_[0]
        gram = peer("tabmat").from_pandas(X, drop_first=True).sandwich(np.ones(n_rows))
        return gram[0, 0] / n_rows  # which is near one too

    def check(slope):
        assert slope == pytest.approx(1, abs=0.1)

    race("10 numbers and 5 factors", f"{n_rows:,} rows", contender, run, check)


@functools.lru_cache(maxsize=1)
def panel(n_rows, is_mixed):
    rng, row, n_firms = np.random.default_rng(0), np.arange(n_rows), max(2, round(n_rows / 230))
    firm = rng.integers(0, n_firms, n_rows) if is_mixed else row % n_firms
    factors = {"worker": row // 10, "firm": firm, "year": row % 10}
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in factors.values())
    X = rng.normal(size=(n_rows, len(SLOPES))) + effects[:, None] / 2
    y = X @ SLOPES + effects + rng.normal(size=n_rows)
    return peer("pandas").DataFrame(X).add_prefix("x").assign(y=y, **factors)


@pytest.mark.parametrize(
    "case",
    [(size, kind) for kind in ("well mixed", "poorly connected") for size in (1, 10)],
    ids=str,
)
@pytest.mark.parametrize("contender", ["xpfit", "pyfixest"])
def test_absorbed_factors(race, scaled, place, case, contender):
    pyfixest, is_mixed = peer("pyfixest"), case[1] == "well mixed"
    rows = panel(scaled(1_000_000 * case[0], least=10_000), is_mixed)
    options = {} if is_mixed else {"demeaner": pyfixest.LsmrDemeaner()}

    def run():
        if contender == "xpfit":
            factors = rows[["worker", "firm", "year"]]
            return xpfit.infer(rows[["x0", "x1", "x2"]], rows["y"], absorb=factors).params
        return pyfixest.feols("y ~ x0 + x1 + x2 | worker + firm + year", rows, **options).coef()

    def check(slopes):
        np.testing.assert_allclose(slopes, SLOPES, atol=0.05)

    race(f"infer with absorbed factors, {case[1]}", f"{len(rows):,} rows", contender, run, check)
