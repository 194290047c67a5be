"""Fit a folder of Parquet files in one pass, with one file in memory at a time."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import xpfit


def write_made_up_files(folder):
    rng = np.random.default_rng(0)
    for month in range(12):
        km, zone = rng.gamma(2, 3, 20_000), rng.choice(["airport", "centre", "suburb"], 20_000)
        fare = 3 + 1.8 * km + 5 * (zone == "airport") + rng.normal(size=len(km))
        pl.DataFrame({"km": km, "zone": zone, "fare": fare}).write_parquet(
            folder / f"{month:02}.parquet"
        )


def chunks(folder):
    for file in sorted(folder.glob("*.parquet")):
        frame = pl.read_parquet(file)
        yield frame.drop("fare"), frame["fare"]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_made_up_files(folder)
    # Saved moments can take in more files later, without reading these again.
    xpfit.moments(chunks(folder)).save(folder / "so_far.npz")
    table = xpfit.infer(xpfit.load(folder / "so_far.npz"))

print(table)
np.testing.assert_allclose(table.params, [8, 1.8, -5, -5], atol=0.03)
