import numpy as np
import pytest
from matplotlib import pyplot

import xpfit
from tests import oracles
from tests.libraries import shared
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
