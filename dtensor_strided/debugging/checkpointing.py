"""Keeps the upkeep of ties out of sight of selective activation checkpointing.

Checkpointing pairs the n-th call of an op in the recomputation with its n-th call in the forward
pass. A tie copies only when it is out of date, which it may be in one pass and not in the other.
If those copies were counted, a later op would be handed the saved result of a different one.
"""

from collections.abc import Callable
from typing import Any

from .. import _torch
from ..patching import Patches, untraced
from ..ties.kinds import Exchange, Reduction


def install(patches: Patches) -> None:
    for kind in (Exchange, Reduction):
        patches.set(kind, "fill", staticmethod(_uncounted(kind.fill)))
        patches.set(kind, "push", _uncounted(kind.push))


def _uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
    counting = _torch.SavingMode, _torch.ReplayingMode

    @untraced
    def run(*args: Any) -> Any:
        stack = _torch.mode_stack()
        lowest = next((at for at, mode in enumerate(stack) if isinstance(mode, counting)), None)
        if lowest is None:
            return function(*args)
        modes = stack[lowest:]
        others = [mode for mode in modes if not isinstance(mode, counting)]
        _replace_top(modes, others)
        try:
            return function(*args)
        finally:
            _replace_top(others, modes)

    return run


def _replace_top(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        _torch.pop_mode()
    for mode in new:
        _torch.push_mode(mode)
