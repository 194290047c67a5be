"""From pytest-benchmark's JSON to a Markdown report."""

import statistics
from collections import defaultdict

from bench import figures


def write_report(results, folder):
    runs = defaultdict(list)
    for entry in results["benchmarks"]:
        run = entry["extra_info"] | {"time": entry["stats"]["median"]}
        run["place"] = run["backend"] + " gpu" * (run["device"] == "gpu")
        runs[run["kind"]].append(run)
    pictures = figures.draw_all(runs, folder)
    sections = {
        "Machine": _machine(results),
        "Beside the peers": _ratios(runs["race"]),
        "Convergence": _convergence(runs["convergence"]),
        "Plots": "\n\n".join(f"![{name}]({name}.png)" for name in pictures),
        "Start-up": _table(
            ["backend", "import xpfit", "first small fit"],
            [
                [run["place"], _time(run["importing"]), _time(run["first"])]
                for run in runs["import"]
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
        "Skipped": "\n".join(f"- {reason}" for reason in results["xpfit"]["skipped"]),
    }
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items() if body)
    (folder / "report.md").write_text(f"# xpfit benchmarks\n{text}", encoding="utf-8")
    return folder / "report.md"


def _machine(results):
    machine, own = results["machine_info"], results["xpfit"]
    blas = {
        f"{pool['internal_api']} {pool['version']} "
        f"({pool.get('architecture', 'own')} kernel, {pool['num_threads']} threads)"
        for pool in own["blas"]
    }
    versions = ", ".join(f"{name} {version}" for name, version in own["versions"].items())
    return (
        f"- CPU: {machine['cpu'].get('brand_raw', machine['machine'])}, {own['cores']} cores\n"
        f"- GPU: {', '.join(own['gpus']) or 'none'}\n"
        f"- BLAS: {'; '.join(sorted(blas))}\n"
        f"- Python {machine['python_version']}, {versions}"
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


def _convergence(runs):
    def reached(point):
        return "not reached" if point is None else f"{_time(point[1])} ({point[0]})"

    rows = [
        [
            "`{}` {:,}×{:,}".format(
                run["problem"].replace("`", "'").replace("|", r"\|"), *run["shape"]
            ),
            run["place"],
            run["dtype"],
            run["solver"] + "†" * run["on_moments"],
            *map(reached, run["reached"].values()),
            _time(run["first"]),
            f"{run['shape'][0] * max(1, run['epochs']) / run['time'] / 1e6:.3g}",
            _size(run["memory"]),
        ]
        for run in runs
    ]
    header = [
        "problem",
        "backend",
        "dtype",
        "solver",
        "1e-2",
        "1e-3",
        "1e-6",
        "first call",
        "M rows/s",
        "memory",
    ]
    note = (
        "Warm wall time, and epochs in brackets, of a whole fit that ends within each relative gap of "
        "the minimum cost. The descents choose their own steps, for at most 300 epochs (batch) or 40. "
        "The first call includes compiling. Rows per second count each row once per epoch.\n\n"
        "† Ran on the moments: one pass over the rows, then steps that do not touch them."
    )
    return _table(header, rows, note)


def _table(header, rows, note=""):
    lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    return (f"{note}\n\n" * bool(note) + "\n".join(lines)) * bool(rows)


def _ratio(value):
    return f"{value:,.0f}×" if value >= 20 else f"{value:.1f}×" if value >= 2 else f"{value:.2f}×"


def _time(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _size(count):
    return "not measured" if count is None else f"{count / 1e6:,.1f} MB"
