"""The one function that makes a DTensor, and the way to change what one reports."""

import weakref

import torch
from torch.distributed.tensor import DTensor

from .._torch.core import (
    DisableTorchFunction,
    _dtensor__new__,
    _functionalize_unsafe_set,
    _make_wrapper_subclass,
    _set_conj,
    _set_neg,
    no_dispatch,
)
from ..runtime.specs import Spec
from ..runtime.tracing import below_autograd
from ..sharding.layout import Layout


def wrap(
    local: torch.Tensor,
    spec: Spec,
    offset: int = 0,
    source: DTensor | None = None,
    cls: type[DTensor] = DTensor,
    is_detached: bool = False,
) -> DTensor:
    """A DTensor at a global `offset`. Torch takes it for an alias of `source`, if that is given."""
    if source is not None and torch.is_inference_mode_enabled() and not source.is_inference():
        with torch.inference_mode(False):  # it must be able to share a version counter
            return wrap(local, spec, offset, source, cls, is_detached)
    if type(local) is torch.Tensor and type(offset) is int and offset == local.storage_offset():
        tensor = _dtensor__new__(cls, local, spec, False)  # quicker, but takes the local offset
    else:
        shape, stride, _ = spec.tensor_meta  # type: ignore[misc]
        tensor = _make_wrapper_subclass(
            cls, shape, stride, offset, None, local.dtype, torch.strided, local.device
        )
        if local.is_conj():
            _set_conj(tensor, True)
        if local.is_neg():
            _set_neg(tensor, True)
        tensor._spec, tensor._local_tensor = spec, local
    if source is not None:
        _functionalize_unsafe_set(tensor, source)
        if source.requires_grad and not is_detached:
            views = vars(tensor.untyped_storage()).setdefault("_strided_views", set())
            views.add(_Reference(tensor, views.discard))
    return tensor


class _Reference(weakref.ref[DTensor]):
    __eq__, __hash__ = object.__eq__, object.__hash__  # not those of the tensor


def tracked_views(tensor: DTensor) -> list[DTensor]:
    """The living views in its storage that were taken of a tensor that requires a gradient."""
    references = tuple(getattr(tensor.untyped_storage(), "_strided_views", ()))
    return [view for reference in references if (view := reference()) is not None]


def set_geometry(tensor: DTensor, layout: Layout) -> None:
    """Changes what the wrapper reports, and nothing else."""
    with below_autograd(), no_dispatch(), DisableTorchFunction():
        torch.Tensor.as_strided_(tensor, *layout)
