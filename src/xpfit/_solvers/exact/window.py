"""The lasso at a window of neighbouring penalties, on one working set.

Most active coefficients are *firm*: far from zero and from their bounds, so that their face will not
change within the window. One factorisation eliminates them. With the Hessian in blocks,

    H = [[A, B], [Bᵀ, C]],    root·rootᵀ = A⁻¹,    coupling = rootᵀ·B,

the others then face a small lasso whose Hessian is the Schur complement C − couplingᵀ·coupling.
Arrays of the window's points have those along their first axis.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._backend.batches import count_per_block
from xpfit._linalg.factorization import probe_vectors, probed_condition
from xpfit._objective.penalty import Penalty
from xpfit._objective.problem import Problem
from xpfit._solvers.exact import active_set, working_set
from xpfit._solvers.exact.active_set import Hessian, Quadratic
from xpfit._solvers.exact.working_set import Point, Step, WorkingSet
from xpfit._types import Array, given


class System(NamedTuple):
    """The damped Hessian of a working set, whose firm coefficients come first."""

    chosen: WorkingSet
    schur: Array
    #: None if no coefficient is firm.
    root: Array | None
    coupling: Array | None
    #: That of the Schur complement, where the rows limit it.
    most_rank: Array | None
    #: Whether l2 differs within the window, and so is left out. Then none is firm.
    lacks_l2: bool

    @property
    def n_firm(self) -> int:
        return 0 if self.root is None else self.root.shape[-1]

    @property
    def size(self) -> int:
        return self.n_firm + self.schur.shape[-1]

    def firm[T](self, columns: T) -> T:
        return map_arrays(lambda column: column[..., : self.n_firm, :], columns)

    def others[T](self, columns: T) -> T:
        return map_arrays(lambda column: column[..., self.n_firm :, :], columns)

    def eliminate(self, backend: Backend, right: Array) -> tuple[Array | None, Array]:
        """Forward substitution: the firm part of a right side, and that of the Schur complement."""
        if self.root is None or self.coupling is None:
            return None, right
        matmul = backend.products.matmul
        along = matmul(self.root.mT, self.firm(right))
        return along, self.others(right) - matmul(self.coupling.mT, along)

    def firm_part(self, backend: Backend, along: Array | None, others: Array) -> Array:
        """Back substitution: the firm part of the solution, given the rest of it."""
        if self.root is None or self.coupling is None or along is None:
            return self.firm(others)
        matmul = backend.products.matmul
        return matmul(self.root, along - matmul(self.coupling, others))


@kernel
def factorize(problem: Problem, chosen: WorkingSet, n_firm: int, lacks_l2: bool) -> System:
    """`problem` has the penalty of any of the window's points."""
    backend, index = problem.backend, chosen.positions
    size = problem.dims.n_features if index is None else index.shape[-2]
    most_rank = working_set.rank_limit(problem, size)
    if lacks_l2:
        problem = problem._replace(penalty=problem.penalty._replace(l2=None))
    hessian = working_set.damped_hessian(problem, chosen, working_set.damping(problem, size)).matrix
    if not n_firm:
        return System(chosen, hessian, None, None, most_rank, lacks_l2)
    inverse = backend.linalg.invert_lower(backend.linalg.cholesky(hessian[..., :n_firm, :n_firm]))
    coupling = inverse @ hessian[..., :n_firm, n_firm:]
    schur = hessian[..., n_firm:, n_firm:] - coupling.mT @ coupling
    most_rank = None if most_rank is None else most_rank - n_firm
    return System(chosen, schur, inverse.mT, coupling, most_rank, lacks_l2)


@kernel
def follow(problems: Problem, system: System, start: Point, before: Array, ratios: Array) -> Step:
    """From the solution at the last penalty, and the coefficients at the one `before`.

    While a face holds, the path is a straight line. So each search starts on the line through the
    last two solutions, `ratios` times their distance further on.
    """
    backend, xp = problems.backend, problems.backend.xp
    point, penalty, diagonal = system.chosen.take(
        backend, (start, problems.penalty, problems.diagonal)
    )
    along, gradient = system.eliminate(backend, _slope(backend, system, point, penalty))
    origin, noise, own = system.others((point.coef, point.noise, penalty))
    lengths = xp.sqrt(xp.abs(diagonal[0, ...] if own.l2 is not None else diagonal))
    vectors = probe_vectors(backend, system.size)
    probes_along, own_probes = system.eliminate(backend, lengths * vectors)

    def advance(
        trail: tuple[Array, Array], gradient: Array, l1: Array, l2: Array, ratio: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (before, last), here = trail, own._replace(l1=l1)
        guess = here.extrapolated(backend, last, last + ratio * (last - before))
        hessian = _hessian(backend, system, l2)
        quadratic = Quadratic(hessian, gradient + hessian.times(guess - origin), guess, noise / 2)
        coef, factor = active_set.minimise(backend, quadratic, here, system.most_rank)
        return (last, coef), (coef, factor.active, factor.solve(backend, own_probes))

    trail = system.others(system.chosen.take(backend, before)), origin
    _, (others, active, solved) = backend.flow.scan(
        advance, trail, gradient, own.l1, own.l2, ratios
    )
    solved = backend.concat([system.firm_part(backend, probes_along, solved), solved], -2)
    active = backend.concat([system.firm(penalty.is_free(point.coef)), active], -2)
    condition = probed_condition(backend, vectors, solved, xp.where(active, lengths, 0.0))
    return step_to(problems, system, start.coef, along, others, condition)


@kernel
def correct(problems: Problem, system: System, points: Point, condition: Array) -> Step:
    """A further step from each point of the window."""
    backend = problems.backend
    point, penalty = system.chosen.take(backend, (points, problems.penalty))
    along, gradient = system.eliminate(backend, _slope(backend, system, point, penalty))
    coef, noise, own = system.others((point.coef, point.noise, penalty))

    def advance(
        _: None, gradient: Array, coef: Array, noise: Array, l1: Array | None, l2: Array | None
    ) -> tuple[None, Array]:
        quadratic = Quadratic(_hessian(backend, system, l2), gradient, coef, noise / 2)
        here = own._replace(l1=l1)
        return None, active_set.minimise(backend, quadratic, here, system.most_rank)[0]

    # The points do not depend on each other, so they are one batch if all their factors fit a block.
    stacks, n_entries = (gradient, coef, noise, own.l1, own.l2), system.schur.shape[-1] ** 2
    if not backend.traced and math.prod(problems.batch) <= count_per_block(backend, n_entries):
        _, others = advance(None, *stacks)
    else:
        _, others = backend.flow.scan(advance, None, *stacks)
    return step_to(problems, system, points.coef, along, others, condition)


def _hessian(backend: Backend, system: System, l2: Array | None) -> Hessian:
    schur = system.schur
    return Hessian(backend.add_diagonal(schur, given(l2)) if system.lacks_l2 else schur)


def _slope(backend: Backend, system: System, point: Point, penalty: Penalty) -> Array:
    """The gradient, with the part of l1 that the firm coefficients' signs fix."""
    if penalty.l1 is None or not system.n_firm:
        return point.gradient
    is_firm = backend.arange(system.size)[:, None] < system.n_firm
    return point.gradient + penalty.l1 * backend.xp.where(is_firm, backend.sign(point.coef), 0.0)


def step_to(
    problems: Problem,
    system: System,
    start: Array,
    along: Array | None,
    others: Array,
    condition: Array,
) -> Step:
    """The firm coefficients follow the others. It is sound only if they stay on their face."""
    backend, xp = problems.backend, problems.backend.xp
    origin, penalty = system.chosen.take(backend, (start, problems.penalty))
    firm = system.firm(origin) - system.firm_part(backend, along, system.others(origin) - others)
    coef = backend.concat([firm, others], -2)
    stays = system.firm(penalty).project_to_face(backend, firm, system.firm(origin)) == firm
    sound = backend.all_per_problem(stays) & backend.all_per_problem(xp.isfinite(coef))
    error = working_set.contraction(problems, condition, working_set.damping(problems, system.size))
    coef = system.chosen.put(backend, start, xp.where(sound, coef, origin))
    return Step(coef, condition, error, sound)
