"""pandas, polars and pyarrow."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot

import xpfit
from tests import oracles
from tests.libraries import shared

pl = pytest.importorskip("polars")

RNG = np.random.default_rng(0)
AREA, ROOMS, NEW = RNG.uniform(30, 200, 40), RNG.integers(1, 6, 40), RNG.random(40) < 0.5
TOWN = np.array(["west", "east", "north"])[np.arange(40) % 3]
PRICE = 3 * np.sqrt(AREA) + ROOMS + 2 * NEW + (TOWN == "west") + RNG.normal(size=40)
COLUMNS = {
    "town": TOWN.tolist(),
    "area": AREA.tolist(),
    "rooms": ROOMS.tolist(),
    "new": NEW.tolist(),
}
MATRIX = np.column_stack([TOWN == "north", TOWN == "west", AREA, ROOMS, NEW])
MAKERS = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "object": lambda columns: pd.DataFrame(columns, dtype=object),
    "arrow-backed": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars-categorical": lambda columns: pl.DataFrame(columns).with_columns(
        pl.col(pl.String).cast(pl.Categorical)
    ),
    "pyarrow": pa.table,
}


@pytest.fixture(params=MAKERS.values(), ids=MAKERS)
def make(request):
    return request.param


def test_columns_of_every_type(make):
    fit = xpfit.fit(
        make(COLUMNS), make({"price": PRICE.tolist()})["price"], features=xpfit.Sqrt("area")
    )
    design = np.column_stack([MATRIX, np.sqrt(AREA)])
    coef, intercept = oracles.exact(design, PRICE)
    assert fit.feature_names == ["town[north]", "town[west]", "area", "rooms", "new", "sqrt(area)"]
    np.testing.assert_allclose(fit.coef, coef)
    shuffled = make(
        {name: values[:2] for name, values in reversed(COLUMNS.items())} | {"id": ["a", "b"]}
    )
    np.testing.assert_allclose(fit.predict(shuffled), design[:2] @ coef + intercept)


def test_gaps(make):
    columns = {
        name: [None if row == at else value for row, value in enumerate(values)]
        for at, (name, values) in enumerate(COLUMNS.items())
    }
    columns["town"][1] = "a level that only a dropped row has"
    with pytest.raises(ValueError, match=r"missing value .* row 0, column 'town'"):
        xpfit.fit(make(columns), PRICE)
    groups, weights = (
        make({"g": [None if row == 4 else str(row % 7) for row in range(40)]})["g"],
        1 + np.arange(40.0),
    )
    found = xpfit.infer(
        make(columns),
        PRICE,
        sample_weight=weights,
        cov_type="cluster",
        groups=groups,
        missing="drop",
    )
    expected = xpfit.infer(
        MATRIX[5:],
        PRICE[5:],
        sample_weight=weights[5:],
        cov_type="cluster",
        groups=np.arange(5, 40) % 7,
    )
    np.testing.assert_allclose(found.stderr, expected.stderr)


def test_what_predict_cannot_match(make):
    fit = xpfit.fit(make(COLUMNS), PRICE)
    with pytest.raises(ValueError, match=r"lacks the columns \['rooms'\]"):
        fit.predict(make({name: values for name, values in COLUMNS.items() if name != "rooms"}))
    with pytest.raises(ValueError, match="'town' of X has the level 'south' at row 39"):
        fit.predict(make(COLUMNS | {"town": [*TOWN[:-1].tolist(), "south"]}))
    with pytest.raises(TypeError, match="'rooms' of X holds text"):
        fit.predict(make(COLUMNS | {"rooms": TOWN.tolist()}))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([datetime.datetime(2020, 1, 1)] * 2000, "'odd' of X holds dates|'odd' of X has type"),
        ([f"name {row}" for row in range(2000)], "2,000 distinct values"),
        (["?", *map(str, np.arange(1999) % 50)], r"looks like numbers, with '\?'"),
    ],
    ids=["dates", "names", "misread"],
)
@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_that_need_the_users_word(make, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xpfit.fit(make({"odd": values}), np.arange(2000.0))


def test_declared_order_sets_the_reference_level():
    order = ["unused", "west", "north", "east"]
    frames = [
        pd.DataFrame({"town": pd.Categorical(TOWN, order)}),
        pl.DataFrame({"town": pl.Series(TOWN, dtype=pl.Enum(order))}),
    ]
    for frame in frames:
        fit = xpfit.fit(frame, PRICE)
        assert fit.feature_names == ["town[north]", "town[east]"]
        assert fit.intercept == pytest.approx(PRICE[TOWN == "west"].mean())


def test_terms_beside_a_factor():
    fit = xpfit.fit(
        pd.DataFrame(COLUMNS), PRICE, features=[xpfit.Interaction("town", "rooms"), xpfit.Sqrt(1)]
    )
    assert fit.feature_names[5:] == ["town[north]*rooms", "town[west]*rooms", "sqrt(area)"]
    assert xpfit.fit(pd.DataFrame(COLUMNS), PRICE, features=xpfit.Sinusoid(1)).feature_names[
        5:
    ] == ["sin(area)", "sin(rooms)", "sin(new)"]
    with pytest.raises(ValueError, match="init was fitted on"):
        xpfit.fit(
            pd.DataFrame(COLUMNS).iloc[:, ::-1], PRICE, init=xpfit.fit(pd.DataFrame(COLUMNS), PRICE)
        )
    with pytest.raises(ValueError, match="'town', which is categorical"):
        xpfit.fit(pd.DataFrame(COLUMNS), PRICE, features=xpfit.Sqrt("town"))


def test_indexes_must_agree():
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match="indexes of X and y disagree"):
        xpfit.fit(frame, pd.Series(PRICE).sort_values())
    with pytest.raises(ValueError, match="more than one column named 'area'"):
        xpfit.fit(frame[["area", "area"]], PRICE)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    ("name", "target", "unused"),
    [("housing.csv", "median_house_value", []), ("mpg.csv", "mpg", ["name"])],
)
def test_real_tables_match_a_formula_fit(read, name, target, unused):
    frame = read(shared(name))
    inputs = [column for column in frame.columns if column not in (target, *unused)]
    table = xpfit.infer(frame[inputs], frame[target], missing="drop")
    expected = smf.ols(f"{target} ~ {' + '.join(inputs)}", pd.read_csv(shared(name))).fit()
    names = ["Intercept", *(name.replace("[", "[T.") for name in table.names[1:])]
    np.testing.assert_allclose(
        [table.params, table.stderr], [expected.params[names], expected.bse[names]], rtol=1e-7
    )


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pl.DataFrame,
        lambda columns: pd.DataFrame(np.column_stack(list(columns.values()))),
    ],
)
@pytest.mark.parametrize("options", [{}, {"solver": "minibatch"}, {"l1": 0.1}], ids=str)
def test_a_large_frame_is_not_copied(make, options, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    X, y = oracles.table(600_000, 10)
    frame, expected = (
        make({f"c{at}": column for at, column in enumerate(X.T)}),
        xpfit.fit(X, y, **options),
    )
    xpfit.fit(frame[:9], y[:9])  # imports allocate too
    tracemalloc.start()
    fit = xpfit.fit(frame, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3
    np.testing.assert_allclose(fit.predict(frame), expected.predict(X), atol=1e-9)


def test_a_float32_column_keeps_its_own_rounding():
    celsius = RNG.normal(20, 2, 40)
    frame = pd.DataFrame(
        {"c": celsius.astype("f"), "k": (celsius + 273.15).astype("f"), "rooms": ROOMS}
    )
    assert xpfit.fit(frame, PRICE).rank == 2


def test_names_reach_the_plots():
    frame, price = (
        pd.DataFrame(COLUMNS).rename(columns={"area": r"$\m$"}),
        pd.Series(PRICE, name="price"),
    )
    ax = xpfit.plot.line(xpfit.fit(frame, price), frame, price, column=r"$\m$")
    ax.figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"$\m$", "price")
    xpfit.plot.path(xpfit.path(frame, price, l1_grid="auto")).figure.canvas.draw()
    pyplot.close("all")


@pytest.mark.parametrize("streamed", [False, True])
def test_without_an_intercept_the_first_factor_keeps_all_levels(streamed):
    frame = pd.DataFrame(COLUMNS)[["town", "area"]]
    data = [[(frame, PRICE)]] if streamed else [frame, PRICE]
    fit = xpfit.fit(*data, fit_intercept=False, features=xpfit.Sqrt("area"))
    expected = smf.ols("price ~ town + area + np.sqrt(area) - 1", frame.assign(price=PRICE)).fit()
    np.testing.assert_allclose(fit.coef, expected.params)
    np.testing.assert_allclose(fit.predict(frame), expected.fittedvalues)


def test_names_are_never_passed_over():
    frame = pd.DataFrame(COLUMNS).assign(price=PRICE).iloc[[*range(20), *range(21, 40)]]
    fit = xpfit.fit(pa.Table.from_pandas(frame[["area"]]), frame[["price", "rooms"]])
    assert fit.feature_names == ["area"]
    assert "price" in str(fit)
    assert fit.score(frame, frame[["rooms", "price"]]) == fit.score(
        frame, frame[["price", "rooms"]]
    )
    with pytest.raises(ValueError, match="lacks the columns"):
        fit.predict(frame["rooms"])
    with pytest.raises(TypeError, match="matched by position"):
        xpfit.fit(frame[["area", "rooms"]], frame["price"], l1=pd.Series({"rooms": 9, "area": 0}))
    with pytest.raises(TypeError, match="complex"):
        xpfit.fit(frame[["area"]] + 1j, frame["price"])


def test_arrow_dictionaries():
    towns = pa.array(TOWN).dictionary_encode()
    frame = pd.DataFrame({"town": pd.arrays.ArrowExtensionArray(towns)})
    assert xpfit.fit(frame, PRICE).feature_names == ["town[north]", "town[west]"]
    for groups in (
        pa.chunked_array([pa.array(["a", None] * 20).dictionary_encode()]),
        ["a", np.nan] * 20,
    ):
        with pytest.raises(ValueError, match="groups has a missing value"):
            xpfit.grouped(AREA, PRICE, groups)


def test_an_estimator_takes_numeric_categories_for_numbers():
    frame = pd.DataFrame({"rooms": pd.Categorical(ROOMS), "area": AREA})
    np.testing.assert_allclose(
        xpfit.sklearn.LinearRegression().fit(frame, PRICE).coef_,
        oracles.exact(MATRIX[:, [3, 2]], PRICE)[0],
    )


@pytest.mark.parametrize("options", [{}, {"l1": 0.5}], ids=str)
def test_a_large_wide_frame(options):
    X, y = oracles.table(100, 700)
    fit = xpfit.fit(pl.DataFrame(X), y, **options)
    gradient = X.T @ (fit.predict(pl.DataFrame(X)) - y) / len(y)
    assert np.abs(gradient).max() == pytest.approx(options.get("l1", 0), abs=1e-9)
