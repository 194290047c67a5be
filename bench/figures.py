"""The report's plots. Each has one panel per backend."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

COLOURS = {"normal": "C3", "batch": "C0", "sgd": "C1", "minibatch": "C2"}
GAP = "J / minimum − 1"
FLOOR = 1e-9


def draw_all(runs, folder):
    """Save every plot that has runs, and return their names."""
    figures = {}
    for problem in dict.fromkeys(run["problem"] for run in runs["convergence"]):
        every = [run for run in runs["convergence"] if run["problem"] == problem]
        dtype = max(run["dtype"] for run in every)
        chosen = [run for run in every if run["dtype"] == dtype]
        title = "{} table, {:,}×{:,}, {}".format(Path(problem).stem, *chosen[0]["shape"], dtype)
        name = "own" if problem.endswith(".npz") else problem
        figures[f"convergence-{name}"] = _panels(chosen, title, _gap_by_time, _gap_by_epoch)
    for setting in ("batch size", "learning rate"):
        if chosen := [run for run in runs["sweep"] if run["setting"] == setting]:
            title = "Effect of the {} on five textbook epochs, {:,}×{:,}".format(
                setting, *chosen[0]["shape"]
            )
            figures[setting.replace(" ", "-")] = _panels(chosen, title, _sweep)
    if runs["rows"]:
        figures["rows"] = _panels(
            runs["rows"], f"Default fits of 20 columns, {runs['rows'][0]['dtype']}", _time_by_rows
        )
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)
    return list(figures)


def _panels(runs, title, *draws):
    places = list(dict.fromkeys(run["place"] for run in runs))
    places.sort(key=lambda place: ["numpy", "torch", "jax"].index(place.split()[0]))
    figure = Figure((1 + 3.2 * len(places), 0.4 + 2.8 * len(draws)), layout="constrained")
    grid = figure.subplots(len(draws), len(places), sharex="row", sharey="row", squeeze=False)
    for draw, row in zip(draws, grid, strict=True):
        for place, ax in zip(places, row, strict=True):
            ylabel = draw(ax, [run for run in runs if run["place"] == place])
            ax.set(xscale="log", yscale="log", title=place if draw is draws[0] else "")
            ax.xaxis.set_minor_formatter(NullFormatter())
            ax.grid(alpha=0.25)
        row[0].set_ylabel(ylabel)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title, parse_math=False)
    return figure


def _gap_by_time(ax, runs):
    for run in runs:
        _, times, gaps = np.transpose(run["points"])
        ax.plot(
            1e3 * times,
            np.maximum(gaps, FLOOR),
            "o-",
            color=COLOURS[run["solver"]],
            label=run["solver"],
        )
    ax.set_xlabel("wall time of the whole fit (ms)")
    return f"{GAP} (floor {FLOOR:g})"


def _gap_by_epoch(ax, runs):
    for run in runs:
        gaps = np.maximum(run["history"], FLOOR)
        ax.plot(np.arange(len(gaps)) + 1, gaps, ".-", color=COLOURS[run["solver"]])
    ax.set_xlabel("epochs")
    return GAP


def _sweep(ax, runs):
    for run in runs:
        gaps = np.maximum(run["history"], FLOOR)
        ax.plot(1e3 * run["time"] * np.arange(1, 6) / 5, gaps, ".-", label=f"{run['value']:g}")
    ax.set_xlabel("wall time, shared among epochs (ms)")
    return GAP


def _time_by_rows(ax, runs):
    for solver, colour in COLOURS.items():
        points = sorted(
            (run["shape"][0], 1e3 * run["time"]) for run in runs if run["solver"] == solver
        )
        ax.plot(*np.reshape(points, (-1, 2)).T, "o-", color=colour, label=solver)
    ax.set_xlabel("rows")
    return "wall time (ms)"
