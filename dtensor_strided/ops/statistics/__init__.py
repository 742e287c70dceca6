"""Reductions and norms over sharded dims, which send statistics and never elements."""

import torch

from ..._torch.patches import Handler, Op, Patches
from ...runtime.fallbacks import composite_ops, decompose
from . import extremes, group_norm, group_norm_autograd, moments, pending, sums

_NORMS = ("batch_norm", "_batch_norm_impl_index", "group_norm", "instance_norm")


def install(patches: Patches) -> None:
    """Call it once the handlers of views are in place."""
    for part in (pending, sums, group_norm_autograd):
        part.install(patches)


def handlers() -> dict[Op, Handler]:
    table: dict[Op, Handler] = dict.fromkeys(composite_ops(_leads_here), decompose)
    for family in (pending, sums, moments, extremes, group_norm):
        table |= family.handlers()
    return table


def _leads_here(op: Op) -> bool:
    """In inference mode these arrive whole, and torch would plan for them without the handlers."""
    name = op.overloadpacket.__name__
    is_reduction = torch.Tag.reduction in op.tags or name in ("linalg_norm", "linalg_matrix_norm")
    return name in _NORMS or (is_reduction and not op._schema.is_mutable)
