"""The exact solver beside its peers, and beside the one product that it cannot do without."""

import numpy as np
import pytest

import xpfit
from bench import problems
from bench.conftest import peer
from bench.places import host

SHAPES = [(2_000_000, 10), (500_000, 100), (50_000, 1_000)]
#: 2 GB each in float32, which the host makes and checks in well under a minute.
GPU_SHAPES = [(5_000_000, 100), (250_000, 2_000)]
BARE = "bare X.T @ X"


def near_minimum(problem, gap=1e-4):
    def check(found):
        coef, intercept = (found.coef, found.intercept) if hasattr(found, "coef") else found
        assert problem.gap(problem.cost(coef, intercept)) < gap

    return check


def estimator(kind, X, y, **settings):
    def run():
        model = kind(**settings).fit(X, y)
        return model.coef_, model.intercept_

    return run


def exact_contender(name, place, problem):
    X, y = place.put(problem.X, problem.y)
    if name == "xpfit":
        return lambda: xpfit.fit(X, y)
    if name == "scikit-learn":
        return estimator(peer("sklearn.linear_model").LinearRegression, X, y)
    if name == "scikit-learn-intelex":
        return estimator(peer("sklearnex.linear_model").LinearRegression, X, y)
    if name == BARE and place.backend == "jax":
        jax = peer("jax")
        product = jax.jit(lambda X: jax.numpy.matmul(X.T, X, precision="highest"))
        return lambda: product(X)
    if name == BARE:
        return lambda: X.T @ X
    # The column of ones is a gift to these peers: adding it is not timed.
    (design,) = place.put(np.column_stack([problem.X, np.ones_like(problem.y)]))
    if place.backend == "torch":
        lstsq = peer("torch").linalg.lstsq
        return lambda: split(lstsq(design, y[:, None], driver="gels").solution)
    lstsq = peer("jax").jit(lambda X, y: split(peer("jax.numpy").linalg.lstsq(X, y, rcond=1e-7)[0]))
    return lambda: lstsq(design, y)


def split(solution):
    return solution[:-1], solution[-1]


def large_table(scaled, place, rows, columns):
    return problems.ordinary(scaled(rows, large=True, least=2 * columns), columns, place.dtype)


def run_exact(race, job, place, problem, contender):
    def check_product(product):
        assert host(product[0, 0]) == pytest.approx(
            np.sum(problem.X[:, 0].astype(float) ** 2), rel=1e-2
        )

    check = (
        check_product
        if contender == BARE
        else near_minimum(problem, 1e-2 if place.dtype == "float32" else 1e-9)
    )
    case = "{:,}×{:,}".format(*problem.X.shape)
    race(job, case, contender, exact_contender(contender, place, problem), check)


@pytest.mark.places(backends="numpy")
@pytest.mark.parametrize("case", SHAPES, ids=str)
@pytest.mark.parametrize(
    "contender",
    ["xpfit", "scikit-learn", pytest.param("scikit-learn-intelex", marks=pytest.mark.full), BARE],
)
def test_normal(race, scaled, place, case, contender):
    run_exact(race, "fit", place, large_table(scaled, place, *case), contender)


@pytest.mark.places(backends="torch jax", devices="cpu")
@pytest.mark.parametrize("case", SHAPES, ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "lstsq", BARE])
def test_normal_native(race, scaled, place, case, contender):
    run_exact(race, "fit", place, large_table(scaled, place, *case), contender)


@pytest.mark.headline({"lstsq": 5, BARE: 0.7})
@pytest.mark.places(devices="gpu", dtypes="float32")
@pytest.mark.parametrize("case", GPU_SHAPES, ids=str)
@pytest.mark.parametrize("contender", ["xpfit", "lstsq", BARE])
def test_normal_large(race, scaled, place, case, contender):
    problem = problems.ordinary(scaled(case[0], least=2 * case[1]), case[1], place.dtype)
    run_exact(race, "fit", place, problem, contender)


@pytest.mark.places(backends="numpy", dtypes="float64")
@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn"])
def test_normal_small(race, place, contender):
    run_exact(race, "fit, small", place, problems.ordinary(200, 5), contender)


@pytest.mark.places(backends="numpy")
@pytest.mark.parametrize("case", ["near-collinear", "singular"])
@pytest.mark.parametrize("contender", ["xpfit", "scikit-learn"])
def test_normal_hard(race, scaled, place, case, contender):
    source = problems.ordinary(scaled(500_000, large=True, least=200), 50, place.dtype)
    X = source.X.copy()
    X[:, -1] = (
        X[:, 0] + (case != "singular") * {"float64": 1e-7, "float32": 1e-3}[place.dtype] * X[:, -1]
    )
    problem = problems.Problem(
        X, source.y - source.X[:, -1] * xpfit.fit(source.X, source.y).coef[-1]
    )
    run = exact_contender(contender, place, problem)
    race(f"fit, {case}", "{:,}×{:,}".format(*X.shape), contender, run, near_minimum(problem, 0.05))
