"""From a solver's outcome to the `Fit` that the caller gets."""

from __future__ import annotations

from typing import Any

from xpfit._backend import Backend, is_array, kernel
from xpfit._features.design import Design
from xpfit._model.result import Extras, Fit
from xpfit._rows.table import Table
from xpfit._solvers.problem import Outcome
from xpfit._types import Array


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
            return backend.full_result(batch, default if value is None else int(value), dtype)
        value = backend.cast(value[..., 0, 0] if value.ndim else value, dtype)
        return xp.broadcast_to(value, batch) if batch else backend.as_result(value)

    history = backend.full((*batch, 0), 0, precision)
    if solution.history is not None:
        history = backend.cast(solution.history[..., 0, :], precision)
    intercept = backend.cast(solution.intercept, precision)
    return (
        coef[..., 0] if flat else coef,
        backend.as_result(intercept[..., 0, 0]) if flat else intercept[..., 0, :],
        None if solution.rank is None else per_member(solution.rank, 0, backend.index_dtype),
        history,
        per_member(solution.steps, 0, backend.index_dtype),
        per_member(solution.converged, True, xp.bool),
        per_member(nobs, 0, backend.index_dtype),
        coef,
        intercept,
    )
