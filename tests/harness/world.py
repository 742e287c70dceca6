"""What a test body knows of its ranks, and how it makes tensors on them."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class World:
    def __init__(self, device, tmp_path):
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.device = device
        self.tmp_path = tmp_path

    def __repr__(self):
        return f"World(rank {self.rank} of {self.size}, {self.device})"

    def mesh(self, *shape):
        """A mesh over the first ranks, with dims "dim0", "dim1", ... Every rank must ask for it."""
        if math.prod(shape) > self.size:
            raise ValueError(f"a mesh of shape {shape} does not fit on {self.size} ranks")
        return _mesh(self.device, shape or (self.size,))

    def meshes(self):
        return [self.mesh(), self.mesh(2, 2)] if self.size == 4 else [self.mesh()]

    def numbered(self, *shape, dtype=torch.float64):
        """A plain tensor, not a view, whose elements equal their addresses."""
        addresses = torch.arange(math.prod(shape), device=self.device)
        return addresses.view(shape).to(dtype, copy=True)

    def place(self, plain, placements, mesh=None, ragged=False):
        """A leaf DTensor with its own copy of `plain`, made with no communication.

        It takes `requires_grad` from `plain`, and the strides of `plain.clone()`. With `ragged`,
        each rank's local tensor starts at another storage offset.
        """
        mesh = self.mesh() if mesh is None else mesh
        if len(placements) != mesh.ndim:
            raise ValueError(f"{len(placements)} placements for a mesh of {mesh.ndim} dims")
        whole = piece = plain.detach().clone()
        for mesh_dim in range(mesh.ndim if mesh.get_coordinate() else 0):
            index = mesh.get_local_rank(mesh_dim)  # as `full_tensor` numbers the shards
            piece = _piece(piece, placements[mesh_dim], index, mesh.size(mesh_dim))
        local = _stored(piece, whole.dim_order(), self.rank + 1 if ragged else 0)
        placed = DTensor.from_local(
            local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )
        return placed.requires_grad_(plain.requires_grad)


@functools.cache
def _mesh(device, shape):
    names = tuple(f"dim{dim}" for dim in range(len(shape)))
    return DeviceMesh(device, torch.arange(math.prod(shape)).view(shape), mesh_dim_names=names)


def _piece(tensor, placement, index, count):
    if placement.is_replicate():
        return tensor
    if placement.is_partial():
        return _share(tensor, placement.reduce_op, index, count)
    return placement._split_tensor(tensor, count, with_padding=False)[0][index]


def _share(tensor, reduce_op, index, count):
    """Shares differ by rank and by element, so a wrong element on any one rank shows.

    They reduce exactly for whole numbers that are small for the dtype.
    """
    if reduce_op in ("max", "min"):
        holder = tensor.long() % count == index
        return torch.where(holder, tensor, tensor - 1 if reduce_op == "max" else tensor + 1)
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f"cannot split a tensor into Partial({reduce_op!r}) shares")
    others = [tensor * (other + 1) + 1 for other in range(1, count)]
    share = [tensor - sum(others), *others][index]
    return share * count if reduce_op == "avg" else share


def _stored(piece, dim_order, offset):
    """A dense copy of `piece` that starts `offset` elements into its own storage."""
    stride = torch.empty_permuted(piece.shape, dim_order, device="meta").stride()
    buffer = piece.new_ones(offset + piece.numel())
    return buffer.as_strided(piece.shape, stride, offset).copy_(piece).detach()
