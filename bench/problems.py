"""The tables, and their minimum cost by LAPACK."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.linalg
import scipy.signal

from bench.places import host

#: Rows and columns at the standard size. The real table is scikit-learn's diabetes data.
#: Tables of one shape share JAX's compiled programs.
SHAPES = {
    "tall": (40_000, 20),
    "wide": (400, 2_000),
    "ill-conditioned": (40_000, 20),
    "heavy-tailed": (40_000, 20),
    "real": (442, 10),
    "correlated": (2_000, 500),
}
#: Activations, of so many columns that the normal equation is the dearest solver.
MANY_COLUMNS = (8_000, 7_000)


@dataclass
class Problem:
    X: np.ndarray
    y: np.ndarray
    l2: float = 0.0
    #: The best learning rates that have been found, by batch size and epochs.
    rates: dict = field(default_factory=dict, init=False)

    def cost(self, coef, intercept):
        coef, total = host(coef).reshape(self.X.shape[1], *self.y.shape[1:]), 0.0
        for start in range(0, len(self.y), 8192):
            rows = slice(start, start + 8192)
            total += np.sum((self.X[rows] @ coef + host(intercept) - self.y[rows]) ** 2)
        return total / (2 * len(self.y)) + self.l2 * np.sum(coef**2) / 2

    @functools.cached_property
    def minimum(self):
        mean = self.X.mean(axis=0, dtype=float)
        X, y = self.X - mean, self.y - self.y.mean(axis=0, dtype=float)
        if self.l2:  # by the smaller of the two systems
            is_wide = X.shape[1] > len(X)
            matrix = X @ X.T if is_wide else X.T @ X
            matrix[np.diag_indices_from(matrix)] += self.l2 * len(y)
            factor = scipy.linalg.cho_factor(matrix.T, overwrite_a=True)
            coef = scipy.linalg.cho_solve(factor, y if is_wide else X.T @ y)
            coef = X.T @ coef if is_wide else coef
        else:
            scale = np.where(X.any(axis=0), np.linalg.norm(X, axis=0), 1)
            X /= scale
            if np.linalg.cond(gram := X.T @ X) < 1e6:  # then the quick way is accurate
                X, y = gram, X.T @ y
            coef = (scipy.linalg.lstsq(X, y, cond=1e-13)[0].T / scale).T
        return self.cost(coef, self.y.mean(axis=0, dtype=float) - mean @ coef)

    @functools.cached_property
    def ridge(self):
        """coef, from float64 sums. That is exact enough to judge float32 by."""
        centred = self.X - self.X.mean(axis=0, dtype=float)
        hessian = centred.T @ centred + self.l2 * len(self.y) * np.eye(centred.shape[1])
        return scipy.linalg.solve(hessian, centred.T @ self.y, assume_a="pos")

    def gap(self, cost):
        """Relative to the minimum, or to rounding if the table can be fitted exactly."""
        return (cost - self.minimum) / max(self.minimum, 1e-15 * self.y.var(dtype=float))


@functools.lru_cache(maxsize=1)
def ordinary(rows, columns, dtype="float64", targets=None):
    """Independent columns with means and spreads of their own, and unit noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns), dtype=dtype)
    X *= rng.uniform(0.5, 2, columns).astype(dtype)
    X += rng.uniform(1, 5, columns).astype(dtype)
    shape = () if targets is None else (targets,)
    y = X @ rng.normal(size=(columns, *shape)).astype(dtype) + 2
    return Problem(X, y + rng.standard_normal(y.shape, dtype=dtype))


@functools.lru_cache(maxsize=1)
def named(name, rows, columns, dtype, l2=0.0):
    """`l2` is for a table from a file."""
    if name == "many columns":
        return replace(activations(rows, columns, dtype), l2=0.1)
    if name == "correlated":
        problem = autoregressive(rows, columns, 0.99)
        return Problem(problem.X.astype(dtype), problem.y.astype(dtype), l2=1e-3)
    if name == "real":
        from sklearn.datasets import load_diabetes

        return Problem(*(one.astype(dtype) for one in load_diabetes(return_X_y=True, scaled=False)))
    if name.endswith(".npz"):
        with np.load(name) as file:
            X, y = file["X"].astype(dtype), file["y"].astype(dtype)
        return Problem(X[:, None] if X.ndim == 1 else X, y, l2)
    rng = np.random.default_rng(0)
    X = (
        rng.standard_t(2, (rows, columns))
        if name == "heavy-tailed"
        else rng.normal(size=(rows, columns))
    )
    if name == "ill-conditioned":
        X = (
            X
            * np.geomspace(1, 1 / 300, columns)
            @ np.linalg.qr(rng.normal(size=(columns, columns)))[0]
        )
    signal = X @ rng.normal(size=columns)
    y = signal + 0.1 * min(signal.std(), 10) * rng.normal(size=rows)
    # Without a penalty a wide table is fitted exactly, and a relative gap means nothing.
    return Problem((X + 3).astype(dtype), y.astype(dtype), l2=0.1 * (columns > rows))


@functools.lru_cache(maxsize=1)
def activations(rows, columns, dtype="float32"):
    """A random layer with ReLU on inputs whose spectrum decays, under a light ridge."""
    rng, inputs = np.random.default_rng(0), max(2, columns // 8)
    decay = np.arange(1, inputs + 1, dtype=dtype) ** -0.75
    layer = rng.standard_normal((inputs, columns), dtype) * (decay / np.linalg.norm(decay))[:, None]
    X = rng.standard_normal((rows, inputs), dtype) @ layer
    np.maximum(X, 0, out=X)
    signal = X @ rng.standard_normal(columns, dtype)
    return Problem(X, signal / signal.std() + 0.3 * rng.standard_normal(rows, dtype), l2=1e-3)


@functools.lru_cache(maxsize=1)
def equicorrelated(rows, columns, correlation=0.5):
    """All pairs of columns are alike. Coefficients alternate and decay, at three times the noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns)) * (1 - correlation) ** 0.5
    X += rng.standard_normal((rows, 1)) * correlation**0.5
    signal = X @ ((-1.0) ** np.arange(columns) * np.exp(-np.arange(columns) / 10))
    return Problem(X, signal + signal.std() / 3 * rng.normal(size=rows))


def random_walk(rows, columns):
    """Each row is a walk along the columns, so neighbouring columns are nearly equal."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns)).cumsum(axis=1) / columns**0.5
    signal = X[:, rng.choice(columns, 20, replace=False)] @ rng.normal(size=20)
    return Problem(X, signal + rng.normal(size=rows))


def autoregressive(rows, columns, correlation):
    """Each column has this correlation with the last. Up to twenty of them make the signal."""
    rng = np.random.default_rng(0)
    shocks = rng.standard_normal((rows, columns))
    shocks[:, 1:] *= (1 - correlation**2) ** 0.5
    X = scipy.signal.lfilter([1], [1, -correlation], shocks) + 1
    chosen = rng.choice(columns, min(columns, 20), replace=False)
    signal = X[:, chosen] @ rng.normal(size=len(chosen))
    return Problem(X, signal / signal.std() + 0.3 * rng.normal(size=rows))
