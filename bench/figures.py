"""The report's plots: whole curves of the gap to the minimum."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from bench.textbook import FLOOR

#: A colour for each batch size. The textbook descents are dashed.
STYLES = {
    "normal": "C3*",
    "batch": "C0-",
    "sgd": "C1-",
    "minibatch": "C2-",
    "textbook batch": "C0--",
    "textbook SGD": "C1--",
    "textbook mini-batch": "C2--",
}
#: The last digits of a float32 cost are rounding.
FLOORS = {"float64": FLOOR, "float32": 1e-6}


def method_name(run):
    """What ran, and for a self-tuned solver what to pass for it."""
    solver = run["solver"]
    if solver.startswith("textbook"):
        return solver
    method = "normal equation" if solver == "normal" else run["method"].replace("svrg", "SVRG")
    return f'{method} ("{solver}")'


def table_name(run):
    name = Path(run["problem"]).stem
    return "{}, {:,}×{:,}".format(name, *run["shape"]) + ", float32" * (run["dtype"] == "float32")


def grouped(runs, key):
    return {
        name: [run for run in runs if key(run) == name] for name in dict.fromkeys(map(key, runs))
    }


def by_place(runs):
    order = ["numpy", "torch", "jax"]
    return grouped(
        sorted(runs, key=lambda run: order.index(run["backend"])), lambda run: run["place"]
    )


def draw_all(runs, folder):
    """Save every plot that has runs, and return their names. The overview is the first."""
    figures = {}
    if convergence := runs["convergence"]:
        place, own = next(iter(by_place(convergence).items()))
        figures["overview"] = _overview(grouped(own, table_name), f"Every solver on {place}")
    for table, own in grouped(convergence, table_name).items():
        name = "own" if own[0]["problem"].endswith(".npz") else own[0]["problem"].replace(" ", "-")
        figures[f"convergence-{name}"] = _by_backend(own, table, _solver_style)
    if own := runs["batch size"]:
        title = "Textbook mini-batch descent, with the rate tuned for each batch size, {:,}×{:,}"
        figures["batch-size"] = _by_backend(own, title.format(*own[0]["shape"]), _size_style)
    if own := runs["learning rate"]:
        title = "Textbook SGD at four rates, {:,}×{:,}".format(*own[0]["shape"])
        figures["learning-rate"] = _by_backend(
            own, title, lambda run: ("-", f"rate {run['rate']:g}")
        )
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)
    return list(figures)


def _solver_style(run):
    return STYLES[run["solver"]], method_name(run)


def _size_style(run):
    return "-", f"{run['batch_size']:,} a step, rate {run['rate']:.1g}"


def _overview(tables, title):
    columns = min(4, len(tables))
    rows = -(-len(tables) // columns)
    figure = Figure((max(7, 3.1 * columns), 1.2 + 2.6 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for ax, (table, runs) in zip(grid.flat, tables.items(), strict=False):
        _curves(ax, runs, _solver_style, by_time=True)
        ax.set_title(table, fontsize="medium", parse_math=False)
    for ax in grid.flat[len(tables) :]:
        ax.remove()
    return _finished(figure, grid, title)


def _by_backend(runs, title, style):
    places = by_place(runs)
    figure = Figure((max(7, 3.4 * len(places)), 6.6), layout="constrained")
    grid = figure.subplots(2, len(places), sharex="row", sharey=True, squeeze=False)
    for (top, bottom), (place, own) in zip(grid.T, places.items(), strict=True):
        _curves(top, own, style, by_time=True)
        _curves(bottom, own, style, by_time=False)
        top.set_title(place, fontsize="medium")
    return _finished(figure, grid, title)


def _curves(ax, runs, style, by_time):
    """A curve ends once it has reached the floor."""
    for run in runs:
        (look, label), floor = style(run), FLOORS[run["dtype"]]
        if not run["gaps"]:
            if by_time:
                gap = max(run["final_gap"], floor)
                ax.plot(1e3 * run["time"], gap, look, markersize=11, label=label, zorder=3)
            continue
        gaps = np.maximum(run["gaps"], floor)
        count = 1 + np.flatnonzero(np.append(gaps[:-1] <= floor, True))[0]
        along = 1e3 * np.array(run["times"]) if by_time else np.arange(1, len(gaps) + 1)
        ax.plot(along[:count], gaps[:count], look, marker=".", markevery=[count - 1], label=label)
    ax.set(xscale="log", yscale="log", xlabel="wall time (ms)" if by_time else "epochs")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.grid(alpha=0.25)


def _finished(figure, grid, title):
    for ax in grid[:, 0]:
        ax.set_ylabel("J / minimum − 1")
    columns = 4 if grid.shape[1] > 2 else 2
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=columns
    )
    figure.suptitle(title, parse_math=False)
    return figure
