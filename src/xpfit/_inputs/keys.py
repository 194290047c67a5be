"""`groups=` of one key or of several."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpfit._inputs.factors import Name, called, positions_among, split_factors, with_gaps
from xpfit._inputs.labels import read_labels
from xpfit._inputs.series import level_name
from xpfit._types import HostArray


def split_keys(groups: Any, **beside: Any) -> dict[Name, Any]:
    """As `split_factors`. Anything but several columns is one key, which reading it will check."""
    if isinstance(groups, (list, tuple)):
        is_single = not groups or np.shape(groups[0]) in ((), (1,))
        if not is_single and len(groups) > len(groups[0]) and isinstance(groups[0], tuple):
            groups = list(zip(*groups, strict=True))  # a tuple for each row
    else:
        is_single = isinstance(groups, str) or not hasattr(groups, "__len__")
    return {0: groups} if is_single else split_factors(groups, "groups", **beside)


def combined(codes: list[HostArray]) -> HostArray:
    """One code for each combination, which sorts by the first key, then the second, and so on."""
    joint = codes[0]
    for own in codes[1:]:
        joint = np.unique(joint * (own.max() + 1) + own, return_inverse=True)[1]
    return joint


class Combinations:
    """Several keys as one."""

    def __init__(self, keys: dict[Name, Any]) -> None:
        gaps = with_gaps(list(keys.values()))
        is_whole = gaps == 0
        read = [
            read_labels(one, called("groups", keys, name), len(gaps), is_whole)
            for name, one in keys.items()
        ]
        joint = combined([np.where(is_whole, codes, 0) for _, codes in read])
        #: A label for each row. It is NaN where any key has none.
        self.labels = joint if is_whole.all() else joint + gaps
        rows = np.zeros(joint.max() + 1, np.intp)
        rows[joint[is_whole]] = np.flatnonzero(is_whole)
        self._rows, self._read = rows, dict(zip(keys, read, strict=True))

    def records(self, labels: HostArray) -> HostArray:
        """What these stand for, as a structured array with a field for each key."""
        rows = self._rows[labels.astype(np.intp)]
        names = [name if isinstance(name, str) else f"key{name}" for name in self._read]
        columns = [levels[codes[rows]] for levels, codes in self._read.values()]
        fields = [(name, column.dtype) for name, column in zip(names, columns, strict=True)]
        return np.asarray(np.rec.fromarrays(columns, fields))


def members_of(keys: dict[Name, Any], labels: Any, present: HostArray) -> HostArray:
    """Each row's position among the `labels` that `grouped` gave. Raises for one that has none."""
    fields = np.asarray(labels).dtype.names
    fitted = [labels[field] for field in fields] if fields else [labels]
    if len(keys) != len(fitted):
        raise ValueError(f"groups has {len(keys)} keys, but labels has {len(fitted)}.")
    keys = {name: keys[name] for name in fields} if fields and set(fields) == set(keys) else keys
    both, values = [], []  # the codes of the labels, and after them those of the rows
    for known, name in zip(fitted, keys, strict=True):
        levels, own = read_labels(known, "labels", len(labels))
        new, codes = read_labels(keys[name], called("groups", keys, name), len(present), present)
        both.append(1 + np.concatenate([own, positions_among(new, levels)[codes]]))
        values.append((new, codes))
    of_labels, of_rows = np.split(joint := combined(both), [len(labels)])
    position = np.full(joint.max() + 1, -1)
    position[of_labels] = np.arange(len(labels))
    if (is_new := (position[of_rows] < 0) & present).any():
        row = is_new.argmax()
        label = ", ".join(repr(level_name(new[codes[row]])) for new, codes in values)
        raise ValueError(f"groups has {label} at row {row}, which is not among the labels.")
    return np.where(present, position[of_rows], 0)
