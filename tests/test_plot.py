import numpy as np
import pytest
import scipy.sparse
from matplotlib import pyplot

import xpfit
from tests import oracles
from tests.libraries import host, shared
from xpfit import demo, plot


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_data_and_curve(lib):
    x = np.linspace(-1, 2, 30)
    fit = xpfit.fit(lib(x), lib(x**2), features=xpfit.Polynomial(2))
    ax = plot.data(lib(x), lib(x**2), lib(x[:4]), lib(x[:4]))
    assert plot.line(fit, lib(x), ax=ax) is ax
    assert [len(points.get_offsets()) for points in ax.collections] == [30, 4]
    grid, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, grid**2, atol=1e-5)
    assert (grid[0], grid[-1]) == (-1, 2)


def test_cost_curves_keep_labels_as_text():
    X, y = oracles.table()
    fits = {r"$\oops$": xpfit.fit(X, y, solver="batch"), "_sgd": xpfit.fit(X, y, solver="sgd")}
    ax = plot.costs(fits)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(fits)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), fits["_sgd"].cost_history)
    with pytest.raises(ValueError, match="by descent"):
        plot.costs(xpfit.fit(X, y))


@pytest.mark.parametrize("columns", [1, 2])
def test_contours_are_level_and_paths_are_the_iterates(lib, columns):
    X, y = lib.stored(*oracles.table(columns=columns))
    solver, penalties = xpfit.BatchGD(0.2, 5, keep_iterates=True), {"l1": 0.05, "l2": 0.3}
    descent = xpfit.fit(lib(X), lib(y), solver=solver, **penalties)
    ax = plot.contours({"$a$": descent}, lib(X), lib(y))
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), host(descent.iterates.coef)[:, -1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == (("intercept", "x0"), ("x0", "x1"))[columns - 1]
    (lines,) = ax.collections
    for point in lines.get_paths()[6].vertices[1:-1:20]:
        coef = point[-columns:]
        intercept = point[0] if columns == 1 else np.mean(y - X @ coef)
        assert oracles.cost(X, y, coef, intercept, **penalties) == pytest.approx(
            lines.levels[6], 0.01
        )


def test_contours_say_what_they_need():
    X, y = oracles.table(columns=3)
    with pytest.raises(ValueError, match="two parameters"):
        plot.contours(xpfit.fit(X, y), X, y)
    with pytest.raises(ValueError, match="keep_iterates=True"):
        plot.contours(xpfit.fit(X[:, 0], y, solver="sgd"), X[:, 0], y)


@pytest.mark.parametrize("grid", ["l1_grid", "l2_grid"])
def test_a_standardised_path_is_drawn_as_it_is_penalised(grid):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2)) * [1e-3, 1e3]
    path = xpfit.path(X, X @ [1e2, 5e-3], standardize=True, **{grid: [0.01, 0.001]})
    ax = plot.path(path)
    assert [line.get_label() for line in ax.lines] == ["x1", "x0"]
    assert ax.get_ylabel() == "standardised coefficient"
    np.testing.assert_allclose(ax.lines[0].get_ydata(), path.coef[::-1, 1] * X[:, 1].std())


def costs_printed(capsys):
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    return [float(row[4]) for row in rows if row and row[0] in ("numpy", "torch", "jax")]


def test_demo(tmp_path, capsys):
    demo.main(["--output", str(tmp_path)])
    costs = costs_printed(capsys)
    assert len(costs) == 12
    assert max(costs) < 1.001 * min(costs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["costs.png", "data.png", "line.png"]


def test_demo_on_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "installed_libraries", lambda: {"numpy": np.asarray})
    file = str(shared("world-happiness-report-2017.csv"))
    demo.main(
        [
            file,
            "--target",
            "Happiness.Score",
            "--inputs",
            "Economy..GDP.per.Capita.",
            "--output",
            str(tmp_path),
        ]
    )
    assert costs_printed(capsys) == pytest.approx([0.22] * 4, abs=0.02)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_demo_finds_the_separator_and_the_names(tmp_path, capsys, monkeypatch, separator):
    monkeypatch.setattr(demo, "installed_libraries", lambda: {"numpy": np.asarray})
    rows = [["Floor area ", "age", "PRICE"], *[[row, row % 3, 2 * row + 1] for row in range(20)]]
    text = "\n".join(separator.join(map(str, row)) for row in rows)
    (tmp_path / "homes.csv").write_text(text, encoding="utf-8-sig")  # as Excel does
    names = ["--target", " price", "--inputs", "floor area"]
    demo.main([str(tmp_path / "homes.csv"), *names, "--output", str(tmp_path)])
    assert costs_printed(capsys) == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;z\n1;2\n", "gives ['x', 'z']"),
        ("x,y\n1,2\n2,n/k\n", "holds 'n/k'"),
        ("x,y\n1,2\n", "five complete rows"),
    ],
)
def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "table.csv"), "--target", "y"])
    assert message in capsys.readouterr().err


def test_residuals_of_a_sparse_table_with_an_absorbed_factor():
    X, y = oracles.table()
    firm, sparse = np.arange(60) % 5, scipy.sparse.csr_array(X)
    design = np.c_[X, np.eye(5)[firm]]
    fitted = design @ np.linalg.lstsq(design, y)[0]
    ax = xpfit.plot.residuals(xpfit.fit(sparse, y, absorb=firm), sparse, y, absorb=firm)
    np.testing.assert_allclose(
        ax.collections[0].get_offsets(), np.c_[fitted, y - fitted], atol=1e-9
    )


def test_a_diverged_descent_does_not_flatten_the_others():
    errors = {
        "fast": xpfit.DivergenceError("", 10.0 ** np.arange(40)),
        "at once": xpfit.DivergenceError("", np.zeros(0)),
    }
    ax = xpfit.plot.costs({"good": np.array([4.0, 2.0, 1.0]), **errors})
    assert ax.get_ylim() == (0.5, 400)
    assert len(ax.lines) == 3
