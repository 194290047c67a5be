"""Each rank reduces its own rows. The moments are gathered and added, and every rank has the fit.

This runs two processes on one machine. Under `torchrun`, only the set-up of the group differs.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as distributed

import xpfit

RANKS = 2


def rows_of(rank):
    generator = torch.Generator().manual_seed(rank)
    X = torch.randn(10_000 * (rank + 1), 3, generator=generator, dtype=torch.float64) + rank
    return X, X @ X.new_tensor([1, -2, 0.5]) + torch.randn(len(X), generator=generator)


def work(rank, meeting_place):
    distributed.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=RANKS)
    gathered = [None] * RANKS
    distributed.all_gather_object(gathered, xpfit.moments(*rows_of(rank)))
    fit = xpfit.fit(sum(gathered))
    distributed.destroy_process_group()

    X, y = map(torch.cat, zip(*map(rows_of, range(RANKS)), strict=True))
    torch.testing.assert_close(fit.coef, xpfit.fit(X, y).coef, rtol=1e-12, atol=0)
    print(f"rank {rank}: {fit.coef}")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"  # loopback only
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/group",), nprocs=RANKS)
