"""A convolution's forward and backward over a sharded height, against a hand-written halo."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from devices import shortage
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_strided as ds

from .meters import Traffic, peak_bytes
from .ranks import on_ranks
from .report import MIB, Options, amount, duration, ratio, table
from .timing import Contender, typical_times

CHANNELS, WIDTH = 16, 256
ROW_BYTES = CHANNELS * WIDTH * 4
ROUNDS = 30  # enough for each way to meet a moment when both ranks run undisturbed
OURS, BY_HAND = "dtensor_strided", "by hand"
enabled = partial(ds.enable, domain_parallel=True)


class Cost(NamedTuple):
    sent: int
    peak: int


def run(options: Options) -> str:
    sizes = (MIB,) if options.quick else (8 * MIB, 80 * MIB)
    times, device = [], options.device
    for size in sizes:
        rounds = 1 if options.quick else ROUNDS
        best, _ = on_ranks(2, time_both, size // ROW_BYTES, rounds, device=device)
        ours, theirs = best[OURS], best[BY_HAND]
        times.append([amount(size), duration(ours), duration(theirs), ratio(ours, theirs)])
    costs = []
    for ranks in (2,) if options.quick else (2, 4, 8):
        if shortage(device, ranks):
            break
        results = on_ranks(ranks, measure, sizes[-1] // ROW_BYTES, device=device)
        # One row crosses each boundary in each direction, forward and again backward.
        sent, least = sum(rank[OURS].sent for rank in results), 4 * (ranks - 1) * ROW_BYTES
        peaks = [amount(max(rank[way].peak for rank in results)) for way in (OURS, BY_HAND)]
        costs.append([ranks, amount(sent), amount(least), ratio(sent, least), *peaks])
    return "\n\n".join(
        [
            table(["Image", "Time", "By hand", "Ratio"], times),
            table(["Ranks", "Sent by all", "Least", "Ratio", "Peak memory", "By hand"], costs),
        ]
    )


class WithHalo(torch.autograd.Function):
    """A rank's rows, between the last of the rank above it and the first of the one below."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> torch.Tensor:
        above, below = swap(rows[:, :, :1], rows[:, :, -1:])
        return torch.cat([above, rows, below], 2)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        above, below = swap(grad[:, :, :1], grad[:, :, -1:])
        rows = grad[:, :, 1:-1].clone()
        rows[:, :, :1] += above
        rows[:, :, -1:] += below
        return rows


def swap(upward: torch.Tensor, downward: torch.Tensor) -> list[torch.Tensor]:
    """What the ranks above and below send, or zeros where there is none."""
    me, messages = dist.get_rank(), []
    sent = [upward.contiguous(), downward.contiguous()]
    received = [torch.zeros_like(row) for row in sent]
    for peer, out, into in zip((me - 1, me + 1), sent, received, strict=True):
        if 0 <= peer < dist.get_world_size():
            messages += [dist.P2POp(dist.isend, out, peer), dist.P2POp(dist.irecv, into, peer)]
    for work in dist.batch_isend_irecv(messages):  # on NCCL, they would deadlock one by one
        work.wait()
    return received


def by_hand(x: DTensor, weight: DTensor) -> DTensor:
    kernel = weight.to_local(grad_placements=[Partial()])
    rows = F.conv2d(WithHalo.apply(x.to_local()), kernel, padding=(0, 1))
    return DTensor.from_local(rows, x.device_mesh, x.placements)


def contenders(mesh: DeviceMesh, rows: int) -> dict[str, Contender]:
    """Each way gives the result and both gradients, and is first checked against the other."""
    torch.manual_seed(0)
    weight = DTensor.from_local(torch.randn(CHANNELS, CHANNELS, 3, 3), mesh, [Replicate()])
    torch.manual_seed(dist.get_rank())
    x, incoming = (
        DTensor.from_local(torch.randn(1, CHANNELS, rows // mesh.size(), WIDTH), mesh, [Shard(2)])
        for _ in range(2)
    )
    operands = x.requires_grad_(), weight.requires_grad_()

    def step(convolve: Any) -> tuple[Any, ...]:
        result = convolve(*operands)
        return result, *torch.autograd.grad(result, operands, incoming)

    ours, theirs = partial(step, partial(F.conv2d, padding=1)), partial(step, by_hand)
    with enabled():
        found = ours()
    for got, expected in zip(found, theirs(), strict=True):
        assert got.placements == expected.placements
        whole = expected.full_tensor()
        assert (got.full_tensor() - whole).abs().max() <= 1e-3 * whole.abs().max()
    return {OURS: Contender(ours, enabled), BY_HAND: Contender(theirs)}


def time_both(mesh: DeviceMesh, rows: int, rounds: int) -> dict[str, float]:
    return typical_times(contenders(mesh, rows), rounds, samples=10)


def measure(mesh: DeviceMesh, rows: int) -> dict[str, Cost]:
    costs = {}
    for way, (call, mode) in contenders(mesh, rows).items():
        with mode():
            call()
            with Traffic() as traffic:
                call()
            costs[way] = Cost(traffic.sent, peak_bytes(call))
    return costs
