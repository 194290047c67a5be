"""From a solver's outcome to the `Fit` that the caller gets."""

from __future__ import annotations

from typing import Any

from xpfit._backend import is_array, kernel
from xpfit._linalg.tolerances import Precision
from xpfit._model.observations import Observations
from xpfit._model.result import Extras, Fit
from xpfit._objective.problem import Solution
from xpfit._solvers.base import Outcome
from xpfit._types import Array, DType, Operand


def assemble(
    observed: Observations,
    outcome: Outcome,
    nobs: Array | None = None,
    has_gaps: bool = False,
    effects: Array | None = None,
) -> Fit[Any]:
    """`nobs`, (..., 1, 1), is for fits of parts of the rows. With `has_gaps`, some may be NaN."""
    solution, origin, penalty = outcome
    sample, backend = observed.sample, observed.sample.backend
    may_lack_rank = sample.data is not None and sample.data.dims.is_sparse
    if may_lack_rank and solution.rank is not None:
        solution = solution if backend.all(solution.rank >= 0) else solution._replace(rank=None)
    counts = observed.n_samples() if nobs is None else nobs
    arrays = _public_arrays(sample.precision, solution, counts, observed.flat)
    coef, intercept, rank, history, n_iter, converged, nobs, *matrices = arrays
    is_doubtful = not has_gaps and not backend.traced and solution.converged is not None
    if is_doubtful and not backend.all(converged) and not backend.all(backend.xp.isfinite(coef)):
        raise ValueError(
            f"The coefficients are beyond the range of {sample.precision.name}. Rescale X or y."
        )
    method = solution.method
    name, codes = (method, None) if isinstance(method, str) else (None, method)
    centred = solution.params.centred_intercept
    fitted = origin, centred, matrices[0], matrices[1]
    extras = Extras(*fitted, penalty.l1, penalty.l2, codes, solution.iterates, effects)
    if sample.spec.is_constant:
        coef = coef[..., :0] if observed.flat else coef[..., :0, :]
    public = coef, intercept, rank, history, n_iter, converged
    return Fit(*public, extras, sample.spec, observed.flat, nobs, False, name)


@kernel
def _public_arrays(
    precision: Precision, solution: Solution, nobs: Operand, flat: bool
) -> tuple[Any, ...]:
    """Those of a `Fit` in their order, and then coef and the intercept with all their axes."""
    backend, xp, dtype = precision.backend, precision.backend.xp, precision.result
    coef = backend.cast(solution.params.coef, dtype)
    intercept = backend.cast(solution.intercept, dtype)
    batch = tuple(coef.shape[:-2])

    def per_problem(value: Any, default: int, dtype: DType) -> Array:
        if value is None or not is_array(value):
            return backend.full_result(batch, default if value is None else int(value), dtype)
        array = backend.cast(value[..., 0, 0] if value.ndim else value, dtype)
        return xp.broadcast_to(array, batch) if batch else backend.as_result(array)

    history = backend.full((*batch, 0), 0, dtype)
    if solution.history is not None:
        history = backend.cast(solution.history[..., 0, :], dtype)
    return (
        coef[..., 0] if flat else coef,
        backend.as_result(intercept[..., 0, 0]) if flat else intercept[..., 0, :],
        None if solution.rank is None else per_problem(solution.rank, 0, backend.index_dtype),
        history,
        per_problem(solution.n_iter, 0, backend.index_dtype),
        per_problem(solution.converged, True, xp.bool),
        per_problem(nobs, 0, backend.index_dtype),
        coef,
        intercept,
    )
