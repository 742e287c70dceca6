"""Runs a program on a DTensor and on a plain tensor, and raises if they differ."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, placement_types

import dtensor_strided as ds

from .programs import Program, reversed_strides

_PLACEMENTS = {
    "Shard": Shard,
    "Replicate": Replicate,
    "Partial": Partial,
    "StridedShard": placement_types._StridedShard,
}


def meshes() -> list[tuple[int, ...]]:
    ranks = dist.get_world_size()
    grids: list[tuple[int, ...]] = [
        (rows, ranks // rows) for rows in range(2, ranks) if ranks % rows == 0
    ]
    return [(ranks,), *(grids or [(ranks,), (ranks,), (1, ranks)])]


def run(program: Program) -> None:
    """A collective. Every view is compared at the end, and wherever a line says `check`."""
    with ds.enable(keep_sharded=program.keep_sharded):
        with torch.inference_mode(program.mode == "inference"):
            plain = program.start()
            sharded = _distributed(plain, program)
            if program.mode == "grad":
                plain.requires_grad_(), sharded.requires_grad_()
            seen: list[torch.Tensor] = []
            wanted = _function(program, lambda t: seen.append(t.detach().clone()))(plain)
            function = _function(program, lambda t: _compare(t, seen.pop(0), geometry=False))
            if program.compiled:
                torch.compiler.reset()
                function = torch.compile(function, backend="aot_eager", fullgraph=True)
            got = function(sharded)
            for view, want in zip(got, wanted, strict=True):
                _compare(view, want, geometry=True)
        if program.mode == "grad":
            _loss([view.full_tensor() for view in got]).backward()
            _loss(wanted).backward()
            assert isinstance(sharded.grad, DTensor)
            # Overlapping sources share a gradient out by division, which rounds.
            torch.testing.assert_close(sharded.grad.full_tensor(), plain.grad, rtol=0, atol=1e-9)


def _function(program: Program, check: Callable[[Any], None]) -> Callable[[Any], Any]:
    names = ["x", *(line.split()[0] for line in program.lines if line.split()[0].isalnum())]
    body = (
        ["x = x * 1"] * (program.mode == "grad") + program.lines + [f"return {', '.join(names)},"]
    )
    scope: dict[str, Any] = {"torch": torch, "check": check}
    exec("def program(x):" + "".join(f"\n    {line}" for line in body), scope)
    return scope["program"]


def _loss(views: Any) -> Any:
    weights = (torch.arange(view.numel()).view(view.shape) % 7 + 1 for view in views)
    return sum((view * weight).sum() for view, weight in zip(views, weights, strict=True))


def _compare(view: DTensor, want: torch.Tensor, geometry: bool) -> None:
    assert view.shape == want.shape, f"size {view.shape}, expected {want.shape}"
    if geometry and want.numel():
        dims = zip(want.shape, view.stride(), want.stride(), strict=True)
        assert all(n == 1 or a == b for n, a, b in dims), (
            f"strides {view.stride()}, {want.stride()}"
        )
        assert view.storage_offset() == want.storage_offset(), f"offset {view.storage_offset()}"
    with torch.no_grad():
        summed = [Replicate() if p.is_partial() else p for p in view.placements]
        local = view.redistribute(placements=summed).to_local()
        piece = _piece(want, view.device_mesh, summed)
        same = torch.equal(local, piece) or local.numel() == piece.numel() == 0
        assert same, f"{view.placements}: this rank has {local}, and should have {piece}"


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return DeviceMesh("cpu", torch.arange(math.prod(shape)).view(shape))


def _piece(tensor: torch.Tensor, mesh: DeviceMesh, placements: Any) -> torch.Tensor:
    for mesh_dim, placement in enumerate(placements):
        ranks, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
        if placement.is_partial():
            tensor = tensor * (2 if rank else 3 - 2 * ranks)
        elif not placement.is_replicate():
            tensor = placement._split_tensor(tensor, ranks, with_padding=False)[0][rank]
    return tensor


def _distributed(plain: torch.Tensor, program: Program) -> DTensor:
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
