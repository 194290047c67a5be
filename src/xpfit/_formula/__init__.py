"""Formulas. formulaic parses them and supplies the transforms. Factors stay codes, as in any frame."""
