"""The QR factor of the weighted, centred rows Z, which squares no condition."""

from __future__ import annotations

from collections.abc import Callable

from xpfit._backend import kernel
from xpfit._data.coordinates import Params
from xpfit._data.source import Block, Fold, Source
from xpfit._linalg.qr import QRFactor
from xpfit._stats.statistics import Statistics
from xpfit._types import Array, given

#: A block is held as it is widened, centred, given its ones, stacked, joined and factored.
_COPIES = 6
#: Down to this eigenvalue of the correlations, the Gram matrix loses at most two bits beside QR.
FLAT = 1 / 16


@kernel
def blocked_qr(rows: Source, intercept: bool) -> tuple[QRFactor, Array, Array]:
    """Also the means that it finds."""

    def read(block: Block) -> tuple[Array, Array]:
        return block.x, 0 * block.x[..., :1] if block.targets is None else block.y

    return _of_columns(rows.upcast().densely(), intercept, read, rows.dims.n_features, _COPIES)


def _of_columns(
    rows: Source,
    intercept: bool,
    read: Callable[[Block], tuple[Array, Array]],
    n_columns: int,
    copies: int,
) -> tuple[QRFactor, Array, Array]:
    """Each block is stacked under the triangle so far."""
    backend, xp, dims = rows.backend, rows.backend.xp, rows.dims
    lead = int(intercept)  # a first column of ones takes the means out of the others

    def absorb(state: QRFactor, block: Block) -> QRFactor:
        x, y = read(block)
        x = xp.concat([xp.ones_like(x[..., :1]), x], axis=-1) if lead else x
        if block.weights is not None:
            x, y = xp.sqrt(block.weights) * x, xp.sqrt(block.weights) * y
        x, y = backend.concat([state.r, x], -2), backend.concat([state.c, y], -2)
        return QRFactor(x, y, state.rest).reduced(backend)

    def join(factors: list[QRFactor]) -> QRFactor:
        r, c, rest = [xp.concat(parts, axis=-2) for parts in zip(*factors, strict=True)]
        return QRFactor(r, c, backend.norm(rest)).reduced(backend)

    size, n_targets = n_columns + lead, max(1, dims.n_targets)
    shapes = (
        (*dims.x_batch, size, size),
        (*dims.batch, size, n_targets),
        (*dims.batch, 1, n_targets),
    )
    fold = Fold(lambda: QRFactor(*[backend.full(shape, 0) for shape in shapes]), absorb, join)
    r, c, rest = rows.fold(fold, copies)
    tops = r[..., :1, lead:], c[..., :1, :]
    mean_x, mean_y = [top / r[..., :1, :1] if lead else 0 * top for top in tops]
    scale = rows.n_samples**-0.5
    factor = QRFactor(r[..., lead:, lead:] * scale, c[..., lead:, :] * scale, rest * scale)
    return factor, mean_x, mean_y


def by_deflation(rows: Source, stats: Statistics) -> QRFactor:
    """For sparse rows: from their Gram matrix, and from QR only along its few flat directions.

    Among columns of unit length, let V hold the eigenvectors that are not flat and W the others. Then
    Q = Z·V·Λ^-½ is orthonormal, and with C = Qᵀ·Z·W and a QR factor T of Z·W − Q·C,

        r = [Λ^½·Vᵀ + C·Wᵀ; T·Wᵀ].
    """
    backend, xp, n_targets = rows.backend, rows.backend.xp, rows.dims.n_targets
    lengths = xp.sqrt(backend.at_least(stats.var_x, 0.0))
    scale = backend.safe_divide(1.0, lengths)
    correlations = scale * given(stats.gram) * scale.mT
    values, vectors = backend.linalg.eigh(
        backend.add_diagonal(correlations, backend.upcast(scale == 0))
    )
    n_flat = backend.largest(backend.count(values < FLAT))
    roots, steep = xp.sqrt(values[n_flat:, :]), vectors[:, n_flat:]
    flat = xp.concat([0 * lengths, vectors[:, :n_flat]], axis=1)  # never empty
    to_q, to_flat = scale * steep / roots.mT, scale * flat
    copies = 1 + (n_flat + n_targets) // given(rows.dims.row_entries)

    def times(block: Block, coef: Array) -> Array:
        return block.predict(Params(coef, -stats.mean_x @ coef))

    def along_q(block: Block) -> Array:
        return to_q.mT @ block.X.rmatvec(backend, block.weighted(times(block, to_flat)))

    overlap = rows.reduce(along_q, gram=True, copies=copies) / rows.n_samples
    explained = to_q.mT @ stats.xy
    to_rest, coef = to_flat - to_q @ overlap, to_q @ explained

    def read(block: Block) -> tuple[Array, Array]:
        return times(block, to_rest), block.y - times(block, coef)

    (t, c, rest), *_ = _of_columns(rows, stats.intercept, read, n_flat + 1, _COPIES * copies)
    r = xp.concat([roots * steep.mT + overlap @ flat.mT, t @ flat.mT]) * lengths.mT
    return QRFactor(r, xp.concat([explained, c]), rest).reduced(backend)
