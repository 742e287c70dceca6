"""Moves elements from a root into the buffers of its views, and back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..local import LocalArray, toggle_flags
from ..sharding.layout import Layout
from ..sharding.ownership import Coordinate
from ..sharding.request import Request
from ..sharding.transfer import Transfer, parcel, plan_transfer
from .parcels import OWNER, VIEWER, Contents, contents
from .transport import Pair, Post

_HALO_RATIO = 8

cached_transfer = lru_cache(maxsize=1024)(plan_transfer)


class Job(NamedTuple):
    transfer: Transfer
    local: torch.Tensor  # this rank's piece of the root
    buffer: torch.Tensor | None  # this rank's footprint; a fetch makes it if it is None


def fetch(mesh: DeviceMesh, me: Coordinate, jobs: Sequence[Job]) -> list[torch.Tensor]:
    """Fills the buffers of views that cross the same mesh dims, with one delivery."""

    @cache  # made late, so that they need not be alive beside the packed messages
    def buffer(at: int) -> torch.Tensor:
        transfer, local, known = jobs[at]
        return local.new_empty(transfer.footprint.shape) if known is None else known

    for at, content, parts in _carry(mesh, me, jobs, list(map(_owned, jobs)), OWNER, add=False):
        content.place(_viewed(jobs[at], buffer(at)), VIEWER, parts, add=False)
    return [buffer(at) for at in range(len(jobs))]


def store(mesh: DeviceMesh, me: Coordinate, job: Job, add: bool = False) -> None:
    """Writes or adds a buffer into the root."""
    assert job.buffer is not None
    array = _owned(job)
    for _, content, parts in _carry(mesh, me, [job], [_viewed(job, job.buffer)], VIEWER, add):
        content.place(array, OWNER, parts, add)
    array.finish()


def _owned(job: Job) -> LocalArray:
    return LocalArray(toggle_flags(job.local, job.local), job.transfer.owned)


def _viewed(job: Job, buffer: torch.Tensor) -> LocalArray:
    return LocalArray(buffer, Layout.contiguous(job.transfer.footprint.shape))


def _carry(
    mesh: DeviceMesh,
    me: Coordinate,
    jobs: Sequence[Job],
    arrays: Sequence[LocalArray],
    origin: int,
    add: bool,
) -> Iterator[tuple[int, Contents, list[torch.Tensor]]]:
    """Sends each job's parcels from their `origin` end, and yields what reaches this rank."""
    like = jobs[0].local
    outgoing: dict[Coordinate, list[torch.Tensor]] = defaultdict(list)
    incoming: dict[Coordinate, int] = defaultdict(int)
    expected: list[tuple[int, Coordinate, Contents]] = []
    for at, (transfer, _, _) in enumerate(jobs):
        parcels = transfer.as_viewer, transfer.as_owner
        for item in parcels[origin]:
            if (receiver := item.ends[1 - origin]) != me:
                content = contents(transfer.request, item, like.device)
                outgoing[receiver] += content.pick(arrays[at], origin, add)
        for item in parcels[1 - origin]:
            if (content := contents(transfer.request, item, like.device)).count:
                expected.append((at, item.ends[origin], content))
                incoming[item.ends[origin]] += content.count

    def size_of(pair: Pair) -> int:
        viewer, owner = pair if origin == VIEWER else pair[::-1]
        return sum(shared_count(job.transfer.request, viewer, owner) for job in jobs)

    # A halo travels while the rank copies its own elements. Larger messages are freed first, and
    # sums are made in rank order, so that replicas round alike.
    is_halo = incoming.pop(me, 0) > _HALO_RATIO * sum(incoming.values()) and not add
    wait = Post(mesh, jobs[0].transfer.mesh_dims, me, like).send(outgoing, incoming, size_of)
    for at, sender, content in expected if is_halo else ():
        if sender == me:
            yield at, content, content.pick(arrays[at], origin, add)
    messages = wait()
    for at, sender, content in expected:
        if sender != me:
            message, messages[sender] = messages[sender].tensor_split([content.count])
            yield at, content, content.unpack(message)
        elif not is_halo:
            yield at, content, content.pick(arrays[at], origin, add)


def shared_count(request: Request, viewer: Coordinate, owner: Coordinate) -> int:
    return contents(request, parcel(request, viewer, owner)).count
