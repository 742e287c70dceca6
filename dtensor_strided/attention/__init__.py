"""`flex_attention` on DTensors that are sharded by batch or by head, with no communication."""

from typing import Any

from torch.distributed.tensor import DTensor

from .. import _torch
from ..patching import Patches
from .rule import attend


def install(patches: Patches) -> None:
    patches.wrap("call_flex", _call)
    patches.wrap("trace_flex_mod", _trace_mod)


def _call(stock: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Unwraps above autograd, so that torch's own backward runs on the local tensors."""
    if not any(isinstance(leaf, DTensor) for leaf in _torch.pytree.tree_leaves((args, kwargs))):
        return stock(op, *args, **kwargs)
    return attend(op, *args, **kwargs)


def _trace_mod(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo makes a mod's sample indices with `query.new_empty`, so they are DTensors.

    They must mix with the plain tensors that the mod captures. The traced mod never meets one.
    """
    before = _torch.dispatcher._allow_implicit_replication
    _torch.dispatcher._allow_implicit_replication = True
    try:
        return stock(*args, **kwargs)
    finally:
        _torch.dispatcher._allow_implicit_replication = before
