"""Least squares and ridge with more features than rows, by the system of `dual_system.py`.

It is solved and refined against the rows, in the stages of `normal.py`: by Cholesky where that can
be trusted, in the working dtype or else in the widest float; by QR where not; and last with
compensated products if need be. Errors are squared, and are those of coef / scale.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xpfit._backend import batch_shape, kernel
from xpfit._backend.batches import update_where
from xpfit._linalg.tolerances import MAX_CONTRACTION, MAX_REFINEMENTS
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.base import method_code, with_refinement
from xpfit._solvers.exact.dual_system import DualSystem, by_cholesky_of, by_qr_of
from xpfit._solvers.exact.normal import FIXED_REFINEMENTS
from xpfit._types import Array, given

#: In eps², the rounding of each residual, and of the sums of Zᵀ·α.
_RESIDUAL_ROUNDING, _SUM_ROUNDING = 2**2, 4**2
#: Passes need not centre columns whose means are within two deviations of zero.
_SPARED_DIGITS = math.log10(2)


class _Iterate(NamedTuple):
    coef: Array
    alpha: Array
    #: What the steps so far have left, for each target.
    error: Array
    method: Array


def solve(problem: Problem) -> Solution:
    problem = problem.materialised().for_many_passes(_SPARED_DIGITS)
    system = by_cholesky_of(problem, problem.determined)
    found = solve_with(problem, system)
    untrusted = problem.backend.xp.broadcast_to(
        ~system.factorization.is_trusted, given(found.rank).shape
    )
    again = _in_widest if problem.can_remeasure else _by_qr
    return update_where(problem.backend, untrusted, again, (problem,), found)


def _in_widest(problem: Problem) -> Solution:
    return solve(problem.upcast())


def _by_qr(problem: Problem) -> Solution:
    problem = problem.upcast()
    return solve_with(problem, by_qr_of(problem))


def solve_with(problem: Problem, system: DualSystem) -> Solution:
    iterate, needed = _in_working_dtype(problem, system)
    inputs, current = (problem, system, iterate), (iterate.coef, iterate.method)
    coef, method = update_where(problem.backend, needed, _precisely, inputs, current)
    rank = problem.backend.xp.broadcast_to(system.factorization.rank, needed.shape)
    return problem.solution(coef)._replace(rank=rank, method=method)


@kernel
def _in_working_dtype(problem: Problem, system: DualSystem) -> tuple[_Iterate, Array]:
    """The solution, and which problems still need refinement."""
    backend, xp, factorization = problem.backend, problem.backend.xp, system.factorization
    coef, alpha = _correction(problem, system, problem.operator.targets(), precisely=False)
    method = method_code(backend, "dual cholesky" if system.basis is None else "dual qr")
    first = _Iterate(coef, alpha, _error_of_step(problem, system, coef), method)

    columns, filters = backend.sum(factorization.root**2).mT, factorization.filters
    trace = backend.sum(columns if filters is None else columns * filters)

    def floor(iterate: _Iterate) -> Array:
        """The error that the rounding of a pass leaves."""
        terms = problem.stats.var_y + backend.sum(problem.stats.var_x * iterate.coef**2)
        residuals = _RESIDUAL_ROUNDING * terms * trace / problem.dims.n_rows
        sums = _SUM_ROUNDING * system.filler * backend.sum(iterate.alpha**2)
        return problem.precision.working_eps**2 * (residuals + sums)

    def is_improving(iterate: _Iterate) -> Array:
        removable = xp.where(iterate.error > floor(iterate), iterate.error, 0.0)
        return _needs_refinement(problem, system, iterate.coef, removable)

    last = backend.flow.while_loop(
        lambda iterate: _refined(problem, system, iterate, False),
        first,
        is_improving,
        MAX_REFINEMENTS,
    )
    needed = _needs_refinement(problem, system, last.coef, last.error + floor(last))
    return last, xp.broadcast_to(needed, (*batch_shape(last.coef), 1, 1))


@kernel
def _precisely(problem: Problem, system: DualSystem, iterate: _Iterate) -> tuple[Array, Array]:
    backend = problem.backend
    problem = problem.upcast()
    coef, alpha, error, method = iterate
    # No residual shows what rounding has added outside the span of the rows, but Zᵀ·α does.
    spanned = system.scale * system.scale * problem.operator.rmatvec(alpha, precisely=True)
    if system.basis is None:
        coef = spanned
    else:
        coef, alpha = _without_defect(problem, system, coef, alpha, spanned)
    last = backend.flow.while_loop(
        lambda iterate: _refined(problem, system, iterate, precisely=True),
        _Iterate(coef, alpha, error + math.inf, method),
        lambda iterate: _needs_refinement(problem, system, iterate.coef, iterate.error),
        MAX_REFINEMENTS + 1 if backend.can_stop else FIXED_REFINEMENTS,
    )
    return last.coef, last.method


def _without_defect(
    problem: Problem, system: DualSystem, coef: Array, alpha: Array, spanned: Array
) -> tuple[Array, Array]:
    """coef and α, moved so that coef is `spanned` by α, while their residual stays as it is.

    With the defect e = coef − Zᵀ·α and K = Z·Zᵀ + ridge, α gains K⁻¹·Z·e and coef Zᵀ·K⁻¹·Z·e − e.
    """
    backend, matmul, basis = problem.backend, problem.backend.products.matmul, given(system.basis)
    root, *_, filters = system.factorization
    scaled, defect = [
        backend.safe_divide(1.0, system.scale) * one for one in (coef, coef - spanned)
    ]
    # Beside a very large column, the rounding of α makes a defect that is itself no correction.
    is_small = backend.sum(defect * defect) < MAX_CONTRACTION * backend.sum(scaled * scaled)
    defect = backend.xp.where(is_small, defect, 0.0)
    along = matmul(basis.mT, defect)
    along = along if filters is None else filters * along
    return coef + system.scale * (matmul(basis, along) - defect), alpha + matmul(root, along)


def _refined(problem: Problem, system: DualSystem, iterate: _Iterate, precisely: bool) -> _Iterate:
    right = -problem.operator.residuals(iterate.coef, precisely) - system.ridge * iterate.alpha
    coef, alpha = _correction(problem, system, right, precisely)
    error = _error_of_step(problem, system, coef)
    return _Iterate(
        iterate.coef + coef, iterate.alpha + alpha, error, with_refinement(iterate.method)
    )


def _correction(
    problem: Problem, system: DualSystem, right: Array, precisely: bool
) -> tuple[Array, Array]:
    """coef and α for this right side."""
    matmul, operator = problem.backend.products.matmul, problem.operator
    along = system.factorization.half_solve(problem.backend, right)
    alpha = matmul(system.factorization.root, along)
    if system.basis is None:
        coef = system.scale * (system.scale * operator.rmatvec(alpha, precisely))
    else:
        coef = system.scale * matmul(system.basis, along)
    if system.unpenalised is not None:
        left = right - operator.matvec(coef)
        coef = coef + _correction(problem, system.unpenalised, left, precisely)[0]
    return coef, alpha


def _whole_scale(system: DualSystem) -> Array:
    return system.scale if system.unpenalised is None else system.scale + system.unpenalised.scale


def _error_of_step(problem: Problem, system: DualSystem, step: Array) -> Array:
    scaled = step * problem.backend.safe_divide(1.0, _whole_scale(system))
    return system.factorization.error**2 * problem.backend.sum(scaled * scaled)


def _needs_refinement(problem: Problem, system: DualSystem, coef: Array, error: Array) -> Array:
    """Whether an error is too much in the user's units, where refinement can mend it."""
    backend = problem.backend
    units = problem.coordinates.coef_units(problem.backend)
    exposure = backend.max(units * _whole_scale(system)) ** 2
    allowed = problem.precision.tolerance**2 * backend.sum((units * coef) ** 2)
    usable = system.factorization.is_trusted | (system.basis is not None)
    return usable & backend.any_per_problem(error * exposure > allowed)
