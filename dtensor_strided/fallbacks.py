"""Ways for a handler to pass an op on to torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _torch
from .patching import Op, untraced


def run_stock(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From an op's handler, runs it as torch would if it had none and did not return an argument.

    Taking the handler out of the table meanwhile would let other threads slip past it.
    """
    call = _torch.unwrap_call(op, args, kwargs)
    _torch.propagator.propagate(call)
    results = _torch.run_on_local_tensors(op, args, call)
    return _torch.dispatcher.wrap(results, call.output_sharding.output_spec)


@untraced
def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler of a composite op, which arrives whole in inference mode."""
    return op._op_dk(_torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def composite_ops(wanted: Callable[[Op], bool]) -> list[Op]:
    return list(filter(wanted, _composite_ops()))


@functools.cache
def _composite_ops() -> list[Op]:
    found = []
    for qualified in _torch.ops_with_kernel("CompositeImplicitAutograd"):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            found.append(getattr(getattr(torch.ops.aten, name), overload or "default", None))
    return list(filter(None, found))
