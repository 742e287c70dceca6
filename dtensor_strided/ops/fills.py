"""The writes that ignore the old values: fills, `eye` and item assignment."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch.core import (
    DisableTorchFunctionSubclass,
    TensorMeta,
    _is_alias_of,
)
from .._torch.patches import Handler, Op, Patches, untraced
from ..errors import StridedError
from ..runtime.cache import planned
from ..runtime.local import each_once
from ..runtime.specs import Spec, dtype_of, in_mesh
from ..runtime.tracing import is_functional, unobserved
from ..tensor.roots import offset_of, stored_local
from ..tensor.tie import deferred
from ..tensor.tied import TiedDTensor
from .placements import map_placements
from .writes.general import is_blank, write_gathered
from .writes.operands import local_piece, whole

aten = torch.ops.aten

_BASIC = frozenset((int, type(None), type(...)))  # the parts of an index that gives a view


def handlers() -> dict[Op, Handler]:
    return {
        **dict.fromkeys((aten.fill_.Scalar, aten.fill_.Tensor), _fill),
        **dict.fromkeys((aten.eye.out, aten.eye.m_out), _eye),
        aten.zero_.default: _zero,
    }


def install(patches: Patches) -> None:
    patches.wrap((DTensor, "__setitem__"), _set_item)


@untraced
def _fill(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Item assignment needs `fill_.Tensor`, and torch fills every share of a Partial sum."""
    target, value = args
    if isinstance(value, DTensor):
        value = whole(op, value)
    if not isinstance(target, DTensor):
        return target.fill_(value)
    if not in_mesh(target._spec):
        return target
    value = local_piece(op, value, target._spec, map_placements(target.placements, {}))
    _each_once(target._local_tensor).fill_(value)
    return target


@untraced
def _zero(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    _each_once(args[0]._local_tensor).zero_()
    return args[0]


def _each_once(local: torch.Tensor) -> torch.Tensor:
    """Functionalization adds up the changes to all the copies in an expanded dim."""
    return each_once(local) if is_functional(local) else local


@untraced
def _eye(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Torch resizes the local tensor to the global size, over the elements next to a view."""
    out = kwargs["out"]
    if out.shape != (args[0], args[-1]):
        if not is_blank(out):
            raise StridedError(f"eye cannot resize a DTensor of size {tuple(out.shape)}")
        write_gathered(op, args, kwargs, [out])
        return out
    with deferred():
        out.zero_().diagonal().fill_(1)
    return out


def _set_item(stock: Any, tensor: DTensor, index: Any, value: Any) -> None:
    if not _is_already_there(tensor, index, value):
        with deferred():
            stock(tensor, index, value)


def _is_already_there(tensor: DTensor, index: Any, value: Any) -> bool:
    """Whether `value` is ``tensor[index]`` itself, as in the last step of ``x[1:] += y``."""
    if type(value) is not TiedDTensor or type(stored_local(value)) is not torch.Tensor:
        return False
    entries = index if type(index) is tuple else (index,)
    key = tuple([(e.start, e.stop, e.step) if type(e) is slice else e for e in entries])
    with DisableTorchFunctionSubclass():
        if not _is_alias_of(tensor, value) or value.requires_grad or tensor.requires_grad:
            return False
        if (tensor.is_conj(), tensor.is_neg()) != (value.is_conj(), value.is_neg()):
            return False
        shift = offset_of(value) - offset_of(tensor)
    bounds = [bound for entry in key for bound in (entry if type(entry) is tuple else (entry,))]
    is_basic = _BASIC.issuperset(map(type, bounds)) and tuple not in map(type, entries)
    return is_basic and _indexed(tensor._spec, key) == (value._spec.tensor_meta, shift)


@planned
def _indexed(spec: Spec, key: tuple[Any, ...]) -> tuple[TensorMeta, int]:
    with unobserved():
        plain = torch.empty_strided(spec.shape, spec.stride, device="meta")
        view = plain[tuple(slice(*entry) if type(entry) is tuple else entry for entry in key)]
    return TensorMeta(view.shape, view.stride(), dtype_of(spec)), int(view.storage_offset())
