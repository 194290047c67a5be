"""The columns of a model: its inputs, and the terms that are built from them."""
