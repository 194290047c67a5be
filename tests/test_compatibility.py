"""Each cell of the manual's table of what works with what: the right answer, or a refusal in words."""

import inspect
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests import oracles, reference
from tests.libraries import Library, host

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
X, Y = oracles.table(64, 3)
X = (X - X.mean(axis=0)) / X.std(axis=0)
FIRM, WEIGHTS = np.arange(64) % 4, 1 + np.arange(64.0) % 3
DUMMIES = np.c_[X, np.eye(4)[FIRM][:, 1:]]
GAPS = np.where(np.arange(64) % 9, 0, np.nan)


def cells():
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    return [(row[0], *cell) for row in rows for cell in zip(header[1:], row[1:], strict=True)]


def frame(**others):
    return pd.DataFrame(X, columns=list("abc")).assign(**others)


def in_sparse(lib, y):
    if lib.name == "jax":  # whose number of entries must be known under a trace
        return pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(lib(X), nse=X.size), y
    return lib.sparse(X), y


def in_dask(lib, y):
    array = pytest.importorskip("dask.array")
    return array.from_array(X, (16, 3)), array.from_array(y, 16)


def sharded(lib, y):
    """On JAX. test_sharded_torch.py has the same for a DTensor, which takes several processes."""
    jax = pytest.importorskip("jax")
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    return jax.device_put((X, y), jax.NamedSharding(mesh, jax.P("rows")))


class Row(NamedTuple):
    #: The arguments X and y, from a library and a target in it.
    data: object = lambda lib, y: (lib(X), y)
    options: dict = {}  # noqa: RUF012
    #: What the oracle is given in their place.
    plain: dict | None = None


ROWS = {
    "Several targets": Row(lambda lib, y: (lib(X), y[:, None] * lib([1.0, 2.0]))),
    "Leading axes": Row(lambda lib, y: (lib(np.stack([X, X])), y[None])),
    "Sparse X": Row(in_sparse),
    "A frame with factors": Row(
        lambda lib, y: (frame(firm=pd.Categorical(FIRM)), y), plain={"X": DUMMIES}
    ),
    "A formula": Row(
        lambda lib, y: ("y ~ a + b + c + C(firm)", frame(firm=FIRM, y=y)), plain={"X": DUMMIES}
    ),
    "Chunks": Row(lambda lib, y: ([(lib(X[at::4]), y[at::4]) for at in range(4)], None)),
    "Dask": Row(in_dask),
    "Moments": Row(lambda lib, y: (xpfit.moments(lib(X), y), None)),
    "Sharded rows": Row(sharded),
    "sample_weight": Row(options={"sample_weight": WEIGHTS}),
    "features": Row(
        options={"features": xpfit.Polynomial(2, 0)}, plain={"X": np.c_[X, X[:, 0] ** 2]}
    ),
    "l2": Row(options={"l2": 0.5}),
    "l1": Row(options={"l1": 0.3}),
    "bounds": Row(options={"bounds": (0, None)}, plain={"positive": True}),
    "standardize": Row(
        lambda lib, y: (lib(X * [1, 2, 3]), y),
        {"l2": 0.5, "standardize": True},
        {"X": X * [1, 2, 3], "l2": 0.5, "standardize": True},
    ),
    "absorb": Row(options={"absorb": FIRM}, plain={"X": DUMMIES}),
    'missing="drop"': Row(
        lambda lib, y: (lib(X), y + lib(GAPS)), {"missing": "drop"}, {"sample_weight": GAPS == 0}
    ),
    '"drop_per_target"': Row(
        lambda lib, y: (lib(X), y[:, None] + lib(np.c_[GAPS, np.roll(GAPS, 1)])),
        {"missing": "drop_per_target"},
        {"sample_weight": GAPS == 0},
    ),
}
#: With these, every function fits all rows as `fit` does.
CALLS = {
    "fit": (xpfit.fit, {}, lambda fit: fit),
    '"batch"': (xpfit.fit, {"solver": xpfit.BatchGD(tol=1e-12)}, lambda fit: fit),
    '"sgd"': (xpfit.fit, {"solver": xpfit.SGD(tol=1e-12)}, lambda fit: fit),
    "path": (xpfit.path, {"l2_grid": [0.0]}, lambda path: path[0]),
    "cross_validate": (
        xpfit.cross_validate,
        {"l2_grid": [0.0], "folds": 2},
        lambda found: found.best,
    ),
    "infer": (xpfit.infer, {}, lambda table: table.fit),
    "rolling": (xpfit.rolling, {}, lambda fits: fits[-1]),
    "grouped": (xpfit.grouped, {"groups": np.zeros(64)}, lambda found: found[1][0]),
    "moments": (xpfit.moments, {}, xpfit.fit),
}


def slopes(column, row, lib, y):
    """The first three of the first problem and target."""
    function, options, to_fit = CALLS.get(column, CALLS["fit"])
    if "l2" in row.options and "l2_grid" in options:
        options = {name.replace("l2", "l1"): value for name, value in options.items()}
    coef = to_fit(function(*row.data(lib, y), **options, **row.options)).coef
    return coef[0] if row is ROWS["Leading axes"] else coef[:3, 0] if coef.ndim == 2 else coef[:3]


def oracle(row, y):
    options = dict(row.options if row.plain is None else row.plain)
    return reference.fit(options.pop("X", X), y, **options).coef[:3]


def check(column, row, lib):
    if column == "grad":
        direction, step = np.cos(np.arange(64.0)), 1e-4
        expected = (oracle(row, Y + step * direction) - oracle(row, Y - step * direction)) / (
            2 * step
        )
        found = gradient(lambda y: slopes(column, row, lib, y).sum(), lib) @ direction
        return np.testing.assert_allclose(found, expected.sum(), atol=1e-8)
    run = pytest.importorskip("jax").jit if column == "jit" else lambda function: function
    found = run(lambda y: slopes(column, row, lib, y))(lib(Y))
    return np.testing.assert_allclose(host(found), oracle(row, Y), atol=1e-4)


def gradient(function, lib):
    if lib.name == "jax":
        return host(pytest.importorskip("jax").grad(function)(lib(Y)))
    y = lib(Y).requires_grad_()
    function(y).backward()
    return host(y.grad)


def marked(name, column, cell):
    compiles = name == "Sharded rows" or column in ("JAX", "jit", "grad")
    return pytest.param(name, column, cell, marks=[pytest.mark.slow] * (compiles and cell != "no"))


@pytest.mark.parametrize(("name", "column", "cell"), [marked(*cell) for cell in cells()])
def test_a_cell(name, column, cell, monkeypatch):
    if name == "Sparse X":  # a small one would be made dense
        monkeypatch.setattr("xpfit._data.source.SMALL_DATASET", 0)
    row, function = ROWS[name], CALLS.get(column, CALLS["fit"])[0]
    if cell == "–":
        is_on_host = name in ("A frame with factors", "A formula", "Dask") and column not in CALLS
        assert is_on_host or set(row.options) - set(inspect.signature(function).parameters)
        return
    libraries = {"PyTorch": ["torch"], "JAX": ["jax"], "jit": ["jax"], "grad": ["torch", "jax"]}
    for library in ["jax"] if name == "Sharded rows" else libraries.get(column, ["numpy"]):
        lib = Library(library, "float64")
        with lib.scope():
            if cell in ("yes", {"torch": "PyTorch", "jax": "JAX"}.get(library)):
                check(column, row, lib)
                continue
            with pytest.raises((TypeError, ValueError)) as refusal:
                check(column, row, lib)
        last = traceback.extract_tb(refusal.tb)[-1]
        assert Path(xpfit.__file__).parent in Path(last.filename).parents
        assert last.line.startswith("raise")


def test_the_table_has_every_row():
    assert list(dict.fromkeys(name for name, *_ in cells())) == list(ROWS)
