"""What a caller's editor shows: docstrings that cover each signature, and types that catch mistakes."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import xpfit

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (xpfit, xpfit.plot, xpfit.sklearn, xpfit.textbook)
    for name in module.__all__
    if not name.endswith(("Error", "Warning"))
}
RESULTS = [
    xpfit.Fit,
    xpfit.Path,
    xpfit.CrossValidation,
    xpfit.Inference,
    xpfit.Moments,
    xpfit.WaldTest,
]
METHODS = {
    f"{kind.__name__}.{name}": method
    for kind in (*RESULTS, xpfit.textbook.LinearRegression)
    for name, method in inspect.getmembers(kind, inspect.isfunction)
    if not name.startswith("_")
}


def section(thing, title):
    found = re.search(
        rf"^{title}\n-+\n(.*?)(?=\n\n\w+\n-+\n|\Z)", inspect.getdoc(thing), re.M | re.S
    )
    return found[1] if found else ""


def described(thing, title):
    heads = re.findall(r"^\*?(\w.*)\n    ", section(thing, title), re.M)
    return {name for head in heads for name in head.split(", ")}


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_a_docstring_is_complete(name):
    thing = (PUBLIC | METHODS)[name]
    signature = inspect.signature(thing)
    parameters = {one for one in signature.parameters if one != "self" and one[0] != "_"}
    if thing in RESULTS:
        assert described(thing, "Attributes") >= parameters
    else:
        assert described(thing, "Parameters") == parameters
    if inspect.isfunction(thing) and signature.return_annotation != "None":
        assert section(thing, "Returns")
    assert name in METHODS or ">>>" in section(thing, "Examples")


CALLER = """
from typing import assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import xpfit
from xpfit._objective.problem import Problem

def kernel(problem: Problem) -> None:
    lower = problem.backend.linalg.cholesky(problem.hessian)
    problem.backend.linalg.cholesky("text")  # wrong
    lower.no_such_method()  # wrong
    lower @ problem.stats.gram  # wrong

def use(t: torch.Tensor, j: jax.Array, rows: list[float]) -> None:
    assert_type(xpfit.fit(t, t, solver=xpfit.SGD()).coef, torch.Tensor)
    assert_type(xpfit.fit(rows, rows, solver="batch").coef, NDArray[np.floating])
    assert_type(xpfit.fit(t, t).to(j).coef, jax.Array)
    assert_type(xpfit.path(j, j, l1_grid="auto")[0].coef, jax.Array)
    assert_type(xpfit.cross_validate(t, t, l2_grid="auto", folds=3).best.coef, torch.Tensor)
    assert_type(xpfit.infer(j, j, cov_type="HC3").conf_int(), jax.Array)
    assert_type(xpfit.rolling(t, t, 5, min_rows=2).coef, torch.Tensor)
    assert_type(xpfit.grouped(t, t, rows)[1].coef, torch.Tensor)
    xpfit.plot.data(t, t)
    xpfit.fit(t, t, solver="adam")  # wrong
    xpfit.fitt(t, t)  # wrong
    xpfit.path(t, t, l1grid="auto")  # wrong
    xpfit.infer(t, t, cov_type="HC4")  # wrong
"""


@pytest.mark.slow
def test_types_help_callers(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "caller.py").write_text(CALLER)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "src", tmp_path / "caller.py"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    found = {int(line) for line in re.findall(r"caller.py:(\d+): error", done.stdout)}
    wrong = {at for at, line in enumerate(CALLER.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout


@pytest.mark.parametrize("name", ["fit", "path", "cross_validate", "infer", "rolling", "grouped"])
def test_overloads_take_every_keyword(name):
    function = getattr(xpfit, name)
    for overload in typing.get_overloads(function):
        hints = typing.get_type_hints(overload)
        (keywords,) = typing.get_args(hints.pop("options"))
        taken = {*hints, *keywords.__annotations__} - {"return"}
        assert taken == set(inspect.signature(function).parameters)
    assert len(typing.get_overloads(function)) == 2
