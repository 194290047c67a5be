"""Gradient descent. θ is the coefficients with the level below them: (..., d + 1, k)."""
