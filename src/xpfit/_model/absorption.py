"""A fit with absorbed factors: of the columns within their levels, from which the effects follow."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._data.faults import refuse_stack
from xpfit._data.spec import ModelSpec
from xpfit._errors import warn, warn_unconverged
from xpfit._inputs.arrays import refuse_live
from xpfit._inputs.factors import read_factors, split_factors, with_gaps
from xpfit._inputs.options import check_flag
from xpfit._model.assembly import assemble
from xpfit._model.observations import Observations, RowOptions, is_in_memory, read_rows
from xpfit._model.result import Fit
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.base import Outcome
from xpfit._solvers.lost_terms import check_terms
from xpfit._stats.sample import Sample
from xpfit._stats.statistics import Statistics
from xpfit._stats.within import Within, within
from xpfit._types import Array, HostArray, given

_CALLER = "A fit with absorb="


class Absorption(NamedTuple):
    #: The rows as they were given, and their statistics.
    original: Observations
    stats: Statistics
    codes: list[HostArray]
    within: Within
    has_intercept: bool

    @property
    def observed(self) -> Observations:
        """What a solver is given. Its terms are plain columns by now."""
        data = self.within.data
        return Observations(
            Sample.of(data, ModelSpec(data.dims.n_features), False), self.original.flat
        )

    @property
    def explained(self) -> list[str]:
        return list(itertools.compress(self.original.sample.spec.names, self.within.is_explained))

    def on_given_columns(self, penalty: Penalty) -> Penalty:
        """`standardize` goes by the columns as they were given."""
        backend = self.original.sample.backend
        refuse_live(backend, penalty, _CALLER)
        is_free = self.within.is_explained
        for strength in (penalty.l1, penalty.l2):
            if strength is not None and is_free.any():
                is_free = is_free & (backend.to_host(strength).min(axis=-1) == 0)
        if is_free.any() and not self.original.sample.spec.is_constant:
            names = [self.original.sample.spec.names[at] for at in np.unique(is_free.nonzero()[-1])]
            warn(
                f"The absorbed factors explain {names}, whose coefficients are therefore not "
                f"identified, and are set to zero{', or the nearest bound' * penalty.is_bounded}."
            )
        if not penalty.standardize:
            return penalty
        deviations = self.stats.std(backend) * self.stats.coordinates.x_unit
        return penalty.times(deviations)._replace(standardize=False)

    def assemble(self, outcome: Outcome, nobs: int | None = None) -> Fit[Any]:
        """With an intercept, each factor's effects have a weighted mean of zero."""
        backend, coordinates, solution = (
            self.original.sample.backend,
            self.stats.coordinates,
            outcome[0],
        )
        coef, n_features = solution.params.coef, self.within.data.dims.n_features
        origin = (given(coordinates.x_shift).mT * coordinates.x_unit).mT
        centred = given(coordinates.y_shift) * coordinates.y_unit
        effects: list[Array] = []
        for table, totals in zip(self.within.effects, self.within.totals, strict=True):
            own = table[:, n_features:] - table[:, :n_features] @ coef
            mean = totals.mT @ own / backend.sum(totals)
            centred, effects = centred + mean, [*effects, own - mean]
        intercept = centred - origin @ coef
        if not self.has_intercept:
            effects[0], centred, intercept = effects[0] + intercept, 0 * centred, 0 * intercept
        converged = solution.converged
        if not self.within.converged:
            converged = backend.xp.zeros_like(intercept[..., :1]) > 0
        solution = solution._replace(
            params=solution.params._replace(centred_intercept=centred),
            intercept=intercept,
            converged=converged,
            iterates=None,
        )
        outcome = Outcome(solution, origin if self.has_intercept else None, outcome.penalty)
        counts = None if nobs is None else backend.full((1, 1), nobs)
        return assemble(self.original, outcome, counts, effects=backend.xp.concat(effects, axis=-2))


def absorb_factors(
    backend: Backend,
    X: Any,
    y: Any,
    weights: Any,
    options: RowOptions,
    absorb: Any,
    groups: Any = None,
) -> Absorption:
    """Rows that lack a label, also among the `groups`, count as those with a missing value."""
    refuse_live(backend, (), _CALLER)
    columns, gaps = split_factors(absorb, X=X, y=y, sample_weight=weights), None
    if options.missing == "drop":
        labelled = [*columns.values(), *[groups] * (groups is not None)]
        gaps = with_gaps(labelled)
    has_intercept = check_flag("fit_intercept", options.intercept)
    observed = read_rows(backend, X, y, weights, options._replace(intercept=True, pads=False), gaps)
    observed = observed.on_one_device(_CALLER)
    sample, data = observed.sample, observed.sample.dataset
    refuse_stack(data, _CALLER)
    refuse_live(backend, data, _CALLER)
    factors, codes = read_factors(columns, data.present_rows())
    stats = sample.statistics(gram=False)
    check_terms(Problem(sample.precision, stats, Penalty(), data), sample.spec)
    found = within(data, stats, codes)
    if not found.converged:
        warn_unconverged(
            "The effects of the absorbed factors have not converged: their levels are too weakly "
            "linked. Merge levels, or leave a factor out."
        )
    observed = observed._replace(
        sample=sample._replace(spec=replace(sample.spec, absorbed=factors))
    )
    return Absorption(observed, stats, codes, found, has_intercept)


def require_rows(X: Any, y: Any) -> None:
    if not is_in_memory(X, y):
        raise TypeError(
            "absorb= needs the rows in an array or a frame, not moments, chunks or Dask."
        )
