"""Refuses what torch's kernel would, on every rank and before anything is sent.

Statistics that span ranks never reach that kernel, and neither does a rank with no elements.
"""

from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..._torch.patches import Op
from ...runtime.cache import cached, frozen
from ...runtime.tracing import unobserved


class _StandIn(NamedTuple):
    ndim: int
    dtype: torch.dtype


def rehearse(op: Op, source: DTensor, *args: Any, **kwargs: Any) -> None:
    """Runs the real kernel with one element in each tensor, since meta kernels take any dtype."""
    described = tuple(
        _StandIn(arg.ndim, arg.dtype) if isinstance(arg, torch.Tensor) else frozen(arg)
        for arg in (source, *args)
    )
    _run(op, source.device_mesh.device_type, described, frozen(list(kwargs.items())))


@cached
def _run(op: Op, device: str, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> None:
    if not (hasattr(torch, device) and getattr(torch, device).is_available()):  # tensors are fake
        return

    def tensor(arg: _StandIn) -> torch.Tensor:
        return torch.zeros([1] * arg.ndim, dtype=arg.dtype, device=device)

    with unobserved():
        op(*(tensor(arg) if isinstance(arg, _StandIn) else arg for arg in args), **dict(kwargs))
