"""Estimators with scikit-learn's names, parameters and attributes. Tensors stay tensors."""

from __future__ import annotations

from xpfit._extras import needs

with needs("scikit-learn", "xpfit.sklearn"):
    from xpfit.sklearn._descent import GDRegressor
    from xpfit.sklearn._exact import ElasticNet, Lasso, LinearRegression, Ridge
    from xpfit.sklearn._search import ElasticNetCV, LassoCV, RidgeCV

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GDRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "Ridge",
    "RidgeCV",
]
