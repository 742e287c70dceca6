"""Shows views in DebugMode and CommDebugMode. Only the modes change, so they alone pay."""

import threading
from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from .. import _torch
from ..patching import Op, Patches, handler_of
from ..ties.tensor import TiedDTensor


class _Open(threading.local):
    """The DTensor ops that are being run for a DebugMode, innermost last."""

    calls: tuple[tuple[Any, Op], ...] = ()


_open = _Open()


def install(patches: Patches) -> None:
    patches.wrap("debug_dispatch", _trace)
    patches.wrap("comm_debug_dispatch", _count)


def _count(stock: Any, mode: Any, op: Op, types: Sequence[type], *call: Any, **named: Any) -> Any:
    return stock(mode, op, _untied(types), *call, **named)


def _untied(types: Sequence[type]) -> Sequence[type]:
    """Both modes step aside for DTensor itself, and would miss all that its subclass sends."""
    return tuple(DTensor if cls is TiedDTensor else cls for cls in types)


def _trace(
    stock: Any,
    mode: Any,
    op: Op,
    types: Sequence[type],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Runs an op that has a handler from inside the mode, so that its result can be recorded."""
    outer = [running for owner, running in _open.calls if owner is mode]
    handled = TiedDTensor in types or handler_of(op) is not None
    if DTensor not in _untied(types) or not (handled or outer):
        return stock(mode, op, types, args, kwargs)
    if outer and outer[-1] is op:  # on its way to the handler
        return NotImplemented
    depth, calls, start = mode.call_depth, _open.calls, len(mode.operators)
    try:
        mode.call_depth, _open.calls = depth + bool(outer), (*calls, (mode, op))
        stock(mode, op, _untied(types), args, kwargs)  # records the call, and declines to run it
        result = _run_under(mode, op, args, kwargs or {})
        _record_result(mode, result, start)
        return result
    finally:
        mode.call_depth, _open.calls = depth, calls


def _run_under(mode: Any, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _torch.push_mode(mode)
    try:
        with _torch.no_subclass_torch_function():
            return op(*args, **kwargs)
    finally:
        _torch.pop_mode()


def _record_result(mode: Any, result: Any, start: int) -> None:
    if not any(isinstance(leaf, DTensor) for leaf in _torch.pytree.tree_leaves(result)):
        return
    # Torch's own rule may have served the op, and recorded the result before a write was sent.
    mode.operators[start:] = [
        call
        for call in mode.operators[start:]
        if not (isinstance(call, _torch.OutputRecord) and call.call_depth == mode.call_depth + 1)
    ]
    found = _torch.pytree.tree_map_only(DTensor, lambda tensor: tensor._spec, result)
    mode.record_output_placements(tuple(found) if isinstance(found, list) else found)
