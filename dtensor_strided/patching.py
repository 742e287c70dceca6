"""Changes to torch that can all be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, TypeVar

import torch

from . import _torch

Op = Any  # an OpOverload
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_ABSENT: Any = object()
_AUTOGRAD_KEYS = [f"Autograd{backend}" for backend in ("CPU", "CUDA", "XPU", "Meta", "PrivateUse1")]


class Patches(ExitStack):
    """Each method makes one change, and `close()` undoes them all."""

    def set(self, holder: Any, name: str, value: Any) -> None:
        previous = vars(holder).get(name, _ABSENT)
        setattr(holder, name, value)
        if previous is _ABSENT:
            self.callback(delattr, holder, name)
        else:
            self.callback(setattr, holder, name, previous)

    def wrap(self, hook: str | tuple[Any, str], replacement: Callable[..., Any]) -> None:
        """Replaces a function by `replacement`, which gets the original as its first argument."""
        holder, name = _torch.owner(hook) if isinstance(hook, str) else hook
        original = getattr(holder, name)

        @untraced
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        static = isinstance(vars(holder).get(name), staticmethod)
        self.set(holder, name, staticmethod(wrapper) if static else wrapper)

    def handle(self, handlers: dict[Op, Handler]) -> None:
        """Serves ops on DTensors."""
        stock = {op: _torch.context_parallel_handlers.get(op) for op in handlers}
        _update_handlers(handlers)
        self.callback(_update_handlers, stock)

    def override_autograd(self, op: Op, kernel: Callable[..., Any]) -> None:
        """Runs ``kernel(stock, keyset, *args)`` in place of an op's autograd kernel."""
        library = torch.library.Library("aten", "IMPL")
        self.callback(_torch.destroy_library, library)
        for key in _AUTOGRAD_KEYS:
            stock = torch.library.get_kernel(op, key).call_boxed
            library.impl(op, functools.partial(kernel, stock), key, with_keyset=True)


def untraced(function: _Function) -> _Function:
    """Keeps dynamo out of a function that torch calls back, at no cost per call."""
    frames = _torch.eval_frame
    assert isinstance(function, FunctionType)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def handler_tables() -> tuple[dict[Op, Handler], dict[Op, Handler]]:
    """The table in force, and the one that context parallel restores when it is left."""
    return getattr(*_torch.owner("handlers")), _torch.context_parallel_handlers


def handler_of(op: Op) -> Handler | None:
    return handler_tables()[0].get(op)


def _update_handlers(handlers: dict[Op, Any]) -> None:
    for table in handler_tables():
        for op, handler in handlers.items():
            if handler is None:
                table.pop(op, None)
            else:
                table[op] = handler
