"""The tables, and their minimum cost by LAPACK."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.signal

from bench.places import host

#: Rows and columns at the standard size. The real table is scikit-learn's diabetes data.
SHAPES = {
    "small": (200, 5),
    "tall": (100_000, 20),
    "wide": (400, 2_000),
    "ill-conditioned": (10_000, 20),
    "heavy-tailed": (20_000, 10),
    "real": (442, 10),
}


@dataclass
class Problem:
    X: np.ndarray
    y: np.ndarray
    l2: float = 0.0

    def cost(self, coef, intercept):
        coef, total = host(coef).ravel(), 0.0
        for start in range(0, len(self.y), 8192):
            rows = slice(start, start + 8192)
            total += np.sum((self.X[rows] @ coef + host(intercept) - self.y[rows]) ** 2)
        return total / (2 * len(self.y)) + self.l2 * (coef @ coef) / 2

    @functools.cached_property
    def minimum(self):
        mean = self.X.mean(axis=0, dtype=float)
        X, y = self.X - mean, self.y - self.y.mean(dtype=float)
        if self.l2:
            u, s, vt = scipy.linalg.svd(X, full_matrices=False)
            coef = vt.T @ (s / (s * s + self.l2 * len(y)) * (u.T @ y))
        else:
            scale = np.where(X.any(axis=0), np.linalg.norm(X, axis=0), 1)
            X /= scale
            if np.linalg.cond(gram := X.T @ X) < 1e6:  # then the quick way is accurate
                X, y = gram, X.T @ y
            coef = scipy.linalg.lstsq(X, y, cond=1e-13)[0] / scale
        return self.cost(coef, self.y.mean(dtype=float) - mean @ coef)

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
def named(name, rows, columns, dtype):
    if name == "real":
        from sklearn.datasets import load_diabetes

        return Problem(*(one.astype(dtype) for one in load_diabetes(return_X_y=True, scaled=False)))
    if name.endswith(".npz"):
        with np.load(name) as file:
            return Problem(
                file["X"].astype(dtype).reshape(len(file["y"]), -1), file["y"].astype(dtype).ravel()
            )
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
