"""Runs a call as if its tensors had no `__torch_function__`, but not the calls that it makes."""

import threading
from collections.abc import Callable
from typing import Any

from torch.overrides import redispatch_function

from .._torch.core import DisableTorchFunctionSubclass
from .._torch.patches import untraced


class _Running(threading.local):
    calls: tuple[tuple[Callable[..., Any], int | None], ...] = ()


_running = _Running()


@untraced
def pass_through(
    func: Callable[..., Any], types: tuple[type, ...], args: Any, kwargs: dict[str, Any]
) -> Any:
    call, outer = (func, id(args[0]) if args else None), _running.calls
    if call in outer:  # Some ask twice, such as indexing and a method that calls `super()`.
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    _running.calls = (*outer, call)
    try:
        return redispatch_function(func, types, args, kwargs)
    finally:
        _running.calls = outer
