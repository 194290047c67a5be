"""Many targets that each lack other rows, fitted at once as a stack of problems that share X.

A gap is a weight of zero in its own problem. A call for each target would cost far more than its sums.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._backend.batches import count_per_block
from xpfit._data.coordinates import common_origin
from xpfit._data.dataset import Dataset
from xpfit._data.patterns import Patterns
from xpfit._data.spec import ModelSpec
from xpfit._data.weights import checked_weights
from xpfit._matrix import Dense
from xpfit._model.assembly import assemble
from xpfit._model.observations import RowOptions, observe
from xpfit._model.result import Fit
from xpfit._objective.read import sides
from xpfit._solvers import targets
from xpfit._solvers.base import Outcome, completed
from xpfit._solvers.pipeline import minimise
from xpfit._solvers.select import SOLVERS, read_solver
from xpfit._types import Array, HostArray, given

#: A set with more targets than this repays a call of its own.
_FEW_TARGETS = 4
#: On a short table it takes more: a call costs as much as a stack does for this many values of y.
_VALUES_PER_CALL = 2**14
#: Fewer sets do not repay a stack.
_FEWEST_SETS = 5
#: With more features, the sums of one target outweigh its call.
_MOST_FEATURES = 64
#: So many rows of each of a stack's problems fill a block.
_BLOCK_ROWS = 256
#: A stack copies its targets, so it has no more than fill this many blocks, or than half of X.
_COPIED_BLOCKS = 2
#: The other keywords of `fit` have no say in a stack, which is only planned where they do nothing.
_IDLE_KEYWORDS = ("solver", "init", "missing", "absorb")


def plan_stacks(
    patterns: Patterns, call: dict[str, Any]
) -> tuple[list[HostArray], list[HostArray]]:
    """The sets that keep a call of their own, and the targets of each stack."""
    backend, dims, (n_rows, n_features, *_) = patterns.backend, patterns.dims, patterns.dims
    few = max(_FEW_TARGETS, _VALUES_PER_CALL // n_rows)
    small = [own for own in patterns.sets if len(own) <= few]
    is_narrow = n_features <= min(n_rows, _MOST_FEATURES) and not dims.is_sparse
    if len(small) < _FEWEST_SETS or not is_narrow or not _is_plain(call):
        return patterns.sets, []
    stacked = np.concatenate(small)
    at_once = min(
        count_per_block(backend, _BLOCK_ROWS * (n_features + 1)),
        max(_COPIED_BLOCKS * count_per_block(backend, n_rows), n_features // 2 + _FEW_TARGETS),
    )
    stacks = np.array_split(stacked, math.ceil(len(stacked) / at_once))
    return [own for own in patterns.sets if len(own) > few], stacks


def _is_plain(call: dict[str, Any]) -> bool:
    """Whether it is an exact fit that has neither absorbed factors nor a stack of penalties."""
    is_exact = read_solver(call["solver"]) is SOLVERS["normal"]
    return (
        is_exact and call["absorb"] is None and max(np.ndim(call["l1"]), np.ndim(call["l2"])) <= 2
    )


def fit_stack(call: dict[str, Any]) -> Fit[Any]:
    """As one fit, whose `nobs` has an axis for the targets."""
    return _fit(**{name: value for name, value in call.items() if name not in _IDLE_KEYWORDS})


def _fit(
    X: Any,
    y: Array,
    *,
    l1: Any,
    l2: Any,
    positive: bool,
    standardize: bool,
    features: ModelSpec,
    sample_weight: Any,
    fit_intercept: bool,
    progress: bool | None,
    bounds: Any,
) -> Fit[Any]:
    xp = backend_of(y).xp
    is_gap, options = xp.isnan(y), RowOptions(features, fit_intercept, "drop", progress)
    y, live = xp.where(is_gap, 0.0, y), (l1, l2, sides(bounds))
    with observe("xpfit.fit", X, y, sample_weight, options, live=live) as observed:
        sample, backend = observed.sample, observed.sample.backend
        penalty = observed.read_penalty(l1, l2, positive, standardize, bounds)
        stack = _apart(sample.dataset, is_gap)
        solution, origins, penalty = minimise(
            sample._replace(data=stack), targets.columns_apart(penalty)
        )
        solution, origin = completed(backend, solution, stack.dims.batch), None
        if origins is not None:
            origin, (coef, centred) = common_origin(backend, origins), solution.params
            centred = centred + (origin - origins) @ coef
            solution = solution._replace(params=solution.params._replace(centred_intercept=centred))
        outcome = Outcome(
            targets.together(backend, solution), origin, targets.columns_together(penalty)
        )
        counts: Any = stack.n_samples
        nobs = backend.cast(counts[:, 0, 0], backend.index_dtype)
        return replace(assemble(observed, outcome), nobs=nobs)


def _apart(data: Dataset, is_gap: Array) -> Dataset:
    """With a problem for each target."""
    backend, (n_rows, _, n_targets, *_) = data.backend, data.dims

    def in_turn(columns: Array) -> Array:
        """A copy, in which each problem's rows lie together."""
        return backend.xp.reshape(backend.xp.reshape(columns.mT, (-1,)), (n_targets, n_rows, 1))

    y, weights = in_turn(given(data.y).to_dense(backend)), in_turn(~is_gap)
    if data.weights is not None:
        weights = backend.xp.where(weights, backend.upcast(data.weights.values), 0.0)
    stack = replace(data, y=Dense(y), weights=None)
    return replace(stack, weights=checked_weights(stack, weights))
