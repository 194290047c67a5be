"""The result of a fit."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from xpfit._backend import Backend, backend_of, kernel, map_arrays
from xpfit._backend.pytrees import register_pytree
from xpfit._features.design import Design
from xpfit._inputs.penalty import Penalty
from xpfit._model import scoring
from xpfit._model.scoring import Anchor, Model
from xpfit._rows.table import Table
from xpfit._solvers.problem import Outcome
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
        how many coefficients are not zero. None for a descent.
    cost_history
        (..., epochs): J on all rows after each epoch, summed over the targets.
    n_iter
        Epochs taken, or rounds of the lasso solver.
    converged
        Whether the solver's stopping rule is met.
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

    @property
    def feature_names(self) -> list[str]:
        """One name per coefficient."""
        return self._design.names

    def predict(self, X: Any) -> Any:
        """h(x) for each row, shaped like the y that was fitted, in the library of this X."""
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
        xp = backend_of(self.coef).xp
        if isinstance(index, numbers.Integral):
            index = range(batch[0])[int(index)]

        def member(array: Array) -> Array:
            return array[index, ...]

        arrays = map_arrays(
            member,
            (self.coef, self.intercept, self.rank, self.cost_history, self.n_iter, self.converged),
        )
        extras = map_arrays(
            lambda array: member(xp.broadcast_to(array, (*batch, *array.shape[-2:]))), self._extras
        )
        return Fit(*arrays, extras, self._design, self._flat)

    def __repr__(self) -> str:
        return f"Fit(coef={self.coef!r}, intercept={self.intercept!r})"

    def _model(self) -> Model:
        coef: Array = self.coef
        intercept: Array = self.intercept
        if self._flat:
            coef, intercept = coef[..., None], intercept[..., None]
        origin, level, *fitted, l1, l2 = self._extras
        anchor = None if origin is None else Anchor(origin, level, *fitted)
        return Model(coef, intercept[..., None, :], anchor, Penalty(l1, l2), self._design)


def _flatten(fit: Fit[Any]) -> tuple[list[Array], Any]:
    arrays = [
        fit.coef,
        fit.intercept,
        fit.rank,
        fit.cost_history,
        fit.n_iter,
        fit.converged,
        *fit._extras,
    ]
    # PyTorch would take None for an array.
    present = tuple([array is not None for array in arrays])
    return [array for array in arrays if array is not None], (present, fit._design, fit._flat)


def _unflatten(rest: Any, arrays: Any) -> Fit[Any]:
    (present, design, flat), remaining = rest, iter(arrays)
    coef, intercept, rank, history, steps, converged, *extras = [
        next(remaining) if one else None for one in present
    ]
    return Fit(coef, intercept, rank, history, steps, converged, Extras(*extras), design, flat)


register_pytree(Fit, _flatten, _unflatten)


def assemble(table: Table, design: Design, flat: bool, outcome: Outcome) -> Fit[Any]:
    backend, solution, penalty = table.backend, outcome.solution, outcome.penalty
    coef, intercept, rank, history, steps, converged, *matrices = _public_arrays(
        backend, solution, table.precision, flat
    )
    rescaled = not backend.traced and solution.converged is not None
    if rescaled and not backend.all(converged) and not backend.all(backend.xp.isfinite(coef)):
        raise ValueError(
            f"The coefficients are beyond the range of {table.precision_name}. Rescale X or y."
        )
    origin, level = outcome.origin, solution.plane.level
    extras = Extras(origin, level, matrices[0], matrices[1], penalty.l1, penalty.l2)
    return Fit(coef, intercept, rank, history, steps, converged, extras, design, flat)


@kernel
def _public_arrays(
    backend: Backend, solution: Any, precision: Any, flat: bool
) -> tuple[Array, ...]:
    xp, coef = backend.xp, backend.cast(solution.plane.coef, precision)
    batch = tuple(coef.shape[:-2])

    def per_member(value: Array, default: Any, dtype: Any) -> Array:
        if value is None:
            return backend.full(batch, default, dtype)
        value = backend.cast(value, dtype)
        return xp.broadcast_to(value[..., 0, 0], batch) if batch else value[..., 0, 0]

    history = backend.full((*batch, 0), 0, precision)
    if solution.history is not None:
        history = backend.cast(solution.history[..., 0, :], precision)
    intercept = backend.cast(solution.intercept, precision)
    return (
        coef[..., 0] if flat else coef,
        intercept[..., 0, 0] if flat else intercept[..., 0, :],
        None if solution.rank is None else per_member(solution.rank, 0, backend.integer),
        history,
        per_member(solution.steps, 0, backend.integer),
        per_member(solution.converged, True, xp.bool),
        coef,
        intercept,
    )
