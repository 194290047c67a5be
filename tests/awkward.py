"""Seeded tables on which shortcuts go wrong. Each is of full rank, well clear of its rounding."""

from dataclasses import dataclass

import numpy as np

#: Tables of up to this many values get extra care, and larger ones a pilot sample of 256 rows.
SMALL = 2**16


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    traits: list[str]


def _shape(rng):
    """Rows and columns, often next to a size at which the route changes."""
    width = int(rng.choice([1, 2, 3, 5, 8, 17, 30], p=[0.06, 0.14, 0.3, 0.2, 0.15, 0.1, 0.05]))
    side = int(rng.integers(0, 2))
    kind = rng.choice(
        ["short", "small", "large", "square", "summarised", "wide", "working set"],
        p=[0.34, 0.22, 0.11, 0.08, 0.08, 0.16, 0.01],
    )
    return {
        "short": (int(rng.integers(3 * width + 4, 1200)), width),
        "small": (SMALL // (width + 1) + side, width),
        "large": (256 * int(rng.integers(SMALL // 256, 900) // (width + 1) + 1), width),
        "square": (width + 3 + int(rng.integers(-1, 3)), width + 3),
        "summarised": (2 * width + 6 + int(rng.integers(-1, 3)), width + 2),
        "wide": (int(rng.integers(4, 16)), int(rng.integers(16, 36))),
        "working set": (600, 128 + side),
    }[kind]


def draw(seed):
    rng = np.random.default_rng(seed)
    (rows, width), double = _shape(rng), rng.random() < 0.5
    X, traits = rng.normal(size=(rows, width)), []
    roomy = rows > 3 * width + 3  # enough rows that repeated values leave the rank full
    # The digits that each trait may cost, so that together they leave the rank beyond doubt.
    digits = 4 if double else 1

    def has(trait, chance=0.22):
        traits.extend([trait] * (rng.random() < chance))
        return trait in traits

    def column():
        return rng.integers(width)

    if has("correlated", 0.3):
        X = X[:, :1] + 10 ** -rng.uniform(0, digits * 1.5) * X
    if roomy and has("discrete", 0.12):
        X = rng.integers(0, 3, (rows, width)).astype(float)
        X[: width + 1] = np.eye(width + 1, width)
    if roomy and has("periodic"):  # the period divides the stride of a pilot sample
        period = max(2, rows // 256)
        X[:, column()] = np.where(np.arange(rows) % period, X[:, 0] ** 2, 10 ** rng.uniform(0, 2))
    if roomy and has("rare dummy"):
        X[:, column()] = np.isin(np.arange(rows), rng.choice(rows, 3, replace=False))
    if roomy and has("outlier"):  # on a row of the pilot sample, or not
        X[rng.choice([0, rows // 256, rows - 1]), column()] = 10 ** rng.uniform(2, 9)
    if has("offsets"):
        X = X + 10 ** rng.uniform(0, digits + 0.5, width) * X.std(axis=0)
    if has("mixed scales", 0.35):
        X = X * 10.0 ** (rng.uniform(-1, 1, width) * rng.choice([1, 3, 6]))
    if has("one large column"):
        X[:, column()] *= 10 ** rng.uniform(3, 17 if double else 8)
    X = X.astype("d" if double else "f")

    coef = rng.normal(size=width)
    if has("equal effects", 0.4):
        coef /= X.std(axis=0, dtype=float)
    if has("sparse"):
        coef[rng.random(width) < 0.5] = 0
    y = X @ coef + rng.choice([0, 5, 1e4]) + rng.choice([1e-6, 1e-2, 1, 30]) * rng.normal(size=rows)

    weights = None
    if has("weights", 0.35):
        weights = rng.uniform(0.2, 3, rows)
        if roomy and has("extreme weights", 0.4):
            weights *= 10 ** (rng.uniform(-2, 2, rows) * digits)
        if rows > 100 and width < 20 and not {"discrete", "rare dummy"} & {*traits}:
            weights[rng.random(rows) < (0.7 if has("mostly absent", 0.4) else 0)] = 0
        weights = weights.astype("f").astype(X.dtype)
    order = np.argsort(X[:, 0]) if has("sorted") else slice(None)
    weights = None if weights is None else weights[order]
    return Case(X[order], y[order].astype(X.dtype), weights, traits)
