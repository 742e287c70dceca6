"""How to shard a view: so that it stays on its ranks if it can, and moves little if not."""

from collections.abc import Iterator
from itertools import islice
from math import prod

from ..layout import Layout
from .locality import is_in_place
from .ownership import Cut, Sharding, divides_evenly
from .request import Sharded, view_request

_MOST_CANDIDATES = 512


def local_sharding(root: Sharded, target: Layout) -> Sharding | None:
    """A sharding of `target`, over the mesh dims that shard `root`, that moves no element."""
    if target.ndim == 0 or target.is_empty:
        candidates = iter([nearest_sharding(root, target)])
    else:
        cuts = sorted(root.sharding.cuts)
        choices = islice(_choices(root, target, cuts, ()), _MOST_CANDIDATES)
        candidates = (Sharding(root.sharding.mesh, choice) for choice in choices)
    usable = (Sharded(target, s) for s in candidates if is_unambiguous(s, target))
    return next((view.sharding for view in usable if is_in_place(view_request(root, view))), None)


def nearest_sharding(root: Sharded, target: Layout) -> Sharding:
    """Cuts `target` along the dims that travel furthest along the root's sharded dims."""
    mesh = root.sharding.mesh
    if all(n == 1 for n in target.size):
        return Sharding(mesh, ())
    cuts = [
        cut._replace(dim=_ranked_dims(root.layout, cut.dim, target)[0])
        for cut in sorted(root.sharding.cuts)
    ]
    return Sharding(mesh, tuple(_with_sound_factor(cut, cuts, mesh, target) for cut in cuts))


def is_unambiguous(sharding: Sharding, target: Layout) -> bool:
    """Torch's own ops disagree on what most uneven cuts with split factors mean."""
    for dim in sharding.cut_dims:
        cuts, n = sharding.cuts_of(dim), target.size[dim]
        if len(cuts) == 1 and n % cuts[0].split_factor == 0:
            continue
        sound = all(_with_sound_factor(c, cuts, sharding.mesh, target) == c for c in cuts)
        if not (sound or divides_evenly(sharding, dim, n)):
            return False
    return True


def _with_sound_factor(cut: Cut, cuts: list[Cut], mesh: tuple[int, ...], target: Layout) -> Cut:
    """Keeps a split factor only where it means "cut after the later mesh dims", as in FSDP2."""
    later = prod(mesh[c.mesh_dim] for c in cuts if c.dim == cut.dim and c.mesh_dim > cut.mesh_dim)
    sound = cut.split_factor == later and target.size[cut.dim] % later == 0
    return cut if sound else cut._replace(split_factor=1)


def _travel(root: Layout, dim: int, size: int, stride: int) -> int:
    """How many addresses a view dim covers along `dim` of the root."""
    return (size - 1) * (stride % (root.size[dim] * root.stride[dim])) if root.size[dim] > 1 else 0


def _ranked_dims(root: Layout, dim: int, target: Layout) -> list[int]:
    def merit(j: int) -> tuple[int, ...]:
        size, stride = target.dims[j]
        travel = 0 if root.is_empty or size == 0 else _travel(root, dim, size, stride)
        return size != 1, travel // max(root.stride[dim], 1), stride > 0, size

    return sorted(range(target.ndim), key=merit, reverse=True)


def _choices(
    root: Sharded, target: Layout, cuts: list[Cut], chosen: tuple[Cut, ...]
) -> Iterator[tuple[Cut, ...]]:
    if len(chosen) == len(cuts):
        yield chosen
        return
    mesh_dim, dim, factor = cuts[len(chosen)]
    layout, mesh = root.layout, root.sharding.mesh
    ranked = _ranked_dims(layout, dim, target)
    spare = next((j for j in ranked if target.size[j] == 1), None)
    for j in ranked:
        size, stride = target.dims[j]
        # A dim that never leaves its rank can be cut only if the cut leaves the other ranks empty.
        lonely = j == spare or any(cut.dim == j for cut in chosen) or mesh[mesh_dim] == 1
        if not _travel(layout, dim, size, stride):
            factors = [1] * lonely
        else:
            period = layout.size[dim] * layout.stride[dim]
            turns = -(-size * (stride % period) * factor // period)
            earlier = prod(mesh[cut.mesh_dim] for cut in chosen if cut.dim == j)
            factors = [1, factor, turns, -(-turns // earlier)]
            if factor > 1:
                factors.reverse()
        for split_factor in dict.fromkeys(factors):
            yield from _choices(root, target, cuts, (*chosen, Cut(mesh_dim, j, split_factor)))
