"""The normal equations of several factors' effects, once those of the largest are eliminated.

With indicators D₁ for that factor and D₂ for all others, and weights W, what is left is

    S·v = b,    S = D₂ᵀWD₂ − Cᵀ·(D₁ᵀWD₁)⁻¹·C,    C = D₁ᵀWD₂.

S depends only on labels and weights, so it stays on the host. It is singular: a constant can move
between two factors, in each part of the panel that no row links to the rest. Of all solutions, this
gives that whose effects have a weighted mean of zero in each such part.

Conjugate gradients take a few steps where the levels are well mixed. Where they stall, the graph is
long and thin, and so S has a sparse factorisation, unless it also has a large dense core.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from xpfit._backend import HOST
from xpfit._linalg import conjugate
from xpfit._linalg.conjugate import Progress
from xpfit._types import HostArray

#: A residual within this many eps of the terms that made it is rounding, beside that of long sums.
_ROUNDINGS = 16
#: Among well-mixed levels each step adds about one to the trace. The steps have stalled once they add
#: this much on average, over at least a few.
_STALLED_TRACE, _TRIAL_STEPS = 2, 3
_MOST_STEPS = 20_000
#: To form the blocks of a factor with at most this many levels costs less than a few products.
_FEW_LEVELS = 32
#: For each row: the multiplications that may form S and factor it, and the values of the factor.
_PAIRS_PER_ROW, _WORK_PER_ROW, _FILL_PER_ROW = 200, 2000, 16
#: Below this many rows, those limits no longer shrink.
_FEWEST_ROWS = 500_000
#: This share of the diagonal keeps pivots from zero. A null direction's is then at most that share of
#: all the weight.
_SHIFT = 1e-13
_NULL_PIVOT = 100 * _SHIFT
#: Levels that touch this many times the root of all are factored last, as minimum degree would have it.
_DENSE_DEGREE = 10


class Solved(NamedTuple):
    effects: HostArray
    #: For each column, a bound on the squared error of the fitted values, and whether that is final.
    error: HostArray
    converged: HostArray


class Schur:
    def __init__(self, codes: list[HostArray], totals: list[HostArray], weights: HostArray) -> None:
        """The factors come in falling order of size. `totals` has the weight of each level."""
        self._n_rows, self._first_totals = len(weights), totals[0][:, None]
        self._totals = np.concatenate(totals[1:])[:, None]
        self._cuts = np.cumsum([len(one) for one in totals[1:-1]], dtype=int)
        #: The blocks of C.
        self._links = [
            _cross_table(codes[0], own, weights, (len(totals[0]), len(total)))
            for own, total in zip(codes[1:], totals[1:], strict=True)
        ]
        #: Those that each product with S reads. The blocks of all others are formed once.
        self._read = [link for link in self._links if link.shape[1] > _FEW_LEVELS]
        self._formed = _among(codes[1:], totals[1:], weights) - self._taken(of_read=False)
        self._precondition: Callable[[Any], Any] | None = None

    def _taken(self, of_read: bool) -> Any:
        """Cᵀ·(D₁ᵀWD₁)⁻¹·C: only its blocks among the links that are read, or only the others."""

        def block(row: int, column: int) -> Any:
            left, right = self._links[row], self._links[column]
            if (max(row, column) < len(self._read)) != of_read:
                return sparse.csr_array((left.shape[1], right.shape[1]))
            return sparse.csr_array(left.T @ (right * (1 / self._first_totals)))

        return _symmetric(block, len(self._links))

    def times(self, effects: HostArray) -> HostArray:
        product = self._formed @ effects
        if self._read:
            parts = zip(self._read, np.split(effects, self._cuts), strict=False)
            means = functools.reduce(operator.iadd, [link @ own for link, own in parts])
            means /= self._first_totals
            taken = np.concatenate([link.T @ means for link in self._read])
            product[: len(taken)] -= taken
        return self._balanced(product)

    def _balanced(self, sums: HostArray) -> HostArray:
        """Each factor's add up to zero, but for the rounding of long sums, which no step can remove."""
        each = zip(*[np.split(one, self._cuts) for one in (sums, self._totals)], strict=True)
        return np.concatenate(
            [own - totals * (HOST.sum(own) / totals.sum()) for own, totals in each]
        )

    def solve(
        self, right: HostArray, squares: HostArray, before: HostArray, eps: float, tolerance: float
    ) -> Solved:
        """`squares` are those of the columns whose sums are on the `right`.

        They carry a rounding of `eps` from `before` the first factor was taken out of them. Part of
        that lies in the null space of S, so steps that went on to remove it would diverge.
        """
        scaling: Any = 1 / self._totals
        rounding = eps * (_ROUNDINGS + self._totals.max() ** 0.5)

        def error(state: Progress) -> Any:
            return HOST.at_least(state.trace, 1.0) * HOST.sum(scaling * state.residual**2)

        def is_left(state: Progress) -> Any:
            terms = before + HOST.sum(self._totals * state.x**2)
            is_rounding = HOST.sum(scaling * state.residual**2) <= rounding**2 * terms
            unexplained = squares - HOST.sum(state.x * right)
            return ~is_rounding & (error(state) > tolerance**2 * unexplained)

        def has_stalled(state: Progress) -> bool:
            return HOST.any(state.trace > _STALLED_TRACE * max(state.n_steps, _TRIAL_STEPS))

        solve = functools.partial(conjugate.solve, HOST, self.times, self._balanced(right), scaling)
        if self._precondition is None:
            state = solve(lambda state: is_left(state) & (not has_stalled(state)), _MOST_STEPS)
            if not is_left(state).any():
                return Solved(state.x, error(state), ~is_left(state))
            self._precondition = self._by_factor() or self._by_diagonal()
        state = solve(  # until a direction is too flat to be told from rounding
            lambda state: is_left(state) & (state.trace * eps < 1), _MOST_STEPS, self._precondition
        )
        return Solved(self._centred(state.x), error(state), ~is_left(state))

    def _by_diagonal(self) -> Callable[[Any], Any]:
        taken = np.concatenate([(link * link).T @ (1 / self._first_totals) for link in self._links])
        diagonal = self._totals - taken
        # A level that is nested in the first factor's has only rounding there.
        diagonal = np.where(diagonal > _NULL_PIVOT * self._totals, diagonal, self._totals)
        return lambda residual: residual / diagonal

    def _by_factor(self) -> Callable[[Any], Any] | None:
        """None if it would take too long or fill too much, as the envelope of S shows beforehand."""
        n_rows = max(self._n_rows, _FEWEST_ROWS)
        lengths = sum(np.diff(link.indptr) for link in self._read if sparse.issparse(link))
        if np.sum(lengths**2.0) > _PAIRS_PER_ROW * n_rows:
            return None
        shift = sparse.diags_array(_SHIFT * self._totals[:, 0])
        matrix = (self._formed - self._taken(of_read=True) + shift).tocsr()
        order = _thin_order(matrix)
        matrix = matrix[order][:, order].tocsc()
        heights = _column_heights(matrix)
        if heights.sum() > _FILL_PER_ROW * n_rows or (heights**2).sum() > _WORK_PER_ROW * n_rows:
            return None
        # A pivot that grows with the shift marks a null direction, whose rounding its inverse would
        # magnify. Holding that level in place makes the matrix regular, and changes no fitted value.
        pivots, raised = [
            _factor(matrix, (share - _SHIFT) * self._totals[order, 0]).U.diagonal()
            for share in (_SHIFT, _NULL_PIVOT)
        ]
        is_null = raised > _NULL_PIVOT / _SHIFT / 2 * pivots
        factor = _factor(matrix, is_null * raised / _NULL_PIVOT)
        places = np.argsort(order)
        return lambda residual: factor.solve(residual[order])[places]

    def _centred(self, effects: HostArray) -> HostArray:
        """As steps that are preconditioned by the levels' weights leave them."""
        means = []
        each = [np.split(one, self._cuts) for one in (self._totals, effects)]
        for part, totals, own in zip(self._parts, *each, strict=True):
            sums = [HOST.add_at(one, part, part.max() + 1) for one in (totals * own, totals)]
            means.append(sums[0][part] / sums[1][part])
        return effects - np.concatenate(means)

    @functools.cached_property
    def _parts(self) -> list[HostArray]:
        """For each other factor, which of its levels the first one links."""
        parts = []
        for link in self._links:
            if not sparse.issparse(link) and link.all(axis=1).any():  # one level links them all
                parts.append(np.zeros(link.shape[1], np.intp))
                continue
            block = sparse.csr_array(link, copy=True)
            block.eliminate_zeros()
            size = sum(block.shape)
            starts = np.append(block.indptr, np.full(block.shape[1], block.nnz))
            graph = sparse.csr_array(
                (block.data, block.indices + block.shape[0], starts), (size, size)
            )
            parts.append(csgraph.connected_components(graph, directed=False)[1][block.shape[0] :])
        return parts


def _factor(matrix: Any, diagonal: HostArray) -> Any:
    """Of their sum, in the order of its rows."""
    matrix = matrix + sparse.diags_array(diagonal, format="csc")
    return linalg.splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})


def _cross_table(
    rows: HostArray, columns: HostArray, weights: HostArray, shape: tuple[int, int]
) -> Any:
    """The weight of each pair of levels: dense, unless that would be larger than the rows."""
    if (size := shape[0] * shape[1]) <= len(weights):
        return np.bincount(rows * shape[1] + columns, weights, size).reshape(shape)
    index = np.int32 if len(weights) < 2**31 else np.int64
    return sparse.csr_array((weights, (rows.astype(index), columns.astype(index))), shape)


def _among(codes: list[HostArray], totals: list[HostArray], weights: HostArray) -> Any:
    """D₂ᵀWD₂."""

    def block(row: int, column: int) -> Any:
        if row == column:
            return sparse.diags_array(totals[row])
        shape = len(totals[row]), len(totals[column])
        return sparse.csr_array(_cross_table(codes[row], codes[column], weights, shape))

    return _symmetric(block, len(codes))


def _symmetric(block: Callable[[int, int], Any], count: int) -> Any:
    """From its blocks on and above the diagonal."""
    blocks: Any = np.full((count, count), None)
    for row, column in itertools.combinations_with_replacement(range(count), 2):
        blocks[row, column] = block(row, column)
        blocks[column, row] = blocks[row, column].T
    return sparse.block_array(blocks, format="csr")


def _thin_order(matrix: Any) -> HostArray:
    """By reverse Cuthill-McKee, and then the levels that touch a great many."""
    is_dense = np.diff(matrix.indptr) > _DENSE_DEGREE * matrix.shape[0] ** 0.5
    thin = np.flatnonzero(~is_dense)
    if len(thin):
        thin = thin[csgraph.reverse_cuthill_mckee(matrix[thin][:, thin], symmetric_mode=True)]
    return np.concatenate([thin, np.flatnonzero(is_dense)])


def _column_heights(matrix: Any) -> HostArray:
    """At most so many entries has each column of its factor, which stays within its envelope."""
    size = matrix.shape[0]
    firsts = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
    return np.cumsum(np.bincount(firsts, minlength=size)) - np.arange(size, dtype=float)
