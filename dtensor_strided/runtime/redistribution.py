"""Places an operand's piece otherwise, by torch's own collectives."""

import torch
from torch.distributed.tensor import Replicate

from .._torch.core import redistribute_local_tensor
from . import specs
from .cache import recall, remember
from .specs import Spec
from .tracing import note_plan_by_rank, unobserved, without_new_symbols


def redistributed(local: torch.Tensor, spec: Spec, wanted: Spec) -> torch.Tensor:
    if wanted.is_sharded() and not has_sorted_mesh(spec):
        return _gather_and_cut(local, spec, wanted)
    if type(local) is torch.Tensor:
        return redistribute_local_tensor(local, spec, wanted)
    with without_new_symbols():  # Torch lists a strided shard's offsets, and uses none of them.
        return redistribute_local_tensor(local, spec, wanted)


def has_sorted_mesh(spec: Spec) -> bool:
    """Whether each rank's place in the mesh is its rank in the groups, which sort their ranks."""
    if specs.rank_is_symbolic() or not specs.in_mesh(spec):
        return True
    if (answer := recall(spec, has_sorted_mesh)) is None:
        with unobserved():
            ranks = specs.real_mesh(spec).mesh
            answer = all(bool((ranks.diff(dim=dim) > 0).all()) for dim in range(ranks.ndim))
        remember(spec, has_sorted_mesh, answer)
    return answer


def _gather_and_cut(local: torch.Tensor, spec: Spec, wanted: Spec) -> torch.Tensor:
    """Torch cuts a replica by place in the mesh, although it gathers shards by group rank."""
    uncut = [p if p.is_partial() else Replicate() for p in wanted.placements]
    local = redistribute_local_tensor(local, spec, specs.with_placements(spec, uncut))
    note_plan_by_rank()
    me, sharding = specs.coordinate(wanted), specs.sharding_of(wanted)
    assert me is not None
    piece = sharding.piece(specs.concrete(wanted.shape), me)
    for dim in sharding.cut_dims:
        runs = [
            local.narrow(dim, comb.start + tooth * comb.period, comb.length)
            for comb in piece[dim]
            for tooth in range(comb.teeth)
        ]
        local = torch.cat(runs or [local.narrow(dim, 0, 0)], dim)
    return local
