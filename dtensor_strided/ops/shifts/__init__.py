"""Ops that build a new tensor from a few copies and a fill: pads, rolls, flips and joins."""

import torch

from ..._torch.patches import Handler, Op, Patches
from ...runtime.fallbacks import decompose
from . import circular, factories, joins, pads, rolls

aten = torch.ops.aten

# In inference mode these arrive whole, and torch would gather their operands.
_COMPOSITES = "pad concat concatenate hstack vstack dstack column_stack row_stack fliplr flipud"


def handlers() -> dict[Op, Handler]:
    families = factories, joins, pads, rolls
    return {op: handler for family in families for op, handler in family.handlers().items()}


def install_domain_parallel(patches: Patches) -> None:
    patches.handle({getattr(aten, name).default: decompose for name in _COMPOSITES.split()})
    circular.install(patches)
