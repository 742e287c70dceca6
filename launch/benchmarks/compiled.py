"""A compiled function with no views, against stock torch."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .overhead import HEADER, compare
from .ranks import on_fake_rank
from .report import Options, table


def run(options: Options) -> str:
    return table(HEADER, on_fake_rank(2, measure, options.quick))


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).relu() + x


def measure(mesh: DeviceMesh, quick: bool) -> list[list[str]]:
    def build(width: int) -> Callable[[], Any]:
        x = DTensor.from_local(torch.rand(width // 2, width), mesh, [Shard(0)])
        weight = DTensor.from_local(torch.rand(width, width), mesh, [Replicate()])
        # Code of its own, or each call would first try the guards of the other contenders.
        own = FunctionType(layer.__code__.replace(), layer.__globals__)
        backend = "aot_eager" if quick else "inductor"
        compiled = torch.compile(own, backend=backend, fullgraph=True, dynamic=False)
        return partial(compiled, x, weight)

    rounds = 1 if quick else 48
    return [
        compare(f"`(x @ w).relu() + x`, {width} x {width}", partial(build, width), rounds, 20, 10)
        for width in (16, 256)
    ]
