"""A job may destroy its groups and start again in the same processes, as elastic training does."""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import dtensor_strided as ds
from launch.loopback import LOOPBACK_ENV
from tests.harness.pool import CONTEXT


def run_rank(rank, folder):
    os.environ.update(LOOPBACK_ENV)
    ds.enable()
    plain = torch.arange(8.0)
    for life in range(2):
        dist.init_process_group("gloo", f"file://{folder}/{life}", rank=rank, world_size=2)
        # Torch caches the spec of the product, and with it the first mesh.
        x = distribute_tensor(plain, init_device_mesh("cpu", (2,)), [Shard(0)]) * 1
        view = x[2:6]
        x.add_(1)
        assert torch.equal(view.full_tensor(), plain[2:6] + 1)
        dist.barrier()
        dist.destroy_process_group()


def test_exchanges_use_the_new_groups(tmp_path):
    ranks = [CONTEXT.Process(target=run_rank, args=(rank, tmp_path)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
