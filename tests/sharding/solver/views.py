"""Views of a layout, enumerated or drawn at random, as a reference for the solver."""

from collections import deque
from itertools import combinations, permutations

from hypothesis import strategies as st

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.solver.chain import (
    ALL,
    Diagonal,
    Expand,
    Permute,
    Select,
    Slice,
    Unfold,
    View,
    replay,
)

SMALL_SIZES = st.integers(1, 8)


def single_steps(layout):
    """Every step that applies to a small layout, up to empty results and general reshapes."""
    size = layout.size
    yield from map(Permute, permutations(range(layout.ndim)))
    yield Expand((2, *size))
    yield Expand(tuple(3 if n == 1 else n for n in size))
    for dim in range(layout.ndim + 1):
        yield View((*size[:dim], 1, *size[dim:]))
    for dim, n in enumerate(size):
        for start in range(n):
            yield Select(dim, start)
            for step in range(1, n - start + 1):
                yield from (Slice(dim, start, end + 1, step) for end in range(start, n, step))
        for k in range(1, n + 1):
            yield from (Unfold(dim, k, step) for step in range(1, n - k + 2))
            if n % k == 0:
                yield View((*size[:dim], k, n // k, *size[dim + 1 :]))
    for dim in range(layout.ndim - 1):
        merge = View((*size[:dim], size[dim] * size[dim + 1], *size[dim + 2 :]))
        if merge.apply(layout):
            yield merge
    for i, j in combinations(range(layout.ndim), 2):
        yield from (Diagonal(offset, i, j) for offset in range(1 - size[i], size[j]))


def canonical(layout):
    """The layout without size-1 dims, and with its strides descending."""
    dims = sorted(((n, s) for n, s in layout.dims if n > 1), key=lambda d: (-d[1], -d[0]))
    return Layout.of_dims(dims, layout.offset)


def reachable(source, ops, stepped=True, shortest=1, most=24):
    """Every canonical view of `source` with at most `most` elements, found breadth first.

    No step on the way may make a dim shorter than `shortest`.
    """
    seen = {canonical(source)}
    queue = deque(seen)
    while queue:
        layout = queue.popleft()
        for chain in _moves(layout, stepped):
            view = replay(chain, layout) if all(step.name in ops for step in chain) else None
            if view and all(n >= shortest for n in view.size):
                view = canonical(view)
                if view not in seen and view.numel <= most:
                    seen.add(view)
                    queue.append(view)
    return seen


def _moves(layout, stepped):
    size = layout.size
    for dim, n in enumerate(size):
        yield (Slice(dim, 1, n),)
        yield (Slice(dim, 0, n - 1),)
        for k in range(2, n):
            yield (Slice(dim, 0, n, k if stepped else 1),)
            yield (View((*size[:dim], k, n // k, *size[dim + 1 :])),)
            yield from ((Unfold(dim, k, step),) for step in range(1, n - k + 1))
    for i, j in permutations(range(layout.ndim), 2):
        rest = [dim for dim in range(layout.ndim) if dim not in (i, j)]
        yield (Diagonal(0, i, j),)
        yield Permute((*rest, i, j)), View((*(size[dim] for dim in rest), size[i] * size[j]))


def dense_layouts(sizes=SMALL_SIZES, max_dims=3):
    def orders(size):
        order = st.permutations(range(len(size)))
        return st.builds(Layout.dense, st.just(size), order, st.integers(0, 5))

    return st.lists(sizes, max_size=max_dims).flatmap(orders)


@st.composite
def views_of(draw, layout, ops=ALL, longest=5):
    """The result of a few steps within `ops`, on a layout of any size."""
    for _ in range(draw(st.integers(0, longest))):
        steps = [step for step in _random_steps(draw, layout) if step.name in ops]
        if views := [view for step in steps if (view := step.apply(layout))]:
            layout = draw(st.sampled_from(views))
    return layout


def _random_steps(draw, layout):
    size = layout.size
    yield Expand((2, *size))
    if size:
        dim, other = (draw(st.integers(0, layout.ndim - 1)) for _ in range(2))
        n, k = size[dim], draw(st.integers(1, 4))
        start = draw(st.integers(0, n - 1))
        yield Slice(dim, start, n, k)
        yield Slice(dim, 0, n - start, k)
        yield Select(dim, start)
        yield Permute((*range(dim, layout.ndim), *range(dim)))
        yield View((*size[:dim], n // k, k, *size[dim + 1 :]))
        yield View((*size[: dim - 1], size[dim - 1] * n, *size[dim + 1 :]))
        yield Unfold(dim, n - start, k)
        yield Diagonal(start, other, dim)
