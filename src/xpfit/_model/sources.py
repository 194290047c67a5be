"""Whatever stands in the place of X, as a table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import backend_of
from xpfit._features.design import Design, Features
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.options import check_choice, check_flag
from xpfit._inputs.penalty import Layout, Penalty, read_penalty
from xpfit._model.keywords import Missing
from xpfit._rows.limits import check_memory
from xpfit._rows.read import read_data
from xpfit._rows.summary import Summary
from xpfit._rows.table import Table
from xpfit._rows.weights import log_weight_sum
from xpfit._solvers.terms import check_stand_in
from xpfit._streams.chunks import is_stream, moments_of_chunks
from xpfit._streams.dask import Blocks, is_dask
from xpfit._streams.moments import Moments, moments_of
from xpfit._streams.pieces import read_again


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
    if is_dask(X):
        return Blocks(X, y, sample_weight).moments(features, missing)
    if is_stream(X, y):
        refuse_weights(sample_weight)
        return moments_of_chunks(X, features, missing, progress)
    return moments_of(X, y, sample_weight, features, missing)


def refuse_weights(weights: Any) -> None:
    if weights is not None:
        raise ValueError(
            "With chunks, give the weights as the third item of each, not as sample_weight."
        )


def is_in_memory(X: Any, y: Any) -> bool:
    return type(X) is np.ndarray or not (isinstance(X, Moments) or is_dask(X) or is_stream(X, y))


class Source(NamedTuple):
    table: Table
    design: Design
    flat: bool
    #: What the rows were reduced to, if they came as chunks or moments.
    moments: Moments | None = None

    @property
    def summary(self) -> Summary | None:
        """What saves the first pass over a tall table whose rows can be read again."""
        table = self.table
        if self.moments is None or table.is_stand_in or not table.is_tall:
            return None
        return self.moments._summary

    def count(self) -> int:  # type: ignore[override]
        return self.table.count if self.moments is None else self.moments.count

    def nobs(self) -> Any:
        """The rows that count, of each member."""
        return self.table.present if self.moments is None else float(self.moments.count)

    def mean_weight(self) -> float:
        """Of the positive weights, as they were given."""
        if self.moments is not None:
            return self.moments.weight / self.moments.count
        return 1.0 if self.table.weights is None else float(self.table.mean_weight[0, 0])

    def log_weights(self) -> float:
        """The sum of the logarithms of the positive weights, scaled to average one."""
        return (
            log_weight_sum(self.table)
            if self.moments is None
            else self.moments._log_of_scaled_weights()
        )


def source_of(
    total: Moments, intercept: bool, chunks: Any = None, missing: str = "raise"
) -> Source:
    """A list of `chunks` can be read again, if their moments prove not to be accurate enough."""
    total = total if check_flag("fit_intercept", intercept) else total._without_intercept()
    table, design = total._stand_in(intercept), total._design
    with table.backend.full_precision():
        if isinstance(chunks, (list, tuple)):
            table = read_again(chunks, total, table, missing)
        check_stand_in(table, design, total._count_values)
    return Source(table, design, total._flat, total)


@contextmanager
def open_source(
    X: Any,
    y: Any,
    weights: Any,
    features: Any,
    intercept: bool,
    missing: Missing,
    progress: bool | None,
    caller: str,
    rows: bool = False,
    labels: Any = None,
    live: tuple[Any, ...] | None = None,
) -> Iterator[Source]:
    """One problem, in a scope of full precision.

    `rows` says that `caller` needs the rows themselves. If it has derivatives, `live` holds its
    other arguments that they may be taken in; if not, inputs that need them are refused.
    """
    if progress is not None:
        check_flag("progress", progress)
    if not is_in_memory(X, y):
        if rows:
            raise TypeError(
                f"xpfit.{caller} needs the rows in an array or a frame, not moments, chunks or Dask."
            )
        total = moments(
            X, y, features=features, sample_weight=weights, missing=missing, progress=progress
        )
        source = source_of(total, intercept, X, missing)
        with source.table.backend.full_precision():
            yield source
        return
    backend = backend_of(X, y, weights, live)
    if live is None:
        refuse_live(backend, (), f"xpfit.{caller}")
    with backend.full_precision():
        table, design, flat = read_data(
            backend, X, y, weights, features, intercept, missing, labels
        )
        if table.batch:
            raise ValueError(
                f"xpfit.{caller} takes one problem, but X has shape {tuple(table.X.shape)}. "
                "Only fit takes leading axes."
            )
        if live is None:
            refuse_live(backend, table, f"xpfit.{caller}")
        yield Source(table, design, flat)


def read_shared_penalty(
    source: Source, l1: Any, l2: Any, positive: bool, standardize: bool
) -> Penalty:
    """A penalty without leading axes."""
    table = source.table
    check_memory(table, table.width <= table.rows)
    layout = Layout((), table.width, table.y.shape[-1], source.flat)
    penalty = read_penalty(table.backend, table.X, layout, l1, l2, positive, standardize)
    if any(strength is not None and strength.ndim > 2 for strength in penalty[:2]):
        raise ValueError("l1 and l2 take leading axes only in xpfit.fit.")
    return penalty
