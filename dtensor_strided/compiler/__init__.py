"""Makes `torch.compile` agree with eager on DTensor views."""

from ..patching import Patches
from . import collectives, graphs, guards, tied_inputs, twins


def install(patches: Patches) -> None:
    twins.install(patches)
    guards.install(patches)
    tied_inputs.install(patches)
    graphs.install(patches)
    collectives.install(patches)
