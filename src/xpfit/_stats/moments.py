"""`Moments`: all that an exact fit needs to know of some rows."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xpfit import _storage
from xpfit._backend import HOST, Backend, adopt, backend_of, map_arrays
from xpfit._data.alignment import column_mapping, unite
from xpfit._data.spec import ModelSpec
from xpfit._data.weights import check_total
from xpfit._features.polynomial import Polynomial
from xpfit._inputs.limits import check_size
from xpfit._inputs.series import refuse_identifier
from xpfit._linalg.qr import QRFactor
from xpfit._linalg.tolerances import Precision
from xpfit._pickles import renamed
from xpfit._stats.distinct import count_values, merged_values
from xpfit._stats.sample import Sample
from xpfit._stats.summary import Summary, merge_all
from xpfit._types import Array, given

#: A summary's arrays, as saved files name them. A file may lack the last two.
_ARRAYS = (
    *("weight", "centre_x", "centre_y", "mean_x", "mean_y", "r", "c", "rest", "stored_eps"),
    *("peak", "eps"),
)
#: A power is at risk once what it adds to the lower ones is within this many roundings.
_DOUBTFUL_ROUNDINGS = 64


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
    _spec: ModelSpec = ModelSpec(0)  # noqa: RUF009 (it is frozen)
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
        return self._spec.names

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
        return f"Moments({self.count:,} rows, {self._spec.n_features} features)"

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
        arrays = {} if self._summary is None else _named_arrays(self._summary)
        arrays |= {f"values_{at}": values for at, values in enumerate(self._values or ())}
        _storage.write(path, "moments", self._spec, facts, arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(renamed(state))

    @property
    def _backend(self) -> Backend:
        return HOST if self._summary is None else backend_of(self._summary.weight)

    @property
    def _precision(self) -> Precision:
        backend = self._backend
        result = backend.accum_dtype if self._double else backend.xp.float32
        return Precision(backend, result, backend.accum_dtype)

    def _in_columns(self, spec: ModelSpec) -> Moments:
        """Each of which is a linear function of the present ones, such as one more indicator."""
        if self._summary is None or spec.schema == self._spec.schema:
            return self
        backend, summary = self._backend, self._summary
        r, c, rest = self._summary.factor
        request = f"Moments of {spec.n_features:,} features"
        check_size(backend, spec.n_features**2, request, "Fit the rows as one frame")
        on_host = column_mapping(self._spec, spec)
        mapping, constant = [backend.from_host(one, backend.accum_dtype) for one in on_host]
        (x_shift, y_shift), (mean_x, mean_y) = map(summary.sides, (summary.shift, summary.mean))
        copied = backend.at_least(mapping, 0.0)
        summary = summary._replace(
            shift=backend.xp.concat([x_shift @ mapping + constant, y_shift], axis=-1),
            mean=backend.xp.concat([mean_x @ mapping, mean_y], axis=-1),
            spread=QRFactor(r @ mapping, c, rest),
            peak=given(summary.peak) @ copied,
            stored_eps=given(summary.stored_eps) @ copied,
        )
        return replace(self, _summary=summary, _spec=spec)

    def _sample(self, intercept: bool) -> Sample:
        if self._summary is None:
            raise ValueError("There are no rows to fit. A generator that was read before is empty.")
        check_total(self.weight)
        return Sample(self._precision, self._spec, intercept, None).summarised_as(self._summary)

    def _count_values(self, term: Polynomial) -> Array:
        """How many distinct values each input of a polynomial has, up to its degree + 1."""
        backend, xp, summary = self._backend, self._backend.xp, given(self._summary)
        if self._values is not None:
            return count_values(backend, self._values[polynomials(self._spec).index(term)])
        # Unknown, so only a column that is far enough from the center to lose a power is doubted.
        columns = backend.from_host(term.columns)
        center = backend.from_host(term.center, backend.accum_dtype)
        rows = backend.norm(summary.factor.r), summary.shift
        spread, mean = [xp.take(row, columns, axis=-1) for row in rows]
        share = (_DOUBTFUL_ROUNDINGS * self._precision.eps) ** (1 / term.degree)
        return backend.upcast(spread < share * xp.abs(mean - center)) * (term.degree + 1)

    def _log_of_scaled_weights(self) -> float:
        return self._log_weights - self.count * math.log(self.weight / self.count)


def polynomials(spec: ModelSpec) -> list[Polynomial]:
    return [term for term in spec.terms if isinstance(term, Polynomial)]


def _named_arrays(summary: Summary) -> dict[str, Any]:
    means = *summary.sides(summary.shift), *summary.sides(summary.mean)
    arrays = summary.weight, *means, *summary.factor, summary.stored_eps, summary.peak, summary.eps
    return dict(zip(_ARRAYS, arrays, strict=True))


def restore_summary(*arrays: Array) -> Summary:
    """From `_ARRAYS`. Without the last two, no peak is known and its sums are as coarse as its data."""
    weight, x_shift, y_shift, mean_x, mean_y, r, c, rest, stored_eps, *optional = arrays
    peak, eps = optional or (0 * mean_x, stored_eps[:, :1])
    xp = backend_of(weight).xp
    shift, mean = xp.concat([x_shift, y_shift], axis=-1), xp.concat([mean_x, mean_y], axis=-1)
    return Summary(weight, shift, mean, QRFactor(r, c, rest), peak, stored_eps, eps)


def restore_moments(facts: dict[str, Any], spec: ModelSpec, arrays: dict[str, Any]) -> Moments:
    if not facts["count"]:
        return Moments()
    summary = restore_summary(
        *[arrays[name] for name in _ARRAYS[: None if "eps" in arrays else -2]]
    )
    if summary.factor.r.shape[1] != spec.n_features:
        raise ValueError("The arrays do not match the columns.")
    names = [f"values_{at}" for at in range(len(polynomials(spec)))]
    values = tuple(arrays[name] for name in names) if set(names) <= set(arrays) else None
    flags = facts["flat"], facts["double"]
    return Moments(facts["count"], summary, spec, *flags, facts["log_weights"], values)


def check_alike(first: Moments, other: Moments) -> ModelSpec:
    """The spec of their sum. Raises if they have none."""
    targets = [given(one._summary).factor.c.shape[-1] for one in (first, other)]
    if targets[0] != targets[1]:
        raise ValueError(f"These rows have {targets[1]} targets, but the others have {targets[0]}.")
    here, there = first._backend, other._backend
    if HOST not in (here, there) and here.name != there.name:
        raise TypeError(f"Cannot add moments of {there.name} data to those of {here.name} data.")
    return unite(first._spec, other._spec)


def add_up(parts: Sequence[Moments]) -> Moments:
    """The sum, on the first device among the parts. Moments on the host move there."""
    parts = [part for part in parts if part.count]
    if len(parts) < 2:
        return parts[0] if parts else Moments()
    lead = next((part for part in parts if part._backend is not HOST), parts[0])
    total = replace(lead, _spec=parts[0]._spec, _double=any(part._double for part in parts))
    for part in parts:
        if (spec := check_alike(total, part)) is not total._spec:
            total = replace(total, _spec=spec)
    count = sum(one.count for one in parts)
    for field in total._spec.schema or ():
        if field.levels and not field.declared:
            refuse_identifier(len(field.levels), count, f"Column {field.name!r}")
    backend, beside = lead._backend, given(lead._summary).weight

    def moved(tree: Any) -> Any:
        return tree if backend is HOST else adopt(backend, tree, beside)

    with backend.full_precision():
        summaries = [moved(part._in_columns(total._spec)._summary) for part in parts]
        summary, values = merge_all(backend, summaries), None
        if all(part._values is not None for part in parts):
            values = map_arrays(
                lambda *each: merged_values(backend, each, total._precision.eps),
                *[moved(part._values) for part in parts],
            )
    log_weights = sum(one._log_weights for one in parts)
    return replace(total, count=count, _summary=summary, _values=values, _log_weights=log_weights)
