"""The result of a fit."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from xpfit import _storage
from xpfit._backend import backend_of
from xpfit._backend.batches import broadcast_batch
from xpfit._backend.pytrees import Pytree, register_pytree, register_with_imported
from xpfit._data.dask import is_dask, map_rows
from xpfit._data.spec import ModelSpec
from xpfit._inputs.options import check_choice, check_flag
from xpfit._model import derived, members, prediction, printing, scoring
from xpfit._model.prediction import Anchor, Model
from xpfit._objective.penalty import Penalty
from xpfit._pickles import renamed
from xpfit._solvers.base import METHODS
from xpfit._types import Array, Native


class Extras(NamedTuple):
    """Arrays that only the methods of a `Fit` need."""

    #: A point near the middle of the training rows, and the prediction there. Measured from it,
    #: predictions keep their digits even where the intercept is huge.
    origin: Array | None
    centred_intercept: Array
    #: The coefficients and intercept that it belongs to, in case the public ones are replaced.
    coef: Array
    intercept: Array
    l1: Array | None
    l2: Array | None
    #: For an exact fit, the code of each problem's method among `METHODS`.
    method: Array | None = None
    #: As a `Solution` has them.
    iterates: Array | None = None
    #: As a `Model` has them.
    effects: Array | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Fit[A: Native]:
    """A fitted linear model. Its arrays are of the library and on the device of the X it was given.

    Attributes
    ----------
    coef
        (..., d), or (..., d, k) for k targets: the inputs first, then the feature terms.
    intercept
        (...), or (..., k). Zero if none was fitted.
    rank
        How many directions of coef the data and the penalty determine. With l1 or bounds,
        how many are neither zero nor at a bound, for the sparsest target.
        None for a descent, and where conjugate gradients have found a sparse X singular.
    cost_history
        (..., epochs): J on all rows after each epoch, summed over the targets.
    n_iter
        Epochs taken, or rounds of the lasso solver.
    converged
        Whether the solver's stopping rule is met.
    nobs
        The rows that counted: those of positive weight that were not dropped. It has an axis for the
        targets after missing="drop_per_target". None if it was loaded from a file that does not say.

    Examples
    --------
    >>> import xpfit
    >>> line = xpfit.fit([0.0, 1.0, 2.0], [1.0, 3.0, 5.0])
    >>> line.predict([10.0]).round(6)
    array([21.])
    >>> print(round(line.score([3.0, 4.0], [7.0, 9.0]), 6))
    1.0
    """

    coef: A
    intercept: A
    rank: A | None
    cost_history: A
    n_iter: A
    converged: A
    _extras: Extras
    _spec: ModelSpec
    #: Whether y came without an axis for its targets.
    _flat: bool
    nobs: A | None = None
    #: Whether `to` has rounded it to float32.
    _narrowed: bool = False
    #: The name of its method, unless the extras have codes.
    _method: str | None = None

    def __post_init__(self) -> None:
        # The other libraries' backends do this when they load, and so outside of any trace.
        if isinstance(self.coef, np.ndarray):
            register_with_imported()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(renamed(state))
        register_with_imported()

    @property
    def feature_names(self) -> list[str]:
        """One name per coefficient."""
        return self._spec.names

    @property
    def target_names(self) -> list[str]:
        """One name per target: that of its column or series, or else by position."""
        unnamed = (
            ["y"] if self._flat else [f"target {at}" for at in range(self._model().coef.shape[-1])]
        )
        return list(self._spec.targets) or unnamed

    @property
    def method(self) -> str | None:
        """A short name of the route that ran, such as "cholesky" or "qr + refinement".

        A batched fit lists those of its problems. It is None for a window that was not fitted, for
        a file that does not say, and for an exact fit under a trace, where values decide the route.
        """
        codes = self._extras.method
        if codes is None or backend_of(codes).traced:
            return self._method
        found = backend_of(codes).to_host(codes)
        return ", ".join(name for code, name in enumerate(METHODS) if (found == code).any()) or None

    @property
    def iterates(self) -> Fit[A] | None:
        """The start of a descent and then its state after each epoch, as one batched fit.

        It is None unless the solver had `keep_iterates=True`.

        Examples
        --------
        >>> import xpfit
        >>> solver = xpfit.BatchGD(0.5, epochs=2, keep_iterates=True)
        >>> xpfit.fit([-1.0, 1.0], [-4.0, 4.0], solver=solver).iterates.coef
        array([[0.],
               [2.],
               [3.]])
        """
        return None if self._extras.iterates is None else derived.of_iterates(self)

    @property
    def effects(self) -> dict[str | int, derived.Effects] | None:
        """For each absorbed factor, by its name or else its position: its `labels` and their `values`.

        With an intercept, the effects of each factor have a weighted mean of zero over the fitted rows.
        It is None if no factor was absorbed.

        Examples
        --------
        >>> import xpfit
        >>> fit = xpfit.fit([0, 1, 0, 1], [0, 2, 6, 8], absorb={"shop": ["a", "a", "b", "b"]})
        >>> labels, values = fit.effects["shop"]
        >>> labels.tolist(), values.round(6).tolist()
        (['a', 'b'], [-3.0, 3.0])
        """
        return None if self._extras.effects is None else derived.effects_by_factor(self)

    def predict(self, X: Any, absorb: Any = None, missing: str = "raise") -> Any:
        """The model's value at each row.

        Parameters
        ----------
        X
            New rows, in any library. The columns of a frame are matched by name. The fit of a formula
            takes a frame, and finds the factors after | there too.
        absorb
            Their labels, if the fit has absorbed factors. Those of a frame are matched by name too.
        missing
            "raise", or "nan" to give NaN for each row that lacks a value or a label.

        Returns
        -------
        array
            Shaped like the y that was fitted, in the library of this X. Lazy for Dask.

        Raises
        ------
        ValueError
            For a missing value, a missing column, or a level that the fit has not seen.
        """
        check_choice("missing", missing, ("raise", "nan"))
        if is_dask(X):
            prediction.given_factors(self._model(), None, X)
            return self._predict_lazily(X, missing)
        return prediction.predict(self._model(), X, self._flat, absorb, missing)

    def predict_each(
        self, X: Any, groups: Any = None, labels: Any = None, missing: str = "raise"
    ) -> Any:
        """One prediction for each row, by the fit of its own window or group.

        Parameters
        ----------
        X
            Rows, as for `predict`. By default row i goes to fit i, so `fits[:-1].predict_each(X[1:])`
            forecasts each row from the window before it.
        groups, labels
            After `grouped`: the keys of these rows, and the labels that it returned.
        missing
            As for `predict`.

        Returns
        -------
        array
            Shaped like y. It is NaN where the window was not fitted.

        Examples
        --------
        >>> import xpfit
        >>> labels, fits = xpfit.grouped([0, 1, 0, 1], [0, 3, 1, 2], ["b", "b", "a", "a"])
        >>> fits.predict_each([2, 2], ["a", "b"], labels).round(6)
        array([3., 6.])
        """
        check_choice("missing", missing, ("raise", "nan"))
        values = members.predict_each(self._model(), X, groups, labels, missing)
        return values[..., 0] if self._flat else values

    def cost(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        missing: str = "raise",
        absorb: Any = None,
    ) -> Any:
        """J on these rows, with the fit's penalties, summed over the targets.

        Parameters
        ----------
        X, y, sample_weight, missing, absorb
            As for `xpfit.fit`, but not moments. Chunks and Dask collections are read once. The fit of
            a formula needs only the frame.

        Returns
        -------
        array
            One number for each problem.
        """
        return scoring.cost(self._model(), (X, y, sample_weight), missing, absorb)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        missing: str = "raise",
        absorb: Any = None,
        per_target: bool = False,
    ) -> Any:
        """R² on these rows, averaged over the targets.

        Parameters
        ----------
        X, y, sample_weight, missing, absorb
            As for `xpfit.fit`, but not moments. Chunks and Dask collections are read once. The fit of
            a formula needs only the frame.
        per_target
            Give each target's in place of their average.

        Returns
        -------
        array
            One number for each problem; with `per_target`, in the shape of `intercept`.
        """
        is_apart = check_flag("per_target", per_target) and not self._flat
        return scoring.score(self._model(), (X, y, sample_weight), missing, absorb, is_apart)

    def __getitem__(self, index: Any) -> Fit[A]:
        """Problems of a batched fit, by an index into its first axis."""
        batch = tuple(self.converged.shape)
        if not batch:
            raise TypeError("This Fit is of one problem, so it cannot be indexed.")
        backend = backend_of(self.coef)
        if isinstance(index, numbers.Integral):
            index = range(batch[0])[int(index)]

        whole = replace(self, _extras=broadcast_batch(backend, self._extras, batch))
        return whole._map(lambda array: backend.as_result(array[index, ...]))

    def to[B: Native](self, like: B) -> Fit[B]:
        """The same fit in the library, on the device and in the float type of an array.

        Parameters
        ----------
        like
            Any array. The type is that of a fit of it, so half types give float32.

        Returns
        -------
        Fit
            A new one. Derivatives pass through unless the library changes.

        Raises
        ------
        ValueError
            If the type cannot hold the coefficients.

        Examples
        --------
        >>> import xpfit
        >>> xpfit.fit([0.0, 1.0], [1.0, 3.0]).to(np.zeros(1, np.float32)).coef
        array([2.], dtype=float32)
        """
        return derived.converted(self, like)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one .npz file, which `xpfit.load` reads back with NumPy arrays.

        Parameters
        ----------
        path
            Taken exactly as given. A file that is there stays until the new one is whole.

        Raises
        ------
        ValueError
            If a feature is a plain function, or a formula calls one, which a file cannot hold.
        """
        arrays = dict(zip(SAVED_ARRAYS, _arrays(self), strict=True))
        facts = {"flat": self._flat, "narrowed": self._narrowed, "method": self._method}
        _storage.write(path, "fit", self._spec, facts, arrays)

    def __repr__(self) -> str:
        return printing.as_text(self)

    def _predict_lazily(self, X: Any, missing: str) -> Any:
        if self.converged.shape:
            raise ValueError("A batched fit cannot predict on Dask data. Index one of its fits.")
        if hasattr(X, "dtype"):  # an array of the wrong width fails now, not when it is computed
            self.predict(np.empty((0, *X.shape[1:])))
        dtype = np.result_type(
            backend_of(self.coef).to_host(self.coef), getattr(X, "dtype", float), np.float32
        )
        tail = tuple(self.coef.shape[1:])
        return map_rows(
            X, lambda block: self.predict(block, None, missing).astype(dtype), tail, dtype
        )

    def _map(self, function: Callable[[Array], Array]) -> Fit[Any]:
        arrays, rest = _flatten(self)
        return unflatten(rest, map(function, arrays))

    def _model(self) -> Model:
        coef: Any = self.coef
        intercept: Any = self.intercept
        if self._flat:
            coef, intercept = coef[..., None], intercept[..., None]
        origin, centred, fitted_coef, fitted_intercept, l1, l2, *_ = self._extras
        anchor = None if origin is None else Anchor(origin, centred, fitted_coef, fitted_intercept)
        coef, penalty = fitted_coef if self._spec.is_constant else coef, Penalty(l1, l2)
        others = self._spec, self._narrowed, self._extras.effects
        return Model(coef, intercept[..., None, :], anchor, penalty, *others)


#: As saved files name them.
SAVED_ARRAYS = (
    "coef",
    "intercept",
    "rank",
    "cost_history",
    "n_iter",
    "converged",
    *("origin", "level", "fitted_coef", "fitted_intercept", "l1", "l2", "method", "iterates"),
    "effects",
    "nobs",
)


def _arrays(fit: Fit[Any]) -> list[Any]:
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


def _flatten(fit: Fit[Any]) -> tuple[list[Array], Any]:
    arrays = _arrays(fit)
    # PyTorch would take None for an array.
    present = tuple([array is not None for array in arrays])
    rest = (present, fit._spec, fit._flat, fit._narrowed, fit._method)
    return [array for array in arrays if array is not None], rest


def unflatten(rest: Any, arrays: Any) -> Fit[Any]:
    (present, spec, flat, *others), remaining = rest, iter(arrays)
    filled: list[Any] = [next(remaining) if one else None for one in present]
    coef, intercept, rank, history, steps, converged, *extras, nobs = filled
    public = (coef, intercept, rank, history, steps, converged)
    return Fit(*public, Extras(*extras), spec, flat, nobs, *others)


register_pytree(Pytree(Fit, _flatten, unflatten))
