"""What stays allocated over 100,000 distinct requests."""

import gc
import sys

import torch
from torch.distributed.device_mesh import DeviceMesh

import dtensor_strided as ds

from .ranks import on_fake_rank
from .report import Options, amount, table
from .rows import COLUMNS, sharded_matrix

ROWS, READINGS = 16, 5


def run(options: Options) -> str:
    readings = on_fake_rank(2, measure, 500 if options.quick else 100_000)
    rows = [[f"{done:,}", f"{blocks:,}", amount(nbytes)] for done, blocks, nbytes in readings]
    return table(["Requests", "Python blocks added", "Live tensors"], rows)


def request(x: torch.Tensor, number: int) -> torch.Tensor:
    """No two numbers give the same request. One in ten needs a halo."""
    width, offset = divmod(number, COLUMNS // 2)
    if number % 10:
        return x.as_strided((ROWS, width + 1), (COLUMNS, 1), offset)
    return x.as_strided((ROWS - 2, 3, width + 1), (COLUMNS, COLUMNS, 1), offset)


def measure(mesh: DeviceMesh, count: int) -> list[tuple[int, int, int]]:
    x = sharded_matrix(mesh, ROWS)
    with ds.enable():
        request(x, count)  # What loads on first use is not growth.
        start = python_blocks()
        readings = [(0, 0, tensor_bytes())]
        for done in range(1, count + 1):
            request(x, done - 1)
            if done % (count // READINGS) == 0:
                readings.append((done, python_blocks() - start, tensor_bytes()))
    return readings


def python_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def tensor_bytes() -> int:
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
