"""Small inputs on which regression libraries have gone wrong, with answers in exact arithmetic."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xpfit
from tests.libraries import host

CASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("cases").glob("*.json"))
}


def arrays(lib, case):
    found = {}
    for key in ("X", "y", "sample_weight", "X_new", "y_new"):
        if key in case:
            dtype = case[key]["dtype"]
            if dtype == "float16" and lib.name == "strict":
                pytest.skip("the standard has no float16")
            found[key] = lib(np.array(case[key]["values"], float), dtype)
    return found


def results(name, case, X, y=None, sample_weight=None, X_new=None, y_new=None):
    """A function for each value that a case may check."""
    options = case["options"] | {"sample_weight": sample_weight}
    if "polynomial_degree" in case:
        options["features"] = xpfit.Polynomial(case["polynomial_degree"])
    if name == "partial_fit_matches_fit":
        options["solver"] = xpfit.SGD(
            lambda step: 0.25 / (step + 1), 3, shuffle=False, precondition=False
        )
    if name == "masked_targets":
        y = np.ma.masked_equal(host(y), -999)
        with pytest.raises(ValueError, match="masked"):
            xpfit.fit(X, y)
        options["missing"] = "drop"

    if name == "columns_reordered_at_predict":
        X, y = pd.DataFrame(host(X), columns=["rain", "sun"]), host(y)
        X_new = pd.DataFrame(host(X_new), columns=["sun", "rain"])

    def infer(**more):
        return xpfit.infer(X, y, sample_weight=sample_weight, **more)

    def from_chunks():
        return xpfit.fit([(X[a:b, :], y[a:b]) for a, b in [(0, 3), (3, 4), (4, 10)]], **options)

    def fit():
        return xpfit.fit(X, y, **options)

    return {
        "coef": lambda: fit().coef,
        "intercept": lambda: fit().intercept,
        "predictions": lambda: fit().predict(X if X_new is None else X_new),
        "score": lambda: fit().score(X, y),
        "score_new": lambda: fit().score(X_new, y_new),
        "l1_max": lambda: xpfit.path(X, y, l1_grid="auto", sample_weight=sample_weight).l1[0],
        "stderr": lambda: infer().stderr[1:],
        "stderr_hc3": lambda: infer(cov_type="HC3").stderr[1:],
        "df_resid": lambda: infer().df_resid,
        "coef_partial": lambda: from_chunks().coef,
        "intercept_partial": lambda: from_chunks().intercept,
        "features": lambda: np.hstack([host(X), host(options["features"](X))]),
    }


@pytest.mark.parametrize("name", CASES)
def test_case(lib, name):
    case = CASES[name]
    if lib.double != (case["X"]["dtype"] in ("float64", "int64")):
        pytest.skip("the input has another type")
    found = results(name, case, **arrays(lib, case))
    for key, expected in case["expected"].items():
        if key == "ValueError_matching":
            with pytest.raises(ValueError, match=f"(?i){expected}"):
                found["coef"]()
        else:
            checked = np.not_equal(np.array(expected, object), None)
            actual = host(found[key]())
            assert actual.shape == checked.shape
            np.testing.assert_allclose(
                actual[checked], np.array(expected, float)[checked], *case["rtol_atol"][key]
            )
