"""The tensor that a view's addresses refer to, and the wrappers that report those addresses.

A DTensor that the package did not derive as a view is a root, at global offset 0. A view carries
its root along, since `_base` is lost by `detach` and in inference mode.
"""

import copy
import gc
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from . import _torch
from .local import below_autograd
from .patching import Patches, untraced
from .sharding.layout import Layout
from .specs import Spec, layout_in

if TYPE_CHECKING:
    from .ties.tie import Tie

# A DTensor's local tensor as it stands, even if it is out of date.
stored_local: Callable[[DTensor], torch.Tensor] = _torch.local_slot.__get__
offset_of: Callable[[torch.Tensor], int] = torch.Tensor.storage_offset  # type: ignore[assignment]


class Root(NamedTuple):
    spec: Spec
    local: torch.Tensor
    offset: int = 0
    tie: "Tie | None" = None  # set if `local` is itself a copy of elements held elsewhere

    @property
    def layout(self) -> Layout:
        return layout_in(self.spec, self.offset)

    def __reduce__(self) -> tuple[Any, ...]:
        # For a view that is saved after disable(): the file must load without this package.
        return OrderedDict, ()


def root_of(tensor: DTensor) -> Root:
    # Inside a compiled graph an input is a root that keeps the offset that it came with.
    known = getattr(tensor, "_strided_root", None)
    return known or Root(tensor._spec, stored_local(tensor), offset_of(tensor))


def set_root(tensor: DTensor, root: Root) -> None:
    vars(tensor)["_strided_root"] = root


def wrap(local: torch.Tensor, spec: Spec, offset: int = 0, cls: type[DTensor] = DTensor) -> DTensor:
    """A DTensor at a global offset, where torch's constructor would take the local one."""
    shape, stride, _ = spec.tensor_meta
    tensor = _torch.make_wrapper(cls, shape, stride, offset, None, local.dtype, device=local.device)
    if local.is_conj():
        _torch.set_conj(tensor, True)
    if local.is_neg():
        _torch.set_neg(tensor, True)
    tensor._spec = spec
    tensor._local_tensor = local
    return tensor


def wrap_view(
    source: DTensor, local: torch.Tensor, spec: Spec, offset: int, cls: type[DTensor] = DTensor
) -> DTensor:
    """A wrapper that torch takes for an alias of `source`."""
    if torch.is_inference_mode_enabled() and not source.is_inference():
        with torch.inference_mode(False):  # it must be able to share a version counter
            view = wrap(local, spec, offset, cls)
    else:
        view = wrap(local, spec, offset, cls)
    _torch.share_storage(view, source)
    return view


def set_geometry(tensor: DTensor, layout: Layout) -> None:
    """Changes what the wrapper reports, and nothing else."""
    with below_autograd(), _torch.no_dispatch(), _torch.no_torch_function():
        torch.Tensor.as_strided_(tensor, *layout)


def make_root(tensor: DTensor) -> None:
    vars(tensor).pop("_strided_root", None)
    offset = tensor.storage_offset()
    if type(offset) is not int or offset:
        set_geometry(tensor, Layout(tuple(tensor.shape), tensor.stride()))


def install(patches: Patches) -> None:
    stock_init = DTensor.__init__

    @untraced
    def init(self: DTensor, *args: Any, **kwargs: Any) -> None:
        offset = self.storage_offset()
        if type(offset) is not int or offset:
            make_root(self)
        if torch.compiler.is_exporting():  # all that torch's own does is record the call for export
            stock_init(self, *args, **kwargs)

    patches.set(DTensor, "__init__", init)
    patches.wrap((DTensor, "__reduce_ex__"), _reduce)
    patches.wrap((DTensor, "__deepcopy__"), _deepcopy)
    # Torch's C++ reads offsets too, so those of existing tensors cannot be mended lazily.
    for tensor in gc.get_referrers(DTensor):
        if type(tensor) is DTensor and not vars(tensor).get("_strided_root"):
            make_root(tensor)


def as_root(view: DTensor) -> DTensor:
    """An ordinary DTensor over the same local tensor, with the user's attributes."""
    result = wrap(view._local_tensor, view._spec)
    own = ("_tie", "_strided_root")
    vars(result).update({name: value for name, value in vars(view).items() if name not in own})
    return result.requires_grad_(view.requires_grad)  # type: ignore[return-value]


def _reduce(stock: Any, tensor: DTensor, protocol: int) -> Any:
    """Torch saves and copies a wrapper only at offset 0, so a view goes as a root of its own."""
    return stock(as_root(tensor) if is_view(tensor) else tensor, protocol)


def _deepcopy(stock: Any, tensor: DTensor, memo: dict[int, Any]) -> Any:
    if not (is_view(tensor) and tensor.is_leaf):
        return stock(tensor, memo)
    root = as_root(tensor)
    root.grad = tensor.grad
    return copy.deepcopy(root, memo)


def is_view(tensor: DTensor) -> bool:
    return bool(getattr(tensor, "_strided_root", None) or offset_of(tensor))
