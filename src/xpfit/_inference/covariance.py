"""The covariance of the estimates, of each kind."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from xpfit._backend import Backend
from xpfit._inference import meat
from xpfit._inference.meat import Fitted
from xpfit._inputs.factors import Name, called
from xpfit._inputs.keys import combined
from xpfit._inputs.labels import read_labels
from xpfit._inputs.options import check_choice, check_count
from xpfit._types import Array, HostArray, given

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

    @property
    def relative_meat(self) -> Array:
        """Over the residual variance."""
        return given(self.meat) / self.variance.mT[:, :, None]

    def of(self, backend: Backend, u: Array) -> Array:
        """The variance of each row of u, for each target."""
        xp, classical = backend.xp, backend.sum(u * u, -1) * self.variance
        if self.meat is None:
            return classical / self.n_samples
        variance = xp.sum((u @ self.meat) * u, axis=-1).mT
        # Two-way clusters subtract, which may leave less than zero by more than rounding.
        is_negative = variance < -math.sqrt(backend.accum_eps) * classical
        is_void = is_negative | self.is_unknown(backend, u)
        return xp.where(is_void, math.nan, xp.abs(variance) / self.n_samples)

    def is_unknown(self, backend: Backend, u: Array) -> Array:
        """Whether the error of each row of u cannot be estimated."""
        size = backend.sum(u * u, -1)
        if self.unknown is None:
            return backend.xp.zeros_like(size, dtype=backend.xp.bool)
        return backend.sum((u @ self.unknown) * u, -1) > math.sqrt(backend.accum_eps) * size


def check_kind(cov_type: str, groups: Any, maxlags: int | None) -> None:
    check_choice("cov_type", cov_type, KINDS)
    if (groups is None) == (cov_type == "cluster"):
        raise ValueError('groups and cov_type="cluster" go together: give both, or neither.')
    if maxlags is not None and (check_count("maxlags", maxlags, least=0) < 0 or cov_type != "HAC"):
        raise ValueError(f'maxlags is for cov_type="HAC", but cov_type is {cov_type!r}.')


def robust(model: Fitted, classical: Covariance, cov_type: str) -> Covariance:
    """White's. This and the others have the small-sample corrections of statsmodels."""
    backend, (*_, n_samples, freedom) = model.backend, classical
    power, unknown = {"HC2": 1, "HC3": 2}.get(cov_type, 0), None
    if model.by_gram:
        sums = meat.heteroskedastic_by_gram(model)
    else:
        sums, n_alone = meat.heteroskedastic(model, power)
        unknown = meat.lone_rows(model) if backend.any(n_alone > 0) else None
    correction = (n_samples if cov_type == "HC1" else freedom) / _spare(classical)
    return classical._replace(meat=sums * (correction / n_samples), unknown=unknown)


def autocorrelated(model: Fitted, classical: Covariance, lags: int) -> Covariance:
    sums = meat.autocorrelated(model._replace(data=model.data.without_absent_rows()), lags)
    correction = classical.freedom / _spare(classical)
    return classical._replace(meat=sums * (correction / classical.n_samples))


def clustered(model: Fitted, classical: Covariance, keys: list[HostArray]) -> Covariance:
    """`keys` are from `read_clusters`. Two add up, less the clusters that they form together."""
    backend, rows, n_samples = model.backend, model.data, classical.n_samples
    present = np.flatnonzero(rows.present_rows())

    def one_way(codes: HostArray) -> Array:
        order, count = np.argsort(codes, kind="stable"), int(codes.max()) + 1
        in_order = model._replace(data=rows.subset(backend.from_host(present[order])))
        correction = count / (count - 1) * (n_samples - 1) / _spare(classical)
        return meat.clustered(in_order, codes[order]) * (correction / n_samples)

    sums = one_way(keys[0])
    if len(keys) == 2:
        sums = sums + one_way(keys[1]) - one_way(combined(keys))
    n_clusters = min(int(codes.max()) + 1 for codes in keys)
    return classical._replace(meat=sums, freedom=n_clusters - 1)


def read_clusters(keys: dict[Name, Any], present: HostArray) -> list[HostArray]:
    """For each key, the codes of the rows that are present."""
    if len(keys) > 2:
        raise ValueError(
            f"groups has {len(keys)} keys, but errors can be clustered by two at most."
        )
    codes = [
        read_labels(one, called("groups", keys, name), len(present), present)[1][present]
        for name, one in keys.items()
    ]
    if not all(one.any() for one in codes):
        raise ValueError("groups has one label only. Clustered errors need at least two clusters.")
    return codes


def _spare(classical: Covariance) -> float:
    """With no residual, there is nothing to estimate from."""
    return classical.freedom or math.nan


def read_lags(maxlags: int | None, n_samples: int) -> int:
    """By default Newey and West's rule of thumb, as in statsmodels."""
    if maxlags is None:
        return int(4 * (n_samples / 100) ** (2 / 9))
    if maxlags >= n_samples:
        raise ValueError(f"maxlags must be below the {n_samples} rows, but is {maxlags}.")
    return int(maxlags)
