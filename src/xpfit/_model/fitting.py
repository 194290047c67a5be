"""`xpfit.fit`."""

from __future__ import annotations

from typing import Any, Unpack, overload

from xpfit._backend import backend_of
from xpfit._data.coordinates import Params
from xpfit._data.joining import joined_if_needed
from xpfit._data.limits import check_memory
from xpfit._data.spec import Features, ModelSpec
from xpfit._features.function import Function
from xpfit._formula.arguments import takes_formula
from xpfit._inputs.options import check_flag
from xpfit._model.absorption import absorb_factors, require_rows
from xpfit._model.assembly import assemble
from xpfit._model.keywords import Missing, NumpyResult, PenaltyKeywords
from xpfit._model.observations import Observations, RowOptions, is_in_memory, read_rows, read_stream
from xpfit._model.per_target import drops_per_target, joined_fits
from xpfit._model.result import Fit
from xpfit._objective.penalty import Penalty
from xpfit._objective.read import CoefLayout, read_penalty, read_start, sides
from xpfit._solvers.base import Outcome, Solver
from xpfit._solvers.pipeline import minimise
from xpfit._solvers.select import Route, SolverName, read_solver, select
from xpfit._stats.sample import Sample
from xpfit._types import Native

Start = Fit[Any] | tuple[Any, Any]


class _Keywords(PenaltyKeywords, total=False):
    solver: SolverName | Solver
    init: Start | None
    progress: bool | None
    absorb: Any


@overload
def fit[A: Native](X: A, y: Any = None, **options: Unpack[_Keywords]) -> Fit[A]: ...  # type: ignore[overload-overlap]
@overload
def fit(X: object, y: Any = None, **options: Unpack[_Keywords]) -> Fit[NumpyResult]: ...
@takes_formula
@drops_per_target(joined_fits, may_stack=True)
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
    bounds: tuple[Any, Any] | None = None,
    absorb: Any = None,
) -> Fit[Any]:
    """Fit h(x) = intercept + x · coef by minimising

        J = Σ wᵢ (h(xᵢ) − yᵢ)² / (2 Σ wᵢ)  +  ½ Σ l2ⱼ coefⱼ²  +  Σ l1ⱼ |coefⱼ|

    The results are arrays of X's library, on X's device.

    Parameters
    ----------
    X
        (..., n, d), or (n,) for one feature. Leading axes are independent problems. Also a sparse
        array, a data frame or a Dask collection; or, without y, `Moments` or an iterable of
        (X, y[, weights]); or a formula, such as "y ~ a * b + C(c) | firm".
    y
        (..., n), or (..., n, k) for k targets. After a formula, the frame that it reads. The weights
        and any labels may then be given as the names of its columns.
    solver
        "normal" for the exact minimum; "batch", "sgd" or "minibatch" for a descent that tunes and
        stops itself; or a `BatchGD`, `SGD` or `MiniBatchGD` with settings.
    l1, l2
        A number, one value per feature (d,), or values per target, (1, k) or (d, k).
    positive
        Allow no negative coefficient: a low bound of zero.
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
        "drop" leaves out the rows with a NaN, null or masked value. With "drop_per_target", a gap in
        one target takes that row from no other.
    progress
        Whether to show a progress bar. By default one appears in a terminal after two seconds.
    bounds
        (low, high) for the coefficients, in X's units: each a number or one value per feature.
        An infinity, or None, leaves that side open. The intercept is never bounded.
    absorb
        Factors whose levels each get an effect of their own, without a penalty: a label per row, or
        a frame or a list of such columns. The result has them as `effects`.

    Returns
    -------
    Fit
        With the leading axes of the arguments.

    Raises
    ------
    ValueError
        For a NaN or an infinity, with its row and column; for shapes that do not match; for bounds
        that cross; and for a problem that the device's memory cannot hold.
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
    chosen = read_solver(solver)
    options = RowOptions(features, fit_intercept, missing, progress, chosen.needs_only_sums)
    if progress is not None:
        check_flag("progress", progress)
    if absorb is not None:
        require_rows(X, y)
        if getattr(chosen, "keep_iterates", False):
            raise ValueError("With absorb= the iterates have no effects. Leave keep_iterates out.")
    if not is_in_memory(X, y):
        X, y, sample_weight = joined_if_needed(X, y, sample_weight, features)
    # A stream is read once, before `run`, which a compiler may start again.
    streamed = None if is_in_memory(X, y) else read_stream(X, y, sample_weight, options, chosen)
    pair = (init.coef, init.intercept) if isinstance(init, Fit) else init

    def run() -> Fit[Any]:
        first = streamed.sample.any_array if streamed else X
        backend = backend_of(first, y, sample_weight, l1, l2, sides(bounds), pair, chosen.inputs)
        with backend.full_precision():
            absorption = None
            if absorb is None:
                observed = streamed or read_rows(backend, X, y, sample_weight, options)
            else:
                absorption = absorb_factors(backend, X, y, sample_weight, options, absorb)
                observed = absorption.observed
            if not chosen.needs_only_sums:
                observed = observed.on_one_device(type(chosen).__name__)
            sample = observed.sample
            layout = CoefLayout.of(backend, observed.sample, observed.flat)
            penalty = read_penalty(layout, l1, l2, positive, standardize, bounds)
            route = select(sample, penalty, chosen)
            if not backend.can_stop and (instead := route.solver.traceable_alternative):
                return backend.flow.untraced(run, instead)
            if isinstance(init, Fit):
                _check_names(
                    init._spec, (absorption.original if absorption else observed).sample.spec
                )
            start = None if pair is None else read_start(layout, pair, sample.intercept)
            if absorption is None:
                return fit_observed(observed, penalty, route, start, progress)
            penalty = absorption.on_given_columns(penalty)
            return absorption.assemble(_minimised(sample, penalty, route, start, progress))

    return run()


def fit_observed(
    observed: Observations,
    penalty: Penalty,
    route: Route,
    start: Params | None = None,
    progress: bool | None = None,
) -> Fit[Any]:
    """`fit`, once its arguments are read."""
    return assemble(observed, _minimised(observed.sample, penalty, route, start, progress))


def _minimised(
    sample: Sample, penalty: Penalty, route: Route, start: Params | None, progress: bool | None
) -> Outcome:
    backend = sample.backend
    check_memory(backend, sample.dims, route.may_hold_gram, penalty.l1, penalty.l2)
    if backend.traced and _can_be_cached(sample.spec, route.solver):
        # As one kernel, its branches are compiled once, and not at each `grad` or `vmap`.
        return backend.flow.call(minimise, sample, penalty, route, start, False)
    return minimise(sample, penalty, route, start, progress)


def _can_be_cached(spec: ModelSpec, solver: Solver) -> bool:
    """Whether the settings hold no function, which may give something else the next time."""
    is_plain = all(one is None or isinstance(one, float) for one in solver.inputs)
    return is_plain and not any(isinstance(term, Function) for term in spec.terms)


def _check_names(fitted: ModelSpec, spec: ModelSpec) -> None:
    if fitted.schema and spec.schema and fitted.labels != spec.labels:
        raise ValueError(f"init was fitted on {fitted.labels}, but X has {spec.labels}.")
