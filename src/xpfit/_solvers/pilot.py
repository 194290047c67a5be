"""A guess, from pilot rows, at whether float32 sums will do.

A pass over few columns is bound by memory, so one in float64 costs less than one in float32 and a
second to refine. A wrong guess costs only time, since the solver judges its error on all rows.
"""

from __future__ import annotations

from xpfit._backend import NARROW, batch_shape
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import factorize
from xpfit._stats.sample import Sample
from xpfit._stats.statistics import centre_and_measure

#: With so many rows for each feature, chance adds only 3% to each variance inflation factor.
_ROWS_PER_FEATURE = 32
#: The guess costs little beside a pass over this many values, and this many times the pilot rows.
_FEWEST_VALUES, _FEWEST_PILOTS = 2**20, 16


def widened_if_needed(sample: Sample, penalty: Penalty) -> Sample:
    """For an exact solver that is about to sum the Gram matrix."""
    backend, data = sample.backend, sample.data
    if not isinstance(data, Dataset) or sample.stats is not None or not _repays_guess(data):
        return sample
    if penalty.standardize or not penalty.is_shared or batch_shape(penalty.l2):
        penalty = Penalty()  # one Hessian without a penalty stands for all
    pilot = data.subsample(_ROWS_PER_FEATURE * data.dims.n_features).upcast()
    stats, _ = centre_and_measure(pilot, Coordinates(), sample.intercept, True)
    problem = Problem(sample.precision, stats, penalty)
    error = factorize.by_cholesky(problem, stats.var_x > stats.noise).error
    if backend.all(error < sample.precision.tolerance):
        return sample
    return sample._replace(precision=sample.precision.upcast(), data=data.upcast())


def _repays_guess(data: Dataset) -> bool:
    """A GPU may be far slower in float64, and a compiler would make one more program."""
    backend, (n_rows, n_features, _, batch, _, is_computed) = data.backend, data.dims
    if not backend.on_cpu or backend.traced or backend.sizes.compiles or batch or is_computed:
        return False
    n_pilots = n_rows / (_ROWS_PER_FEATURE * n_features)
    is_long = n_rows * n_features >= _FEWEST_VALUES and n_pilots >= _FEWEST_PILOTS
    return is_long and n_features <= NARROW
