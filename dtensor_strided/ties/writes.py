"""Counts the writes to ordinary DTensors, which version counters miss too often to rely on."""

from types import FunctionType
from typing import Any

import torch

from .. import _torch
from ..fallbacks import run_stock
from ..patching import Handler, Op, Patches, handler_of, handler_tables, untraced
from ..roots import is_view
from .rules import check_unchanged, count_writes, written_arguments, written_tensors
from .tie import live


def install(patches: Patches) -> None:
    _watch_dispatch_tail(patches)
    known = {*_torch.strategies, *_torch.single_dim_strategies, *handler_tables()[0]}
    patches.handle({op: _watched(op) for op in known if _escapes_tail(op)})


def note_writes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Compile needs to know which inputs its graph writes, since that graph bypasses DTensor.
    if live or torch.compiler.is_compiling():
        count_writes(written_tensors(op, args, kwargs))


def _watch_dispatch_tail(patches: Patches) -> None:
    """Torch's C++ ends every in-place and out= op by calling one Python method.

    It keeps the method that it first found, so the method's code is what must be replaced.
    """
    tail = _torch.dispatch_tail
    stock = FunctionType(tail.__code__, tail.__globals__, tail.__name__, tail.__defaults__)

    def noting_tail(dispatcher: Any, op: Op, args: Any, kwargs: Any, *rest: Any) -> Any:
        if rest[1].needs_redistribute:
            _check_not_lost(op, args, kwargs, rest[1].output_spec)
        note_writes(op, args, kwargs)
        return stock(dispatcher, op, args, kwargs, *rest)

    @untraced
    def trampoline(dispatcher: Any, *args: Any) -> Any:  # runs with torch's globals
        return dispatcher._strided_tail(dispatcher, *args)

    patches.set(_torch.dispatcher, "_strided_tail", noting_tail)
    patches.callback(setattr, tail, "__code__", tail.__code__)
    tail.__code__ = trampoline.__code__


def _check_not_lost(op: Op, args: Any, kwargs: Any, result: Any) -> None:
    """For a few ops torch redistributes the target itself, and so writes to a copy of it."""
    written = written_tensors(op, args, kwargs)
    if len(written) == 1 and is_view(written[0]) and isinstance(result, _torch.DTensorSpec):
        check_unchanged(op, written[0]._spec, result)


def _escapes_tail(op: Op) -> bool:
    """Torch tells in-place and out= ops by their names, and a custom handler comes first."""
    if not hasattr(op, "_schema") or not written_arguments(op):
        return False
    if handler := handler_of(op):
        return not handler.__module__.startswith(__name__.partition(".")[0])
    return not (op._schema.name.endswith("_") or "out" in op._schema.overload_name)


def _watched(op: Op) -> Handler:
    stock = handler_of(op)

    @untraced
    def handler(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        note_writes(op, args, kwargs)
        return (stock or run_stock)(op, args, kwargs)

    return handler
