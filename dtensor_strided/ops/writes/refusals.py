"""Asks torch how it would shard a call, and remembers the calls that it refuses."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from ..._torch.core import (
    OpInfo,
    OpSchema,
    OutputSharding,
    _are_we_tracing,
    _pytree,
    sharding_propagator,
)
from ...runtime.specs import Spec
from .operands import is_whole, tensors_in


def stock_plan(call: OpInfo) -> OutputSharding | None:
    """None if torch has no rule for the op, or none that fits the operands."""
    assert call.schema is not None
    if _are_we_tracing():  # Symbolic sizes have no hash.
        return _attempt(sharding_propagator.propagate_op_sharding_non_cached, call.schema)
    if is_refused(call.schema):
        return None
    return _attempt(sharding_propagator.propagate_op_sharding, call.schema)


@functools.lru_cache(maxsize=1024)
def is_refused(schema: OpSchema) -> bool:
    """Torch caches only what it accepts, and takes milliseconds to refuse a call again."""
    return _attempt(sharding_propagator.propagate_op_sharding, schema) is None


def _attempt(propagate: Callable[..., Any], schema: OpSchema) -> OutputSharding | None:
    try:
        return propagate(schema)
    except Exception:  # Its rules refuse with errors of every kind.
        return None


def moved_operands(args: Any, plan: OutputSharding) -> list[tuple[DTensor, Spec]]:
    """Each operand that torch would redistribute, and how it would then be placed."""
    if plan.redistribute_schema is None:
        return []
    leaves = _pytree.tree_leaves(plan.redistribute_schema.args_schema)
    pairs = zip(tensors_in(args), (leaf for leaf in leaves if isinstance(leaf, Spec)), strict=False)
    return [(t, to) for t, to in pairs if isinstance(t, DTensor) and t.placements != to.placements]


def spoils_shares(args: Any, plan: OutputSharding) -> bool:
    """Torch divides whole numbers to make shares, and makes them of replicas alone."""
    return any(
        wanted.is_partial()
        and wanted != held
        and (not held.is_replicate() or is_whole(operand.dtype))
        for operand, spec in moved_operands(args, plan)
        for held, wanted in zip(operand.placements, spec.placements, strict=True)
    )
