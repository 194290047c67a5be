"""Many targets that each lack other rows, fitted at once as a stack of problems that share X.

A gap is a weight of zero in its own problem. A call for each target would cost far more than its sums.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from xpfit._backend.batches import count_per_block
from xpfit._data.dataset import Dataset
from xpfit._data.patterns import Patterns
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

#: A set repays a call of its own if it has more targets than this, and more values than this.
_FEW_TARGETS, _FEW_VALUES = 4, 2**14
#: Fewer sets do not repay a stack.
_FEWEST_SETS = 5
#: With more features, the sums of one target outweigh its call.
_MOST_FEATURES = 64
#: So many rows of each of a stack's problems fill a block.
_BLOCK_ROWS = 256


def plan_stacks(
    patterns: Patterns, call: dict[str, Any]
) -> tuple[list[HostArray], list[HostArray]]:
    """The sets that keep a call of their own, and the targets of each stack."""
    n_rows, n_features, *_ = patterns.dims
    few = max(_FEW_TARGETS, _FEW_VALUES // n_rows)
    small = [own for own in patterns.sets if len(own) <= few]
    if len(small) < _FEWEST_SETS or n_features > min(n_rows, _MOST_FEATURES) or not _is_plain(call):
        return patterns.sets, []
    stacked = np.concatenate(small)
    at_once = count_per_block(patterns.backend, _BLOCK_ROWS * (n_features + 1))
    stacks = np.array_split(stacked, math.ceil(len(stacked) / at_once))
    return [own for own in patterns.sets if len(own) > few], stacks


def _is_plain(call: dict[str, Any]) -> bool:
    """Whether it is an exact fit that has neither absorbed factors nor a stack of penalties."""
    is_exact = read_solver(call["solver"]) is SOLVERS["normal"]
    return (
        is_exact and call["absorb"] is None and max(np.ndim(call["l1"]), np.ndim(call["l2"])) <= 2
    )


def fit_stack(patterns: Patterns, call: dict[str, Any]) -> Fit[Any]:
    """As one fit, whose `nobs` has an axis for the targets."""
    xp, l1, l2, bounds = patterns.backend.xp, call["l1"], call["l2"], call["bounds"]
    is_gap = xp.isnan(call["y"])
    rows = call["X"], xp.where(is_gap, 0.0, call["y"]), call["sample_weight"]
    options = RowOptions(call["features"], call["fit_intercept"], "drop", call["progress"])
    with observe("xpfit.fit", *rows, options, live=(l1, l2, sides(bounds))) as observed:
        sample, backend = observed.sample, observed.sample.backend
        penalty = observed.read_penalty(l1, l2, call["positive"], call["standardize"], bounds)
        stack = _apart(sample.dataset.densely(), is_gap)
        solution, origins, penalty = minimise(
            sample._replace(data=stack), targets.columns_apart(penalty)
        )
        solution, origin = completed(backend, solution, stack.dims.batch), None
        if origins is not None:  # the first serves for all
            origin, (coef, centred) = origins[0, ...], solution.params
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
