"""What absorbed factors take from the degrees of freedom, by the conventions of pyfixest.

Each factor counts with all its levels but one, and together they hold one constant. Further
dependences, as in a panel whose parts are not linked, are not looked for, which errs on the safe side.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xpfit._data.dataset import Dataset
from xpfit._data.weights import checked_weights
from xpfit._model.absorption import Absorption
from xpfit._model.observations import Observations
from xpfit._model.report import absorbed_note
from xpfit._stats.statistics import feature_moments
from xpfit._types import Array, HostArray, given


class Absorbed(NamedTuple):
    """Without the singletons: rows that the effects fit exactly, and that so tell nothing."""

    absorption: Absorption
    observed: Observations
    n_singletons: int
    #: Of each factor, among the other rows.
    n_levels: list[int]

    @property
    def n_parameters(self) -> int:
        return 1 + sum(count - 1 for count in self.n_levels)

    def n_nested(self, keys: list[HostArray]) -> int:
        """The parameters of factors whose every level lies within one cluster, and so costs nothing."""
        present, count = self.observed.sample.dataset.present_rows(), 0
        for codes, n_levels in zip(self.absorption.codes, self.n_levels, strict=True):
            count += (n_levels - 1) * any(_is_nested(codes[present], own) for own in keys)
        return count

    def notes(self) -> tuple[str, ...]:
        """For the summary."""
        notes = absorbed_note(self.absorption.original.sample.spec.absorbed)
        if self.n_singletons:
            notes.append(f"{self.n_singletons:,} rows are alone in a level, and do not count.")
        if explained := self.absorption.explained:
            notes.append(f"Not identified, since the factors explain them: {', '.join(explained)}")
        if not self.absorption.within.converged:
            notes.append("The effects have not converged, so these figures may be wrong.")
        return tuple(notes)

    def deviation_of_y(self) -> Array:
        """As it was given, in the user's units."""
        stats, data = self.absorption.stats, self.absorption.original.sample.dataset
        if self.n_singletons:
            data = replace(data, X=given(data.y), weights=self.observed.sample.dataset.weights)
            return data.backend.xp.sqrt(feature_moments(data, self.observed.sample.spec)[1])
        return data.backend.xp.sqrt(stats.var_y) * stats.coordinates.y_unit


def _is_nested(codes: HostArray, clusters: HostArray) -> bool:
    cluster_of = np.zeros(codes.max() + 1, clusters.dtype)
    cluster_of[codes] = clusters
    return bool((cluster_of[codes] == clusters).all())


def without_singletons(absorption: Absorption) -> Absorbed:
    observed, data = absorption.observed, absorption.within.data
    present = data.present_rows()
    is_kept, counts = _peeled(absorption.codes, present)
    if not is_kept.any():
        raise ValueError(
            "The absorbed factors fit every row exactly, which leaves none to estimate from. Absorb "
            "only factors whose levels have several rows."
        )
    if n_singletons := int(present.sum() - is_kept.sum()):
        observed = observed._replace(sample=observed.sample._replace(data=_only(data, is_kept)))
    return Absorbed(
        absorption, observed, n_singletons, [int(np.count_nonzero(one)) for one in counts]
    )


def _only(data: Dataset, is_kept: HostArray) -> Dataset:
    backend = data.backend
    weights = backend.from_host(is_kept[:, None], backend.accum_dtype)
    weights = weights if data.weights is None else weights * backend.upcast(data.weights.values)
    return replace(data, weights=checked_weights(data, weights))


def _peeled(codes: list[HostArray], present: HostArray) -> tuple[HostArray, list[HostArray]]:
    """The rows that are left once none is alone in a level, and how many each level then has."""
    is_kept = present.copy()
    counts = [np.bincount(own if present.all() else own[present]) for own in codes]
    if not any((one == 1).any() for one in counts):
        return is_kept, counts
    # The sum of a level's row numbers names its last row, so a long chain takes no pass for each link.
    rows = np.flatnonzero(present)
    sums = [np.bincount(own[rows], rows).astype(np.intp) for own in codes]
    lone = [total[count == 1] for total, count in zip(sums, counts, strict=True)]
    while len(rows := np.unique(np.concatenate(lone))):
        is_kept[rows], lone = False, []
        for own, count, total in zip(codes, counts, sums, strict=True):
            np.subtract.at(count, levels := own[rows], 1)
            np.subtract.at(total, levels, rows)
            lone.append(total[levels[count[levels] == 1]])
    return is_kept, counts
