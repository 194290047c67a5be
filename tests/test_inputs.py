"""Data as people hold it gives the clean result; bad input gives an error that names the cause."""

import json

import numpy as np
import pytest
import scipy.sparse

import xpfit
from tests import oracles, reference
from tests.libraries import Library, host

X, y = oracles.table()
SOLVERS = ["normal", "batch", "sgd", "minibatch"]


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("solver", ["normal", "sgd"])
@pytest.mark.parametrize("rows", [60, 40_000])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_any_layout(solver, rows, tmp_path):
    X, y = oracles.table(rows)
    np.save(tmp_path / "X.npy", X)
    layouts = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f8"),
        X.astype(np.longdouble),
        X.astype(object),
        X.tolist(),
        np.matrix(X),
        np.ma.masked_array(X),
        np.load(tmp_path / "X.npy", mmap_mode="r"),
    ]
    expected = xpfit.fit(X, y, solver=solver)
    for layout in layouts:
        fit = xpfit.fit(layout, y.astype(">f8"), solver=solver)
        assert (type(fit.coef), fit.coef.dtype) == (np.ndarray, np.float64)
        np.testing.assert_allclose(fit.predict(layout), expected.predict(X), atol=1e-10)


@pytest.mark.parametrize("dtype", [np.int8, np.bool_])
def test_integers_become_the_widest_float_first(lib, dtype):
    whole = np.random.default_rng(0).integers(-1, 2, (60, 4)).astype(dtype) * dtype(100)
    fit = xpfit.fit(lib(whole, dtype), lib(y))
    np.testing.assert_allclose(host(fit.coef), oracles.exact(whole.astype(float), y)[0], rtol=1e-3)
    narrow = not lib.double and lib.name in ("jax", "strict")
    assert host(fit.coef).dtype == (np.float32 if narrow else np.float64)


@pytest.mark.parametrize("rows", [60, 40_000])
@pytest.mark.parametrize("solver", ["normal", "batch"])
def test_integer_targets_take_the_type_of_x_and_keep_their_digits(lib, rows, solver):
    (X,) = lib.stored(oracles.table(rows)[0])
    counts = np.round(X @ [30, -20, 10, 5]).astype(np.int64)
    narrow = lib.name in ("jax", "strict") and not lib.double
    start, dtype = (
        (1_700_000_000, np.int32) if narrow else (1_700_000_000 * 10 ** lib.pick(9, 3), np.int64)
    )
    fit = xpfit.fit(lib(X), lib(start + counts, dtype), solver=solver)
    slack = (1e-11, 2e-5) if solver == "normal" else (1e-3, 1e-3)
    lib.assert_close(fit.coef, oracles.shortest(X, counts)[0], *slack)
    flags = xpfit.fit(lib(X), lib(counts > 0, bool))
    lib.assert_close(flags.coef, oracles.shortest(X, 1.0 * (counts > 0))[0])


def test_numpy_results_without_axes_are_scalars(tmp_path):
    xpfit.fit(X, y).save(tmp_path / "fit")
    table, path = xpfit.infer(X, y), xpfit.path(X, y, l2_grid=[1])
    for fit in (table.fit, path[0], xpfit.load(tmp_path / "fit")):
        values = [fit.intercept, fit.score(X, y), fit.cost(X, y), fit.rank, fit.nobs, fit.converged]
        assert all(isinstance(value, np.generic) for value in values)
    assert json.loads(json.dumps(round(table.r2, 3))) == round(reference.fit(X, y).score(X, y), 3)


def test_floats_promote():
    assert xpfit.fit(X.astype("f"), y).coef.dtype == np.float64
    assert xpfit.fit(X.astype("f"), y.astype("e"), l2=np.float64(1)).coef.dtype == np.float32


@pytest.mark.parametrize("solver", SOLVERS)
def test_dropped_and_weightless_rows_are_absent(solver):
    expected = xpfit.fit(X[3:], y[3:], solver=solver).coef
    gaps = spoiled(X, (0, 1), np.nan), np.ma.masked_array(y, np.arange(60) == 1)
    weights = spoiled(np.full(60, 1e-200), 2, np.nan)
    np.testing.assert_allclose(
        xpfit.fit(*gaps, sample_weight=weights, missing="drop", solver=solver).coef, expected
    )
    junk = spoiled(X, slice(3), 1e308)
    np.testing.assert_allclose(
        xpfit.fit(junk, y, sample_weight=np.arange(60) > 2, solver=solver).coef, expected
    )


def test_drop_on_every_backend(lib):
    gaps = lib(spoiled(X, (0, 1), np.nan)), lib(spoiled(y, 1, np.nan))
    fit = xpfit.fit(*gaps, missing="drop")
    coef, intercept = oracles.exact(X[2:], y[2:])
    lib.assert_close(fit.coef, coef)
    lib.assert_close(fit.cost(*gaps, missing="drop"), oracles.cost(X[2:], y[2:], coef, intercept))


@pytest.mark.parametrize("solver", ["normal", "sgd"])
def test_bad_values_are_located(lib, solver):
    for bad_X, bad_y, message in [
        (spoiled(X, ([7, 9], [2, 0]), np.nan), y, r"X has a missing value \(NaN.* row 7, column 2"),
        (spoiled(X, (5, 3), -np.inf), y, "X has an infinity .* row 5, column 3"),
        (X, spoiled(y, 11, np.nan), "y has a missing value .* row 11"),
    ]:
        with pytest.raises(ValueError, match=message):
            xpfit.fit(lib(bad_X), lib(bad_y), solver=solver)


def test_a_bad_value_deep_in_a_large_table():
    X, y = oracles.table(200_000)
    with pytest.raises(ValueError, match="row 150001, column 1"):
        xpfit.fit(spoiled(X, (150_001, 1), np.nan), y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": y[:-1]}, "X has 60 rows but y has 59"),
        ({"y": None}, "y is None"),
        ({"y": np.ones((60, 2, 2))}, "as many axes"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": X[:, :0]}, "no columns"),
        ({"X": 3.0}, "single number"),
        ({"X": X + 1j}, "complex"),
        ({"y": scipy.sparse.csr_array(X)}, "sparse"),
        ({"X": X.astype(str)}, "text"),
        ({"X": [[1, 2], [3]]}, "rectangular"),
        ({"X": np.ones((2, 60, 4)), "y": np.ones((3, 60))}, "do not broadcast"),
        ({"X": spoiled(X, (1, 1), np.inf), "missing": "drop"}, "infinity"),
        ({"y": y * np.nan, "missing": "drop"}, "leaves none"),
        ({"X": X * 1e-200, "y": y * 1e200}, "beyond the range of float64"),
        ({"sample_weight": np.ones(5)}, "sample_weight has 5"),
        ({"sample_weight": np.zeros(60)}, "zero for every row"),
        ({"sample_weight": spoiled(np.ones(60), 4, -1)}, "-1 at row 4"),
        ({"sample_weight": spoiled(np.ones(60), 4, np.inf)}, "sample_weight has an infinity"),
        ({"l2": -1}, "l2 must be zero or positive"),
        ({"l2": np.nan}, "l2 must be zero or positive"),
        ({"l2": [1, -1, 1, 1]}, "l2 must be zero or positive"),
        ({"l2": [1, 2]}, r"l2 has shape \(2,\)"),
        ({"l2": "auto"}, "l2 has dtype"),
        ({"solver": "newton"}, "one of 'normal'"),
        ({"missing": "skip"}, "missing must be one of"),
        ({"fit_intercept": "no"}, "True or False"),
        ({"init": (np.ones(3), 0.0)}, "coef in init has shape"),
        ({"init": np.ones(5)}, "a Fit or a pair"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xpfit.fit(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 0},
        {"learning_rate": "fast"},
        {"epochs": 0},
        {"epochs": 2.5},
        {"tol": -1},
        {"batch_size": 0},
        {"seed": -1},
        {"shuffle": None},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        xpfit.MiniBatchGD(**settings)


def test_a_bad_schedule():
    with pytest.raises(ValueError, match=r"learning_rate\(2\) is -0.1"):
        xpfit.fit(X, y, solver=xpfit.BatchGD(lambda step: 0.1 - step / 10))


def test_methods_check_their_input(lib):
    fit = xpfit.fit(lib(X), lib(y))
    with pytest.raises(ValueError, match="3 columns, but the fit has 4"):
        fit.predict(lib(X[:, :3]))
    with pytest.raises(ValueError, match="row 2, column 1"):
        fit.predict(lib(spoiled(X, (2, 1), np.nan)))
    with pytest.raises(ValueError, match="y has a missing value"):
        fit.score(lib(X), lib(spoiled(y, 2, np.nan)))
    with pytest.raises(ValueError, match="2 targets"):
        fit.cost(lib(X), lib(X[:, :2]))


def test_two_libraries_or_devices_are_named():
    import array_api_strict as strict

    torch, jax = Library("torch", "float32"), Library("jax", "float32")
    with pytest.raises(TypeError, match=r"PyTorch.*JAX"):
        xpfit.fit(torch(X), jax(y))
    with pytest.raises(TypeError, match=r"NumPy.*PyTorch"):
        xpfit.fit(X, torch(y))
    with pytest.raises(ValueError, match=r"device1.*CPU_DEVICE"):
        xpfit.fit(Library("strict", "float64")(X), strict.asarray(y))
    with pytest.raises(TypeError, match="sparse"):
        xpfit.fit(torch(X), torch(y).to_sparse())


def test_a_zero_coefficient_hides_no_bad_value():
    flat = xpfit.fit([1.0, 2, 3], [5.0, 5, 5])
    with pytest.raises(ValueError, match="row 1"):
        flat.predict([1.0, np.nan, np.inf])
