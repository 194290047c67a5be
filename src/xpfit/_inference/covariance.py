"""The covariance of the estimates, of each kind."""

from __future__ import annotations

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
    meat: Array
    #: The projection on directions whose error cannot be estimated, or None.
    unknown: Array
    rows: int
    #: Of the t distribution.
    freedom: int

    def of(self, backend: Backend, u: Array) -> Array:
        """The variance of each row of u, for each target."""
        xp, size = backend.xp, backend.sum(u * u, -1)
        if self.meat is None:
            return size * self.variance / self.rows
        variance = xp.abs(xp.sum((u @ self.meat) * u, axis=-1)).mT / self.rows
        if self.unknown is None:
            return variance
        return xp.where(
            backend.sum((u @ self.unknown) * u, -1) > backend.eps(u.dtype) ** 0.5 * size,
            xp.nan,
            variance,
        )


def check_kind(cov_type: str, groups: Any, maxlags: int | None) -> None:
    check_choice("cov_type", cov_type, KINDS)
    if (groups is None) == (cov_type == "cluster"):
        raise ValueError('groups and cov_type="cluster" go together: give both, or neither.')
    if maxlags is not None and (check_count("maxlags", maxlags, least=0) < 0 or cov_type != "HAC"):
        raise ValueError(f'maxlags is for cov_type="HAC", but cov_type is {cov_type!r}.')


def estimate(
    model: Fitted, classical: Covariance, cov_type: str, groups: Any, maxlags: int | None
) -> Covariance:
    if cov_type == "nonrobust":
        return classical
    backend, table, (_, _, _, rows, freedom) = model.backend, model.table, classical
    spare = freedom or np.nan  # with no residual, there is nothing to estimate from
    if cov_type == "HAC":
        lags = int(4 * (rows / 100) ** (2 / 9)) if maxlags is None else int(maxlags)
        if maxlags is not None and lags >= rows:
            raise ValueError(f"maxlags must be below the {rows} rows, but is {maxlags}.")
        if table.masked:
            model = model._replace(
                table=table.subset(backend.from_host(np.flatnonzero(table.present_rows())))
            )
        return classical._replace(meat=meat.autocorrelated(model, lags) * (freedom / spare / rows))
    if cov_type == "cluster":
        present = table.present_rows()
        labels, codes = read_labels(groups, "groups", table.rows, present)
        if len(labels) < 2:
            raise ValueError(
                "groups has one label only. Clustered errors need at least two clusters."
            )
        order = np.flatnonzero(present)[np.argsort(codes[present], kind="stable")]
        sums = meat.clustered(
            model._replace(table=table.subset(backend.from_host(order))), codes[order]
        )
        correction = len(labels) / (len(labels) - 1) * (rows - 1) / spare
        return classical._replace(meat=sums * (correction / rows), freedom=len(labels) - 1)
    sums, alone = meat.heteroskedastic(model, {"HC2": 1, "HC3": 2}.get(cov_type, 0))
    correction = (rows if cov_type == "HC1" else freedom) / spare
    return classical._replace(
        meat=sums * (correction / rows),
        unknown=meat.lone_rows(model) if backend.any(alone > 0) else None,
    )
