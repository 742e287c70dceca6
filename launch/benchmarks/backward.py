"""The backward of a window view: bytes against the least, and peak memory as ranks are added."""

from collections.abc import Callable
from functools import partial

import torch
from devices import shortage
from torch.distributed.device_mesh import DeviceMesh

import dtensor_strided as ds

from .meters import Traffic, peak_bytes
from .ranks import on_ranks
from .report import MIB, Options, amount, ratio, table
from .rows import COLUMNS, ROW_BYTES, chunks, overlap, sharded_matrix, under_windows

WINDOW = 9
VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "`unfold`": lambda x: x.unfold(0, WINDOW, 1),
    "`as_strided`": lambda x: x.as_strided(
        (len(x) - WINDOW + 1, WINDOW, COLUMNS), (COLUMNS, COLUMNS, 1)
    ),
}


def run(options: Options) -> str:
    size, sizes = (MIB, (2,)) if options.quick else (32 * MIB, (2, 4, 8))
    worlds = [ranks for ranks in sizes if ranks == 2 or not shortage(options.device, ranks)]
    rows = size // ROW_BYTES
    results = {ranks: on_ranks(ranks, measure, rows, device=options.device) for ranks in worlds}
    lines = []
    for name in VIEWS:
        for ranks, result in results.items():
            sent, peaks = zip(*(rank[name] for rank in result), strict=True)
            least, peak = least_bytes(rows, ranks), max(peaks)
            traffic = amount(sum(sent)), amount(least), ratio(sum(sent), least)
            lines.append([name, ranks, *traffic, amount(peak), f"{peak * ranks / size:.2f}"])
    header = ["View", "Ranks", "Sent by all", "Least", "Ratio", "Peak memory", "Over one shard"]
    return table(header, lines)


def least_bytes(rows: int, ranks: int) -> int:
    """Each row that a rank's windows cover, and that it does not hold, goes home once."""
    pairs = zip(under_windows(rows, WINDOW, ranks), chunks(rows, ranks), strict=True)
    return ROW_BYTES * sum(len(covered) - len(overlap(covered, held)) for covered, held in pairs)


def measure(mesh: DeviceMesh, rows: int) -> dict[str, tuple[int, int]]:
    x = sharded_matrix(mesh, rows).requires_grad_()
    costs = {}
    with ds.enable():
        for name, view in VIEWS.items():
            windows = view(x)
            incoming = torch.ones_like(windows, memory_format=torch.contiguous_format)
            backward = partial(torch.autograd.grad, windows, x, incoming, retain_graph=True)
            with Traffic() as traffic:
                (gradient,) = backward()
            assert gradient.placements == x.placements  # type: ignore[attr-defined]
            costs[name] = traffic.sent, peak_bytes(backward)
    return costs
