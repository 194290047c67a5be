"""The types that a problem is solved in, and the errors that follow from them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from xpfit._backend import Backend
from xpfit._types import Array, DType, Operand

#: A factorisation is fit to refine with if each step leaves at most this share of the error.
MAX_CONTRACTION = 0.01
#: Two digits a step, from at least two, reach the tolerance of any type in this many.
MAX_REFINEMENTS = 6
#: A value this many roundings from another is no rounding of it: a few operations cannot do that.
CLEAR_OF_ROUNDING = 8
#: For fits that are only scored. It is far finer than any choice among penalties turns on.
_SCORING_TOLERANCE = 1e-9
#: No ratio of their roots is rational. Two entries of a sine that agree at one of these frequencies
#: are therefore no more likely to agree at another, as they would be at its multiples.
_SQUARE_FREE = (1, 2, 3, 5, 6, 7, 10, 11)

#: What an answer is for: a result, a score on other rows, or a result whose derivatives will be taken
#: with its factorisation.
Goal = Literal["result", "score", "derivative"]


class Precision(NamedTuple):
    backend: Backend
    #: The type of the results, and that of the arithmetic on the rows, which may be wider.
    result: DType
    working: DType
    goal: Goal = "result"

    @property
    def eps(self) -> float:
        return self.backend.eps(self.result)

    @property
    def working_eps(self) -> float:
        return self.backend.eps(self.working)

    @property
    def name(self) -> str:
        return "float32" if self.result == self.backend.xp.float32 else "float64"

    @property
    def is_widest(self) -> bool:
        """Whether the device has no wider arithmetic."""
        return bool(self.working == self.backend.accum_dtype)

    @property
    def is_float32(self) -> bool:
        """Whether the arithmetic is."""
        return bool(self.working == self.backend.xp.float32)

    def rounded(self, values: Array) -> Array:
        """The nearest that the working dtype holds, still in the accumulation dtype."""
        backend = self.backend
        return values if self.is_widest else backend.upcast(backend.cast(values, self.working))

    def upcast(self) -> Precision:
        return Precision(self.backend, self.result, self.backend.accum_dtype, self.goal)

    @property
    def tolerance(self) -> float:
        """The relative error to stay under: 2e-13 in float64 and 3e-6 in float32.

        That gives up a sixth of the digits, and leaves a margin to the promised 1e-12 and 1e-5.
        """
        return float(
            max(2 * self.eps ** (5 / 6), _SCORING_TOLERANCE if self.goal == "score" else 0.0)
        )

    @property
    def safe_variances(self) -> tuple[float, float]:
        """A range in which products and ratios of two variances stay far from overflow."""
        high = 1e18 if self.is_float32 else 1e120
        return 1 / high, high


def cholesky_error(condition: Array, eps: Operand) -> Array:
    """The relative error of a solve with a Gram matrix: `eps` from its sums, and as much again."""
    return condition * (2 * eps)


def qr_error(backend: Backend, condition: Array, n_columns: int) -> Array:
    """The same by QR, which does not square the condition. Each column takes a few roundings."""
    return backend.xp.sqrt(condition * n_columns) * (4 * backend.accum_eps)


def arithmetic_noise(backend: Backend, eps: float, n_rows: int, n_columns: int) -> float:
    """The singular value that rounding gives a null direction among columns of unit length.

    A column that was computed from the others with a rounding of `eps` carries a random walk of
    them. So do the sums over the rows, much less, since they are blocked and in the widest float.
    """
    computed: float = eps * (4 * n_columns**0.5 + CLEAR_OF_ROUNDING)
    summed: float = backend.accum_eps * n_rows**0.5 / 16
    return computed + summed


def surely_rounding(eps: float) -> float:
    """A difference from one, such as 1 − leverage, that has lost three quarters of its digits."""
    return float(eps**0.75)


def start_vector(backend: Backend, size: int, count: int = 1) -> Array:
    """Fixed columns with no pattern, so that no eigenvector is orthogonal to them."""
    phases = backend.arange(size, backend.accum_dtype)[:, None] ** 2 + 1
    if count == 1:
        return backend.xp.sin(phases)
    frequencies = [number**0.5 for number in _SQUARE_FREE[:count]]
    return backend.xp.sin(phases * backend.from_host(frequencies, backend.accum_dtype))
