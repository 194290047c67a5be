"""The choice of a route. The method that a problem starts with, by its shape and size.

Size decides only the speed: each route keeps the promised accuracy. Within a route, values decide how
much care is taken, and a dataset that `is_small` gets more than is promised, since it costs so little.

    penalty        shape          solver            reads
    none or l2     tall           NormalEquations   the Gram matrix
    none or l2     wide           DualEquations     products; as if tall for a small live ridge
    l1, bounds     tall           ActiveSet         the Gram matrix if it repays, or else products
    l1, bounds     wide           Screening         products
    none or l2     sparse, many   ConjugateGradients  products
    l1, bounds     sparse, many   ProjectedNewton   products
    any            any            BatchGD           the Gram matrix if it repays, or else products
    none or l2     any            SGD, MiniBatchGD  rows
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from xpfit._backend import NARROW
from xpfit._data.source import Dims
from xpfit._objective.penalty import Penalty
from xpfit._solvers.base import Solver
from xpfit._solvers.descent.batch import BatchGD
from xpfit._solvers.descent.stochastic import SGD, MiniBatchGD
from xpfit._solvers.exact import ActiveSet, DualEquations, NormalEquations, Screening
from xpfit._solvers.exact.sparse import ConjugateGradients, ProjectedNewton
from xpfit._stats.sample import Sample

SolverName = Literal["normal", "batch", "sgd", "minibatch"]

#: "normal" stands for whichever exact solver the problem calls for.
SOLVERS: dict[str, Solver] = {
    "normal": NormalEquations(),
    "batch": BatchGD(),
    "sgd": SGD(),
    "minibatch": MiniBatchGD(),
}
_DUAL, _ACTIVE_SET, _SCREENING = DualEquations(), ActiveSet(), Screening()
_CONJUGATE, _PROJECTED_NEWTON = ConjugateGradients(), ProjectedNewton()

#: Conjugate gradients seldom need more steps than this on z-scored columns.
_TYPICAL_STEPS = 40
#: A Gram matrix costs as much as a few passes, and one more for each so many features.
_GRAM_PASSES, _FEATURES_PER_PASS = 3, 30
#: A descent builds one up to this size, or beyond it if it stays a small share of X.
_LIGHT_GRAM, _LIGHT_SHARE = 512, 1 / 80
#: Merging QR factors costs each fold as much as the passes over so many rows per feature.
_ROWS_PER_MERGE = 8
#: Up to this many features the folds are rather solved as one batch, which needs their factors.
_CHEAPLY_MERGED = 256


class Route(NamedTuple):
    solver: Solver
    #: Whether the first pass builds the d × d Gram matrix.
    gram: bool
    #: Whether the solver may build it later, by what it finds.
    may_hold_gram: bool


def iterates(dims: Dims) -> bool:
    """Whether the default solver works from products alone."""
    return dims.is_sparse and not dims.suits_gram


def select(
    sample: Sample, penalty: Penalty, solver: Solver = SOLVERS["normal"], is_path: bool = False
) -> Route:
    """`is_path` says that many penalties will be solved in turn."""
    dims = sample.dims
    if solver is SOLVERS["normal"]:
        if iterates(dims):
            return Route(_CONJUGATE if penalty.is_smooth else _PROJECTED_NEWTON, False, False)
        if not penalty.is_smooth and dims.is_wide:
            # Screening chooses columns by their values, which a trace cannot.
            return Route(_ACTIVE_SET if sample.backend.traced else _SCREENING, False, False)
        if not penalty.is_smooth:
            is_at_hand = sample.summary is not None or sample.stats is not None
            is_repaid = is_path or is_at_hand or _lasso_repays_gram(dims, penalty)
            return Route(_ACTIVE_SET, is_repaid, True)
        is_dual = dims.is_wide and not _is_small_live_ridge(sample, penalty)
        return Route(_DUAL, False, False) if is_dual else Route(solver, True, True)
    if not penalty.is_smooth and not solver.takes_l1:
        raise ValueError(
            f"{type(solver).__name__} takes neither l1 nor bounds, such as positive=True. "
            'Use solver="normal" or solver="batch".'
        )
    gram = solver.needs == "statistics"
    if isinstance(solver, BatchGD):
        gram = _descent_repays_gram(dims, solver)
    return Route(solver, gram, gram)


def _is_small_live_ridge(sample: Sample, penalty: Penalty) -> bool:
    """Its calls cost more than its arithmetic, and the dual system's derivative takes twice as many."""
    is_small = sample.dims.is_small and sample.dims.n_features <= NARROW and penalty.l2 is not None
    backend = sample.backend
    is_eager = not backend.sizes.compiles and not backend.traced
    return is_small and is_eager and backend.may_differentiate((sample, penalty))


def _lasso_repays_gram(dims: Dims, penalty: Penalty) -> bool:
    """A sparse solution needs few of the covariances of many features, unless targets share them."""
    is_narrow = dims.n_features <= NARROW * dims.n_targets
    is_dear_to_read = dims.is_computed or dims.is_sparse
    return is_narrow or dims.is_small or is_dear_to_read or penalty.l1 is None


def _descent_repays_gram(dims: Dims, solver: BatchGD) -> bool:
    """It gives the same steps at O(d²) each."""
    n_steps = solver.epoch_limit if solver.is_unrolled else min(solver.epoch_limit, _TYPICAL_STEPS)
    is_light = dims.n_features <= max(_LIGHT_GRAM, _LIGHT_SHARE * dims.n_rows)
    cost = _GRAM_PASSES + dims.n_features / _FEATURES_PER_PASS
    return is_light and dims.suits_gram and n_steps >= cost


def summary_is_smaller(n_rows: int, n_features: int) -> bool:
    """Whether a summary is under half the size of the rows, and so can take their place."""
    return n_rows > 2 * (n_features + 1)


def repays_summary(dims: Dims) -> bool:
    """For many fits of the same rows. A small dataset is read again more quickly than summarised."""
    return summary_is_smaller(*dims[:2]) and dims.suits_gram and not dims.is_small


def folds_keep_rows(dims: Dims, n_folds: int) -> bool:
    """Whether their QR factors would take longer to merge than their rows to read."""
    n_rows, n_features, *_ = dims
    is_dear = n_features > _CHEAPLY_MERGED and n_rows <= _ROWS_PER_MERGE * n_folds * n_features
    return is_dear and n_folds * n_features <= 2 * n_rows  # the sums take at most twice the table


def leverages_need_dual(sample: Sample) -> bool:
    """With as many parameters as rows, all leverages are near one. The dual form does not mind."""
    return sample.dims.n_rows <= sample.dims.n_features + sample.intercept


def read_solver(solver: object) -> Solver:
    if isinstance(solver, str) and solver in SOLVERS:
        return SOLVERS[solver]
    if isinstance(solver, Solver):
        return solver
    raise ValueError(
        f"solver must be one of {', '.join(map(repr, SOLVERS))}, or a solver with its settings, "
        f"such as BatchGD(learning_rate=0.1), but is {solver!r}."
    )
