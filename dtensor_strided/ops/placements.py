"""The one place that chooses how views, their gradients and resized copies are placed."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch.distributed.tensor import Replicate
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch.patches import Op
from ..runtime import specs
from ..runtime.specs import Placements, moved, shard_dim
from ..settings import settings
from ..sharding.layout import Layout
from ..sharding.plan.following import following_sharding, unambiguous
from ..sharding.plan.ownership import Cut, Sharding
from ..sharding.plan.request import Sharded
from ..sharding.plan.strategy import local_sharding, nearest_sharding

aten = torch.ops.aten

_UNFOLD = aten.unfold.default


def view_placements(
    op: Op,
    source: Sharded,
    placements: Placements,
    targets: Sequence[Layout],
    usual: Sequence[Placements] | None,
    usual_is_local: bool,
) -> Sequence[Placements]:
    """For the results of an ordinary view op, which lie at `targets` in its dense `source`.

    `usual` are the placements that torch would give them, unless it refuses the op.
    """
    now = settings()
    if now.domain_parallel and source.sharding.cuts:
        chosen = [
            # The dim that `unfold` adds is inside one window, however far that reaches.
            _following(source, target, placements, range(target.ndim - (op is _UNFOLD)), offered)
            for target, offered in zip(targets, usual or repeat(None), strict=False)
        ]
        return usual if usual == chosen else chosen
    if usual is not None and (usual_is_local or not (now.keep_sharded or now.domain_parallel)):
        return usual
    return [own_placements(source, target, placements) for target in targets]


def own_placements(root: Sharded, target: Layout, placements: Placements) -> Placements:
    """Below `domain_parallel`: sharded if any dim can be, and local if any placement is."""
    if settings().domain_parallel:
        return _following(root, target, placements, range(target.ndim), None)
    return _cut_as(local_sharding(root, target) or nearest_sharding(root, target), placements)


def resized_placements(
    placements: Placements, mesh: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> Placements:
    """For a new tensor of size `after`: each shard stays on its dim, if that has rows enough."""
    rows, cuts = list(after), []
    for mesh_dim, placement in enumerate(placements):
        if (dim := shard_dim(placement)) is None:
            continue
        if before[dim] == after[dim]:
            cuts.append(Cut(mesh_dim, dim, getattr(placement, "split_factor", 1)))
        elif rows[dim] >= mesh[mesh_dim]:
            cuts.append(Cut(mesh_dim, dim))
            rows[dim] //= mesh[mesh_dim]
    sharding = unambiguous(Sharding(tuple(mesh), tuple(cuts)), Layout.contiguous(after))
    return _cut_as(sharding, placements)


def _following(
    root: Sharded,
    target: Layout,
    placements: Placements,
    dims: Sequence[int],
    usual: Placements | None,
) -> Placements:
    """Each shard stays on the dim that it was on. Of the ways to cut that, a local one is best."""
    following = following_sharding(root, target, dims)
    wanted = {cut.mesh_dim: cut.dim for cut in following.cuts}
    # Addresses do not show where a dim with one index went, so any answer will do for those.
    judged = [cut.mesh_dim for cut in root.sharding.cuts if root.layout.size[cut.dim] > 1]

    def follows(choice: Placements) -> bool:
        return all(shard_dim(choice[mesh_dim]) == wanted.get(mesh_dim) for mesh_dim in judged)

    if usual is not None and follows(usual):
        return usual
    if len(wanted) == len(judged) and (local := local_sharding(root, target)):
        following = local if follows(_cut_as(local, placements)) else following
    return _cut_as(following, placements)


def _cut_as(sharding: Sharding, placements: Placements) -> Placements:
    """`placements`, with the cuts of `sharding` in place of their shards."""
    cuts = {cut.mesh_dim: specs.shard(cut.dim, cut.split_factor) for cut in sharding.cuts}
    return tuple(
        cuts.get(mesh_dim, p if shard_dim(p) is None else Replicate())
        for mesh_dim, p in enumerate(placements)
    )


def window_placements(base: Placements, wanted: Placements) -> Placements:
    """The nearest to `wanted` that a window can have: it is Partial exactly where its base is."""
    return tuple(
        p if p.is_partial() else Replicate() if q.is_partial() else q
        for p, q in zip(base, wanted, strict=True)
    )


def gradient_placements(source: Placements, grad: Placements) -> Placements:
    """Sharded as the source is, and Partial where the source is not sharded and `grad` is so."""
    return tuple(
        p if shard_dim(p) is not None else g if g.is_partial() else Replicate()
        for p, g in zip(source, grad, strict=True)
    )


def passing_dims(
    op: Op, size: Sequence[int], result_size: Sequence[int], args: Sequence[Any]
) -> dict[int, int]:
    """Maps the dims that `slice`, `select`, `diagonal` or `unfold` takes whole to result dims."""
    ndim = len(size)
    if op is aten.diagonal.default:
        named = (*args, *(0, 0, 1)[len(args) :])[1:]
    else:
        named = tuple(args[:1]) or (0,)
    touched = {dim % max(ndim, 1) for dim in named}
    if op is aten.slice.Tensor:
        touched = {d for d in touched if not statically_known_true(size[d] == result_size[d])}
    kept = [dim for dim in range(ndim) if dim not in touched]
    if op in (aten.select.int, aten.diagonal.default):
        return {dim: at for at, dim in enumerate(kept)}
    return {dim: dim for dim in kept}


def map_placements(placements: Placements, dims: dict[int, int]) -> Placements:
    """`placements` after a map of dims. A shard of a dim that is not in it is gathered."""
    return tuple(
        p if (dim := shard_dim(p)) is None else moved(p, dims[dim]) if dim in dims else Replicate()
        for p in placements
    )


def all_pass(placements: Placements, dims: dict[int, int]) -> bool:
    return all(shard_dim(p) in (None, *dims) for p in placements)
