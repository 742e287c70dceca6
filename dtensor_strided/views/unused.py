"""Gradient formulas fill in plain zeros for what has no gradient, which DTensor then refuses."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from .. import _torch
from ..fallbacks import run_stock
from ..layouts import layout_of
from ..patching import Op, Patches, handler_of, untraced
from ..roots import wrap
from ..specs import make_spec

aten = torch.ops.aten

_SPLITS = ("Split", "SplitWithSizes", "Unbind")
_SCATTERS = ("SliceScatter", "SelectScatter", "DiagonalScatter")
_NODES = {f"{name}Backward0" for name in _SPLITS + _SCATTERS}
_joins = Patches()


def install(patches: Patches) -> None:
    patches.push(_joins)


def expect_unused_pieces() -> None:
    """The gradient of a split is a `cat`. Programs that never need this leave `cat` alone."""
    if handler_of(aten.cat.default) is None:
        _joins.handle({aten.cat.default: _join, aten.stack.default: _join})


def makes_plain_zeros() -> bool:
    node = _torch.current_node()
    return node is not None and node.name() in _NODES


def replicated(plain: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    return wrap(plain, make_spec(mesh, (Replicate(),) * mesh.ndim, layout_of(plain), plain.dtype))


@untraced
def _join(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    if makes_plain_zeros():
        mesh = next(t.device_mesh for t in args[0] if isinstance(t, DTensor))
        args = ([t if isinstance(t, DTensor) else replicated(t, mesh) for t in args[0]], *args[1:])
    return run_stock(op, args, kwargs)
