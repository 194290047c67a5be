"""What is known of a problem's rows: the rows themselves, their summary, or both."""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, batch_shape
from xpfit._data.dataset import Dataset, in_memory
from xpfit._data.source import Dims, Source
from xpfit._data.spec import ModelSpec
from xpfit._linalg.qr import QRFactor
from xpfit._linalg.tolerances import Precision
from xpfit._stats.statistics import Statistics, compute_statistics
from xpfit._stats.summarise import statistics_from
from xpfit._stats.summary import Summary
from xpfit._types import Array, given


class Sample(NamedTuple):
    """With both, the summary saves the first pass, and the rows are read only to refine."""

    precision: Precision
    spec: ModelSpec
    intercept: bool
    data: Source | None
    summary: Summary | None = None
    #: Of the first pass, if that has been made.
    stats: Statistics | None = None

    @staticmethod
    def of(data: Source, spec: ModelSpec, intercept: bool) -> Sample:
        return Sample(data.meta.precision, spec, intercept, data)

    def with_summary(self, summary: Summary | None) -> Sample:
        if summary is None:
            return self
        return self.upcast()._replace(summary=summary, stats=None)

    def upcast(self) -> Sample:
        return self._replace(
            precision=self.precision.upcast(), data=self.data and self.data.upcast()
        )

    def measured(self) -> Sample:
        """For a grid, which needs the statistics both to be chosen and to be solved."""
        return self._replace(stats=self.statistics(gram=self.dims.suits_gram))

    def summarised_as(self, summary: Summary) -> Sample:
        """The same model, of other rows that are known only by their summary."""
        # No pass could improve on its sums, so their rounding is no reason to try.
        return self._replace(data=None).with_summary(summary._replace(eps=None))

    @property
    def backend(self) -> Backend:
        return self.precision.backend

    @property
    def dataset(self) -> Dataset:
        """For a caller that has asked for rows in memory."""
        return in_memory(self.data)

    @property
    def dims(self) -> Dims:
        if self.data is not None:
            return self.data.dims
        dims = factor_dims(given(self.summary).factor)
        return dims if self.intercept else dims._replace(n_rows=dims.n_rows + 1)

    @property
    def any_array(self) -> Array:
        return given(self.summary).weight if self.data is None else self.data.meta.X.any_array

    def statistics(self, gram: bool) -> Statistics:
        if self.stats is not None and (self.stats.gram is not None or not gram):
            return self.stats if gram else self.stats._replace(gram=None)
        if self.summary is None:
            return compute_statistics(given(self.data), self.spec, self.intercept, gram)
        return statistics_from(self.precision, self.summary, self.intercept, gram)


def factor_dims(factor: QRFactor) -> Dims:
    """Its rows are those that products with it run over, not those that it was made from."""
    r, c, _ = factor
    return Dims(r.shape[-2], r.shape[-1], c.shape[-1], batch_shape(r, c), batch_shape(r))
