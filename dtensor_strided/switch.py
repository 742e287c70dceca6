"""Turning the package on and off."""

import threading
from contextlib import ExitStack
from typing import get_args

import torch

from . import _torch
from .errors import StridedError
from .settings import Communication, Settings, state

_lock = threading.RLock()
_installed = ExitStack()


class Restorer:
    """What `enable()` returns. As a context manager it restores, on exit, what held before."""

    def __init__(self, previous: Settings | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch_to(self._previous)


def enable(
    communication: Communication = "allow", keep_sharded: bool = False, plain_tensors: bool = False
) -> Restorer:
    """Makes every view of a DTensor behave as it would on one device. Call it on every rank.

    Args:
        communication: whether a view that must move elements between ranks is allowed, warns
            once per call site, or raises a `StridedError`.
        keep_sharded: keep slices of a sharded dim sharded, where torch replicates them.
        plain_tensors: also mend torch's `as_strided` faults on ordinary tensors.
    """
    if communication not in get_args(Communication):
        raise ValueError(f"communication must be in {get_args(Communication)}: {communication!r}")
    with _lock:
        restorer = Restorer(state.current)
        _switch_to(Settings(communication, bool(keep_sharded), bool(plain_tensors)))
    return restorer


def disable() -> None:
    """Leaves torch exactly as it was before `enable()`."""
    _switch_to(None)


def is_enabled() -> bool:
    return state.current is not None


def _switch_to(wanted: Settings | None) -> None:
    with _lock:
        if state.current is None and wanted is not None:
            _install()
        elif state.current is not None and wanted is None:
            _installed.close()
            state.interruptions += 1
        state.current = wanted


def _install() -> None:
    if absent := _torch.missing():
        raise StridedError(
            f"dtensor_strided needs {', '.join(absent)}, which torch {torch.__version__} lacks"
        )
    # These import what was just checked.
    from . import attention, compiler, debugging, losses, roots, subclasses, ties, views
    from .patching import Patches

    with Patches() as patches:
        for part in (roots, views, ties, losses, compiler, attention, subclasses, debugging):
            part.install(patches)
        _installed.push(patches.pop_all())
