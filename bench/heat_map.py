"""The picture of `bench.sweep`: a panel for each job and comparison, over rows and columns."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

#: Colours end at this ratio, and its inverse.
RANGE = 8
#: Jobs that take xpfit less, in seconds, are grey: their time is that of Python's calls.
SHORT_JOB = 1e-3


def draw(cells, file):
    jobs, rows, columns = [
        list(dict.fromkeys(cell[key] for cell in cells)) for key in ("job", "rows", "columns")
    ]
    kinds = dict.fromkeys((cell["data"], cell["dtype"]) for cell in cells)
    panels = {
        f"scikit-learn / xpfit\n{data}, {dtype}": beside_peer(data, dtype) for data, dtype in kinds
    }
    for backend, name in {"torch": "PyTorch", "jax": "JAX"}.items():
        if any(backend in cell for cell in cells):
            panels[f"NumPy / {name}\nfloat64, the worse table"] = beside_numpy(backend)
    figure = Figure((1.2 + 2.1 * len(panels), 0.9 + 1.6 * len(jobs)), layout="constrained")
    grid = figure.subplots(len(jobs), len(panels), sharex=True, sharey=True, squeeze=False)
    for job, line in zip(jobs, grid, strict=True):
        for (title, compare), ax in zip(panels.items(), line, strict=True):
            image = fill(ax, [cell for cell in cells if cell["job"] == job], compare, rows, columns)
            ax.set_title(title * (job == jobs[0]), fontsize=9)
        line[0].set_ylabel(f"{job}\nrows")
    figure.supxlabel("columns", fontsize=10)
    bar = figure.colorbar(image, ax=grid, shrink=0.5, aspect=30, pad=0.01, label="ratio of times")
    ticks = RANGE ** np.linspace(-1, 1, 7)
    bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    bar.minorticks_off()
    figure.savefig(file, dpi=100)


def beside_peer(data, dtype):
    """A comparison gives a cell's ratio and the mark before it, or None if it has none."""

    def compare(cell):
        if (cell["data"], cell["dtype"]) == (data, dtype):
            return cell["scikit-learn"] / cell["numpy"], ">" * cell["stopped"]
        return None

    return compare


def beside_numpy(backend):
    return lambda cell: (cell["numpy"] / cell[backend], "") if backend in cell else None


def fill(ax, cells, compare, rows, columns):
    worst = {}
    for cell in cells:
        place = rows.index(cell["rows"]), columns.index(cell["columns"])
        if found := compare(cell):
            entry = (*found, cell["numpy"] < SHORT_JOB)
            worst[place] = min(entry, worst.get(place, entry))
    ratios = np.full((len(rows), len(columns)), np.nan)
    for (row, column), (ratio, mark, is_short) in worst.items():
        ratios[row, column] = np.nan if is_short else ratio
        colour = "grey" if is_short else "white" if max(ratio, 1 / ratio) > RANGE / 2 else "black"
        text = f"{mark}{ratio:.{0 if ratio >= 10 else 1}f}"
        ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    image = ax.imshow(ratios, "RdBu", LogNorm(1 / RANGE, RANGE), aspect="auto")
    ax.set_xticks(range(len(columns)), [f"{count:,}" for count in columns], fontsize=7)
    ax.set_yticks(range(len(rows)), [f"{count:,}" for count in rows], fontsize=7)
    return image
