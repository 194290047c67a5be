"""Correct digits on NIST's linear regression sets: python -m bench.nist FOLDER.

FOLDER holds the eleven .dat files of the Statistical Reference Datasets for linear least squares.
"""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
import torch
from sklearn.linear_model import LinearRegression

import xpfit
from bench.places import BACKENDS, Place, host

SETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
SETS += [f"Wampler{number}" for number in range(1, 6)]


def read(path):
    """The features, y, whether there is an intercept, and the certified parameters."""
    lines = path.read_text().splitlines()
    certified = dict(re.findall(r"^\s+B(\d+)\s+(\S+)", "\n".join(lines[:60]), re.MULTILINE))
    table, intercept = np.loadtxt(lines[60:]), "0" in certified
    X = table[:, 1:]
    if X.shape[1] == 1:
        X = np.hstack([X**power for power in range(1, len(certified) + 1 - intercept)])
    return X, table[:, 0], intercept, np.array(list(certified.values()), float)


def solutions(X, y, intercept):
    def joined(coef, level):
        return np.append(host(level), host(coef))[1 - intercept :]

    for place in map(Place, BACKENDS):
        with place.scope():
            fit = xpfit.fit(*place.put(X, y), fit_intercept=intercept)
            yield f"xpfit, {place.backend}", joined(fit.coef, fit.intercept)
    for label, settings in {"scikit-learn": {}, "the same, tol=0": {"tol": 0}}.items():
        model = LinearRegression(fit_intercept=intercept, **settings).fit(X, y)
        yield label, joined(model.coef_, model.intercept_)
    design = np.column_stack([np.ones((len(y), int(intercept))), X])
    yield "statsmodels", sm.OLS(y, design).fit().params
    yield "the same, QR", sm.OLS(y, design).fit(method="qr").params
    yield "NumPy lstsq", np.linalg.lstsq(design, y)[0]
    yield (
        "PyTorch gels",
        host(torch.linalg.lstsq(torch.tensor(design), torch.tensor(y), driver="gels")[0]),
    )


def main(folder):
    for name in SETS:
        *problem, certified = read(Path(folder) / f"{name}.dat")
        digits = {
            label: -np.log10(np.clip(np.abs(found / certified - 1).max(), 1e-15, 1)) + 0
            for label, found in solutions(*problem)
        }
        if name == SETS[0]:
            print(f"| Set | {' | '.join(digits)} |\n|---{'|--:' * len(digits)}|")
        print(f"| {name} | {' | '.join(f'{count:.1f}' for count in digits.values())} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
