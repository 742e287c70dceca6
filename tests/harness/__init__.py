"""Runs tests on real ranks. docs/testing.md shows how to use it."""

import pytest

from .collectives import Collectives
from .compare import assert_same
from .scripts import torchrun

__all__ = ["Collectives", "assert_same", "on_ranks", "torchrun"]


def on_ranks(*sizes, timeout=None):
    """Make one case per world size, whose body runs on every rank within `timeout` seconds."""
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise TypeError("on_ranks takes world sizes, as in @on_ranks(2, 4)")
    return pytest.mark.on_ranks(*sizes, timeout=timeout)
