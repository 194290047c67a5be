"""The rows of a problem: how they are read from a caller's arguments, and the passes over them."""
