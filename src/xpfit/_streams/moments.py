"""`Moments`: all that an exact fit needs to know of some rows."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xpfit import _storage
from xpfit._backend import HOST, Backend, adopt, backend_of, leaves
from xpfit._features.design import Design
from xpfit._rows.faults import NoRows
from xpfit._rows.limits import check_memory
from xpfit._rows.read import Data, read_data
from xpfit._rows.summary import Summary, merge_all, stand_in, summarise
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle
from xpfit._rows.weights import log_weight_sum
from xpfit._streams.alignment import aligned, unite
from xpfit._types import Array

_ARRAYS = ("weight", "centre_x", "centre_y", "mean_x", "mean_y", "r", "c", "rest", "stored_eps")


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Means and covariances of features and targets, in a size that does not grow with the rows.

    Add them with `+` or `sum`, and pass the result to `fit`, `path` or `infer` in place of X.

    Attributes
    ----------
    count
        Rows of positive weight.
    """

    count: int = 0
    _summary: Summary | None = None
    _design: Design = Design(0)  # noqa: RUF009 (it is frozen)
    _flat: bool = True
    #: Whether results are float64, if the device has it.
    _double: bool = False
    #: The sum of the logarithms of the weights as they were given, for the likelihood.
    _log_weights: float = 0.0

    @property
    def feature_names(self) -> list[str]:
        return self._design.names

    @property
    def weight(self) -> float:
        """The sum of the weights as they were given."""
        return 0.0 if self._summary is None else float(self._summary.weight[0, 0])

    def __add__(self, other: Moments | int) -> Moments:
        if not isinstance(other, Moments):
            return self if isinstance(other, int) and other == 0 else NotImplemented
        return add_up([self, other])

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"Moments({self.count:,} rows, {self._design.width} features)"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npz file, which `xpfit.load` reads back with NumPy arrays."""
        facts = {
            "count": self.count,
            "flat": self._flat,
            "double": self._double,
            "log_weights": self._log_weights,
        }
        _storage.write(
            path,
            "moments",
            self._design,
            facts,
            dict(zip(_ARRAYS, leaves(self._summary), strict=False)),
        )

    @property
    def _backend(self) -> Backend:
        return HOST if self._summary is None else backend_of(self._summary.weight)

    def _without_intercept(self) -> Moments:
        design = self._design.without_intercept()
        return replace(
            self,
            _summary=aligned(self._backend, self._summary, self._design, design),
            _design=design,
        )

    def _stand_in(self, intercept: bool) -> Table:
        if self._summary is None:
            raise ValueError("There are no rows to fit. A generator that was read before is empty.")
        backend = self._backend
        precision = backend.wide if self._double else backend.xp.float32
        return stand_in(backend, self._summary, precision, intercept)

    def _log_of_scaled_weights(self) -> float:
        return self._log_weights - self.count * math.log(self.weight / self.count)


def restore_moments(facts: dict[str, Any], design: Design, arrays: dict[str, Array]) -> Moments:
    if not facts["count"]:
        return Moments()
    weight, *rest = [arrays[name] for name in _ARRAYS]
    summary = Summary(weight, Pair(*rest[:2]), Pair(*rest[2:4]), Triangle(*rest[4:7]), rest[7])
    if summary.triangle.r.shape[1] != design.width:
        raise ValueError("The arrays do not match the design.")
    return Moments(
        facts["count"], summary, design, facts["flat"], facts["double"], facts["log_weights"]
    )


def read_chunk(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Data | None:
    """The data of one problem, detached, or None if no row is present."""
    backend = backend_of(X, y, weights)
    if backend.traced:
        raise TypeError("Moments and chunks are read eagerly, so they cannot be traced.")
    try:
        with backend.exact():
            data = read_data(backend, X, y, weights, features, True, missing, comparable=True)
    except NoRows:
        return None
    if data.table.batch:
        raise ValueError(
            f"X must be (n,) or (n, d) here, but has shape {tuple(data.table.X.shape)}."
        )
    return data._replace(table=backend.detach(data.table))


def moments_of(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Moments:
    with backend_of(X).exact():
        data = read_chunk(X, y, weights, features, missing)
        if data is None:
            return Moments()
        table, design, flat = data
        check_memory(table, table.width < table.rows)
        logs = (
            0.0
            if table.weights is None
            else log_weight_sum(table) + table.count * math.log(float(table.mean_weight[0, 0]))
        )
        return Moments(
            table.count,
            summarise(table, design),
            design,
            flat,
            table.precision_name == "float64",
            logs,
        )


def check_alike(first: Moments, other: Moments) -> Design:
    """The design of their sum. Raises if they have none."""
    assert first._summary is not None and other._summary is not None
    targets = [one._summary.mean.y.shape[-1] for one in (first, other)]  # type: ignore[union-attr]
    if targets[0] != targets[1]:
        raise ValueError(f"These rows have {targets[1]} targets, but the others have {targets[0]}.")
    here, there = first._backend, other._backend
    if HOST not in (here, there) and here.name != there.name:
        raise TypeError(f"Cannot add moments of {there.name} data to those of {here.name} data.")
    return unite(first._design, other._design)


def add_up(parts: Sequence[Moments]) -> Moments:
    """The sum, on the first device among the parts. Moments on the host move there."""
    parts = [part for part in parts if part.count]
    if len(parts) < 2:
        return parts[0] if parts else Moments()
    lead = next((part for part in parts if part._backend is not HOST), parts[0])
    total = replace(lead, _design=parts[0]._design)
    for part in parts:
        total = replace(total, _design=check_alike(total, part))
    backend, beside = lead._backend, leaves(lead._summary)[0]
    with backend.exact():
        summaries = [
            aligned(backend, adopt(backend, part._summary, beside), part._design, total._design)
            for part in parts
        ]
        summary = merge_all(backend, summaries)
    return replace(
        total,
        count=sum(part.count for part in parts),
        _summary=summary,
        _double=any(part._double for part in parts),
        _log_weights=sum(part._log_weights for part in parts),
    )
