"""Item assignment, which fetches nothing that it is about to overwrite."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..._torch.core import DisableTorchFunctionSubclass, TensorMeta, _is_alias_of
from ..._torch.patches import Patches
from ...runtime.cache import planned
from ...runtime.specs import Spec, dtype_of
from ...runtime.tracing import unobserved
from ...tensor.roots import offset_of, stored_local
from ...tensor.tie import deferred
from ...tensor.tied import TiedDTensor
from .plain_operands import with_replicas

_BASIC = frozenset((int, type(None), type(...)))  # the parts of an index that gives a view


def install(patches: Patches) -> None:
    patches.wrap((DTensor, "__setitem__"), _set_item)


def _set_item(stock: Any, tensor: DTensor, index: Any, value: Any) -> None:
    if not _is_already_there(tensor, index, value):
        index, value = with_replicas(tensor, index, value)
        with deferred():
            stock(tensor, index, value)


def _is_already_there(tensor: DTensor, index: Any, value: Any) -> bool:
    """Whether `value` is ``tensor[index]`` itself, as in the last step of ``x[1:] += y``."""
    if type(value) is not TiedDTensor or type(stored_local(value)) is not torch.Tensor:
        return False
    key = []
    for entry in index if type(index) is tuple else (index,):
        bounds = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
        if not _BASIC.issuperset(map(type, bounds)):
            return False
        key.append(bounds)
    with DisableTorchFunctionSubclass():
        if not _is_alias_of(tensor, value) or value.requires_grad or tensor.requires_grad:
            return False
        if tensor.is_conj() != value.is_conj() or tensor.is_neg() != value.is_neg():
            return False
        shift = offset_of(value) - offset_of(tensor)
    return _indexed(tensor._spec, tuple(key)) == (value._spec.tensor_meta, shift)


@planned
def _indexed(spec: Spec, key: tuple[Any, ...]) -> tuple[TensorMeta, int]:
    with unobserved():
        plain = torch.empty_strided(spec.shape, spec.stride, device="meta")
        view = plain[tuple(slice(*bounds) if len(bounds) == 3 else bounds[0] for bounds in key)]
    return TensorMeta(view.shape, view.stride(), dtype_of(spec)), int(view.storage_offset())
