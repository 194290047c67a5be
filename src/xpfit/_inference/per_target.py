"""The inference of targets that have rows of their own."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpfit._data.patterns import Patterns, joined
from xpfit._inference.result import Inference
from xpfit._inference.wald import WaldTest
from xpfit._model.per_target import joined_fits
from xpfit._types import Array, HostArray, given

_COUNTS = ("nobs", "df_model", "df_resid")
_SHARED = ("fit", "cov_type", "names", "leverage", "_uncertainty", "_notes", *_COUNTS)


@dataclass(frozen=True, eq=False, repr=False)
class InferencePerTarget(Inference[Any]):
    """It asks the tables of the sets of targets that have the same rows."""

    _parts: tuple[Inference[Any], ...] = ()
    #: As `Patterns` has it.
    _order: HostArray = None

    @property
    def cov(self) -> Any:
        return self._each(lambda part: part.cov)

    def test(self, hypothesis: Any, q: Any = None) -> WaldTest[Any]:
        found = {part: part.test(hypothesis, q) for part in self._parts}
        arrays = {
            name: joined([getattr(one, name) for one in found.values()], self._order)
            for name in ("statistic", "pvalue", "estimate", "stderr")
        }
        freedom = _counts(self._parts, lambda part: found[part].df[1])[self._order]
        return WaldTest(df=(found[self._parts[0]].df[0], freedom), **arrays)

    def conf_int(self, level: float = 0.95) -> Any:
        return self._each(lambda part: part.conf_int(level).mT).mT

    def interval(
        self, X: Any, kind: str = "prediction", level: float = 0.95, sample_weight: Any = None
    ) -> Any:
        return self._each(lambda part: part.interval(X, kind, level, sample_weight).mT).mT

    def _tables(self) -> list[tuple[Inference[Any], int]]:
        tables = [pair for part in self._parts for pair in part._tables()]
        return [tables[at] for at in self._order]

    def _each(self, compute: Callable[[Inference[Any]], Array]) -> Array:
        return joined(list(map(compute, self._parts)), self._order)


def joined_tables(patterns: Patterns, tables: list[Inference[Any]]) -> Inference[Any]:
    fit, order = (joined_fits(patterns, [one.fit for one in tables]), patterns.order)
    names, parts = fit.target_names, []
    for table, targets in zip(tables, patterns.sets, strict=True):
        spec = replace(table.fit._spec, targets=tuple(names[at] for at in targets))
        parts.append(replace(table, fit=replace(table.fit, _spec=spec)))

    fields = {field.name: getattr(tables[0], field.name) for field in dataclasses.fields(Inference)}
    for name in [name for name in fields if name not in _SHARED and fields[name] is not None]:
        fields[name] = joined([getattr(table, name) for table in tables], order)
    for name in _COUNTS:
        fields[name] = _counts(parts, operator.attrgetter(name))[order]
    if fields["leverage"] is not None:
        xp = patterns.backend.xp
        each = [
            xp.broadcast_to(given(one.leverage)[:, None], given(one.cooks_distance).shape)
            for one in tables
        ]
        fields["leverage"] = joined(each, order)
    fields["fit"] = fit
    return InferencePerTarget(**fields, _parts=tuple(parts), _order=order)


def _counts(parts: Sequence[Inference[Any]], count: Callable[[Inference[Any]], int]) -> HostArray:
    """That of each part, once for each of its targets."""
    return np.repeat(list(map(count, parts)), [len(part.target_names) for part in parts])
