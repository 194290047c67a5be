"""Fit one table with every solver on every installed backend: `python -m xpfit.demo --help`."""

from __future__ import annotations

import argparse
import csv
import time
from pathlib import Path
from typing import Any, get_args

import numpy as np

import xpfit
from xpfit._backend import installed_libraries
from xpfit._extras import needs
from xpfit._solvers.select import SolverName

SOLVERS = get_args(SolverName)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m xpfit.demo",
        description="Compare the solvers on scikit-learn's diabetes data, or on a CSV file.",
    )
    parser.add_argument("csv", nargs="?", type=Path, help="a UTF-8 file with a header row")
    parser.add_argument("--target", help="the column to predict")
    parser.add_argument("--inputs", nargs="+", help="default: all other numeric columns")
    parser.add_argument("--separator", help="between columns (default: read from the first row)")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the plots")
    options = parser.parse_args(arguments)
    try:
        frame = _load(options)
        _compare(frame, options.output)
    except csv.Error as error:
        parser.exit(1, f"error: {error} from the first line. Pass --separator.\n")
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")


def _load(options: argparse.Namespace) -> Any:
    """The complete rows of the inputs and, last, the target."""
    with needs("pandas", "The demo"):
        import pandas  # noqa: PLC0415
    if options.csv is None:
        with needs("scikit-learn", "The demo"):
            from sklearn.datasets import load_diabetes  # noqa: PLC0415
        frame = load_diabetes(as_frame=True, scaled=False).frame
        target = options.target or "target"
    else:
        frame = pandas.read_csv(
            options.csv,
            sep=options.separator,
            engine="python",
            skipinitialspace=True,
            encoding="utf-8-sig",
        )
        target = options.target
    numeric = list(frame.select_dtypes(["number", "bool"]).dropna(axis=1, how="all"))
    target = _find_column(target, list(frame))
    inputs = [_find_column(name, list(frame)) for name in options.inputs or ()]
    inputs = inputs or [name for name in numeric if name != target]
    for name in (target, *inputs):
        if name not in numeric:
            text = frame[name][pandas.to_numeric(frame[name], errors="coerce").isna()].dropna()
            found = f"holds {text.iloc[0]!r}, which is no number" if len(text) else "is empty"
            raise ValueError(f"Column {name!r} {found}.")
    if not inputs or target in inputs:
        raise ValueError(
            f"The inputs must be numeric columns other than the target, but are {inputs}."
        )
    if others := [name for name in frame if name not in numeric and not options.inputs]:
        print(f"Left out the columns that are not all numbers: {others}")
    complete = frame[[*inputs, target]].dropna()
    if len(complete) < len(frame):
        print(f"Left out {len(frame) - len(complete)} rows with missing values.")
    if len(complete) < 5:
        raise ValueError(f"An 80/20 split needs five complete rows, but there are {len(complete)}.")
    return complete


def _find_column(asked: str | None, names: list[str]) -> str:
    """The one with this name, whatever its case and the spaces around it."""
    if asked in names:
        return str(asked)
    found = [
        name for name in names if asked and name.strip().casefold() == asked.strip().casefold()
    ]
    if len(found) > 1:
        raise ValueError(f"{asked!r} could be any of the columns {found}. Spell it as one of them.")
    if not found:
        problem = "Name the --target" if asked is None else f"There is no column {asked!r}"
        raise ValueError(
            f"{problem}. The first row gives {names}. If it is split wrongly, pass --separator."
        )
    return found[0]


def _compare(frame: Any, output: Path) -> None:
    *inputs, target = map(str, frame)
    values = frame.to_numpy(float)
    test, train = np.split(np.random.default_rng(0).permutation(values), [len(values) // 5])
    parts = (train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])
    print(f"{target} from {', '.join(inputs)}: {len(train)} training rows, {len(test)} test rows\n")
    print("backend  dtype    solver     epochs          cost   test R2  first ms  warm ms")
    for library, convert in installed_libraries().items():
        X, y, X_test, y_test = map(convert, parts)
        for solver in SOLVERS:
            (_, first), (fit, warm) = _timed(X, y, solver), _timed(X, y, solver)
            print(
                f"{library:9}{str(X.dtype).removeprefix('torch.'):9}{solver:11}{int(fit.n_iter):6}"
                f"{float(fit.cost(X, y)):14.7g}{float(fit.score(X_test, y_test)):10.4f}"
                f"{first:10.1f}{warm:9.2f}"
            )
    _draw(parts, inputs, target, output)


def _timed(X: Any, y: Any, solver: SolverName) -> tuple[xpfit.Fit[Any], float]:
    start = time.perf_counter()
    fit = xpfit.fit(X, y, solver=solver)
    float(fit.intercept)  # waits for the device
    return fit, 1000 * (time.perf_counter() - start)


def _draw(parts: tuple[Any, ...], inputs: list[str], target: str, output: Path) -> None:
    from xpfit import plot  # noqa: PLC0415

    X, y, X_test, y_test = parts
    fits = {solver: xpfit.fit(X, y, solver=solver) for solver in SOLVERS}
    exact = fits.pop("normal")
    column = int(np.argmax([xpfit.fit(one, y).score(one, y) for one in X.T]))  # the most telling
    labels: dict[str, Any] = {"column": column, "xlabel": inputs[column], "ylabel": target}
    note = "fit" if len(inputs) == 1 else "fit, with the other inputs at their means"
    pictures = {
        "data": plot.data(X, y, X_test, y_test, **labels),
        "line": plot.line(exact, X, y, label=note, **labels),
        "costs": plot.costs(fits),
    }
    output.mkdir(parents=True, exist_ok=True)
    for name, axes in pictures.items():
        figure: Any = axes.figure
        figure.savefig(output / f"{name}.png", dpi=120)
    print(f"\nSaved {', '.join(str(output / f'{name}.png') for name in pictures)}")


if __name__ == "__main__":
    main()
