"""Asks torch how it would shard a call, and remembers the calls that it refuses."""

import functools
from collections.abc import Callable
from typing import Any

from ..._torch.core import OpInfo, OpSchema, OutputSharding, _are_we_tracing, sharding_propagator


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
