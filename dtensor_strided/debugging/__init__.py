"""Fits views to the dispatch modes that watch a program: the debug modes, and checkpointing."""

from ..patching import Patches
from . import checkpointing, traces


def install(patches: Patches) -> None:
    traces.install(patches)
    checkpointing.install(patches)
