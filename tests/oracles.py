"""Answers found without the library: exact fractions, and plain loops."""

from fractions import Fraction

import numpy as np


def table(rows=60, columns=4, targets=None, seed=0, noise=0.3):
    """Columns of unequal means and spreads."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 2, columns) + rng.uniform(
        -2, 2, columns
    )
    shape = () if targets is None else (targets,)
    y = X @ rng.normal(size=(columns, *shape)) + 1.5 + noise * rng.normal(size=(rows, *shape))
    return X, y


def conditioned(rows, columns, condition, noise, seed=0):
    """Centred columns with this condition number, moved off zero."""
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(np.column_stack([np.ones(rows), rng.normal(size=(rows, columns))]))[0]
    right = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    X = left[:, 1:] * np.geomspace(1, 1 / condition, columns) @ right * np.sqrt(rows)
    X += rng.uniform(-1, 1, columns)
    return X, X @ rng.normal(size=columns) + 1 + noise * rng.normal(size=rows)


def _integers(values):
    """Floats as integers over one common denominator."""
    ratios = [float(value).as_integer_ratio() for value in np.ravel(values)]
    scale = max(below for _, below in ratios)
    whole = np.array([above * (scale // below) for above, below in ratios], object)
    return whole.reshape(np.shape(values)), scale


def exact(X, y, weights=None, l2=0.0, intercept=True):
    """The unique minimiser for the stored numbers, in rational arithmetic."""
    rows, width = X.shape
    joint, scale = _integers(np.column_stack([X, np.ones((rows, int(intercept))), y]))
    weights, _ = _integers(np.ones(rows) if weights is None else weights)
    sums = (joint[:, :-1] * weights[:, None]).T @ joint * Fraction(1, scale**2 * weights.sum())
    for at, strength in enumerate(np.broadcast_to(l2, width)):
        sums[at, at] += Fraction(float(strength))
    for at in range(len(sums)):
        pivot = sums[at] / sums[at, at]
        sums -= np.outer(sums[:, at], pivot)
        sums[at] = pivot
    solution = sums[:, -1].astype(float)
    return solution[:width], solution[-1] if intercept else 0.0


def shortest(X, y, weights=None, cutoff=1e-9):
    """The minimum-norm solution with a free intercept, by LAPACK's SVD."""
    weights = np.ones(len(X)) if weights is None else weights
    mean_x, mean_y = np.average(X, 0, weights), np.average(y, 0, weights)
    root = np.sqrt(weights)
    coef = np.linalg.lstsq(root[:, None] * (X - mean_x), (root * (y - mean_y).T).T, cutoff)[0]
    return coef, mean_y - mean_x @ coef


def cost(X, y, coef, intercept, weights=None, l2=0.0, l1=0.0):
    squares = np.average((X @ coef + intercept - y) ** 2, 0, weights).sum()
    return squares / 2 + np.sum(l2 * coef.T**2) / 2 + np.sum(l1 * np.abs(coef.T))


def descend(
    X,
    y,
    rate,
    epochs,
    batch_size=None,
    *,
    weights=None,
    l2=0.0,
    momentum=0.0,
    average=False,
    precondition=True,
    intercept=True,
    init=None,
    orders=None,
):
    """The textbook recurrence, one step at a time. Returns coef, intercept and the costs."""
    weights = np.ones(len(X)) if weights is None else weights
    X, y, weights = (
        X[weights > 0],
        y[weights > 0],
        weights[weights > 0] / weights[weights > 0].mean(),
    )
    mean = np.average(X, 0, weights) * (precondition and intercept)
    scale = (
        np.sqrt(np.average((X - mean) ** 2, 0, weights)) if precondition else np.ones(X.shape[1])
    )
    Z = np.column_stack([(X - mean) / scale, np.full(len(X), float(intercept))])
    decay = np.append(l2 / scale**2, 0)
    theta = (
        np.zeros(Z.shape[1])
        if init is None
        else np.append(init[0] * scale, init[1] + mean @ init[0])
    )
    velocity, seen, costs, size = 0.0, [], [], batch_size or len(X)
    for epoch in range(epochs):
        order = np.arange(len(X)) if orders is None else orders[epoch]
        for start in range(0, len(X), size):
            rows = order[start : start + size]
            gradient = Z[rows].T @ (weights[rows] * (Z[rows] @ theta - y[rows])) / len(rows)
            velocity = momentum * velocity + gradient + decay * theta
            theta = theta - (rate(len(seen)) if callable(rate) else rate) * velocity
            seen.append(theta)
        shown = np.mean(seen, axis=0) if average else theta
        coef = shown[:-1] / scale
        costs.append(cost(X, y, coef, shown[-1] - mean @ coef, weights, l2))
    return coef, shown[-1] - mean @ coef, np.array(costs)
