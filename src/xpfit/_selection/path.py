"""`xpfit.path`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack, overload

from xpfit._data.joining import joined_if_needed
from xpfit._data.spec import Features
from xpfit._formula.arguments import takes_formula
from xpfit._model.assembly import assemble
from xpfit._model.fitting import fit_observed
from xpfit._model.keywords import GridKeywords, Missing, NumpyResult
from xpfit._model.observations import RowOptions, observe
from xpfit._model.result import Fit
from xpfit._objective.read import sides
from xpfit._selection.grid import grid_arrays, read_grid, require_grid
from xpfit._solvers.path import solve_path
from xpfit._solvers.select import select
from xpfit._types import Native


@dataclass(frozen=True, eq=False, repr=False)
class Path[A: Native]:
    """Fits over a grid of penalties. `path[i]` is the `Fit` at point i.

    Attributes
    ----------
    l1, l2, coef, intercept
        One entry per grid point, along the first axis.
    fits
        All the fits as one batched `Fit`.

    Examples
    --------
    >>> ridge = path([-1.0, 1.0], [-2.0, 2.0], l2_grid=[3.0, 1.0])
    >>> len(ridge), ridge[1].coef.round(6)
    (2, array([1.]))
    """

    l1: A
    l2: A
    fits: Fit[A]
    #: Whether l1 and l2 are the penalties on standardised columns. Those of `fits` are on coef.
    _standardized: bool = False

    @property
    def coef(self) -> A:
        """(points, d), or (points, d, k) for k targets."""
        return self.fits.coef

    @property
    def intercept(self) -> A:
        """(points,), or (points, k)."""
        return self.fits.intercept

    def __len__(self) -> int:
        return int(self.coef.shape[0])

    def __getitem__(self, point: int) -> Fit[A]:
        return self.fits[point]

    def __iter__(self) -> Iterator[Fit[A]]:
        return (self[point] for point in range(len(self)))

    def __repr__(self) -> str:
        return f"Path({len(self)} fits of {self.fits._spec.n_features} features)"


@overload
def path[A: Native](X: A, y: Any = None, **options: Unpack[GridKeywords]) -> Path[A]: ...  # type: ignore[overload-overlap]
@overload
def path(X: object, y: Any = None, **options: Unpack[GridKeywords]) -> Path[NumpyResult]: ...
@takes_formula
def path(
    X: Any,
    y: Any = None,
    *,
    l1_grid: Any = None,
    l2_grid: Any = None,
    l1: Any = 0,
    l2: Any = 0,
    positive: bool = False,
    standardize: bool = False,
    features: Features = (),
    sample_weight: Any = None,
    fit_intercept: bool = True,
    missing: Missing = "raise",
    progress: bool | None = None,
    bounds: tuple[Any, Any] | None = None,
) -> Path[Any]:
    """Exact fits for many penalties, at little more than the cost of one.

    Parameters
    ----------
    X, y
        As for `fit`, without leading axes.
    l1_grid, l2_grid
        A sequence, or "auto" for 100 descending values that suit the data. Given both, every l1 is
        tried with every l2, and l2 varies fastest.
    l1, l2
        A fixed penalty beside a grid of the other: a number, or one per feature.
    positive, standardize, features, sample_weight, fit_intercept, missing, progress, bounds
        As for `fit`.

    Returns
    -------
    Path

    Raises
    ------
    ValueError
        As `fit` does; and without a grid, or with a penalty and a grid of the same kind.

    Examples
    --------
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0], [3.0, 0.0]], [0.0, 2.0, 4.0, 6.0]
    >>> path(X, y, l1_grid=[2.5, 1.25]).coef.round(6)
    array([[0., 0.],
           [1., 0.]])
    """
    require_grid(l1_grid, l2_grid)
    X, y, sample_weight = joined_if_needed(X, y, sample_weight, features)
    options = RowOptions(features, fit_intercept, missing, progress, pads=True)
    live = (l1, l2, l1_grid, l2_grid, sides(bounds))
    with observe("xpfit.path", X, y, sample_weight, options, live=live) as observed:
        sample, backend = observed.sample, observed.sample.backend
        if not backend.can_stop:
            raise TypeError(
                "xpfit.path cannot be traced by PyTorch's vmap or compile. Give xpfit.fit a stack "
                "of penalties, as in l2=values.reshape(-1, 1, 1)."
            )
        fixed = observed.read_penalty(l1, l2, positive, standardize, bounds)
        is_live = backend.traced or backend.may_differentiate(sample)
        sample = sample if is_live else sample.measured()
        grid = read_grid(sample, fixed, l1_grid, l2_grid)
        if is_live or backend.may_differentiate(grid):  # as one batch, which has derivatives
            penalty = grid.stacked(backend, 0)
            fits = fit_observed(observed, penalty, select(observed.sample, penalty))
        else:
            fits = assemble(observed, solve_path(sample, grid, progress))
        return Path(*grid_arrays(sample, grid, fixed, l1, l2), fits, fixed.standardize)
