"""DTensors on two ranks, which meet through a file and talk over the loopback interface."""

import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import xpfit
from tests import oracles, sharded
from tests.sharded import X, Y, close


def on_rank(rank, meeting_place):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    patience = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{meeting_place}", patience, 2, rank)
    mesh = init_device_mesh("cpu", (2,))

    def spread(array):
        return distribute_tensor(torch.tensor(array), mesh, [Shard(0)], src_data_rank=None)

    for name in sharded.FITS:
        sharded.check_fit(spread, name)
    for check in sharded.CHECKS:
        check(spread)
    check_what_travels(spread)

    with pytest.raises(ValueError, match="takes no derivatives"):
        xpfit.fit(spread(X), spread(Y), l2=torch.tensor(0.1, requires_grad=True))
    with pytest.raises(ValueError, match=r"y is a DTensor, .* X must be one"):
        xpfit.fit(torch.tensor(X), spread(Y))
    own = [DTensor.from_local(torch.tensor(one[: 50 + rank]), mesh, [Shard(0)]) for one in (X, Y)]
    with pytest.raises(ValueError, match="ranks disagree"):
        xpfit.fit(*own)
    distributed.destroy_process_group()


def check_what_travels(spread):
    rows, y = oracles.table(40_001, 3)  # the shards differ in length
    arguments = spread(rows), spread(y)
    with CommDebugMode() as collectives:
        spy = mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce)
        with spy as sent:
            fit = xpfit.fit(*arguments)
            in_fit = sent.call_count
            values = fit.predict(arguments[0])
    assert (in_fit, collectives.get_total_counts()) == (2, 3)
    assert max(call.args[0].numel() for call in sent.call_args_list) < 30
    assert values.placements == (Shard(0),)
    coef, intercept = oracles.exact(rows, y)
    close(fit.coef, coef)
    close(values, rows @ coef + intercept)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "group",), nprocs=2)
