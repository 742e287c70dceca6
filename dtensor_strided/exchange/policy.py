"""Lets the user forbid, or be warned of, the communication that a view causes."""

import sys
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import FrameType

import torch
from torch.distributed.tensor import Replicate, Shard

from .. import _torch
from ..errors import StridedError
from ..settings import settings
from ..sharding.request import Request
from ..sharding.transfer import plan_transfer
from ..specs import Placements, Spec, shard_dim, with_placements
from .parcels import contents

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
_warned: set[tuple[str, int]] = set()


def permit(request: Request, mesh_dims: tuple[int, ...], spec: Spec) -> None:
    """Call before moving a request's elements over `mesh_dims`. `spec` is the root's."""
    if not mesh_dims:
        return

    def message() -> str:
        return _describe(request, mesh_dims, spec)

    # Torch judges by the cost between two specs, and a gather is the nearest that it can name.
    crossed, gathered = (
        with_placements(spec, [p if m in mesh_dims else Replicate() for m in range(spec.mesh.ndim)])
        for p in (Shard(0), Replicate())
    )
    _torch.observe_redistribution(crossed, gathered, _torch.LazyString(message))
    apply_policy(message)


def apply_policy(message: Callable[[], str]) -> None:
    policy = settings().communication
    if policy == "raise":
        raise StridedError(f'{message()} (communication="raise")')
    if policy == "warn":
        frame, depth = _call_site()
        if (site := (frame.f_code.co_filename, frame.f_lineno)) not in _warned:
            warnings.warn(message(), stacklevel=depth)
            _warned.add(site)


def forget_warnings() -> None:
    _warned.clear()


def received_counts(request: Request, mesh_dims: tuple[int, ...]) -> list[int]:
    """How many elements each rank's piece of the view shares with other ranks, in mesh order."""
    return [
        sum(
            contents(request, parcel).count
            for parcel in plan_transfer(request, mesh_dims, me).as_viewer
            if parcel.owner != me
        )
        for me in product(*map(range, request.mesh))
    ]


def remedy(request: Request, mesh_dims: tuple[int, ...], placements: Placements) -> Placements:
    """Placements of the root under which the view stays on its ranks."""
    root, target = request.root.layout, request.view.layout
    taken = {shard_dim(p) for p in placements}
    free = [
        dim
        for dim, (n, stride) in enumerate(root.dims)
        if n > 1 and dim not in taken and _is_taken_whole(n, stride, request)
    ]
    other = Shard(max(free, key=root.size.__getitem__)) if free and target.ndim else Replicate()
    return tuple(other if m in mesh_dims else p for m, p in enumerate(placements))


def _is_taken_whole(n: int, stride: int, request: Request) -> bool:
    dims, period = request.view.layout.dims, n * stride
    if (n, stride) not in dims:
        return False
    dims.remove((n, stride))
    start = (request.view.layout.offset - request.root.layout.offset) % period
    return start + sum((m - 1) * (s % period) for m, s in dims) < stride


def _describe(request: Request, mesh_dims: tuple[int, ...], spec: Spec) -> str:
    total = sum(received_counts(request, mesh_dims)) * spec.tensor_meta.dtype.itemsize
    names = spec.mesh.mesh_dim_names
    crossings = []
    for m in mesh_dims:
        dim, name = shard_dim(spec.placements[m]), f" ({names[m]!r})" if names else ""
        what = "is replicated" if dim is None else f"has dim {dim} sharded"
        crossings.append(f"{what} over mesh dim {m}{name}")
    placements = ", ".join(map(repr, remedy(request, mesh_dims, spec.placements)))
    return (
        f"A view of size {request.view.layout.size} moves {total} bytes between ranks, because "
        f"its base of size {request.root.layout.size} {' and '.join(crossings)}. "
        f"It would be local after base.redistribute(placements=[{placements}])."
    )


def _call_site() -> tuple[FrameType, int]:
    """The nearest frame outside torch and this package, and its `stacklevel` for the caller."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return frame, depth
