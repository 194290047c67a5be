"""Reading chunks and Dask blocks: once for their `Moments`, or once to be read again."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from xpfit._backend import backend_of
from xpfit._data.alignment import unite
from xpfit._data.chunks import in_chunk, numbered, read_chunk, refuse_weights
from xpfit._data.dask import Blocks, is_dask
from xpfit._data.limits import check_memory
from xpfit._data.pieces import Pieces
from xpfit._data.read import Read
from xpfit._data.weights import log_weight_sum
from xpfit._stats.distinct import least_values
from xpfit._stats.moments import Moments, add_up, check_alike, polynomials
from xpfit._stats.statistics import compute_statistics
from xpfit._stats.summarise import summarise

#: A merge costs d³, so short chunks wait until their rows are this many times d, plus a few.
_WAITING_TRIANGLES, _WAITING_ROWS = 3, 16


def moments_of(X: Any, y: Any, weights: Any, features: Any, missing: str) -> Moments:
    with backend_of(X).full_precision():
        read = read_chunk(X, y, weights, features, missing)
        if read is None:
            return Moments()
        data, spec, flat = read
        check_memory(data.backend, data.dims, gram=not data.dims.is_wide)
        count, is_double = data.count(), data.precision.name == "float64"
        log_weights = log_weight_sum(data) + count * math.log(data.mean_weight())
        summary = summarise(data, spec)
        values = tuple(least_values(data, term) for term in polynomials(spec))
        return Moments(count, summary, spec, flat, is_double, log_weights, values)


def moments_of_stream(
    X: Any,
    y: Any,
    weights: Any,
    features: Any,
    missing: str,
    progress: bool | None,
    groups: int = 1,
) -> list[Moments]:
    """Of chunks or Dask blocks. Chunk i counts in group i % groups, so few chunks give fewer groups."""
    if is_dask(X):
        of_block = functools.partial(moments_of, features=features, missing=missing)
        return Blocks(X, y, weights).reduce(of_block, add_up, groups)
    refuse_weights(weights)
    pending: dict[int, list[Moments]] = {}
    earlier = None
    for number, chunk in numbered(X, progress):
        waiting = pending.setdefault(number % groups, [])
        with in_chunk(number):
            part = moments_of(*chunk, features, missing)
            if not part.count:
                continue
            check_alike(earlier := earlier or part, part)
        waiting.append(part)
        n_features = part._spec.n_features
        n_rows = sum(min(one.count, n_features) + 1 for one in waiting)
        if n_rows > _WAITING_TRIANGLES * n_features + _WAITING_ROWS:
            waiting[:] = [add_up(waiting)]
    return [add_up(waiting) for waiting in pending.values()]


def checked_pieces(
    chunks: Iterable[Any], features: Any, intercept: bool, missing: str, batch_size: int
) -> tuple[Pieces, bool]:
    """For a solver that needs the rows, after a pass that checks and counts them. Also `flat`."""
    seen: Read | None = None
    n_rows, weight, is_weighted = 0, 0.0, False
    for number, chunk in numbered(chunks):
        with in_chunk(number):
            if (read := read_chunk(*chunk, features, missing)) is None:
                continue
            data = read.data
            with data.backend.full_precision():
                compute_statistics(data, read.spec, intercept=True, gram=False)
            seen = _united(seen or read, read)
        n_rows = n_rows + data.count()
        is_weighted = is_weighted or data.weights is not None
        weight += data.count() * data.mean_weight()
    if seen is None:
        raise ValueError("The chunks hold no rows.")
    data, backend, precision = seen.data, seen.data.backend, seen.data.precision
    if not data.has_integer_targets:  # a small chunk was upcast, but the pieces are large
        precision = precision._replace(working=backend.working_dtype(precision.result))
    spec = seen.spec if intercept else seen.spec.without_intercept()
    mean_weight = backend.full((1, 1), weight / n_rows) if is_weighted else None
    facts = n_rows, data.dims.n_targets, mean_weight
    return Pieces(chunks, missing, spec, precision, *facts, batch_size=batch_size), seen.flat


def _united(earlier: Read, read: Read) -> Read:
    """A chunk of the widest type so far, with the columns of all."""
    if len({(one.data.backend.name, one.data.dims.n_targets) for one in (earlier, read)}) > 1:
        raise ValueError("Its library, or its number of targets, is not that of the first chunk.")
    widest = read.data if read.data.precision.name == "float64" else earlier.data
    return Read(widest, unite(earlier.spec, read.spec), earlier.flat)
