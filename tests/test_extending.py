"""Kinds of matrix and solvers that are written outside the library, as CONTRIBUTING.md says."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
import statsmodels.api as sm
import torch

import xpfit
from tests import oracles, reference
from tests.libraries import Library, host
from xpfit._matrix import Dense, DesignMatrix, row_indices, select_rows


@dataclass(frozen=True)
class Product(DesignMatrix):
    """left @ right, with only what every kind must have."""

    left: object
    right: object

    @property
    def shape(self):
        return self.left.shape[0], self.right.shape[1]

    @property
    def dtype(self):
        return self.left.dtype

    def row_block(self, backend, rows, dtype):
        left = select_rows(backend, self.left, rows)
        return Dense(backend.cast(left, dtype) @ backend.cast(self.right, dtype))


def product(lib, rows=60, columns=4, targets=None):
    left, y = lib.stored(*oracles.table(rows, columns, targets))
    right = np.eye(columns) + np.eye(columns, k=1) / 2
    return Product(lib(left), lib(right)), left @ right, y


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": 0.2}], ids=str)
def test_a_new_kind_in_fit(lib, options):
    matrix, X, y = product(lib)
    fit, expected = xpfit.fit(matrix, lib(y), **options), reference.fit(X, y, **options)
    lib.assert_close(fit.coef, expected.coef)
    lib.assert_close(fit.predict(matrix), expected.predict(X))


def test_a_new_kind_in_path_and_infer(lib64):
    matrix, X, y = product(lib64)
    ridge = xpfit.path(matrix, lib64(y), l2_grid=np.geomspace(1, 1e-3, 7))
    lib64.assert_close(ridge.coef[-1, :], reference.fit(X, y, l2=1e-3).coef)
    errors = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC3").bse
    lib64.assert_close(xpfit.infer(matrix, lib64(y), cov_type="HC3").stderr, errors)


@pytest.mark.parametrize("lib64", ["numpy-float64", "torch-float64"], indirect=True)
@pytest.mark.filterwarnings("ignore:The best penalty lies at the edge")
def test_a_new_kind_everywhere_else(lib64):
    matrix, X, y = product(lib64, 30_000, targets=2)
    first, weights = lib64(y[:, 0]), np.arange(len(y)) % 3.0
    solution = np.linalg.lstsq(sm.add_constant(X), y)[0][1:]
    kept = weights > 0
    weighted = sm.WLS(y[kept, 0], sm.add_constant(X[kept]), weights[kept]).fit().params[1:]
    lib64.assert_close(xpfit.fit(matrix, first, sample_weight=weights).coef, weighted)
    lib64.assert_close(xpfit.fit(xpfit.moments(matrix, lib64(y))).coef, solution)
    lib64.assert_close(xpfit.fit(matrix, lib64(y), l2=[[0, 1e-14]]).coef, solution)
    lib64.assert_close(xpfit.fit(matrix, first, solver="minibatch").coef, solution[:, 0], 0.05)
    lib64.assert_close(
        xpfit.cross_validate(matrix, first, l2_grid=[9, 0]).best.coef, solution[:, 0]
    )
    lib64.assert_close(xpfit.rolling(matrix, first).coef[-1], solution[:, 0])
    lib64.assert_close(xpfit.grouped(matrix, first, np.zeros(len(y)))[1].coef[0], solution[:, 0])
    matrix, X, y = product(lib64, 8, 20)
    lib64.assert_close(xpfit.fit(matrix, lib64(y)).coef, oracles.shortest(X, y)[0])


@dataclass(frozen=True)
class Counted(Product):
    """Keeps its structure in each block, and takes its own products."""

    calls = []  # noqa: RUF012

    def row_block(self, backend, rows, dtype):
        return Counted(select_rows(backend, self.left, rows), self.right)

    def to_dense(self, backend):
        self.calls.append("dense")
        return self.left @ self.right

    def gram(self, backend, weights):
        return self.right.T @ (self.left.T @ self.left) @ self.right

    def rmatvec(self, backend, values):
        return self.right.T @ (self.left.T @ values)

    def matvec(self, backend, coef):
        return self.left @ (self.right @ coef)


def test_a_kind_with_its_own_products_is_never_made_dense():
    matrix, X, y = product(Library("numpy", "float64"), 40_000)
    fit = xpfit.fit(Counted(matrix.left, matrix.right), y, fit_intercept=False, l2=0.5)
    np.testing.assert_allclose(fit.coef, np.linalg.solve(X.T @ X + 20_000 * np.eye(4), X.T @ y))
    assert not Counted.calls


@dataclass(frozen=True)
class Lags(DesignMatrix):
    """Quantised readings of one series, with a size among its fields."""

    series: object
    step: object
    n_lags: int

    @property
    def shape(self):
        return self.series.shape[0] - self.n_lags, self.n_lags

    @property
    def dtype(self):
        return self.series.dtype

    def row_block(self, backend, rows, dtype):
        index = row_indices(backend, rows)[:, None] + backend.arange(self.n_lags)
        return Dense(backend.cast(self.series[index], dtype) * backend.cast(self.step, dtype))


SERIES = np.random.default_rng(0).integers(-99, 99, 53).astype(np.int8)
LAGGED = np.lib.stride_tricks.sliding_window_view(SERIES[:-1], 3) * 1.5


def test_a_kind_is_an_argument_of_jit():
    with jax.enable_x64(True):
        fit = jax.jit(xpfit.fit)(Lags(SERIES, np.array(1.5), 3), LAGGED @ [1, 2, 3])
    np.testing.assert_allclose(fit.coef, [1, 2, 3])


def test_a_kind_of_integers_is_computed_in_floats():
    y = torch.tensor(LAGGED @ [1, 2, 3], requires_grad=True)
    fit = xpfit.fit([(Lags(torch.tensor(SERIES), torch.tensor(1.5), 3), y)])
    np.testing.assert_allclose(host(fit.coef), [1, 2, 3])


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda self, left: left, "Wrap an array in Dense"),
        (lambda self, left: Dense(left[:, :3]), r"shape \(1, 3\) in place of \(1, 4\)"),
        (lambda self, left: type(self)(left, self.right), "needs to_dense"),
    ],
)
def test_a_mistake_in_a_kind_is_named(block, message):
    class Mistaken(Product):
        def row_block(self, backend, rows, dtype):
            return block(self, select_rows(backend, self.left, rows))

    X, y = oracles.table()
    with pytest.raises((TypeError, ValueError), match=message):
        xpfit.fit(Mistaken(X, np.eye(4)), y)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda problem: problem.stats.xy, "must return problem.solution"),
        (lambda problem: problem.solution(problem.stats.xy[:, 0]), "must end in"),
        (lambda problem: problem.solution(problem.stats.xy * np.nan), "not finite"),
    ],
)
def test_a_mistake_in_a_solver_is_named(answer, message):
    class Mistaken(xpfit.Solver):
        def solve(self, problem, progress):
            return answer(problem)

    with pytest.raises((TypeError, ValueError), match=message):
        xpfit.fit(*oracles.table(), solver=Mistaken())


class ByProducts(xpfit.Solver):
    needs = "products"

    def solve(self, problem, progress):
        hessian = problem.operator.rmatvec(problem.operator.matvec(np.eye(4)))
        return problem.solution(np.linalg.solve(hessian, problem.stats.xy))


class ByRows(xpfit.Solver):
    needs = "rows"

    def solve(self, problem, progress):
        mean = problem.stats.mean_x
        sums = problem.rows.reduce(
            lambda block: ((block.x - mean).T @ block.x, (block.x - mean).T @ block.y)
        )
        return problem.solution(np.linalg.solve(*sums))


@pytest.mark.parametrize("solver", [ByProducts(), ByRows()])
@pytest.mark.parametrize("unit", [1, 1e80])
def test_what_a_solver_needs_is_in_its_own_coordinates(solver, unit):
    X, y = oracles.table()
    for arguments in [(X * unit, y), ([(X[:9] * unit, y[:9]), (X[9:] * unit, y[9:])],)]:
        fit = xpfit.fit(*arguments, solver=solver)
        np.testing.assert_allclose(fit.coef * unit, reference.fit(X, y).coef)


class Spy(xpfit.Solver):
    """Solves by elimination, and notes the rows that it could have read."""

    def solve(self, problem, progress):
        self.rows = problem.data and sum(part.dims.n_rows for part in problem.data.parts())
        return problem.solution(np.linalg.solve(problem.hessian, problem.stats.xy))


class RowSpy(Spy):
    needs = "rows"

    def solve(self, problem, progress):
        return super().solve(problem.with_gram(), progress)


def test_a_solver_sees_the_real_rows_or_none():
    X, y = oracles.table(1000)
    chunks, expected = [(X[:300], y[:300]), (X[300:], y[300:])], reference.fit(X, y, l2=0.1).coef
    for solver, arguments, rows in [
        (Spy(), (X, y), 1000),
        (Spy(), (chunks,), 1000),
        (Spy(), (iter(chunks),), None),
        (Spy(), (xpfit.moments(X, y),), None),
        (RowSpy(), (chunks,), 1000),
    ]:
        fit = xpfit.fit(*arguments, l2=0.1, solver=solver)
        np.testing.assert_allclose(host(fit.coef), expected)
        assert (solver.rows, fit.method) == (rows, type(solver).__name__)
    with pytest.raises(TypeError, match="RowSpy needs the rows"):
        xpfit.fit(xpfit.moments(X, y), solver=RowSpy())
    with pytest.raises(ValueError, match="Spy takes neither l1"):
        xpfit.fit(X, y, l1=0.1, solver=Spy())
