"""One .npz file: a JSON header and plain arrays. Nothing in it is pickled."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from xpfit._backend import backend_of
from xpfit._data.spec import ModelSpec
from xpfit._features import TERMS
from xpfit._features.function import Function
from xpfit._formula import saving
from xpfit._inputs.columns import Field
from xpfit._inputs.factors import Factor, as_text

#: Version 2 adds absorbed factors and formulas. A file without them is of version 1, which older
#: releases open too.
FORMAT_VERSION = 2

type Builder[T] = Callable[[dict[str, Any], ModelSpec, dict[str, Any]], T]


def write(
    path: str | os.PathLike[str],
    kind: str,
    spec: ModelSpec,
    facts: dict[str, Any],
    arrays: dict[str, Any],
) -> None:
    """The file appears whole or not at all, and an older one stays until then."""
    present = {
        name: backend_of(array).to_host(array)
        for name, array in arrays.items()
        if array is not None
    }
    for at, factor in enumerate(spec.absorbed):
        is_plain = factor.labels.dtype != object
        present[f"labels_{at}"] = factor.labels if is_plain else _encoded(as_text(factor.labels))
    version = FORMAT_VERSION if spec.absorbed or spec.formula else 1
    header = {"format": "xpfit", "version": version, "kind": kind, "arrays": list(present)}
    text = json.dumps(header | {"design": _describe(spec)} | facts)
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, header=np.array(text), **present)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read[T](path: str | os.PathLike[str], builders: dict[str, Builder[T]]) -> T:
    with Path(path).open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(str(archive["header"]))
                if (version := header["version"]) <= FORMAT_VERSION:
                    arrays = {name: archive[name] for name in header["arrays"]}
                    spec = _restore_spec(header["design"], arrays)
                    return builders[header["kind"]](header, spec, arrays)
        except Exception as error:  # damage can surface as nearly any error
            raise ValueError(f"{path} is damaged, or was not saved by xpfit.") from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than {FORMAT_VERSION}. Upgrade xpfit."
    )


def _describe(spec: ModelSpec) -> dict[str, Any]:
    terms = []
    for term in spec.terms:
        if isinstance(term, Function):
            raise ValueError(
                f"The feature {term.label} is a plain function, which a file cannot hold. "
                "Add its columns to X beforehand, or use pickle."
            )
        if type(term) not in TERMS.values():
            raise ValueError(
                f"{term} is not one of xpfit's terms, so a file cannot hold it. Use pickle."
            )
        terms.append({"kind": type(term).__name__} | dataclasses.asdict(term))  # type: ignore[call-overload]
    described = {"inputs": spec.inputs, "terms": terms, "schema": spec.schema}
    described |= {"formula": saving.describe(spec.formula)} if spec.formula else {}
    return described | {"targets": spec.targets, "absorbed": [one.name for one in spec.absorbed]}


def _encoded(labels: tuple[str, ...]) -> Any:
    """As one JSON text, since an array of text is as wide as its longest."""
    return np.array(json.dumps(labels).encode())


def _restore_spec(described: dict[str, Any], arrays: dict[str, Any]) -> ModelSpec:
    terms = []
    for fields in described["terms"]:
        term = object.__new__(TERMS[fields.pop("kind")])
        for name, value in fields.items():
            object.__setattr__(term, name, tuple(value) if isinstance(value, list) else value)
        terms.append(term.bind(None, described["inputs"]))
    schema = described["schema"] and tuple(map(Field.from_json, described["schema"]))
    absorbed = []
    for at, name in enumerate(described.get("absorbed", ())):
        labels = arrays[f"labels_{at}"]
        absorbed.append(
            Factor(name, labels if labels.ndim else np.array(json.loads(labels[()]), object))
        )
    targets = tuple(described["targets"])
    formula = saving.restore(described["formula"]) if "formula" in described else None
    return ModelSpec(described["inputs"], tuple(terms), schema, targets, tuple(absorbed), formula)
