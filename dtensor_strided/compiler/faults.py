"""Mends two faults of torch's compiler, for the length of one compilation."""

from functools import cache
from pkgutil import resolve_name
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .. import _torch
from ..patching import Op, Patches

aten = torch.ops.aten

_SCATTERS = (
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


def mend_plain_as_strided(patches: Patches) -> None:
    """A DTensor needs no such help, since its `as_strided` is always served from its root."""
    patches.wrap("functionalize", _as_strided_on_root)


def mend_scatters(patches: Patches) -> None:
    patches.wrap("capture_joint_graph", _densify_scatter_bases)
    patches.wrap("capture_forward_graph", _densify_scatter_bases)


def _as_strided_on_root(
    stock: Any, mode: Any, op: Op, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Functionalization stacks `as_strided` on the views before it, and so bans writing to it.

    This runs below autograd, which therefore still sees the view that the user wrote.
    """
    if not (getattr(op, "is_view", False) and isinstance(args[0], _torch.FunctionalTensor)):
        return stock(mode, op, types, args, kwargs)
    source = args[0]
    root = vars(source).get("_strided_root_tensor", source)
    if op is aten.as_strided.default and root is not source and _can_restate(source, root):
        offset = args[3] if len(args) > 3 else None
        args = (root, args[1], args[2], source.storage_offset() if offset is None else offset)
    result = stock(mode, op, types, args, kwargs)
    for view in result if isinstance(result, list | tuple) else [result]:
        if isinstance(view, _torch.FunctionalTensor) and view is not root:
            view._strided_root_tensor = root
    return result


def _can_restate(view: torch.Tensor, root: torch.Tensor) -> bool:
    """A write to an address that is not an element of the root would be lost."""
    traits = [(t.dtype, t.is_conj(), t.is_neg()) for t in (view, root)]
    filled = root.numel() * root.element_size() == root.untyped_storage().nbytes()
    return traits[0] == traits[1] and guard_or_false(filled) and _torch.is_dense(root)


def _densify_scatter_bases(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager scatters into a dense copy of an expanded base, where inductor may write in place.

    The copy goes into the graph, so that inductor's caches and passes need no change.
    """
    captured = stock(*args, **kwargs)
    for module in captured[0].modules():
        if isinstance(module, GraphModule):
            scatters = [node for node in module.graph.nodes if _scatters_into_expanded(node)]
            if scatters and _inductor_writes_into_expanded():
                for node in scatters:
                    _copy_base(node)
                module.recompile()
    return captured


def _scatters_into_expanded(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _SCATTERS:
        return False
    base = node.all_input_nodes[0].meta["val"]
    return any(
        type(stride) is int and stride == 0 and not guard_or_false(n <= 1)
        for n, stride in zip(base.shape, base.stride(), strict=True)
    )


def _copy_base(scatter: Node) -> None:
    base = scatter.all_input_nodes[0]
    with scatter.graph.inserting_before(scatter):
        copy = scatter.graph.call_function(aten.clone.default, (base,))
    with base.meta["val"].fake_mode:
        copy.meta = scatter.meta | {"val": base.meta["val"].clone()}
    copy.meta.pop("unbacked_bindings", None)
    scatter.update_arg(0, copy)


@cache
def _inductor_writes_into_expanded() -> bool:
    """A release that has the fix asks about internal overlap before it writes in place."""
    # Importing inductor takes seconds, so this name is not among those that enable() checks.
    outer = resolve_name(_torch.compiler.REINPLACE).__code__
    inner = [code for code in outer.co_consts if isinstance(code, CodeType)]
    return not any("_debug_has_internal_overlap" in code.co_names for code in (outer, *inner))
