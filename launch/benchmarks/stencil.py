"""A stencil on tiny shards, where only the host's time counts, against one hand-written halo."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds

from .ranks import on_fake_rank
from .report import Options, duration, ratio, table
from .timing import Contender, typical_times

RANKS, ROWS, COLUMNS = 8, 16, 32


def run(options: Options) -> str:
    rows = on_fake_rank(RANKS, measure, 1 if options.quick else 10)
    return table(["Step", "Time", "By hand", "Ratio"], rows)


def curvature(x: torch.Tensor) -> torch.Tensor:
    return x[2:] + x[:-2] - 2 * x[1:-1]


def measure(mesh: DeviceMesh, rounds: int) -> list[list[str]]:
    x = DTensor.from_local(torch.zeros(ROWS, COLUMNS), mesh, [Shard(0)])
    neighbours = [int(abs(rank - dist.get_rank()) == 1) for rank in range(RANKS)]

    def between_halos(own: torch.Tensor) -> torch.Tensor:
        edges = own.new_empty(2, COLUMNS)
        dist.all_to_all_single(edges, own[:: ROWS - 1].contiguous(), neighbours, neighbours)
        return torch.cat([edges[:1], own, edges[1:]])

    def read_by_hand() -> DTensor:
        return DTensor.from_local(curvature(between_halos(x.to_local())), mesh, [Shard(0)])

    def update() -> None:
        x[1:-1] += 0.1 * curvature(x)

    def update_by_hand() -> None:
        own = x.to_local()
        own += 0.1 * curvature(between_halos(own))

    steps: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "`d = x[2:] + x[:-2] - 2 * x[1:-1]`": (partial(curvature, x), read_by_hand),
        "the same, then `x[1:-1] += 0.1 * d`": (update, update_by_hand),
    }
    rows = []
    for name, (step, by_hand) in steps.items():
        ways = {
            "ours": Contender(step, partial(ds.enable, keep_sharded=True)),
            "by hand": Contender(by_hand),
        }
        ours, theirs = typical_times(ways, rounds, samples=10, calls=20).values()
        rows.append([name, duration(ours), duration(theirs), ratio(ours, theirs)])
    return rows
