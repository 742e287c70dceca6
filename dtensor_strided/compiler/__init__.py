"""Makes `torch.compile` agree with eager on DTensor views."""

from ..patching import Patches
from . import collectives, graphs, guards, tangents, twins


def install(patches: Patches) -> None:
    twins.install(patches)
    guards.install(patches)
    tangents.install(patches)
    graphs.install(patches)
    collectives.install(patches)
