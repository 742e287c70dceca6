"""Element-by-element references, and seeded random cases to compare against them."""

import itertools

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.plan.ownership import Cut, Sharding
from dtensor_strided.sharding.plan.request import Sharded
from dtensor_strided.sharding.solver.chain import (
    Diagonal,
    Expand,
    Permute,
    Select,
    Slice,
    Unfold,
    View,
)

MESHES = [(2,), (3,), (4,), (7,), (2, 2), (2, 3), (1, 2), (5, 2), (2, 2, 2)]


def addresses(layout, indices=None):
    indices = indices or [range(n) for n in layout.size]
    return [
        layout.offset + sum(i * s for i, s in zip(index, layout.stride, strict=True))
        for index in itertools.product(*indices)
    ]


def chunk(items, parts, which):
    size = -(-len(items) // parts)
    return items[which * size : (which + 1) * size]


def held_indices(size, sharding, coordinate):
    indices = [list(range(n)) for n in size]
    for mesh_dim, dim, factor in sharding.cuts:
        parts = [chunk(indices[dim], factor, k) for k in range(factor)]
        ranks, rank = sharding.mesh[mesh_dim], coordinate[mesh_dim]
        indices[dim] = [i for part in parts for i in chunk(part, ranks, rank)]
    return indices


def held_addresses(sharded, coordinate):
    layout, sharding = sharded
    return addresses(layout, held_indices(layout.size, sharding, coordinate))


def coordinates(mesh):
    return list(itertools.product(*map(range, mesh)))


def random_sharding(rng, mesh, ndim):
    cuts = [
        Cut(mesh_dim, rng.randrange(ndim), rng.choice([1, 1, 1, 1, 2, 3]))
        for mesh_dim in range(len(mesh))
        if ndim and rng.random() < 0.85
    ]
    return Sharding(mesh, tuple(cuts))


def random_root(rng):
    size = [rng.choice([1, 2, 3, 4, 5, 6, 8, 12, 14]) for _ in range(rng.randint(1, 3))]
    layout = Layout.dense(size, rng.sample(range(len(size)), len(size)), rng.choice([0, 0, 5]))
    return Sharded(layout, random_sharding(rng, rng.choice(MESHES), len(size)))


def random_target(rng, root):
    if rng.random() < 0.3:
        return _random_strides(rng, root)
    for _ in range(rng.randint(1, 4)):
        root = _random_step(rng, root).apply(root) or root
    return root


def _random_strides(rng, root):
    while True:
        dims = [
            (rng.randint(1, 6), rng.randint(0, 1 + root.numel // 3))
            for _ in range(rng.randint(0, 3))
        ]
        room = root.numel - Layout.of_dims(dims).last
        if room > 0:
            return Layout.of_dims(dims, root.offset + rng.randrange(room))


def _random_step(rng, layout):
    if layout.ndim == 0:
        return View((1,))
    dim = rng.randrange(layout.ndim)
    size, n = layout.size, layout.size[dim]
    factor = rng.choice([f for f in range(1, n + 1) if n % f == 0])
    start = rng.choice([0, rng.randrange(n)])
    return rng.choice(
        [
            Slice(dim, start, rng.randint(start + 1, n), rng.randint(1, 3)),
            Select(dim, rng.randrange(n)),
            Permute(tuple(rng.sample(range(layout.ndim), layout.ndim))),
            Expand((2, *size)),
            View((*size[:dim], factor, n // factor, *size[dim + 1 :])),
            View((*size[: max(dim - 1, 0)], n * size[dim - 1], *size[dim + 1 :])),
            Unfold(dim, rng.randint(1, min(n, 4)), rng.randint(1, 3)),
            Diagonal(0, dim, rng.randrange(layout.ndim)),
        ]
    )
