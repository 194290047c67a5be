"""Numerical linear algebra that knows nothing of datasets: factorisations, rank and tolerances."""
