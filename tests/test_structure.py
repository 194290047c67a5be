"""Imports point one way, and a missing extra says how to install it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import xpfit

SOURCE = Path(xpfit.__file__).parent
LAYERS = [
    {"_types", "_errors", "_extras", "_pickles"},
    {"_backend"},
    {"_linalg", "_inputs", "_progress"},
    {"_features", "_formula"},
    {"_matrix"},
    {"_data"},
    {"_storage"},
    {"_stats"},
    {"_objective"},
    {"_solvers"},
    {"_model"},
    {"_selection", "_inference", "_windows"},
    {"__init__"},
    {"plot", "sklearn", "textbook"},
    {"demo"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports():
    """Each package, with each module that a file of it imports."""
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((package, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((package, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    own = {
        (package, f"{module}.__init__".split(".")[1])
        for package, module in imports()
        if module.split(".")[0] == "xpfit"
    }
    # These load on first use, and only a type checker imports them from the top.
    own -= {("__init__", name) for name in ("plot", "sklearn", "textbook")}
    assert len(own) > 50
    assert not [(user, used) for user, used in own if user != used and HEIGHT[user] <= HEIGHT[used]]


def test_only_the_backend_names_a_library():
    users = {
        package for package, module in imports() if module.split(".")[0] in ("torch", "jax", "cupy")
    }
    assert users == {"_backend"}


@pytest.mark.parametrize(
    ("module", "absent", "package"),
    [("plot", "matplotlib", "matplotlib"), ("sklearn", "sklearn", "scikit-learn")],
)
def test_a_missing_extra(module, absent, package):
    code = f"import sys, xpfit; sys.modules[{absent!r}] = None; xpfit.{module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert f"pip install {package}" in done.stderr.splitlines()[-1]
