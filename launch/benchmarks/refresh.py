"""A stencil over views that are held, whose refreshes the ranks confirm, against new views."""

import time
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import dtensor_strided as ds

from .ranks import on_ranks
from .report import Options, amount, duration, ratio, table
from .rows import ROW_BYTES, sharded_matrix
from .timing import Contender, typical_times

ROWS = (16, 1024)
MANY_RANKS = 1000


def run(options: Options) -> str:
    timing = (1, 1) if options.quick else (6, 30)
    times, request = on_ranks(2, measure, *timing, device=options.device)[0]
    rows = [
        [amount(count * ROW_BYTES), duration(again), duration(held), ratio(held, again)]
        for count, (again, held) in zip(ROWS, times, strict=True)
    ]
    return (
        f"{table(['Tensor', 'Views taken again', 'Views held', 'Ratio'], rows)}\n\n"
        f"One request to the store takes {duration(request)}. A confirmation takes two or more "
        f"from each rank, which makes at least {duration(2 * MANY_RANKS * request)} for "
        f"{MANY_RANKS:,} ranks if the store serves them no faster together than one by one."
    )


def measure(mesh: DeviceMesh, rounds: int, samples: int) -> tuple[list[tuple[float, float]], float]:
    return [stencil_times(mesh, rows, rounds, samples) for rows in ROWS], request_time()


def stencil_times(mesh: DeviceMesh, rows: int, rounds: int, samples: int) -> tuple[float, float]:
    x = sharded_matrix(mesh, rows)
    sharded = partial(ds.enable, keep_sharded=True)
    with sharded():
        views = x[:-2], x[1:-1], x[2:]

    def step(left: Tensor, middle: Tensor, right: Tensor) -> None:
        middle += 0.1 * (left + right - 2 * middle)

    ways = {
        "again": Contender(lambda: step(x[:-2], x[1:-1], x[2:]), sharded),
        "held": Contender(lambda: step(*views), sharded),
    }
    times = typical_times(ways, rounds, samples, calls=5)
    return times["again"], times["held"]


def request_time() -> float:
    store, start = dist.group.WORLD.get_group_store(), time.perf_counter()  # type: ignore[union-attr]
    for _ in range(MANY_RANKS if dist.get_rank() == 0 else 0):
        store.add("requests", 1)
    return (time.perf_counter() - start) / MANY_RANKS
