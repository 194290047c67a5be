"""Whatever stands in the place of X and y, read as one `Sample`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend, backend_of
from xpfit._data.chunks import check_reiterable, is_stream, refuse_weights
from xpfit._data.dask import Blocks, is_dask
from xpfit._data.faults import refuse_stack
from xpfit._data.limits import check_memory
from xpfit._data.pieces import Pieces
from xpfit._data.read import read_data
from xpfit._data.spec import Features
from xpfit._data.weights import log_weight_sum
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.factors import name_of
from xpfit._inputs.frames import is_frame
from xpfit._inputs.options import check_choice, check_flag
from xpfit._model.keywords import Missing
from xpfit._objective.penalty import Penalty
from xpfit._objective.read import CoefLayout, read_penalty
from xpfit._solvers.base import Solver
from xpfit._solvers.lost_terms import check_summarised_terms
from xpfit._solvers.select import SOLVERS, summary_is_smaller
from xpfit._stats.moments import Moments, add_up
from xpfit._stats.sample import Sample
from xpfit._stats.streaming import checked_pieces, moments_of, moments_of_stream
from xpfit._types import Operand, given


def moments(
    X: Any,
    y: Any = None,
    *,
    features: Features = (),
    sample_weight: Any = None,
    missing: Missing = "raise",
    progress: bool | None = None,
) -> Moments:
    """Reduce rows to their means and covariances, in one pass.

    Parameters
    ----------
    X, y
        Arrays, frames or Dask collections; or, without y, an iterable of (X, y[, weights]).
    sample_weight
        One per row. They count as they are given, so keep one scale among moments that you add.
    features, missing, progress
        As for `fit`.

    Returns
    -------
    Moments

    Raises
    ------
    ValueError
        As `fit` does, with the number of the chunk; and if an input requires derivatives.

    Examples
    --------
    >>> import xpfit
    >>> total = moments([0.0, 1.0], [1.0, 3.0]) + moments([2.0], [5.0])
    >>> xpfit.fit(total).coef.round(6)
    array([2.])
    """
    check_choice("missing", missing, ("raise", "drop"))
    if isinstance(X, Moments):
        if y is not None or sample_weight is not None or features:
            raise ValueError(
                "Moments hold their targets, weights and terms. Pass those to xpfit.moments."
            )
        return X
    if is_dask(X) or is_stream(X, y):
        return add_up(moments_of_stream(X, y, sample_weight, features, missing, progress))
    return moments_of(X, y, sample_weight, features, missing)


def is_in_memory(X: Any, y: Any) -> bool:
    return type(X) is np.ndarray or not (isinstance(X, Moments) or is_dask(X) or is_stream(X, y))


class RowOptions(NamedTuple):
    features: Any = ()
    intercept: bool = True
    missing: Missing = "raise"
    progress: bool | None = None
    #: Whether absent rows may be added, since only sums over the rows are taken.
    pads: bool = False


class Observations(NamedTuple):
    """A sample, and what a result must know of how it was given."""

    sample: Sample
    #: Whether y came without an axis for its targets.
    flat: bool
    #: What the rows were reduced to, if they came as chunks or moments.
    moments: Moments | None = None

    def n_samples(self) -> Operand:
        """The rows that count, in each problem."""
        if self.moments is None:
            return given(self.sample.data).n_samples
        return float(self.moments.count)

    def mean_weight(self) -> float:
        """Of the positive weights, as they were given."""
        if self.moments is None:
            return self.sample.dataset.mean_weight()
        return self.moments.weight / self.moments.count

    def log_weights(self) -> float:
        """The sum of the logarithms of the positive weights, scaled to average one."""
        if self.moments is None:
            return log_weight_sum(self.sample.dataset)
        return self.moments._log_of_scaled_weights()

    def on_one_device(self, caller: str) -> Observations:
        if not self.sample.dims.is_sharded:
            return self
        data = self.sample.dataset.on_one_device(caller)
        return self._replace(sample=self.sample._replace(data=data))

    def read_penalty(
        self,
        l1: Any,
        l2: Any,
        positive: bool = False,
        standardize: bool = False,
        bounds: Any = None,
    ) -> Penalty:
        """One without leading axes, for an exact fit."""
        sample = self.sample
        check_memory(sample.backend, sample.dims, gram=sample.dims.suits_gram)
        layout = CoefLayout.of(sample.backend, sample, self.flat)
        penalty = read_penalty(layout, l1, l2, positive, standardize, bounds)
        if any(strength is not None and strength.ndim > 2 for strength in (penalty.l1, penalty.l2)):
            raise ValueError("l1 and l2 take leading axes only in xpfit.fit.")
        return penalty


def read_rows(
    backend: Backend, X: Any, y: Any, weights: Any, options: RowOptions, labels: Any = None
) -> Observations:
    features, intercept, missing, _, pads = options
    data, spec, flat = read_data(
        backend, X, y, weights, features, intercept, missing, labels, pads=pads
    )
    if flat and (name := name_of(y, "")) and is_frame(y):
        spec = replace(spec, targets=(str(name),))
    return Observations(Sample(data.precision, spec, bool(intercept), data), flat)


def read_stream(
    X: Any, y: Any, weights: Any, options: RowOptions, solver: Solver = SOLVERS["normal"]
) -> Observations:
    """Chunks, Dask or `Moments`. Their moments serve every solver but one that needs the rows."""
    features, intercept, missing, progress, _ = options
    intercept = check_flag("fit_intercept", intercept)
    if solver.is_descent or solver.needs == "rows":
        check_reiterable(X)
    if solver.needs != "rows":
        total = moments(
            X, y, features=features, sample_weight=weights, missing=missing, progress=progress
        )
        return summarised(total, intercept, X if solver.needs == "statistics" else None, missing)
    if isinstance(X, Moments):
        raise TypeError(
            f'{type(solver).__name__} needs the rows. Moments take solver="normal" or "batch".'
        )
    if is_dask(X):
        X, weights = Blocks(X, y, weights), None
    refuse_weights(weights)
    pieces, flat = checked_pieces(X, features, intercept, missing, solver.rows_per_step or 1)
    return Observations(Sample(pieces.precision, pieces.spec, intercept, pieces.source()), flat)


def summarised(total: Moments, intercept: bool, chunks: Any, missing: str) -> Observations:
    """A list of `chunks` can be read again, if their moments prove not to be accurate enough."""
    total = total if intercept else total._in_columns(total._spec.without_intercept())
    sample, summary, n_rows = total._sample(intercept), given(total._summary), total.count
    with sample.backend.full_precision():
        check_summarised_terms(sample, total._count_values)
        if not isinstance(chunks, (list, tuple)):
            return Observations(sample, total._flat, total)
        facts = n_rows, sample.dims.n_targets, summary.weight / n_rows, given(summary.stored_eps).mT
        pieces = Pieces(chunks, missing, sample.spec, sample.precision, *facts)
        if summary_is_smaller(n_rows, sample.spec.n_features):
            sample = sample._replace(data=pieces.unread(), summary=summary)
        else:
            sample = sample._replace(data=replace(pieces, batch_size=n_rows).first, summary=None)
    return Observations(sample, total._flat, total)


@contextmanager
def observe(
    caller: str,
    X: Any,
    y: Any,
    weights: Any,
    options: RowOptions,
    needs_rows: bool = False,
    labels: Any = None,
    live: tuple[Any, ...] | None = None,
) -> Iterator[Observations]:
    """One problem, in a scope of full precision.

    If `caller` has derivatives, `live` holds its other arguments that they may be taken in. If not,
    inputs that need them are refused.
    """
    if options.progress is not None:
        check_flag("progress", options.progress)
    if not is_in_memory(X, y):
        if needs_rows:
            raise TypeError(
                f"{caller} needs the rows in an array or a frame, not moments, chunks or Dask."
            )
        observed = read_stream(X, y, weights, options)
        with observed.sample.backend.full_precision():
            yield observed
        return
    backend = backend_of(X, y, weights, live)
    if live is None:
        refuse_live(backend, (), caller)
    with backend.full_precision():
        observed = read_rows(backend, X, y, weights, options, labels)
        refuse_stack(observed.sample.dataset, caller)
        if live is None:
            refuse_live(backend, observed.sample.dataset, caller)
        yield observed.on_one_device(caller) if needs_rows else observed
