"""Every test that takes `lib` runs on each library, in float64 and float32."""

import collections
import contextlib
import os
import zlib

import pytest

from tests.libraries import Library

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for meshes

ALL = [
    "numpy-float64",
    "numpy-float32",
    "torch-float64",
    "torch-float32",
    "as-gpu-torch-float32",  # with the sizes and the choices of a GPU
    "jax-float64",
    "jax-float32",  # with x64 off, as JAX starts
    "strict-float64",  # on a device that is not the default
    "strict-float32",  # on a device without float64
]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="put PyTorch and JAX arrays on the GPU")
    parser.addoption("--as-gpu", action="store_true", help="make a GPU's choices on the CPU")
    parser.addoption("--all", action="store_true", help="also the slow tests, and all cases on JAX")
    parser.addoption("--seeds", type=int, help="tables for the differential test")


def pytest_configure(config):
    config.option.seeds = config.option.seeds or (480 if config.option.all else 160)
    if not config.getoption("--gpu"):
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Compiling takes most of the suite's time, and optimising takes most of that.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    if hasattr(config, "workerinput"):  # each worker has a core
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(trylast=True)  # after -k has chosen
def pytest_collection_modifyitems(config, items):
    """Compiling takes most of a full run. So by default each test has only one of its cases on JAX."""
    if config.getoption("--all"):
        return
    on_jax, left_out = (
        collections.defaultdict(list),
        {item for item in items if item.get_closest_marker("slow")},
    )
    for item in items:
        if "jax-float" in item.name:
            on_jax[item.function].append(item)
    for function, cases in on_jax.items():
        cases.pop(
            zlib.crc32(function.__name__.encode()) % len(cases)
        )  # so that both types get a turn
        left_out.update(cases)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@contextlib.contextmanager
def _library(request):
    *prefix, name, dtype = request.param.split("-")
    gpu, as_gpu = map(request.config.getoption, ("--gpu", "--as-gpu"))
    library = Library(name, dtype, gpu, as_gpu or bool(prefix))
    with library.scope():
        yield library


@pytest.fixture(params=ALL)
def lib(request):
    with _library(request) as library:
        yield library


@pytest.fixture(params=[name for name in ALL if name.endswith("64")])
def lib64(request):
    with _library(request) as library:
        yield library


@pytest.fixture(params=[name for name in ALL if name.endswith("32")])
def lib32(request):
    with _library(request) as library:
        yield library
