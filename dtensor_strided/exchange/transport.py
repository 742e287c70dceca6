"""Delivers messages between the ranks of a mesh with all-to-all collectives."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from ..sharding.ownership import Coordinate

Pair = tuple[Coordinate, Coordinate]  # sender, receiver

# Every backend carries these. Other dtypes travel as bytes.
_NATIVE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}

# A mesh rebuilds its tensor of ranks each time that it is asked.
_ranks_of_mesh: WeakKeyDictionary[DeviceMesh, dict[Coordinate, int]] = WeakKeyDictionary()


class Post(NamedTuple):
    """One rank's view of a delivery. The ranks that differ from it in `mesh_dims` all take part."""

    mesh: DeviceMesh
    mesh_dims: tuple[int, ...]
    me: Coordinate
    like: torch.Tensor  # gives the dtype and device

    def send(
        self,
        outgoing: dict[Coordinate, list[torch.Tensor]],
        incoming: dict[Coordinate, int],
        size_of: Callable[[Pair], int],
    ) -> Callable[[], dict[Coordinate, torch.Tensor]]:
        """Starts the delivery. The result, which must be called, waits for it to end.

        That gives each sender's tensors as one flat tensor, of the size that `incoming` says.
        """
        if not self.mesh_dims:
            return lambda: {}  # noqa: PIE807
        held = {(self.me, receiver): parts for receiver, parts in outgoing.items()}
        if is_direct(self.mesh, self.mesh_dims):
            expected = {(sender, self.me): n for sender, n in incoming.items()}
            wait = self._hop(self.mesh_dims, held, expected)
        else:
            # No group spans these dims, and making one is a collective over all ranks. So the
            # messages travel along one mesh dim after another.
            for hop, mesh_dim in enumerate(self.mesh_dims):
                passing = self._pairs(self.mesh_dims[: hop + 1], self.mesh_dims[hop + 1 :])
                expected = {pair: size_of(pair) for pair in passing if pair[0] != pair[1]}
                wait = self._hop((mesh_dim,), held, expected)
                if mesh_dim != self.mesh_dims[-1]:
                    held = wait()
        return lambda: {sender: parts[0] for (sender, _), parts in wait().items()}

    def _hop(
        self,
        mesh_dims: tuple[int, ...],
        held: dict[Pair, list[torch.Tensor]],
        expected: dict[Pair, int],
    ) -> Callable[[], dict[Pair, list[torch.Tensor]]]:
        group = self.mesh.get_group(mesh_dims[0]) if len(mesh_dims) == 1 else dist.group.WORLD
        assert group is not None

        def in_group_order(pairs: Sequence[Pair], end: int) -> list[tuple[int, Pair]]:
            peers = [
                tuple(pair[end][m] if m in mesh_dims else c for m, c in enumerate(self.me))
                for pair in pairs
            ]
            ranks = [dist.get_group_rank(group, _global_ranks(self.mesh)[peer]) for peer in peers]
            return sorted(zip(ranks, pairs, strict=True))

        leaving, arriving = in_group_order(list(held), 1), in_group_order(list(expected), 0)
        sent, received = [0] * group.size(), [0] * group.size()
        for rank, pair in leaving:
            sent[rank] += sum(part.numel() for part in held[pair])
        for rank, pair in arriving:
            received[rank] += expected[pair]
        data = self._packed([part for _, pair in leaving for part in held.pop(pair)], sum(sent))
        pending = _all_to_all(data, received, sent, group)

        def wait() -> dict[Pair, list[torch.Tensor]]:
            data, sizes = _arrived(pending, self.like.dtype), [expected[p] for _, p in arriving]
            messages = data.split_with_sizes(sizes) if sizes else ()
            return {pair: [message] for (_, pair), message in zip(arriving, messages, strict=True)}

        return wait

    def _pairs(self, crossed: Sequence[int], ahead: Sequence[int]) -> Iterator[Pair]:
        def varying(mesh_dims: Sequence[int]) -> Iterator[Coordinate]:
            sizes = enumerate(self.mesh.shape)
            return product(*(range(n) if m in mesh_dims else [self.me[m]] for m, n in sizes))

        return product(varying(crossed), varying(ahead))

    def _packed(self, parts: list[torch.Tensor], total: int) -> torch.Tensor:
        if len(parts) == 1 and parts[0].is_contiguous():
            return parts[0].view(-1)
        if parts and _torch.is_tracing():
            return torch.cat([part.reshape(-1) for part in parts])
        data, at = self.like.new_empty(total), 0
        for part in parts:  # `cat` would need a second copy of each strided part
            data.narrow(0, at, part.numel()).view(part.shape).copy_(part)
            at += part.numel()
        return data


def _global_ranks(mesh: DeviceMesh) -> dict[Coordinate, int]:
    if (ranks := _ranks_of_mesh.get(mesh)) is None:
        with _torch.no_modes():
            listed = mesh.mesh.flatten().tolist()
        coordinates = product(*map(range, mesh.shape))
        ranks = _ranks_of_mesh[mesh] = dict(zip(coordinates, listed, strict=True))
    return ranks


def is_direct(mesh: DeviceMesh, mesh_dims: tuple[int, ...]) -> bool:
    """Whether one process group holds every pair of ranks that differ in `mesh_dims`."""
    return len(mesh_dims) == 1 or mesh.size() == dist.get_world_size()


def _all_to_all(
    data: torch.Tensor, received: list[int], sent: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    if data.dtype not in _NATIVE:
        data = data.unsqueeze(-1).view(torch.uint8)  # the added dim leaves the split sizes alone
    if not any(sent) and any(received) and dist.get_backend(group) == "fake":
        # That backend makes up what is received from what is sent, and refuses to from nothing.
        data, sent = data.new_zeros((1, *data.shape[1:])), [1, *sent[1:]]
    return _torch.all_to_all(data, received, sent, group.group_name)


def _arrived(pending: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    data = _torch.wait_tensor(pending)
    return data if dtype in _NATIVE else data.view(-1, dtype.itemsize).view(dtype).view(-1)
