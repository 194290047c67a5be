"""From the results.json of a folder to a Markdown report with plots: python -m bench.report FOLDER"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from bench import figures, textbook


def write_report(results, folder, plots=True):
    runs = defaultdict(list)
    for run in results["runs"]:
        run["place"] = run["backend"] + " gpu" * (run["device"] == "gpu")
        runs[run["kind"]].append(run)
    names = figures.draw_all(runs, folder) if plots else []
    pictures = [f"![{name}]({name}.png)" for name in names]
    tables = figures.grouped(runs["convergence"], figures.table_name)
    sections = {
        "Which solver to use": tables
        and f"{_answer(tables)}\n\n{pictures.pop(0) if plots else ''}",
        "Every solver": _convergence(tables),
        "Plots": "\n\n".join(pictures),
        "Floors": _floors(runs["race"]),
        "Beside the peers": _ratios(runs["race"]),
        "Start-up": _table(
            ["backend", "import xpfit", "first small fit"],
            [
                [run["place"], _time(run["importing"]), _time(run["first"])]
                for run in runs["import"]
            ],
        ),
        "Compiling": _table(
            ["backend", "call", "time", "memory"],
            [
                [run["place"], run["case"], _time(run["time"]), _size(run.get("memory"))]
                for run in runs["wait"]
            ],
        ),
        "Memory beyond the inputs": _table(
            ["backend", "solver", "features", "X", "peak"],
            [
                [
                    run["place"],
                    run["solver"],
                    run["case"],
                    _size(run["bytes"]),
                    _size(run["memory"]),
                ]
                for run in runs["memory"]
            ],
        ),
        "Streams": _table(
            ["source", "size of X", "time", "M rows/s", "memory"],
            [
                [
                    "chunks" if run["streamed"] else "one array",
                    _size(run["bytes"]),
                    _time(run["time"]),
                    f"{run['rows'] / run['time'] / 1e6:.3g}",
                    _size(run["memory"]),
                ]
                for run in runs["stream"]
            ],
        ),
        "Every race": _races(runs["race"]),
        "Machine": _machine(results["machine"]),
        "Skipped": "\n".join(f"- {reason}" for reason in results["skipped"]),
    }
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items() if body)
    (folder / "report.md").write_text(f"# xpfit benchmarks\n{text}", encoding="utf-8")
    return folder / "report.md"


def _machine(own):
    blas = {
        f"{pool['internal_api']} {pool['version']} "
        f"({pool.get('architecture', 'own')} kernel, {pool['num_threads']} threads)"
        for pool in own["blas"]
    }
    versions = ", ".join(f"{name} {version}" for name, version in own["versions"].items())
    return (
        f"- CPU: {own['cpu']}, {own['cores']} cores\n"
        f"- GPU: {', '.join(own['gpus']) or 'none'}\n"
        f"- BLAS: {'; '.join(sorted(blas))}\n"
        f"- Python {own['python']}, {versions}"
    )


def _paired(races):
    """Each peer's run, with xpfit's in the same race."""

    def key(run):
        return run["job"], run["case"], run["place"], run["dtype"]

    ours = {key(run): run for run in races if run["contender"] == "xpfit"}
    return [
        (run, ours[key(run)]) for run in races if run["contender"] != "xpfit" and key(run) in ours
    ]


def _ratios(races):
    ratios = defaultdict(list)
    for run, ours in _paired(races):
        ratios[run["job"], run["place"], run["contender"]].append(run["time"] / ours["time"])
    rows = [
        [
            *key,
            _ratio(statistics.geometric_mean(each)),
            f"{_ratio(min(each))} to {_ratio(max(each))}" * (len(each) > 1),
        ]
        for key, each in ratios.items()
    ]
    note = "The peer's time over xpfit's: a geometric mean over cases. Below 1, the peer wins."
    return _table(["job", "backend", "peer", "ratio", "range"], rows, note)


def _floors(races):
    rows = []
    for run, ours in _paired(races):
        if floor := run.get("floor"):
            ratio = run["time"] / ours["time"]
            names = [run[key] for key in ("job", "case", "place", "contender")]
            rows.append(
                [*names, _ratio(ratio), _ratio(floor), "met" if ratio >= floor else "missed"]
            )
    return _table(["job", "case", "backend", "peer", "ratio", "floor", ""], rows)


def _races(races):
    rows = [
        [
            run["job"],
            run["case"],
            run["place"],
            run["dtype"],
            run["contender"],
            _time(run["time"]),
            _time(ours["time"]),
            _ratio(run["time"] / ours["time"]),
            " and ".join(_size(one["memory"]) for one in (run, ours) if "memory" in one),
        ]
        for run, ours in _paired(races)
    ]
    return _table(
        [
            "job",
            "case",
            "backend",
            "dtype",
            "peer",
            "peer's time",
            "xpfit's time",
            "ratio",
            "memory",
        ],
        rows,
    )


def _answer(tables):
    def fastest(runs, gap):
        able = [run for run in runs if run["reached"][gap] and "rate" not in run]
        if not able:
            return "none"
        run = min(able, key=lambda run: run["reached"][gap][0])
        return f'`"{run["solver"]}"` on {run["place"]}, {_time(run["reached"][gap][0])}'

    gaps = list(next(iter(tables.values()))[0]["reached"])
    rows = [[_code(name), *[fastest(runs, gap) for gap in gaps]] for name, runs in tables.items()]
    note = (
        "The fastest `solver=` that needs no tuning, by how near to the minimum cost it must end."
    )
    return _table(["table", *[f"within {_gap(float(gap))}" for gap in gaps]], rows, note)


def _convergence(tables):
    note = (
        "Warm wall time, and epochs in brackets, to come within a relative gap of the minimum cost. "
        '"Not reached" gives the final gap. The time runs from the call to the first epoch that is '
        f"near enough. To confirm that, a self-tuned solver takes a few more passes. {textbook.SEARCH} "
        "On few columns, batch descent reads the rows once and then steps on their moments."
    )
    return "\n\n".join([note, *[_of_table(*table) for table in tables.items()]]) * bool(tables)


def _of_table(name, runs):
    columns = [(place, gap) for place in figures.by_place(runs) for gap in runs[0]["reached"]]
    rows = []
    for own in figures.grouped(runs, lambda run: run["solver"]).values():
        rate = f", rate {own[0]['rate']:.2g}" if "rate" in own[0] else ""
        on = {run["place"]: run for run in own}
        cells = [_reached(on[place], gap) if place in on else "" for place, gap in columns]
        rows.append([figures.method_name(own[0]) + rate, *cells])
    header = ["method", *[f"{place}, {_gap(float(gap))}" for place, gap in columns]]
    return _table(header, rows, _code(name) + f", l2 = {runs[0]['l2']:g}" * bool(runs[0]["l2"]))


def _reached(run, gap):
    if run["reached"][gap] is None:
        return f"not reached: {_gap(run['final_gap'])}"
    seconds, epochs = run["reached"][gap]
    return _time(seconds) + f" ({epochs})" * bool(epochs)


def _code(text):
    return "`{}`".format(text.replace("`", "'").replace("|", r"\|"))


def _gap(value):
    return f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e")


def _table(header, rows, note=""):
    lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    return (f"{note}\n\n" * bool(note) + "\n".join(lines)) * bool(rows)


def _ratio(value):
    return f"{value:,.0f}×" if value >= 20 else f"{value:.1f}×" if value >= 2 else f"{value:.2f}×"


def _time(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _size(count):
    return "not measured" if count is None else f"{count / 1e6:,.1f} MB"


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        saved = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        print(f"Wrote {write_report(saved, folder)}")
