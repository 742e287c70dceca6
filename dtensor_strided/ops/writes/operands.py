"""Brings the operands of a write to the ranks that hold its target."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ..._torch.core import (
    ExplicitRedistributionContext,
    LazyString,
    _NormPartial,
    _pytree,
)
from ..._torch.patches import Op
from ...errors import StridedError
from ...runtime import specs
from ...runtime.redistribution import redistributed
from ...runtime.specs import Placements, Spec
from ...runtime.tracing import note_plan_by_rank
from ..placements import map_placements
from ..zero_grads import replicated

_NEUTRAL = {"sum": 0, "product": 1, "bxor": 0}


def is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def broadcast_dims(target: torch.Size, operand: torch.Size) -> dict[int, int] | None:
    """Maps the target's dims to an elementwise operand's. None if that does not broadcast."""
    extra = len(target) - len(operand)
    if extra < 0:
        return None
    dims = {extra + d: d for d, n in enumerate(operand) if n == target[extra + d]}
    return dims if all(extra + d in dims or n == 1 for d, n in enumerate(operand)) else None


def local_piece(op: Op | str, operand: Any, like: Spec, placements: Placements) -> Any:
    """This rank's part of `operand` under `placements`, on the mesh of `like`.

    A number or a plain tensor is a replica.
    """
    is_placed = isinstance(operand, DTensor)
    held = operand.placements if is_placed else (Replicate(),) * len(placements)
    piece = operand._local_tensor if is_placed else operand
    if held == placements:
        return piece
    # Torch makes shares by division, which rounds, and which whole numbers do not survive.
    pairs = zip(placements, held, strict=True)
    unshared = tuple(Replicate() if p.is_partial() and p != q else p for p, q in pairs)
    if unshared != held:
        spec = (operand if is_placed else replicated(operand, like.mesh))._spec
        wanted = specs.with_placements(spec, unshared)
        message = LazyString(
            "Implicit redistribution occurred for {}: {} -> {}".format, op, spec, wanted
        )
        ExplicitRedistributionContext.observe_redistribution(spec, wanted, message)
        piece = redistributed(piece, spec, wanted)
    for mesh_dim, placement in enumerate(placements):
        if placement != unshared[mesh_dim]:
            piece = _share(piece, placement, specs.real_mesh(like), mesh_dim)
    return piece


def whole(op: Op, operand: DTensor) -> torch.Tensor:
    return local_piece(op, operand, operand._spec, (Replicate(),) * len(operand.placements))


def piece_beside(op: Op, operand: torch.Tensor, target: DTensor) -> torch.Tensor:
    """The part of an elementwise operand that meets this rank's part of `target`."""
    dims = broadcast_dims(target.shape, operand.shape)
    assert dims is not None
    return local_piece(op, operand, target._spec, map_placements(target.placements, dims))


def overwrite(op: Op, target: DTensor, values: torch.Tensor) -> None:
    target._local_tensor.copy_(piece_beside(op, values, target))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_one_mesh(tree: Any) -> bool:
    first, *others = (t.device_mesh for t in tensors_in(tree) if isinstance(t, DTensor))
    return all(mesh is first or mesh == first for mesh in others)


def check(condition: torch.Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raises on the CPU. On an accelerator it is a device-side assertion, as torch's own are."""
    try:
        torch._assert_async(condition, message)
    except RuntimeError as failure:
        raise error(*failure.args) from None


def require_writable(placements: Placements) -> None:
    """Reducing the pending rows of an `embedding` uses up their mask, so refuse before that."""
    for placement in placements:
        is_norm = isinstance(placement, _NormPartial) and placement.norm_type > 0
        if placement.is_partial() and type(placement) is not Partial and not is_norm:
            raise StridedError(
                f"cannot write to a tensor that is {placement}; redistribute it first"
            )


def _share(value: Any, placement: Placement, mesh: DeviceMesh, mesh_dim: int) -> Any:
    """The first rank holds all of a sum, a product or a norm. All hold a mean or an extreme."""
    require_writable((placement,))
    assert isinstance(placement, Partial)
    neutral = _NEUTRAL.get(placement.reduce_op)
    if isinstance(placement, _NormPartial):
        refusal = "a pending norm cannot hold a negative value; redistribute it first"
        check(~(torch.as_tensor(value) < 0).any(), refusal, StridedError)
        neutral = 0
    if neutral is None:
        return value
    specs.require_real_rank()
    note_plan_by_rank()
    place = mesh.get_coordinate()
    if place is None or place[mesh_dim] == 0:
        return value
    return torch.full_like(value, neutral) if isinstance(value, torch.Tensor) else neutral
