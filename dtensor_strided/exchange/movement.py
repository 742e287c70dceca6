"""Moves elements from a root into the buffers of its views, and back."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..local import LocalArray, toggle_flags
from ..sharding.chain import Expand, Permute, Unfold, View, replay
from ..sharding.footprint import Footprint
from ..sharding.layout import Layout
from ..sharding.ownership import Coordinate
from ..sharding.request import Request
from ..sharding.transfer import Transfer, parcel, plan_transfer
from .parcels import OWNER, VIEWER, Contents, contents
from .transport import Pair, Post

_SHORT_WINDOW = 16

cached_transfer = lru_cache(maxsize=1024)(plan_transfer)


class Job(NamedTuple):
    transfer: Transfer
    local: torch.Tensor  # this rank's piece of the root
    buffer: torch.Tensor | None  # this rank's footprint; a fetch makes it if it is None


def fetch(mesh: DeviceMesh, me: Coordinate, jobs: Sequence[Job]) -> list[torch.Tensor]:
    """Fills the buffers of views that cross the same mesh dims, with one delivery."""
    owned = [_owned(job, me) for job in jobs]
    arrivals = _carry(mesh, me, jobs, owned, OWNER, add=False)
    buffers = []
    for job, arrived in zip(jobs, arrivals, strict=True):
        shape = job.transfer.footprint.shape
        buffer = job.local.new_empty(shape) if job.buffer is None else job.buffer
        array = LocalArray(buffer, Layout.contiguous(shape))
        for content, parts in arrived:
            content.place(array, VIEWER, parts, add=False)
        buffers.append(buffer)
    return buffers


def store(mesh: DeviceMesh, me: Coordinate, job: Job, add: bool = False) -> None:
    """Writes or adds a buffer into the root."""
    assert job.buffer is not None
    viewed = LocalArray(job.buffer, Layout.contiguous(job.transfer.footprint.shape))
    (arrived,) = _carry(mesh, me, [job], [viewed], VIEWER, add)
    array = _owned(job, me)
    for content, parts in arrived:  # in rank order, so that replicas round alike
        content.place(array, OWNER, parts, add)
    array.finish()


def fold(footprint: Footprint, piece: torch.Tensor, add: bool) -> torch.Tensor:
    """The buffer that shows as `piece`. Repeated elements are summed, or else must be equal."""
    for at, step in reversed(list(enumerate(footprint.chain))):
        before = replay(footprint.chain[:at], Layout.contiguous(footprint.shape))
        assert before is not None
        match step:
            case View():
                piece = piece.reshape(before.size)
            case Permute():
                piece = piece.permute([step.dims.index(dim) for dim in range(before.ndim)])
            case Expand() if add:
                piece = piece.sum_to_size(before.size)
            case Expand():
                piece = piece[tuple(slice(n) for n in before.size)]
            case Unfold() if add:
                piece = _add_windows(piece, before.size, step)
            case Unfold():  # only a fill may write through windows
                piece = piece[(0,) * piece.ndim].expand(before.size)
    return piece


def _add_windows(windows: torch.Tensor, size: tuple[int, ...], unfold: Unfold) -> torch.Tensor:
    if unfold.size > _SHORT_WINDOW:
        return torch.ops.aten.unfold_backward(windows, size, unfold.dim, unfold.size, unfold.step)
    total = windows.new_zeros(size)  # torch's kernel is slower here, and needs more memory
    reach = (windows.shape[unfold.dim] - 1) * unfold.step + 1
    for at in range(unfold.size):
        column = torch.ops.aten.slice.Tensor(total, unfold.dim, at, at + reach, unfold.step)
        column.add_(windows.select(-1, at))
    return total


def _owned(job: Job, me: Coordinate) -> LocalArray:
    return LocalArray(toggle_flags(job.local, job.local), job.transfer.request.holding(me).local)


def _carry(
    mesh: DeviceMesh,
    me: Coordinate,
    jobs: Sequence[Job],
    arrays: Sequence[LocalArray],
    origin: int,
    add: bool,
) -> list[list[tuple[Contents, list[torch.Tensor]]]]:
    """Sends each job's parcels from their `origin` end, and returns what reaches this rank."""
    like = jobs[0].local
    outgoing: dict[Coordinate, list[torch.Tensor]] = defaultdict(list)
    incoming: dict[Coordinate, int] = defaultdict(int)
    expected: list[list[tuple[Coordinate, Contents]]] = []
    for (transfer, _, _), array in zip(jobs, arrays, strict=True):
        parcels = transfer.as_viewer, transfer.as_owner
        for item in parcels[origin]:
            if (receiver := item.ends[1 - origin]) != me:
                content = contents(transfer.request, item, like.device)
                outgoing[receiver] += content.pick(array, origin, add)
        expected.append(
            [
                (item.ends[origin], contents(transfer.request, item, like.device))
                for item in parcels[1 - origin]
            ]
        )
        for sender, content in expected[-1]:
            if sender != me:
                incoming[sender] += content.count

    def size_of(pair: Pair) -> int:
        viewer, owner = pair if origin == VIEWER else pair[::-1]
        return sum(shared_count(job.transfer.request, viewer, owner) for job in jobs)

    post = Post(mesh, jobs[0].transfer.mesh_dims, me, like)
    messages = post.deliver(outgoing, incoming, size_of)

    def take(sender: Coordinate, content: Contents, array: LocalArray) -> list[torch.Tensor]:
        if sender == me:
            return content.pick(array, origin, add)
        message, messages[sender] = messages[sender].tensor_split([content.count])
        return content.unpack(message)

    return [
        [(content, take(sender, content, array)) for sender, content in parcels if content.count]
        for parcels, array in zip(expected, arrays, strict=True)
    ]


def shared_count(request: Request, viewer: Coordinate, owner: Coordinate) -> int:
    return contents(request, parcel(request, viewer, owner)).count
