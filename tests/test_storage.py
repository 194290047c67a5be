"""Saved fits and moments, and the progress bar."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import xpfit
from tests import oracles
from tests.libraries import host
from xpfit import _progress

SAVED = Path(__file__).with_name("saved")
FRAME = pd.DataFrame({"x": [1.0, 4, 9, 16, 25, 36, 49, 64, 81], "kind": list("abcabcabc")})
TARGET = 1 + 2 * FRAME["x"] + 3 * FRAME["x"] ** 0.5 + 5 * (FRAME["kind"] == "c")


def test_a_saved_fit_predicts_on_any_library(lib, tmp_path):
    X, y = oracles.table(targets=2)
    terms = [
        xpfit.Polynomial(2, [0, 1], center=[1, 2]),
        xpfit.Sinusoid(2, 3),
        xpfit.Interaction(2, 3),
    ]
    fit = xpfit.fit(lib(X), lib(y), features=terms, l2=0.1)
    fit.save(tmp_path / "model")
    loaded = xpfit.load(tmp_path / "model")
    lib.assert_close(loaded.predict(lib(X)), host(fit.predict(lib(X))))
    lib.assert_close(loaded.cost(lib(X), lib(y)), host(fit.cost(lib(X), lib(y))))
    assert (loaded.feature_names, loaded.rank, type(loaded.coef)) == (
        fit.feature_names,
        10,
        np.ndarray,
    )


def test_files_of_version_1():
    """These files are never made again."""
    for fit in (xpfit.load(SAVED / "fit-v1.npz"), xpfit.fit(xpfit.load(SAVED / "moments-v1.npz"))):
        assert fit.feature_names == ["x", "kind[b]", "kind[c]", "sqrt(x)"]
        np.testing.assert_allclose(fit.predict(FRAME[["kind", "x"]]), TARGET)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_of_the_first_release():
    old = pickle.loads((SAVED / "results-v1.pickle").read_bytes())
    X, y = FRAME[["x"]].to_numpy(), TARGET.to_numpy()
    ols, line = (
        sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC1", use_t=True),
        np.polyfit(X[:, 0], y, 1),
    )
    more = xpfit.moments(FRAME, y, features=xpfit.Sqrt("x"))
    for fit in (old["fit"], xpfit.fit(old["moments"] + more)):
        np.testing.assert_allclose(fit.predict(FRAME), y)
    assert old["function"].feature_names == ["x0", "sqrt"]
    for fit in (old["path"][1], old["linear"], old["linear"].partial_fit(X, y)):
        np.testing.assert_allclose(fit.predict(X), np.polyval(line, X[:, 0]))
    expected = ols.get_prediction().conf_int()
    np.testing.assert_allclose(old["inference"].interval(X, "mean"), expected)
    ridge = Ridge(len(y) * old["search"].l2[old["search"].best_index]).fit(X, y)
    np.testing.assert_allclose(old["search"].best.predict(X), ridge.predict(X))
    np.testing.assert_allclose(old["ridge"].predict(X), Ridge().fit(X, y).predict(X))
    for model in (old["lasso_cv"], old["descent"].partial_fit(X, y), old["textbook"]):
        assert r2_score(y, model.predict(X)) > 0.99
    assert old["solvers"] == [xpfit.BatchGD(0.1, 5), xpfit.SGD(seed=3), xpfit.MiniBatchGD(4)]


def test_a_pickle_is_the_first_thing_that_a_process_opens():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['moments'].count)"
    saved = (SAVED / "results-v1.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=saved).split() == [b"9"]


def test_files_without_the_optional_arrays():
    assert xpfit.load(SAVED / "fit-v1.npz").nobs is None
    assert xpfit.load(SAVED / "fit-v1.npz").method is None
    total = xpfit.load(SAVED / "moments-v1-polynomial.npz")  # of y = x0² + 3·x1, where x1 is 0 or 1
    more = xpfit.moments(np.float32([[20, 0]]), np.float32([400]), features=xpfit.Polynomial(2))
    np.testing.assert_allclose(xpfit.fit(total + more).predict([[3.0, 1.0]]), [12], rtol=1e-5)
    with pytest.raises(ValueError, match=r"center=2004\.5"):
        xpfit.fit(xpfit.load(SAVED / "moments-v1-lost-power.npz"))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    X, y = oracles.table()
    xpfit.fit(X, y, solver="batch").save(tmp_path / "fit.npz")
    with pytest.raises(ValueError, match="lambda is a plain function"):
        xpfit.fit(X, y, features=lambda X: X**2).save(tmp_path / "fit.npz")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("no space")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        xpfit.fit(X, y).save(tmp_path / "fit.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.npz"]
    assert len(xpfit.load(tmp_path / "fit.npz").cost_history) > 1


def test_damaged_and_newer_files(tmp_path):
    file, good = tmp_path / "fit.npz", (SAVED / "fit-v1.npz").read_bytes()
    arrays = dict(np.load(SAVED / "fit-v1.npz"))
    at = good.index(arrays["coef"].tobytes())
    for content in (b"", b"text", good[:500], good[:at] + b"x" + good[at + 1 :]):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            xpfit.load(file)
    for change in ({"coef": np.ones(2)}, {"coef": np.array([None] * 4)}):
        np.savez(file, **arrays | change)
        with pytest.raises(ValueError, match="damaged"):
            xpfit.load(file)
    np.savez(file, **arrays | {"header": json.dumps({"version": 3})})
    with pytest.raises(ValueError, match="version 3, which is newer"):
        xpfit.load(file)


@pytest.mark.parametrize(
    ("unit", "call"),
    [
        ("epoch", lambda X, y, **options: xpfit.fit(X, y, solver="sgd", **options)),
        ("penalty", lambda X, y, **options: xpfit.path(X, y, l1_grid=[1, 0.1], **options)),
        ("fold", lambda X, y, **options: xpfit.cross_validate(X, y, l2_grid=[1], **options)),
        ("chunk", lambda X, y, **options: xpfit.fit([(X, y)], **options)),
    ],
)
def test_progress(unit, call, capsys, monkeypatch):
    def shows_bar(**options):
        call(*oracles.table(), **options)
        return unit in capsys.readouterr().err

    assert shows_bar(progress=True)
    monkeypatch.setattr(_progress, "_is_watched", lambda: True)
    assert not shows_bar()  # as it ends too soon
    monkeypatch.setattr(_progress, "_PATIENCE", 0)
    assert shows_bar()
    assert not shows_bar(progress=False)


def test_loading_is_the_first_thing_that_a_process_does(tmp_path):
    xpfit.fit([0.0, 1, 2], [0.0, 1, 4], features=xpfit.Polynomial(2)).save(tmp_path / "fit")
    code = f"import xpfit; print(xpfit.load({str(tmp_path / 'fit')!r}).predict([3.0])[0])"
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(9)
