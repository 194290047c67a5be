"""`xpfit.path`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, Unpack, overload

import numpy as np

from xpfit._features.design import Features
from xpfit._inputs.arrays import read_array
from xpfit._model.assembly import assemble
from xpfit._model.fitting import fit_source
from xpfit._model.keywords import GridKeywords, HostArray, Missing
from xpfit._model.result import Fit
from xpfit._model.sources import open_source, read_shared_penalty
from xpfit._rows.table import Table
from xpfit._selection.folds import summary_if_tall
from xpfit._selection.grid import Grid, read_grid
from xpfit._selection.sweep import sweep
from xpfit._solvers import SOLVERS
from xpfit._streams.live import joined_if_live
from xpfit._types import A, Array


@dataclass(frozen=True, eq=False, repr=False)
class Path(Generic[A]):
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
        return f"Path({len(self)} fits of {self.fits._design.width} features)"


@overload
def path(X: A, y: Any = None, **options: Unpack[GridKeywords]) -> Path[A]: ...  # type: ignore[overload-overlap]
@overload
def path(X: object, y: Any = None, **options: Unpack[GridKeywords]) -> Path[HostArray]: ...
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
    positive, standardize, features, sample_weight, fit_intercept, missing, progress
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
    X, y, sample_weight = joined_if_live(X, y, sample_weight, features)
    data = (X, y, sample_weight, features, fit_intercept, missing, progress)
    with open_source(*data, "path", live=(l1, l2, l1_grid, l2_grid)) as source:
        table, design, backend = source.table, source.design, source.table.backend
        if not backend.can_stop:
            raise TypeError(
                "xpfit.path cannot be traced by PyTorch's vmap or compile. Give xpfit.fit a stack "
                "of penalties, as in l2=values.reshape(-1, 1, 1)."
            )
        base = read_shared_penalty(source, l1, l2, positive, standardize)
        live = backend.traced or backend.may_differentiate(table)
        summary = None if live or source.moments else summary_if_tall(table, design)
        summary = summary or source.summary
        grid = read_grid(table, design, summary, base, l1_grid, l2_grid)
        if live or backend.may_differentiate(grid):
            fits = fit_source(source, grid.penalty(table), SOLVERS["normal"])  # as one stack
        else:
            outcome = sweep(table, design, summary, grid, progress)
            fits = assemble(table, design, source.flat, outcome, source.nobs())
        return Path(*grid_arrays(table, grid, l1, l2), fits, base.standardize)


def grid_arrays(table: Table, grid: Grid, l1: Any, l2: Any) -> tuple[Array, Array]:
    """The penalties of each point. One that is fixed, and given per feature, keeps that axis."""
    backend, arrays = table.backend, []
    for values, fixed, given in zip(grid[:2], grid.base[:2], (l1, l2), strict=True):
        values = backend.upcast(read_array(backend, values, "the grid"))
        if fixed is not None:
            per_feature = len(given.shape if hasattr(given, "shape") else np.shape(given))
            values = values[:, None] + fixed.mT if per_feature else values + fixed[0, 0]
        arrays.append(backend.cast(values, table.precision))
    return arrays[0], arrays[1]
