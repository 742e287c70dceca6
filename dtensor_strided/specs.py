"""Translates between torch's DTensorSpec and the integers that `sharding` plans with."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from . import _torch
from .errors import StridedError
from .sharding.layout import Layout
from .sharding.ownership import Coordinate, Cut, Sharding
from .sharding.request import Sharded

Spec = Any  # a DTensorSpec
Placements = tuple[Placement, ...]


def shard_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _torch.StridedShard) else None


def shard(dim: int, split_factor: int = 1) -> Placement:
    return Shard(dim) if split_factor == 1 else _torch.StridedShard(dim, split_factor=split_factor)


def moved(placement: Placement, dim: int) -> Placement:
    """The same kind of shard on another dim."""
    return shard(dim, getattr(placement, "split_factor", 1))


def layout_in(spec: Spec, offset: int = 0) -> Layout:
    return Layout(tuple(spec.tensor_meta.shape), tuple(spec.tensor_meta.stride), offset)


def sharded(spec: Spec, offset: int = 0) -> Sharded:
    return Sharded(concrete(layout_in(spec, offset)), sharding_of(spec))


def sharding_of(spec: Spec) -> Sharding:
    cuts = {}
    for mesh_dim, placement in enumerate(spec.placements):
        if (dim := shard_dim(placement)) is not None:
            cuts[mesh_dim] = Cut(mesh_dim, dim, int(getattr(placement, "split_factor", 1)))
        elif not (placement.is_replicate() or placement.is_partial()):
            raise StridedError(f"views across the placement {placement} are not supported")
    order = spec.shard_order
    if any(cut.split_factor > 1 for cut in cuts.values()):
        # FSDP2 means a split factor as an order of cuts. That differs only if it is uneven.
        uneven = any(spec.shape[cut.dim] % cut.split_factor for cut in cuts.values())
        as_order = uneven and spec.use_strided_shard_as_shard_order
        order = as_order and _torch.decode_shard_order(spec.placements, spec.mesh)
    mesh = tuple(real_mesh(spec).shape)
    if order:
        return Sharding(mesh, tuple(Cut(m, dim) for dim, mesh_dims in order for m in mesh_dims))
    return Sharding(mesh, tuple(cuts.values()))


def placements_for(sharding: Sharding, source: Placements) -> Placements:
    """`sharding` as placements. Mesh dims that do not shard the source stay as they are."""
    cuts = {cut.mesh_dim: shard(cut.dim, cut.split_factor) for cut in sharding.cuts}
    return tuple(
        cuts.get(mesh_dim, p if shard_dim(p) is None else Replicate())
        for mesh_dim, p in enumerate(source)
    )


def window_placements(base: Placements, wanted: Placements) -> Placements:
    """The nearest to `wanted` that a window can have: it is Partial exactly where its base is."""
    return tuple(
        p if p.is_partial() else Replicate() if q.is_partial() else q
        for p, q in zip(base, wanted, strict=True)
    )


def make_spec(mesh: DeviceMesh, placements: Placements, layout: Layout, dtype: torch.dtype) -> Spec:
    strided = any(isinstance(p, _torch.StridedShard) for p in placements)
    return _torch.DTensorSpec(
        mesh,
        tuple(placements),
        _torch.TensorMeta(torch.Size(layout.size), layout.stride, dtype),
        use_strided_shard_as_shard_order=(
            strided and _torch.decode_shard_order(placements, mesh) is not None
        ),
    )


def changed(spec: Spec, **fields: Any) -> Spec:
    """A copy of `spec` with other fields, made without its slow checks."""
    copy = object.__new__(_torch.DTensorSpec)
    vars(copy).update(vars(spec), _hash=None, **fields)
    return copy


def with_layout(spec: Spec, layout: Layout, dtype: torch.dtype | None = None) -> Spec:
    dtype = dtype or spec.tensor_meta.dtype
    return changed(
        spec, tensor_meta=_torch.TensorMeta(torch.Size(layout.size), layout.stride, dtype)
    )


def with_placements(spec: Spec, placements: Sequence[Placement]) -> Spec:
    if tuple(placements) == spec.placements:
        return spec
    return make_spec(spec.mesh, tuple(placements), layout_in(spec), spec.tensor_meta.dtype)


def real_mesh(spec: Spec) -> DeviceMesh:
    return _torch.unwrap_fake_object(spec.mesh)


def in_mesh(spec: Spec) -> bool:
    """Unlike `coordinate`, this needs no plan for each rank."""
    return _torch.is_in_mesh(real_mesh(spec))


def rank_is_symbolic() -> bool:
    """Whether one program stands for many ranks, so that no plan may depend on the rank."""
    simulator = sys.modules.get("torch.distributed._local_tensor")
    if simulator and simulator.local_tensor_mode():
        return True
    return _torch.is_tracing() and compiles_on_one_rank()


def compiles_on_one_rank() -> bool:
    moved_here = hasattr(torch.compiler.config, "compile_on_one_rank")
    return (torch.compiler.config if moved_here else _torch.distributed_config).compile_on_one_rank


def coordinate(spec: Spec) -> Coordinate | None:
    """This rank's place in the mesh, or None outside it."""
    if rank_is_symbolic():
        raise StridedError(
            "this view needs a plan for each rank, which LocalTensorMode and "
            "compile_on_one_rank cannot run"
        )
    found = real_mesh(spec).get_coordinate()
    return None if found is None else tuple(found)


def is_symbolic(*values: Any) -> bool:
    return any(
        is_symbolic(*v) if isinstance(v, list | tuple) else isinstance(v, torch.SymInt)
        for v in values
    )


def concrete(value: Any) -> Any:
    """Nested integers with each symbol fixed at its value, which compile then guards."""
    if isinstance(value, Layout):
        return Layout(*map(concrete, value))
    if isinstance(value, list | tuple):
        return tuple(map(concrete, value))
    return int(value) if isinstance(value, torch.SymInt) else value
