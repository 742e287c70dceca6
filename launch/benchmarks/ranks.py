"""Starts fresh ranks for one function, so that no benchmark inherits another's caches."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import devices
import torch
import torch.distributed as dist
from loopback import open_store
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import start_processes

T = TypeVar("T")


def on_ranks(size: int, function: Callable[..., T], *args: Any, device: str = "cpu") -> list[T]:
    """What `function(mesh, *args)` returns on each of `size` real ranks."""
    if reason := devices.shortage(device, size):
        raise SystemExit(reason)
    return _start(size, size, device, function, args)


def on_fake_rank(size: int, function: Callable[..., T], *args: Any) -> T:
    """The same for the middle rank alone, on the backend that sends nothing: the host's cost."""
    return _start(1, size, "cpu", function, args)[0]


def _start(
    processes: int, size: int, device: str, function: Callable[..., T], args: Any
) -> list[T]:
    # Importing torch takes longer than most benchmarks, so ranks fork from a process that has.
    multiprocessing.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = open_store()  # of the kind that torchrun gives a job
        job = processes < size, size, device, (store.host, store.port), folder, function, args
        start_processes(_rank, job, processes, start_method="forkserver")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(processes)]


def _rank(
    rank: int,
    fake: bool,
    size: int,
    device: str,
    address: tuple[str, int],
    folder: Path,
    function: Callable[..., Any],
    args: Any,
) -> None:
    torch.set_num_threads(1)
    if fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=size // 2, world_size=size)
    else:
        devices.join(device, rank, store=dist.TCPStore(*address), rank=rank, world_size=size)
    mesh = init_device_mesh(devices.type_of(device), (size,))
    (folder / str(rank)).write_bytes(pickle.dumps(function(mesh, *args)))
    if not fake:
        dist.barrier()  # A rank that left now could cut off a message to another.
    dist.destroy_process_group()
