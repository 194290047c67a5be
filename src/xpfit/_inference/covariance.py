"""The covariance of the estimates, of each kind."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._inference import meat
from xpfit._inference.meat import Fitted
from xpfit._inputs.labels import read_labels
from xpfit._inputs.options import check_choice, check_count
from xpfit._types import Array

KINDS = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC")


class Covariance(NamedTuple):
    """In whitened coordinates."""

    #: The residual variance of each target, (1, k).
    variance: Array
    #: (k, d + 1, d + 1), or None for the residual variance times the identity.
    meat: Array | None
    #: The projection on directions whose error cannot be estimated, or None.
    unknown: Array | None
    n_samples: int
    #: Of the t distribution.
    freedom: int

    def of(self, backend: Backend, u: Array) -> Array:
        """The variance of each row of u, for each target."""
        xp, size = backend.xp, backend.sum(u * u, -1)
        if self.meat is None:
            return size * self.variance / self.n_samples
        variance = xp.abs(xp.sum((u @ self.meat) * u, axis=-1)).mT / self.n_samples
        if self.unknown is None:
            return variance
        is_unknown = backend.sum((u @ self.unknown) * u, -1) > math.sqrt(backend.accum_eps) * size
        return xp.where(is_unknown, math.nan, variance)


def check_kind(cov_type: str, groups: Any, maxlags: int | None) -> None:
    check_choice("cov_type", cov_type, KINDS)
    if (groups is None) == (cov_type == "cluster"):
        raise ValueError('groups and cov_type="cluster" go together: give both, or neither.')
    if maxlags is not None and (check_count("maxlags", maxlags, least=0) < 0 or cov_type != "HAC"):
        raise ValueError(f'maxlags is for cov_type="HAC", but cov_type is {cov_type!r}.')


def robust(
    model: Fitted, classical: Covariance, cov_type: str, groups: Any, maxlags: int | None
) -> Covariance:
    """With the small-sample corrections of statsmodels."""
    backend, rows = model.backend, model.rows
    *_, n_samples, freedom = classical
    spare = freedom or math.nan  # with no residual, there is nothing to estimate from
    if cov_type == "HAC":
        lags = _newey_west_lags(n_samples) if maxlags is None else int(maxlags)
        if maxlags is not None and lags >= n_samples:
            raise ValueError(f"maxlags must be below the {n_samples} rows, but is {maxlags}.")
        sums = meat.autocorrelated(model._replace(rows=rows.without_absent_rows()), lags)
        return classical._replace(meat=sums * (freedom / spare / n_samples))
    if cov_type == "cluster":
        present = rows.present_rows()
        labels, codes = read_labels(groups, "groups", rows.dims.n_rows, present)
        if len(labels) < 2:
            raise ValueError(
                "groups has one label only. Clustered errors need at least two clusters."
            )
        order = np.flatnonzero(present)[np.argsort(codes[present], kind="stable")]
        sums = meat.clustered(
            model._replace(rows=rows.subset(backend.from_host(order))), codes[order]
        )
        correction = len(labels) / (len(labels) - 1) * (n_samples - 1) / spare
        return classical._replace(meat=sums * (correction / n_samples), freedom=len(labels) - 1)
    sums, n_alone = meat.heteroskedastic(model, {"HC2": 1, "HC3": 2}.get(cov_type, 0))
    correction = (n_samples if cov_type == "HC1" else freedom) / spare
    unknown = meat.lone_rows(model) if backend.any(n_alone > 0) else None
    return classical._replace(meat=sums * (correction / n_samples), unknown=unknown)


def _newey_west_lags(n_samples: int) -> int:
    """Their rule of thumb, which is also the default of statsmodels."""
    return int(4 * (n_samples / 100) ** (2 / 9))
