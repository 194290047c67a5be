"""Design matrices: one file for each kind, and one for each wrapper around any kind."""

from __future__ import annotations

from xpfit._matrix.base import Dense, DesignMatrix, RowRange, Rows, row_indices, select_rows

__all__ = ["Dense", "DesignMatrix", "RowRange", "Rows", "row_indices", "select_rows"]
