"""What all plots share."""

from __future__ import annotations

from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

from xpfit._backend import backend_of
from xpfit._inputs.arrays import read_array

#: More points than this hide each other, so they are drawn small and faint.
_CROWD = 2000
#: As many entries as fit beside axes of the default height.
_LEGEND_ROWS = 12


def on_host(value: Any, name: str) -> Any:
    backend = backend_of(value)
    array = read_array(backend, value, name)
    return backend.to_host(backend.upcast(array))


def axes_or_new(ax: Axes | None) -> Axes:
    return ax or pyplot.subplots(layout="constrained")[1]


def scatter(ax: Axes, x: Any, y: Any, label: str | None) -> None:
    if y.size != x.size:
        raise ValueError(f"X has {x.size} rows but y has shape {y.shape}. Plot one target.")
    crowded = x.size > _CROWD
    ax.scatter(
        x, y, s=4 if crowded else 16, alpha=0.3 if crowded else 0.7, linewidths=0, label=label
    )


def finish(ax: Axes, xlabel: str, ylabel: str, **placement: Any) -> Axes:
    """Users' text stays text: `$` starts no formula, and a leading `_` hides no label."""
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.grid(alpha=0.25)
    artists = [*ax.collections, *ax.lines]
    named = [one for one in artists if not str(one.get_label()).startswith("_child")]
    if len(named) > 1:
        legend = ax.legend(
            named, ["entry"] * len(named), ncols=1 + len(named) // _LEGEND_ROWS, **placement
        )
        for text, artist in zip(legend.get_texts(), named, strict=True):
            text.set(text=artist.get_label(), parse_math=False)
    return ax
