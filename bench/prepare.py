"""Unpack the wheels that this Python lacks, and name whatever is still missing. `--gpu` asks for one."""

import importlib.metadata
import sys
import zipfile
from pathlib import Path

NEEDED = ["numpy", "scipy", "array-api-compat", "narwhals", "tqdm", "threadpoolctl", "matplotlib"]
NEEDED += ["pytest", "pytest-benchmark", "pytest-xdist"]


def is_installed(name):
    return any(importlib.metadata.distributions(name=name))


def main():
    for wheel in sorted(Path("wheels").glob("*.whl")):
        if not is_installed(wheel.name.partition("-")[0]):
            zipfile.ZipFile(wheel).extractall("output/site")
    if missing := [name for name in NEEDED if not is_installed(name)]:
        sys.exit(
            f"Missing: {', '.join(missing)}. Install them, or bring wheels/ from `make wheels`."
        )
    if "--gpu" in sys.argv:
        from bench.places import Place

        reasons = [Place(backend, "gpu", "float32").absence() for backend in ("torch", "jax")]
        if all(reasons):
            sys.exit("; ".join(reasons))


if __name__ == "__main__":
    main()
