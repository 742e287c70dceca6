"""Keeps a view whose elements were copied from other ranks in step with its base."""

from ..exchange.policy import forget_warnings
from ..patching import Patches
from . import fills, integration, writes


def install(patches: Patches) -> None:
    fills.install(patches)
    writes.install(patches)
    integration.install(patches)
    patches.callback(forget_warnings)
