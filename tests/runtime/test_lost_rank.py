"""A rank that is lost during an exchange gives the others an error, and never old values."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from dtensor_strided.runtime import transport
from launch.loopback import LOOPBACK_ENV
from tests.cases import table
from tests.harness.pool import CONTEXT

RANKS, LOST, GROUP_TIMEOUT, PATIENCE = 3, 1, 2, 120
FATES = {"dies": lambda: os._exit(0), "freezes": lambda: threading.Event().wait()}


def refresh(x, view):
    x.add_(1)
    view.clone()


def store(x, view):
    view.zero_()


def run_rank(rank, folder, fate, action, reports):
    os.environ.update(LOOPBACK_ENV)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS
    )
    group = dist.new_group()
    ds.enable()
    x = DTensor.from_local(torch.ones(3, 3), DeviceMesh.from_group(group, "cpu"), [Shard(0)])
    view = x.as_strided((3, 8), (1, 3), 1)  # every rank needs elements of every other
    view.clone()
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=GROUP_TIMEOUT), group)
    if rank == LOST:
        transport.start = lambda *_: FATES[fate]()
    try:
        action(x, view)
        reports.put((rank, "no error", ""))
    except RuntimeError as error:
        reports.put((rank, str(error), repr(view)))
    time.sleep(PATIENCE)  # so that the other survivor's error is not this rank's leaving


@pytest.mark.parametrize("fate", FATES)
@table("action", {"refresh": refresh, "store": store})
def test_the_others_get_an_error(tmp_path, fate, action):
    reports = CONTEXT.Queue()
    ranks = [
        CONTEXT.Process(target=run_rank, args=(rank, tmp_path, fate, action, reports))
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    try:
        survivors = sorted(reports.get(timeout=PATIENCE) for _ in range(RANKS - 1))
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    assert [rank for rank, _, _ in survivors] == [0, 2]
    for _, error, shown in survivors:
        assert "gloo" in error and "out of date" in shown
