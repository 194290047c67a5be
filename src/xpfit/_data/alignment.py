"""Chunks of frames whose columns differ in order, or whose factors have shown other levels."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from xpfit._data.spec import ModelSpec
from xpfit._inputs.columns import Field, respelled
from xpfit._inputs.series import fraction_in

#: Enough for a reader to know which columns are meant.
_NAMES_SHOWN = 8


def unite(first: ModelSpec, second: ModelSpec) -> ModelSpec:
    """The spec that holds both. Raises if their columns differ."""
    if first.targets and second.targets and first.targets != second.targets:
        raise ValueError(
            f"The targets differ: {list(second.targets)} here, and {list(first.targets)} before."
        )
    if (first.inputs, first.terms, first.schema) == (second.inputs, second.terms, second.schema):
        return first
    kinds = [
        {field.name: field.levels is None for field in one.schema or ()} for one in (first, second)
    ]
    if changed := [
        name for name, numeric in kinds[0].items() if kinds[1].get(name, numeric) != numeric
    ]:
        raise ValueError(
            f"Column {changed[0]!r} holds numbers in some chunks and text or categories in others. "
            "Give it one type in all, as with dtype= in pandas.read_csv."
        )
    if not first.schema or not second.schema or kinds[0] != kinds[1]:
        raise ValueError(
            f"The columns differ: {_describe(second)} here, and {_describe(first)} before."
        )
    others = {field.name: field for field in second.schema}
    schema = tuple(_with_levels_of(field, others[field.name]) for field in first.schema)
    numeric = {field.name for field in schema if field.levels is None}
    read = [
        [term.reading(one.labels[at] for at in term.columns) for term in one.terms]
        for one in (first, second)
    ]
    if read[0] != read[1] or not all(numeric.issuperset(term.columns) for term in read[0]):
        raise ValueError(
            f"The columns differ: {_describe(second)} here, and {_describe(first)} before. Feature "
            "terms must be the same objects, and may read only factors whose levels do not differ."
        )
    return first.with_schema(schema)


def column_mapping(old: ModelSpec, new: ModelSpec) -> tuple[Any, Any]:
    """On the host, a matrix and a row such that new features = old features·matrix + row."""
    fields = {field.name: field for field in new.schema or ()}
    schema = tuple(_spelled_like(field, fields[field.name]) for field in old.schema or ())
    old = replace(old, schema=schema)
    position = {name: at for at, name in enumerate(old.labels)}
    mapping, constant = np.zeros((old.n_features, new.n_features)), np.zeros((1, new.n_features))
    mapping[old.inputs :, new.inputs :] = np.eye(new.n_features - new.inputs)
    references = {
        f"{field.name}[{field.levels[0]}]": field for field in old.schema or () if field.levels
    }
    for at, label in enumerate(new.labels):
        if label in position:
            mapping[position[label], at] = 1
        elif label in references:  # it holds wherever no other level does
            others = [position[other] for other in references[label].labels]
            mapping[others, at], constant[0, at] = -1, 1
    return mapping, constant


def _with_levels_of(field: Field, other: Field) -> Field:
    if field.levels is None or other.levels is None:
        return field
    other = _spelled_like(other, field)
    _refuse_doubtful_fractions(field, other)
    seen = {*field.levels, *(other.levels or ())}
    if field.declared == other.declared and field.declared:
        return field._replace(levels=tuple(level for level in field.declared if level in seen))
    if (
        field.declared
        and other.declared
        and all(re.fullmatch(r"-?\d+(\.\d+)?", level) for level in seen)
    ):
        ordered = tuple(sorted(seen, key=float))  # categories that are numbers keep their order
        return Field(field.name, ordered, ordered)
    return Field(field.name, tuple(sorted(seen)))


def _spelled_like(field: Field, like: Field) -> Field:
    if field.levels is None or like.levels is None:
        return field
    spelling = dict(zip(field.levels, respelled(field.levels, like.levels), strict=True))
    declared = field.declared and tuple(spelling.get(level, level) for level in field.declared)
    return field._replace(levels=tuple(spelling.values()), declared=declared)


def _refuse_doubtful_fractions(field: Field, other: Field) -> None:
    """As numbers 1.1 and 1.10 are one level, and as text two. Moments do not say which they were."""
    if field.declared and field.declared == other.declared:
        return
    first, second = set(field.levels or ()), set(other.levels or ())
    earlier = {fraction_in(level): level for level in first - second}
    for level in sorted(second - first):
        if (number := fraction_in(level)) and number in earlier:
            raise ValueError(
                f"Column {field.name!r} has the level {level!r} here, and {earlier[number]!r} before. "
                "Give it one categorical type, with all its levels, in every chunk."
            )


def _describe(spec: ModelSpec) -> str:
    names = spec.names
    return f"{len(names)} ({', '.join(names[:_NAMES_SHOWN])}{', …' * (len(names) > _NAMES_SHOWN)})"
