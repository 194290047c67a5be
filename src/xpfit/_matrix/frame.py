"""A data frame's columns, which are put together only as their rows are read."""

from __future__ import annotations

from dataclasses import dataclass

from xpfit._backend import Backend
from xpfit._features.term import Term
from xpfit._inputs.columns import Columns, Solid
from xpfit._linalg.tolerances import Precision
from xpfit._matrix.base import Dense, DesignMatrix, Rows, host_key
from xpfit._matrix.coded import Coded, Coding
from xpfit._matrix.terms import with_terms
from xpfit._types import DType, Operand, Shape


@dataclass(frozen=True)
class Frame(DesignMatrix):
    """On the host. Each category but the first of a factor is an indicator column."""

    columns: Columns

    @property
    def shape(self) -> Shape:
        return self.columns.n_rows, self.columns.n_columns

    @property
    def dtype(self) -> DType:
        return self.columns.dtype

    @property
    def is_computed(self) -> bool:
        return False

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        return Dense(self.columns.to_array(host_key(rows)))

    def input_eps(self, precision: Precision) -> Operand:
        """A frame may mix types."""
        return precision.backend.at_least(self.columns.stored_eps, precision.eps)


def matrix_of(columns: Columns, terms: tuple[Term, ...] = ()) -> DesignMatrix:
    if isinstance(columns, Solid):
        return with_terms(Dense(columns.to_array()), terms)
    may_be_thin = columns.is_sparse or columns.n_columns > len(columns.schema)
    if may_be_thin and (coding := Coding(columns, terms)).is_repaid:
        return Coded(coding)
    return with_terms(Frame(columns), terms)
