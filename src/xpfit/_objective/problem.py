"""What a solver is given, and what it returns.

In the coordinates of the statistics, and with the intercept at its best, the cost of each target is

    ½·var_y − coefᵀ·xy + ½·coefᵀ·gram·coef + penalty(coef).

Here gram, xy and var_y are covariances: weighted averages about the means. The Hessian of the smooth
part is gram + diag(l2). All targets share it: where they would not, `_solvers/targets.py` has made
them a batch of problems before a solver sees them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from xpfit._backend import Backend, batch_shape, kernel, map_arrays
from xpfit._data.coordinates import Coordinates, Params
from xpfit._data.dataset import Dataset
from xpfit._data.outline import Outline
from xpfit._data.source import Dims, Source
from xpfit._linalg.factorization import Rounding
from xpfit._linalg.tolerances import Precision
from xpfit._objective.penalty import Penalty
from xpfit._stats import accuracy
from xpfit._stats.factor_operator import FactorOperator
from xpfit._stats.residuals import ResidualStats
from xpfit._stats.row_operator import RowOperator, shifting_afterwards
from xpfit._stats.sample import factor_dims
from xpfit._stats.statistics import Statistics, measure
from xpfit._types import Array, Operand, Shape, given


class Solution(NamedTuple):
    """Counts and flags are (..., 1, 1). None stands for what a solver has nothing to say on."""

    params: Params
    #: It may be more accurate than the one that follows from the params.
    intercept: Array
    rank: Array | None = None
    #: The cost after each epoch, (..., 1, epochs).
    history: Array | None = None
    n_iter: Array | None = None
    converged: Array | None = None
    #: The name of the method that ran, or for each problem its code among `METHODS`.
    method: Array | str | None = None
    #: A descent's coefficients and centred intercepts by epoch, `flattened`, in the user's units.
    iterates: Array | None = None


class Problem(NamedTuple):
    precision: Precision
    stats: Statistics
    penalty: Penalty
    #: The rows, as they were given, or None if only their summary is left.
    data: Source | None = None
    start: Params | None = None

    @property
    def backend(self) -> Backend:
        return self.precision.backend

    @property
    def coordinates(self) -> Coordinates:
        return self.stats.coordinates

    @property
    def dims(self) -> Dims:
        return factor_dims(given(self.stats.factor)) if self.data is None else self.data.dims

    @property
    def n_samples(self) -> Operand:
        """The rows that its sums run over."""
        return float(self.dims.n_rows) if self.data is None else self.data.n_samples

    @property
    def batch(self) -> Shape:
        """The leading axes of the solution, to which the penalty and the start may add."""
        return batch_shape(self.stats.xy, self.penalty.l1, self.penalty.l2, *(self.start or ()))

    @property
    def operator(self) -> RowOperator | FactorOperator:
        """Products with the centred features."""
        if self.data is None:
            return FactorOperator(self.backend, self.stats)
        return RowOperator(self.data, self.stats)

    @property
    def rows(self) -> Source:
        """The data in the coordinates of the statistics, which a solution is in too."""
        return given(self.data).in_coordinates(self.coordinates)

    @property
    def has_gram(self) -> bool:
        return self.stats.gram is not None

    @property
    def hessian(self) -> Array:
        gram, l2 = given(self.stats.gram), self.penalty.l2
        return gram if l2 is None else self.backend.add_diagonal(gram, l2)

    @property
    def diagonal(self) -> Array:
        """Of the Hessian, (..., d, 1)."""
        l2 = self.penalty.l2
        return self.stats.var_x if l2 is None else self.stats.var_x + l2

    @property
    def determined(self) -> Array | None:
        """Which coefficients the data or the penalty says anything about, or None if all."""
        varies, l2 = self.stats.varies, self.penalty.l2
        return varies if varies is None or l2 is None else varies | (l2 > self.stats.noise)

    def jacobi(self, moves: Array | None = None) -> Array:
        """One over the Hessian's diagonal, or zero unless it `moves`. By default, determined ones do."""
        backend, moves = self.backend, self.determined if moves is None else moves
        curvature = self.diagonal if moves is None else backend.xp.where(moves, self.diagonal, 0.0)
        return backend.safe_divide(1.0, curvature)

    def hessian_product(self, vectors: Array) -> Array:
        """From the rows, whether or not there is a Gram matrix."""
        params = Params(vectors, -self.stats.mean_x @ vectors)
        return self.gradient(vectors, self.operator.residual_stats(params, with_targets=False))

    # The same problem, prepared for a method

    def with_gram(self) -> Problem:
        if self.has_gram:
            return self
        return self._replace(stats=self.stats._replace(gram=_gram(self)))

    def with_qr(self) -> Problem:
        """With a QR factor of at least d rows, which takes a pass unless there is one."""
        factor = self.stats.factor
        if factor is None:
            return self._replace(stats=RowOperator(given(self.data), self.stats).with_qr())
        if factor.r.shape[-2] < factor.r.shape[-1]:
            return self._replace(stats=self.stats._replace(factor=factor.reduced(self.backend)))
        return self

    def with_data(self, change: Callable[[Dataset], Dataset]) -> Problem:
        return self if self.data is None else self._replace(data=self.data.apply(change))

    def materialised(self) -> Problem:
        return self.with_data(Dataset.materialised)

    def without_rows(self) -> Problem:
        """For work on its Gram matrix, which can then move to the host or share a compiled program."""
        backend = self.backend
        if (
            self.data is None
            or (backend.on_cpu and not backend.sizes.compiles)
            or not self.has_gram
        ):
            return self
        return self._replace(data=Outline.of(self.data))

    def on_gram[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(self, ...)`: many small steps, which read no rows if there is a Gram matrix."""
        if not self.has_gram or self.dims.is_wide:
            return function(self, *arguments)
        return self.backend.flow.sequentially(function, self.without_rows(), *arguments)

    def take_columns(self, index: Array) -> Problem:
        """Of the features at `index`, (..., m, 1), without a start. It must have no Gram matrix."""
        backend, stats, row = self.backend, self.stats, index.mT

        def take[T](columns: T) -> T:
            return map_arrays(lambda column: backend.gather(column, index, -2), columns)

        names = "var_x", "xy", "noise", "varies", "peak"
        stats = stats._replace(
            coordinates=stats.coordinates.take_columns(backend, row),
            mean_x=backend.gather(stats.mean_x, row, -1),
            factor=stats.factor
            and stats.factor._replace(r=backend.gather(stats.factor.r, row, -1)),
            **{name: take(getattr(stats, name)) for name in names},
        )
        penalty = take(self.penalty)
        return Problem(self.precision, stats, penalty, self.data and self.data.take_columns(row))

    def starting_at(self, coef: Array) -> Problem:
        return self._replace(start=self.with_best_intercept(coef))

    def upcast(self) -> Problem:
        return self._replace(
            precision=self.precision.upcast(), data=self.data and self.data.upcast()
        )

    @property
    def can_remeasure(self) -> bool:
        """Whether its sums could be wider. A trace would pay for that in every program."""
        return self.data is not None and not self.precision.is_widest and not self.backend.traced

    def remeasured(self) -> Problem:
        """With its statistics, and all further passes, in the widest float."""
        wider, old = self.upcast(), self.stats
        stats = measure(
            given(wider.data), old.coordinates._replace(shifts_afterwards=False), self.has_gram
        )
        return wider._replace(
            stats=stats._replace(noise=old.noise, varies=old.varies, peak=old.peak)
        )

    def for_many_passes(self, digits: float | None = None) -> Problem:
        """Where it costs no more than `digits`, its residual passes then copy no block."""
        if self.data is None:
            return self
        return self._replace(stats=shifting_afterwards(self.data, self.stats, digits))

    # Steps

    def with_best_intercept(self, coef: Array) -> Params:
        return Params(coef, self.stats.mean_y - self.stats.mean_x @ coef)

    def solution(self, coef: Array) -> Solution:
        if (shape := tuple(coef.shape[-2:])) != (wanted := tuple(self.stats.xy.shape[-2:])):
            raise ValueError(f"coef must end in (features, targets), {wanted}, but has {shape}.")
        params = self.with_best_intercept(coef)
        return Solution(params, self.coordinates.intercept(params))

    def residual_stats(self, params: Params, precisely: bool = False) -> ResidualStats:
        if precisely:
            return self.operator.precise_residual_stats(params)
        return self.operator.residual_stats(params)

    def gradient(self, coef: Array, found: ResidualStats) -> Array:
        """Of the smooth part of the cost, with the intercept following `coef`."""
        return self.penalty.plus_l2_gradient(
            found.product - self.stats.mean_x.mT * found.mean, coef
        )

    def gradient_at(self, coef: Array) -> Array:
        """The same, from the Gram matrix if there is one, and else by a pass."""
        if self.stats.gram is None:
            return self.gradient(coef, self.residual_stats(self.with_best_intercept(coef)))
        gradient = self.backend.products.matmul(self.stats.gram, coef) - self.stats.xy
        return self.penalty.plus_l2_gradient(gradient, coef)

    def correction(self, step: Array, found: ResidualStats) -> Params:
        """The change of params with these residuals, when their coefficients change by `step`."""
        change = -found.mean - self.stats.mean_x @ step
        return Params(step, change if self.stats.intercept else 0 * change)

    def newton_step(self, params: Params, solve: Callable[[Array], Array]) -> Params:
        """A step against the rows, with the signs of the coefficients held."""
        found, backend = self.residual_stats(params), self.backend
        gradient = self.gradient(params.coef, found)
        if self.penalty.l1 is not None:
            gradient = gradient + self.penalty.l1 * backend.sign(backend.detach(params.coef))
        return params.plus(self.correction(-solve(gradient), found))

    # Errors. All are squared, among columns of unit variance, and one for each target.

    @property
    def eps(self) -> Operand:
        """The relative rounding of the sums in its statistics."""
        return accuracy.sums_eps(self.precision, self.stats)

    @property
    def rounds_features(self) -> bool:
        """Whether its features would be computed more accurately in the widest float."""
        return self.data is not None and self.data.dims.is_computed and not self.precision.is_widest

    @property
    def has_cheap_passes(self) -> bool:
        return self.data is None or self.data.dims.is_small

    def rounding(self) -> Rounding:
        return accuracy.gram_rounding(
            self.precision, self.stats, self.diagonal, self.rounds_features
        )

    def size(self, coef: Array) -> Array:
        """Σ Hⱼⱼ·coefⱼ²."""
        return self.diagonal.mT @ (coef * coef)

    def error_scale(self, coef: Array, free: Array | None, in_data: bool = False) -> Array:
        """`in_data` says that only the data's sums have rounded, whose errors a penalty damps."""
        diagonal = self.diagonal
        variance = self.stats.var_x if in_data else diagonal
        return accuracy.error_scale(self.backend, self.stats, variance, diagonal, coef, free)

    def residual_variance(self, coef: Array) -> Array:
        return accuracy.residual_variance(self.backend, self.stats, coef)

    def refinement_floor(self, coef: Array, condition: Array) -> Array:
        """The error that refinement in the working dtype cannot get below."""
        size = self.size(coef) + self.stats.mean_y**2
        variance, n_rows = self.residual_variance(coef), self.operator.effective_rows
        eps, n_features = self.precision.working_eps, self.dims.n_features
        return accuracy.refinement_floor(eps, size, variance, condition, n_rows, n_features)


@kernel
def _gram(problem: Problem) -> Array:
    return problem.operator.gram()
