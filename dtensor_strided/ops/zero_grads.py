"""Gradient formulas fill in plain zeros for what has no gradient, which DTensor then refuses."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from .._torch.core import _current_autograd_node
from ..runtime.layouts import layout_of
from ..runtime.specs import make_spec
from ..tensor.wrapper import wrap

_SPLITS = ("Split", "SplitWithSizes", "Unbind")
_SCATTERS = ("SliceScatter", "SelectScatter", "DiagonalScatter")
_NODES = {f"{name}Backward0" for name in _SPLITS + _SCATTERS}


def makes_plain_zeros() -> bool:
    node = _current_autograd_node()
    return node is not None and node.name() in _NODES


def replicated(plain: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    return wrap(plain, make_spec(mesh, (Replicate(),) * mesh.ndim, layout_of(plain), plain.dtype))
