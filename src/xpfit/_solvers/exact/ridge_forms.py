"""The normal and the dual equations, as `ridge_path.py` needs them: factor, shift and solve."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from xpfit._backend import Backend, kernel, map_arrays
from xpfit._linalg.factorization import Factorization, assess
from xpfit._linalg.tolerances import cholesky_error, qr_error
from xpfit._objective.problem import Problem, Solution
from xpfit._solvers.exact import dual, dual_system, factorize, normal
from xpfit._solvers.exact.dual_system import DualSystem
from xpfit._types import Array, given


class Shift(NamedTuple):
    """From a band's weakest problem to each of them. Without `vectors` they are all the same."""

    vectors: Array | None
    strengths: Array
    filters: Array
    #: What the eigendecomposition adds to the factorisation's own.
    error: Array


class NormalForm(NamedTuple):
    problem: Problem
    factorization: Factorization
    is_qr: bool

    @staticmethod
    def factorizer(
        problem: Problem, pattern: Array, max_error: float
    ) -> Callable[[float], tuple[NormalForm, Array | None]]:
        """From a strength to the form, and to D^½·W unless that serves no other strength."""
        backend = problem.backend
        remeasured, with_qr = functools.cache(problem.remeasured), functools.cache(problem.with_qr)

        def at(strength: float) -> tuple[NormalForm, Array | None]:
            alone = problem._replace(penalty=problem.penalty._replace(l2=strength * pattern))
            form = NormalForm(problem, _by_cholesky(alone), is_qr=False)
            if problem.can_remeasure and not backend.all(form.factorization.error < max_error):
                wider = remeasured()._replace(penalty=alone.penalty)
                form = NormalForm(remeasured(), _by_cholesky(wider), is_qr=False)
            if not backend.all(form.factorization.error < max_error):
                form = NormalForm(with_qr(), _by_qr(alone._replace(stats=with_qr().stats)), True)
            # A stronger penalty would bring back the directions that a singular factor has dropped.
            root, rank, *_ = form.factorization
            is_regular = backend.all(rank == root.shape[-2])
            return form, backend.xp.sqrt(pattern) * root if is_regular else None

        return at

    def shifted(self, problems: Problem, shift: Shift) -> NormalForm:
        return NormalForm(problems, _shifted(problems, *self[1:], shift), self.is_qr)

    def solve(self, refine: bool) -> Solution:
        found = _estimate(*self)
        if refine:
            return normal.refined(self.problem, self.problem.determined, found).solution()
        return found.solution()._replace(converged=~found.iterate.needs_refinement)


@kernel
def _by_cholesky(problem: Problem) -> Factorization:
    return factorize.by_cholesky(problem, problem.determined)


@kernel
def _by_qr(problem: Problem) -> Factorization:
    return factorize.by_qr(problem, problem.determined)[0]


@kernel
def _shifted(problems: Problem, anchor: Factorization, is_qr: bool, shift: Shift) -> Factorization:
    backend, (root, rank, condition, error, _) = problems.backend, anchor
    if shift.vectors is not None:
        root = root @ shift.vectors
        inverse_diagonal = backend.products.matmul(root * root, shift.filters)
        rounding = problems.rounding()
        _, own, _ = assess(backend, rank, inverse_diagonal, rounding)
        condition = backend.xp.minimum(own, condition)  # a penalty only lowers it
        _, _, error = assess(backend, rank, inverse_diagonal, rounding, condition)
        error = qr_error(backend, condition, root.shape[-2]) if is_qr else error
    return Factorization(root, rank, condition, error + shift.error, shift.filters)


@kernel
def _estimate(problem: Problem, factorization: Factorization, is_qr: bool) -> normal.Estimate:
    """Steps against the Gram matrix, or the QR factor, take out the error of the eigenvectors."""
    backend, products, stats = problem.backend, problem.backend.products, problem.stats

    def corrected(coef: Array, gradient: Array) -> Array:
        return coef - factorization.solve(backend, problem.penalty.plus_l2_gradient(gradient, coef))

    coef = factorization.solve(backend, stats.xy)
    if is_qr:
        factor = given(stats.factor)
        for _ in range(2):  # the first solution came from the covariances
            coef = corrected(coef, products.crossprod(factor.r, factor.misses(backend, coef)))
        return normal.judge_qr(problem, problem.determined, factorization, coef)
    coef = corrected(coef, products.matmul(given(stats.gram), coef) - stats.xy)
    left = factorization._replace(error=cholesky_error(factorization.condition, problem.eps))
    found = normal.judge_cholesky(problem, problem.determined, left, coef)
    return found._replace(factorization=factorization)


class DualForm(NamedTuple):
    problem: Problem
    system: DualSystem

    @property
    def factorization(self) -> Factorization:
        return self.system.factorization

    @property
    def is_qr(self) -> bool:
        return self.system.basis is not None

    @staticmethod
    def factorizer(
        problem: Problem, pattern: Array, max_error: float
    ) -> Callable[[float], tuple[DualForm, Array | None]]:
        """The pattern goes into the scale, so that D is the identity."""
        backend = problem.backend
        scale = 1 / problem.backend.xp.sqrt(pattern)
        gram, wider = dual_system.outer_gram(problem, scale), problem.upcast()
        wider_gram = functools.cache(lambda: dual_system.outer_gram(wider, scale))

        def at(strength: float) -> tuple[DualForm, Array | None]:
            ridge = backend.full((1, 1), strength)
            form = DualForm(problem, dual_system.by_cholesky(problem, gram, scale, ridge))
            if problem.can_remeasure and not backend.all(form.factorization.error < max_error):
                form = DualForm(wider, dual_system.by_cholesky(wider, wider_gram(), scale, ridge))
            if not backend.all(form.factorization.error < max_error):
                rows = dual_system.row_space(problem, scale, ridge)
                form = DualForm(problem, dual_system.by_qr(problem, rows, scale, ridge))
            return form, form.factorization.root

        return at

    def shifted(self, problems: Problem, shift: Shift) -> DualForm:
        return DualForm(problems, _shifted_dual(problems.backend, self.system, shift))

    def solve(self, refine: bool) -> Solution:
        return dual.solve_with(*self)


@kernel
def _shifted_dual(backend: Backend, system: DualSystem, shift: Shift) -> DualSystem:
    root, rank, condition, error, _ = system.factorization
    basis, vectors = system.basis, shift.vectors
    if vectors is not None:
        root, basis = map_arrays(lambda matrix: matrix @ vectors, (root, basis))
    rank = backend.xp.where(shift.strengths > 0, float(system.scale.shape[-2]), rank)
    factorization = Factorization(root, rank, condition, error + shift.error, shift.filters)
    return system._replace(factorization=factorization, ridge=shift.strengths, basis=basis)
