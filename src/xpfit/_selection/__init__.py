"""Fits over a grid of penalties, and the choice among them."""
