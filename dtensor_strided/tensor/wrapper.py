"""The one function that makes a DTensor, and the way to change what one reports."""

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
from .living_views import track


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
        if not is_detached:
            track(tensor, source.untyped_storage())  # a new tied view is slow to ask
    return tensor


def set_geometry(tensor: DTensor, layout: Layout) -> None:
    """Changes what the wrapper reports, and nothing else."""
    with below_autograd(), no_dispatch(), DisableTorchFunction():
        torch.Tensor.as_strided_(tensor, *layout)
