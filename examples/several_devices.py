"""Rows that are split among ranks, as a DTensor. Every rank gets the fit of all of them.

This runs two processes on one machine. Under `torchrun`, only the set-up of the group differs.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import xpfit

RANKS = 2


def rows_of(rank):
    generator = torch.Generator().manual_seed(rank)
    X = torch.randn(10_000, 3, generator=generator, dtype=torch.float64) + rank
    return X, X @ X.new_tensor([1, -2, 0.5]) + torch.randn(len(X), generator=generator)


def work(rank, meeting_place):
    distributed.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    X, y = (DTensor.from_local(own, mesh, [Shard(0)]) for own in rows_of(rank))
    fit = xpfit.fit(X, y)  # only sums travel
    own_predictions = fit.predict(X).to_local()
    print(f"rank {rank}: {fit.coef}, R² = {fit.score(X, y):.3f}")
    distributed.destroy_process_group()

    whole = xpfit.fit(*map(torch.cat, zip(*map(rows_of, range(RANKS)), strict=True)))
    torch.testing.assert_close(fit.coef, whole.coef, rtol=1e-12, atol=0)
    torch.testing.assert_close(own_predictions, whole.predict(rows_of(rank)[0]))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"  # loopback only
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/group",), nprocs=RANKS)
