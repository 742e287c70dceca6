"""Warm view ops against stock torch's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds

from .ranks import on_fake_rank
from .report import Options, duration, ratio, table
from .timing import Contender, typical_times

Op = Callable[[torch.Tensor], object]


class Case(NamedTuple):
    op: Op
    on_stock: Op | None = None  # where stock has to say it another way


CASES = {
    "`x.t()`": Case(lambda x: x.t()),
    "`x[:, 4:12]`": Case(lambda x: x[:, 4:12]),
    "`x[:, 4]`": Case(lambda x: x[:, 4]),
    "`x.view(64, 3, 16)`": Case(lambda x: x.view(64, 3, 16)),
    "`x.unsqueeze(0)`": Case(lambda x: x.unsqueeze(0)),
    "`x.split(16, 1)`": Case(lambda x: x.split(16, 1)),
    "`x.detach()`": Case(lambda x: x.detach()),
    "`as_strided`, the identity": Case(lambda x: x.as_strided((64, 48), (48, 1), 0)),
    "`as_strided`, against `x.view(64, 3, 16)[:, 1].t()`": Case(
        lambda x: x.as_strided((16, 64), (1, 48), 16), lambda x: x.view(64, 3, 16)[:, 1].t()
    ),
    "`x + x`, not a view": Case(lambda x: x + x),
    "`x.mul_(1)`, not a view": Case(lambda x: x.mul_(1)),
}


def run(options: Options) -> str:
    rows = on_fake_rank(2, measure, 1 if options.quick else 48)
    return table(["Op", "Stock", "Enabled", "Ratio"], rows)


def measure(mesh: DeviceMesh, rounds: int) -> list[list[str]]:
    x = DTensor.from_local(torch.ones(32, 48), mesh, [Shard(0)])
    rows = []
    for name, case in CASES.items():
        contenders = {
            "stock": Contender(partial(case.on_stock or case.op, x)),
            "enabled": Contender(partial(case.op, x), ds.enable),
        }
        stock, enabled = typical_times(contenders, rounds, samples=10, calls=100).values()
        rows.append([name, duration(stock), duration(enabled), ratio(enabled, stock)])
    return rows
