"""Ways for a handler to pass an op on to torch."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .._torch.core import (
    DispatchKey,
    OpInfo,
    OutputSharding,
    _are_we_tracing,
    _dispatch_get_registrations_for_dispatch_key,
    _op_dispatcher,
    sharding_propagator,
)
from .._torch.patches import Op, untraced
from .tracing import without_new_symbols


def propagate(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OutputSharding:
    """What torch's own rule decides for a call, or its refusal. It sends and writes nothing."""
    return _decide(_op_dispatcher.unwrap_to_op_info(op, args, kwargs))


def run_stock(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From an op's handler, runs it as torch would if it had none and did not return an argument.

    Taking the handler out of the table meanwhile would let other threads slip past it.
    """
    call = _op_dispatcher.unwrap_to_op_info(op, args, kwargs)
    sharding = _decide(call)
    results = _op_dispatcher._dispatch_get_local_results_slow_path(op, args, call)
    return _op_dispatcher.wrap(results, sharding.output_spec)


def _decide(call: OpInfo) -> OutputSharding:
    with without_new_symbols() if _are_we_tracing() else nullcontext():
        sharding_propagator.propagate(call)
    assert call.output_sharding is not None
    return call.output_sharding


@untraced
def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler of a composite op, which arrives whole in inference mode."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def composite_ops(wanted: Callable[[Op], bool]) -> list[Op]:
    return list(filter(wanted, _composite_ops()))


def op_named(qualified: str, overload: str) -> Op | None:
    namespace, _, name = qualified.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


@functools.cache
def _composite_ops() -> list[Op]:
    names = _dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    found = (op_named(*name.partition(".")[::2]) for name in names if name.startswith("aten::"))
    return list(filter(None, found))
