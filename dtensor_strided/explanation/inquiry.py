"""Asks the planner that serves `as_strided`, and gathers the facts about its answer."""

from collections.abc import Sequence
from itertools import product
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import _torch, specs
from ..arguments import checked_request
from ..exchange.parcels import contents
from ..exchange.policy import received_counts, remedy
from ..exchange.transport import is_direct
from ..layouts import layout_of
from ..roots import Root, root_of, stored_local, wrap
from ..settings import state
from ..sharding.layout import Layout
from ..sharding.request import Request, Sharded
from ..sharding.solver import solve
from ..sharding.strategy import local_sharding
from ..sharding.transfer import plan_transfer
from ..specs import Placements
from ..ties.kinds import Exchange, crossed_mesh_dims
from ..views.routes import stand_in
from ..views.strided import plan_strided
from .report import Crossing, Explanation, Placed


def inquire(
    source: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> Explanation:
    if not isinstance(source, DTensor):
        raise TypeError(f"explain takes a DTensor, not {type(source).__name__}")
    # A tied view's __torch_function__ may refresh it, and a mode has nothing to see here.
    with _torch.no_torch_function(), _torch.no_modes():
        if state.current is None and "_strided_root" not in vars(source):
            source = wrap(stored_local(source), source._spec)  # at offset 0, as enable() puts it
        offset = layout_of(source).offset if offset is None else offset
        return _explanation(source, checked_request(size, stride, offset, source.element_size()))


def described(
    shape: Sequence[int], mesh_shape: Sequence[int], placements: Placements, dtype: torch.dtype
) -> DTensor:
    """Rank 0's part of a contiguous DTensor, with no values and no process group."""
    ranks = torch.arange(prod(mesh_shape)).view(tuple(mesh_shape))
    mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)
    spec = specs.make_spec(mesh, placements, Layout.contiguous(shape), dtype)
    local_size = specs.sharding_of(spec).local_size(shape, (0,) * len(mesh_shape))
    return wrap(torch.empty(local_size, dtype=dtype, device="meta"), spec)


def _explanation(source: DTensor, target: Layout) -> Explanation:
    own, root = Placed(layout_of(source), source.placements), root_of(source)
    if is_alias := target == own.layout:
        base = stand_in(source, Layout.contiguous(target.size))
        whole = specs.sharded(base.spec)
        request, placements = Request(whole, whole), source.placements
    else:
        base, wanted = plan_strided(source, target)
        request, placements = wanted.route.request, wanted.spec.placements
    # A stand-in has the source's local tensor, under a spec of its own.
    from_source = base.local is stored_local(source) and base.spec is not root.spec
    mesh, itemsize = specs.real_mesh(source._spec), source.element_size()
    mesh_dims = crossed_mesh_dims(request)[0]
    requests = [request, *_refreshed_first(base)] if mesh_dims else [request]
    received = zip(*(_received(item, mesh) for item in requests), strict=True)
    return Explanation(
        kind="alias" if is_alias else "exchange" if mesh_dims else "local view",
        chain=_chain(own.layout, root.layout, target),
        source=own,
        base=own if from_source else Placed(root.layout, root.spec.placements),
        result=Placed(target, placements),
        mesh_shape=request.mesh,
        ranks=tuple(mesh.mesh.flatten().tolist()),
        received_bytes=tuple(sum(counts) * itemsize for counts in received),
        gather_bytes=tuple(count * itemsize for count in _missing(request.root)),
        forced_by=tuple(
            Crossing(cut.dim, cut.mesh_dim)
            for cut in sorted(request.root.sharding.cuts)
            if cut.mesh_dim in mesh_dims
        ),
        remedy=_remedy(request, mesh_dims, base) if mesh_dims else None,
        out_of_date=base.tie is not None and base.tie.needs_collective,
        _request=request,
    )


def _chain(source: Layout, base: Layout, target: Layout) -> str | None:
    for name, start in (("x", source), ("base", base)):
        if (chain := solve(start, target)) is not None:
            return name + "".join(map(str, chain))
    return None


def _refreshed_first(base: Root) -> list[Request]:
    """The exchanges that bring `base` up to date, if it is itself a copy."""
    ties = base.tie.lineage() if base.tie else ()
    return [tie._request for tie in ties if isinstance(tie, Exchange) and not tie.is_current]


def _received(request: Request, mesh: DeviceMesh) -> list[int]:
    mesh_dims = crossed_mesh_dims(request)[0]
    if not mesh_dims or not dist.is_initialized() or is_direct(mesh, mesh_dims):
        return received_counts(request, mesh_dims)
    # No group spans these dims, so a parcel is relayed along one after another.
    counts = dict.fromkeys(product(*map(range, request.mesh)), 0)
    for viewer in counts:
        for parcel in plan_transfer(request, mesh_dims, viewer).as_viewer:
            size, at = contents(request, parcel).count, list(parcel.owner)
            for m in mesh_dims:
                if at[m] != viewer[m]:
                    at[m] = viewer[m]
                    counts[tuple(at)] += size
    return list(counts.values())


def _missing(tensor: Sharded) -> list[int]:
    """How many elements each rank lacks of the whole."""
    layout, sharding = tensor
    coordinates = product(*map(range, sharding.mesh))
    return [layout.numel - prod(sharding.local_size(layout.size, me)) for me in coordinates]


def _remedy(request: Request, mesh_dims: tuple[int, ...], base: Root) -> Placements:
    def is_local(placements: Placements) -> bool:
        moved = specs.sharded(specs.with_placements(base.spec, placements), base.offset)
        return local_sharding(moved, request.view.layout) is not None

    return remedy(request, mesh_dims, base.spec.placements, is_local)
