"""A matrix of inputs, followed by the columns that terms build from them."""

from __future__ import annotations

from dataclasses import dataclass

from xpfit._backend import Backend
from xpfit._features.term import Term
from xpfit._matrix.base import Dense, DesignMatrix, Rows
from xpfit._types import DType, Shape


@dataclass(frozen=True)
class WithTerms(DesignMatrix):
    """Terms follow their rounded inputs exactly, so they carry only the rounding of the results."""

    inputs: DesignMatrix
    terms: tuple[Term, ...]

    @property
    def shape(self) -> Shape:
        *others, n_inputs = self.inputs.shape
        return (*others, n_inputs + sum([term.width() for term in self.terms]))

    @property
    def dtype(self) -> DType:
        return self.inputs.dtype

    def without_terms(self) -> DesignMatrix:
        return self.inputs

    def row_block(self, backend: Backend, rows: Rows, dtype: DType) -> DesignMatrix:
        x = backend.cast(self.inputs.row_block(backend, rows, dtype).to_dense(backend), dtype)
        # Joined column by column, which is how they were built.
        columns = [x.mT, *[term.build(backend, x).mT for term in self.terms]]
        return Dense(backend.xp.concat(columns, axis=-2).mT)


def with_terms(inputs: DesignMatrix, terms: tuple[Term, ...]) -> DesignMatrix:
    return WithTerms(inputs, terms) if terms else inputs
