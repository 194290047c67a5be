"""The rows reduced by orthogonal steps, which lose no accuracy to squaring."""

from __future__ import annotations

from typing import NamedTuple

from xpfit._backend import Backend, batch_shape, kernel
from xpfit._rows.table import Block, Table
from xpfit._types import Array


class Triangle(NamedTuple):
    """Stands for rows x, y: ‖x·θ − y‖² = ‖r·θ − c‖² + rest², for every θ and each target."""

    r: Array
    c: Array
    rest: Array


def reduce_rows(backend: Backend, x: Array, y: Array) -> Triangle:
    """The triangle of at least as many rows as columns."""
    width = x.shape[-1]
    if x.shape[:-2] == y.shape[:-2] and y.shape[-1] <= 2 * width:
        joint = backend.linalg.qr_r(backend.xp.concat([x, y], axis=-1))
        r, c = joint[..., :width, :width], joint[..., :width, width:]
        rest = joint[..., width:, width:] if joint.shape[-2] > width else 0 * c
    else:  # one factorisation of x serves all targets
        q, r = backend.linalg.qr(x)
        c = backend.products.crossprod(q, y)
        rest = y - backend.products.matmul(q, c)
    return Triangle(r, c, backend.norm(rest))


@kernel
def triangulate(table: Table) -> tuple[Triangle, Array, Array]:
    """The triangle of the covariances, by blocked QR, and the means of features and targets."""
    table = table.widened()
    backend, xp = table.backend, table.backend.xp
    lead = int(table.intercept)  # a first column of ones takes the means out of the others

    def absorb(state: Triangle, block: Block) -> Triangle:
        x, y = block.x, block.y
        if lead:
            x = xp.concat([xp.ones_like(x[..., :1]), x], axis=-1)
        if block.weights is not None:
            root = xp.sqrt(block.weights)
            x, y = root * x, root * y
        new = reduce_rows(
            backend, backend.concat([state.r, x], -2), backend.concat([state.c, y], -2)
        )
        return new._replace(rest=xp.hypot(state.rest, new.rest))

    width, targets = table.width + lead, table.y.shape[-1]
    shapes = (
        (*batch_shape(table.X, table.weights), width, width),
        (*table.batch, width, targets),
        (*table.batch, 1, targets),
    )
    r, c, rest = table.fold(
        absorb, Triangle(*[backend.full(shape, 0, backend.accum_dtype) for shape in shapes])
    )
    mean_x, mean_y = [
        top / r[..., :1, :1] if lead else 0 * top for top in (r[..., :1, lead:], c[..., :1, :])
    ]
    scale = table.present**-0.5
    triangle = Triangle(r[..., lead:, lead:] * scale, c[..., lead:, :] * scale, rest * scale)
    return triangle, mean_x, mean_y


def balanced_rows(table: Table) -> tuple[Array, ...]:
    """All rows at once, whose plain products are the covariances; their scales; and the means."""
    xp, table = table.backend.xp, table.widened()
    x, y, weights = table.block(0, table.rows)
    share = xp.sqrt((xp.ones_like(x[..., :1]) if weights is None else weights) / table.present)
    mean_x, mean_y = [(share * share).mT @ side * float(table.intercept) for side in (x, y)]
    return share * (x - mean_x), share * (y - mean_y), share, mean_x, mean_y
