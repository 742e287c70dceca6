"""Lets the user forbid, or be warned of, the communication that a view causes."""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from types import FrameType

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from .. import _torch
from ..errors import StridedError
from ..local import positions
from ..settings import settings
from ..sharding.layout import Layout
from ..sharding.overlap import overlaps
from ..sharding.ownership import Coordinate
from ..sharding.request import Request
from ..sharding.transfer import footprint_at, parcel, plan_transfer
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

    if getattr(_torch.explicit_redistribution, "_active", None):
        # Torch judges by the cost between two specs, and a gather is the nearest that it can name.
        dims = range(spec.mesh.ndim)
        crossed, gathered = (
            with_placements(spec, [p if m in mesh_dims else Replicate() for m in dims])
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
    if not mesh_dims or request.view.layout.is_empty:
        return [0] * prod(request.mesh)
    cutting = {m for _, sharding in request for m in sharding.cutting_mesh_dims}
    repeats = overlaps(request.view.layout)

    @cache
    def received(me: Coordinate) -> int:
        needed = footprint_at(request, me)
        if repeats and len(needed.blocks) > 1:  # only some parcels send a repeat once
            parcels = plan_transfer(request, mesh_dims, me).as_viewer
            return sum(contents(request, item).count for item in parcels if item.owner != me)
        # All that it needs, less what it has: asking each peer would be quadratic in the mesh.
        total = prod(needed.shape)
        if repeats and total:
            total = distinct(needed.blocks[0][1]._replace(offset=0))
        holding = request.holding(me)
        if not any(holding.may_meet(addresses) for _, addresses in needed.blocks):
            return total
        return total - contents(request, parcel(request, me, me)).count

    @cache
    def distinct(addresses: Layout) -> int:
        if not overlaps(addresses):
            return addresses.numel
        with _torch.no_modes():
            return len(positions(addresses, torch.device("cpu")).unique())

    indices = (range(n) if m in cutting else [0] * n for m, n in enumerate(request.mesh))
    return [received(me) for me in product(*indices)]


def remedy(
    request: Request,
    mesh_dims: tuple[int, ...],
    placements: Placements,
    is_local: Callable[[Placements], bool] | None = None,
) -> Placements:
    """Placements of the root under which the view stays on its ranks.

    Any op is local on a dim that it takes whole. A caller that knows the op can accept other dims
    too, with `is_local`.
    """
    root, taken = request.root.layout, {shard_dim(p) for p in placements}

    def replaced(other: Placement) -> Placements:
        return tuple(other if m in mesh_dims else p for m, p in enumerate(placements))

    dims = sorted((d for d, n in enumerate(root.size) if n > 1), key=lambda d: -root.size[d])
    whole = [d for d in dims if d not in taken and _is_taken_whole(*root.dims[d], request)]
    if is_local is None:
        return replaced(Shard(whole[0]) if whole else Replicate())
    candidates = [*(replaced(Shard(d)) for d in dict.fromkeys(whole + dims)), replaced(Replicate())]
    unsharded = tuple(p if shard_dim(p) is None else Replicate() for p in placements)
    return next(filter(is_local, candidates), unsharded)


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
