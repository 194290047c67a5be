"""The cost to minimise: its penalty, and the problem that a solver is given."""
