"""Cuts a plain tensor into the pieces of a DTensor, to make one or to check one."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types

from .programs import Program, reversed_strides

_PLACEMENTS = {
    "Shard": Shard,
    "Replicate": Replicate,
    "Partial": Partial,
    "StridedShard": placement_types._StridedShard,
}


def compare(view: DTensor, want: torch.Tensor, geometry: bool, exact: bool = True) -> None:
    """A collective, if `view` is Partial or out of date."""
    assert view.shape == want.shape, f"size {view.shape}, expected {want.shape}"
    if geometry:
        assert (view.is_conj(), view.is_neg()) == (want.is_conj(), want.is_neg()), "flags differ"
    if geometry and want.numel():
        dims = zip(want.shape, view.stride(), want.stride(), strict=True)
        assert all(n == 1 or a == b for n, a, b in dims), (
            f"strides {view.stride()}, {want.stride()}"
        )
        assert view.storage_offset() == want.storage_offset(), f"offset {view.storage_offset()}"
    with torch.no_grad():
        summed = [Replicate() if p.is_partial() else p for p in view.placements]
        compare_pieces(view.redistribute(placements=summed), want, exact)


def compare_pieces(view: Any, want: torch.Tensor, exact: bool = True) -> None:
    """Sends nothing, and so cannot judge the share of a Partial."""
    if any(p.is_partial() for p in view.placements):
        return
    local, piece = view.to_local(), _piece(want.detach(), view.device_mesh, view.placements)
    same = local.numel() == piece.numel() == 0 or torch.equal(local, piece)
    if not (same or exact) and local.shape == piece.shape:
        same = torch.allclose(local, piece, rtol=1e-3, atol=1e-3, equal_nan=True)
    assert same, f"{view.placements}: this rank has {local}, and should have {piece}"


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return DeviceMesh(
        torch.get_default_device().type, torch.arange(math.prod(shape), device="cpu").view(shape)
    )


def _piece(tensor: torch.Tensor, mesh: DeviceMesh, placements: Any) -> torch.Tensor:
    for mesh_dim, placement in enumerate(placements):
        ranks, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
        if placement.is_partial():
            tensor = tensor * (2 if rank else 3 - 2 * ranks)
        elif not placement.is_replicate():
            tensor = placement._split_tensor(tensor, ranks, with_padding=False)[0][rank]
    return tensor


def distributed(plain: torch.Tensor, program: Program) -> DTensor:
    mesh, placements = _mesh(program.mesh), [eval(p, _PLACEMENTS) for p in program.placements]
    piece, rank = _piece(plain, mesh, placements), dist.get_rank()
    local = reversed_strides(piece) if program.transposed else piece.contiguous().clone()
    if program.storage == "offset":
        local = piece.new_zeros(rank + piece.numel())[rank:].view(piece.shape).copy_(piece)
    elif program.storage == "gapped" and rank % 2 == 0:
        local = piece.new_zeros(*piece.shape[:-1], piece.shape[-1] + 1)[..., 1:].copy_(piece)
    elif program.storage == "transposed" and rank != 1:
        local = reversed_strides(piece)
    return DTensor.from_local(local, mesh, placements, shape=plain.shape, stride=plain.stride())
