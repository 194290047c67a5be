"""`xpfit.fit` for small tables, by the arbiter. It shares no code with the library."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import r2_score
from sklearn.preprocessing import PolynomialFeatures

import xpfit
from tests import oracles
from tests.arbiter import Arbiter


@dataclass
class Reference:
    coef: np.ndarray
    intercept: np.ndarray
    rank: int
    l1: np.ndarray
    l2: np.ndarray
    features: object

    def predict(self, X):
        return expanded(X, self.features) @ self.coef + self.intercept

    def cost(self, X, y, weights=None):
        X = expanded(X, self.features)
        return oracles.cost(X, y, self.coef, self.intercept, weights, self.l2.T, self.l1.T)

    def score(self, X, y):
        return r2_score(y, self.predict(X))


def expanded(X, term):
    """With the columns that one polynomial or first sinusoid adds."""
    if term is None:
        return X
    inputs = X[:, list(term.columns)] if term.columns else X
    if isinstance(term, xpfit.Sinusoid):
        return np.hstack([X, np.sin(inputs)])
    return np.hstack(
        [X, PolynomialFeatures((2, term.degree), include_bias=False).fit_transform(inputs)]
    )


def fit(
    X,
    y,
    *,
    l1=0.0,
    l2=0.0,
    positive=False,
    standardize=False,
    features=None,
    sample_weight=None,
    fit_intercept=True,
):
    X, targets = expanded(X, features), y.reshape(len(y), -1)
    l1, l2 = (
        np.broadcast_to(
            np.reshape(one, (-1, 1)) if np.ndim(one) < 2 else one, (X.shape[1], targets.shape[1])
        ).astype(float)
        for one in (l1, l2)
    )
    arbiters = [Arbiter(X, target, sample_weight, fit_intercept) for target in targets.T]
    if standardize:
        deviations = np.sqrt(arbiters[0].variances)[:, None]
        l1, l2 = l1 * deviations, l2 * deviations**2
    each = [one.minimum(l2[:, at], l1[:, at], positive) for at, one in enumerate(arbiters)]
    coef, intercept = np.transpose([one[0] for one in each]), np.array([one[1] for one in each])
    rank = X.shape[1] if l2.all() else arbiters[0].rank
    if positive or l1.any():
        rank = np.count_nonzero(coef, axis=0).min()
    if y.ndim == 1:
        coef, intercept, l1, l2 = coef[:, 0], intercept[0], l1[:, 0], l2[:, 0]
    return Reference(coef, intercept, rank, l1, l2, features)
