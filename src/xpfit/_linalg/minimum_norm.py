"""Among solutions that fit equally well, the one of minimum norm in the user's units.

That one lies in the span of the rows, so QR of a basis of that span gives it. But rounding links
every column to every dependence, and unequal units would magnify the link. So the columns are
first put into groups that depend on each other, and the basis and its QR keep the groups apart.
"""

from __future__ import annotations

from xpfit._backend import Backend
from xpfit._types import Array

#: The rounding of a product with the singular directions, in eps for each of its terms, with a margin.
_PRODUCT_ROUNDINGS = 16


def minimum_norm_root(
    backend: Backend, root: Array, v: Array, significant: Array, noise: Array, scale: Array
) -> Array:
    """Add to each column of `root` the null vector that gives it the least norm.

    `v` holds the singular directions of columns scaled to unit length, of which the `significant`
    ones are more than `noise`. `scale` takes a coefficient back to the user's units.
    """
    xp = backend.xp
    null = xp.where(significant.mT, 0.0, v)
    projector = null @ null.mT
    magnification = xp.sqrt(backend.sum(root * root, -1))
    doubt = backend.max(xp.where(significant, 0.0, noise)) * magnification
    linked, group = _groups(backend, projector, doubt)
    least = _least_norm_by_group(backend, root, projector, linked, group, scale)

    # If a link that was cut was real, the fitted values have moved, and that must be undone.
    # Undoing mere rounding would only put noise into the coefficients of narrow columns.
    moved = (v - null).mT @ (root - least)
    rounding = _PRODUCT_ROUNDINGS * v.shape[-1] * backend.eps(v.dtype) * backend.norm(least)
    return least + (v - null) @ xp.where(xp.abs(moved) > rounding, moved, 0.0)


def _groups(backend: Backend, projector: Array, doubt: Array) -> tuple[Array, Array]:
    """Which columns share a group, and each column's group, from the projector on the null space.

    A link is cut if it is within the `doubt` that rounding casts on either column.
    """
    xp, size = backend.xp, projector.shape[-1]
    # Links that are cut must stay so weak that each group's block is still a projector. Together
    # they move an eigenvalue by size^1.5 times the strongest, which must stay well under a half.
    doubt = xp.clip(doubt + doubt.mT, max=size**-1.5 / 8)
    itself = backend.eye(size, projector.dtype) > 0
    linked = _closure(backend, (xp.abs(projector) > doubt) | itself)
    # Each group is numbered by its first column, counting down from the size.
    numbers = size - backend.arange(size, projector.dtype)
    return linked, xp.max(xp.where(linked, numbers, 0.0), axis=-1, keepdims=True)


def _least_norm_by_group(
    backend: Backend, root: Array, projector: Array, linked: Array, group: Array, scale: Array
) -> Array:
    xp = backend.xp
    identity = backend.eye(projector.shape[-1], projector.dtype)
    # Each eigenvalue is minus the number of a group, or zero. So the basis comes group by group.
    within = linked & (scale > 0) & (scale.mT > 0)
    values, basis = backend.linalg.eigh(xp.where(within, (projector - identity) * group, 0.0))
    basis = xp.where(xp.abs(values.mT + group) < 0.5, basis, 0.0)
    used = values < -0.5

    lengths = backend.safe_divide(1.0, scale)
    longest = xp.max(xp.where(linked, lengths.mT, 0.0), axis=-1, keepdims=True)
    lengths = backend.safe_divide(lengths, longest)
    order = _pivot_order(backend, lengths * basis, linked, group)
    q, r = backend.linalg.qr(backend.gather(lengths * basis, order, -2))
    q = xp.where(used.mT, backend.gather(q, xp.argsort(order, axis=-2), -2), 0.0)
    lower = xp.where(used & used.mT, r.mT, identity)
    return lengths * (q @ (backend.linalg.invert_lower(lower) @ (basis.mT @ root)))


def _closure(backend: Backend, linked: Array) -> Array:
    """Whether a chain of links leads from one column to another."""

    def lengthen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        steps = backend.cast(state[0], backend.xp.float32)
        longer = steps @ steps > 0
        return longer, ~backend.all_per_problem(longer == state[0])

    start = (linked, backend.all_per_problem(linked == linked))
    return backend.flow.while_loop(
        lengthen, start, lambda state: state[1], int(linked.shape[-1]).bit_length()
    )[0]


def _pivot_order(backend: Backend, basis: Array, linked: Array, group: Array) -> Array:
    """The rows in an order where each column's pivot is among the largest rows of its own group.

    Householder's QR then mixes no groups, and is accurate in every row.
    """
    xp, dtype = backend.xp, basis.dtype
    sizes = xp.max(xp.abs(basis), axis=-1, keepdims=True)
    by_size = xp.argsort(-sizes, axis=-2)
    place = backend.cast(xp.argsort(by_size, axis=-2), dtype)
    ahead = backend.sum(backend.cast(linked & (place.mT < place), dtype), -1)
    of_its_group = backend.cast(linked, dtype) @ xp.abs(basis) > 0
    columns = backend.sum(backend.cast(of_its_group, dtype), -1)
    key = backend.gather(xp.where(ahead < columns, -group, 0.0), by_size, -2)
    return backend.gather(by_size, xp.argsort(key, axis=-2, stable=True), -2)
