"""A guess, from pilot rows, at whether float32 sums will do.

If not, to start in float64 saves their pass. A wrong guess costs only time, since the solver judges
its error on all rows.
"""

from __future__ import annotations

from xpfit._backend import HOST, NARROW, batch_shape
from xpfit._data.coordinates import Coordinates
from xpfit._data.dataset import Dataset
from xpfit._linalg.tolerances import MAX_CONTRACTION
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import factorize
from xpfit._stats.sample import Sample
from xpfit._stats.statistics import centre_and_measure

#: With so many rows for each feature, chance adds only 3% to each variance inflation factor.
_ROWS_PER_FEATURE = 32
#: The guess costs little beside a pass over this many values, and this many times the pilot rows.
_FEWEST_VALUES, _FEWEST_PILOTS = 2**20, 16
#: Up to here, a pass in float64 even costs less than one in float32 and a second to refine.
_MEMORY_BOUND_FEATURES = 32


def widened_if_needed(sample: Sample, penalty: Penalty) -> Sample:
    """For the normal equations."""
    backend, data = sample.backend, sample.data
    if sample.precision.is_widest or sample.stats is not None or not isinstance(data, Dataset):
        return sample
    if not penalty.is_shared or batch_shape(penalty.l2) or not _repays_guess(data):
        return sample
    pilot = data.subsample(_ROWS_PER_FEATURE * data.dims.n_features).upcast()
    stats, _ = centre_and_measure(pilot, Coordinates(), sample.intercept, True)
    penalty = penalty.times(stats.std(backend)) if penalty.standardize else penalty
    problem = Problem(sample.precision, stats, penalty)
    error = factorize.by_cholesky(problem, stats.var_x > stats.noise).error
    is_memory_bound = data.dims.n_features <= _MEMORY_BOUND_FEATURES
    limit = sample.precision.tolerance if is_memory_bound else MAX_CONTRACTION
    return sample if backend.all(error < limit) else sample.upcast()


def _repays_guess(data: Dataset) -> bool:
    """Other libraries take too long over its many small calls, and a GPU may be slow in float64."""
    dims = data.dims
    n_pilots = dims.n_rows / (_ROWS_PER_FEATURE * dims.n_features)
    is_long = dims.n_rows * dims.n_features >= _FEWEST_VALUES and n_pilots >= _FEWEST_PILOTS
    is_plain = not dims.batch and not dims.is_computed
    return data.backend is HOST and is_long and is_plain and dims.n_features <= NARROW
