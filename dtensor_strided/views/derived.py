"""View ops that are defined by others: composite, in-place and copying variants."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..errors import StridedError
from ..fallbacks import composite_ops, decompose
from ..layouts import layout_of
from ..patching import Handler, Op, untraced
from ..roots import root_of, set_geometry, set_root, stored_local
from ..sharding.layout import Layout
from ..ties.tensor import TiedDTensor, tie_of, view_handlers
from . import reinterpret, stock
from .ordinary import take_views
from .planning import plan_view

aten = torch.ops.aten

_IN_PLACE = {
    aten.as_strided_.default: aten.as_strided.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
_COPYING = {
    aten.as_strided_copy.default: aten.as_strided.default,
    aten.diagonal_copy.default: aten.diagonal.default,
    aten.unfold_copy.default: aten.unfold.default,
}


def handlers() -> dict[Op, Handler]:
    return {
        **dict.fromkeys(composite_ops(_is_view), decompose),
        **dict.fromkeys(_IN_PLACE, _in_place),
        **dict.fromkeys(_COPYING, _copying),
        **reinterpret.handlers(),
        aten.reshape.default: _reshape,
    }


def _is_view(op: Op) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags


@untraced
def _reshape(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Torch has a rule of its own for `reshape` in inference mode, whose placements are kept."""
    source, size = args
    try:
        stock.geometry(aten.view.default, layout_of(source), source.dtype, [size])
    except RuntimeError:
        source = source.clone(memory_format=torch.contiguous_format)
    return take_views(op, source, [size], plan_view(op, source._spec, [size]))[0]


@untraced
def _in_place(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    tensor, viewing = args[0], _IN_PLACE[op]
    view = view_handlers[viewing](viewing, args, kwargs)
    if type(view) is not type(tensor):
        if type(tensor) is not DTensor:
            raise StridedError(f"{op} cannot move the elements of a {type(tensor).__name__}")
        tensor.__class__ = type(view)
    if isinstance(view, TiedDTensor):
        tensor._tie = tie_of(view)
    set_root(tensor, root_of(view))
    tensor._spec, tensor._local_tensor = view._spec, stored_local(view)
    set_geometry(tensor, Layout(*layout_of(view)))
    return tensor


@untraced
def _copying(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    viewing = _COPYING[op]
    view = view_handlers[viewing](viewing, args, kwargs)
    return view.to(copy=True, memory_format=torch.contiguous_format)  # clone() reduces a Partial
