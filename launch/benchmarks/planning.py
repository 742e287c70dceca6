"""The first call of a view of 10^12 elements, on up to 16,384 ranks."""

import statistics
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds

from .ranks import on_fake_rank
from .report import Options, duration, table
from .rows import chunks
from .timing import Mode

SIDE = 10**6
WORLDS = (8, 1024, 16384)

CASES: dict[str, tuple[Callable[[torch.Tensor], object], Mode]] = {
    "Stock `x[:, 2::3]`": (lambda x: x[:, 2::3], nullcontext),
    "`x[:, 2::3]`": (lambda x: x[:, 2::3], ds.enable),
    "Local `as_strided`": (
        lambda x: x.as_strided((SIDE, 1000, 9), (x.size(1), 3, 1), 2),
        ds.enable,
    ),
    "Halo `x.unfold(0, 9, 1)`": (lambda x: x.unfold(0, 9, 1), ds.enable),
}


def run(options: Options) -> str:
    rows = []
    for ranks in WORLDS[:1] if options.quick else WORLDS:
        times = on_fake_rank(ranks, measure, 1 if options.quick else 5)
        rows.append([f"{ranks:,}", *map(duration, times)])
    return table(["Ranks", *CASES], rows)


def measure(mesh: DeviceMesh, rounds: int) -> list[float]:
    """For each case, the best round's median. Every call is on a shape that no cache has seen."""
    rows = len(chunks(SIDE, mesh.size())[mesh.get_local_rank()])
    widths = iter(range(SIDE, 2 * SIDE))

    def first_call(view: Callable[[torch.Tensor], object]) -> float:
        shape = torch.Size((SIDE, next(widths)))
        local = torch.empty(rows, shape[1], device="meta")
        x = DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=(shape[1], 1))
        return timeit.timeit(partial(view, x), number=1)

    medians: dict[str, list[float]] = {name: [] for name in CASES}
    for _ in range(rounds):
        for name, (view, mode) in CASES.items():
            with mode():
                medians[name].append(statistics.median(first_call(view) for _ in range(5)))
    return [min(times) for times in medians.values()]
