"""The minimum for the stored numbers, to a hundred digits, and the error that the manual allows.

The sums over the rows are exact: each column is cut into slices of so few bits that float64
multiplies and adds them without rounding. What follows is decimal arithmetic on d × d matrices.
"""

import decimal
import functools
from decimal import Decimal

import numpy as np
import scipy.linalg

#: The relative error of coef that docs/accuracy.md promises.
PROMISE = {np.dtype("float64"): 1e-12, np.dtype("float32"): 1e-5}

#: However badly LAPACK does, it excuses no larger relative error, unless the data's own rounding
#: does a hundred times as much.
_WORST_EXCUSE = 1e-4

_digits = decimal.Context(prec=220)
#: A ridge this small decides nothing but ties, which it gives to the shortest solution.
_TIE_BREAK = Decimal("1e-90")
_decimals = np.frompyfunc(Decimal, 1, 1)


def _slices(matrix, bits):
    """Matrices that add up to `matrix`. In each, a column holds multiples of one power of two."""
    while matrix.any():
        grid = np.ldexp(1.0, np.frexp(np.abs(matrix).max(axis=0))[1] - bits)
        piece = np.round(matrix / grid) * grid
        yield piece
        matrix = matrix - piece


def _exact_products(matrix, weights):
    """matrixᵀ·diag(weights)·matrix. Many rows need weights that float32 can hold."""
    if matrix.size <= 2000:
        return (_decimals(weights)[:, None] * _decimals(matrix)).T @ _decimals(matrix)
    assert np.array_equal(weights, weights.astype("f"))
    bits = (52 - len(matrix).bit_length()) // 2
    plain = weighted = list(_slices(matrix, bits))
    if (weights != 1).any():
        high = matrix.astype("f").astype(float)  # each half times a weight fits in float64
        halves = (weights[:, None] * high, weights[:, None] * (matrix - high))
        weighted = [piece for half in halves for piece in _slices(half, bits)]
    size = matrix.shape[1]
    products = _decimals(np.hstack(weighted).T @ np.hstack(plain))
    return products.reshape(-1, size, len(plain), size).sum(axis=(0, 2))


def _solve(matrix, right):
    """Gaussian elimination, which needs no pivoting on a positive definite matrix."""
    system = np.column_stack([matrix, right])
    for at in range(len(system)):
        system[at, at:] = system[at, at:] / system[at, at]
        system[at + 1 :, at:] -= np.outer(system[at + 1 :, at], system[at, at:])
    for at in reversed(range(len(system))):
        system[:at, -1] -= system[:at, at] * system[at, -1]
    return system[:, -1]


class Arbiter:
    """Of one table. X and y keep their type, which chooses the promise."""

    def __init__(self, X, y, weights=None, intercept=True):
        weights = np.ones(len(X)) if weights is None else weights.astype(float)
        self.X, self.y, self.weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        self.intercept = intercept
        joint = np.column_stack([self.X, self.y, np.ones(len(self.y))]).astype(float)
        with decimal.localcontext(_digits):
            sums = _exact_products(joint, self.weights)
            averages, means = sums[:-1, :-1] / sums[-1, -1], sums[-1, :-1] / sums[-1, -1]
            centred = averages - np.outer(means, means)
        self.variances = centred.diagonal()[:-1].astype(float)
        self._covariances = centred if intercept else averages
        self._means = means * int(intercept)
        self._tie_break = _TIE_BREAK * (averages.diagonal()[:-1].max() or 1)
        self.means, self.pulls = self._means.astype(float), self._covariances[:-1, -1].astype(float)
        #: The variances, or without an intercept the mean squares.
        self.squares = self._covariances.diagonal()[:-1].astype(float)
        self.is_tall = len(self.y) > X.shape[1]
        self._root_shares = np.sqrt(self.weights / self.weights.sum())
        self._x = self._root_shares[:, None] * (self.X - self.means[:-1])
        self._y = self._root_shares * (self.y - self.means[-1])

    @functools.cached_property
    def rank(self):
        """Of a table whose dependences are exact."""
        sizes = np.abs(self.X).max(axis=0)
        return np.linalg.matrix_rank(self._x / np.where(sizes > 0, sizes, 1), tol=1e-12)

    def is_of_clear_rank(self, l2=0.0):
        """Whether no direction is so near to rounding that it might be taken for absent."""
        if len(self.y) < 2 or not (self.variances > 0).all():
            return False
        _, values, vt = np.linalg.svd(self._x / np.sqrt(self.squares), full_matrices=False)
        values = np.sqrt(values**2 + np.min(l2 / self.squares))
        rank = min(self.X.shape[1], len(self.y) - self.intercept)
        noise = (
            np.sqrt(vt**2 @ (self.means[:-1] ** 2 / self.squares)) + 4 * self.X.shape[1] ** 0.5 + 8
        )
        return (values > 4 * np.finfo(self.X.dtype).eps * noise)[:rank].all()

    def minimum(self, l2=0.0, l1=0.0, positive=False, bounds=(-np.inf, np.inf), start=None):
        """coef and the intercept. `start` only saves steps: the result meets all conditions."""
        width = self.X.shape[1]
        bounds = (0.0, np.inf) if positive else bounds
        start = np.clip(np.zeros(width) if start is None else start.astype(float), *bounds)
        l2, l1, low, high = (
            _decimals(np.broadcast_to(one, width).astype(float)) for one in (l2, l1, *bounds)
        )
        with decimal.localcontext(_digits):
            hessian = self._covariances[:-1, :-1] + np.diag(l2 + self._tie_break)
            slope = self._covariances[:-1, -1]
            if l1.any() or any(np.isfinite(side).any() for side in bounds):
                coef = _active_set(hessian, slope, l1, low, high, _decimals(start))
            else:
                coef = _solve(hessian, slope)
            return coef.astype(float), float(self._means[-1] - self._means[:-1] @ coef)

    def lapack_error(self, l2=0.0, columns=slice(None)):
        """How far LAPACK's SVD solver, in the table's type, is from the ridge solution.

        Beside a large column it would drop the small ones, which would excuse any answer. So it
        gets columns of unit length, unless that changes which solution is the shortest.
        """
        dtype, given_l2 = self.X.dtype, l2
        l2 = np.broadcast_to(l2, self.X.shape[1])[columns]
        x, y = self._x[:, columns], self._y
        if l2.any():
            x, y = np.vstack([x, np.diag(np.sqrt(l2))]), np.append(y, 0 * l2)
        lengths = np.linalg.norm(x, axis=0) if self.is_tall or l2.all() else 1.0
        with np.errstate(over="ignore"):
            found = scipy.linalg.lstsq((x / lengths).astype(dtype), y.astype(dtype))[0] / lengths
        with decimal.localcontext(_digits):
            hessian = self._covariances[:-1, :-1][columns][:, columns]
            ridge = np.diag(_decimals(l2.astype(float)) + self._tie_break)
            exact = _solve(hessian + ridge, self._covariances[:-1, -1][columns])
        coef = np.zeros(self.X.shape[1])
        coef[columns] = exact.astype(float)
        rounding = self.rounding_error(coef, given_l2, columns)
        excuse = max(_WORST_EXCUSE * np.linalg.norm(coef), rounding / 100)
        return min(np.linalg.norm(found - coef[columns]), excuse)

    def _root(self, l2, columns=slice(None)):
        """W such that W·Wᵀ is the inverse of the Hessian, and the condition among unit columns."""
        l2 = np.broadcast_to(l2, self.X.shape[1])[columns]
        length = np.sqrt(self.squares[columns] + l2)
        stacked = np.vstack([self._x[:, columns], np.diag(np.sqrt(l2))]) / length
        _, values, vt = np.linalg.svd(stacked, full_matrices=False)
        values = values[: None if l2.any() else len(self.y) - self.intercept]
        return vt[: len(values)].T / values / length[:, None], values[0] / values[-1]

    def l1_rounding_error(self, l1, l2, columns):
        """How far coef may move when each l1 changes in its last digit."""
        root, _ = self._root(l2, columns)
        l1 = np.broadcast_to(l1, self.X.shape[1])[columns]
        return np.finfo(self.X.dtype).eps * np.linalg.norm(root @ root.T * l1)

    def standard_error(self, l2):
        """That of coef as a whole."""
        residual = np.linalg.norm(self._x @ self.minimum(l2)[0] - self._y)
        return residual / len(self.y) ** 0.5 * np.linalg.norm(self._root(l2)[0])

    def rounding_error(self, coef, l2=0.0, columns=slice(None)):
        """How far coef may move when each column changes by one rounding of its spread."""
        (root, _), spread = self._root(l2, columns), np.sqrt(self.squares[columns])
        residual = np.linalg.norm(self._x @ coef - self._y)
        terms = np.linalg.norm(self._y) + np.linalg.norm(spread * coef[columns])
        through_fit = np.linalg.norm(root) * terms
        through_residual = np.linalg.norm(root @ root.T * spread) * residual
        return np.finfo(self.X.dtype).eps * (through_fit + through_residual)


def _active_set(hessian, slope, l1, low, high, coef):
    """Go to the minimum of the face, or to its edge; then admit the worst violator, if any."""
    signs = np.where(coef < 0, -1, 1).astype(object)
    free = (coef != 0) & (coef > low) & (coef < high)
    while True:
        target, held = coef.copy(), np.where(free, 0, coef)
        target[free] = _solve(hessian[free][:, free], (slope - l1 * signs - hessian @ held)[free])
        edge = np.minimum(np.maximum(np.where(target * signs < 0, Decimal(0), target), low), high)
        if len(crossing := np.flatnonzero(free & (edge != target))):
            lengths = (edge - coef)[crossing] / (target - coef)[crossing]
            coef, first = coef + lengths.min() * (target - coef), crossing[lengths.argmin()]
            coef[first], free[first] = edge[first], False
            continue
        coef, pull = target, slope - hessian @ target
        up = np.where(free | (coef >= high), -1, pull - np.where(coef < 0, -l1, l1))
        down = np.where(free | (coef <= low), -1, -pull - np.where(coef > 0, -l1, l1))
        worst = np.maximum(up, down).argmax()
        if max(up[worst], down[worst]) <= 0:
            return coef
        side = coef[worst] or (1 if up[worst] > 0 else -1)
        free[worst], signs[worst] = True, 1 if side > 0 else -1
