"""`xpfit.fit`."""

from __future__ import annotations

from typing import Any, Unpack, overload

from xpfit._backend import Backend, backend_of
from xpfit._features.design import Design, Features
from xpfit._features.function import Function
from xpfit._inputs.arrays import read_array
from xpfit._inputs.options import check_flag
from xpfit._inputs.penalty import Layout, Penalty, read_penalty
from xpfit._model.assembly import assemble
from xpfit._model.keywords import HostArray, Missing, PenaltyKeywords
from xpfit._model.result import Fit
from xpfit._model.sources import (
    Source,
    is_in_memory,
    moments,
    read_shared_penalty,
    refuse_weights,
    source_of,
)
from xpfit._rows.limits import check_memory
from xpfit._rows.read import read_data
from xpfit._rows.residuals import Plane
from xpfit._solvers import SOLVERS, SolverName, choose_solver
from xpfit._solvers.pipeline import minimise
from xpfit._solvers.problem import Solver
from xpfit._streams.dask import Blocks, is_dask
from xpfit._streams.live import joined_if_live
from xpfit._streams.moments import Moments
from xpfit._streams.pieces import check_reiterable, table_of_chunks
from xpfit._types import A, Array

Start = Fit[Any] | tuple[Any, Any]


class _Keywords(PenaltyKeywords, total=False):
    solver: SolverName | Solver
    init: Start | None
    progress: bool | None


@overload
def fit(X: A, y: Any = None, **options: Unpack[_Keywords]) -> Fit[A]: ...  # type: ignore[overload-overlap]
@overload
def fit(X: object, y: Any = None, **options: Unpack[_Keywords]) -> Fit[HostArray]: ...
def fit(
    X: Any,
    y: Any = None,
    *,
    solver: SolverName | Solver = "normal",
    l1: Any = 0,
    l2: Any = 0,
    positive: bool = False,
    standardize: bool = False,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    init: Start | None = None,
    missing: Missing = "raise",
    progress: bool | None = None,
) -> Fit[Any]:
    """Fit h(x) = intercept + x · coef by minimising

        J = Σ wᵢ (h(xᵢ) − yᵢ)² / (2 Σ wᵢ)  +  ½ Σ l2ⱼ coefⱼ²  +  Σ l1ⱼ |coefⱼ|

    The results are arrays of X's library, on X's device.

    Parameters
    ----------
    X
        (..., n, d), or (n,) for one feature. Leading axes are independent problems. Also a data
        frame or a Dask collection; or, without y, `Moments` or an iterable of (X, y[, weights]).
    y
        (..., n), or (..., n, k) for k targets.
    solver
        "normal" for the exact minimum; "batch", "sgd" or "minibatch" for a descent that tunes and
        stops itself; or a `BatchGD`, `SGD` or `MiniBatchGD` with settings.
    l1, l2
        A number, one value per feature (d,), or values per target, (1, k) or (d, k).
    positive
        Allow no negative coefficient.
    standardize
        Penalise the coefficients of unit-variance columns. coef is still in X's units.
    features
        Terms that add columns after the inputs: `Polynomial`, `Sinusoid`, `Sqrt`, `Interaction`,
        or functions of X that treat each row by itself.
    sample_weight
        One per row. Their scale has no effect, and a row of weight zero is absent.
    fit_intercept
        If False, the intercept is zero.
    init
        Where a descent starts: a `Fit`, or `(coef, intercept)`.
    missing
        "drop" leaves out the rows with a NaN, null or masked value.
    progress
        Whether to show a progress bar. By default one appears in a terminal after two seconds.

    Returns
    -------
    Fit
        With the leading axes of the arguments.

    Raises
    ------
    ValueError
        For a NaN or an infinity, with its row and column; for shapes that do not match; and for a
        problem that the device's memory cannot hold.
    DivergenceError
        If a descent's learning rate is too large.

    Warns
    -----
    ConvergenceWarning
        If a solver that was to stop by itself ran out of epochs.

    Examples
    --------
    >>> line = fit([0.0, 1.0, 2.0], [1.0, 3.0, 5.0])
    >>> print(line.coef, round(line.intercept, 6))
    [2.] 1.0
    """
    method = choose_solver(solver)
    if progress is not None:
        check_flag("progress", progress)
    named = None
    if isinstance(init, Fit):
        named = init._design if init._design.schema else None
        init = (init.coef, init.intercept)

    streamed = None
    if not is_in_memory(X, y):
        X, y, sample_weight = joined_if_live(X, y, sample_weight, features)
        if not is_in_memory(X, y):
            streamed = _read_stream(
                X, y, method, features, sample_weight, fit_intercept, missing, progress
            )

    def run() -> Fit[Any]:
        backend = backend_of(
            streamed.table.X if streamed else X, y, sample_weight, l1, l2, init, method.inputs
        )
        with backend.full_precision():
            source = streamed or Source(
                *read_data(backend, X, y, sample_weight, features, fit_intercept, missing)
            )
            table, design = source.table, source.design
            layout = Layout(table.batch, table.width, table.y.shape[-1], source.flat)
            penalty = read_penalty(backend, table.X, layout, l1, l2, positive, standardize)
            instead = method.traceable_alternative(penalty)
            if instead and not backend.can_stop:
                method.check(penalty)
                return backend.flow.untraced(run, instead)
            if named and design.schema and named.labels != design.labels:
                raise ValueError(f"init was fitted on {named.labels}, but X has {design.labels}.")
            start = (
                None
                if init is None
                else _read_start(backend, table.X, layout, init, table.intercept)
            )
            return fit_source(source, penalty, method, start, progress)

    return run()


def fit_source(
    source: Source,
    penalty: Penalty,
    solver: Solver,
    start: Plane | None = None,
    progress: bool | None = None,
) -> Fit[Any]:
    """`fit`, once its arguments are read."""
    table, design, backend = source.table, source.design, source.table.backend
    check_memory(table, solver.needs_square(table, Penalty()), *penalty[:2])
    solver.check(penalty)
    arguments = (table, design, penalty, solver, start)
    if backend.traced and _can_be_cached(design, solver):
        # As one kernel, its branches are compiled once, and not at each `grad` or `vmap`.
        outcome = backend.flow.call(minimise, *arguments, False, source.summary)
    else:
        outcome = minimise(*arguments, progress, source.summary)
    return assemble(table, design, source.flat, outcome, source.nobs())


def fit_summarised(
    X: Any,
    y: Any,
    weights: Any,
    total: Moments,
    fit_intercept: bool,
    positive: bool,
    l1: Any = 0,
    l2: Any = 0,
) -> Fit[Any]:
    """The exact fit of rows whose moments are at hand. They are read only to refine it."""
    backend = backend_of(X)
    total = total if check_flag("fit_intercept", fit_intercept) else total._without_intercept()
    with backend.full_precision():
        source = Source(*read_data(backend, X, y, weights, total._design, fit_intercept), total)
        return fit_source(
            source, read_shared_penalty(source, l1, l2, positive, False), SOLVERS["normal"]
        )


def _can_be_cached(design: Design, solver: Solver) -> bool:
    """Whether the settings hold no function, which may give something else the next time."""
    plain = all(one is None or isinstance(one, float) for one in solver.inputs)
    return plain and not any(isinstance(term, Function) for term in design.terms)


def _read_stream(
    X: Any,
    y: Any,
    method: Solver,
    features: Any,
    weights: Any,
    intercept: bool,
    missing: Missing,
    progress: bool | None,
) -> Source:
    """Moments serve every solver but the stochastic ones, which need the rows."""
    if method.is_descent:
        check_reiterable(X)
    if method.rows_per_step is None:
        total = moments(
            X, y, features=features, sample_weight=weights, missing=missing, progress=progress
        )
        return source_of(total, intercept, None if method.is_descent else X, missing)
    if isinstance(X, Moments):
        raise TypeError(
            'A stochastic solver needs the rows. Moments take solver="normal" or "batch".'
        )
    if is_dask(X):
        X, weights = Blocks(X, y, weights), None
    refuse_weights(weights)
    intercept = check_flag("fit_intercept", intercept)
    return Source(*table_of_chunks(X, features, intercept, missing, method.rows_per_step))


def _read_start(backend: Backend, X: Array, layout: Layout, init: Any, intercept: bool) -> Plane:
    if not isinstance(init, (tuple, list)) or len(init) != 2:
        raise TypeError(f"init must be a Fit or a pair (coef, intercept), but is {init!r}.")
    xp = backend.xp
    coef, level = [backend.upcast(read_array(backend, part, "init", X)) for part in init]
    shape = layout.describe()
    expected = (shape, (*layout.batch, *shape[len(layout.batch) + 1 :]))
    for name, part, full in zip(("coef", "intercept"), (coef, level), expected, strict=True):
        given = tuple(part.shape)
        fits = all(size in (1, want) for size, want in zip(given[::-1], full[::-1], strict=False))
        if name == "coef" and given:  # one number fills it, but a short array is a mistake
            fits = fits and given[-2 + layout.flat :] == shape[len(layout.batch) :]
        if not fits or len(given) > len(full):
            raise ValueError(f"The {name} in init has shape {given}, but the fit's has {full}.")
        if not backend.traced and backend.any(~xp.isfinite(part)):
            raise ValueError(f"The {name} in init has a NaN or an infinity. It must be finite.")
    coef = xp.reshape(xp.broadcast_to(coef, shape), (*layout.batch, layout.width, layout.targets))
    level = xp.reshape(xp.broadcast_to(level, expected[1]), (*layout.batch, 1, layout.targets))
    return Plane(coef, level if intercept else 0 * level)
