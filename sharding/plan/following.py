"""Shards a view along the dims that its source's sharded dims have become."""

from collections.abc import Iterable

from ..layout import Layout
from .ownership import Cut, Sharding
from .request import Sharded
from .strategy import is_unambiguous


def following_sharding(root: Sharded, target: Layout, dims: Iterable[int]) -> Sharding:
    """Each cut goes to that of `dims` which travels furthest along the dim that it was on.

    A cut is dropped if no dim travels there, or if that one has fewer rows than ranks.

    >>> root = Sharded(Layout.contiguous((2, 7)), Sharding((3,), (Cut(0, dim=1),)))
    >>> following_sharding(root, Layout.contiguous((14,)), [0]).cuts
    (Cut(mesh_dim=0, dim=0, split_factor=2),)
    >>> following_sharding(root, Layout((2, 2), (7, 1)), [0, 1]).cuts
    ()
    """
    mesh, rows, cuts = root.sharding.mesh, list(target.size), []
    dims = [dim for dim in dims if target.size[dim] != 1]
    for cut in sorted(root.sharding.cuts):
        n, unit = root.layout.dims[cut.dim]
        # The addresses after which the pattern of owners starts again.
        period = n * unit // (cut.split_factor if n % cut.split_factor == 0 else 1)
        if period == 0:
            continue
        travel = {dim: (target.size[dim] - 1) * (target.stride[dim] % period) for dim in dims}
        if max(travel.values(), default=0) < unit:
            continue
        dim = max(travel, key=travel.__getitem__)
        size, stride = target.dims[dim]
        turns, rest = divmod(size * (stride % period), period)
        factor = 1 if rest or size % turns else turns
        if (size, stride) == (n, unit) or rows[dim] >= factor * mesh[cut.mesh_dim]:
            cuts.append(Cut(cut.mesh_dim, dim, factor))
            rows[dim] //= mesh[cut.mesh_dim]
    return unambiguous(Sharding(mesh, tuple(cuts)), target)


def unambiguous(sharding: Sharding, target: Layout) -> Sharding:
    """Without its split factors, if torch's own ops would disagree on what they mean."""
    if is_unambiguous(sharding, target):
        return sharding
    return sharding._replace(cuts=tuple(cut._replace(split_factor=1) for cut in sharding.cuts))
