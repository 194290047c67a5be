"""Gradient descent. θ is the coefficients with the centred intercept below them: (..., d + 1, k)."""
