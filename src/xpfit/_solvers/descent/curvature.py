"""The preconditioner that the descents without a learning rate share, from a sample of the rows."""

from __future__ import annotations

from xpfit._backend import kernel
from xpfit._linalg import preconditioner
from xpfit._linalg.preconditioner import Preconditioner
from xpfit._objective.problem import Problem
from xpfit._solvers.descent.sampling import RowSample, sample_rows
from xpfit._types import Array, given

#: With at most this many features, or rows, full rank costs little more than the largest low one.
_FULL_RANK, _LARGEST_RANK = 512, 256
#: Each direction of a low rank rests on at least this many sampled rows.
_ROWS_PER_DIRECTION = 3
#: So many rows for each feature tell every curvature within a factor of 1.4.
_ROWS_PER_FEATURE = 32
#: The sample has so many rows at least and at most, and fewer only to stay within so many values.
_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 512, 4096, 2**25


def preconditioner_size(n_features: int) -> int:
    """How many numbers the preconditioner may have."""
    return n_features * min(n_features, _FULL_RANK)


@kernel
def sample_of(problem: Problem) -> RowSample:
    """`problem` has its origin at the means."""
    n_features = problem.dims.n_features
    if problem.data is None:
        return RowSample(problem.operator.root(), problem.backend.full((1, 1), 1))
    count = min(max(_FEWEST_ROWS, _ROWS_PER_FEATURE * n_features), _MOST_ROWS)
    count = min(count, max(_ROWS_PER_DIRECTION, _MOST_VALUES // n_features))
    return sample_rows(problem.rows.without_targets(), problem.jacobi(), count)


@kernel
def from_gram(problem: Problem, gram: Array) -> Preconditioner:
    backend, l2 = problem.backend, problem.penalty.l2
    hessian = gram if l2 is None else backend.add_diagonal(gram, l2)
    return preconditioner.by_cholesky(backend, hessian, _floor(problem), problem.jacobi() > 0)


@kernel
def from_sample(problem: Problem, sample: RowSample) -> Preconditioner:
    backend = problem.backend
    # The sampled rows are among all rows, so the Gram matrix is at least this share of theirs.
    share = 1 / backend.max(sample.copies)
    if problem.dims.n_features > _FULL_RANK:
        return _of_low_rank(problem, sample.rows, share)
    rows = backend.upcast(sample.rows)
    found = from_gram(problem, rows.mT @ rows)
    return found._replace(least=share * given(found.least))


def _of_low_rank(problem: Problem, rows: Array, share: Array) -> Preconditioner:
    backend, xp, n_rows = problem.backend, problem.backend.xp, rows.shape[-2]
    scaling, l2 = problem.jacobi(), problem.penalty.l2
    l2 = 0 * scaling if l2 is None else l2
    rest = _floor(problem) + l2
    if n_rows == problem.dims.n_rows <= _FULL_RANK:
        low_rank = backend.upcast(rows)
    else:
        rank = max(1, min(_LARGEST_RANK, n_rows // _ROWS_PER_DIRECTION))
        low_rank = preconditioner.low_rank_part(backend, rows, scaling, rank)
        unexplained = backend.products.column_dots(rows, rows) - backend.sum(low_rank * low_rank)
        rest = rest + backend.at_least(unexplained.mT, 0.0)
    if problem.dims.is_wide:
        # In the penalty's own metric, steps stay in the span of the rows, as the minimum does.
        # In any other they would leave it, and only l2 would bring them back.
        multiple = backend.safe_divide(
            backend.sum(backend.safe_divide(rest, l2)), backend.count(l2 > 0)
        )
        rest = xp.where(l2 > 0, multiple * l2, rest)
    inverse_rest = xp.where(scaling > 0, backend.safe_divide(1.0, rest), 0.0)
    least = xp.min(xp.where(scaling > 0, l2 * inverse_rest, 1.0), axis=-2, keepdims=True)
    return preconditioner.by_woodbury(backend, low_rank, inverse_rest, xp.minimum(least, share))


def _floor(problem: Problem) -> Array:
    """Enough curvature that the rounding of a gradient is not taken for a flat direction."""
    share: float = problem.precision.eps ** (2 / 3) * problem.dims.n_features**0.5
    return share * problem.stats.var_x
