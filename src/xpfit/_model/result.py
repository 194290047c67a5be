"""The result of a fit."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import numpy as np

from xpfit import _storage
from xpfit._backend import HOST, Backend, backend_of, is_array, kernel
from xpfit._backend.pytrees import register_pytree
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._model import scoring
from xpfit._model.scoring import Anchor, Model
from xpfit._model.tables import Report, shown
from xpfit._rows.table import Table
from xpfit._solvers.problem import Outcome
from xpfit._streams.dask import is_dask, map_rows
from xpfit._types import A, Array


class Extras(NamedTuple):
    """Arrays that only the methods of a `Fit` need."""

    #: A point near the middle of the training rows, and the prediction there. Measured from it,
    #: predictions keep their digits even where the intercept is huge.
    origin: Array
    level: Array
    #: The coefficients and intercept that `level` belongs to, in case the public ones are replaced.
    coef: Array
    intercept: Array
    l1: Array
    l2: Array


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Generic[A]):
    """A fitted linear model. Its arrays are of the library and on the device of the X it was given.

    Attributes
    ----------
    coef
        (..., d), or (..., d, k) for k targets: the inputs first, then the feature terms.
    intercept
        (...), or (..., k). Zero if none was fitted.
    rank
        How many directions of coef the data and the penalty determine. With l1 or `positive`,
        how many are not zero, for the sparsest target. None for a descent.
    cost_history
        (..., epochs): J on all rows after each epoch, summed over the targets.
    n_iter
        Epochs taken, or rounds of the lasso solver.
    converged
        Whether the solver's stopping rule is met.
    nobs
        The rows that counted: those of positive weight that were not dropped. None if the fit was
        loaded from a file that does not say.
    """

    coef: A
    intercept: A
    rank: A | None
    cost_history: A
    n_iter: A
    converged: A
    _extras: Extras
    _design: Design
    #: Whether y came without an axis for its targets.
    _flat: bool
    nobs: A | None = None

    @property
    def feature_names(self) -> list[str]:
        """One name per coefficient."""
        return self._design.names

    def predict(self, X: Any) -> Any:
        """h(x) for each row, shaped like the y that was fitted, in the library of this X."""
        if is_dask(X):
            return self._predict_lazily(X)
        values = scoring.predict(self._model(), X)
        return values[..., 0] if self._flat else values

    def cost(self, X: Any, y: Any, sample_weight: Any = None, missing: str = "raise") -> Any:
        """J on these rows, with the fit's penalties, summed over the targets."""
        return scoring.cost(self._model(), X, y, sample_weight, missing)

    def score(self, X: Any, y: Any, sample_weight: Any = None, missing: str = "raise") -> Any:
        """R² on these rows, averaged over the targets."""
        return scoring.score(self._model(), X, y, sample_weight, missing)

    def __getitem__(self, index: Any) -> Fit[A]:
        """Members of a batched fit, by an index into its first axis."""
        batch = tuple(self.converged.shape)
        if not batch:
            raise TypeError("This Fit is of one problem, so it has no members to index.")
        backend = backend_of(self.coef)
        if isinstance(index, numbers.Integral):
            index = range(batch[0])[int(index)]

        def member(array: Array) -> Array:
            return backend.public(array[index, ...])

        arrays, rest = _flatten(replace(self, _extras=backend.for_each_member(self._extras, batch)))
        return _unflatten(rest, map(member, arrays))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npz file, which `xpfit.load` reads back with NumPy arrays."""
        arrays = dict(zip(_ARRAYS, _arrays(self), strict=True))
        _storage.write(path, "fit", self._design, {"flat": self._flat}, arrays)

    def __repr__(self) -> str:
        backend, coef = backend_of(self.coef, self._model()), self._model().coef
        kind = f"{backend.name} {str(coef.dtype).rpartition('.')[2]}"
        if backend.traced or coef.ndim > 2:
            return f"Fit(coef of shape {tuple(self.coef.shape)}, {kind})"
        values = np.vstack([backend.to_host(self.intercept).reshape(1, -1), backend.to_host(coef)])
        names, targets = ["intercept", *self.feature_names], shown(values.shape[1], 6)
        rows = [
            [
                "…" if at is None else names[at],
                *["…" if at is None or k is None else f"{values[at, k]:.6g}" for k in targets],
            ]
            for at in shown(len(names), 16)
        ]
        how = f"{int(self.n_iter)} epochs" if self.rank is None else f"rank {int(self.rank)}"  # type: ignore[call-overload]
        how += "" if self.converged else ", not converged"
        title = f"Fit: {len(names) - 1} features, {how}, {kind}"
        header = [
            "",
            *(
                ["coef"]
                if self._flat
                else ["…" if k is None else self._design.target_name(k) for k in targets]
            ),
        ]
        return Report(title, header, rows).text()

    def _predict_lazily(self, X: Any) -> Any:
        if self.converged.shape:
            raise ValueError("A batched fit cannot predict on Dask data. Index one of its members.")
        if hasattr(X, "dtype"):  # an array of the wrong width fails now, not when it is computed
            self.predict(np.empty((0, *X.shape[1:])))
        dtype = np.result_type(
            backend_of(self.coef).to_host(self.coef), getattr(X, "dtype", float), np.float32
        )
        return map_rows(
            X, lambda block: self.predict(block).astype(dtype), tuple(self.coef.shape[1:]), dtype
        )

    def _model(self) -> Model:
        coef: Array = self.coef
        intercept: Array = self.intercept
        if self._flat:
            coef, intercept = coef[..., None], intercept[..., None]
        origin, level, *fitted, l1, l2 = self._extras
        anchor = None if origin is None else Anchor(origin, level, *fitted)
        return Model(coef, intercept[..., None, :], anchor, Penalty(l1, l2), self._design)


#: As saved files name them.
_ARRAYS = (
    "coef",
    "intercept",
    "rank",
    "cost_history",
    "n_iter",
    "converged",
    *("origin", "level", "fitted_coef", "fitted_intercept", "l1", "l2"),
    "nobs",
)


def _arrays(fit: Fit[Any]) -> list[Array]:
    return [
        fit.coef,
        fit.intercept,
        fit.rank,
        fit.cost_history,
        fit.n_iter,
        fit.converged,
        *fit._extras,
        fit.nobs,
    ]


def restore_fit(facts: dict[str, Any], design: Design, arrays: dict[str, Array]) -> Fit[Any]:
    fit = _unflatten(
        ([name in arrays for name in _ARRAYS], design, facts["flat"]),
        [HOST.public(arrays[name]) for name in _ARRAYS if name in arrays],
    )
    model = fit._model()
    if (
        model.coef.shape[-2] != design.width
        or model.intercept.shape[-1] != model.coef.shape[-1]
        or not all(name in arrays for name in _ARRAYS[3:6])
    ):
        raise ValueError("The arrays do not match the design.")
    return fit


def _flatten(fit: Fit[Any]) -> tuple[list[Array], Any]:
    arrays = _arrays(fit)
    # PyTorch would take None for an array.
    present = tuple([array is not None for array in arrays])
    return [array for array in arrays if array is not None], (present, fit._design, fit._flat)


def _unflatten(rest: Any, arrays: Any) -> Fit[Any]:
    (present, design, flat), remaining = rest, iter(arrays)
    coef, intercept, rank, history, steps, converged, *extras, nobs = [
        next(remaining) if one else None for one in present
    ]
    return Fit(
        coef, intercept, rank, history, steps, converged, Extras(*extras), design, flat, nobs
    )


register_pytree(Fit, _flatten, _unflatten)


def assemble(
    table: Table, design: Design, flat: bool, outcome: Outcome, nobs: Any, gaps: bool = False
) -> Fit[Any]:
    """`nobs` is a number, or (..., 1, 1). `gaps` says that some members are meant to be NaN."""
    backend, solution, penalty = table.backend, outcome.solution, outcome.penalty
    coef, intercept, rank, history, steps, converged, nobs, *matrices = _public_arrays(
        backend, solution, nobs, table.precision, flat
    )
    doubtful = not gaps and not backend.traced and solution.converged is not None
    if doubtful and not backend.all(converged) and not backend.all(backend.xp.isfinite(coef)):
        raise ValueError(
            f"The coefficients are beyond the range of {table.precision_name}. Rescale X or y."
        )
    origin, level = outcome.origin, solution.plane.level
    extras = Extras(origin, level, matrices[0], matrices[1], penalty.l1, penalty.l2)
    return Fit(coef, intercept, rank, history, steps, converged, extras, design, flat, nobs)


@kernel
def _public_arrays(
    backend: Backend, solution: Any, nobs: Any, precision: Any, flat: bool
) -> tuple[Array, ...]:
    xp, coef = backend.xp, backend.cast(solution.plane.coef, precision)
    batch = tuple(coef.shape[:-2])

    def per_member(value: Array, default: Any, dtype: Any) -> Array:
        if value is None or not is_array(value):
            return backend.filled(batch, default if value is None else int(value), dtype)
        value = backend.cast(value[..., 0, 0] if value.ndim else value, dtype)
        return xp.broadcast_to(value, batch) if batch else backend.public(value)

    history = backend.full((*batch, 0), 0, precision)
    if solution.history is not None:
        history = backend.cast(solution.history[..., 0, :], precision)
    intercept = backend.cast(solution.intercept, precision)
    return (
        coef[..., 0] if flat else coef,
        backend.public(intercept[..., 0, 0]) if flat else intercept[..., 0, :],
        None if solution.rank is None else per_member(solution.rank, 0, backend.integer),
        history,
        per_member(solution.steps, 0, backend.integer),
        per_member(solution.converged, True, xp.bool),
        per_member(nobs, 0, backend.integer),
        coef,
        intercept,
    )
