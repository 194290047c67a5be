"""The solvers, which all minimise the same cost, and the choice among them."""
