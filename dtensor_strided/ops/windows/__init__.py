"""Ops that slide a window along a dim: a rank fetches its halo and runs torch's kernel."""

from ..._torch.patches import Handler, Op, Patches
from . import columns, composites, convolution, double_backward, pooling, resampling, stft


def handlers() -> dict[Op, Handler]:
    families = convolution, pooling, resampling, columns, stft, composites
    return {op: handler for family in families for op, handler in family.handlers().items()}


def install(patches: Patches) -> None:
    for part in (composites, double_backward, stft):
        part.install(patches)
