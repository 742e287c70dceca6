"""A matrix sharded by row, and the exchange of rows that one would write without the package."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

COLUMNS = 1024
ROW_BYTES = 4 * COLUMNS


def chunks(count: int, ranks: int) -> list[range]:
    """The indices that each rank holds of a sharded dim."""
    most = -(-count // ranks)
    return [range(count)[rank * most : (rank + 1) * most] for rank in range(ranks)]


def under_windows(rows: int, window: int, ranks: int) -> list[range]:
    """The rows that each rank's windows cover."""
    return [range(own.start, own.stop + window - 1) for own in chunks(rows - window + 1, ranks)]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def sharded_matrix(mesh: DeviceMesh, rows: int) -> DTensor:
    own = chunks(rows, mesh.size())[mesh.get_local_rank()]
    torch.manual_seed(own.start)
    local = torch.rand(len(own), COLUMNS, device=mesh.device_type)
    shape = torch.Size((rows, COLUMNS))
    return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=(COLUMNS, 1))


def fetch_by_hand(
    local: torch.Tensor, held: Sequence[range], wanted: Sequence[range]
) -> torch.Tensor:
    """This rank's `wanted` rows. They arrive in place, while its own are being copied."""
    me = dist.get_rank()

    def part(tensor: torch.Tensor, has: range, rows: range) -> torch.Tensor:
        return tensor[rows.start - has.start : rows.stop - has.start]

    kept = overlap(held[me], wanted[me])
    complete = kept == wanted[me]
    result = part(local, held[me], kept) if complete else local.new_empty(len(wanted[me]), COLUMNS)
    messages = []
    for peer in range(len(held)):
        if peer != me and (rows := overlap(held[peer], wanted[me])):
            messages.append(dist.P2POp(dist.irecv, part(result, wanted[me], rows), peer))
        if peer != me and (rows := overlap(held[me], wanted[peer])):
            messages.append(dist.P2POp(dist.isend, part(local, held[me], rows), peer))
    # On NCCL, two ranks that each receive before they send would deadlock outside a batch.
    pending = dist.batch_isend_irecv(messages) if messages else []
    if kept and not complete:
        part(result, wanted[me], kept).copy_(part(local, held[me], kept))
    for work in pending:
        work.wait()
    return result
