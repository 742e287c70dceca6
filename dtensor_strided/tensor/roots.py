"""The tensor that a view's addresses refer to.

A DTensor that the package did not derive as a view is a *root*, at global offset 0. A view carries
its root along, since `_base` is lost by `detach` and in inference mode.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._torch.core import _local_tensor_slot
from .._torch.patches import Patches, untraced
from ..runtime.specs import Spec, layout_in
from ..sharding.layout import Layout
from .wrapper import set_geometry, wrap

if TYPE_CHECKING:
    from .tie import Tie

# A DTensor's local tensor as it stands, even if it is out of date.
stored_local: Callable[[DTensor], torch.Tensor] = _local_tensor_slot.__get__
_reported_offset: Callable[[torch.Tensor], int] = torch.Tensor.storage_offset  # type: ignore[assignment]
_new = tuple.__new__  # twice as quick as calling a NamedTuple
_OWN_ATTRIBUTES = ("_tie", "_crossed_ranks", "_former_self", "_strided_root", "_strided_start")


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


def root_of(tensor: DTensor, offset: int | None = None) -> Root:
    """A caller that has asked for the tensor's `offset` saves asking again."""
    if known := getattr(tensor, "_strided_root", None):
        return known
    offset = offset_of(tensor) if offset is None else offset
    return _new(Root, (tensor._spec, stored_local(tensor), offset, None))


def set_root(tensor: DTensor, root: Root) -> None:
    vars(tensor)["_strided_root"] = root


def offset_of(tensor: DTensor) -> int:
    """The global offset. A root from before `enable()` has torch's, which is mended here."""
    offset = _reported_offset(tensor)
    if (type(offset) is not int or offset) and not is_view(tensor):
        make_root(tensor)
        return 0
    return offset


def global_layout(tensor: DTensor) -> Layout:
    return layout_in(tensor._spec, offset_of(tensor))


def is_view(tensor: DTensor) -> bool:
    attributes = vars(tensor)
    return bool(attributes.get("_strided_root")) or "_strided_start" in attributes


def keep_offset(tensor: DTensor, start: int) -> DTensor:
    """For a view whose root is not at hand, as inside a compiled graph, but began at `start`."""
    if type(start) is not int or start or type(now := _reported_offset(tensor)) is not int or now:
        vars(tensor)["_strided_start"] = start
    return tensor


def make_root(tensor: DTensor) -> None:
    vars(tensor).pop("_strided_root", None)
    vars(tensor).pop("_strided_start", None)
    offset = _reported_offset(tensor)
    if type(offset) is not int or offset:
        set_geometry(tensor, Layout(tuple(tensor.shape), tensor.stride()))


def as_root(view: DTensor) -> DTensor:
    """An ordinary DTensor over the same local tensor, with the user's attributes."""
    result = wrap(view._local_tensor, view._spec)
    vars(result).update({k: v for k, v in vars(view).items() if k not in _OWN_ATTRIBUTES})
    return result.requires_grad_(view.requires_grad)  # type: ignore[return-value]


def install(patches: Patches) -> None:
    patches.set(DTensor, "storage_offset", _storage_offset)
    patches.wrap((DTensor, "__reduce_ex__"), reduce_as_root)
    patches.wrap((DTensor, "__deepcopy__"), deepcopy_as_root)


@untraced
def _storage_offset(tensor: DTensor) -> int:
    if torch.compiler.is_dynamo_compiling():  # which steps into the methods of a subclass
        return _reported_offset(tensor)
    return offset_of(tensor)


def reduce_as_root(stock: Any, tensor: DTensor, protocol: int) -> Any:
    """Torch saves and copies a wrapper only at offset 0, so a view goes as a root of its own."""
    return stock(as_root(tensor) if is_view(tensor) else tensor, protocol)


def deepcopy_as_root(stock: Any, tensor: DTensor, memo: dict[int, Any]) -> Any:
    if not (is_view(tensor) and tensor.is_leaf):
        return stock(tensor, memo)
    root = as_root(tensor)
    root.grad = tensor.grad
    return copy.deepcopy(root, memo)
