"""`Moments`: all that an exact fit needs to know of some rows."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xpfit import _storage
from xpfit._backend import HOST, Backend, adopt, backend_of, leaves, map_arrays
from xpfit._features.design import Design
from xpfit._features.polynomial import Polynomial
from xpfit._inputs.arrays import refuse_live
from xpfit._rows.distinct import count_values, least_values, merged_values
from xpfit._rows.faults import NoRows, refuse_stack
from xpfit._rows.limits import check_memory
from xpfit._rows.read import Data, read_data
from xpfit._rows.summary import Summary, merge_all, stand_in, summarise
from xpfit._rows.table import Pair, Table
from xpfit._rows.triangle import Triangle
from xpfit._rows.weights import log_weight_sum
from xpfit._streams.alignment import aligned, unite
from xpfit._types import Array

#: The leaves of a summary, as saved files name them. A file may lack the last two.
_ARRAYS = (
    *("weight", "centre_x", "centre_y", "mean_x", "mean_y", "r", "c", "rest", "stored_eps"),
    *("peak", "eps"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Means and covariances of features and targets, in a size that does not grow with the rows.

    Add them with `+` or `sum`, and pass the result to `fit`, `path` or `infer` in place of X.

    Attributes
    ----------
    count
        Rows of positive weight.

    Examples
    --------
    >>> import xpfit
    >>> total = xpfit.moments([0.0, 1.0], [1.0, 3.0]) + xpfit.moments([2.0], [5.0])
    >>> total.count, total.weight
    (3, 3.0)
    """

    count: int = 0
    _summary: Summary | None = None
    _design: Design = Design(0)  # noqa: RUF009 (it is frozen)
    _flat: bool = True
    #: Whether results are float64, if the device has it.
    _double: bool = False
    #: The sum of the logarithms of the weights as they were given, for the likelihood.
    _log_weights: float = 0.0
    #: The `least_values` of each polynomial among the terms, or None if a file did not have them.
    _values: tuple[Array, ...] | None = None

    @property
    def feature_names(self) -> list[str]:
        """One name per feature: the inputs, then the terms."""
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
        """Write one .npz file, which `xpfit.load` reads back with NumPy arrays.

        Parameters
        ----------
        path
            Taken exactly as given. A file that is there stays until the new one is whole.

        Raises
        ------
        ValueError
            If a feature is a plain function, which a file cannot hold.
        """
        facts = {
            "count": self.count,
            "flat": self._flat,
            "double": self._double,
            "log_weights": self._log_weights,
        }
        arrays = dict(zip(_ARRAYS, leaves(self._summary), strict=False))
        arrays |= {f"values_{at}": values for at, values in enumerate(self._values or ())}
        _storage.write(path, "moments", self._design, facts, arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _summary=_completed(state["_summary"]))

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
        precision = backend.accum_dtype if self._double else backend.xp.float32
        return stand_in(backend, self._summary, precision, intercept)

    def _count_values(self, term: Polynomial) -> Array:
        """How many distinct values each input of a polynomial has, up to its degree + 1."""
        backend, summary = self._backend, self._summary
        assert summary is not None
        if self._values is not None:
            return count_values(backend, self._values[_polynomials(self._design).index(term)])
        # Unknown, so only a column that is far enough from the center to lose a power is doubted.
        columns, center = (
            backend.from_host(term.columns),
            backend.from_host(term.center, backend.accum_dtype),
        )
        spread, mean = [
            backend.xp.take(row, columns, axis=-1)
            for row in (backend.norm(summary.triangle.r), summary.centre.x)
        ]
        eps = backend.eps(backend.accum_dtype if self._double else backend.xp.float32)
        far = spread < (64 * eps) ** (1 / term.degree) * backend.xp.abs(mean - center)
        return backend.upcast(far) * (term.degree + 1)

    def _log_of_scaled_weights(self) -> float:
        return self._log_weights - self.count * math.log(self.weight / self.count)


def restore_moments(facts: dict[str, Any], design: Design, arrays: dict[str, Array]) -> Moments:
    if not facts["count"]:
        return Moments()
    weight, *rest = [arrays[name] for name in _ARRAYS[:-2]]
    optional = [arrays.get(name) for name in _ARRAYS[-2:]]
    summary = Summary(
        weight, Pair(*rest[:2]), Pair(*rest[2:4]), Triangle(*rest[4:7]), rest[7], *optional
    )
    if summary.triangle.r.shape[1] != design.width:
        raise ValueError("The arrays do not match the design.")
    names = [f"values_{at}" for at in range(len(_polynomials(design)))]
    values = tuple(arrays[name] for name in names) if set(names) <= set(arrays) else None
    flags = facts["flat"], facts["double"]
    return Moments(
        facts["count"], _completed(summary), design, *flags, facts["log_weights"], values
    )


def _completed(summary: Summary | None) -> Summary | None:
    """With what a saved summary may lack: no peak is known, and its sums are as coarse as its data."""
    if summary is None or summary.peak is not None:
        return summary
    return summary._replace(peak=0 * summary.mean.x, eps=summary.stored_eps[:, :1])


def _polynomials(design: Design) -> list[Polynomial]:
    return [term for term in design.terms if isinstance(term, Polynomial)]


def read_chunk(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Data | None:
    """The data of one problem, or None if no row is present."""
    backend = backend_of(X, y, weights)
    refuse_live(backend, (), "xpfit.moments")
    try:
        with backend.full_precision():
            data = read_data(backend, X, y, weights, features, True, missing, comparable=True)
    except NoRows:
        return None
    refuse_stack(data.table)
    refuse_live(backend, data.table, "xpfit.moments")
    return data._replace(table=backend.detach(data.table))


def moments_of(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Moments:
    with backend_of(X).full_precision():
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
            tuple(least_values(table, term) for term in _polynomials(design)),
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
    with backend.full_precision():
        summaries = [
            aligned(backend, adopt(backend, part._summary, beside), part._design, total._design)
            for part in parts
        ]
        summary, double = merge_all(backend, summaries), any(part._double for part in parts)
        values = None
        if all(part._values is not None for part in parts):
            eps = backend.eps(backend.accum_dtype if double else backend.xp.float32)
            values = map_arrays(
                lambda *each: merged_values(backend, each, eps),
                *[adopt(backend, part._values, beside) for part in parts],
            )
    return replace(
        total,
        count=sum(part.count for part in parts),
        _summary=summary,
        _double=double,
        _values=values,
        _log_weights=sum(part._log_weights for part in parts),
    )
