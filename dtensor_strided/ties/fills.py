"""The writes that ignore the old values: fills, `eye` and item assignment."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from .. import _torch
from ..errors import StridedError
from ..local import is_functional
from ..patching import Op, Patches, untraced
from ..specs import real_mesh, with_placements
from .tie import deferred
from .writes import note_writes

aten = torch.ops.aten

_NEUTRAL = {"sum": 0, "product": 1}


def install(patches: Patches) -> None:
    patches.handle({aten.fill_.Scalar: _fill, aten.fill_.Tensor: _fill, aten.zero_.default: _zero})
    patches.handle({aten.eye.out: _eye, aten.eye.m_out: _eye})
    patches.wrap((DTensor, "__setitem__"), _set_item)


@untraced
def _fill(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Item assignment needs `fill_.Tensor`, and torch fills every share of a Partial sum."""
    target, value = args
    if isinstance(value, DTensor):
        whole = with_placements(value._spec, [Replicate()] * value.device_mesh.ndim)
        value = _torch.redistribute_local(value._local_tensor, value._spec, whole)
    if not isinstance(target, DTensor):
        return target.fill_(value)
    for mesh_dim, placement in enumerate(target.placements):
        if placement.is_partial() and type(placement) is not Partial:
            raise StridedError(f"cannot fill a tensor that is {placement}; redistribute it first")
        if type(placement) is Partial and placement.reduce_op in _NEUTRAL:
            place = real_mesh(target._spec).get_coordinate()
            if place is not None and place[mesh_dim] != 0:
                value = _NEUTRAL[placement.reduce_op]
    _each_once(target._local_tensor).fill_(value)
    note_writes(op, args, kwargs)
    return target


@untraced
def _zero(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    _each_once(args[0]._local_tensor).zero_()
    note_writes(op, args, kwargs)
    return args[0]


def _each_once(local: torch.Tensor) -> torch.Tensor:
    """Functionalization adds up the changes to all the copies in an expanded dim."""
    if is_functional(local):
        for dim, stride in enumerate(local.stride()):
            if type(stride) is int and stride == 0 and local.shape[dim] > 1:
                local = local.narrow(dim, 0, 1)
    return local


@untraced
def _eye(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Torch resizes the local tensor to the global size, over the elements next to a view."""
    out = kwargs["out"]
    if out.shape != (args[0], args[-1]):
        raise StridedError(f"eye cannot resize a DTensor of size {tuple(out.shape)}")
    with deferred():
        out.zero_().diagonal().fill_(1)
    return out


def _set_item(stock: Any, tensor: DTensor, index: Any, value: Any) -> None:
    with deferred():
        stock(tensor, index, value)
