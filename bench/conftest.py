"""Options, honest timing, and what is recorded beside the times."""

import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import pytest

from bench.places import BACKENDS, Place
from bench.recorder import Recorder
from xpfit._backend import sizes


def add_options(add):
    add("--backends", default=",".join(BACKENDS), help="of %(default)s")
    add("--devices", default="cpu,gpu", help="of %(default)s; a GPU is used if one is found")
    add("--dtypes", default="float64,float32", help="of %(default)s; convergence takes the first")
    add("--scale", type=float, default=1.0, help="multiplies the rows of every made-up table")
    add("--data", type=Path, help="an .npz file with arrays X and y: time the solvers on it alone")
    add("--l2", type=float, default=0.0, help="a ridge penalty for --data")
    add("--output", type=Path, default=Path("output/bench"), help="the report's folder")
    add("--minutes", type=float, default=np.inf, help="skip what has not begun by then")
    add("--no-plots", action="store_true", help="leave them to python -m bench.report FOLDER")
    add("--as-gpu", action="store_true", help="let the CPU stand in for a GPU, to rehearse")
    add("--headline", action="store_true", help="only the races that a GPU has floors for")
    add("--races", action="store_true", help="the races against peers, in place of convergence")
    add("--full", action="store_true", help="both, with large tables and all peers")


def pytest_addoption(parser):
    add_options(parser.getgroup("xpfit").addoption)


def pytest_configure(config):
    known = {"backends": BACKENDS, "devices": ["cpu", "gpu"], "dtypes": ["float64", "float32"]}
    for option, choices in known.items():
        if set(_chosen(config, option)) - set(choices):
            raise pytest.UsageError(
                f"--{option} takes {','.join(choices)}, not {config.getoption(option)}"
            )
    file, l2 = config.getoption("data"), config.getoption("l2")
    if not 0 <= l2 < np.inf or (l2 and not file):
        raise pytest.UsageError("--l2 takes a number that is not negative, and goes with --data")
    if file and (file.suffix != ".npz" or not file.is_file() or {"X", "y"} - set(np.load(file))):
        raise pytest.UsageError(
            f"--data needs a file from numpy.savez(name, X=X, y=y), and {file} is not one"
        )
    if config.getoption("as_gpu"):
        Place.rehearses, sizes.is_cpu = True, lambda platform: False
    config.pluginmanager.register(Recorder(config))


def _chosen(config, option):
    return config.getoption(option).split(",")


def pytest_generate_tests(metafunc):
    """A test that takes `place` runs in each chosen one that its `places` mark allows."""
    if "place" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("places")
    allowed = mark.kwargs if mark else {}
    choices = [
        [one for one in _chosen(metafunc.config, option) if one in allowed.get(option, one)]
        for option in ("backends", "devices", "dtypes")
    ]
    if allowed.get("dtypes") == "one":
        choices[2] = _chosen(metafunc.config, "dtypes")[:1]
    places = [
        Place(*parts) for parts in itertools.product(*choices) if parts[:2] != ("numpy", "gpu")
    ]
    metafunc.parametrize("place", places, ids=str, indirect=True)


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if config.getoption("data"):
            return item.originalname == "test_convergence"
        if config.getoption("headline"):
            return bool(item.get_closest_marker("headline"))
        is_race = item.path.name != "test_convergence.py"
        is_chosen = is_race == config.getoption("races") and not item.get_closest_marker("full")
        return config.getoption("full") or is_chosen

    def by_table(item):
        """Contenders run one after another, on a table that is made once."""
        given = getattr(getattr(item, "callspec", None), "params", {})
        place = given.get("place")
        return first[item.function], str(given.get("case")), str(place and (place.dtype, place))

    first = {item.function: index for index, item in reversed(list(enumerate(items)))}
    items[:] = sorted([item for item in items if wanted(item) and _has_place(item)], key=by_table)


def _has_place(item):
    return "place" not in item.fixturenames or isinstance(item.callspec.params["place"], Place)


@pytest.fixture
def place(request):
    if reason := request.param.absence():
        pytest.skip(reason)
    with request.param.scope():
        yield request.param


@pytest.fixture
def scaled(request):
    """Rows as the options scale them. Those of `large` tables are a tenth without --full."""

    def rows(count, large=False, least=50):
        share = 0.1 if large and not request.config.getoption("full") else 1
        return max(least, int(count * share * request.config.getoption("scale")))

    return rows


def seconds(place, function, rounds=1):
    """The median time of a call, with the wait for the device, and its last result."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = place.wait(function())
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


@pytest.fixture
def timed(place, benchmark, request):
    """Time warm calls. Their time counts only if the answer passes the check."""

    def run(function, check, once=False, **notes):
        """A slow call may be timed just `once`, as it is, unless it compiles."""
        scale, rounds = min(1, request.config.getoption("scale")), 1
        benchmark.extra_info.update(vars(place), **notes)
        if not once or place.backend == "jax":
            first, result = seconds(place, function)
            check(result)
            benchmark.extra_info["first"] = first
        time.sleep(0.05 * scale)  # the idle threads of another library spin for a while
        if not once:
            warm = first if first > 0.75 and place.backend != "jax" else seconds(place, function)[0]
            budget = 0.1 * scale
            rounds = min(500, max(1 if warm > 2 * budget else 3, int(budget / warm)))
        result = benchmark.pedantic(lambda: place.wait(function()), rounds=rounds)
        if once:
            check(result)
        return result

    return run


@pytest.fixture
def race(place, timed, benchmark, request):
    """Time one contender for a job. The report divides its time by that of "xpfit"."""

    def run(job, case, contender, function, check):
        if (mark := request.node.get_closest_marker("headline")) and place.device == "gpu":
            benchmark.extra_info["floor"] = mark.args[0].get(contender)
        benchmark.group = f"{job}: {case}, {place}"
        return timed(function, check, kind="race", job=job, case=case, contender=contender)

    return run


def peer(module):
    return pytest.importorskip(module, reason=f"{module.partition('.')[0]} is not installed")
